"""A hash that changes when a task's code does."""

import ast
import contextlib
import sys
import warnings
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import xxhash

from raytrain.places import is_installed

_MOST_ITEMS = 32  # a longer container is taken for data


def source_hash(cls: type) -> str:
    """Of its file and the project's files that this imports, or of the cells' code that it uses."""
    source = _files_of(cls.__module__)
    source = source or repr(_outline(cls, cls.__module__, set())).encode(errors="backslashreplace")
    return xxhash.xxh3_64_hexdigest(source)


def _files_of(module: str, installed_too: bool = True) -> bytes:
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    if file.suffix != ".py" or not file.is_file():
        return b""
    if module.startswith("raytrain.") or is_installed(file):
        return file.read_bytes() if installed_too else b""
    root = file.absolute().parents[module.count(".") + (file.stem == "__init__")]
    files, sources = [file.absolute()], []
    for path in files:
        sources.append(path.read_bytes())
        for level, name in _imports(sources[-1]):
            place = (path.parents[level - 1] if level else root).joinpath(*name.split("."))
            found = place.parent / f"{place.name}.py", place / "__init__.py"
            files += [one for one in found if one not in files and one.is_file()]
    return b"".join(sources)


@cache
def _imports(source: bytes) -> list[tuple[int, str]]:
    """Each name that may be a module's, with the number of dots before it."""
    found = []
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                found += [(0, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                names = ["", *(alias.name for alias in node.names)]
                found += [(node.level, f"{node.module or ''}.{name}") for name in names]
    return [(level, name) for level, name in found if name.partition(".")[0] != "raytrain"]


def _outline(value: Any, module: str, seen: set[int]) -> Any:
    def inner(*values: Any) -> list[Any]:
        return [_outline(one, module, seen) for one in values]

    if isinstance(value, int | float | str | bytes | None):
        return value
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, inner(*value.co_consts)
    if isinstance(value, frozenset):
        return sorted(map(repr, inner(*value)))
    if isinstance(value, tuple):
        return inner(*value[:_MOST_ITEMS])
    if isinstance(value, dict) and len(value) <= _MOST_ITEMS and id(value) not in seen:
        seen.add(id(value))
        return inner(*value.values())
    if isinstance(value, property | staticmethod | classmethod):
        return inner(value.fget if isinstance(value, property) else value.__func__)
    if not isinstance(value, type | FunctionType):
        return inner(type(value))
    if id(value) in seen:
        return value.__qualname__
    seen.add(id(value))
    if value.__module__ != module:
        return value.__qualname__, _files_of(str(value.__module__), installed_too=False)
    if isinstance(value, type):
        own = (v for k, v in vars(value).items() if callable(v) or not k.startswith("__"))
        return inner(*value.__bases__, *own)
    used = (value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__)
    return inner(value.__code__, value.__defaults__, *used)


def _names(code: CodeType) -> list[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for inner in nested for name in _names(inner))]
