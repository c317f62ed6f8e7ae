"""Callbacks, early stopping and provenance."""

import json
import math
import subprocess
import threading
from importlib.metadata import version
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import Crash, Fragile, Regression, assert_equal, assert_same_run, series, wait_for

import raytrain
from raytrain.cli.summaries import describe_run
from raytrain.config import Config
from raytrain.engine.stopping import Stopping
from raytrain.engine.worker.group import Group
from raytrain.settings_input import read_settings
from raytrain.store import history
from raytrain.store.folder import Folder
from raytrain.watching import Callback, feed

NOISY = {"steps": 60, "batch_size": 8, "lr": 0.2, "eval_every": 2}


def first_stop(scores, patience, margin=0.0, warmup=0):
    """By hand, for a metric that should fall."""
    to_beat, since = math.inf, 0
    for step, score in scores:
        if to_beat - score > margin:
            to_beat, since = score, step
        elif sum(max(since, warmup) < other <= step for other, _ in scores) == patience:
            return step
    return None


def by_step(run):
    steps = {}
    for row in run.history.to_pylist():
        steps.setdefault(row["step"], {})[row["name"]] = row["value"]
    return steps


class Notes(Callback):
    def __init__(self):
        self.heard = {}

    def on_start(self, run):
        self.heard[run.path] = [run.config.steps]

    def on_metrics(self, run, step, metrics):
        self.heard[run.path].append((step, metrics))

    def on_end(self, run):
        self.heard[run.path].append(run.status)


class Below(Callback):
    def __init__(self, limit):
        self.limit = limit

    def should_stop(self, evaluation):
        return evaluation.score < self.limit


@given(
    st.lists(st.sampled_from([0.0, 0.25, 0.5, 1.0, 2.0, math.nan]), max_size=12),
    st.integers(1, 4),
    st.sampled_from([0.0, 0.25]),
    st.integers(0, 5),
    st.sampled_from([("minimize", 1), ("maximize", -1)]),
)
def test_the_stop_is_as_by_hand_with_a_restart_at_every_step(costs, patience, margin, warmup, goal):
    settings = {"patience": patience, "min_improvement": margin, "warmup_steps": warmup}
    config, saved, stop = Config(steps=99, **settings, **{goal[0]: "val/x"}), None, None
    for step, cost in enumerate(costs, 1):
        stopping = Stopping(config, Group(), (), saved)
        stopping.consider(step, {None: {"val/x": goal[1] * cost}}, {})
        saved = json.loads(json.dumps(stopping.summary()))
        stop = stop or (stopping.reason and step)
    assert stop == first_stop(list(enumerate(costs, 1)), patience, margin, warmup)


def test_an_early_stop_survives_an_interruption_and_is_final(fit, tmp_path):
    task = Fragile(str(tmp_path / "trigger"))
    stop = first_stop(series(fit(task, **NOISY), "val/loss"), patience=3)
    settings = NOISY | {"patience": "3", "checkpoint_every": 1}
    whole = fit(task, **settings)
    assert (whole.status, whole.step) == ("stopped_early", stop)
    assert f"Stopped early at step {stop}: val/loss has not improved" in describe_run(whole)

    (tmp_path / "trigger").write_text(str(stop - 1))
    with pytest.raises(Crash):
        fit(task, name="broken", **settings)
    for steps in (60, 60, 90):
        again = fit(task, name="broken", **settings | {"steps": steps})
        assert (again.status, again.step) == ("stopped_early", stop)
        assert_same_run(again, whole)
    with pytest.raises(raytrain.InputError, match="patience: was 3, now None"):
        fit(task, name="broken", **NOISY)


def test_the_step_of_a_stop_has_the_tasks_own_metrics(fit):
    class Counted(Regression):
        def predict(self, model, batch):
            return list(batch[1])

        def metrics(self, predictions):
            return {"count": len(predictions)}

    run = fit(Counted(), **NOISY, metrics_every=50, callbacks=[Below(math.inf)])
    assert (run.stop_reason, series(run, "val/count")) == ("Below said so", [(2, 11)])


