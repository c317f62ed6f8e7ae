"""Everything that rank 0 writes about a run's metrics, behind one object."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from raytrain.output.log import brief
from raytrain.output.status import Status
from raytrain.output.tensorboard import EventWriter
from raytrain.store.folder import Folder
from raytrain.store.history import HistoryWriter

_LEAST_SECONDS_BETWEEN_LINES, _MOST_SECONDS_BETWEEN_LINES = 5.0, 60.0
_EVALUATIONS_IN_A_BURST = 20
_SECONDS_BETWEEN_FLUSHES = 10.0


class Journal:
    def __init__(
        self,
        folder: Folder,
        log: Callable[[str], None],
        step: int,
        before_writing: Callable[[], None],
    ) -> None:
        self._log, self._before_writing = log, before_writing
        self._evaluation_step, self._evaluation_at = step, time.monotonic()
        self._history = HistoryWriter(folder, step, log)
        self._events = EventWriter(folder, step)
        self._line_at = self._flushed_at = time.monotonic()

    def add(self, status: Status, metrics: Mapping[str, float], evaluated: bool) -> None:
        """Record one step's metrics, and now and then give them a line in the log."""
        step = status.step
        self._history.add(step, metrics)
        self._events.scalars(step, metrics)
        now = time.monotonic()
        if status.over or self._line_is_due(status, evaluated, now):
            values = {**status.losses, **status.pace(), **(status.headline if evaluated else {})}
            self._log(f"step {step}/{status.steps}  {brief(values)}  ({status.position()})")
            self._line_at = now
            if evaluated:
                self._evaluation_step, self._evaluation_at = step, now
        if now - self._flushed_at > _SECONDS_BETWEEN_FLUSHES:
            self.flush()

    def add_epochs(self, by_step: Mapping[int, Mapping[str, float]]) -> None:
        for step, metrics in by_step.items():
            self._history.add(step, metrics)
            self._events.scalars(step, metrics)

    def add_previews(self, step: int, previews: Mapping[str, Any]) -> None:
        self._events.previews(step, previews)

    def flush(self) -> None:
        self._before_writing()
        self._history.flush()
        self._events.flush()
        self._flushed_at = time.monotonic()

    def _line_is_due(self, status: Status, evaluated: bool, now: float) -> bool:
        """Lines grow rarer as a run goes on. Each evaluation gets one unless they crowd."""
        if evaluated:
            far = _EVALUATIONS_IN_A_BURST * (status.step - self._evaluation_step) >= status.steps
            return far or now - self._evaluation_at > _LEAST_SECONDS_BETWEEN_LINES
        wanted = max(_LEAST_SECONDS_BETWEEN_LINES, status.seconds / 10)
        return now - self._line_at > min(wanted, _MOST_SECONDS_BETWEEN_LINES)
