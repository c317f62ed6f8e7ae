"""How a worker's loop and whoever watches over it hear from each other."""

from dataclasses import dataclass
from typing import Literal

Phase = Literal["starting", "training", "evaluating", "saving", "idle"]
Order = Literal["save", "regroup", "stop"]
"""Each begins with a checkpoint."""


@dataclass
class Pulse:
    """Another thread, or a signal handler, reads the phase and the step and sets the order."""

    phase: Phase = "starting"
    step: int = 0
    order: Order | None = None

    def ask_to_stop(self) -> bool:
        """Returns whether any work would be saved."""
        self.order = "stop"
        return self.phase not in ("starting", "idle")

    def take_order(self) -> Order | None:
        order = self.order
        if order == "save":  # the others hold until the worker ends
            self.order = None
        return order