def test_a_trial_that_stops_early_can_win_and_equals_its_fit(fit, tune):
    notes, space = Notes(), {"lr": {"grid": [1e-5, 0.1, 0.2]}}
    settings = {"steps": 200, "batch_size": 8, "eval_every": 2, "patience": 2, "name": "sweep"}
    sweep = tune(Regression(), space=space, callbacks=[notes], **settings)
    assert sweep.best.status == "stopped_early"
    assert {t.state for t in sweep.records if t.stopped_early} == {"finished early"}
    again = read_settings(sweep.settings_path)
    again = {key: value for key, value in again.items() if not key.startswith("task")}
    assert_same_run(fit(Regression(), **again), sweep.best)
    for run in map(sweep.run, range(3)):
        assert notes.heard[run.path] == [200, *by_step(run).items(), run.status]
        assert run.provenance == sweep.provenance is not None

    later = Notes()
    assert tune(Regression(), space=space, callbacks=[later], **settings).trials == sweep.trials
    assert not later.heard


def test_a_callback_hears_each_step_once_however_the_run_ends(fit, tmp_path):
    task, first, second = Fragile(str(tmp_path / "trigger")), Notes(), Notes()
    (tmp_path / "trigger").write_text("5")
    settings = NOISY | {"epochs": 2, "steps": None, "checkpoint_every": 4, "name": "run"}
    with pytest.raises(Crash):
        fit(task, callbacks=[first], **settings)
    run = fit(task, callbacks=[second], **settings)
    steps = list(by_step(run).items())
    assert first.heard == {run.path: [10, *steps[:2], "unfinished"]}
    assert second.heard == {run.path: [10, *steps[2:], "finished"]}


def test_a_callback_hears_a_run_while_it_trains(fit, monkeypatch):
    monkeypatch.setattr(feed, "SECONDS_BETWEEN_LOOKS", 0.02)
    notes = Notes()

    class Waiting(Regression):
        def after_step(self, model):
            if self.step == 5:
                wait_for(lambda: any(len(heard) > 1 for heard in notes.heard.values()), 60)

    run = fit(Waiting(), steps=8, log_every=1, checkpoint_every=2, callbacks=[notes])
    assert notes.heard[run.path] == [8, *by_step(run).items(), "finished"]


def test_later_steps_are_found_in_any_file_of_the_history(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "SEGMENT_ROWS", 3)
    writer = history.HistoryWriter(folder := Folder(tmp_path), 0, print)
    for step in range(1, 9):
        writer.add(step, {"a": step})
        writer.add(step, {"b": -step})
    writer.flush()
    for after in range(9):
        expected = {step: {"a": step, "b": -step} for step in range(after + 1, 9)}
        assert history.read_steps(folder, after) == expected


def test_a_broken_callback_costs_neither_the_run_nor_the_others(fit, capsys):
    class Broken(Callback):
        def on_metrics(self, run, step, metrics):
            raise OSError("no route to s3://key:hunter2@bucket")

    run = fit(Regression(), steps=4, callbacks=[Broken(), notes := Notes()])
    assert notes.heard[run.path][-1] == "finished"
    shown = capsys.readouterr().err
    assert shown.count("Broken failed") == 1
    assert "hunter2" not in shown


def test_unusable_callbacks_are_refused_before_anything_is_written(fit, tmp_path):
    for callbacks in ([Notes], "mine.py:Notes", [Below(threading.Lock())]):
        with pytest.raises(raytrain.InputError, match=r"instances of|cannot be sent"):
            fit(Regression(), callbacks=callbacks)
    assert not (tmp_path / "runs").exists()


def test_the_commit_and_the_packages_are_recorded_but_may_change(fit, tmp_path):
    def git(*words):
        author = ["-c", "user.name=a", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=0"]
        return subprocess.check_output(["git", *author, *words], cwd=code, text=True).strip()

    (code := tmp_path / "code").mkdir()
    source = "import toys\nclass Mine(toys.Regression): pass\n"
    (code / "mine.py").write_text(source)
    task = f"{code}/mine.py:Mine"
    for words in ("init -q", "add .", "commit -qm first"):
        git(*words.split())
    (code / "new.py").write_text(source)
    clean = {"commit": git("rev-parse", "HEAD"), "dirty": False}
    first = fit(task, steps=2, name="run")
    assert first.provenance["git"] == clean
    assert first.provenance["packages"]["torch"] == version("torch")
    assert json.loads(Path(first.path, "run.json").read_text())["provenance"] == first.provenance
    assert fit(task, steps=3, name="run").provenance == first.provenance
    assert fit(f"{code}/new.py:Mine", steps=1).provenance["git"]["dirty"]

    (code / "mine.py").write_text(source + "# changed\n")
    run = fit(task, steps=4, name="run")
    (later,) = run.provenance["later"]
    assert (run.provenance["git"], later["git"]) == (clean, clean | {"dirty": True})
    assert later["after_steps"] == 3
    assert_equal(run.weights("last"), fit(task, steps=4).weights("last"))
