"""MLflow with a SQLite store, and W&B offline."""

import json
import os
import struct
import sys
import threading
from pathlib import Path

import pytest
from test_watching import by_step
from toys import Crash, Fragile, Regression, series

import raytrain
from raytrain.watching import feed

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", WANDB_ERROR_REPORTING="false")
SECRET = "hunter2"
SETTINGS = {"batch_size": 8, "log_every": 1, "eval_every": 4, "name": "run"}


class Private(Fragile):
    def __init__(self, hub_token: str = SECRET, data: str = f"s3://key:{SECRET}@b/c", **rest):
        super().__init__(**rest)

    def loss(self, model, batch):
        return {"loss": super().loss(model, batch), "top@1": batch[1].mean()}


def interrupted_then_extended(fit, tmp_path, **settings):
    """The tracker has heard steps 5 and 6 when their checkpoint is lost."""
    task, settings = Private(trigger=str(tmp_path / "trigger")), SETTINGS | settings
    (tmp_path / "trigger").write_text("6")
    with pytest.raises(Crash):
        fit(task, steps=8, checkpoint_every=2, **settings)
    (tmp_path / "runs/run/checkpoints/step-000000006/manifest.json").unlink()
    fit(task, steps=8, **settings)
    return fit(task, steps=12, **settings)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def mlflow(store, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    return MlflowClient()


def mlflow_runs(client, project):
    runs = client.search_runs([client.get_experiment_by_name(project).experiment_id])
    return sorted(runs, key=lambda run: run.info.run_name)


def mlflow_series(client, tracked, name):
    return sorted((m.step, m.value) for m in client.get_metric_history(tracked.info.run_id, name))


def test_mlflow_has_one_run_with_each_step_once(fit, mlflow, store, tmp_path):
    run = interrupted_then_extended(fit, tmp_path, trackers="mlflow", project="one")
    (tracked,) = mlflow_runs(mlflow, "one")
    for name in ("train/loss", "val/loss", "train/epoch_loss", "train/top@1"):
        assert mlflow_series(mlflow, tracked, name.replace("@", "_")) == series(run, name) != []
    params, tags = tracked.data.params, tracked.data.tags
    assert (tracked.info.status, params["lr"], params["task.data"]) == (
        "FINISHED",
        "0.001",
        "s3://b/c",
    )
    assert (params["steps"], tags["raytrain.now.steps"]) == ("8", "12")
    assert float(tags["raytrain.score"]) == run.score
    assert SECRET.encode() not in Path(store.removeprefix("sqlite:///")).read_bytes()


def test_mlflow_nests_a_sweeps_trials_also_when_it_is_extended(tune, mlflow):
    settings = {"steps": 20, "trackers": "mlflow", "project": "many", "name": "sweep"}
    tune(Regression(), trials=2, **settings)
    sweep = tune(Regression(), trials=3, **settings)
    *trials, parent = mlflow_runs(mlflow, "many")
    assert len(trials) == 3
    assert float(parent.data.tags["raytrain.score"]) == sweep.best.score
    for record, tracked in zip(sweep.records, trials, strict=True):
        assert tracked.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert tracked.data.tags["raytrain.status"] == record.status
        assert float(tracked.data.params["lr"]) == record.settings["lr"]
        expected = series(sweep.run(record.number), "train/loss")
        assert mlflow_series(mlflow, tracked, "train/loss") == expected


def test_a_tracker_that_fails_loses_nothing_and_catches_up(fit, mlflow, capsys):
    settings = SETTINGS | {"steps": 300, "eval_every": 100, "trackers": "mlflow", "project": "late"}
    mlflow.delete_experiment(experiment := mlflow.create_experiment("late"))
    assert fit(Regression(), **settings).status == "finished"
    assert "mlflow is behind" in capsys.readouterr().err
    mlflow.restore_experiment(experiment)
    run = fit(Regression(), **settings)
    (tracked,) = mlflow_runs(mlflow, "late")
    assert mlflow_series(mlflow, tracked, "train/loss") == series(run, "train/loss")


def test_a_tracker_that_hangs_does_not_hold_up_the_result(fit, monkeypatch, capsys):
    never = threading.Event()
    monkeypatch.setattr(feed, "SECONDS_FOR_A_SILENT_TRACKER", 0.2)
    monkeypatch.setattr("raytrain.watching.to_mlflow.Mlflow.open", lambda *_: never.wait())
    assert fit(Regression(), steps=2, trackers="mlflow").status == "finished"
    assert "does not answer" in capsys.readouterr().err


def test_a_missing_package_is_named_before_training(fit, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.delitem(sys.modules, "raytrain.watching.to_wandb", raising=False)
    with pytest.raises(raytrain.InputError, match=r"pip install 'raytrain\[wandb\]'"):
        fit(Regression(), trackers="wandb")
    assert not (tmp_path / "runs").exists()


@pytest.fixture
def offline(tmp_path, monkeypatch):
    import wandb

    (folder := tmp_path / "offline").mkdir()
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(folder))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr(sys, "argv", ["raytrain", f"storage=s3://key:{SECRET}@b"])
    yield folder
    wandb.teardown()


def wandb_records(file):
    """What `wandb sync` would upload. The file is a LevelDB log behind a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) in range(1, 7):
            at += left
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def wandb_runs(folder):
    """By name: the ids, the groups, and the rows of every offline file."""
    runs = {}
    for file in folder.glob("wandb/offline-run-*/*.wandb"):
        assert SECRET.encode() not in file.read_bytes()
        records = list(wandb_records(file))
        run = next(record.run for record in records if record.HasField("run"))
        ids, rows = runs.setdefault(run.display_name, (set(), []))
        ids.add((run.run_id, run.run_group))
        for items in (record.history.item for record in records if record.HasField("history")):
            row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
            rows.append((row["_step"], {k: v for k, v in row.items() if k[0] != "_"}))
    return {name: (ids, sorted(rows, key=lambda r: r[0])) for name, (ids, rows) in runs.items()}


def without_timings(rows):
    return [(step, {k: v for k, v in row.items() if "perf/" not in k}) for step, row in rows]


def test_wandb_has_one_run_with_each_step_once_and_groups_trials(fit, tune, offline, tmp_path):
    run = interrupted_then_extended(fit, tmp_path, trackers="wandb")
    sweep = tune(Regression(), steps=20, trials=2, trackers="wandb", name="sweep")
    expected = {"run": run, "sweep/0000": sweep.run(0), "sweep/0001": sweep.run(1)}
    tracked = wandb_runs(offline)
    assert tracked.keys() == expected.keys()
    for name, (ids, rows) in tracked.items():
        assert [group for _, group in ids] == [name.rpartition("/")[0]]
        assert without_timings(rows) == without_timings(by_step(expected[name]).items())
    for file in offline.glob("wandb/offline-run-*/files/*"):
        assert SECRET.encode() not in file.read_bytes()


def test_nothing_is_left_in_the_folder_that_ray_deletes_after_a_job(
    fit, offline, tmp_path, monkeypatch
):
    from mlflow import MlflowClient

    job, results = tmp_path / "runtime_resources/working_dir_files/_pkg", tmp_path / "ray_results"
    job.mkdir(parents=True)
    monkeypatch.chdir(job)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("WANDB_DIR", "MLFLOW_TRACKING_URI"):
        monkeypatch.delenv(name, raising=False)
    run = fit(Regression(), steps=2, trackers="mlflow,wandb", storage=job / "out", name="run")
    assert run.path == str(results / "out/run")
    assert raytrain.write_report(run, "page.html") == str(results / "page.html")
    assert not list(job.iterdir())
    assert len(mlflow_runs(MlflowClient(f"sqlite:///{results}/mlflow.db"), "raytrain")) == 1
    assert wandb_runs(results).keys() == {"run"}
