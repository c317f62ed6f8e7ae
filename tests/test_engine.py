"""The update, the averages, evaluation and the optional methods, without Ray."""

import dataclasses
import gc
import math
import os
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Subset
from toys import (
    InOrder,
    Noisy,
    Regression,
    Tokens,
    assert_close,
    assert_equal,
    assert_same_run,
    note,
    notes,
    plain_torch,
    points,
    series,
    values,
)

import raytrain
from raytrain.engine.learning.averages import Averages
from raytrain.engine.nested import map_tensors


class OneWeight(raytrain.Task):
    """One weight, whose gradient is always 1."""

    def __init__(self, start: float, dtype=torch.float32):
        self.start, self.dtype = start, dtype

    def model(self):
        model = nn.Linear(1, 1, bias=False)
        nn.init.constant_(model.weight, self.start)
        return model.to(self.dtype)

    def dataset(self, split):
        return torch.ones(4, 1, dtype=self.dtype)

    def loss(self, model, batch):
        return model(batch).mean()


def test_small_updates_move_a_bf16_weight(fit):
    start = torch.tensor(0.02).bfloat16().item()
    run = fit(
        OneWeight(start, torch.bfloat16), steps=100, lr=2e-5, weight_decay=0, precision="auto"
    )
    assert run.weights("last")["weight"].item() == pytest.approx(start - 100 * 2e-5, rel=1e-4)


class Scripted(OneWeight):
    """After step n the weight is `script(n)`."""

    def __init__(self, start, script, dtype=torch.float32):
        super().__init__(start, dtype)
        self.script = script

    def after_step(self, model):
        model.weight.data = torch.full_like(model.weight, self.script(self.step))


def test_an_average_of_a_bf16_model_keeps_its_small_steps(fit):
    # After 14,000 steps at 1 the correction for the start is over, and updates are plain.
    task = Scripted(1.0, lambda step: 1.0 + (step > 14_000), torch.bfloat16)
    run = fit(task, steps=15_000, batch_size=1, ema_decay=0.999, precision="auto")
    assert run.weights("last", ema=0.999)["weight"].item() == pytest.approx(1.632, abs=1e-3)


def test_an_average_forgets_the_initial_weights_at_once(fit):
    run = fit(Scripted(5.0, lambda step: 1.0), steps=100, ema_decay=0.9999)
    assert run.weights("last", ema=0.9999)["weight"].item() == 1.0


def test_averages_include_float_buffers_and_leave_the_rest_alone():
    model = nn.BatchNorm1d(1)
    model.register_buffer("mask", torch.tensor([0.0, -math.inf]))
    averages = Averages(model, [0.5, 0.9], torch.device("cpu"))
    for value, applied in ((1.0, True), (50.0, False), (4.0, True)):
        model.running_mean = torch.tensor([value])
        model.num_batches_tracked += 1
        averages.update(torch.tensor(applied))
    for decay in (0.5, 0.9):
        weights = averages.weights(decay)
        assert weights["running_mean"].item() == pytest.approx((decay * 1 + 4) / (decay + 1))
        assert weights["mask"].tolist() == [0, -math.inf]
        assert weights["num_batches_tracked"] == 3


def test_the_score_is_the_best_of_every_average_at_every_evaluation(fit):
    task = Regression()
    run = fit(task, steps=60, batch_size=4, lr=0.3, ema_decay=[0.5, 0.9])
    names = {None: "val/loss", 0.5: "ema_0.5/val/loss", 0.9: "ema_0.9/val/loss"}
    scores = [(value, d, step) for d, name in names.items() for step, value in series(run, name)]
    assert (run.score, run.ema_decay, run.best_step) == min(scores, key=lambda score: score[0])
    assert run.ema_decay is not None
    model = task.model()
    model.load_state_dict(run.weights())
    assert task.loss(model, points(11, 1)).item() == pytest.approx(run.score, rel=1e-5)


class Scored(Regression):
    def __init__(self, scores):
        super().__init__()
        self.scores = scores

    def evaluate(self, model, batches):
        return {"figure": self.scores[self.step - 1]}


def test_nan_is_never_the_best_checkpoint(fit):
    run = fit(Scored([math.nan, 0.3, 0.5]), steps=3, minimize="val/figure")
    assert (run.score, run.best_step) == (0.3, 2)
    assert_equal(run.weights(), fit(Regression(), steps=2).weights("last"))
    assert fit(Scored([math.nan, 0.3, 0.5]), steps=3, maximize="val/figure").score == 0.5

    run = fit(Scored([math.nan] * 3), steps=3, minimize="val/figure")
    assert run.score is None
    with pytest.raises(raytrain.InputError, match="no finite value"):
        run.weights()


