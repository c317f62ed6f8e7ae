"""What a sweep asks of a worker, and what it hears back. Light enough for any actor to import."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from raytrain import errors

if TYPE_CHECKING:
    from raytrain.config import Config
    from raytrain.recipe.parcels import Parcel
    from raytrain.recipe.shipping import Recipe


class Plan(NamedTuple):
    """What all of a sweep's trials share."""

    recipe: "Recipe"
    config: "Config"
    storage: str
    earlier: dict[str, Any] | None = None
    """The record of a trial of an earlier sitting, whose data the others must have too."""
    rules: Sequence["Parcel"] = ()
    """The pickled callbacks that may stop a trial early."""


class Job(NamedTuple):
    """Train a trial from its newest checkpoint."""

    trial: int
    settings: dict[str, Any]
    until: float = 1.0
    """The share of the run to reach; see `schedule.rung_step`."""
    step: int | None = None
    """Where the trial's last job ended, if its folder has not been changed since."""
    report_seconds: float = math.inf
    """Come back early, at the first evaluation after this long."""
    deadline: float = math.inf
    """Come back early, as soon as possible after this `time.time()`."""


class Report(NamedTuple):
    step: int = 0
    steps: int = 0
    steps_trained: int = 0
    seconds: float = 0.0
    arrived: bool = True
    """Whether it got as far as it was asked to."""
    diverged: bool = False
    score: float | None = None
    ema_decay: float | None = None
    present_score: float | None = None
    """The best of the live weights and the averages at this very step."""
    metrics: dict[str, float] = {}  # noqa: RUF012
    warnings: tuple[str, ...] = ()
    error: str | None = None
    error_class: str = "WorkerError"
    cancelled: bool = False
    """The sweep is ending, and nothing else in this report holds."""
    out_of_time: bool = False
    """It came back early because of the deadline."""
    stopped_early: bool = False
    metric: str = ""
    """The name of the deciding metric."""

    @property
    def finished(self) -> bool:
        return self.step == self.steps or self.stopped_early

    def exception(self) -> errors.RaytrainError:
        return getattr(errors, self.error_class)(self.error)

    @classmethod
    def failure(cls, error: errors.RaytrainError) -> "Report":
        known = (errors.ContinuationError, errors.InputError, errors.StorageError)
        kind = next((kind for kind in known if isinstance(error, kind)), errors.WorkerError)
        return cls(error=str(error), error_class=kind.__name__)
