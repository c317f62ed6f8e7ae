"""Exports, read by plain torch, safetensors and transformers, and by `init_from`."""

import copy
import json
import os
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load, load_file
from test_storage import bucket, server, storage  # noqa: F401
from test_text import KINDS, SMALL, prepare
from torch import nn
from toys import InOrder, Regression, assert_close, assert_equal

import raytrain
from raytrain import InputError
from raytrain.exporting import export, formats
from raytrain.store.folder import Folder
from raytrain.tasks.text import Seq2Seq, TextClassification

BRIEF = {"steps": 6, "batch_size": 8, "lr": 0.05}


class Mixed(InOrder):
    """Frozen layers first, one with running statistics, and then a weight that is used twice."""

    def model(self):
        frozen = [nn.Linear(4, 4).requires_grad_(False), nn.BatchNorm1d(4, affine=False)]
        first, second = nn.Linear(4, 4), nn.Linear(4, 4)
        second.weight = first.weight
        return nn.Sequential(*frozen, first, nn.Tanh(), second, nn.Linear(4, 1))


class Saved(InOrder):
    def save_pretrained(self, model, folder):
        (folder / "parts").mkdir()
        for name in ("config.json", "parts/a", "parts/b"):
            (folder / name).write_text(name)
        (folder / "empty").touch()


class Starting(Mixed):
    """Notes the weights that it starts from."""

    def loss(self, model, batch):
        if model.training and self.step == 0:
            Starting.weights = copy.deepcopy(model.state_dict())
        return super().loss(model, batch)


