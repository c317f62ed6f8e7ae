"""Runs and sweeps as they are stored. Nothing here starts Ray."""

import json
import os
import shlex
from functools import cached_property
from typing import Any, Literal

import pyarrow as pa

from raytrain.config import DEFAULT_STORAGE, Config
from raytrain.errors import InputError, StorageError
from raytrain.store.folder import Folder
from raytrain.store.history import read_history
from raytrain.store.manifests import TASK_AT_BEST, Manifest, best_file, readable_manifests
from raytrain.store.record import BEST, RUN, SWEEP, read_record
from raytrain.store.trials import Trial, ranked, read_trials, trial_folder


def load(path: str | os.PathLike[str]) -> "Run | Sweep":
    """Open a run or a sweep, finished or not, from its folder or URI."""
    folder = Folder(path)
    folder.probe()
    if folder.exists(SWEEP):
        return Sweep(folder)
    if folder.exists(RUN):
        return Run(folder)
    usual = Folder(DEFAULT_STORAGE) / folder.name
    is_there = folder.is_local and (usual.exists(RUN) or usual.exists(SWEEP))
    raise InputError(
        f"There is no run or sweep at {folder}: it has neither {RUN} nor {SWEEP}."
        + (f" Did you mean {str(usual)!r}?" if is_there else "")
    )


def best_run(given: "Run | Sweep | str | os.PathLike[str]") -> "Run":
    """The run, or the sweep's winner, provided that it has best weights."""
    found = given if isinstance(given, Run | Sweep) else load(given)
    run = found.best if isinstance(found, Sweep) else found
    if run is None or run.best_step is None:
        raise InputError(f"{found.path} has no best weights yet.")
    return run


class Run:
    """A run as it was when it was opened."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        newest = next(readable_manifests(folder), None)  # first: a sweep may be pruning it
        self._record = read_record(folder, RUN)
        self._summary = newest or self._record.get("pruned") or {"step": 0, "best": None}
        self.path = str(folder)
        self.config = _config_at(folder, self._record)
        self.task_identity: dict[str, Any] = self._record["task"]
        self.task_settings: dict[str, Any] = self._record["task"]["settings"]
        """The task's constructor arguments."""
        self.step: int = self._summary["step"]
        """The steps done at the newest checkpoint."""
        best = self._summary["best"] or {}
        self.score: float | None = best.get("score")
        """The best value of the deciding metric. None if there is no finite one yet."""
        self.ema_decay: float | None = best.get("ema_decay")
        """The average that gave `score`. None stands for the live weights."""
        self.best_step: int | None = best.get("step")
        self.stop_reason: str | None = self._summary.get("stopped")
        """Why it stopped early, if it did."""

    def __repr__(self) -> str:
        return f"Run({self.path!r}, {self.status}, step={self.step}, score={self.score})"

    @property
    def status(self) -> Literal["finished", "stopped_early", "diverged", "unfinished"]:
        if self._summary.get("diverged"):
            return "diverged"
        if self.stop_reason:
            return "stopped_early"
        return "finished" if self.step == self.config.steps else "unfinished"

    @property
    def weights_path(self) -> str | None:
        """The safetensors file of the best weights. It leaves out unchanged and tied ones."""
        has_file = self.best_step and "files" in self._summary
        return str(self.folder / best_file(self.best_step or 0)) if has_file else None

    @property
    def weights_are_one_file(self) -> bool:
        """Whether `weights_path` leaves nothing out."""
        file = best_file(self.best_step or 0)
        entries = self._manifest()["parts"]["best"]["dict"]
        places = ((name, list(v.values()) if isinstance(v, dict) else v) for name, v in entries)
        return all(place == [[file, name]] for name, place in places)

    @cached_property
    def provenance(self) -> dict[str, Any] | None:
        """The versions of Python and the packages, and the git commit. A trial has its sweep's."""
        is_trial = "provenance" not in self._record and self.folder.parent.name == "trials"
        record = read_record(self.folder.parent.parent, SWEEP) if is_trial else self._record
        return (record or {}).get("provenance")

    @cached_property
    def history(self) -> pa.Table:
        """Every logged value, in the columns `step`, `name` and `value`."""
        return read_history(self.folder)

    @cached_property
    def metrics(self) -> dict[str, float]:
        """The last value of each metric."""
        names, values = (self.history[column].to_pylist() for column in ("name", "value"))
        return dict(zip(names, values, strict=True))

    def weights(
        self, which: Literal["best", "last"] = "best", ema: float | None = None
    ) -> dict[str, Any]:
        """A state dict for the plain model: the one that gave `score`, or the newest one."""
        from raytrain.store.checkpoints import read_parts

        if which not in ("best", "last"):
            raise InputError(f"weights() takes 'best' or 'last', not {which!r}.")
        if ema is not None and which == "best":
            raise InputError(
                f"The best weights are one set already. Try weights('last', ema={ema})."
            )
        if ema is not None and ema not in self.config.decays:
            raise InputError(
                f"This run has no average with decay {ema}, only {self.config.decays}."
            )
        manifest = self._manifest()
        if which == "best" and not manifest["best"]:
            raise InputError(
                f"{self.path} has no best weights: {self.config.metric} has had no finite value."
            )
        part = "best" if which == "best" else "model" if ema is None else f"ema_{ema}"
        return read_parts(self.folder, manifest, [part])[part]

    def task_state(self, device: Any = "cpu") -> dict[str, Any]:
        """What the task's `state_dict` gave at `best_step`, such as its label names."""
        from raytrain.store.checkpoints import read_parts

        manifest = self._manifest()
        part = TASK_AT_BEST if TASK_AT_BEST in manifest["parts"] else "task"
        return read_parts(self.folder, manifest, [part], device)[part]

    def _manifest(self) -> Manifest:
        if "parts" in self._summary:
            return self._summary
        if "pruned" in self._record:
            raise StorageError(
                f"{self.path} lost in its sweep, so its weights were deleted. "
                "`fit` with its settings trains them again."
            )
        raise StorageError(f"{self.path} has no readable checkpoint.")


