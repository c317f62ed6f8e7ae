"""A run's page."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from raytrain.errors import DamagedError
from raytrain.report import sections
from raytrain.report.charts import Dot, Line, over_steps
from raytrain.report.markup import Html, figure, grid, page, section, table, tag, weights_name
from raytrain.report.scales import for_numbers
from raytrain.report.stored import NO_CURVE, ByDecay, Curve, read_curves, read_log
from raytrain.results import Run
from raytrain.store.record import RUN, read_record

_MOST_CHARTS = 48
_MOST_RULES = 100
_COLOURS = 6
_START = re.compile(r"(?:Starting|Continuing from step (\d+)): \d+ steps .*?, (\d+) x ")
_WORKERS = "perf/workers"
_SPEED = "perf/examples_per_second"
_OF_THE_MACHINE = (_SPEED, "perf/data_wait_share", "perf/peak_memory_gib", _WORKERS)
_ONLY_IF_THEY_MOVE = ("train/skipped", _WORKERS)


def run_page(run: Run) -> str:
    damage = []
    try:
        curves = read_curves(run.folder)
    except DamagedError as error:
        curves, damage = {}, [error]
    log, record = read_log(run.folder), read_record(run.folder, RUN)
    workers = curves.get(_WORKERS, {}).get(None, NO_CURVE)
    events = restarts(log, workers)
    charts = _Charts(run, curves, events)
    rows = [(f"{step:,}", text) for step, text in events]
    status = run.status.replace("_", " ")
    if "pruned" in record:
        status += ", and its sweep has deleted its weights"
    return page(
        run.folder.name,
        f"Run of {run.task_identity['class']} · {status}",
        _facts(run, curves, workers),
        sections.unreadable(damage),
        section("Results", grid(charts.results(), "wide")),
        section("Each average against the live weights", _averages(run, curves)),
        sections.previews("Previews", run.folder),
        section("Metrics", charts.metrics()),
        section("Speed and memory", grid(map(charts.of, _OF_THE_MACHINE))),
        section("Restarts and resizes", table(("step", ""), rows) if rows else None),
        sections.messages(log),
        sections.settings(record),
    )


def restarts(log: Sequence[tuple[str, str]], workers: Curve) -> list[tuple[int, str]]:
    """Each start but the first, and any change in the number of workers that the log lacks."""
    starts = [(time, _START.match(text)) for time, text in log]
    found = [(time, int(start[1] or 0), int(start[2])) for time, start in starts if start]
    events = [
        (step, f"{'Restarted' if size == before else _resized(before, size)}, {time}")
        for (_, _, before), (time, step, size) in itertools.pairwise(found)
    ]
    for index in np.flatnonzero(np.diff(workers.values)):
        (since, until), (old, new) = (column[index : index + 2] for column in workers)
        if not any(since <= step <= until for _, step, _ in found):
            events.append((int(since), f"{_resized(old, new)}, by step {until:,}"))
    return sorted(events, key=lambda event: event[0])


def _resized(before: float, after: float) -> str:
    return f"Resized from {before:.0f} to {after:.0f} workers"


def _facts(run: Run, curves: Mapping[str, ByDecay], workers: Curve) -> dict[str, str]:
    facts = {f"Best {run.config.metric}": "none" if run.score is None else f"{run.score:.6g}"}
    if run.score is not None:
        facts |= {"At step": f"{run.best_step:,}", "Weights": weights_name(run.ema_decay)}
    saved = "Steps saved" if run.status == "unfinished" else "Steps"
    # The length is unset until a worker has seen the data.
    facts[saved] = f"{run.step:,} of {run.config.steps:,}" if run.config.steps else "0"
    if len(workers.values):
        sizes = dict.fromkeys((workers.values.min(), workers.values.max()))
        facts["Workers"] = " to ".join(f"{size:.0f}" for size in sizes)
    if _SPEED in curves:
        speeds = np.sort(curves[_SPEED][None].values)
        facts["Median examples a second"] = figure(float(speeds[len(speeds) // 2]))
    return facts


def _averages(run: Run, curves: Mapping[str, ByDecay]) -> Html | None:
    by_decay = curves.get(run.config.metric, {})
    if len(by_decay) < 2:
        return None
    rows = []
    for decay, curve in by_decay.items():
        step, value = curve.best(run.config.sign) or (None, None)
        at, last = "-" if step is None else f"{step:,}", float(curve.values[-1])
        rows.append((weights_name(decay), figure(value), at, figure(last)))
    is_best = [run.score is not None and decay == run.ema_decay for decay in by_decay]
    marked = is_best.index(True) if any(is_best) else None
    return table(("weights", f"best {run.config.metric}", "at step", "last"), rows, marked)


def _lines(name: str, by_decay: ByDecay) -> list[Line]:
    return [
        Line(weights_name(decay) if len(by_decay) > 1 else name, curve, f"c{index % _COLOURS}")
        for index, (decay, curve) in enumerate(by_decay.items())
    ]


class _Charts:
    """They share their steps and their rules."""

    def __init__(
        self, run: Run, curves: Mapping[str, ByDecay], events: Sequence[tuple[int, str]]
    ) -> None:
        self._run, self._curves = run, curves
        self._events = {step: f"Step {step:,}: {text}" for step, text in events[-_MOST_RULES:]}
        ends = [int(curve.steps[-1]) for by_decay in curves.values() for curve in by_decay.values()]
        self._steps = for_numbers([0, max([1, *ends, *self._events])], log=False)

    def results(self) -> Iterator[Html | None]:
        run, metric = self._run, self._run.config.metric
        best = None
        if run.score is not None:
            title = f"best: {run.score:.6g} at step {run.best_step:,}"
            best = Dot(run.best_step, run.score, "winner", title, 5)
        yield self.of(metric, best)
        yield self._close_up(metric)
        losses = [
            Line(name, self._curves[name][None], f"c{index}")
            for index, name in enumerate(("train/loss", "val/loss"))
            if None in self._curves.get(name, {})
        ]
        if len(losses) == 2:
            yield over_steps("Training and validation loss", losses, self._steps, self._events)
        elif metric != "train/loss":
            yield self.of("train/loss")
        yield self.of("train/lr", log=False)

    def metrics(self) -> list[Html | None]:
        shown = {self._run.config.metric, "train/loss", "train/lr", "train/epoch"}
        if len(self._curves.get("val/loss", {})) == 1:
            shown.add("val/loss")
        names = [n for n in self._curves if n not in shown and not n.startswith("perf/")]
        # Figures over all sets and classes have the fewest slashes.
        names.sort(key=lambda name: (name.count("/"), not name.startswith("val/")))
        rest = [(n, figure(float(self._last(n)))) for n in names[_MOST_CHARTS:]]
        last = [tag("p", "The last values of the others:"), table((), rest)] if rest else []
        return [grid(map(self.of, names[:_MOST_CHARTS])), *last]

    def of(self, name: str, best: Dot | None = None, log: bool | None = None) -> Html | None:
        by_decay = self._curves.get(name)
        if not by_decay or (name in _ONLY_IF_THEY_MOVE and self._is_idle(name)):
            return None
        return over_steps(name, _lines(name, by_decay), self._steps, self._events, best, log)

    def _close_up(self, name: str) -> Html | None:
        """On the scale of the whole run, the averages and the live weights end as one line."""
        by_decay = self._curves.get(name, {})
        steps = by_decay.get(None, NO_CURVE).steps
        if len(by_decay) < 2 or len(steps) < 4:
            return None
        first = int(steps[(len(steps) - 1) // 2])
        late = {d: Curve(*(column[c.steps >= first] for column in c)) for d, c in by_decay.items()}
        events = {step: text for step, text in self._events.items() if first <= step <= steps[-1]}
        scale = for_numbers([first, steps[-1]], log=False)
        return over_steps(f"{name}, from step {first:,}", _lines(name, late), scale, events)

    def _last(self, name: str) -> float:
        return next(iter(self._curves[name].values())).values[-1]

    def _is_idle(self, name: str) -> bool:
        usual = self._last(name) if name == _WORKERS else 0
        return bool((self._curves[name][None].values == usual).all())
