"""Carrying a task to other processes."""

import importlib
import importlib.util
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrain.errors import InputError
from raytrain.recipe.finding import execute_module, repeatably
from raytrain.recipe.identity import identity_of
from raytrain.recipe.parcels import Parcel
from raytrain.task import Task


@dataclass(frozen=True)
class Recipe:
    """A task, ready to be rebuilt in any process."""

    identity: dict[str, Any]
    """The class's name, its settings and a hash of its source, as a run stores them."""
    parcel: Parcel
    module: tuple[str, str, bytes] | None
    """The name, file and source of the task's module, for workers that cannot import it."""

    def build(self) -> Task:
        if self.module and self.module[0] not in sys.modules:
            name, file, source = self.module
            if importlib.util.find_spec(name.partition(".")[0]) is None:
                execute_module(name, file, source)
        with repeatably():
            return self.parcel.open()


def recipe_for(task: Task, stays_here: bool = False) -> Recipe:
    cls = type(task)
    module = sys.modules.get(cls.__module__)
    file = getattr(module, "__file__", None) or ""
    source = Path(file).read_bytes() if file.endswith(".py") and os.path.isfile(file) else None
    try:
        parcel = Parcel(task, stays_here)
    except Exception as error:
        raise InputError(
            f"{cls.__name__} cannot be sent to workers: {error}. Open files, locks and "
            "connections in setup(), not in the constructor or in a global."
        ) from None
    return Recipe(
        identity=identity_of(task),
        parcel=parcel,
        module=(cls.__module__, file, source) if source and cls.__module__ != "__main__" else None,
    )
