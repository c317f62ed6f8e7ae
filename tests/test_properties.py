"""Seeded property tests of the pure parts."""

import itertools
import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import Regression

from raytrain import Config
from raytrain.engine.data.sampler import Sampler
from raytrain.engine.learning.schedule import candidate_decays, rate_factor, resolve
from raytrain.search.axes import Range
from raytrain.store import trees

small = st.integers(1, 20)


class Uneven(Regression):
    def order(self, dataset, epoch, rng):
        return rng.integers(len(dataset), size=1 + epoch * 3 % 7)


@given(small, small, st.integers(0, 30), st.sampled_from([Regression, Uneven]))
def test_seeking_equals_reading_from_the_start(examples, batch, start, task):
    sampler = Sampler(task(), range(examples), 3, None)
    read = list(itertools.islice(sampler.batches(0, batch), start, start + 3))
    assert np.array_equal(read, list(itertools.islice(sampler.batches(start, batch), 3)))


@given(small, small)
def test_the_stream_is_one_whole_shuffle_after_another(examples, batch):
    batches = Sampler(Regression(), range(examples), 0, None).batches(0, batch)
    epochs = np.concatenate(list(itertools.islice(batches, examples))).reshape(batch, examples)
    assert (np.sort(epochs) == np.arange(examples)).all()


@given(small, st.none() | small, st.integers(1, 6))
def test_the_ranks_share_out_exactly_the_steps_batch(batch, micro, workers):
    sampler = Sampler(Regression(), range(23), 0, None)
    config = Config(steps=3, batch_size=batch, micro_batch_size=micro)
    pieces = [p for rank in range(workers) for p in sampler.pieces(config, 2, rank, workers)]
    pieces.sort(key=lambda piece: piece.number)
    assert np.array_equal(
        np.concatenate([p.indices for p in pieces]), next(sampler.batches(2, batch))
    )
    assert all(0 < len(p.indices) <= (micro or math.ceil(batch / workers)) for p in pieces)


@given(
    st.sampled_from(["constant", "cosine", "linear", "wsd", "step"]),
    st.integers(1, 60),
    st.integers(0, 70),
    st.sampled_from([0, 0.1]),
)
def test_a_schedule_rises_then_falls_and_wastes_no_step(schedule, steps, warmup, floor):
    config = resolve(Config(schedule=schedule, steps=steps, warmup_steps=warmup, lr_floor=floor))
    rates = [rate_factor(config, step) for step in range(steps)]
    assert rates[:warmup] == [(i + 1) / (warmup + 1) for i in range(min(warmup, steps))]
    assert rates[warmup:] == sorted(rates[warmup:], reverse=True)
    assert all(0 < rate <= 1 for rate in rates)
    assert all(rate >= floor for rate in rates[warmup:])


@pytest.mark.parametrize(
    ("schedule", "reference"),
    [
        ({"schedule": "cosine", "lr_floor": 0.1}, lambda s, o: s.CosineAnnealingLR(o, 20, 0.1)),
        ({"schedule": "linear"}, lambda s, o: s.LinearLR(o, 1.0, 0.0, 20)),
        ({"schedule": "step", "milestones": [5, 12]}, lambda s, o: s.MultiStepLR(o, [5, 12])),
        ({"schedule": "wsd"}, lambda s, o: s.LambdaLR(o, lambda i: min(1, (20 - i) / 4))),
    ],
)
def test_schedules_match_torchs(schedule, reference):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler, config = reference(torch.optim.lr_scheduler, optimizer), Config(steps=20, **schedule)
    for step in range(20):
        assert rate_factor(config, step) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


@given(st.integers(1, 10**7))
def test_candidate_decays_average_over_less_than_the_run(steps):
    decays = candidate_decays(steps)
    assert 1 <= len(decays) <= 4
    assert 1 / (1 - max(decays)) <= max(2, steps / 2)


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
states = st.recursive(
    scalars | st.binary(),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.sets(st.integers())
        | st.dictionaries(scalars | st.tuples(st.integers()), inner)
    ),
    max_leaves=12,
)


@given(states)
def test_state_survives_json(state):
    assert trees.decode(json.loads(json.dumps(trees.encode(state, None))), None) == state


@given(st.floats(0, 1), st.floats(1e-7, 10), st.floats(1.5, 1e4), st.booleans(), st.booleans())
def test_a_range_stays_in_bounds_and_finds_its_values_again(place, low, factor, log, zero):
    axis = Range(low, low * factor, log=log, zero=zero)
    value = axis.value(place)
    assert low <= value <= low * factor or (zero and value == 0)
    assert value == 0 or axis.place(value) == pytest.approx(place, abs=0.03)
