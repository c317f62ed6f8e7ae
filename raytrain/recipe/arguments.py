"""A task's constructor arguments, which are its settings."""

import contextlib
import inspect
import os
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from raytrain.errors import InputError, did_you_mean
from raytrain.recipe.finding import find, find_task, repeatably
from raytrain.settings_input import Word
from raytrain.task import Task, check_attributes, check_methods

UNSAVED = "could_not_be_saved"


def make_task(task: Any, settings: Mapping[str, Any]) -> Task:
    """A task from an instance, a class or a name, with these constructor arguments changed."""
    if isinstance(task, str):
        task = find(task)
    cls = find_task(task)
    check_methods(task)
    if getattr(getattr(cls, "__dataclass_params__", None), "frozen", False):
        raise InputError(f"{cls.__name__} cannot be a frozen dataclass: raytrain sets self.step.")
    if isinstance(task, type):
        task = _construct(cls, {}, settings)
    elif settings:
        later = {k: v for k, v in _set_after_construction(task).items() if k not in settings}
        task = _construct(cls, arguments_of(task), settings)
        vars(task).update(later)
    check_attributes(task)
    return task


def defaults_of(task: Task) -> dict[str, Any]:
    if not isinstance(task.defaults, Mapping):
        raise InputError(f"{type(task).__name__}.defaults must be a dict of settings.")
    return dict(task.defaults)


def parameters_of(cls: type[Task]) -> dict[str, inspect.Parameter]:
    """The constructor's named parameters, with those of its bases if it passes **kwargs on."""
    found: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__[:-1]:
        if "__init__" not in vars(base):
            continue
        constructor = vars(base)["__init__"]
        try:
            hints = typing.get_type_hints(constructor, include_extras=True)
        except NameError:  # hints that were imported for a type checker only
            hints = {}
        parameters = list(inspect.signature(constructor).parameters.values())[1:]
        for p in parameters:
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
                found.setdefault(p.name, p.replace(annotation=hints.get(p.name, p.annotation)))
        if all(p.kind != p.VAR_KEYWORD for p in parameters):
            break
    return found


def arguments_of(task: Task) -> dict[str, Any]:
    """The arguments that the task was constructed with, by name."""
    args, kwargs = task._arguments
    return dict(zip(parameters_of(type(task)), args, strict=False)) | kwargs


def check_setting(cls: type[Task], name: str, value: Any) -> Any:
    """The value of a constructor argument, checked against its type hint or its default's type."""
    parameters = parameters_of(cls)
    if name not in parameters:
        known = [f"task.{known}" for known in parameters]
        raise InputError(
            f"{cls.__name__} has no setting task.{name}.{did_you_mean(f'task.{name}', known)} "
            f"Its settings: {', '.join(known) or 'none'}."
        )
    if isinstance(value, dict) and value.keys() == {UNSAVED}:
        raise InputError(f"task.{name} was {value[UNSAVED]}, which could not be stored. Give it.")
    parameter = parameters[name]
    if not cls.__module__.startswith("raytrain."):  # built-in tasks look in each worker's own home
        value = _from_home(value)
    readings = value.readings() if isinstance(value, Word) else [value]
    if parameter.annotation is parameter.empty or isinstance(parameter.annotation, str):
        return _like(parameter.default, value) if isinstance(value, Word) else value
    try:
        adapter = TypeAdapter(parameter.annotation, config=ConfigDict(arbitrary_types_allowed=True))
    except PydanticUserError:  # a dataclass or model brings its own configuration
        adapter = TypeAdapter(parameter.annotation)
    reasons = []
    for candidate in readings:
        try:
            return adapter.validate_python(candidate)
        except ValidationError as error:
            reasons.append(error.errors()[0]["msg"])
    reason = reasons[0]
    raise InputError(f"Bad setting task.{name}={value!r}: {reason[0].lower()}{reason[1:]}.")


def _set_after_construction(task: Task) -> dict[str, Any]:
    fresh = vars(type(task)(**arguments_of(task)))
    return {
        name: value
        for name, value in vars(task).items()
        if name not in fresh
        or (isinstance(value, int | float | str | None) and repr(value) != repr(fresh[name]))
    }


def _construct(cls: type[Task], arguments: dict[str, Any], settings: Mapping[str, Any]) -> Task:
    arguments |= {name: check_setting(cls, name, value) for name, value in settings.items()}
    for name, parameter in parameters_of(cls).items():
        if parameter.default is parameter.empty and name not in arguments:
            raise InputError(f"{cls.__name__} needs the setting task.{name}=...")
    with repeatably():
        return cls(**arguments)


def _from_home(value: Any) -> Any:
    """A shell leaves the tilde of task.data=~/x alone. What is not here may be on the workers."""
    if isinstance(value, str) and value.startswith("~/"):
        path = os.path.expanduser(value)
        return type(value)(path) if os.path.exists(path) else value
    return value


def _like(default: Any, word: Word) -> Any:
    """What a word means to a parameter that has no type hint."""
    if type(default) is str:
        return str(word)
    literal = word.literal()
    if isinstance(literal, str) and isinstance(default, Path):
        return Path(literal)
    if isinstance(literal, str) and type(default) in (int, float):
        with contextlib.suppress(ValueError):  # TOML has no .5
            return float(literal) if "." in literal else int(literal)
    whole = type(default) is int and isinstance(literal, float) and literal.is_integer()
    return int(literal) if whole and "." not in word else literal
