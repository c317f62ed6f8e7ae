"""The axes of a search space. Each maps a place from 0 to 1 to a value of one setting."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np


class Axis(Protocol):
    def value(self, place: float) -> Any: ...

    def place(self, value: Any) -> float | None:
        """Where `value` lies, or the nearest place; None if the axis has no notion of it."""

    def edge(self, value: Any) -> str | None:
        """ "lower" or "upper" if `value` is at an end beyond which the axis could go on."""

    def examples(self) -> list[Any]:
        """Values that are all valid only if the whole axis is."""

    def describe(self) -> Any:
        """JSON that differs for axes that differ."""


_ZERO_SHARE = 0.2
_EDGE = 0.06


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool = False
    integer: bool = False
    zero: bool = False
    """Whether the lowest places stand for 0, which no log scale reaches."""

    def value(self, place: float) -> Any:
        if self.zero:
            if place < _ZERO_SHARE:
                return 0 if self.integer else 0.0
            place = (place - _ZERO_SHARE) / (1 - _ZERO_SHARE)
        start, end = self._ends()
        value = start + place * (end - start)
        value = math.exp(value) if self.log else value
        # Three digits of the range are all that a search resolves, and they read well in a table.
        width = min(abs(value), self.high - self.low) if self.log else self.high - self.low
        value = round(value) if self.integer else round(value, 2 - math.floor(math.log10(width)))
        value = min(max(value, self.low), self.high)
        return int(value) if self.integer else float(value)

    def place(self, value: Any) -> float | None:
        if isinstance(value, bool) or not isinstance(value, int | float):
            return None
        if self.zero and value == 0:
            return _ZERO_SHARE / 2
        value = min(max(value, self.low), self.high)
        start, end = self._ends()
        place = ((math.log(value) if self.log else value) - start) / (end - start)
        return _ZERO_SHARE + place * (1 - _ZERO_SHARE) if self.zero else place

    def edge(self, value: Any) -> str | None:
        place = self.place(value)
        if place is None:
            return None
        if place >= 1 - _EDGE or value >= self.high:
            return "upper"
        can_go_lower = not self.zero and self.low != 0
        return "lower" if can_go_lower and (place <= _EDGE or value <= self.low) else None

    def examples(self) -> list[Any]:
        return [self.value(0.0), self.value(0.43), self.value(1.0)]

    def describe(self) -> Any:
        kind = ("log_" if self.log else "") + ("integer" if self.integer else "uniform")
        return {kind: [self.low, self.high]} | ({"or_zero": True} if self.zero else {})

    def _ends(self) -> tuple[float, float]:
        margin = 0.5 if self.integer else 0.0  # so that the ends are as likely as their neighbours
        ends = self.low - margin, self.high + margin
        return (math.log(ends[0]), math.log(ends[1])) if self.log else ends


@dataclass(frozen=True)
class Choice:
    values: tuple[Any, ...]

    def value(self, place: float) -> Any:
        return self.values[min(int(place * len(self.values)), len(self.values) - 1)]

    def place(self, value: Any) -> float | None:
        return (self.values.index(value) + 0.5) / len(self.values) if value in self.values else None

    def edge(self, value: Any) -> str | None:
        if len(self.values) < 3 or not all(type(v) in (int, float) for v in self.values):
            return None
        if value == max(self.values):
            return "upper"
        return "lower" if value == min(self.values) != 0 else None

    def examples(self) -> list[Any]:
        return list(self.values)

    def describe(self) -> Any:
        return {type(self).__name__.lower(): list(self.values)}


class Grid(Choice):
    """Every value is tried, with every value of the other grids."""


@dataclass(frozen=True)
class Sampled:
    """A Ray Tune domain that has no simple scale, such as a normal or a quantized one."""

    domain: Any

    def value(self, place: float) -> Any:
        value = self.domain.sample(random_state=np.random.default_rng(int(place * 2**52)))
        return value.item() if isinstance(value, np.generic) else value

    def place(self, value: Any) -> float | None:
        return None

    def edge(self, value: Any) -> str | None:
        return None

    def examples(self) -> list[Any]:
        return [self.value(0.5)]

    def describe(self) -> Any:
        return {"domain": self.domain.domain_str}
