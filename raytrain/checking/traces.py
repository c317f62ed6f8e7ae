"""Small records of a task and its model at one step, which tell what has changed between two."""

import itertools
import random
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from raytrain.store import trees
from raytrain.store.checkpoints import fingerprint
from raytrain.task import Task

_SAMPLE = 4096  # numbers of each tensor
_ITEMS = 16  # from each end of a container
_DEPTH = 3
_OF_ANY_MODULE = vars(nn.Module()).keys()


class Trace(NamedTuple):
    weights: torch.Tensor
    """A sample of every parameter."""
    attributes: dict[str, int]
    """A digest of each attribute of the task and of the model's modules, and of each buffer."""
    declared: dict[str, str]
    """A digest of each entry of the task's `state_dict()`."""


@torch.no_grad()
def trace_of(task: Task, model: nn.Module) -> Trace:
    values = {f"self.{k}": v for k, v in vars(task).items() if k not in Task.__annotations__}
    for path, module in model.named_modules(prefix="model"):
        own = {k: v for k, v in vars(module).items() if k not in _OF_ANY_MODULE}
        own |= dict(module.named_buffers(recurse=False))
        values |= {f"{path}.{name}": value for name, value in own.items()}
    state: Any = task.state_dict()
    return Trace(
        torch.cat([_sample(p) for p in model.parameters()]),
        {name: hash(repr(_outline(value, _DEPTH))) for name, value in values.items()},
        {
            str(key): repr(trees.encode(value, lambda _, tensor: fingerprint(tensor.cpu())))
            for key, value in (state if isinstance(state, Mapping) else {"state": state}).items()
        },
    )


def differing(first: Mapping[str, Any], second: Mapping[str, Any]) -> set[str]:
    return {name for name in first.keys() | second.keys() if first.get(name) != second.get(name)}


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().flatten()
    # An odd stride does not keep to one column of a matrix whose width is a power of two.
    taken = flat[:: (len(flat) // _SAMPLE) | 1].cpu()
    return (torch.view_as_real(taken).flatten() if taken.is_complex() else taken).double().clone()


def _outline(value: Any, depth: int) -> Any:
    """Enough of a value to notice a change, at a cost that does not grow with a dataset."""
    if value is None or isinstance(value, int | float | str | bytes | np.generic):
        return value
    if isinstance(value, torch.Tensor):
        plain = value.layout == torch.strided and not (value.is_meta or value.is_quantized)
        return (value.shape, hash(_sample(value).numpy().tobytes())) if plain else None
    if isinstance(value, np.ndarray):
        return value.shape, hash(value.flat[:: (value.size // _SAMPLE) | 1].tobytes())
    if isinstance(value, nn.Module):
        return [_outline(tensor, 0) for tensor in (*value.parameters(), *value.buffers())]
    if isinstance(value, torch.Generator):
        return hash(value.get_state().numpy().tobytes())
    if isinstance(value, np.random.RandomState):
        return _outline(value.get_state(), 1)
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return hash(value.getstate())
    if isinstance(value, set):
        return len(value)
    if not depth:
        return None
    if isinstance(value, dict | list | tuple | deque):
        items: Any = value.values() if isinstance(value, dict) else value
        ends = (*itertools.islice(items, _ITEMS), *itertools.islice(reversed(items), _ITEMS))
        return len(value), [_outline(item, depth - 1) for item in ends]
    # What datasets and tokenizers change in themselves is their caches.
    if hasattr(type(value), "__len__") or hasattr(type(value), "__iter__") or callable(value):
        return None
    return _outline(getattr(value, "__dict__", None), depth)
