"""What becomes of a cohort once all of its trials have reached the same share of the run."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from raytrain.search.axes import Choice
from raytrain.search.space import Space
from raytrain.store.trials import Trial


class Policy(Protocol):
    @property
    def rungs(self) -> tuple[float, ...]:
        """The shares of the run at which trials wait for each other. The last is 1."""

    def cohort_size(self, created: int, left: int) -> int: ...

    def wave_size(self, created: int) -> int: ...

    def decide(self, rung: int, cohort: Sequence[Trial]) -> list[Trial]:
        """The trials that go on from `rung`, best first. It may change the ones waiting there."""


def _ranked(trials: Sequence[Trial], rung: int, sign: int) -> list[Trial]:
    """Those with a finite score at this rung, best first."""
    scores = {t: t.rung_scores[rung] for t in trials if rung < len(t.rung_scores)}
    costs = {t: sign * score for t, score in scores.items() if score is not None}
    return sorted(costs, key=costs.__getitem__)


@dataclass(frozen=True)
class FullLength:
    """Every trial runs to its end, so a cohort is one wave and nobody waits."""

    first_wave: int = 8
    later_waves: int = 4
    rungs: tuple[float, ...] = (1.0,)

    def cohort_size(self, created: int, left: int) -> int:
        return min(left, self.wave_size(created))

    def wave_size(self, created: int) -> int:
        return self.later_waves if created else self.first_wave

    def decide(self, rung: int, cohort: Sequence[Trial]) -> list[Trial]:
        return list(cohort)


@dataclass(frozen=True)
class Halving(FullLength):
    """Synchronous successive halving: nobody goes on merely for arriving first.

    The sizes and shares were chosen with `benchmarks/replay`.
    """

    sign: int = 1
    first_cohort: int = 16
    later_cohorts: int = 8
    rungs: tuple[float, ...] = (0.05, 0.2, 1.0)
    keep: tuple[float, ...] = (6 / 16, 3 / 16)
    """The share of a cohort that goes on from each rung."""

    def cohort_size(self, created: int, left: int) -> int:
        return min(left, self.later_cohorts if created else self.first_cohort)

    def decide(self, rung: int, cohort: Sequence[Trial]) -> list[Trial]:
        return _ranked(cohort, rung, self.sign)[: math.ceil(self.keep[rung] * len(cohort))]


# Settings that can change in mid-run without changing what a checkpoint means.
_PERTURBABLE = ("lr", "weight_decay", "clip_norm")


@dataclass(frozen=True)
class Population:
    """Population-based training (Jaderberg et al., 2017), with all trials in step.

    At each rung the worst quarter take over the checkpoint and the settings of a trial in the best
    quarter, and nudge the settings.
    """

    space: Space
    seed: int
    sign: int
    rungs: tuple[float, ...] = tuple(tenth / 10 for tenth in range(1, 11))

    def cohort_size(self, created: int, left: int) -> int:
        return left

    def wave_size(self, created: int) -> int:
        return sys.maxsize

    def decide(self, rung: int, cohort: Sequence[Trial]) -> list[Trial]:
        alive = [trial for trial in cohort if trial.status == "waiting" and trial.rung == rung]
        order, count = _ranked(alive, rung, self.sign), max(1, len(alive) // 4)
        leaders = order[:count]
        order += [trial for trial in alive if trial not in order]
        for trial in order[count:][-count:] if leaders else ():
            rng = np.random.default_rng([self.seed, rung, trial.number])
            self._take_over(trial, leaders[rng.integers(len(leaders))], rng)
        return order

    def _take_over(self, trial: Trial, leader: Trial, rng: np.random.Generator) -> None:
        settings = dict(leader.settings)
        for name, axis in self.space.axes.items():
            if name in _PERTURBABLE and (place := axis.place(settings.get(name))) is not None:
                nudge = 1 / len(axis.values) if isinstance(axis, Choice) else 0.08
                settings[name] = axis.value(min(1, max(0, place + nudge * rng.choice([-1, 1]))))
        history = leader.schedule or [{"step": 0, "trial": leader.number, **leader.settings}]
        trial.schedule = [*history, {"step": leader.steps, "trial": trial.number, **settings}]
        trial.settings, trial.inherit, trial.point = settings, leader.number, None
        trial.steps, trial.score, trial.ema_decay = leader.steps, leader.score, leader.ema_decay
        trial.rung_scores = list(leader.rung_scores)
