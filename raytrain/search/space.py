"""Search spaces: reading them, checking them, and turning points into settings."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import raytrain
from raytrain.config import ALTERNATIVES, DEFAULT_STEPS, Config, with_settings
from raytrain.credentials import public, storable
from raytrain.errors import InputError, did_you_mean
from raytrain.recipe.arguments import check_setting
from raytrain.recipe.identity import identity_of
from raytrain.search.axes import Axis, Choice, Grid, Range, Sampled
from raytrain.settings_input import flatten_task, read_toml
from raytrain.task import Task

MOST_GRID_POINTS = 10_000
_KINDS = ("uniform", "log_uniform", "integer", "log_integer", "around", "choice", "grid")
# Where the search starts if the user gives them; any other given setting is left out of it.
_STARTING_POINTS = {"lr", "warmup_steps", "warmup_share"}
# One pool of workers and one deciding metric serve the whole sweep.
_SHARED = {
    *("workers", "gpus_per_worker", "cpus_per_worker", "gpu_type", "max_failures"),
    "name",
    "storage",
    "minimize",
    "maximize",
    "progress",
    "trackers",
    "project",
}


@dataclass(frozen=True)
class Space:
    axes: dict[str, Axis]
    fixed: dict[str, Any]
    """Settings that the space gives one value."""
    start: dict[str, Any]
    """The user's own values of the searched settings."""

    @property
    def grid_points(self) -> int:
        """0 if there is no grid."""
        sizes = [len(axis.values) for axis in self.axes.values() if isinstance(axis, Grid)]
        return math.prod(sizes) if sizes else 0

    @property
    def distinct_points(self) -> float:
        """How many different trials there can be."""
        sizes = (len(a.values) if isinstance(a, Choice) else math.inf for a in self.axes.values())
        return math.prod(sizes)

    def settings(self, point: list[float]) -> dict[str, Any]:
        return {name: a.value(x) for (name, a), x in zip(self.axes.items(), point, strict=True)}

    def describe(self) -> dict[str, Any]:
        return {name: axis.describe() for name, axis in self.axes.items()} | self.fixed


def named_spaces() -> dict[str, Path]:
    package = Path(raytrain.__file__).parent
    # Inside the package in a wheel, and beside it in a checkout.
    files = [*package.parent.glob("tune_spaces/*.toml"), *package.glob("tune_spaces/*.toml")]
    return {file.stem: file for file in sorted(files)}


def load_space(source: Any, task: Task, config: Config, given: set[str]) -> Space:
    """`given` names the settings that the user set, which a named space leaves alone."""
    named = isinstance(source, str) and source in named_spaces()
    where = "the space" if isinstance(source, Mapping) else f"the space {source}"
    entries = flatten_task(_entries(source))
    if named:
        entries = {k: v for k, v in entries.items() if k in _STARTING_POINTS or k not in given}
    axes: dict[str, Axis] = {}
    fixed = {}
    try:
        read = {name: _axis(name, e, _current(name, task, config)) for name, e in entries.items()}
        searched = {name: axis for name, axis in read.items() if axis and name != "ema_decay"}
        # Before each value is checked, which takes far longer.
        if (points := Space(searched, {}, {}).grid_points) > MOST_GRID_POINTS:
            raise InputError(
                f"The grid has {points:,} points, and the limit is {MOST_GRID_POINTS:,}. "
                "Use choice in place of grid to sample from it."
            )
        for name, axis in read.items():
            entry = entries[name]
            if axis is None:
                if name in given and entry != _current(name, task, config):
                    raise InputError(f"{name} is fixed at {entry!r}, and given another value too.")
                fixed[name] = _checked(name, entry, task, config)
            elif name == "ema_decay":
                fixed[name] = _checked(name, _candidate_decays(axis), task, config)
            else:
                for value in axis.examples():
                    _checked(name, value, task, config)
                axes[name] = axis
        start = _start(axes, task, config)
        for name in start.keys() & axes.keys() - given if not named else ():
            start[name] = _within(axes[name], start[name])  # a default yields to the user's range
        space = Space(axes, fixed, start)
        with_settings(config, fixed | space.settings([0.5] * len(axes)))
    except InputError as error:
        raise InputError(f"In {where}: {error}") from None
    if any(name.startswith("task.") for name in axes) and not (config.minimize or config.maximize):
        raise InputError(
            "The search varies the task's own settings, which can change what its loss means. "
            "Choose the deciding metric: minimize=val/loss if it is comparable, or another one."
        )
    return space


