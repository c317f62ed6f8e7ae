"""From a task's name to its class, and back."""

import contextlib
import importlib
import importlib.util
import os
import re
import sys
import types
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from raytrain.errors import InputError, did_you_mean
from raytrain.places import in_job_folder
from raytrain.task import ContrastiveTask, Task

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
_FILE_PREFIX = "raytrain_task_"
file_being_imported: ContextVar[str | None] = ContextVar("file_being_imported", default=None)


def find_task(task: Any) -> type[Task]:
    """The class of an instance, a class or a name."""
    task = find(task) if isinstance(task, str) else task
    cls = task if isinstance(task, type) else type(task)
    if not issubclass(cls, Task):
        raise InputError(f"{cls.__name__} is not a task. Subclass raytrain.Task.")
    return cls


def find(reference: str) -> Any:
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


def reference_to(cls: type[Task]) -> str:
    for name, built_in in BUILT_IN.items():
        package, _, class_name = built_in.partition(":")
        if cls.__name__ == class_name and f"{cls.__module__}.".startswith(f"{package}."):
            return name
    file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    is_script = cls.__module__.startswith(("__main__", _FILE_PREFIX))
    if not (is_script and file.endswith(".py") and os.path.isfile(file)):
        return f"{cls.__module__}:{cls.__qualname__}"
    return f"{(os.path.relpath if in_job_folder() else os.path.abspath)(file)}:{cls.__qualname__}"


@contextlib.contextmanager
def repeatably() -> Iterator[None]:
    """A random split that a module or a constructor makes must be the same in every process."""
    from raytrain import seeds

    with seeds.preserved():
        seeds.seed_all(0)
        yield


def _import_module(name: str) -> types.ModuleType:
    if name.startswith((".", "~")) or "/" in name:
        raise InputError(f"{name} is not a module's name. For a file, write {name}.py:Class.")
    _search_also(os.getcwd())
    try:
        with repeatably():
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
    return execute_module(name, str(path), path.read_bytes())


def _search_also(folder: str) -> None:
    if folder not in sys.path:
        sys.path.insert(0, folder)


def execute_module(name: str, file: str, source: bytes) -> types.ModuleType:
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = file
    token = file_being_imported.set(file)
    try:
        with repeatably():
            exec(compile(source, file, "exec"), vars(module))
    finally:
        file_being_imported.reset(token)
    return module
