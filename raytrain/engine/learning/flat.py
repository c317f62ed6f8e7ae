"""A model's tensors as one flat tensor, so that work on all of them is one kernel."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from raytrain.engine.worker.group import Group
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


def padded_sizes(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Kernels load whole vectors only from tensors that start at a multiple of their width."""
    return [math.ceil(tensor.numel() / 4) * 4 for tensor in tensors]


def split_like(flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """With their strides, channels-last included: copying between unlike layouts is slow."""
    return [
        part.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())
        for part, tensor in zip(flat.split(padded_sizes(tensors)), tensors, strict=True)
    ]


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """One kernel for each pair of dtypes. With mixed ones, torch launches one for each tensor."""
    kinds: dict[Any, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        into, out_of = kinds.setdefault((target.dtype, source.dtype), ([], []))
        into.append(target)
        out_of.append(source)
    with torch.no_grad():
        for into, out_of in kinds.values():
            torch._foreach_copy_(into, out_of)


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
            copy_all(self._before, self._slots.same_shapes())

    def restore(self) -> None:
        if self._before:
            copy_all(self._slots.same_shapes(), self._before)

    def settle(self, keep: torch.Tensor) -> None:
        """Give every rank rank 0's buffers: its new ones if `keep`, else the remembered ones."""
        if not self._before:
            return
        buffers = self._slots.same_shapes()
        before, after = self._flat
        copy_all(self._after, buffers)
        torch.where(keep, after, before, out=after)
        if self._group.size > 1:
            dist.broadcast(after, src=0)
        copy_all(buffers, self._after)
