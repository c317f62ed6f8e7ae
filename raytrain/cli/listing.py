"""`raytrain runs`: what a storage folder holds."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from pyarrow import fs as pafs
from rich.cells import cell_len

from raytrain.errors import InputError
from raytrain.output.log import short
from raytrain.results import Run, Sweep
from raytrain.store.destinations import destination
from raytrain.store.folder import Folder
from raytrain.store.holder import is_held
from raytrain.store.manifests import committed_steps
from raytrain.store.record import BEST, RUN, SWEEP, read_record
from raytrain.store.trials import CONCLUDED, ranked

_READERS = 16


class Entry(NamedTuple):
    name: str
    changed: float
    state: str
    task: str = ""
    progress: str = ""
    score: str = ""
    problem: str = ""


def describe_storage(storage: str) -> str:
    root = destination(storage)
    root.probe()
    if not (entries := list_entries(root)):
        return f"There are no runs in {root}."
    rows = [("NAME", "TASK", "STATE", "PROGRESS", "SCORE", "CHANGED")]
    for e in entries:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(e.changed)) if e.changed else ""
        rows.append((_plain(e.name), _plain(e.task), e.state, e.progress, _plain(e.score), when))
    widths = [max(map(cell_len, column)) + 2 for column in zip(*rows, strict=True)]
    lines = [
        "".join(cell + " " * (w - cell_len(cell)) for cell, w in zip(row, widths, strict=True))
        for row in rows
    ]
    problems = [_plain(f"{e.name}: {e.problem}") for e in entries if e.problem]
    return "\n".join([*map(str.rstrip, lines), *([""] if problems else []), *problems])


def list_entries(root: Folder) -> list[Entry]:
    """Newest first. A run or a sweep in the place of a storage folder lists itself."""
    if root.exists(RUN) or root.exists(SWEEP):
        folders = [root]
    else:
        folders = [root / name for name in _subfolders(root)]
    with ThreadPoolExecutor(_READERS) as readers:
        entries = [entry for entry in readers.map(_entry, folders) if entry]
    return sorted(entries, key=lambda entry: (-entry.changed, entry.name))


def _subfolders(root: Folder) -> list[str]:
    if not root.is_local:
        return root.names()
    try:  # pyarrow gives up on a whole folder for one name that is not UTF-8
        return [entry.name for entry in os.scandir(root.path or "/") if entry.is_dir()]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"Cannot list {root}: {error.strerror}.") from None


def _entry(folder: Folder) -> Entry | None:
    changed = 0.0
    try:
        if not (folder.exists(RUN) or folder.exists(SWEEP)):
            return None
        infos = folder.fs.get_file_info(pafs.FileSelector(folder.path))
        times = {info.base_name: info.mtime_ns / 1e9 for info in infos if info.is_file}
        changed = max(times.get(name, 0.0) for name in times if name.endswith((".json", ".txt")))
        entry = (_of_sweep if SWEEP in times else _of_run)(folder, changed)
        return entry._replace(state="running") if is_held(folder, times) else entry
    except Exception as error:  # a damaged record can be wrong in any way
        problem = (
            str(error) if isinstance(error, OSError) else f"its records are damaged: {error!r}"
        )
        return Entry(folder.name, changed, "unreadable", problem=problem[:300])


def _of_run(folder: Folder, changed: float) -> Entry:
    run = Run(folder)
    if not run.step and committed_steps(folder):
        raise OSError("none of its checkpoints can be read.")
    progress = f"step {run.step}/{run.config.steps}" if run.config.steps else f"step {run.step}"
    score = _score(run.config.metric, run.score)
    return Entry(folder.name, changed, run.status, run.task_identity["class"], progress, score)


def _of_sweep(folder: Folder, changed: float) -> Entry:
    sweep = Sweep(folder)
    record, trials, state = read_record(folder, SWEEP), sweep.records, "unfinished"
    ended = sum(trial.status in CONCLUDED for trial in trials)
    if ended == len(trials) and folder.exists(BEST) and not record.get("out_of_time"):
        state = "finished"
    elif any(trial.error for trial in trials) and not any(t.has_standing for t in trials):
        state = "failed"
    elif trials and all(trial.status == "diverged" for trial in trials):
        state = "diverged"
    score = ""
    if best := ranked(trials, sweep.config.sign):
        score = _score(sweep.config.metric, best[0].score)
    progress = f"{ended} trial{'' if ended == 1 else 's'} ended"
    return Entry(folder.name, changed, state, record["task"]["class"], progress, score)


def _score(metric: str, value: float | None) -> str:
    return "" if value is None else f"{metric}={short(value)}"


def _plain(text: str) -> str:
    """Control characters are spelt out, so that a name cannot steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