def two_rates(model):
    return [{"params": model[0].parameters(), "lr": 0.001}, {"params": model[2].parameters()}]


@pytest.mark.parametrize("kind", ["groups", "sgd"])
def test_each_group_keeps_its_own_rate_through_warm_up(fit, kind):
    def make(model, lr=0.05):
        if kind == "sgd":
            return torch.optim.SGD(two_rates(model), lr, momentum=0.9)
        return torch.optim.AdamW(two_rates(model), lr, weight_decay=0)

    class Grouped(InOrder):
        def optimizer(self, model, config):
            return two_rates(model) if kind == "groups" else make(model, config.lr)

    settings = {"batch_size": 8, "lr": 0.05, "warmup_steps": 5, "weight_decay": 0, "name": "run"}
    fit(Grouped(), steps=3, **settings)
    run = fit(Grouped(), steps=10, **settings)
    assert_close(run.weights("last"), plain_torch(InOrder(), 10, 8, 0, warmup=5, optimizer=make)[0])


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_other_dtypes_match_plain_torch(fit, dtype):
    class Wide(InOrder):
        def model(self):
            return nn.Linear(4, 1, dtype=dtype)

        def loss(self, model, batch):
            return (model(batch[0].to(dtype)) - batch[1]).abs().square().mean()

    run = fit(Wide(), steps=8, batch_size=8, lr=0.05, clip_norm=0.2, ema_decay=1e-9)
    expected = plain_torch(Wide(), 8, 8, 0.05, clip=0.2)[0]
    for ema in (None, 1e-9):
        torch.testing.assert_close(run.weights("last", ema=ema), dict(expected))


class Unlucky(InOrder):
    def __init__(self, bad_steps):
        super().__init__()
        self.bad_steps = bad_steps

    def model(self):
        return nn.Sequential(nn.BatchNorm1d(4), super().model())

    def loss(self, model, batch):
        scale = math.nan if self.step in self.bad_steps and model.training else 1.0
        return super().loss(model, [batch[0] * scale, batch[1]])


def test_a_non_finite_step_changes_nothing_but_uses_up_its_batch(fit):
    class WithoutTheBatch(Unlucky):
        def order(self, dataset, epoch, rng):
            return [*range(8), *range(16, 40)]

    settings = {"batch_size": 8, "lr": 0.05, "ema_decay": 0.8, "eval_every": 4}
    run = fit(Unlucky([1]), steps=4, **settings)
    expected = fit(WithoutTheBatch([]), steps=3, **settings)
    assert_equal(run.weights("last"), expected.weights("last"))
    assert_equal(run.weights("last", ema=0.8), expected.weights("last", ema=0.8))
    assert run.metrics["train/skipped"] == 1
    assert run.metrics["train/loss"] == expected.metrics["train/loss"]


def test_many_non_finite_steps_end_the_run(fit, tmp_path):
    with pytest.raises(raytrain.DivergedError, match="Lower lr"):
        fit(Unlucky(list(range(10, 500))), steps=500, name="run")
    run = raytrain.load(tmp_path / "runs/run")
    assert (run.status, run.step) == ("diverged", 50)


def test_a_step_with_no_tokens_at_all_is_skipped(fit):
    run = fit(Tokens(), steps=8, batch_size=1)  # every fourth example has none
    assert run.metrics["train/skipped"] == 2
    assert all(tensor.isfinite().all() for tensor in run.weights("last").values())


def test_loss_dicts(fit):
    class Parts(OneWeight):
        def loss(self, model, batch):
            w = model.weight
            terms = {"a_loss": w * w.new_tensor([1.0, 3.0]), "loss_b": [w, 4 * w], "w": w}
            return terms | ({"loss": 10 * w} if self.step else {})

    run = fit(Parts(1.0), steps=2, lr=0.5, log_every=1, weight_decay=0)
    assert values(run, "train/loss") == pytest.approx([2 + 5, 10 * 0.5])
    assert values(run, "train/loss_b") == pytest.approx([5, 2.5])
    assert values(run, "train/w") == pytest.approx([1, 0.5])


def test_named_sets_and_their_mean(fit):
    class Named(OneWeight):
        def dataset(self, split):
            sets = {"a": torch.full((3, 1), 2.0), "b": torch.full((70, 1), 6.0)}
            return sets if split == "val" else super().dataset(split)

        def predict(self, model, batch):
            return batch[:, 0].tolist()

        def metrics(self, predictions):
            return {"total": sum(predictions)}

    run = fit(Named(1.0), steps=1, lr=0.5, weight_decay=0, maximize="val/a/total")
    expected = {"a/loss": 1, "b/loss": 3, "loss": 2, "a/total": 6, "b/total": 420, "total": 213}
    assert {key: run.metrics[f"val/{key}"] for key in expected} == pytest.approx(expected)


