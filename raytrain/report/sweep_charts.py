"""The charts of a sweep's page."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from raytrain.config import Config
from raytrain.report.charts import Dot, Plot, bar
from raytrain.report.entries import Comparison, Entry
from raytrain.report.importance import effects, ranks, trials_needed
from raytrain.report.markup import Html, exact, figure, table, tag, weights_name
from raytrain.report.scales import Scale, for_categories, for_numbers, for_setting, is_number
from raytrain.report.stored import Curve

_SHADES = 6
_MOST_LINES_BY_DECAY = 12
_WARM_UPS = ("warmup_share", "warmup_steps")
_OUTCOMES = ("winner", "finished", "stopped", "unfinished", "diverged", "failed")


class SweepCharts:
    def __init__(self, entries: Sequence[Entry], config: Config, search: Mapping[str, Any]) -> None:
        # The best are drawn last, on top of the others.
        self._entries = [e for e in reversed(entries) if e.trial.steps or e.outcome == "failed"]
        self._config, self._search = config, search
        self._longest = max([1, *(entry.trial.steps for entry in entries)])
        self._size = 1.0 if len(entries) <= 100 else 0.55
        self.varied = _varied(self._entries)

    def landscape(self, comparison: Comparison) -> Html | None:
        """The score over the rate and the warm-up, or else over two other settings."""
        names = sorted(
            self.varied,
            key=lambda n: (n != "lr", n not in _WARM_UPS, not all(map(is_number, self.varied[n]))),
        )
        scored = [pair for pair in zip(*comparison[1:], strict=True) if math.isfinite(pair[1])]
        if len(names) < 2 or not scored:
            return None
        x, y, sign = names[0], names[1], self._config.sign
        costs = [cost for _, cost in scored]
        shades = (_SHADES * (1 - ranks(costs))).astype(int)
        looks = {
            entry.trial: (f"shade{shade}", f"\n{figure(sign * cost)} {comparison.when}")
            for (entry, cost), shade in zip(scored, shades, strict=True)
        }
        dots, lost = [], []
        for entry in self._entries:
            style, more = looks.get(entry.trial, ("unfinished", ""))
            if entry.outcome in ("diverged", "failed"):
                style = entry.outcome
                lost.append(entry)
            style += " ringed" * (entry.outcome == "winner")
            place = entry.trial.settings.get(x), entry.trial.settings.get(y)
            dots.append(Dot(*place, style, entry.title + more, 1.5 * self._radius(entry)))
        plot = Plot(self._scale(x), self._scale(y), x, y)
        plot.dots(dots)
        labels = [figure(sign * max(costs)), *[""] * (_SHADES - 2), figure(sign * min(costs))]
        legend = [(f"ramp shade{shade}", label) for shade, label in enumerate(labels)]
        legend += [("ringed", "winner")] * any(e.outcome == "winner" for e in self._entries)
        return plot.card(
            f"{self._config.metric} over {x} \N{MULTIPLICATION SIGN} {y}",
            legend + _legend(lost),
            f"Shade: the rank {comparison.when}. Size: steps trained.",
        )

    def scores(self) -> Html | None:
        note = "The best of a trial's live weights and averages. A dot marks where it ended."
        return self._curves(self._config.metric, [e.score for e in self._entries], note)

    def losses(self) -> Html | None:
        if self._config.metric == "train/loss":
            return None
        return self._curves("train/loss", [entry.loss for entry in self._entries], sign=1)

    def decays(self) -> Html | None:
        """Only of full-length trials, since a slow average has had no chance in a short one."""
        full = [e for e in self._entries if e.trial.status == "finished" and len(e.by_decay) > 1]
        entries = full[-_MOST_LINES_BY_DECAY:]
        if not entries:
            return None
        decays = sorted({d for entry in entries for d in entry.by_decay}, key=lambda d: d or 0)
        names = {decay: "live" if decay is None else str(decay) for decay in decays}
        scores = [score for entry in entries for score in entry.by_decay.values()]
        across = for_categories(list(names.values()))
        plot = Plot(across, for_numbers(scores), "ema_decay")
        for entry in entries:
            own = {decay: entry.by_decay[decay] for decay in decays if decay in entry.by_decay}
            plot.line([names[d] for d in own], list(own.values()), entry.outcome, entry.title)
            for decay, score in own.items():
                title = f"trial {entry.trial.number}, {weights_name(decay)}: {score:.6g}"
                plot.dots([Dot(names[decay], score, entry.outcome, title, 3)])
        which = "finished trial" if entries == full else f"of the best {len(entries)} trials"
        return plot.card(
            f"{self._config.metric} against decay",
            _legend(entries),
            f"The best value over the run, for each {which}.",
        )

    def by_setting(self) -> Iterator[Html]:
        entries = [e for e in self._entries if e.trial.score is not None]
        up = _within_reach([entry.trial.score for entry in entries], self._config.sign)
        for name in self.varied if entries else ():
            plot = Plot(self._scale(name), up, name)
            plot.dots(
                [
                    Dot(e.trial.settings.get(name), e.trial.score, e.outcome, e.title, radius)
                    for e, radius in zip(entries, map(self._radius, entries), strict=True)
                ]
            )
            note = "Each trial's own score. Size: steps trained."
            yield plot.card(f"{self._config.metric} against {name}", _legend(entries), note)

    def _curves(
        self, name: str, curves: Sequence[Curve], note: str = "", sign: int | None = None
    ) -> Html | None:
        finite = [c.values[np.isfinite(c.values)] for c in curves]
        if not any(map(len, finite)):
            return None
        drawn = list(zip(self._entries, curves, finite, strict=True))
        reach = [v for _, _, values in drawn if len(values) for v in (values.min(), values.max())]
        must_fit = [v for entry, _, values in drawn if entry.outcome == "winner" for v in values]
        ends = [int(step) for c in curves for step in (*c.steps[:1], *c.steps[-1:])]
        ends += [entry.trial.steps for entry in self._entries if entry.trial.steps]
        early = any(entry.outcome == "stopped" for entry in self._entries)
        across = for_numbers(ends, log=early)
        plot = Plot(across, _within_reach(reach, sign or self._config.sign, must_fit), "step")
        dots = []
        for entry, curve, values in drawn:
            plot.line(*curve, entry.outcome, entry.title)
            if len(values):
                step = curve.steps[np.isfinite(curve.values)][-1]
                dots.append(Dot(step, values[-1], entry.outcome, entry.title, 3.5 * self._size))
            if entry.outcome == "diverged":
                plot.not_finite(entry.trial.steps, entry.title)
        plot.dots(dots)
        return plot.card(f"{name} of every trial", _legend(self._entries), note)

    def _scale(self, name: str) -> Scale:
        axis = self._search.get(f"space.{name}")
        log = isinstance(axis, dict) and any(kind.startswith("log_") for kind in axis)
        return for_setting([entry.trial.settings.get(name) for entry in self._entries], log)

    def _radius(self, entry: Entry) -> float:
        return round(self._size * (2.5 + 3 * math.sqrt(entry.trial.steps / self._longest)), 1)


def what_mattered(comparisons: Sequence[Comparison]) -> list[Html]:
    """The figures of each comparison that allows them, and why not if the first does not."""
    parts = []
    for index, (when, entries, costs) in enumerate(comparisons):
        settings, count = _varied(entries), len(entries)
        if count < (needed := trials_needed(settings)):
            why = f"Too few trials to tell: {count} can be compared, and it takes {needed} or more."
        elif not settings:
            why = "No setting differs between the trials."
        elif len(set(costs)) == 1:
            why = f"All {count} trials scored the same {when}."
        else:
            rows = [
                (
                    effect.setting,
                    bar(effect.share, "finished" if effect.clear else "stopped"),
                    f"{effect.share:.0%}",
                    "clear" if effect.clear else "may be chance",
                )
                for effect in effects(settings, costs)
            ]
            parts += [tag("h3", f"{count} trials {when}"), table((), rows)]
            continue
        if not index:
            return [tag("h3", why)]
    note = "The share of the trials' order that a setting explains, beyond what the others do."
    if len(comparisons) > 1:
        note += " A trial is not marked down for being stopped, and a later effect does not show."
    if len(comparisons) > 1 and _varied(comparisons[0].entries).keys() & _WARM_UPS:
        note += " A longer warm-up is given more steps to reach a rung."
    return [*parts, tag("p", note)]


def _varied(entries: Sequence[Entry]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for entry in entries for name in entry.trial.settings)
    columns = {name: [entry.trial.settings.get(name) for entry in entries] for name in names}
    return {name: values for name, values in columns.items() if len(set(map(exact, values))) > 1}


def _legend(entries: Sequence[Entry]) -> list[tuple[str, str]]:
    present = {entry.outcome for entry in entries}
    return [(outcome, outcome) for outcome in _OUTCOMES if outcome in present]


def _within_reach(scores: Sequence[Any], sign: int, must_fit: Sequence[float] = ()) -> Scale:
    """A scale without the few hopeless scores, which would squeeze the rest into a line."""
    costs = sorted(sign * float(score) for score in scores)
    if costs and (spread := costs[len(costs) * 3 // 4] - costs[0]):
        costs = [cost for cost in costs if cost - costs[0] <= 3 * spread]
    return for_numbers([*(sign * cost for cost in costs), *must_fit])
