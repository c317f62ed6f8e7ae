"""Each mistake gets one message with its cause and its fix."""

import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from toys import InOrder, Noisy, Regression, Tokens, assert_close, assert_same_run, points, values

import raytrain
from raytrain import InputError


def variant(base=Regression, **methods):
    return type("Variant", (base,), methods)()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lrr": 1}, "Unknown setting 'lrr'. Did you mean 'lr'"),
        ({"learning_rate": 1}, "Did you mean 'lr'"),
        ({"lr": -1}, "lr=-1: input should be greater than 0"),
        ({"lr": "1e-4x"}, "lr='1e-4x': input should be a valid number"),
        ({"lr": float("nan")}, "lr=nan.*finite"),
        ({"steps": True}, "steps=True: it must be a number"),
        ({"steps": 2.5}, "steps=2.5.*integer"),
        ({"ema_decay": [0.9, 1]}, "less than 1"),
        ({"steps": 5, "epochs": 1}, "steps or epochs, not both"),
        ({"workers": (3, 2)}, "write 2:3"),
        ({"workers": 2, "gpus_per_worker": 0.5}, "cannot share a GPU"),
        ({"schedule": "cos"}, "'constant', 'cosine'"),
        ({"milestones": [3]}, "without schedule=step"),
        ({"maximize": "accuracy"}, "as in val/accuracy"),
        ({"name": "../up"}, "one folder's name"),
        ({"name": ".."}, "one folder's name"),
        ({"trials": 3}, "a setting of tune"),
        ({"task.widht": 3}, "Did you mean 'task.width'"),
        ({"task.width": "wide"}, "task.width='wide'.*integer"),
    ],
)
def test_settings(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        raytrain.fit(Regression(), storage=tmp_path, **settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("digit", "Unknown task 'digit'. Did you mean 'digits'"),
        ("no_such_module:Task", "Cannot find the task's module 'no_such_module'"),
        ("missing.py:Task", "Cannot find the task's file missing.py"),
        ("toys:Regresion", "Did you mean 'Regression'"),
        (nn.Linear(1, 1), "Linear is not a task"),
        (raytrain.Task, r"needs a model\(\) method"),
        (variant(metrics=lambda *_: {}), r"needs predict\(\)"),
        (variant(defaults={"stepz": 1}), "In Variant.defaults: Unknown setting 'stepz'"),
        (variant(dataset=lambda *_: []), r"dataset\('train'\) is empty"),
        (variant(dataset=lambda *_: points(9, 0)), r"return TensorDataset\(\*them\)"),
        (variant(__init__=lambda s: setattr(s, "config", {})), "sets self.config"),
        (variant(setup=lambda s: setattr(s, "lengths", [])), "sets self.lengths"),
        (variant(dataset=lambda *_: None), r"dataset\('train'\) gave None"),
        (variant(dataset=lambda *_: iter([1])), "cannot be indexed"),
        (variant(dataset=lambda *_: DataLoader([1])), "not a DataLoader"),
        (variant(dataset=lambda _, s: [1] if s == "train" else {"a": []}), r"empty \(val/a\)"),
        (variant(loss=lambda _, m, b: m(b[0])), r"not a tensor of shape \(\d+, 1\)"),
        (variant(loss=lambda _, m, b: m(b[0]).mean().item()), "not a float"),
        (variant(loss=lambda _, m, b: {"error": m(b[0])}), "none of them contains 'loss'"),
        (variant(loss=lambda _, m, b: {"loss": m(b[0]), "note": "hi"}), "a str under 'note'"),
        (variant(loss=lambda _, m, b: {"loss": m(b[0]), "weight": b[1]}), "'weight'.*one number"),
        (variant(loss=lambda _, m, b: m(b[0]).mean().detach()), "gave no gradient"),
        (variant(model=lambda _: None), "must return an nn.Module"),
        (variant(model=lambda _: nn.ReLU()), "no trainable parameters"),
        (variant(model=lambda _: nn.LazyLinear(1)), "lazy layers"),
        (variant(order=lambda *_: [0, 40]), "outside 0 to 39"),
        (variant(preview=lambda *_: {"hwc": torch.ones(9, 9, 3)}), r"\[C, H, W\]"),
        (variant(__init__=lambda s: setattr(s, "step", 5)), "sets self.step"),
        (variant(order=lambda *_: []), "non-empty"),
        (variant(lengths=lambda *_: [1]), "each of the 40 examples"),
        (variant(optimizer=lambda *_: [nn.Parameter(torch.ones(1))]), "not the model's"),
        (variant(optimizer=lambda _, m, c: [{"params": m.parameters(), "lrr": 1}]), "mean 'lr'"),
        (variant(state_dict=lambda _: {"kind": int}), "Cannot save task.kind, which is a type"),
        (variant(predict=lambda *_: [1], metrics=lambda *_: {}), "gave 1 outputs for 11"),
        (variant(evaluate=lambda *_: 0.5), "dict of single numbers"),
    ],
)
def test_tasks(fit, task, message):
    with pytest.raises(InputError, match=message):
        fit(task, steps=2)


