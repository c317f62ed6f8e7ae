"""Tensors inside any nesting of mappings, dataclasses, tuples and lists."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch

_LEAVES = frozenset({bool, int, float, str, bytes, type(None)})


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """The same structure, of the same types, with `function` applied to each tensor."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in _LEAVES:
        return value
    if type(value) is list:
        return [map_tensors(function, item) for item in value]
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapped[key] = map_tensors(function, item)
        return mapped
    if isinstance(value, torch.nn.utils.rnn.PackedSequence):  # its batch sizes stay on the host
        indices = map_tensors(function, list(value[2:]))
        return type(value)(function(value.data), value.batch_sizes, *indices)
    if isinstance(value, tuple | list):
        items = [map_tensors(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        clone = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(clone, field.name, map_tensors(function, getattr(value, field.name)))
        return clone
    return value


def concatenate_padded(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Along the first axis. Along the others, the shorter ones get zeros at their ends."""
    widest = [max(sizes) for sizes in zip(*(t.shape[1:] for t in tensors), strict=True)]

    def padded(tensor: torch.Tensor) -> torch.Tensor:
        missing = [most - size for most, size in zip(widest, tensor.shape[1:], strict=True)]
        if not any(missing):
            return tensor
        return torch.nn.functional.pad(tensor, [n for end in missing[::-1] for n in (0, end)])

    return torch.cat([padded(tensor) for tensor in tensors])


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found
