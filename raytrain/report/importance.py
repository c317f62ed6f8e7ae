"""How much of the order of a sweep's trials each setting explains."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from raytrain.report.markup import exact
from raytrain.report.scales import is_number

_LEAST_SPARE_TRIALS = 6
_SHUFFLES = 999
_FALSE_ALARMS = 0.05
_NOTHING = 1e-9


class Effect(NamedTuple):
    setting: str
    share: float
    """Of the variance of the ranks, less what chance would explain."""
    clear: bool
    """Whether chance is an unlikely reason for it."""


def ranks(values: Sequence[float]) -> np.ndarray:
    """From 0 to 1. Equal values share theirs."""
    ordered = np.sort(values)
    places = ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")
    return places / (2 * len(ordered))


def trials_needed(settings: Mapping[str, Sequence[Any]]) -> int:
    return 1 + sum(_terms(values).shape[1] for values in settings.values()) + _LEAST_SPARE_TRIALS


def effects(settings: Mapping[str, Sequence[Any]], costs: Sequence[float]) -> list[Effect]:
    """The largest first. Needs `trials_needed` costs, which may be infinite but not all equal.

    The ranks of the costs are fitted with a sum of one term for each setting. A setting's share is
    what the fit loses without it (omega squared), so it gets no credit for varying together with
    another, as settings do once a search has homed in. The test is Freedman and Lane's: shuffle
    what the other settings leave unexplained, and see how often this one explains as much.
    """
    order = ranks(costs)
    order -= order.mean()
    terms = {name: _terms(values) for name, values in settings.items()}
    constant = np.ones((len(order), 1))
    full = _basis([constant, *terms.values()])
    left = _unexplained(order, full)
    noise = left / (len(order) - full.shape[1])
    shuffles = np.random.default_rng(0).random((_SHUFFLES, len(order))).argsort()
    found = []
    for name in terms:
        others = _basis([constant, *(term for key, term in terms.items() if key != name)])
        rest = order - others @ (others.T @ order)
        gain = rest @ rest - left
        if gain < _NOTHING:
            found.append(Effect(name, 0.0, False))
            continue
        share = (gain - noise * (full.shape[1] - others.shape[1])) / (order @ order + noise)
        shuffled = rest[shuffles]
        as_good = _unexplained(shuffled, full) * (rest @ rest) <= (
            left * _unexplained(shuffled, others) + _NOTHING
        )
        chance = (1 + as_good.sum()) / (1 + _SHUFFLES)
        found.append(Effect(name, max(0.0, float(share)), chance <= _FALSE_ALARMS / len(terms)))
    return sorted(found, key=lambda effect: -effect.share)


def _terms(values: Sequence[Any]) -> np.ndarray:
    """A parabola in a number's rank, since the best is often in the middle; or a level a choice."""
    names = [exact(value) for value in values]
    levels = list(dict.fromkeys(names))
    if len(levels) > 3 and all(map(is_number, values)):
        centred = ranks(values) - 0.5
        return np.column_stack([centred, centred**2])
    return (np.array(names)[:, None] == np.array(levels)[1:]).astype(float)


def _basis(terms: Sequence[np.ndarray]) -> np.ndarray:
    vectors, sizes, _ = np.linalg.svd(np.hstack(terms), full_matrices=False)
    return vectors[:, sizes > _NOTHING * sizes[0]]


def _unexplained(values: np.ndarray, basis: np.ndarray) -> Any:
    return np.maximum(0, (values**2).sum(-1) - ((values @ basis) ** 2).sum(-1))
