"""`evaluate` and `predict`, against the plain model with the run's weights."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from toys import Noisy, Regression, points

import raytrain
from raytrain.tables import predictions


class Held(Regression):
    def __init__(self, width: int = 8, count: int = 7):
        super().__init__(width)
        self.count = count

    def dataset(self, split):
        if split == "named":
            return {"é": TensorDataset(*points(2, 5)), "b": TensorDataset(*points(1, 6))}
        return TensorDataset(*points(self.count, 2)) if split == "test" else super().dataset(split)

    def predict(self, model, batch):
        return {"y": model(batch[0])[:, 0], "true": batch[1][:, 0]}

    def metrics(self, predictions):
        return {"count": len(predictions)}


def plain_outputs(run, count):
    model = Held(width=5).model()
    model.load_state_dict(run.weights())
    x, y = points(count, 2)
    return model(x).detach(), y


@pytest.fixture
def run(fit):
    return fit(Held(width=5), steps=20, batch_size=4, lr=0.3, ema_decay=0.7)


@pytest.mark.parametrize("workers", [0, 3])
def test_scores_and_predictions_are_the_plain_models(run, request, tmp_path, workers):
    if workers:
        request.getfixturevalue("cluster")
    settings = {"workers": workers, "gpus_per_worker": 0}
    outputs, y = plain_outputs(run, 7)
    assert raytrain.evaluate(run.path, **settings) == {
        "test/loss": pytest.approx(F.mse_loss(outputs, y).item()),
        "test/count": 7,
    }
    table = pq.read_table(raytrain.predict(run, **settings, **{"task.count": 13}))
    assert table["index"].to_pylist() == list(range(13))
    assert table["y"].to_pylist() == pytest.approx(plain_outputs(run, 13)[0][:, 0].tolist(), 1e-5)


def test_the_validation_split_gives_the_runs_own_score(tune):
    sweep = tune(Noisy(), steps=20, trials=2, gpus_per_worker=0)
    scores = raytrain.evaluate(sweep.path, split="val", workers=0, gpus_per_worker=0)
    assert scores == {"val/loss": sweep.best.score}


def test_named_sets_as_json_lines(run, tmp_path):
    out = raytrain.predict(run, split="named", out=tmp_path / "p.jsonl", workers=0)
    rows = [json.loads(line) for line in Path(out).read_text("utf-8").splitlines()]
    assert [(row["set"], row["index"]) for row in rows] == [("é", 0), ("é", 1), ("b", 0)]
    assert raytrain.evaluate(run, split="named", workers=0)["named/count"] == 1.5


def test_arrays_written_in_groups_read_as_one_table_of_lists(run, tmp_path, monkeypatch):
    def row(count, array):
        grid = array(torch.arange(count * 2).reshape(count, 2))
        late = {"late": array(torch.full([count], 0.5).bfloat16())} if count > 3 else {}
        return {"grid": grid, "nested": {"masks": [array(torch.arange(count) > 1)]}, **late}

    class Arrays(Held):
        def predict(self, model, batch):
            return [row(next(counts) % 7, torch.clone) for _ in batch[0]]

    counts = iter(range(14))
    rows = [{"index": count, **row(count, torch.Tensor.tolist)} for count in range(7)]
    monkeypatch.setattr(predictions, "_NUMBERS_IN_A_GROUP", 25)
    file = pq.ParquetFile(raytrain.predict(run, Arrays(width=5), workers=0))
    assert file.num_row_groups == 4
    assert file.read() == pa.table({name: [one.get(name) for one in rows] for name in rows[-1]})
    lines = raytrain.predict(run, Arrays(width=5), out=tmp_path / "p.jsonl", workers=0)
    assert Path(lines).read_text() == "".join(f"{json.dumps(one)}\n" for one in rows)


def test_constant_state_stands_in_for_the_training_data(fit):
    class Labelled(Held):
        constant_state, labels = True, None

        def dataset(self, split):
            if split == "train":
                self.labels = ["cat", "dog"]
                loads.append(split)
            return super().dataset(split)

        def predict(self, model, batch):
            return self.labels[:1] * len(batch[0])

        def state_dict(self):
            return {"labels": self.labels}

        def load_state_dict(self, state):
            self.labels = state["labels"]

    loads = []
    run = fit(Labelled(), steps=1)
    with pytest.raises(raytrain.InputError, match="Give the task"):
        raytrain.predict(run, workers=0)
    table = pq.read_table(raytrain.predict(run, Labelled, workers=0))
    assert (table["prediction"].to_pylist(), loads) == (["cat"] * 7, ["train"])


class Activated(Held):
    def __init__(self, activation=torch.tanh):
        super().__init__()
        self.activation = activation


def test_what_cannot_be_done_is_said(fit, run, tmp_path):
    (taken := tmp_path / "test.jsonl").write_text("data")
    plain, odd = fit(Regression(), steps=1), fit(Activated(torch.relu), steps=1)
    for call, given, settings, message in [
        (raytrain.predict, run, {"out": taken}, "is there already"),
        (raytrain.predict, run, {"out": "a.xlsx"}, r"\.parquet, \.jsonl or \.csv"),
        (raytrain.predict, plain, {}, r"needs a predict\(\)"),
        (raytrain.evaluate, plain, {}, r"same examples as dataset\('val'\)"),
        (raytrain.evaluate, run, {"lr": 1}, "lr has no use here"),
        (raytrain.evaluate, run, {"task.width": 6}, "do not fit"),
        (raytrain.evaluate, odd, {}, r"task\.activation was"),
    ]:
        with pytest.raises(raytrain.InputError, match=message):
            call(given, workers=0, **settings)
    assert taken.read_text() == "data"


def test_the_commands(command):
    assert not command("fit", "digits", "steps=60", "workers=0", "storage=.", "name=a").returncode
    done = command("eval", "a", "split=val", "workers=0")
    score = raytrain.load(command.folder / "a").score
    assert f"val/accuracy  {score:.6g}" in done.stdout, done.stderr
    done = command("predict", "a/", "digits", "split=val", "out=p.parquet", "workers=0")
    rows = pq.read_table(done.stdout.strip()).to_pylist()
    assert sum(row["prediction"] == row["label"] for row in rows) / 360 == score


class Drifting(Held):
    """Its state makes each step's score worse than the last."""

    shift = torch.zeros(())

    def after_step(self, model):
        self.shift = self.shift + 10

    def loss(self, model, batch):
        return super().loss(model, batch) + self.shift

    def state_dict(self):
        return {"shift": self.shift}

    def load_state_dict(self, state):
        self.shift = state["shift"]


