"""Charts as SVG.

Places are percentages of the plot, so a chart fits any width while its text keeps its size. Only
lines cannot be given that way, and lie in an inner picture that is stretched.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from raytrain.report.markup import Html, card, figure, tag
from raytrain.report.scales import Scale, for_numbers, shortened
from raytrain.report.stored import Curve

STRETCHES = 300
_READINGS = 40
_SIDE = 1000
_MOST_TICK_CHARACTERS = 9


class Dot(NamedTuple):
    x: Any
    y: Any
    style: str
    title: str
    radius: float = 4


class Line(NamedTuple):
    name: str
    curve: Curve
    style: str


def thinned(curve: Curve, stretches: int) -> Curve:
    """The ends, and of each stretch its lowest and highest point and one that is not finite."""
    count = len(curve.values)
    if count <= 2 * stretches:
        return curve
    size = math.ceil(count / stretches)
    rows = np.pad(curve.values, (0, -count % size), "edge").reshape(-1, size)
    finite = np.isfinite(rows)
    lowest = np.where(finite, rows, np.inf).argmin(1)
    highest = np.where(finite, rows, -np.inf).argmax(1)
    starts = np.arange(0, count, size)
    kept = np.zeros(count, bool)
    kept[[0, -1]] = kept[starts + lowest] = kept[starts + highest] = True
    kept[(starts + finite.argmin(1))[~finite.all(1)]] = True
    return Curve(curve.steps[kept], curve.values[kept])


class Plot:
    def __init__(self, x: Scale, y: Scale, x_name: str, y_name: str = "") -> None:
        self._x, self._y, self._names = x, y, (x_name, y_name)
        self._paths: list[Html] = []
        self._marks: list[Html] = []
        self._not_finite: dict[int, Html] = {}
        self._off_scale = 0

    def line(self, xs: Any, ys: Any, style: str, title: str) -> None:
        """It breaks at a value that is not finite, which is marked at the top."""
        across, up = self._x.place(xs), self._y.place(ys)
        heights = _SIDE * (1 - np.nan_to_num(up).clip(-20, 20))
        commands, broken = [], True
        for x, height, step, value in zip(
            (_SIDE * across).tolist(), heights.tolist(), xs, np.asarray(ys).tolist(), strict=True
        ):
            if math.isfinite(value):
                point = f"{x:.0f} {height:.0f}"
                commands.append(f"M{point}h0" if broken else f"L{point}")
            else:
                self.not_finite(step, f"{title}: {value} at step {step}")
            broken = not math.isfinite(value)
        self._paths.append(tag("path", tag("title", title), d="".join(commands), class_=style))

    def not_finite(self, x: Any, title: str) -> None:
        place = float(self._x.place([x])[0])
        if (slot := round(50 * place)) not in self._not_finite:
            mark = tag("text", "✕", tag("title", title), x=_percent(place), y=4, class_="bad mark")
            self._not_finite[slot] = mark

    def dots(self, dots: Sequence[Dot]) -> None:
        """One that lies beyond the scale is drawn hollow at its edge."""
        across, up = self._x.place([d.x for d in dots]), self._y.place([d.y for d in dots])
        for dot, x, y in zip(dots, across.tolist(), up.tolist(), strict=True):
            beyond = not 0 <= y <= 1
            self._off_scale += beyond
            where = {"cx": _percent(x), "cy": _percent(1 - min(max(y, 0), 1)), "r": dot.radius}
            style = f"{dot.style} beyond" if beyond else dot.style
            self._marks.append(tag("circle", tag("title", dot.title), class_=style, **where))

    def rules(self, titles: Mapping[int, str]) -> None:
        for place, title in zip(self._x.place(list(titles)), titles.values(), strict=True):
            self._marks.append(_upright(place, tag("title", title), class_="event"))

    def readings(self, lines: Sequence[Line]) -> None:
        """Columns that show the lines' values under the pointer."""
        steps = sorted({int(step) for line in lines for step in _spread(line.curve.steps)})
        steps = _spread(np.array(steps)).tolist()
        texts = [f"step {step:,}" for step in steps]
        for name, (xs, ys), _ in lines:
            for column, index in enumerate((xs.searchsorted(steps, "right") - 1).tolist()):
                if index >= 0:
                    when = "" if xs[index] == steps[column] else f" (step {xs[index]:,})"
                    texts[column] += f"\n{name}: {figure(float(ys[index]))}{when}"
        places = self._x.place(steps)
        edges = [0.0, *((places[1:] + places[:-1]) / 2).tolist(), 1.0]
        for text, place, left, right in zip(texts, places, edges, edges[1:], strict=False):
            area = tag("rect", x=_percent(left), width=_percent(right - left), height="100%")
            self._marks.append(tag("g", tag("title", text), area, _upright(place)))

    def card(self, title: str, legend: Iterable[tuple[str, str]] = (), note: str = "") -> Html:
        """`legend` pairs styles with what they stand for."""
        axes = []
        for place, label in self._y.ticks:
            y, label = _percent(1 - place), shortened(label, _MOST_TICK_CHARACTERS)
            axes.append(tag("line", x2="100%", y1=y, y2=y))
            axes.append(tag("text", label, x=-6, y=y, dy=4, class_="y"))
        for place, label in self._x.ticks:
            axes.append(tag("text", label, x=_percent(place), y="100%", dy=16))
        x_name, y_name = (
            ", ".join(filter(None, [name, "log scale" * scale.log]))
            for name, scale in zip(self._names, (self._x, self._y), strict=True)
        )
        axes.append(tag("text", shortened(x_name, 44), x="50%", y="100%", dy=33))
        axes.append(tag("text", shortened(y_name, 44), x=-54, y=-9, class_="name"))
        box = f"0 0 {_SIDE} {_SIDE}"
        lines = tag("svg", self._paths, viewBox=box, preserveAspectRatio="none")
        layers = tag("svg", axes, class_="axes"), lines, self._marks, self._not_finite.values()
        keys = [tag("li", text, class_=style) for style, text in legend]
        if self._not_finite:
            keys.append(tag("li", "not finite", class_="bad cross"))
        if self._off_scale:
            keys.append(tag("li", "beyond the scale", class_="stopped beyond"))
        plot = tag("div", tag("svg", layers, role="img", aria_label=title), class_="plot")
        return card(title, plot, tag("ul", keys) if keys else None, note=note)