def test_an_unknown_deciding_metric_is_found_before_the_first_step(fit):
    def loss(self, model, batch):
        assert not model.training
        return Regression.loss(self, model, batch)

    task = variant(loss=loss, evaluate=lambda *_: {"accuracy": 1})
    with pytest.raises(InputError, match=r"Did you mean 'val/accuracy'.*val/accuracy, val/loss"):
        fit(task, maximize="val/acuracy")


def test_a_parameter_that_is_unfrozen_in_mid_run(fit):
    def model(self):
        model = Regression.model(self)
        model[0].requires_grad_(False)
        return model

    with pytest.raises(InputError, match=r"0\.weight became trainable"):
        fit(variant(model=model, after_step=lambda _, m: m.requires_grad_(True)), steps=2)


def test_a_task_file_that_trains_on_import(tmp_path):
    (tmp_path / "eager.py").write_text("import raytrain\nraytrain.tune('digits')\n")
    with pytest.raises(InputError, match="starts training when it is imported"):
        raytrain.fit(f"{tmp_path}/eager.py:Mine", storage=tmp_path)


def test_what_cannot_reach_the_workers_is_refused_before_ray_starts(tmp_path, monkeypatch):
    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("Ray was started"))
    task = Regression()
    task.lock = threading.Lock()
    with pytest.raises(InputError, match="cannot be sent to workers"):
        raytrain.fit(task, storage=tmp_path)
    with pytest.raises(InputError, match="workers=5000 does not fit"):
        raytrain.fit(Regression(), workers=5000, storage=tmp_path)


class TestAUsedName:
    def test_other_settings_are_listed_and_nothing_is_lost(self, fit):
        first = fit(Regression(), steps=4, name="run")
        with pytest.raises(InputError) as raised:
            fit(Regression(width=9), steps=4, name="run", lr=0.5, seed=1)
        assert str(raised.value).splitlines()[1:-1] == [
            "  task.width: was 8, now 9",
            "  lr: was 0.001, now 0.5",
            "  seed: was 0, now 1",
        ]
        assert_same_run(raytrain.load(first.path), fit(Regression(), steps=4))

    def test_a_dataset_of_another_length(self, fit):
        task = Regression()
        fit(task, steps=4, name="run")
        task.examples = 41
        with pytest.raises(InputError, match="examples in train: was 40, now 41"):
            fit(task, steps=4, name="run")

    def test_the_split_and_the_periods_may_change(self, fit):
        fit(Regression(), steps=4, name="run", log_every=2, ema_decay=0.9)
        changed = {"micro_batch_size": 5, "log_every": 3, "eval_every": 6, "checkpoint_every": 1}
        run = fit(Regression(), steps=9, name="run", ema_decay=[0.9], **changed)
        assert (run.step, run.config.log_every) == (9, 3)

    def test_steps_may_change_only_if_the_rates_used_stay(self, fit):
        fit(Regression(), steps=10, name="cosine", schedule="cosine")
        with pytest.raises(InputError, match="would have had other learning rates"):
            fit(Regression(), steps=20, name="cosine", schedule="cosine")
        with pytest.raises(InputError, match="already done 10 steps"):
            fit(Regression(), steps=5, name="cosine", schedule="cosine")
        settings = {"name": "step", "schedule": "step", "ema_decay": "auto", "log_every": 1}
        first = fit(Regression(), epochs=16, **settings)
        run = fit(Regression(), epochs=160, **settings)
        assert (run.step, run.config.decays) == (100, first.config.decays)
        assert values(run, "train/lr")[4:11] == pytest.approx([1e-3] * 2 + [1e-4] * 3 + [1e-5] * 2)

    def test_changed_source_is_pointed_out(self, fit, tmp_path, capsys):
        file = tmp_path / "mine.py"
        file.write_text("from toys import Regression\nclass Mine(Regression): pass\n")
        fit(f"{file}:Mine", steps=2, name="run")
        fit(f"{file}:Mine", steps=3, name="run")
        assert "source code has changed" not in capsys.readouterr().err
        file.write_text(file.read_text() + "# edited\n")
        fit(f"{file}:Mine", steps=4, name="run")
        assert "source code has changed" in capsys.readouterr().err

    def test_an_attempt_that_saved_nothing_does_not_hold_the_name(self, fit):
        with pytest.raises(InputError):
            fit(Regression(examples=0), name="run")
        assert fit(Regression(), steps=1, name="run").status == "finished"

    def test_other_peoples_folders_are_left_alone(self, fit, tune, tmp_path):
        (tmp_path / "runs/data/checkpoints").mkdir(parents=True)
        with pytest.raises(InputError, match="already holds other files"):
            fit(Regression(), name="data")
        fit(Regression(), steps=1, name="run")
        with pytest.raises(InputError, match="already holds a run"):
            tune(Regression(), name="run")