def test_figures_are_computed_for_every_average_only_if_they_decide(fit):
    def with_figures(**goal):
        run = fit(Scored([1.0] * 20), steps=20, eval_every=20, ema_decay=[0.5, 0.99], **goal)
        return {name for name in run.metrics if name.endswith("figure")}

    assert with_figures() == {"val/figure", "ema_0.5/val/figure"}
    assert len(with_figures(maximize="val/figure")) == 3


def test_validation_has_the_same_noise_every_time(fit):
    run = fit(Noisy(), steps=4, lr=1e-30)
    assert len(set(values(run, "val/loss"))) == 1
    assert len(set(values(run, "train/loss"))) == 4


def test_without_validation_the_training_loss_decides(fit):
    class Alone(Regression):
        def dataset(self, split):
            return super().dataset(split) if split == "train" else None

    run = fit(Alone(), steps=30, lr=0.05)
    assert run.config.minimize == "train/loss"
    assert run.score == min(values(run, "train/loss"))


def test_modes(fit):
    class Modes(Regression):
        def model(self):
            pretrained = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).eval()
            frozen = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).requires_grad_(False).eval()
            return nn.Sequential(pretrained, frozen, nn.BatchNorm1d(4).eval(), nn.Linear(4, 1))

        def loss(self, model, batch):
            if model.training:
                seen.add((model[0][1].training, model[1][1].training, model[2].training))
            return super().loss(model, batch)

    seen = set()
    fit(Modes(), steps=3)
    assert seen == {(True, False, False)}


@pytest.mark.parametrize("kind", ["list", "dicts", "subset", "own class"])
def test_every_kind_of_dataset_gives_the_same_run(fit, kind):
    class Rows:
        def __init__(self, data):
            self.data = data

        def __len__(self):
            return len(self.data)

        def __getitem__(self, index):
            return self.data[index]

    class Kind(Regression):
        def dataset(self, split):
            data = super().dataset(split)
            return {
                "list": list(data),
                "dicts": [{0: x.numpy(), 1: y, "text": "words"} for x, y in data],
                "subset": Subset(data, range(len(data))),
                "own class": Rows(data),
            }[kind]

    assert_same_run(fit(Kind(), steps=5, batch_size=7), fit(Regression(), steps=5, batch_size=7))


def test_loader_processes_change_nothing(fit, tmp_path):
    class Watched(Noisy):
        def collate(self, examples):
            note(tmp_path / "pids", os.getpid())
            return super().collate(examples)

    settings = {"steps": 6, "batch_size": 8, "micro_batch_size": 4, "eval_every": 3}
    assert_same_run(fit(Watched(), loader_workers=2, **settings), fit(Noisy(), **settings))
    loaders = set(notes(tmp_path / "pids")) - {os.getpid()}
    assert len(loaders) >= 2
    assert not any(os.path.exists(f"/proc/{pid}") for pid in loaders)


def test_a_loader_process_frees_nothing_of_its_parents(fit, tmp_path):
    class Garbage:
        def __del__(self):
            note(tmp_path / "freed", os.getpid())

    class Collecting(Noisy):
        def collate(self, examples):
            if os.getpid() != parent:
                gc.collect()
            return super().collate(examples)

    parent, cycle = os.getpid(), Garbage()
    cycle.itself = cycle
    gc.collect()  # it is now old, and so outlives the collections of a short run
    del cycle
    fit(Collecting(), steps=1, loader_workers=1)
    gc.collect()
    assert notes(tmp_path / "freed") == [parent]


def test_a_dataset_with_an_open_file_is_not_forked_by_default():
    from raytrain.engine.data.loading import Source

    data = Noisy().dataset("train")
    assert Source(Noisy(), data, "train").can_fork
    with open(__file__) as data.file:
        assert not Source(Noisy(), data, "train").can_fork


def test_lengths_cut_micro_batches_by_length_and_change_no_result(fit):
    class Padded(Tokens):
        def lengths(self, dataset):
            return dataset.tensors[2].sum(1)

        def loss(self, model, batch):
            if model.training:
                seen.append(batch[2].sum(1).tolist())
            return super().loss(model, batch)

    seen = []
    run = fit(Padded(), steps=4, batch_size=8, micro_batch_size=2, lr=0.02)
    assert seen == [[3, 3], [2, 2], [1, 1], [0, 0]] * 4
    assert_close(run.weights("last"), plain_torch(Tokens(), 4, 8, 0.02)[0])


def test_epochs_count_a_tasks_own_order(fit):
    class Growing(Regression):
        def order(self, dataset, epoch, rng):
            return rng.integers(len(dataset), size=10 * (epoch + 1))

    assert fit(Regression(), epochs=2.5, batch_size=8).step == math.ceil(100 / 8)
    assert fit(Growing(), epochs=3, batch_size=6).step == 10


