"""Getting batches to a GPU without holding up its work."""

from functools import cache
from typing import Any

import torch

from raytrain.engine.nested import map_tensors, tensors_in

_SMALL_BYTES = 2**16  # CUDA queues a copy up to this size at once, even from pageable memory
_RESIDENT_SHARE = 1 / 32


def to_device(batch: Any, device: torch.device) -> Any:
    """The host runs ahead of the GPU, so a copy on another stream overlaps the step before."""
    if device.type == "cpu":
        return batch

    def send(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu or tensor.layout != torch.strided or tensor.nbytes <= _SMALL_BYTES:
            return tensor.to(device, non_blocking=True)
        working, copying = torch.cuda.current_stream(device), _copy_stream(device)
        # Pinning keeps strides, and cannot fill an expanded tensor's overlapping memory.
        pinned = (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()
        with torch.cuda.stream(copying):
            copy = pinned.to(device, non_blocking=True)
        working.wait_stream(copying)
        copy.record_stream(working)
        return copy

    return map_tensors(send, batch)


def resident(columns: Any, device: torch.device) -> Any:
    """A whole dataset on the GPU if it is small beside the GPU's memory, else where it is."""
    if device.type == "cpu":
        return columns
    room = _RESIDENT_SHARE * torch.cuda.get_device_properties(device).total_memory
    if sum(column.nbytes for column in tensors_in(columns)) > room:
        return columns
    return map_tensors(lambda column: column.to(device), columns)


def rows(columns: Any, indices: torch.Tensor) -> Any:
    """The same rows of each column."""
    copies = {indices.device: indices}

    def select(column: torch.Tensor) -> torch.Tensor:
        if (device := column.device) not in copies:
            copies[device] = indices.to(device, non_blocking=True)
        return column.index_select(0, copies[device])

    return map_tensors(select, columns)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