class TokenMean(Tokens):
    def loss(self, model, batch):
        return super().loss(model, batch)["loss"]


class Diffused(TokenMean):
    def loss(self, model, batch):
        x, *rest = batch
        return super().loss(model, [x + torch.rand(len(x), 1) * torch.randn_like(x), *rest])


class LanguageModel(raytrain.Task):
    """A token mean that starts out equal for all tokens, so that only the gradient shows it."""

    def model(self):
        model = nn.Sequential(nn.Embedding(9, 8), nn.Dropout(), nn.Linear(8, 9, bias=False))
        nn.init.zeros_(model[2].weight)
        return model

    def dataset(self, split):
        return [torch.randint(9, (2 + i * 5 % 11,)) for i in range(32)]

    def collate(self, examples):
        return nn.utils.rnn.pad_sequence(examples, batch_first=True, padding_value=-100)

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[:, :-1].clamp(min=0)).transpose(1, 2), batch[:, 1:])


class RandomlyMasked(LanguageModel):
    def loss(self, model, batch):
        hidden = (torch.rand(batch.shape) < 0.4) & (batch >= 0)
        return self.over(hidden, model, batch)

    def over(self, hidden, model, batch):
        logits = model(batch.clamp(min=0)).transpose(1, 2)
        return F.cross_entropy(logits, batch.masked_fill(~hidden, -100))


class MaskedInCollate(RandomlyMasked):
    """As the collator of a masked language model in transformers does it."""

    def collate(self, examples):
        tokens = super().collate(examples)
        return tokens, torch.bernoulli(0.4 * (tokens >= 0)).bool()

    def loss(self, model, batch):
        return self.over(batch[1], model, batch[0])


class MaskedOneByOne(MaskedInCollate):
    def collate(self, examples):
        masks = [torch.rand(len(tokens)) < 0.4 for tokens in examples]
        return LanguageModel.collate(self, examples), nn.utils.rnn.pad_sequence(masks, True)


def weighted(cls):
    def over(self, hidden, model, batch):
        return {"loss": cls.over(self, hidden, model, batch), "weight": hidden.sum()}

    return variant(cls, over=over)