def start_from(fit, place, **settings):
    run = fit(Starting(), steps=1, init_from=place, **settings)
    return {k: v.cpu() for k, v in Starting.weights.items()}, Path(run.path, "log.txt").read_text()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its best weights are neither the last ones nor a last average."""
    folder = tmp_path_factory.mktemp("runs")
    run = raytrain.fit(
        Mixed(),
        **BRIEF | {"steps": 12},
        ema_decay=[0.5, 0.9],
        maximize="val/loss",
        workers=0,
        gpus_per_worker=0,
        storage=folder,
    )
    assert run.best_step < run.step
    return run


@pytest.mark.parametrize(
    ("weights", "arguments"), [(None, ["best"]), ("last", ["last"]), ("0.9", ["last", 0.9])]
)
def test_safetensors_load_strictly_into_the_plain_model(run, weights, arguments):
    path, model = export(run.path, weights=weights), Mixed().model()
    model.load_state_dict(load_file(path))
    assert Path(path).parent == Path(run.path, "exports")
    assert model[2].weight is model[4].weight
    assert_equal(model.state_dict(), run.weights(*arguments))


def test_a_sweep_exports_its_winner_at_its_score(tune):
    sweep, task = tune(InOrder(), **BRIEF, trials=2), InOrder()
    (model := task.model()).load_state_dict(load_file(export(sweep.path)))
    loss = task.loss(model, task.dataset("val").tensors).item()
    assert loss == pytest.approx(sweep.best.score, rel=1e-5)


def test_average_is_the_best_of_the_averages_when_the_live_weights_won(fit):
    run = fit(InOrder(), **BRIEF | {"lr": 1e-3}, ema_decay=[0.99, 0.5, 0.9], eval_every=6)
    assert run.ema_decay is None  # the loss is still falling, so the fastest average is next
    assert_equal(load_file(export(run, weights="average")), run.weights("last", ema=0.5))


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(
            st.lists(st.integers(0, 3), max_size=3),
            st.sampled_from([torch.bfloat16, torch.float64, torch.int64, torch.bool]),
        ),
        min_size=1,
        max_size=4,
    )
)
def test_any_tensors_come_back_under_each_of_their_names(kinds):
    generator = torch.Generator().manual_seed(0)
    tensors = [(9 * torch.randn(shape, generator=generator)).to(dtype) for shape, dtype in kinds]
    weights = {f"{name}.{i}": tensor for i, tensor in enumerate(tensors) for name in "aé"}
    assert_equal(load(b"".join(formats.whole(weights))), weights)


def test_adapters_hold_what_changed_and_need_the_same_base(run, fit, tmp_path):
    path = export(run, format="adapters", out=tmp_path / "a.safetensors")
    assert load_file(path).keys() == run.weights().keys() - {"0.weight", "0.bias"}
    assert_equal(start_from(fit, path)[0], run.weights())
    with pytest.raises(InputError, match=r"another base: this model's 0\.weight is different"):
        start_from(fit, path, seed=1)


def test_adapters_keep_a_frozen_base_that_came_from_init_from(run, fit):
    second = fit(Mixed(), **BRIEF, init_from=run.path, seed=1)
    assert_equal(load_file(export(second, format="adapters")), second.weights())


class OwnAdamW(Mixed):
    def optimizer(self, model, config):
        backwards = list(model.parameters())[::-1]
        return torch.optim.AdamW(backwards, config.lr, betas=(0.8, 0.9), weight_decay=0.1)


@pytest.mark.parametrize("kind", [Mixed, OwnAdamW])
def test_a_plain_script_goes_on_from_the_dict_as_the_run_would(fit, kind):
    usual = {"schedule": "step", "milestones": [3, 6, 8], "milestone_factor": 0.5, "name": "a"}
    usual |= {"ema_decay": 0.9, "weight_decay": 0, "clip_norm": None, "gpus_per_worker": 0}
    run, task = fit(kind(), **BRIEF, **usual), kind()
    checkpoint = torch.load(export(run, format="mardm", name="ae"), weights_only=True)
    assert list(checkpoint) == ["ae", "ema_ae", "opt_ae", "scheduler", "ep", "total_it"]
    assert (checkpoint["ep"], checkpoint["total_it"]) == (1, 6)  # 48 examples of 40
    assert_equal(checkpoint["ema_ae"], run.weights("last", ema=0.9))

    model, data = task.model(), task.dataset("train")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1000])
    model.load_state_dict(checkpoint["ae"])
    optimizer.load_state_dict(checkpoint["opt_ae"])
    scheduler.load_state_dict(checkpoint["scheduler"])
    for step in range(6, 10):
        optimizer.zero_grad()
        task.loss(model, data[torch.arange(8 * step, 8 * step + 8) % 40]).backward()
        optimizer.step()
        scheduler.step()
    assert_close(model.state_dict(), fit(kind(), **BRIEF | {"steps": 10}, **usual).weights("last"))


def test_what_one_adamw_cannot_hold_is_pointed_out(fit):
    class Sgd(InOrder):
        def optimizer(self, model, config):
            groups = [
                {"params": model[2].parameters(), "lr": 0.5},
                {"params": model[0].parameters()},
            ]
            return torch.optim.SGD(groups, config.lr, momentum=0.9)

    run = fit(Sgd(), **BRIEF | {"lr": 0.01}, schedule="linear")
    with pytest.warns(UserWarning, match="no moments|different rates") as caught:
        checkpoint = torch.load(export(run, Sgd, format="mardm"))
    assert len(caught) == 2
    optimizer = torch.optim.AdamW(Sgd().model().parameters())
    optimizer.load_state_dict(checkpoint["opt_mardm"])
    assert not optimizer.state
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.01 / 6)
    assert_equal(checkpoint["ema_mardm"], run.weights("last"))


def test_init_from_takes_the_dicts_live_weights_or_the_entry_named(run, fit, tmp_path):
    path = export(run, format="mardm", weights=0.9, out=tmp_path / "latest.tar")
    weights, log = start_from(fit, path)
    assert_equal(weights, run.weights("last"))
    assert "'mardm' in" in log
    assert "#ema_mardm" in log
    assert_equal(start_from(fit, f"{path}#ema_mardm")[0], run.weights("last", ema=0.9))
    with pytest.raises(InputError, match="Put #mardm or #ema_mardm after"):
        start_from(fit, f"{path}#ema")


def test_only_such_a_dict_may_lack_weights_and_only_frozen_ones(run, fit, tmp_path):
    def without(layer):
        return {k: v for k, v in run.weights().items() if not k.startswith(layer)}

    torch.save({"mardm": without("0."), "total_it": 1}, path := tmp_path / "a.tar")
    weights, log = start_from(fit, path)
    assert_equal(weights, run.weights())
    assert "2 that it lacks, such as 0.bias" in log
    for content in ({"mardm": without("5."), "total_it": 1}, without("0.")):
        torch.save(content, path)
        with pytest.raises(InputError, match="Missing key"):
            start_from(fit, path)


@pytest.mark.parametrize(
    ("prefix", "entry"), [("", None), ("module._orig_mod.", None), ("model.", "state_dict")]
)
def test_init_from_reads_state_dicts_as_people_save_them(run, fit, tmp_path, prefix, entry):
    weights = {prefix + key: value for key, value in run.weights().items()}
    content = {entry: weights, "loss": torch.ones(()), "epoch": 3} if entry else weights
    torch.save(content, path := tmp_path / "my #1 é.pt")
    assert_equal(start_from(fit, path)[0], run.weights())


def test_init_from_refuses_weights_that_belong_with_other_words(fit):
    class Worded(Regression):
        constant_state = True

        def __init__(self, words: str = "ab"):
            super().__init__()
            self.words = words

        def state_dict(self):
            return {"vocabulary": list(self.words), "scale": torch.ones(2)}

    run = fit(Worded(), steps=1)
    with pytest.raises(raytrain.InputError, match="that run's vocabulary, and"):
        fit(Worded("ba"), steps=1, init_from=run.path)
    assert fit(Worded(), steps=1, init_from=run.path).step == 1
    assert fit(Worded("ba"), steps=1, init_from=raytrain.export(run)).step == 1


def test_init_from_runs_no_code_and_explains_bad_files(run, fit, tmp_path):
    class Eager:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path, weights = tmp_path / "a.pt", run.weights()
    for content, message in [
        ({"model": weights, "args": Eager()}, "could run code"),
        ({"a": weights, "b": weights}, "several state dicts. Put #a or #b"),
        ([1, 2], "holds no state dict"),
    ]:
        torch.save(content, path)
        with pytest.raises(InputError, match=message):
            start_from(fit, path)
    for data in (path.read_bytes()[:200], b"", b"text", pickle.dumps(Eager(), protocol=2)):
        path.write_bytes(data)
        with pytest.raises(InputError, match=r"a\.pt is (no|not a whole) torch file"):
            start_from(fit, path)
    assert not (tmp_path / "ran").exists()
    named_like_one = fit(Mixed(), **BRIEF, name="b.pt")
    assert_equal(start_from(fit, named_like_one.path)[0], named_like_one.weights())


def predicted(run, task=None):
    path = raytrain.predict(run, task, "val", out=f"{run.path}/p.jsonl", workers=0)
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("kind", KINDS)
def test_transformers_predicts_from_the_folder_as_raytrain_does(fit, tmp_path, kind):
    task = prepare(kind, tmp_path)[0]
    odd = {"text": "<s> dog </s>", "label": "animal", "source": "<s> dog", "target": "dog"}
    if kind is not KINDS[1]:
        (tmp_path / "val_c.jsonl").write_text(json.dumps(odd))
    own = {
        TextClassification: {"task.max_length": 12, "task.truncate": True},
        Seq2Seq: {"task.prefix": "red: ", "task.beams": 2},
    }
    settings = {"steps": 20, "eval_every": 20, "batch_size": 8, "lr": 0.01, "gpus_per_worker": 0}
    run = fit(task, **settings, check_split=False, **own.get(kind, {}))
    rows, folder = predicted(run), export(run, format="huggingface")
    assert len({str(row["prediction"]) for row in rows}) > 1
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if kind is TextClassification:
        pipeline = transformers.pipeline("text-classification", folder, device="cpu")
        assert pipeline([row["text"] for row in rows], truncation=True, batch_size=4) == [
            {"label": row["prediction"], "score": pytest.approx(row["confidence"], abs=1e-5)}
            for row in rows
        ]
    elif kind is Seq2Seq:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
        sources = [model.config.prefix + row["source"] for row in rows]
        written = model.generate(**tokenizer(sources, padding=True, return_tensors="pt"))
        texts = tokenizer.batch_decode(written, skip_special_tokens=True)
        assert [text.strip() for text in texts] == [row["prediction"] for row in rows]
    else:
        pipeline = transformers.pipeline("token-classification", folder, device="cpu")
        for row in rows:
            tags = {t["index"]: t["entity"] for t in pipeline(" ".join(row["words"]))}
            encoded = tokenizer(row["words"], is_split_into_words=True)
            starts = [encoded.word_to_tokens(i).start for i in range(len(row["words"]))]
            assert [tags[start] for start in starts] == row["prediction"]


def test_peft_adapters_are_merged_into_the_folder(fit, tmp_path):
    peft = pytest.importorskip("peft")

    class Adapted(TextClassification):
        def model(self):
            lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules="all-linear")
            return peft.get_peft_model(super().model(), lora)

        def decode(self, number):
            return super().decode(number).upper()

    prepare(TextClassification, tmp_path)
    run = fit(Adapted(tmp_path, **SMALL), steps=5, eval_every=5, lr=0.05, gpus_per_worker=0)
    rows, folder = predicted(run, Adapted), export(run, Adapted, format="huggingface")
    pipeline = transformers.pipeline("text-classification", folder, device="cpu")
    assert pipeline([row["text"] for row in rows]) == [
        {"label": row["prediction"], "score": pytest.approx(row["confidence"], abs=1e-5)}
        for row in rows
    ]
    kept = load_file(export(run, Adapted, format="adapters"))
    assert all("lora_" in key or "modules_to_save" in key for key in kept)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"fromat": "mardm"}, "Did you mean 'format'"),
        ({"format": "onnx"}, "should be 'safetensors', 'adapters'"),
        ({"weights": "newest"}, "best, last, average, or the decay"),
        ({"weights": "0.7"}, r"only \[0.5, 0.9\]"),
        ({"out": "model.pt"}, r"must end in \.safetensors"),
        ({"name": "x"}, "To name the file, give out"),
        ({"format": "mardm", "name": "ep"}, "something else"),
        ({"format": "huggingface", "out": "new"}, r"needs a save_pretrained\(\)"),
        ({"task.width": 3}, "builds no model"),
        ({"out": "mine.safetensors"}, "there already"),
        ({"format": "huggingface", "out": "mine.safetensors/"}, "there already"),
    ],
)
def test_bad_settings_are_explained_and_write_nothing(run, tmp_path, monkeypatch, asked, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.safetensors").write_text("mine")
    with pytest.raises(InputError, match=message):
        export(run, **asked)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "mine.safetensors": "mine"
    }


def test_an_interrupted_folder_leaves_nothing(fit, tmp_path, monkeypatch):
    run, write = fit(Saved(), **BRIEF), Folder.write

    def interrupted(folder, name, *blocks):
        assert not (tmp_path / "out/model").exists()
        if name == "config.json":
            raise KeyboardInterrupt
        write(folder, name, *blocks)

    monkeypatch.setattr(Folder, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        export(run, format="huggingface", out=tmp_path / "out/model")
    assert not os.listdir(tmp_path / "out")


def test_runs_exports_and_init_from_may_be_on_s3(run, fit, server, bucket, storage):  # noqa: F811
    remote, out = fit(Saved(), steps=1, storage=storage, name="a"), server.uri(bucket, "hf")
    assert export(remote.path, format="huggingface", out=out) == out
    found = {k: v for k, v in server.objects(bucket).items() if k.startswith("hf/")}
    assert found == {f"hf/{name}": name.encode() for name in ("config.json", "parts/a", "parts/b")}
    assert [r.path for r in server.requests if r.method == "PUT"][-1].endswith("config.json")
    with pytest.raises(InputError, match="there already"):
        export(remote, format="huggingface", out=out)
    path = export(run, format="mardm", weights="best", out=server.uri(bucket, "latest.tar"))
    assert_equal(start_from(fit, f"{path}#ema_mardm")[0], run.weights())