class Sweep:
    """A sweep as it was when it was opened."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._record = read_record(folder, SWEEP)
        self.records = read_trials(folder)
        """Everything that the search knows about each trial."""
        self.path = str(folder)
        self.config = _config_at(folder, self._record)
        """The settings that the trials start from."""
        # Left unset, the deciding metric depends on whether the trials found validation data.
        trained = next((trial for trial in self.records if trial.steps), None)
        if record := trained and read_record(trial_folder(folder, trained.number), RUN):
            self.config = self.config.replace(minimize=record["config"]["minimize"])
        self.provenance: dict[str, Any] | None = self._record.get("provenance")
        """The versions of Python and the packages, and the git commit."""

    def __repr__(self) -> str:
        return f"Sweep({self.path!r}, trials={len(self.records)}, best={self.best!r})"

    @cached_property
    def best(self) -> Run | None:
        """The best of the trials that ran to the end. None until one has a finite score."""
        winner = self._winner()
        return self.run(winner.number) if winner else None

    @property
    def settings_path(self) -> str:
        """The file that `raytrain fit` trains the winner from, once the sweep has ended."""
        return str(self.folder / BEST)

    @property
    def command(self) -> str:
        """What trains the winner again, in the same storage."""
        usual = self.folder.parent.path == Folder(DEFAULT_STORAGE).path
        storage = [] if usual else [f"storage={self.folder.parent}"]
        return shlex.join(["raytrain", "fit", self.settings_path, *storage])

    @property
    def schedule(self) -> list[dict[str, Any]]:
        """After population-based training: the winner's settings from each step on."""
        winner = self._winner()
        return winner.schedule if winner else []

    @cached_property
    def trials(self) -> pa.Table:
        """A row for each trial, with its settings, `steps` trained, `score` and `status`."""
        rows = [self._row(trial) for trial in self.records]
        names = dict.fromkeys([*(name for row in rows for name in row), "steps", "score", "status"])
        return pa.table({name: _column([row.get(name) for row in rows]) for name in names})

    def run(self, trial: int) -> Run:
        """One trial's run, by the number in the `trial` column."""
        folder = trial_folder(self.folder, trial)
        if not folder.exists(RUN):
            raise InputError(f"Trial {trial} of {self.path} has not trained.")
        return Run(folder)

    def _winner(self) -> Trial | None:
        return next(iter(ranked(self.records, self.config.sign)), None)

    def _row(self, trial: Trial) -> dict[str, Any]:
        settings = dict(trial.settings)
        if "warmup_share" in settings:
            record = read_record(trial_folder(self.folder, trial.number), RUN)
            settings["warmup_steps"] = record["config"]["warmup_steps"] if record else None
        return {"trial": trial.number, **settings} | {
            "ema_decay": trial.ema_decay,
            "steps": trial.steps,
            "score": trial.score,
            "status": trial.status,
            "error": trial.error,
        }


def _config_at(folder: Folder, record: dict[str, Any]) -> Config:
    return Config(**record["config"]).replace(storage=str(folder.parent), name=folder.name)


def _column(values: list[Any]) -> pa.Array:
    try:
        return pa.array(values)
    except pa.ArrowException:  # a choice between values of different types
        return pa.array([json.dumps(value) for value in values])
