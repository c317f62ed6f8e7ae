"""State that has been copied to the host, so that training can go on while it is written."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

import safetensors.torch
import torch

from raytrain.store import trees

_MOST_BYTES_TO_PIN = 2**33  # pinned memory copies fastest, and cannot be paged out


class Entry(NamedTuple):
    path: str
    tensor: torch.Tensor
    """Tied weights share one."""
    place: list[str]
    """Stands for the tensor in the tree. The writer fills in a file and a key."""


class Snapshot(NamedTuple):
    tree: Any
    entries: list[Entry]


class Copier:
    """Each call reuses the memory of the one before, whose snapshots must be done with."""

    def __init__(self, pin: bool = True) -> None:
        self._pinnable = _MOST_BYTES_TO_PIN if pin else 0
        self._owned: list[torch.Tensor] = []

    def reserve(self, tensors: Iterable[torch.Tensor]) -> None:
        """Get the memory for these ahead of time, which takes far longer than copying into it."""
        distinct = {_view(tensor): tensor for tensor in tensors}
        for tensor in distinct.values():
            self._owned.append(self._allocate(tensor))
            raw_bytes(self._owned[-1]).fill(0)  # by NumPy, as this runs in a background thread

    def __call__(self, states: Mapping[str, Any]) -> dict[str, Snapshot]:
        spare = defaultdict(list)
        for tensor in self._owned:
            spare[tensor.shape, tensor.dtype].append(tensor)
        # The source is held too, so that no other tensor can turn up at its address.
        copies: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}

        def copy(source: torch.Tensor) -> torch.Tensor:
            if (view := _view(source)) not in copies:
                fitting = spare[source.shape, source.dtype]
                target = fitting.pop() if fitting else self._allocate(source)
                copies[view] = source, target.copy_(source.detach(), non_blocking=source.is_cuda)
            return copies[view][1]

        def snapshot(state: Any) -> Snapshot:
            entries = []

            def put(path: str, tensor: torch.Tensor) -> list[str]:
                entries.append(Entry(path, copy(tensor), []))
                return entries[-1].place

            return Snapshot(trees.encode(state, put), entries)

        snapshots = {name: snapshot(state) for name, state in states.items()}
        for device in {source.device for source, _ in copies.values() if source.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        self._owned = [target for _, target in copies.values()]
        return snapshots

    def _allocate(self, source: torch.Tensor) -> torch.Tensor:
        pin = source.is_cuda and source.nbytes <= self._pinnable
        self._pinnable -= pin * source.nbytes
        return torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=pin)


def _view(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for two tensors that are the same memory, as tied weights are."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def raw_bytes(tensor: torch.Tensor) -> Any:
    return tensor.detach().reshape(-1).contiguous().cpu().view(torch.uint8).numpy()


def safetensors_blocks(tensors: Mapping[str, torch.Tensor]) -> list[Any]:
    """A safetensors file as a header and the tensors' own memory.

    The library's writer copies everything while it holds the GIL, which would stall training.
    """
    aligned = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    offsets = itertools.pairwise(itertools.accumulate((t.nbytes for _, t in aligned), initial=0))
    table = {
        key: {"dtype": _dtype_name(tensor.dtype), "shape": tensor.shape, "data_offsets": span}
        for (key, tensor), span in zip(aligned, offsets, strict=True)
    }
    header = json.dumps(table).encode()
    header += b" " * (-len(header) % 8)
    return [len(header).to_bytes(8, "little") + header, *(raw_bytes(t) for _, t in aligned)]


@cache
def _dtype_name(dtype: torch.dtype) -> str:
    ((_, stored),) = safetensors.deserialize(
        safetensors.torch.save({"": torch.zeros(1, dtype=dtype)})
    )
    return stored["dtype"]
