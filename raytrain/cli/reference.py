"""The settings of each command, for `--help`, for completion and for docs/settings.md."""

import json
import os
import textwrap
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from raytrain.config import OPERATIONAL, Config, SweepConfig, split_settings
from raytrain.errors import InputError
from raytrain.options import Exporting, Options, Predicting, Reporting, Sampling, Scoring

SCHEMAS: dict[str, list[type[BaseModel]]] = {
    "fit": [Config],
    "check": [Config],
    "tune": [SweepConfig, Config],
}
OPTIONS: dict[str, type[Options]] = {
    "eval": Scoring,
    "predict": Predicting,
    "report": Reporting,
    "sample": Sampling,
    "export": Exporting,
}


class Setting(NamedTuple):
    name: str
    default: str
    """As it is typed, or a placeholder in capitals."""
    description: str
    choices: tuple[str, ...] = ()


def settings_of(command: str) -> list[Setting]:
    if not (options := OPTIONS.get(command)):
        return [setting for schema in SCHEMAS.get(command, []) for setting in _fields(schema)]
    shared = [setting for setting in _fields(Config) if setting.name in options.shared]
    of_task = Setting("task.KEY", "VALUE", "Other settings for the task, such as task.data.")
    return [*_fields(options), *([of_task] if options.builds_task else []), *shared]


def settings_help(command: str) -> str:
    listed = _columns("Settings, with their defaults (none is unset):", settings_of(command))
    if command in OPTIONS:
        return listed
    return f"{listed}\n\n`raytrain {command} TASK --help` adds the task's own."


def task_help(reference: str, settings: Mapping[str, Any]) -> str:
    """A task's constructor arguments, and the settings that it has other defaults for."""
    from raytrain.recipe.arguments import make_task, parameters_of
    from raytrain.recipe.finding import find_task

    cls = find_task(reference)
    own = [
        Setting(
            f"task.{name}",
            "REQUIRED" if p.default is p.empty else _typed(p.default),
            "" if p.annotation is p.empty else _kind(p.annotation),
        )
        for name, p in parameters_of(cls).items()
    ]
    text = _columns(f"Settings of {cls.__name__}:{'' if own else ' none'}", own)
    try:
        usual = make_task(cls, split_settings(settings)[1]).defaults
    except InputError as error:
        usual = cls.defaults
        text += f"\n\nIts settings may change the defaults above. {error}"
    if not (isinstance(usual, Mapping) and usual):
        return text
    listed = (Setting(name, _typed(value), "") for name, value in usual.items())
    return f"{text}\n\n{_columns('Its own defaults, in place of those above:', listed)}"


def page() -> str:
    def row(setting: Setting, *more: str) -> str:
        default = "" if setting.default == "none" else f"`{setting.default}`"
        cells = (f"`{setting.name}`", default, setting.description.replace("|", r"\|"), *more)
        return f"| {' | '.join(cells)} |"

    lines = [
        "# Settings",
        "",
        "<!-- Generated from raytrain/config.py by: raytrain settings > docs/settings.md -->",
        "",
        "Each is a keyword argument, a `key=value` word or a key in a TOML file; see",
        "[how to write them](runs.md#settings). A task can have defaults of its own, which",
        "`raytrain fit TASK --help` lists with its `task.*` settings. `none` unsets a setting.",
        "",
        "## `fit`, `tune` and `check`",
        "",
        'Those marked "free" may change when a run is [continued](runs.md#continuing).',
        "",
        "| Setting | Default | Meaning | |",
        "|---|---|---|---|",
        *(row(s, "free" if s.name in OPERATIONAL else "") for s in _fields(Config)),
        "",
        "## `tune` only",
        "",
        "| Setting | Default | Meaning |",
        "|---|---|---|",
        *map(row, _fields(SweepConfig)),
    ]
    return "\n".join(lines) + "\n"


def _fields(schema: type[BaseModel]) -> list[Setting]:
    return [
        Setting(
            name,
            _typed(field.get_default(call_default_factory=True)),
            field.description or "",
            _choices(field.annotation),
        )
        for name, field in schema.model_fields.items()
    ]


def _typed(value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value) or '""'
    if value is None:
        return "none"
    return json.dumps(value, default=repr, ensure_ascii=False, separators=(",", ":"))


def _choices(annotation: Any) -> tuple[str, ...]:
    """The values of a type that have names."""
    if annotation is bool:
        return "true", "false"
    inner = typing.get_args(annotation)
    if typing.get_origin(annotation) is Literal:
        return tuple(map(_typed, inner))
    return tuple(choice for one in inner for choice in _choices(one))


def _kind(annotation: Any) -> str:
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _kind(inner[0])
    if origin is Literal:
        return " or ".join(map(_typed, inner))
    if origin in (typing.Union, type(int | str)):
        return " or ".join(map(_kind, inner))
    name = getattr(annotation, "__name__", "..." if annotation is ... else str(annotation))
    if origin and inner:
        return f"{name}[{', '.join(map(_kind, inner))}]"
    return "none" if annotation is type(None) else name


def _columns(title: str, settings: Iterable[Setting]) -> str:
    lines, indent = [title], " " * 28
    for name, default, description, _ in settings:
        first = f"  {name}={default}  ".ljust(len(indent))
        wrapped = textwrap.wrap(description, 80, initial_indent=first, subsequent_indent=indent)
        lines += wrapped or [first.rstrip()]
    return "\n".join(lines)
