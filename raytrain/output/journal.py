"""Everything that rank 0 writes about a run's metrics, behind one object."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from raytrain.output.log import brief
from raytrain.output.tensorboard import EventWriter
from raytrain.store.folder import Folder
from raytrain.store.history import HistoryWriter

_SECONDS_BETWEEN_LINES = 5.0
_SECONDS_BETWEEN_FLUSHES = 10.0


class Journal:
    def __init__(
        self,
        folder: Folder,
        log: Callable[[str], None],
        step: int,
        steps: int,
        before_writing: Callable[[], None],
    ) -> None:
        self._log, self._before_writing = log, before_writing
        self._steps = steps
        self._history = HistoryWriter(folder, step, log)
        self._events = EventWriter(folder, step)
        self._line_at = self._flushed_at = time.monotonic()

    def add(self, step: int, metrics: Mapping[str, float], headline: Mapping[str, float]) -> None:
        """Record one step's metrics. A step with a `headline` always gets a line in the log."""
        self._history.add(step, metrics)
        self._events.scalars(step, metrics)
        now = time.monotonic()
        if headline or now - self._line_at > _SECONDS_BETWEEN_LINES:
            shown = ("train/loss", "train/lr", "perf/examples_per_second")
            values = {name: metrics[name] for name in shown if name in metrics}
            self._log(f"step {step}/{self._steps}  {brief({**values, **headline})}")
            self._line_at = now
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
