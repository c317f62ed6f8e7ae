"""What a run records of its task, and building the task again from that."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raytrain.credentials import public_values, storable
from raytrain.errors import InputError
from raytrain.places import in_job_folder
from raytrain.recipe.arguments import UNSAVED, arguments_of, make_task, parameters_of
from raytrain.recipe.finding import find, reference_to
from raytrain.recipe.source import source_hash
from raytrain.task import Task


def identity_of(task: Task) -> dict[str, Any]:
    cls = type(task)
    settings = {name: p.default for name, p in parameters_of(cls).items()} | arguments_of(task)
    return {
        "class": cls.__name__,
        "reference": reference_to(cls),
        "settings": _as_json(settings),
        "opaque": [name for name, value in arguments_of(task).items() if _is_opaque(name, value)],
        "paths": {} if in_job_folder() else _relative_paths(task),
        "source": source_hash(cls),
    }


def stored_task(identity: Mapping[str, Any], task: Any, settings: Mapping[str, Any]) -> Task:
    """A run's task, with these settings changed. An instance that is given keeps its own."""
    if isinstance(task, Task):
        return make_task(task, settings)
    try:
        cls: Any = (
            find(task or identity.get("reference", "")) if not isinstance(task, type) else task
        )
    except InputError as error:
        if task and os.path.exists(task) and not task.endswith(".py"):
            raise InputError(
                f"{task} is not a task. For other data, write task.data={task}."
            ) from None
        if task:
            raise
        raise InputError(
            f"Cannot find the run's task, {identity['class']}. Give the task after the run. {error}"
        ) from None
    known = parameters_of(cls)
    defaults = _as_json({name: p.default for name, p in known.items()})
    given = {k: v for k, v in identity["settings"].items() if k in known and v != defaults[k]}
    given |= {k: path for k, path in identity.get("paths", {}).items() if os.path.exists(path)}
    given = {k: v for k, v in given.items() if k in known and k not in cls.training_only}
    for name in given.keys() & identity.get("opaque", ()):
        given[name] = {UNSAVED: given[name]}
    return make_task(cls, given | dict(settings))


def _relative_paths(task: Task) -> dict[str, str]:
    """Where the arguments that name files lead, so that a run can be scored from anywhere."""
    parameters = parameters_of(type(task))

    def is_path(name: str, value: Any) -> bool:
        declared = name in parameters and "Path" in str(parameters[name].annotation)
        spelt_so = isinstance(value, str) and (declared or name == "data" or "/" in value)
        return (spelt_so or isinstance(value, Path)) and os.path.exists(value)

    arguments = arguments_of(task).items()
    return {k: os.path.abspath(v) for k, v in arguments if is_path(k, v) and not os.path.isabs(v)}


def _as_json(settings: Mapping[str, Any]) -> dict[str, Any]:
    plain = json.loads(json.dumps(settings, default=_describe, skipkeys=True))
    return storable(public_values(plain))


def _is_opaque(name: str, value: Any) -> bool:
    """Whether the record can only describe it, or must not hold it."""
    try:
        plain = json.loads(json.dumps({name: value}, default=os.fspath))
    except TypeError:
        return True
    return storable(plain) != plain


def _describe(value: Any) -> str:
    """Text for a value that JSON cannot hold, the same in every process."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, set | frozenset):
        return repr(sorted(value, key=repr))
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