class TestALossThatDependsOnTheSplit:
    @pytest.mark.parametrize(
        "task",
        [
            TokenMean(),
            Diffused(),
            LanguageModel(),
            RandomlyMasked(),
            MaskedInCollate(),
            variant(loss=lambda _, m, b: m(b[0]).square().sum()),
        ],
    )
    @pytest.mark.parametrize("precision", ["fp32", "bf16"])
    def test_it_is_refused_with_the_fix(self, fit, task, precision):
        with pytest.raises(InputError, match=r"depends on how the batch is split.*'weight'"):
            fit(task, steps=1, batch_size=8, micro_batch_size=4, precision=precision)

    def test_a_run_that_splits_nothing_is_told_and_goes_on_unaffected(self, fit, capsys):
        run = fit(LanguageModel(), steps=5)
        assert "depends on how the batch is split" in capsys.readouterr().err
        assert_same_run(run, fit(LanguageModel(), steps=5, check_split=False))

    @pytest.mark.parametrize("precision", ["fp32", "bf16"])
    @pytest.mark.parametrize(
        "task",
        [
            Tokens(),
            Noisy(),
            variant(
                loss=lambda _, m, b: m(b[0] * torch.randint(9, (len(b[0]), 1))).square().mean()
            ),
            variant(loss=lambda _, m, b: m(b[0] * (torch.rand(b[0].shape) < 0.5)).square().mean()),
            "digits",
            *map(weighted, (RandomlyMasked, MaskedInCollate, MaskedOneByOne)),
            variant(loss=lambda _, m, b: m(b[0] * torch.rand(2, 4).sum(0)).square().mean()),
            variant(Noisy, loss=Regression.loss),  # random augmentation alone
            variant(model=lambda _: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))),
            variant(
                model=lambda _: nn.Sequential(
                    nn.BatchNorm1d(4, track_running_stats=False), nn.Linear(4, 1)
                )
            ),
            variant(
                InOrder,
                loss=lambda _, m, b: (
                    m(b[0] + torch.randn(b[0].shape, generator=torch.Generator().manual_seed(0)))
                    .square()
                    .mean()
                ),
            ),
        ],
    )
    def test_no_false_alarm(self, fit, task, precision):
        run = fit(task, steps=1, batch_size=8, micro_batch_size=4, precision=precision)
        assert run.status == "finished"


def with_optimizer(kind, **options):
    def optimizer(self, model, config):
        return kind(model.parameters(), **{"lr": config.lr} | options)

    return variant(InOrder, optimizer=optimizer)


def test_a_setting_that_the_tasks_optimizer_ignores(fit, capsys):
    deaf = with_optimizer(torch.optim.SGD, lr=0.1)
    with pytest.raises(InputError, match="setting lr does nothing"):
        fit(deaf, steps=1, lr=0.5)
    fit(deaf, steps=1)
    assert "does nothing" not in capsys.readouterr().err
    fit(deaf, steps=1, weight_decay=0.5)
    assert "setting weight_decay does nothing" in capsys.readouterr().err


def test_a_continued_run_takes_its_optimizers_new_settings_but_no_other_kind(fit):
    settings = {"batch_size": 40, "lr": 0.1, "clip_norm": None, "name": "run"}
    model = InOrder().model()
    model.load_state_dict(
        fit(with_optimizer(torch.optim.SGD, momentum=0.9), steps=2, **settings).weights("last")
    )
    run = fit(with_optimizer(torch.optim.SGD, momentum=0.0), steps=3, **settings)
    InOrder().loss(model, InOrder().dataset("train")[:]).backward()
    by_hand = {name: p.detach() - 0.1 * p.grad for name, p in model.named_parameters()}
    assert_close(run.weights("last"), by_hand)
    for other in (with_optimizer(torch.optim.Adam), variant(InOrder)):
        with pytest.raises(InputError, match=r"trained with SGD, and optimizer\(\) now gives"):
            fit(other, steps=4, **settings)


def test_an_edit_to_another_file_of_the_project_is_pointed_out(fit, tmp_path, monkeypatch, capsys):
    (package := tmp_path / "houses").mkdir()
    (package / "task.py").write_text(
        "import toys\nfrom . import net\nclass Prices(toys.Regression): pass\n"
    )
    (package / "net.py").write_text("from houses.sizes import WIDTH\n")
    (package / "sizes.py").write_text("WIDTH = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    run = fit("houses.task:Prices", steps=1)
    for file, noticed in (("unused.py", False), ("sizes.py", True)):
        (package / file).write_text("WIDTH = 2\n")
        raytrain.restore(run)
        assert ("source code has changed" in capsys.readouterr().err) == noticed
