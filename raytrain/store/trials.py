"""A sweep's record of each trial: `trials/0007.json`, beside the run in `trials/0007/`."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from raytrain.store.folder import Folder
from raytrain.store.manifests import prune, readable_manifests
from raytrain.store.record import RUN, read_record

Status = Literal["pending", "running", "waiting", "stopped", "finished", "diverged", "failed"]
CONCLUDED = ("stopped", "finished", "diverged", "failed")


@dataclass(eq=False)
class Trial:
    number: int
    settings: dict[str, Any]
    point: list[float] | None = None
    """Where the settings lie in the unit cube of the space."""
    cohort: int = 0
    """The first of the `cohort_size` trials that it competes with."""
    cohort_size: int = 1
    wave: list[int] = field(default_factory=list)
    """The first trial that was proposed together with it, and the one after the last."""
    status: Status = "pending"
    rung: int = 0
    """The rung that it is training towards, or waiting at."""
    rung_scores: list[float | None] = field(default_factory=list)
    steps: int = 0
    score: float | None = None
    ema_decay: float | None = None
    error: str | None = None
    schedule: list[dict[str, Any]] = field(default_factory=list)
    """Population-based training: from which step on it had which settings, and whose weights."""
    inherit: int | None = None
    """The trial whose checkpoint it has yet to take over."""
    stopped_early: bool = False
    """It finished, and can win, but `patience` or a callback ended it before its last step."""

    @property
    def state(self) -> str:
        """The status, for people."""
        return "finished early" if self.stopped_early else self.status

    @property
    def has_standing(self) -> bool:
        return self.score is not None and self.status not in ("diverged", "failed")


def trial_folder(sweep: Folder, number: int) -> Folder:
    return sweep / f"trials/{number:04d}"


def write_trial(sweep: Folder, trial: Trial) -> None:
    sweep.write_json(f"trials/{trial.number:04d}.json", dataclasses.asdict(trial))


def read_trials(sweep: Folder) -> list[Trial]:
    names = [name for name in sweep.names("trials") if name.endswith(".json")]
    trials = [Trial(**sweep.read_json(f"trials/{name}")) for name in names]
    return sorted(trials, key=lambda trial: trial.number)


def ranked(trials: list[Trial], sign: int) -> list[Trial]:
    """The trials that can win, best first: those that ran to the end and have a finite score."""
    full = [t for t in trials if t.status == "finished" and t.score is not None]
    return sorted(full, key=lambda trial: (sign * (trial.score or 0.0), trial.number))


def by_standing(trials: Iterable[Trial], sign: int) -> list[Trial]:
    """Those that have come furthest first, since only they can win, and then by their scores."""

    def standing(trial: Trial) -> tuple[Any, ...]:
        rung = -math.inf if trial.status == "finished" else -trial.rung
        return not trial.has_standing, rung, sign * (trial.score or 0.0), trial.number

    return sorted(trials, key=standing)


def drop_weights(run: Folder) -> None:
    """Delete a losing trial's checkpoints. Its score, settings and history stay."""
    newest = next(readable_manifests(run), None)
    if newest and (record := read_record(run, RUN)):
        summary = {key: newest.get(key) for key in ("step", "best", "diverged", "stopped")}
        run.write_json(RUN, record | {"pruned": summary})
    prune(run, keep=[])
