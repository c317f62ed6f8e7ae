"""Thinning, scales and which setting mattered, against hand calculations and scipy."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from raytrain.report.charts import thinned
from raytrain.report.importance import effects, trials_needed
from raytrain.report.scales import for_numbers
from raytrain.report.stored import Curve


@given(st.lists(st.floats(), min_size=1, max_size=60), st.integers(1, 8))
def test_thinning_keeps_the_ends_and_the_extremes_of_every_stretch(values, stretches):
    values = np.array(values)
    steps, kept = thinned(Curve(np.arange(len(values)), values), stretches)
    np.testing.assert_array_equal(kept, values[steps])
    assert (steps[0], steps[-1]) == (0, len(values) - 1)
    assert len(steps) <= 3 * stretches + 2
    size = math.ceil(len(values) / stretches)
    for start in range(0, len(values), size):
        whole, part = values[start : start + size], kept[(steps >= start) & (steps < start + size)]
        for pick in (min, max):
            found = [pick(filter(math.isfinite, v), default=None) for v in (whole, part)]
            assert found[0] == found[1]
        assert np.isfinite(whole).all() == np.isfinite(part).all()


@given(st.lists(st.floats(-1e300, 1e300), min_size=1, max_size=5), st.sampled_from([None, True]))
def test_a_scale_holds_its_values_in_order_and_its_labels_are_true(values, log):
    scale = for_numbers([*values, math.nan, math.inf], log)
    places = scale.place(sorted(values))
    assert 0 < places[0] <= places[-1] < 1
    assert (np.diff(places) >= 0).all()
    assert scale.ticks
    for place, label in scale.ticks:
        value = float(label.replace("k", "e3").replace("M", "e6"))
        assert scale.place([value])[0] == pytest.approx(place, abs=0.01)


def test_the_share_of_one_choice_is_omega_squared_of_the_ranks():
    rng = np.random.default_rng(1)
    kinds = np.arange(30) % 3
    costs = np.exp(kinds + rng.normal(size=30))
    costs[:2] = math.inf
    order = stats.rankdata(costs)
    between = 2 * (stats.f_oneway(*(order[kinds == k] for k in range(3))).statistic - 1)
    (effect,) = effects({"kind": [f"k{k}" for k in kinds]}, list(costs))
    assert effect.share == pytest.approx(between / (between + 30))


def test_a_best_value_in_the_middle_is_found_and_its_companion_gets_no_credit():
    rng = np.random.default_rng(2)
    lr = rng.normal(size=32)
    companion = lr + 0.5 * rng.normal(size=32)
    costs = list((lr - np.median(lr)) ** 2)
    assert effects({"companion": companion.tolist()}, costs)[0].clear
    first, second = effects({"companion": companion.tolist(), "lr": lr.tolist()}, costs)
    assert (first.setting, first.clear, second.clear) == ("lr", True, False)
    assert second.share < 0.02


def test_noise_is_seldom_called_clear_even_with_the_fewest_trials():
    rng, alarms = np.random.default_rng(3), 0
    for _ in range(300):
        settings = {name: rng.random(11).tolist() for name in "ab"}
        assert trials_needed(settings) == 11
        alarms += any(effect.clear for effect in effects(settings, rng.random(11).tolist()))
    assert 5 <= alarms <= 26  # 5% is 15, give or take 4
