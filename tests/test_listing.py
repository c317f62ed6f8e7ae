"""`raytrain runs`."""

import os
import re
import shutil
from pathlib import Path

import pytest
from toys import Regression

import raytrain
from raytrain import cli
from raytrain.cli.listing import list_entries
from raytrain.store import holder
from raytrain.store.folder import Folder

STORED = Path(__file__).parent / "formats/1"


def place(storage, name, kind="run", age=0):
    folder = shutil.copytree(STORED / kind, storage / name)
    for file in folder.iterdir():
        os.utime(file, (2e9 - age, 2e9 - age))
    return folder


def listed(capsys, storage):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["runs", str(storage)])
    return [re.split(r"  +", line) for line in capsys.readouterr().out.splitlines()]


def states(storage):
    return {entry.name: entry.state for entry in list_entries(Folder(storage))}


def test_runs_and_sweeps_newest_first(tmp_path, capsys):
    run, sweep = place(tmp_path, "a", age=20), place(tmp_path, "b", "sweep", age=10)
    shutil.rmtree(place(tmp_path, "c", age=30) / "checkpoints")
    (tmp_path / "other folder").mkdir()
    (tmp_path / "notes.txt").touch()
    scores = [f"val/loss={r.score:.4g}" for r in (raytrain.load(sweep).best, raytrain.load(run))]
    assert [row[:-1] for row in listed(capsys, f"storage={tmp_path}/")[1:]] == [
        ["b", "Regression", "finished", "2 trials ended", scores[0]],
        ["a", "Stored", "finished", "step 6/6", scores[1]],
        ["c", "Stored", "unfinished", "step 0/6"],
    ]
    assert states(f"file://{run}") == {"a": "finished"}
    assert listed(capsys, tmp_path / "absent") == [[f"There are no runs in {tmp_path}/absent."]]


def test_a_damaged_run_hides_no_other(tmp_path):
    place(tmp_path, "sound")
    (place(tmp_path, "cut") / "run.json").write_text('{"format"')
    (place(tmp_path, "hollow") / "run.json").write_text('{"format": 1}')
    (place(tmp_path, "trial", "sweep") / "trials/0000.json").write_text("[]")
    next(place(tmp_path, "manifest").rglob("manifest.json")).write_text("{}")
    unreadable = dict.fromkeys(["cut", "hollow", "trial", "manifest"], "unreadable")
    assert states(tmp_path) == {"sound": "finished", **unreadable}


def test_names_stay_text(tmp_path, capsys):
    for age, name in enumerate(["[bold]é :smile:", "a\x1b[2J\nb", os.fsdecode(b"caf\xe9")]):
        place(tmp_path, name, age=age)
    names = [row[0] for row in listed(capsys, tmp_path)[1:4]]
    assert names == ["[bold]é :smile:", r"a\x1b[2J\nb", r"caf\udce9"]


@pytest.mark.parametrize("here", [True, False])
def test_only_a_live_driver_counts_as_running(tmp_path, monkeypatch, here):
    monkeypatch.setattr(holder, "_SECONDS_BETWEEN_BEATS", 0.3)
    if not here:
        monkeypatch.setattr(holder, "_machine", lambda: None)
    live, dead = place(tmp_path, "live"), place(tmp_path, "dead")
    with holder.held(Folder(live), print):
        (file,) = live.glob(".holder-*[!l]")
        (dead / file.name).write_text(file.read_text().replace('"started": ', '"started": 1'))
        assert states(tmp_path) == {"live": "running", "dead": "finished"}
    assert states(tmp_path)["live"] == "finished"


def test_a_sweep_that_ran_out_of_time_is_not_finished(tune, tmp_path):
    settings = {"steps": 1, "scheduler": "none", "name": "sweep"}
    tune(Regression(), trials=1, **settings)
    tune(Regression(), trials=2, max_seconds=1e-9, **settings)
    assert states(tmp_path / "runs") == {"sweep": "unfinished"}
    tune(Regression(), trials=2, **settings)
    assert states(tmp_path / "runs") == {"sweep": "finished"}


def test_a_sweep_that_gave_up_has_failed(tune, tmp_path):
    class Broken(Regression):
        def loss(self, model, batch):
            raise KeyError

    with pytest.raises(raytrain.WorkerError, match="failed alike"):
        tune(Broken(), name="sweep")
    assert states(tmp_path / "runs") == {"sweep": "failed"}
