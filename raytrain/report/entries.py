"""A sweep's trials with their curves, and what they can fairly be compared on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raytrain.config import Config
from raytrain.errors import DamagedError
from raytrain.report.charts import STRETCHES, thinned
from raytrain.report.markup import exact
from raytrain.report.stored import NO_CURVE, ByDecay, Curve, for_each, read_curves
from raytrain.results import Sweep
from raytrain.store.trials import Trial, by_standing, ranked, trial_folder

_STRETCHES_IN_ALL = 5000


@dataclass
class Entry:
    trial: Trial
    outcome: str
    """winner, finished, stopped, diverged, failed or unfinished."""
    score: Curve
    """The deciding metric of the best of its live weights and averages."""
    loss: Curve
    by_decay: dict[float | None, float]
    """The best value that each of them reached."""
    early_score: float | None
    """At the step where the first trial was stopped."""
    damage: DamagedError | None

    @property
    def title(self) -> str:
        trial = self.trial
        score = "" if trial.score is None else f", score {trial.score:.6g}"
        lines = [f"trial {trial.number}: {trial.status} at step {trial.steps:,}{score}"]
        return "\n".join(lines + [f"{k} = {exact(v)}" for k, v in trial.settings.items()])


class Comparison(NamedTuple):
    """Costs at the same point of the run. A trial that had diverged by then has infinity."""

    when: str
    entries: list[Entry]
    costs: list[float]


def read_entries(sweep: Sweep) -> list[Entry]:
    """Best first, which means those that have come furthest first."""
    folder, config = sweep.folder, sweep.config
    winner = next(iter(ranked(sweep.records, config.sign)), None)
    stretches = min(STRETCHES, max(8, _STRETCHES_IN_ALL // max(1, len(sweep.records))))
    first_stop = _first_stop(sweep.records)

    def read(trial: Trial) -> Entry:
        curves, damage = {}, None
        try:
            curves = read_curves(trial_folder(folder, trial.number), (config.metric, "train/loss"))
        except DamagedError as error:
            damage = error
        by_decay = curves.get(config.metric, {})
        score = _score_curve(trial, by_decay, config.sign)
        early = score.values[score.steps <= first_stop]
        is_open = trial.status in ("pending", "running", "waiting")
        return Entry(
            trial,
            "winner" if trial is winner else "unfinished" if is_open else trial.status,
            thinned(score, stretches),
            thinned(curves.get("train/loss", {}).get(None, NO_CURVE), stretches),
            {d: best[1] for d, curve in by_decay.items() if (best := curve.best(config.sign))},
            float(early[-1]) if len(early) else None,
            damage,
        )

    return for_each(folder, read, by_standing(sweep.records, config.sign))


def comparisons(
    entries: Sequence[Entry], config: Config, rungs: Sequence[float]
) -> list[Comparison]:
    """The first has every trial that can be compared. A second has those that ran to the end.

    A stopped trial's own score is worse for its having been stopped, so it is never set against a
    longer trial's.
    """

    def compare(when: str, scores: Sequence[tuple[Entry, float | None]]) -> Comparison:
        costs = [(entry, _cost(entry.trial, score, config.sign)) for entry, score in scores]
        known = [(entry, cost) for entry, cost in costs if cost is not None]
        return Comparison(when, [entry for entry, _ in known], [cost for _, cost in known])

    finished = [(e, e.trial.score) for e in entries if e.trial.status == "finished"]
    if len(rungs) > 1:
        at_rung = [(e, (e.trial.rung_scores or [None])[0]) for e in entries]
        first = compare(f"at the first rung, {rungs[0]:.0%} of the run", at_rung)
    elif step := _first_stop([entry.trial for entry in entries]):  # by a scheduler of the user's
        early = [(e, e.early_score) for e in entries if e.trial.steps >= step]
        early = [(e, score) for e, score in early if score is not None]
        early += [(e, None) for e in entries if e.outcome == "diverged" and e.trial.steps < step]
        first = compare(f"at step {step:,}, where the first was stopped", early)
    else:
        diverged = [(e, None) for e in entries if e.trial.status == "diverged"]
        return [compare("at full length", [*finished, *diverged])]
    return [first, compare("at full length, among those that got there", finished)]


def _cost(trial: Trial, score: float | None, sign: int) -> float | None:
    if score is not None:
        return sign * score if math.isfinite(score) else math.inf
    was_judged = trial.rung_scores or trial.status in ("diverged", "finished")
    return math.inf if was_judged else None


def _first_stop(trials: Sequence[Trial]) -> int:
    return min((t.steps for t in trials if t.status == "stopped" and t.steps), default=0)


def _score_curve(trial: Trial, by_decay: ByDecay, sign: int) -> Curve:
    steps = max((curve.steps for curve in by_decay.values()), key=len, default=NO_CURVE.steps)
    costs = np.full(len(steps), np.nan)
    for curve in by_decay.values():
        at = steps.searchsorted(curve.steps).clip(max=len(steps) - 1)
        usable = (steps[at] == curve.steps) & np.isfinite(curve.values)
        costs[at[usable]] = np.fmin(costs[at[usable]], sign * curve.values[usable])
    # The evaluation at a rung is not in the history, and may be the only one that a trial had.
    at_rung = trial.status in ("stopped", "waiting") and trial.rung < len(trial.rung_scores)
    if at_rung and trial.steps > steps.max(initial=0):
        score = trial.rung_scores[trial.rung]
        steps = np.append(steps, trial.steps)
        costs = np.append(costs, np.nan if score is None else sign * score)
    return Curve(steps, sign * costs)
