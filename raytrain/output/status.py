"""Where a run stands, as a worker tells it to the log and to the driver."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Status(NamedTuple):
    run: str
    step: int
    steps: int
    workers: str
    checkpoint: int
    """The step of the newest one."""
    best: Mapping[str, Any] | None
    metrics: Mapping[str, float] = {}
    """The newest value of each."""
    headline: Mapping[str, float] = {}
    """The last evaluation's deciding metric."""
    seconds: float = 0.0
    """Since the workers last started."""
    seconds_left: float | None = None
    phase: str = "training"
    over: bool = False

    @property
    def losses(self) -> dict[str, float]:
        names = (name for name in self.metrics if name.startswith("train/") and "loss" in name)
        return {name: self.metrics[name] for name in names}

    def pace(self) -> dict[str, float]:
        names = ("train/lr", "perf/examples_per_second")
        return {name: self.metrics[name] for name in names if name in self.metrics}

    def position(self) -> str:
        words = [f"{100 * self.step // self.steps}%"]
        if "train/epoch" in self.metrics:
            words.append(f"epoch {self.metrics['train/epoch']:.2f}")
        words.append(f"{clock(self.seconds)} elapsed")
        if self.seconds_left is not None and not self.over:
            words.append(f"{clock(self.seconds_left)} left")
        return ", ".join(words)


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{rest:02d}" if hours else f"{minutes}:{rest:02d}"