def test_the_best_weights_come_with_the_tasks_state_of_their_step(fit):
    settings = {"eval_every": 2, "checkpoint_every": 1, "name": "run"}
    fit(Drifting(), steps=5, **settings)
    run = fit(Drifting(), steps=9, **settings)
    assert (run.best_step, raytrain.restore(run)[0].shift) == (2, 20)
    assert raytrain.evaluate(run, split="val", workers=0)["val/loss"] == pytest.approx(run.score)


class Gated(Held):
    def __init__(self, hub_token: str = "", login: dict | None = None, pad_token: str = "<pad>"):
        super().__init__()
        self.hub_token, self.pad_token = hub_token, pad_token


def test_a_secret_setting_is_never_stored_and_is_asked_for_again(fit, tune, tmp_path):
    secrets = {"task.hub_token": "hunter2" * 4, "task.login": {"password": "hunter2"}}
    sweep = tune(Gated(pad_token="_"), steps=2, trials=2, **secrets)
    run = fit(Gated(pad_token="_"), steps=2, name="run", **secrets)
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        assert b"hunter2" not in file.read_bytes(), file
    with pytest.raises(raytrain.InputError, match=r"task\.(hub_token|login) .* Give it"):
        raytrain.restore(sweep)
    task, _ = raytrain.restore(run, **secrets)
    assert (task.hub_token, task.pad_token) == ("hunter2" * 4, "_")
    renewed = secrets | {"task.hub_token": "another" * 4}
    assert fit(Gated(pad_token="_"), steps=3, name="run", **renewed).step == 3
    with pytest.raises(raytrain.InputError, match="cannot hold credentials"):
        tune(Gated(), space={"task.hub_token": {"choice": ["a" * 20, "b" * 20]}})
