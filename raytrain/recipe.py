"""Finding a task, checking its settings, and carrying it to other processes."""

import contextlib
import importlib
import importlib.util
import inspect
import json
import os
import re
import sys
import types
import typing
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import xxhash
from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from raytrain.credentials import public_values
from raytrain.errors import InputError, did_you_mean
from raytrain.settings_input import Word
from raytrain.task import ContrastiveTask, Task, check_attributes, check_methods

BUILT_IN = {
    "digits": "raytrain.tasks.digits:Digits",
    "captioning": "raytrain.tasks.images:Captioning",
    "image-classification": "raytrain.tasks.images:ImageClassification",
    "text-classification": "raytrain.tasks.text:TextClassification",
    "token-classification": "raytrain.tasks.text:TokenClassification",
    "seq2seq": "raytrain.tasks.text:Seq2Seq",
    "retrieval": "raytrain.tasks.retrieval:Retrieval",
    "masked-motion": "raytrain.tasks.motion:MaskedMotion",
    "motion-diffusion": "raytrain.tasks.motion:MotionDiffusion",
}
UNSAVED = "could_not_be_saved"
_FILE_PREFIX = "raytrain_task_"
file_being_imported: ContextVar[str | None] = ContextVar("file_being_imported", default=None)


@dataclass(frozen=True)
class Recipe:
    """A task, ready to be rebuilt in any process."""

    reference: str
    """What names the task on a command line."""
    identity: dict[str, Any]
    """The class's name, its settings and a hash of its source, as a run stores them."""
    defaults: dict[str, Any]
    pickled: bytes
    module: tuple[str, str, bytes] | None
    """The name, file and source of the task's module, for workers that cannot import it."""

    def build(self) -> Task:
        if self.module and self.module[0] not in sys.modules:
            name, file, source = self.module
            if importlib.util.find_spec(name.partition(".")[0]) is None:
                _execute_module(name, file, source)
        return cloudpickle.loads(self.pickled)


def recipe_for(task: Task) -> Recipe:
    cls = type(task)
    module = sys.modules.get(cls.__module__)
    file = getattr(module, "__file__", None) or ""
    source = Path(file).read_bytes() if file.endswith(".py") and os.path.isfile(file) else None
    try:
        pickled = cloudpickle.dumps(task)
    except Exception as error:
        raise InputError(
            f"{cls.__name__} cannot be sent to workers: {error}. Open files, locks and "
            "connections in setup(), not in the constructor or in a global."
        ) from None
    return Recipe(
        reference=_reference(cls),
        identity=identity_of(task),
        defaults=defaults_of(task),
        pickled=pickled,
        module=(cls.__module__, file, source) if source and cls.__module__ != "__main__" else None,
    )


def _reference(cls: type[Task]) -> str:
    for name, built_in in BUILT_IN.items():
        package, _, class_name = built_in.partition(":")
        if cls.__name__ == class_name and f"{cls.__module__}.".startswith(f"{package}."):
            return name
    file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    is_script = cls.__module__.startswith(("__main__", _FILE_PREFIX))
    if not (is_script and file.endswith(".py") and os.path.isfile(file)):
        return f"{cls.__module__}:{cls.__qualname__}"
    return f"{(os.path.relpath if in_job_folder() else os.path.abspath)(file)}:{cls.__qualname__}"


def lasting_place(location: str) -> str:
    """In a job, a relative path goes under ~/ray_results."""
    if "://" in location or not in_job_folder():
        return location
    return os.path.join(os.path.expanduser("~/ray_results"), os.path.expanduser(location))


def in_job_folder() -> bool:
    """A submitted job starts in a copy of its files, which Ray deletes afterwards."""
    return {"runtime_resources", "working_dir_files"} <= set(Path.cwd().parts)


def defaults_of(task: Task) -> dict[str, Any]:
    if not isinstance(task.defaults, Mapping):
        raise InputError(f"{type(task).__name__}.defaults must be a dict of settings.")
    return dict(task.defaults)


def identity_of(task: Task) -> dict[str, Any]:
    cls = type(task)
    settings = {name: p.default for name, p in parameters_of(cls).items()} | arguments_of(task)
    try:
        source = Path(inspect.getfile(cls)).read_bytes()
    except (OSError, TypeError):  # a notebook cell has no file, but its methods have code
        codes = [f.__code__ for f in vars(cls).values() if inspect.isfunction(f)]
        source = _describe([(code.co_code, code.co_consts) for code in codes]).encode()
    return {
        "class": cls.__name__,
        "reference": _reference(cls),
        "settings": _as_json(settings),
        "opaque": [name for name, value in arguments_of(task).items() if _is_opaque(value)],
        "paths": {} if in_job_folder() else _relative_paths(task),
        "source": xxhash.xxh3_64_hexdigest(source),
    }


