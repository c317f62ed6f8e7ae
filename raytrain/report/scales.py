"""From values to places between 0 and 1 along an axis, and the ticks to label it with."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from raytrain.report.markup import exact

_MARGIN = 0.04
_ZERO_LANE = 0.16
_RATIO_FOR_LOG = 30
_LARGEST = 1e300  # so that differences stay finite
_MOST_TICKS = 5
_MOST_LABEL_CHARACTERS = 36


class Scale(NamedTuple):
    place: Callable[[Any], np.ndarray]
    """Takes a sequence of values."""
    ticks: list[tuple[float, str]]
    log: bool = False


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def for_numbers(values: Any, log: bool | None = None) -> Scale:
    """Unless `log` says, a scale is logarithmic if the values are positive and far apart."""
    numbers = np.asarray(values, float)
    numbers = numbers[np.isfinite(numbers)].clip(-_LARGEST, _LARGEST)
    low, high = (float(numbers.min()), float(numbers.max())) if len(numbers) else (0.0, 1.0)
    least = float(numbers[numbers > 0].min(initial=math.inf))
    if log is None:
        log = low > 0 and high > _RATIO_FOR_LOG * low
    if log and low >= 0 and high > 3 * least:
        return _logarithmic(least, high, with_zero=low == 0)
    return _linear(low, high, whole=bool((numbers == numbers.round()).all()))


def for_setting(values: Sequence[Any], log: bool) -> Scale:
    if all(map(is_number, values)):
        return for_numbers(values, log or None)
    ordered = sorted(values, key=lambda v: (0, v, "") if is_number(v) else (1, 0, exact(v)))
    return for_categories(list(dict.fromkeys(map(exact, ordered))))


def for_categories(names: Sequence[str]) -> Scale:
    places = {name: (index + 0.5) / len(names) for index, name in enumerate(names)}
    labelled = names[:: math.ceil(len(names) / _MOST_TICKS)]
    ticks = [(places[n], shortened(n, _MOST_LABEL_CHARACTERS // len(labelled))) for n in labelled]
    return Scale(lambda values: np.array([places[exact(value)] for value in values]), ticks)


def shortened(label: str, room: int) -> str:
    """Names that share much, such as paths, tend to differ at their end."""
    return label if len(label) <= room else f"…{label[1 - room :]}"


def _linear(low: float, high: float, whole: bool) -> Scale:
    if high - low <= max(1e-5 * abs(high), 1 / _LARGEST):
        reach = abs(low) / 10 if abs(low) > 1 / _LARGEST else 1.0
        low, high, ticks = low - reach, low + reach, [low]
    else:
        power = 10.0 ** math.floor(math.log10((high - low) / 5))
        step = next(m * power for m in (1, 2, 5, 10) if (high - low) / (m * power) <= 5.5)
        step = max(step, 1) if whole else step
        first, last = math.ceil(low / step - 0.03), math.floor(high / step + 0.03)
        ticks = [step * index for index in range(first, last + 1)]

    def place(values: Any) -> np.ndarray:
        with np.errstate(over="ignore"):
            return _padded((np.asarray(values, float) - low) / (high - low))

    return Scale(place, list(zip(place(ticks), map(_label, ticks), strict=True)))


def _logarithmic(low: float, high: float, with_zero: bool) -> Scale:
    start, end, lane = math.log10(low), math.log10(high), _ZERO_LANE * with_zero

    def place(values: Any) -> np.ndarray:
        numbers = np.asarray(values, float)
        with np.errstate(divide="ignore", invalid="ignore"):
            share = lane + (1 - lane) * (np.log10(numbers) - start) / (end - start)
        return _padded(np.where(numbers <= 0, 0 if with_zero else -1, share))

    powers = range(math.floor(start), math.ceil(end) + 1)
    for multiples in ((1, 2, 5), (1, 3), (1,)):
        ticks = [m * 10.0**power for power in powers for m in multiples]
        ticks = [tick for tick in ticks if 0.97 * low <= tick <= 1.03 * high]
        if len(ticks) <= _MOST_TICKS:
            break
    ticks = [0.0] * with_zero + ticks[:: math.ceil(len(ticks) / _MOST_TICKS) or 1]
    return Scale(place, list(zip(place(ticks), map(_label, ticks), strict=True)), log=True)


def _padded(share: np.ndarray) -> np.ndarray:
    return _MARGIN + (1 - 2 * _MARGIN) * share


def _label(tick: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if size <= abs(tick) < 1000 * size and tick % (size / 100) == 0:
            return f"{tick / size:g}{suffix}"
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{tick:.7g}")
