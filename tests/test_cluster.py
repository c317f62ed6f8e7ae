"""A stock cluster whose nodes come and go, reached through RAY_ADDRESS and `ray job submit`."""

import contextlib
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import TESTS
from nodes import Nodes
from soak import Soak
from test_search import rows
from toys import Located, Slow, assert_close, assert_same_run, notes, series, wait_for

import raytrain


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("home"), dashboard=True) as nodes:
        yield nodes


@contextlib.contextmanager
def running(nodes, command, *words):
    """The command, held back by a brake for the length of the block. It must then succeed."""
    command.environment = nodes.for_drivers
    (command.folder / "brake").touch()
    process = command.start(*words, "storage=runs", "name=run")
    try:
        yield process
        (command.folder / "brake").unlink()
        _, err = process.communicate()
    finally:
        process.kill()
    assert process.returncode == 0, err


def test_a_run_goes_from_2_workers_to_1_to_3_and_leaves_a_node_on_notice(nodes, command, fit):
    def trains_on(size, steps=1):
        def enough():
            assert process.poll() is None, process.communicate()
            last = notes(command.folder / "notes")[-steps * size :]
            return len(last) == steps * size and {note["size"] for note in last} == {size} and last

        return wait_for(enough)[-1]["pid"]

    nodes.resize(2)
    settings = {"steps": 900, "batch_size": 12, "micro_batch_size": 2, "ema_decay": 0.9}
    words = [f"{key}={value}" for key, value in (settings | {"checkpoint_every": 10}).items()]
    task = ["toys:Located", f"task.folder={command.folder}", "workers=1:3"]
    with running(nodes, command, "fit", *task, *words) as process:
        nodes.kill(nodes.node_of(trains_on(2, steps=15)))
        trains_on(1)
        nodes.resize(3)
        doomed = nodes.node_of(trains_on(3))
        nodes.give_notice(doomed)
        trains_on(2)
        nodes.kill(doomed)

    run, fixed = raytrain.load(command.folder / "runs/run"), fit(Located(), **settings)
    for ema in (None, 0.9):
        assert_close(run.weights("last", ema=ema), fixed.weights("last", ema=ema))
    for name in ("train/loss", "train/lr", "ema_0.9/val/loss"):
        assert series(run, name) == [(s, pytest.approx(v, 1e-4)) for s, v in series(fixed, name)]
    log = Path(run.path, "log.txt").read_text()
    resizes = re.findall(r"Resized from (\d) to (\d) workers at step \d+, at a cost of (\d+)", log)
    assert resizes[0][:2] == ("2", "1")
    assert int(resizes[0][2]) <= 20
    assert [resize[1:] for resize in resizes[-2:]] == [("3", "0"), ("2", "0")]


def test_a_kill_of_each_kind_changes_nothing(nodes, tmp_path):
    Soak(nodes, tmp_path, kills=4, seed=0).run()


def job(nodes, verb, *words):
    command = ["ray", "job", verb, f"--address={nodes.dashboard}", *map(str, words)]
    return subprocess.run(command, env=nodes.environment, capture_output=True, text=True)


def test_a_submitted_job_finds_its_files_and_its_results_last(nodes, tmp_path):
    nodes.resize(1)
    (tmp_path / "data.txt").write_text("24")
    (tmp_path / "mine.py").write_text(
        "import toys\n"
        "class Mine(toys.Regression):\n"
        "    def setup(self):\n"
        "        self.examples = int(open('data.txt').read())\n"
    )
    submit = ("submit", f"--working-dir={tmp_path}", "--", "raytrain")
    words = ("epochs=2", "batch_size=4", "trials=3", "storage=out", "name=a")
    done = job(nodes, *submit, "tune", "mine:Mine", *words)
    assert done.returncode == 0, done.stdout + done.stderr
    sweep = raytrain.load(nodes.home / "ray_results/out/a")
    assert sweep.best.step == 12
    assert f"Weights: {sweep.best.weights_path}" in done.stdout

    done = job(nodes, *submit, "fit", "mine.py:Mine", "workers=9")
    assert done.returncode != 0
    assert "workers=9 does not fit. The cluster has " in done.stdout


def test_a_stopped_job_saves_and_the_same_submission_goes_on(nodes, tmp_path, fit):
    nodes.resize(1)  # so the second job can only run if the first has freed its CPU
    (code := tmp_path / "code").mkdir()
    shutil.copy(TESTS / "toys.py", code / "mine.py")
    (tmp_path / "brake").touch()
    options = (f"--working-dir={code}", f"--runtime-env={TESTS}/../cluster/runtime-env.yaml")
    words = ("--", "raytrain", "fit", "mine:Located", f"task.folder={tmp_path}", "steps=900")
    assert not job(
        nodes, "submit", "--no-wait", "--submission-id=first", *options, *words, "name=b"
    ).returncode
    wait_for(lambda: notes(tmp_path / "notes"))
    assert "Job 'first' was stopped" in job(nodes, "stop", "first").stdout
    (tmp_path / "brake").unlink()
    done = job(nodes, "submit", *options, *words, "name=b")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\d\d  Continuing from step [1-9].*\n.*  step \d+/900  train/", done.stdout)
    assert [note["step"] for note in notes(tmp_path / "notes")] == list(range(900))
    assert_same_run(raytrain.load(nodes.home / "ray_results/b"), fit(Located(), steps=900))


def test_a_sweep_grows_with_the_cluster_and_survives_a_lost_node(nodes, command, tune):
    nodes.resize(1)
    folder = command.folder
    settings = {"trials": 3, "steps": 1400, "checkpoint_every": 20, "scheduler": "none"}
    with running(nodes, command, "tune", "toys:Slow", *(f"{k}={v}" for k, v in settings.items())):
        first = wait_for(lambda: notes(folder / "notes"))[0][2]
        added = nodes.add()
        wait_for(
            lambda: any(pid != first and step > 30 for _, step, pid in notes(folder / "notes"))
        )
        nodes.kill(added)
    sweep = raytrain.load(folder / "runs/run")
    assert rows(sweep) == rows(tune(Slow(notes=os.devnull), **settings))
    assert "Continuing from step" in Path(sweep.run(1).path, "log.txt").read_text()


def test_a_sweep_ends_cleanly_while_a_group_still_waits_for_resources(nodes, command):
    nodes.resize(2)
    command.environment = nodes.for_drivers
    hold_one_cpu = (
        "import ray, time; ray.init(); ray.get(ray.util.placement_group([{'CPU': 1}]).ready());"
        "open('held', 'w'); time.sleep(300)"
    )
    holder = command.start(program=("-c", hold_one_cpu))
    try:
        wait_for((command.folder / "held").exists)
        done = command("tune", "digits", "steps=5", "trials=2", "storage=runs", "name=sweep")
    finally:
        holder.kill()
    assert done.returncode == 0, done.stderr
    assert "2 at a time" in done.stderr
    assert (command.folder / "runs/sweep/best.toml").exists()