def over_steps(
    title: str,
    lines: Sequence[Line],
    steps: Scale,
    events: Mapping[int, str],
    best: Dot | None = None,
    log: bool | None = None,
) -> Html:
    """Curves on a scale that holds every value, with a rule at each event."""
    curves = [thinned(line.curve, STRETCHES) for line in lines]
    plot = Plot(steps, for_numbers(np.concatenate([c.values for c in curves]), log), "step")
    plot.readings(lines)
    plot.rules(events)
    for line, curve in zip(lines, curves, strict=True):
        plot.line(*curve, line.style, line.name)
        if (finite := np.isfinite(curve.values)).sum() == 1:
            step, value = curve.steps[finite][0], float(curve.values[finite][0])
            plot.dots([Dot(step, value, line.style, f"{line.name}: {figure(value)}", 3)])
    legend = [(line.style, line.name) for line in lines] if len(lines) > 1 else []
    if best:
        plot.dots([best])
        legend.append((best.style, "best"))
    return plot.card(title, legend + [("event", "restart or resize")] * bool(events))


def bar(share: float, style: str) -> Html:
    filled = tag("rect", width=_percent(share), height="100%", rx=3, class_=style)
    return tag("svg", filled, class_="bar")


def _spread(values: np.ndarray) -> np.ndarray:
    if len(values) <= _READINGS:
        return values
    return values[np.linspace(0, len(values) - 1, _READINGS).round().astype(int)]


def _upright(place: float, *children: Html, **attributes: str) -> Html:
    return tag("line", children, x1=_percent(place), x2=_percent(place), y2="100%", **attributes)


def _percent(share: float) -> str:
    return f"{100 * share:.1f}%"
