"""What becomes of a cohort once all of its trials have reached the same share of the run."""

import math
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

    def decide(self, rung: int, cohort: Sequence[Trial], earlier: Sequence[Trial]) -> set[int]:
        """The trials that go on from `rung`. It may change the ones that are waiting there."""


def _cost(trial: Trial, rung: int, sign: int) -> float:
    score = trial.rung_scores[rung] if rung < len(trial.rung_scores) else None
    return math.inf if score is None or trial.status in ("diverged", "failed") else sign * score


@dataclass(frozen=True)
class FullLength:
    """Every trial runs to its end."""

    first_cohort: int = 16
    later_cohorts: int = 8
    rungs: tuple[float, ...] = (1.0,)

    def cohort_size(self, created: int, left: int) -> int:
        return min(left, self.later_cohorts if created else self.first_cohort)

    def decide(self, rung: int, cohort: Sequence[Trial], earlier: Sequence[Trial]) -> set[int]:
        return {trial.number for trial in cohort}


@dataclass(frozen=True)
class Halving(FullLength):
    """Synchronous successive halving: nobody goes on merely for arriving first."""

    sign: int = 1
    rungs: tuple[float, ...] = (0.1, 0.3, 1.0)
    keep: tuple[float, ...] = (6 / 16, 3 / 16)
    """The share of a cohort that goes on from each rung."""

    def decide(self, rung: int, cohort: Sequence[Trial], earlier: Sequence[Trial]) -> set[int]:
        costs = {trial.number: _cost(trial, rung, self.sign) for trial in cohort}
        order = sorted(
            (number for number in costs if costs[number] < math.inf), key=costs.__getitem__
        )
        going_on = set(order[: math.ceil(self.keep[rung] * len(cohort))])
        # A trial that has not reached its rate yet cannot be judged.
        return going_on | {t.number for t in cohort if t.warming_up and t.number in order}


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

    def decide(self, rung: int, cohort: Sequence[Trial], earlier: Sequence[Trial]) -> set[int]:
        alive = [t for t in cohort if t.status == "waiting" and t.rung == rung]
        order = sorted(alive, key=lambda trial: _cost(trial, rung, self.sign))
        count = max(1, len(order) // 4)
        leaders = [t for t in order[:count] if _cost(t, rung, self.sign) < math.inf]
        laggards = [t for t in order[count:][-count:] if not t.warming_up]
        for trial in laggards if leaders else ():
            rng = np.random.default_rng([self.seed, rung, trial.number])
            self._take_over(trial, leaders[rng.integers(len(leaders))], rng)
        return {trial.number for trial in alive}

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
