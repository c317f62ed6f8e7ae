"""Pickling a user's object, whose class may come from a script or a notebook's cell."""

import io
import linecache
import marshal
import types
from typing import Any

import cloudpickle

from raytrain.recipe.unpickling import Unpickler


class Parcel:
    """Each `open` gives a new copy of the value."""

    def __init__(self, value: Any, stays_here: bool) -> None:
        """One that stays in this process shares the value's classes.

        Loading a cell's class where it was defined would rewrite its methods, and tie them to
        the globals as they were when it was packed.
        """
        packer = _Packer(file := io.BytesIO(), stays_here)
        packer.dump(value)
        self.data, self._classes, self._sources = file.getvalue(), packer.classes, packer.sources

    def open(self) -> Any:
        for name, lines in self._sources.items():  # for tracebacks
            linecache.cache.setdefault(name, (len(lines), None, lines, name))
        return Unpickler(self.data, self._classes).load()


class _Packer(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, stays_here: bool) -> None:
        super().__init__(file)
        self._stays_here = stays_here
        self.classes: list[type] = []
        self.sources: dict[str, list[str]] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not (self._stays_here and isinstance(value, type)):
            return None
        self.classes.append(value)
        return len(self.classes) - 1

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, types.CodeType):
            return super().reducer_override(value)
        # cloudpickle would drop the name of its file.
        self.sources[value.co_filename] = linecache.getlines(value.co_filename)
        return marshal.loads, (marshal.dumps(value),)
