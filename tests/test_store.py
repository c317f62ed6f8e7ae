"""The run directory: what is in it, and what survives which accident."""

import errno
import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
from torch import nn
from toys import Noisy, Regression, assert_equal, assert_same_run, series

import raytrain
from raytrain.store import folder, history

SETTINGS = {"steps": 9, "batch_size": 8, "lr": 0.05, "ema_decay": 0.8, "checkpoint_every": 3}


class Killed(BaseException):
    pass


def test_a_kill_at_any_stage_of_a_save_loses_nothing(fit, monkeypatch):
    unbroken = fit(Noisy(), **SETTINGS)
    write, delete = folder.Folder._write, folder.Folder.delete
    for allowed in range(1000):
        operations = iter(range(allowed))

        def counted(operation, operations=operations):
            def call(*arguments):
                if next(operations, None) is None:
                    raise Killed
                operation(*arguments)

            return call

        with monkeypatch.context() as patch:
            patch.setattr(folder.Folder, "_write", counted(write))
            patch.setattr(folder.Folder, "delete", counted(delete))
            try:
                fit(Noisy(), name=str(allowed), **SETTINGS)
                break
            except Killed:
                pass
        assert_same_run(fit(Noisy(), name=str(allowed), **SETTINGS), unbroken)
    assert 15 < allowed < 100


@pytest.mark.parametrize("failures", [2, 1000])
def test_a_full_disk(fit, tmp_path, monkeypatch, failures):
    write, left = folder.Folder._write, iter(range(failures))

    def failing(self, name, *blocks):
        if name.endswith("000006/optimizer.safetensors") and next(left, None) is not None:
            raise OSError(errno.ENOSPC, "full")
        write(self, name, *blocks)

    monkeypatch.setattr(folder, "_RETRY_DELAYS", (0, 0, 0))
    monkeypatch.setattr(folder.Folder, "_write", failing)
    if failures == 2:
        assert fit(Noisy(), **SETTINGS).status == "finished"
        return
    with pytest.raises(raytrain.StorageError, match=r"run/checkpoints/.*No space left on device"):
        fit(Noisy(), name="run", **SETTINGS)
    earlier = raytrain.load(tmp_path / "runs/run")
    assert earlier.status == "unfinished"
    assert_equal(earlier.weights("last"), fit(Noisy(), **SETTINGS | {"steps": 3}).weights("last"))


@pytest.mark.parametrize("file", ["model.safetensors", "optimizer.safetensors", "manifest.json"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(fit, capsys, file):
    run = fit(Noisy(), name="run", **SETTINGS)
    path = Path(run.path, "checkpoints/step-000000009", file)
    data = bytearray(path.read_bytes())
    data[9 if file == "manifest.json" else -1] ^= 1
    path.write_bytes(data)
    if file == "model.safetensors":
        with pytest.raises(raytrain.StorageError, match=f"{file} is damaged"):
            run.weights("last")
    assert_same_run(fit(Noisy(), name="run", **SETTINGS), fit(Noisy(), **SETTINGS))
    assert "Passing over the checkpoint of step 9" in capsys.readouterr().err


def test_a_run_whose_checkpoints_are_all_damaged_is_not_started_over(fit):
    run = fit(Noisy(), name="run", **SETTINGS)
    for path in Path(run.path).glob("checkpoints/*/model.safetensors"):
        path.write_bytes(b"")
    with pytest.raises(raytrain.StorageError, match="No checkpoint"):
        fit(Noisy(), name="run", **SETTINGS)
    assert len(list(Path(run.path).glob("checkpoints/*/manifest.json"))) == 2


class Distilled(Regression):
    """A large frozen table, a teacher that follows the student, tied weights, and task state."""

    def model(self):
        model = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("student", "tied", "teacher")})
        model["tied"].weight = model["student"].weight
        model["teacher"].requires_grad_(False)
        model["table"] = nn.Embedding(50_000, 4).requires_grad_(False)
        return model

    def setup(self):
        self.kept = {"labels": ("é", "b"), 3: np.arange(2), "seen": torch.zeros(())}

    def loss(self, model, batch):
        output = model["tied"](model["student"](batch[0])) + self.kept["seen"]
        return (output - model["teacher"](batch[0]) - batch[1]).square().mean()

    def after_step(self, model):
        self.kept["seen"] += 0.01
        if self.step > 4:  # so the first checkpoint finds it unchanged
            model["teacher"].weight.data.lerp_(model["student"].weight, 0.5)

    def state_dict(self):
        return self.kept

    def load_state_dict(self, state):
        self.kept = state


def test_teacher_tied_weights_and_task_state_are_resumed(fit):
    settings, task = SETTINGS | {"eval_every": 3}, Distilled()
    fit(Distilled(), name="run", **settings | {"steps": 6})
    run = fit(task, name="run", **settings)
    assert_same_run(run, fit(Distilled(), **settings))
    assert (task.kept["labels"], task.kept[3].tolist()) == (("é", "b"), [0, 1])
    torch.manual_seed(0)
    initial = task.model()
    for weights in (run.weights(), run.weights("last"), run.weights("last", ema=0.8)):
        assert weights["tied.weight"] is weights["student.weight"]
        assert torch.equal(weights["table.weight"], initial["table"].weight)
        task.model().load_state_dict(weights, strict=True)
    assert not torch.equal(run.weights("last")["teacher.weight"], initial["teacher"].weight)


