"""How a worker's loop and whoever watches over it hear from each other."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from raytrain.output.status import Status

Phase = Literal["starting", "warming", "training", "evaluating", "saving", "idle"]
"""Warming is the first step after a start, which may compile for minutes."""
Order = Literal["save", "regroup", "stop"]
"""Each begins with a checkpoint."""


@dataclass
class Pulse:
    """Another thread, or a signal handler, sets the order and reads the rest."""

    run: str = ""
    phase: Phase = "starting"
    step: int = 0
    batches: int = 0
    """Counts those of evaluations, which may be long."""
    first_step: int | None = None
    """Where this start went on from, once that is known."""
    order: Order | None = None
    log: Callable[[str], None] = print
    """The run's, from its first step on. A log on an object store can have only one writer."""
    status: Status | None = None
    """As of the loop's last pause."""

    def statuses(self) -> list[Status]:
        """The status as of this moment, if there is one."""
        status = self.status
        return (
            [status._replace(step=min(self.step, status.steps), phase=self.phase)] if status else []
        )

    def ask_to_stop(self) -> bool:
        """Returns whether any work would be saved."""
        self.order = "stop"
        return self.phase not in ("starting", "idle")

    def take_order(self) -> Order | None:
        order = self.order
        if order == "save":  # the others hold until the worker ends
            self.order = None
        return order
