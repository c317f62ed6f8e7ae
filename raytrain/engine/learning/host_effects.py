"""Finding what a recorded step would hold still: all that the host decides."""

import contextlib
import inspect
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from raytrain import seeds
from raytrain.engine.nested import map_tensors
from raytrain.errors import InputError
from raytrain.task import Task

_PLAIN = int | float | str | torch.Tensor
_GENERATORS = random.Random | np.random.Generator | np.random.RandomState | torch.Generator


def refusal(reason: str) -> InputError:
    return InputError(
        f"This step cannot be replayed as a CUDA graph: {reason} "
        "Or set compile=true or compile=false, which have no such limit."
    )


@contextlib.contextmanager
def nothing_frozen(task: Task, model: nn.Module) -> Iterator[set[str]]:
    """Refuses a block that depends on the host. Yields the task's attributes that it reads."""
    before = seeds.state(), task_marks(task, _data_names(task)), model_marks(model)
    with _attributes_read(task) as read:
        yield read
    read &= _data_names(task)
    if "step" in read:
        raise refusal(
            "loss() reads self.step, which would stay as it was when the graph was recorded. "
            "Put what depends on it in the batch, as a tensor, in collate()."
        )
    drawn_from = [name for name in read if isinstance(getattr(task, name), _GENERATORS)]
    if drawn_from or seeds.state() != before[0]:
        source = f"self.{drawn_from[0]}" if drawn_from else "a generator on the host"
        raise refusal(
            f"loss() draws from {source}, so every step would get the same numbers. "
            "Draw them with torch on the GPU, as in torch.rand(n, device=self.device)."
        )
    earlier = {**before[1], **before[2]}
    for name, mark in {**task_marks(task, read), **model_marks(model)}.items():
        if earlier.get(name) != mark:
            raise refusal(
                f"loss() changes {name}, which only a buffer may do under replay. "
                "Keep it in a persistent buffer of the model, and change that in place."
            )


def task_marks(task: Task, names: set[str]) -> dict[str, Any]:
    """Values that differ once a recording that used these attributes is out of date."""
    return {f"self.{name}": _mark(getattr(task, name, None)) for name in names}


def model_marks(model: nn.Module) -> dict[str, Any]:
    """The model's state may change in place: a replay does the same, and a rehearsal undoes it."""
    state = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    marks: dict[str, Any] = {}
    for path, module in model.named_modules(prefix="model"):
        plain = [(k, v) for k, v in vars(module).items() if isinstance(v, _PLAIN)]
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, value in (*plain, *tensors):
            marks[f"{path}.{name}"] = _mark(value)[:2] if id(value) in state else _mark(value)
    return marks


def _data_names(task: Task) -> set[str]:
    """Its attributes and its class's, without the methods and properties."""
    static = ((name, inspect.getattr_static(task, name)) for name in dir(task))
    return {name for name, value in static if name[:2] != "__" and not hasattr(value, "__get__")}


def layout(batch: Any) -> str:
    """All of a batch except the contents of its tensors."""
    return repr(map_tensors(lambda tensor: (tensor.dtype, *tensor.shape), batch))


def _mark(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.data_ptr(), value.requires_grad, value.is_inference() or value._version
    if isinstance(value, Mapping | list | set):
        items = value.values() if isinstance(value, Mapping) else value
        return len(value) if len(value) > 32 else [_mark(item) for item in items]
    if isinstance(value, int | float | str | None):
        return repr(value)
    return id(value)


@contextlib.contextmanager
def _attributes_read(task: Task) -> Iterator[set[str]]:
    read: set[str] = set()
    own = type(task)

    def noting(self: Task, name: str) -> Any:
        read.add(name)
        return own.__getattribute__(self, name)

    task.__class__ = type(own.__name__, (own,), {"__getattribute__": noting})
    try:
        yield read
    finally:
        task.__class__ = own
