"""Rank 0's account of how far a run is, for its log and for the live display."""

import time
from collections.abc import Mapping
from typing import Any

from raytrain.config import Config
from raytrain.engine.worker.group import Group
from raytrain.output.status import Status


class Gauge:
    def __init__(self, config: Config, group: Group, step: int, best: Any) -> None:
        assert config.steps is not None
        self._pulse, self._began = group.pulse, time.monotonic()
        self._warm: tuple[int, float] | None = None
        workers = f"{group.size} x {group.device.type}"
        self._status = Status(group.pulse.run, step, config.steps, workers, step, best)
        self._pulse.status = self._status

    def measure(self, step: int, metrics: Mapping[str, float], **facts: Any) -> Status:
        """`metrics` are laid over the earlier ones, and `facts` are other fields of the status."""
        now, status = time.monotonic(), self._status
        # The first step may compile for minutes, so the pace is taken from its end on.
        since_step, since = self._warm = self._warm or (step, now)
        left = None
        if step > since_step:
            left = (status.steps - step) * (now - since) / (step - since_step)
        self._status = self._pulse.status = status._replace(
            step=step,
            metrics={**status.metrics, **metrics},
            seconds=now - self._began,
            seconds_left=left,
            **facts,
        )
        return self._status