def stored_task(identity: Mapping[str, Any], task: Any, settings: Mapping[str, Any]) -> Task:
    """A run's task, with these settings changed. An instance that is given keeps its own."""
    if isinstance(task, Task):
        return make_task(task, settings)
    try:
        cls: Any = (
            _find(task or identity.get("reference", "")) if not isinstance(task, type) else task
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
    return public_values(json.loads(json.dumps(settings, default=_describe, skipkeys=True)))


def _is_opaque(value: Any) -> bool:
    """Whether JSON can only describe it."""
    try:
        json.dumps(value, default=os.fspath)
    except TypeError:
        return True
    return False


def _describe(value: Any) -> str:
    """Text for a value that JSON cannot hold, the same in every process."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, set | frozenset):
        return repr(sorted(value, key=repr))
    return re.sub(r" at 0x[0-9a-f]+(, file .*?line \d+)?", "", repr(value))


def find_task(task: Any) -> type[Task]:
    """The class of an instance, a class or a name."""
    task = _find(task) if isinstance(task, str) else task
    cls = task if isinstance(task, type) else type(task)
    if not issubclass(cls, Task):
        raise InputError(f"{cls.__name__} is not a task. Subclass raytrain.Task.")
    return cls


def make_task(task: Any, settings: Mapping[str, Any]) -> Task:
    """A task from an instance, a class or a name, with these constructor arguments changed."""
    if isinstance(task, str):
        task = _find(task)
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
    return cls(**arguments)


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
        raise InputError(
            f"task.{name} was {value[UNSAVED]}, which the file could not hold. Give it."
        )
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


def _find(reference: str) -> Any:
    where, colon, name = BUILT_IN.get(reference, reference).rpartition(":")
    if not colon and os.path.isfile(f"{reference}.py"):
        raise InputError(f"Unknown task {reference!r}. Did you mean {f'{reference}.py'!r}?")
    if not colon and reference.endswith(".py"):
        where, name = reference, ""
    elif not where:
        raise InputError(
            f"Unknown task {reference!r}.{did_you_mean(reference, BUILT_IN)} Give a built-in task "
            f"({', '.join(BUILT_IN)}), module:Class, file.py:Class or, as a command, a .toml file."
        )
    module = _import_file(where) if where.endswith(".py") else _import_module(where)
    tasks = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Task)
        if value not in (Task, ContrastiveTask)
    }
    own = [value for value in tasks.values() if value.__module__ == module.__name__]
    if not name and len(own) == 1:  # and not the base class that it imports
        return own[0]
    if not name and len(tasks) == 1:
        return next(iter(tasks.values()))
    if not hasattr(module, name):
        problem = f"has no task {name!r}." if name else f"needs a class: write {where}:Class."
        raise InputError(
            f"{where} {problem}{did_you_mean(name, tasks)} Its tasks: {', '.join(tasks) or 'none'}."
        )
    return getattr(module, name)


def _import_module(name: str) -> types.ModuleType:
    if name.startswith((".", "~")) or "/" in name:
        raise InputError(f"{name} is not a module's name. For a file, write {name}.py:Class.")
    _search_also(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and something that it imports is not
        raise InputError(
            f"Cannot find the task's module {name!r}, here or among the installed packages."
        ) from None


def _import_file(file: str) -> types.ModuleType:
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        hint = did_you_mean(path.name, (other.name for other in path.parent.glob("*.py")))
        raise InputError(f"Cannot find the task's file {file} (looked for {path}).{hint}")
    _search_also(str(path.parent))
    # Under its own name, a file such as test.py would clash with an installed module.
    name = _FILE_PREFIX + re.sub(r"\W", "_", path.stem)
    return _execute_module(name, str(path), path.read_bytes())


def _search_also(folder: str) -> None:
    if folder not in sys.path:
        sys.path.insert(0, folder)


def _execute_module(name: str, file: str, source: bytes) -> types.ModuleType:
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = file
    token = file_being_imported.set(file)
    try:
        exec(compile(source, file, "exec"), vars(module))
    finally:
        file_being_imported.reset(token)
    return module
