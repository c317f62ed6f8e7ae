"""Noticing that a validation set is not the one that it was, as after a split without a seed.

A sketch must be the same on another machine, so it leaves out rounding and a file's folder.
"""

import dataclasses
import math
import os
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
import xxhash

from raytrain import seeds

Sketch = list[list[float | str]]
"""A few numbers and hashes for each of a set's first examples."""

SEED_THE_SPLIT = "If the data is split at random, do that in dataset(), or give it a seed."

_EXAMPLES = 8
_MOST_LEAVES = 64
_TOLERANCE = 1e-2


def sketch_of(dataset: Any) -> Sketch | None:
    """None if the set has randomness of its own."""

    def read() -> Sketch:
        with seeds.preserved():
            seeds.seed_all(0)
            examples = [dataset[index] for index in range(min(_EXAMPLES, len(dataset)))]
        return [list(islice(_leaves(example), _MOST_LEAVES)) for example in examples]

    try:
        return first if (first := read()) == read() else None
    except Exception:  # it may need what model() makes; a real fault comes up again in evaluation
        return None


def other_sets(before: Mapping[str, Sketch | None], now: Mapping[str, Sketch | None]) -> list[str]:
    """The names of those in which half of the examples are others."""
    pairs = {name: (before.get(name), sketch) for name, sketch in now.items()}
    return [
        name
        for name, (first, second) in pairs.items()
        if first and second and 2 * sum(map(_differ, first, second)) >= len(first)
    ]


def _differ(first: list[Any], second: list[Any]) -> bool:
    def same(a: Any, b: Any) -> bool:
        numbers = isinstance(a, float) and isinstance(b, float)
        return math.isclose(a, b, rel_tol=_TOLERANCE, abs_tol=1e-4) if numbers else a == b

    return not all(map(same, first, second))


def _leaves(value: Any) -> Iterator[float | str]:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        yield _size(value.detach().to("cpu", torch.cdouble).numpy())
    elif isinstance(value, np.ndarray | np.number | int | float):
        if (array := np.asarray(value)).dtype.kind in "biufc":
            yield _size(array.astype(complex))
    elif isinstance(value, str | os.PathLike):
        yield xxhash.xxh32_hexdigest(os.path.basename(value).encode(errors="backslashreplace"))
    elif isinstance(value, Mapping):
        yield from _leaves([value[key] for key in sorted(value, key=str)])
    elif isinstance(value, list | tuple):
        yield from (leaf for item in value for leaf in _leaves(item))
    elif dataclasses.is_dataclass(value):
        yield from _leaves([getattr(value, field.name) for field in dataclasses.fields(value)])


def _size(array: np.ndarray) -> float:
    """Weighted by place, so that the order counts."""
    sizes = np.nan_to_num(np.abs(array).ravel(), posinf=0)
    return float((sizes * np.linspace(1, 2, len(sizes))).sum())
