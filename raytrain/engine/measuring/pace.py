"""Where a run's time and memory go."""

import resource
import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

T = TypeVar("T")

_SECONDS_BETWEEN_PAUSES = 0.5
_SECONDS_BEFORE_A_HINT = 20.0
_WAIT_SHARE_FOR_A_HINT = 0.3


class Pace:
    def __init__(self, batch_size: int, device: torch.device, log: Callable[[str], None]) -> None:
        self._batch_size, self._device, self._log = batch_size, device, log
        self._steps, self._seconds, self._waited = 0, 0.0, 0.0
        self._since_hint: tuple[float, float] | None = 0.0, 0.0
        self.stride = 1
        """How many steps may pass before the loop should look up again."""
        self.examples_per_second = 0.0
        """Between the last two pauses."""
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)

    def timed(self, batches: Iterator[T]) -> Iterator[T]:
        began = time.monotonic()
        for batch in batches:
            self._waited += time.monotonic() - began
            yield batch
            began = time.monotonic()

    def add(self, steps: int, seconds: float) -> None:
        seconds = max(seconds, 1e-9)
        self._steps, self._seconds = self._steps + steps, self._seconds + seconds
        self.stride = max(1, int(_SECONDS_BETWEEN_PAUSES * steps / seconds))
        self.examples_per_second = steps * self._batch_size / seconds

    def flush(self) -> dict[str, float]:
        """The figures since the last call."""
        steps, seconds, waited = self._steps, self._seconds, self._waited
        self._steps, self._seconds, self._waited = 0, 0.0, 0.0
        self._hint(seconds, waited)
        return {
            "perf/steps_per_second": steps / seconds,
            "perf/examples_per_second": steps * self._batch_size / seconds,
            "perf/data_wait_share": waited / seconds,
            "perf/peak_memory_gib": self._peak_bytes() / 2**30,
        }

    def _peak_bytes(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    def _hint(self, seconds: float, waited: float) -> None:
        if self._since_hint is None:
            return
        seconds, waited = self._since_hint[0] + seconds, self._since_hint[1] + waited
        if seconds < _SECONDS_BEFORE_A_HINT:
            self._since_hint = seconds, waited
        elif waited < _WAIT_SHARE_FOR_A_HINT * seconds:
            self._since_hint = 0.0, 0.0
        else:
            self._since_hint = None
            self._log(
                f"Hint: {waited / seconds:.0%} of the time goes to waiting for data. Raise "
                "loader_workers and cpus_per_worker, or prepare the examples once, in setup()."
            )
