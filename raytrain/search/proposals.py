"""Which settings to try next: the user's own, a quasi-random design, then a model's guesses."""

import json
import math
import warnings
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from raytrain.search.axes import Choice, Grid
from raytrain.search.space import Space
from raytrain.store.trials import Trial

_FEWEST_FOR_A_MODEL = 8
_MOST_FOR_A_MODEL = 96  # bounds the time per trial in a long sweep


class Proposer(Protocol):
    def remember(self, trials: Sequence[Trial]) -> None:
        """Take note of the trials of a sweep that is being continued."""

    def cohort(self, numbers: range, earlier: Sequence[Trial]) -> list[Trial]:
        """The next trials: one for each number, or for the first few."""


def _key(settings: dict[str, Any]) -> str:
    return json.dumps(settings, sort_keys=True, default=repr)


class DefaultProposer:
    """Its trials depend only on the seed and on the results of earlier ones."""

    def __init__(self, space: Space, seed: int, sign: int) -> None:
        self._space, self._seed, self._sign = space, seed, sign
        self._tried: set[str] = set()

    def remember(self, trials: Sequence[Trial]) -> None:
        self._tried.update(_key(trial.settings) for trial in trials)

    def cohort(self, numbers: range, earlier: Sequence[Trial]) -> list[Trial]:
        space = self._space
        known = [trial for trial in earlier if trial.point and _has_result(trial)]
        if len(known) >= _FEWEST_FOR_A_MODEL and space.axes and not space.grid_points:
            points = self._modelled(known, numbers)
        else:
            points = [self._designed(number) for number in numbers]
        trials = []
        for number, point in zip(numbers, points, strict=True):
            if number == 0 and not space.grid_points and self._may_start_at_home():
                trial = Trial(0, dict(space.start), self._home())
            else:
                trial = self._distinct(number, point)
            self.remember([trial])
            trials.append(trial)
        return trials

    def _may_start_at_home(self) -> bool:
        """A list of choices is the user's word on what to try, even against their own settings."""
        axes, start = self._space.axes, self._space.start
        return all(start.get(k) in a.values for k, a in axes.items() if isinstance(a, Choice))

    def _home(self) -> list[float]:
        places = (axis.place(self._space.start.get(k)) for k, axis in self._space.axes.items())
        return [0.5 if place is None else place for place in places]

    def _distinct(self, number: int, point: list[float]) -> Trial:
        """The trial at `point`, or at a random one if that has been tried."""
        rng = np.random.default_rng([self._seed, number])
        for _ in range(1000):
            settings = self._space.settings(point)
            if _key(settings) not in self._tried:
                break
            point = self._on_grid(number, rng.random(len(point)).tolist())
        return Trial(number, settings, point)

    def _designed(self, number: int) -> list[float]:
        """A point of Roberts' additive sequence, which covers the cube evenly at every length."""
        dimensions = len(self._space.axes)
        ratio = 2.0
        for _ in range(40):  # converges on the root of x^(d+1) = x + 1
            ratio = (1 + ratio) ** (1 / (max(dimensions, 1) + 1))
        offset = np.random.default_rng(self._seed).random(dimensions)
        point = (offset + number * ratio ** -np.arange(1.0, dimensions + 1)) % 1
        return self._on_grid(number, point.tolist())

    def _on_grid(self, number: int, point: list[float]) -> list[float]:
        for index, axis in reversed(list(enumerate(self._space.axes.values()))):
            if isinstance(axis, Grid):
                number, position = divmod(number, len(axis.values))
                point[index] = (position + 0.5) / len(axis.values)
        return point

    def _modelled(self, known: list[Trial], numbers: range) -> list[list[float]]:
        import optuna

        # Scores of different lengths do not compare, but ranks do: further is better, and a
        # diverged or failed trial is worst.
        ranked = sorted(known, key=self._standing)
        if len(ranked) > _MOST_FOR_A_MODEL:
            best = _MOST_FOR_A_MODEL // 4
            rest = np.linspace(best, len(ranked) - 1, _MOST_FOR_A_MODEL - best).astype(int)
            ranked = ranked[:best] + [ranked[index] for index in rest]
        unit: Any = {
            name: optuna.distributions.FloatDistribution(0, 1) for name in self._space.axes
        }
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            sampler = optuna.samplers.TPESampler(
                n_startup_trials=0,
                multivariate=True,
                constant_liar=True,
                seed=(self._seed + numbers.start) % 2**32,
            )
            study = optuna.create_study(sampler=sampler)
            for rank, trial in enumerate(ranked):
                params = dict(zip(unit, trial.point or (), strict=True))
                study.add_trial(optuna.create_trial(params=params, distributions=unit, value=rank))
            asked = [study.ask(unit).params for _ in numbers]
        optuna.logging.set_verbosity(verbosity)
        return [[params[name] for name in unit] for params in asked]

    def _standing(self, trial: Trial) -> tuple[float, float]:
        last = trial.rung_scores[-1] if trial.rung_scores else None
        if last is None or trial.status in ("diverged", "failed"):
            return math.inf, 0
        return -len(trial.rung_scores), self._sign * last


def _has_result(trial: Trial) -> bool:
    return bool(trial.rung_scores) or trial.status in ("diverged", "failed")