def test_unchanged_weights_are_stored_once(fit):
    run = fit(Distilled(), **SETTINGS)
    total = sum(path.stat().st_size for path in Path(run.path).rglob("*") if path.is_file())
    total -= Path(run.path, "report.html").stat().st_size
    assert 800_000 < total < 850_000  # the table is 800,000 bytes


def test_the_files_are_plain_and_loading_unpickles_nothing(fit, tmp_path, monkeypatch):
    run = fit(Regression(), name="ünï code #1", **SETTINGS)
    files = [path for path in Path(run.path).rglob("*") if path.is_file()]
    kinds = {path.suffix for path in files if "tfevents" not in path.name}
    assert kinds == {".json", ".safetensors", ".parquet", ".txt", ".html"}
    assert sorted(os.listdir(f"{run.path}/checkpoints")) == ["step-000000006", "step-000000009"]
    Regression().model().load_state_dict(safetensors.torch.load_file(run.weights_path))
    assert pq.read_table(f"{run.path}/metrics") == run.history
    assert run.history.schema.types == [pa.int64(), pa.string(), pa.float64()]

    weights = run.weights()
    moved = shutil.move(run.path, tmp_path / "moved")
    for module, name in ((pickle, "loads"), (pickle, "load"), (torch, "load")):
        monkeypatch.delattr(module, name)
    assert_equal(raytrain.load(f"{moved}/").weights(), weights)


def test_a_uri_is_a_storage(fit, tmp_path):
    run = fit(Regression(), steps=2, name="a b", storage=(tmp_path / "there").as_uri())
    assert raytrain.load((tmp_path / "there/a b").as_uri()).score == run.score


def test_credentials_in_a_uri_are_not_shown():
    child = folder.Folder("s3://key:secret@bucket/runs?region=us-east-1") / "a b"
    assert str(child) == "s3://bucket/runs/a%20b?region=us-east-1"
    assert folder.Folder(child.location).path == child.path == "bucket/runs/a b"


def test_a_newer_format_is_refused(fit):
    record = Path(fit(Regression(), steps=1).path, "run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 99}))
    with pytest.raises(raytrain.StorageError, match="Upgrade raytrain"):
        raytrain.load(record.parent)


def test_history_spans_files_and_is_cut_back_to_the_checkpoint(fit, monkeypatch):
    monkeypatch.setattr(history, "SEGMENT_ROWS", 15)
    run = fit(Noisy(), name="run", **SETTINGS)
    assert len(os.listdir(f"{run.path}/metrics")) > 3
    shutil.rmtree(f"{run.path}/checkpoints/step-000000009")
    again = fit(Noisy(), name="run", **SETTINGS)
    assert [step for step, _ in series(again, "train/loss")] == list(range(1, 10))


def test_checkpoints_are_also_taken_by_time(fit):
    run = fit(Regression(), steps=5, checkpoint_seconds=1e-9)
    assert sorted(os.listdir(f"{run.path}/checkpoints")) == ["step-000000004", "step-000000005"]


def test_tensorboard_reads_the_metrics_and_previews(fit):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    class Shown(Regression):
        def preview(self, model, batch):
            return {"picture": torch.rand(3, 5, 7), "caption": "<b>text</b>"}

    run = fit(Shown(), steps=6, eval_every=3)
    events = EventAccumulator(f"{run.path}/tensorboard").Reload()
    shown = [(event.step, pytest.approx(event.value)) for event in events.Scalars("val/loss")]
    assert series(run, "val/loss") == shown
    assert [(e.step, e.width, e.height) for e in events.Images("preview/picture")][1] == (6, 7, 5)
    caption = events.Tensors("preview/caption/text_summary")[0]
    assert caption.tensor_proto.string_val == [b"    <b>text</b>"]


def test_log_lines_are_time_stamped(fit):
    import re

    lines = Path(fit(Regression(), steps=4).path, "log.txt").read_text().splitlines()
    assert all(re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d  ", line) for line in lines)
    assert "step 4/4" in lines[-1]


def test_a_read_that_fails_is_no_reason_to_drop_a_checkpoint(fit, monkeypatch):
    run, read = fit(Noisy(), name="run", **SETTINGS), folder.Folder._read

    def failing(self, name, start):
        if name.endswith("000009/model.safetensors"):
            raise OSError(errno.EIO, "unwell")
        return read(self, name, start)

    monkeypatch.setattr(folder, "_RETRY_DELAYS", ())
    monkeypatch.setattr(folder.Folder, "_read", failing)
    with pytest.raises(raytrain.StorageError, match="Input/output error"):
        fit(Noisy(), name="run", **SETTINGS)
    assert raytrain.load(run.path).step == 9


def test_a_damaged_history_does_not_block_training(fit, capsys):
    run = fit(Noisy(), name="run", **SETTINGS)
    next(Path(run.path).glob("metrics/*")).write_bytes(b"")
    assert fit(Noisy(), name="run", **SETTINGS | {"steps": 10}).metrics["val/loss"] > 0
    assert "part of the history is lost" in capsys.readouterr().err
