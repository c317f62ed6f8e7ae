"""One epoch's shuffle from any position on, a chunk at a time, in bounded memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from raytrain.seeds import derive
from raytrain.tables.parquet import ParquetDataset

# Up to here the order is NumPy's permutation, in 256 MiB at most. Stored runs depend on it.
MOST_TO_HOLD = 2**26
_CHUNK = 2**16
_ROUNDS = 6


def shuffled(dataset: Any, seed: int, start: int, held: bool) -> Iterator[np.ndarray]:
    """`held` asks for the order that is held in memory, at any size."""
    size = len(dataset)
    if isinstance(dataset, ParquetDataset) and size == dataset.bounds[-1]:
        yield from by_row_group(dataset.bounds, dataset.window, seed, start)
    elif held or size <= MOST_TO_HOLD:
        order = np.arange(size, dtype=np.min_scalar_type(size))
        np.random.default_rng(seed).shuffle(order)
        yield from _chunks(order, start)
    else:
        for first in range(start, size, _CHUNK):
            yield permuted(np.arange(first, min(size, first + _CHUNK)), size, seed)


def by_row_group(bounds: np.ndarray, window: int, seed: int, start: int) -> Iterator[np.ndarray]:
    """Row groups in random order, with the rows of up to `window` of them mixed at a time."""
    sizes = np.diff(bounds)
    order = np.random.default_rng(seed).permutation(len(sizes))
    # Windows of even size, since a last one of a single row group would not be mixed at all.
    for number, groups in enumerate(np.array_split(order, -(-len(order) // window))):
        count = int(sizes[groups].sum())
        if start < count:
            rows = np.concatenate([np.arange(bounds[g], bounds[g + 1]) for g in groups])
            np.random.default_rng(derive(seed, number)).shuffle(rows)
            yield from _chunks(rows, start)
        start = max(0, start - count)


def permuted(positions: np.ndarray, size: int, seed: int) -> np.ndarray:
    """What a keyed permutation of `range(size)` holds at these positions.

    A Feistel network permutes the numbers of an even count of bits. Applying it again to those that
    land outside the range leaves a permutation of the range.
    """
    half = np.uint64(((size - 1).bit_length() + 1) // 2 or 1)
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [np.uint64(derive(seed, "round", number)) for number in range(_ROUNDS)]
    values, outside = positions.astype(np.uint64), np.arange(len(positions))
    while len(outside):
        left, right = values[outside] >> half, values[outside] & mask
        for key in keys:
            mixed = (right ^ key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
            left, right = right, left ^ (mixed >> (np.uint64(64) - half))
        values[outside] = (left << half) | right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


def _chunks(order: np.ndarray, start: int) -> Iterator[np.ndarray]:
    for first in range(start, len(order), _CHUNK):
        yield order[first : first + _CHUNK].astype(np.int64)
