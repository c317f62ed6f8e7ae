"""Which settings to try next: the user's own, a quasi-random design, then a model's guesses."""

import contextlib
import json
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from raytrain.search.axes import Choice, Grid
from raytrain.search.space import Space
from raytrain.store.trials import CONCLUDED, Trial

_FEWEST_FOR_A_MODEL = 4
_ROOM = 0.5  # of the spacing that the trials so far would have on an even grid
_GUESSES = 6  # for each trial; the first with enough room is taken, else the one with most
_MOST_FOR_A_MODEL = 96  # bounds the time per trial in a long sweep


class Proposer(Protocol):
    def remember(self, trials: Sequence[Trial]) -> None:
        """Take note of the trials of a sweep that is being continued."""

    def wave(self, numbers: range, earlier: Sequence[Trial]) -> list[Trial]:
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

    def wave(self, numbers: range, earlier: Sequence[Trial]) -> list[Trial]:
        space = self._space
        known = [trial for trial in earlier if trial.point and _has_result(trial)]
        if len(known) >= _FEWEST_FOR_A_MODEL and space.axes and not space.grid_points:
            points = self._modelled(known, earlier, numbers)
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
        """A scrambled Sobol sequence covers each axis evenly, even with a few points."""
        from torch.quasirandom import SobolEngine

        if not self._space.axes:
            return []
        sobol = SobolEngine(len(self._space.axes), scramble=True, seed=self._seed)
        return self._on_grid(number, sobol.fast_forward(number).draw()[0].tolist())

    def _on_grid(self, number: int, point: list[float]) -> list[float]:
        for index, axis in reversed(list(enumerate(self._space.axes.values()))):
            if isinstance(axis, Grid):
                number, position = divmod(number, len(axis.values))
                point[index] = (position + 0.5) / len(axis.values)
        return point

    def _modelled(
        self, known: list[Trial], earlier: Sequence[Trial], numbers: range
    ) -> list[list[float]]:
        # Scores at different lengths do not compare, but ranks do: further is better, and a
        # diverged or failed trial is worst.
        ranked = [trial.point or [] for trial in sorted(known, key=self._standing)]
        if len(ranked) > _MOST_FOR_A_MODEL:
            best = _MOST_FOR_A_MODEL // 4
            rest = np.linspace(best, len(ranked) - 1, _MOST_FOR_A_MODEL - best).astype(int)
            ranked = ranked[:best] + [ranked[index] for index in rest]
        taken = np.array([trial.point for trial in earlier if trial.point])
        with _tpe(ranked, seed=(self._seed + numbers.start) % 2**32) as guess:
            for _ in numbers:
                # A near twin of an earlier trial teaches nothing, and takes a place at each rung.
                room = _ROOM / len(taken) ** (1 / taken.shape[1])
                guesses: list[tuple[float, list[float]]] = []
                while len(guesses) < _GUESSES and not (guesses and guesses[-1][0] >= room):
                    point = guess()
                    guesses.append((np.linalg.norm(taken - point, axis=1).min(), point))
                taken = np.vstack([taken, max(guesses)[1]])
        return taken[-len(numbers) :].tolist()

    def _standing(self, trial: Trial) -> tuple[float, float]:
        last = trial.rung_scores[-1] if trial.rung_scores else None
        if last is None or trial.status in ("diverged", "failed"):
            return math.inf, 0
        return -len(trial.rung_scores), self._sign * last


def _has_result(trial: Trial) -> bool:
    return bool(trial.rung_scores) or trial.status in CONCLUDED


@contextlib.contextmanager
def _tpe(ranked: list[list[float]], seed: int) -> Iterator[Callable[[], list[float]]]:
    """Optuna's guesses in the unit cube, given points from best to worst."""
    import optuna

    unit: Any = {
        f"x{i}": optuna.distributions.FloatDistribution(0, 1) for i in range(len(ranked[0]))
    }
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            sampler = optuna.samplers.TPESampler(
                n_startup_trials=0, multivariate=True, constant_liar=True, seed=seed
            )
            study = optuna.create_study(sampler=sampler)
            for rank, point in enumerate(ranked):
                params = dict(zip(unit, point, strict=True))
                study.add_trial(optuna.create_trial(params=params, distributions=unit, value=rank))
            yield lambda: list(map(study.ask(unit).params.__getitem__, unit))
    finally:
        optuna.logging.set_verbosity(verbosity)
