"""A model's tensors as one flat tensor, so that work on all of them is one kernel."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn

from raytrain.engine.group import Group
from raytrain.errors import InputError


class Slots:
    """Named tensors of a model, looked up anew each time: user code may rebind any of them."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        self.names = list(names)
        places = (name.rpartition(".") for name in names)
        self._places = [(model.get_submodule(owner), leaf) for owner, _, leaf in places]
        self.shapes = [tensor.shape for tensor in self.tensors()]

    def tensors(self) -> list[torch.Tensor]:
        return [getattr(owner, leaf) for owner, leaf in self._places]

    def same_shapes(self) -> list[torch.Tensor]:
        tensors = self.tensors()
        for name, shape, tensor in zip(self.names, self.shapes, tensors, strict=True):
            if tensor.shape != shape:
                raise InputError(
                    f"The buffer {name} changed shape from {tuple(shape)} to "
                    f"{tuple(tensor.shape)}, so a checkpoint of it would not load into the model. "
                    "Register it with persistent=False, or at its full size."
                )
        return tensors


def split_like(flat: torch.Tensor, shapes: Sequence[torch.Size]) -> list[torch.Tensor]:
    parts = flat.split([math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def buffer_names(model: nn.Module) -> list[str]:
    """The buffers that belong to the model's state."""
    saved = model.state_dict().keys()
    return [name for name, buffer in model.named_buffers() if name in saved and buffer.numel()]


class Buffers:
    """Keeps a skipped step out of the buffers, and keeps them equal on all ranks."""

    def __init__(self, model: nn.Module, group: Group) -> None:
        self._group = group
        self._slots = Slots(model, buffer_names(model))
        # Bytes hold every dtype in one tensor. Each buffer starts at a multiple of the widest.
        buffers = self._slots.tensors()
        sizes = [math.ceil(buffer.nbytes / 16) * 16 for buffer in buffers]
        self._flat = torch.zeros(2, sum(sizes), dtype=torch.uint8, device=group.device)
        self._before, self._after = (
            [
                part[: buffer.nbytes].view(buffer.dtype).view(buffer.shape)
                for part, buffer in zip(row.split(sizes), buffers, strict=True)
            ]
            for row in self._flat
        )

    def remember(self) -> None:
        if self._before:
            torch._foreach_copy_(self._before, self._slots.same_shapes())

    def restore(self) -> None:
        if self._before:
            torch._foreach_copy_(self._slots.same_shapes(), self._before)

    def settle(self, keep: torch.Tensor) -> None:
        """Give every rank rank 0's buffers: its new ones if `keep`, else the remembered ones."""
        if not self._before:
            return
        buffers = self._slots.same_shapes()
        before, after = self._flat
        torch._foreach_copy_(self._after, buffers)
        torch.where(keep, after, before, out=after)
        if self._group.size > 1:
            dist.broadcast(after, src=0)
        torch._foreach_copy_(buffers, self._after)
