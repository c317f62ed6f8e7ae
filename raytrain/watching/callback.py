"""What users subclass to hear of a run, or to end it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from raytrain.results import Run


class Evaluation(NamedTuple):
    """One measurement of the deciding metric. An interruption changes none of it."""

    step: int
    metrics: Mapping[str, float]
    """Those of this step, without timings."""
    score: float
    """The deciding metric of the live weights or their best average. NaN if none is finite."""
    stale: int
    """How many evaluations since warm-up, in a row, have not improved by `min_improvement`."""


class Callback:
    """Override any of these, and give `callbacks=[...]` to `fit` or `tune`.

    The `on_` methods run in a thread of the process that made that call, some seconds behind the
    training, which they neither slow nor end. In a sweep, each trial is a `run`.
    """

    def on_start(self, run: "Run") -> None:
        """Before this call's first metrics of the run."""

    def on_metrics(self, run: "Run", step: int, metrics: Mapping[str, float]) -> None:
        """Once for each logged step, in order. `run` is the one that `on_start` got."""

    def on_end(self, run: "Run") -> None:
        """After the last metrics, however the run ended. `run` is opened anew."""

    def should_stop(self, evaluation: Evaluation) -> bool:
        """Whether to end the run for good at this step.

        A copy of the callback answers in the first worker, and every restart makes a new copy. So
        go by `evaluation` alone.
        """
        return False