def _entries(source: Any) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"space must be a name, a TOML file or a dict, not {source!r}.")
    names = named_spaces()
    if source in names:
        return read_toml(names[str(source)])
    if not Path(source).expanduser().is_file():
        raise InputError(
            f"Unknown space {str(source)!r}.{did_you_mean(str(source), names)} "
            f"Give a TOML file, or one of: {', '.join(names)}."
        )
    return read_toml(os.fspath(source))


def _checked(name: str, value: Any, task: Task, config: Config) -> Any:
    if name in _SHARED:
        raise InputError(f"{name} is the same for all trials. Give it as a setting of the sweep.")
    try:
        recorded = json.dumps(value)
    except TypeError:
        raise InputError(
            f"{name}: {value!r} cannot be recorded. Search over names or numbers, and look the "
            "object up in the task."
        ) from None
    if public(recorded) != recorded or storable({name: value}) != {name: value}:
        raise InputError(
            f"{name}: a space is recorded, so it cannot hold credentials. Put them in the "
            "environment."
        )
    if name.startswith("task."):
        check_setting(type(task), name.removeprefix("task."), value)
    else:
        with_settings(config, {name: value})
    return value


def _current(name: str, task: Task, config: Config) -> Any:
    if name.startswith("task."):
        return identity_of(task)["settings"].get(name.removeprefix("task."))
    return getattr(config, name, None)


def _start(axes: Mapping[str, Axis], task: Task, config: Config) -> dict[str, Any]:
    start = {name: _current(name, task, config) for name in axes}
    for pair in ALTERNATIVES[:2]:  # the user may have said it the other way, or not at all
        if start.keys() & pair:
            own = {key: getattr(config, key) for key in pair if getattr(config, key) is not None}
            usual = (
                {"steps": DEFAULT_STEPS}
                if "steps" in pair
                else dict.fromkeys(start.keys() & pair, 0)
            )
            start = {k: v for k, v in start.items() if k not in pair} | (own or usual)
    return start


def _within(axis: Axis, value: Any) -> Any:
    if isinstance(axis, Choice):
        return value
    place = axis.place(value)
    inside = isinstance(axis, Range) and place is not None and axis.low <= value <= axis.high
    return value if inside else axis.value(0.5 if place is None else place)


def _candidate_decays(axis: Axis) -> list[float]:
    """An average never feeds back into training, so every trial carries all candidates."""
    if isinstance(axis, Choice):
        listed = (v if isinstance(v, list) else [v] for v in axis.values if v is not None)
        return [decay for decays in listed for decay in decays]
    if isinstance(axis, Range) and 0 < axis.low < axis.high < 1:
        horizons = Range(1 - axis.high, 1 - axis.low, log=True)
        return [round(1 - horizons.value(place), 9) for place in (1, 0.75, 0.5, 0.25, 0)]
    return sorted(axis.value(place) for place in (0, 0.25, 0.5, 0.75, 1))


