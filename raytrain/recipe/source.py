"""A hash that changes when a task's code does."""

import inspect
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import xxhash

_MOST_ITEMS = 32  # a longer container is taken for data


def source_hash(cls: type) -> str:
    """Of the class's file. In a notebook, of all the cells' code and constants that it uses."""
    try:
        source = Path(inspect.getfile(cls)).read_bytes()
    except (OSError, TypeError):
        source = repr(_outline(cls, cls.__module__, set())).encode(errors="backslashreplace")
    return xxhash.xxh3_64_hexdigest(source)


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
    if value.__module__ != module or id(value) in seen:
        return value.__qualname__
    seen.add(id(value))
    if isinstance(value, type):
        own = (v for k, v in vars(value).items() if callable(v) or not k.startswith("__"))
        return inner(*value.__bases__, *own)
    used = (value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__)
    return inner(value.__code__, value.__defaults__, *used)


def _names(code: CodeType) -> list[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for inner in nested for name in _names(inner))]