def test_a_random_split_made_in_dataset_does_not_overlap(fit):
    class Split(Regression):
        def dataset(self, split):
            parts = torch.utils.data.random_split(super().dataset("train"), [30, 10])
            taken[split] = parts[split == "val"].indices
            return parts[split == "val"]

    taken = {}
    fit(Split(), steps=1)
    assert sorted(taken["train"] + taken["val"]) == list(range(40))


def test_a_run_in_this_process_leaves_its_generators_and_threads_alone(fit):
    def draw(between):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(5)
        between()
        return torch.rand(1).item(), np.random.rand(), random.random(), torch.get_num_threads()

    assert draw(lambda: fit(Noisy(), steps=2, cpus_per_worker=2)) == draw(lambda: None)


def test_bf16_autocast_on_request(fit):
    class Typed(Regression):
        def loss(self, model, batch):
            seen.add((model(batch[0]).dtype, model[0].weight.dtype))
            return super().loss(model, batch)

    seen = set()
    assert fit(Typed(), steps=2, precision="bf16").config.precision == "bf16"
    assert seen == {(torch.bfloat16, torch.float32)}


def test_a_step_reads_nothing_from_the_device():
    """A meta tensor has no value, so any read of one raises."""
    import contextlib

    from raytrain.engine.data.sampler import Piece
    from raytrain.engine.learning.schedule import resolve
    from raytrain.engine.learning.step import Learner
    from raytrain.engine.worker.group import Group

    task, meta = Tokens(), torch.device("meta")
    config = resolve(raytrain.Config(batch_size=8, micro_batch_size=4, ema_decay=[0.9, 0.99]))
    learner = Learner(task, task.model().to(meta), contextlib.nullcontext, config, Group(meta))
    batch = [tensor.to(meta) for tensor in task.dataset("train")[:4]]
    outcome = learner.step(0, iter([(Piece(0, i, np.arange(4)), batch) for i in range(2)]))
    assert outcome.norm.is_meta
    assert [terms.weight.is_meta for _, terms in outcome.terms] == [True, True]


def test_batches_of_any_nesting_keep_their_types():
    @dataclasses.dataclass(frozen=True)
    class Batch:
        items: dict
        text: list

    moved = map_tensors(torch.Tensor.double, Batch({"a": (torch.ones(1), 3)}, ["x"]))
    assert moved == Batch({"a": (torch.ones(1), 3)}, ["x"])
    assert moved.items["a"][0].dtype == torch.float64


def test_a_parameter_that_is_a_strided_view(fit):
    class Sliced(InOrder):
        def model(self):
            model = super().model()
            model[0].weight = nn.Parameter(torch.randn(8, 8)[:, ::2])
            return model

    run = fit(Sliced(), steps=5, batch_size=8, lr=0.05)
    assert_close(run.weights("last"), plain_torch(Sliced(), 5, 8, 0.05)[0])


def test_a_whole_model_that_arrives_in_eval_mode_is_trained_in_training_mode(fit):
    class Loaded(Unlucky):
        def model(self):
            return super().model().eval()

    assert fit(Loaded([]), steps=3).weights("last")["0.num_batches_tracked"] == 3


@pytest.mark.parametrize("ema_decay", [None, 0.5])
def test_evaluation_that_changes_weights_is_undone(fit, ema_decay):
    class Renormed(raytrain.Task):
        def model(self):
            return nn.Embedding(8, 3, max_norm=1)

        def dataset(self, split):
            return torch.arange(4) + 4 * (split == "val")

        def loss(self, model, batch):
            return model(batch).mean()

    often, once = (fit(Renormed(), steps=4, eval_every=n, ema_decay=ema_decay) for n in (1, 4))
    assert_equal(often.weights("last"), once.weights("last"))
    assert once.weights("last")["weight"][4:].norm(dim=1).max() > 1.01


def test_an_order_that_reads_the_step_continues_exactly(fit):
    class Curriculum(Regression):
        def order(self, dataset, epoch, rng):
            return rng.integers(1 + self.step, size=10 + self.step)

    settings = {"batch_size": 4, "eval_every": 1}
    fit(Curriculum(), steps=8, name="run", **settings)
    run = fit(Curriculum(), steps=16, name="run", **settings)
    assert_same_run(run, fit(Curriculum(), steps=16, **settings))


def test_figures_replace_a_loss_key_of_the_same_name_for_every_average(fit):
    class Both(Scored):
        def loss(self, model, batch):
            return {"loss": super().loss(model, batch), "figure": 0.9}

    assert fit(Both([0.2]), steps=1, ema_decay=[0.5, 0.9], maximize="val/figure").score == 0.2