def _axis(name: str, entry: Any, current: Any) -> Axis | None:
    """The axis that an entry describes, or None if it is a plain value."""
    if hasattr(entry, "sample") and hasattr(entry, "domain_str"):
        return _from_tune_domain(name, entry)
    if not isinstance(entry, Mapping):
        if (
            isinstance(entry, list | tuple)
            and isinstance(current, int | float)
            and name != "ema_decay"
        ):
            raise InputError(
                f"{name} = {entry} could be a range or a choice. Write {name} = {{ log_uniform = "
                f"[low, high] }} or {name} = {{ choice = {list(entry)} }}."
            )
        return None
    options = {"grid" if key == "grid_search" else key: value for key, value in entry.items()}
    zero = options.pop("or_zero", False)
    if zero not in (True, False):
        raise InputError(f"{name}: or_zero is true or false, without quotes, not {zero!r}.")
    if len(options) != 1 or not options.keys() <= set(_KINDS):
        hint = "".join(
            did_you_mean(key, [*_KINDS, "or_zero"]) for key in options.keys() - set(_KINDS)
        )
        raise InputError(
            f"{name} needs exactly one of {', '.join(_KINDS)}; it has {list(entry)}.{hint}"
        )
    ((kind, content),) = options.items()
    if kind in ("choice", "grid"):
        if (
            isinstance(content, str | Mapping)
            or not hasattr(content, "__len__")
            or not len(content)
        ):
            raise InputError(f"{name}: {kind} takes a list of at least one value.")
        return _choice(Grid if kind == "grid" else Choice, name, content)
    if kind == "around":
        factor = _number(name, content)
        if factor <= 1 or not isinstance(current, int | float) or current <= 0:
            raise InputError(f"{name}: around takes a factor above 1, and needs {name} above 0.")
        low, high = (float(f"{value:.12g}") for value in (current / factor, current * factor))
        return _range(name, low, high, log=True, integer=False, zero=zero)
    if not isinstance(content, list | tuple) or len(content) != 2:
        raise InputError(f"{name}: {kind} takes [low, high], not {content!r}.")
    return _range(name, *content, log="log" in kind, integer="integer" in kind, zero=zero)


def _choice(kind: type[Choice], name: str, values: Any) -> Choice:
    if len(values) > MOST_GRID_POINTS:
        raise InputError(
            f"{name} has {len(values):,} values, and the limit is {MOST_GRID_POINTS:,}. "
            "Use a range in place of the list."
        )
    plain = [value.item() if hasattr(value, "dtype") else value for value in values]
    if name == "clip_norm":  # TOML has no null
        plain = [None if value == "none" else value for value in plain]
    distinct: dict[Any, Any] = {}
    for value in plain:
        distinct.setdefault(value if isinstance(value, int | float) else repr(value), value)
    return kind(tuple(distinct.values()))


def _number(name: str, value: Any) -> float:
    try:
        if math.isfinite(number := float(value)) and not isinstance(value, bool):
            return number
    except (TypeError, ValueError):
        pass
    raise InputError(f"{name}: {value!r} is not a finite number.")


def _range(name: str, low: Any, high: Any, *, log: bool, integer: bool, zero: bool) -> Range:
    low, high = _number(name, low), _number(name, high)
    if low >= high:
        raise InputError(
            f"{name}: the bounds [{low:g}, {high:g}] must be given low first, and differ."
        )
    if log and low <= 0:
        raise InputError(
            f"{name}: a log scale needs bounds above 0, not {low:g}. "
            "To try 0 as well, add or_zero = true."
        )
    if integer and not (low.is_integer() and high.is_integer()):
        raise InputError(f"{name}: the bounds of an integer range must be whole numbers.")
    return Range(low, high, log, integer, bool(zero))


def _from_tune_domain(name: str, domain: Any) -> Axis:
    from ray.tune.search import sample

    if isinstance(domain, sample.Categorical):
        return _choice(Choice, name, domain.categories)
    sampler = domain.get_sampler()
    if isinstance(domain, sample.Float | sample.Integer):
        integer, log = isinstance(domain, sample.Integer), isinstance(sampler, sample.LogUniform)
        high = domain.upper - 1 if integer else domain.upper  # Tune leaves the upper integer out
        if integer and high == domain.lower:
            return Choice((high,))
        if log or isinstance(sampler, sample.Uniform):
            return _range(name, domain.lower, high, log=log, integer=integer, zero=False)
        return Sampled(domain)
    raise InputError(
        f"{name}: sample_from cannot be repeated on a restart. Use a range or a choice."
    )
