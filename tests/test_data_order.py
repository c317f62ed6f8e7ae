"""The shuffles, at any size."""

import itertools
import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from toys import Regression

from raytrain.engine.data.sampler import Sampler
from raytrain.engine.data.shuffle import by_row_group, permuted
from raytrain.seeds import derive

seeds = st.integers(0, 2**64 - 1)


@given(st.integers(1, 3000), seeds)
def test_the_keyed_order_is_a_permutation_that_can_be_entered_anywhere(size, seed):
    whole = permuted(np.arange(size), size, seed)
    assert sorted(whole) == list(range(size))
    assert np.array_equal(permuted(np.arange(size // 2, size), size, seed), whole[size // 2 :])


@given(st.lists(st.integers(1, 9), min_size=1, max_size=20), st.integers(1, 6), seeds, st.data())
def test_the_row_group_order_is_whole_seekable_and_local(sizes, window, seed, data):
    bounds = np.cumsum([0, *sizes])
    whole = np.concatenate(list(by_row_group(bounds, window, seed, 0)))
    assert sorted(whole) == list(range(sum(sizes)))
    start = data.draw(st.integers(0, sum(sizes) - 1))
    rest = np.concatenate(list(by_row_group(bounds, window, seed, start)))
    assert np.array_equal(rest, whole[start:])
    groups = np.repeat(np.arange(len(sizes)), sizes)[whole]
    assert len(set(groups[: start + 1]) & set(groups[start:])) <= window


def test_an_ordinary_dataset_keeps_the_order_that_stored_runs_have():
    size = 150_001
    epochs = [np.random.default_rng(derive(7, "order", e)).permutation(size) for e in (0, 1)]
    batches = Sampler(Regression(), range(size), 7, None).batches(3, 1000)
    read = np.concatenate(list(itertools.islice(batches, 200)))
    assert np.array_equal(read, np.concatenate(epochs)[3000:203_000])


def test_a_billion_examples_are_mixed_in_little_memory():
    sampler = Sampler(Regression(), range(10**9), 0, None)
    tracemalloc.start()
    first, next_epoch = (next(sampler.batches(step, 100_000)) for step in (0, 10_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24
    assert len(set(first)) == 100_000
    assert len(set(first) & set(next_epoch)) < 40  # ten are expected
    # Pairs of neighbours fall evenly into 100 cells, by their first digits and by their last.
    for digits in (first // 10**8, first % 10):
        counts = np.bincount(digits[::2] * 10 + digits[1::2], minlength=100)
        assert ((counts - 500) ** 2 / 500).sum() < 160  # chi-squared, 99 degrees of freedom
