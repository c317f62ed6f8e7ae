"""Turning indices into batches on the device."""

import io
import pickle
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from raytrain.engine.seeds import derive, seed_all
from raytrain.engine.stream import Piece
from raytrain.engine.transfer import resident, rows, to_device
from raytrain.errors import InputError
from raytrain.task import Task, changes_in_training, defines

_MOST_BYTES_TO_STACK = 2**28


class Source:
    """One dataset. Data that is already in memory is indexed a whole batch at a time."""

    def __init__(self, task: Task, dataset: Any, name: str) -> None:
        call = f"dataset({name.partition('/')[0]!r})"
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or isinstance(
            dataset, torch.utils.data.IterableDataset | str
        ):
            found = "None" if dataset is None else f"a {type(dataset).__name__}"
            raise InputError(
                f"{call} gave {found}, which cannot be indexed. Return something with __len__ and "
                "__getitem__, such as a list or a TensorDataset (not a DataLoader or a generator)."
            )
        if len(dataset) == 0:
            fix = "" if name == "train" else ", or return None to train without validation"
            raise InputError(f"{call} is empty ({name}). Check the data's path and filters{fix}.")
        if _looks_like_columns(dataset):
            raise InputError(
                f"{call} gave a tuple of {len(dataset)} arrays, which would be {len(dataset)} "
                "examples. If they are columns, return TensorDataset(*them)."
            )
        self.name, self.dataset, self._task = name, dataset, task
        self._columns = None if defines(task, "collate") else _as_columns(task, dataset)
        if self._columns is not None and not changes_in_training(task):
            self._columns = resident(self._columns, task.device)

    def __len__(self) -> int:
        return len(self.dataset)

    def load(self, piece: Piece, seed: int) -> Any:
        if self._columns is not None:
            return rows(self._columns, torch.from_numpy(piece.indices))
        # Validation is the same at every step; training draws anew.
        step = piece.step if self.name == "train" else 0
        seed_all(derive(seed, "data", self.name, step, piece.number))
        if fetch := getattr(self.dataset, "__getitems__", None):
            return self._task.collate(fetch(piece.indices.tolist()))
        return self._task.collate([self.dataset[i] for i in piece.indices.tolist()])

    def batches(
        self, pieces: Iterable[Piece], seed: int, device: torch.device, processes: int = 0
    ) -> Iterator[tuple[Piece, Any]]:
        """Each piece with its batch. Loader processes change the speed, never the content."""
        loaded: Iterable[tuple[Piece, Any]]
        if processes and self._columns is None:
            loaded = DataLoader(
                _ByPiece(self, self._task, seed),
                sampler=pieces,
                batch_size=None,
                collate_fn=lambda loaded: loaded,
                num_workers=processes,
                prefetch_factor=4,
                pin_memory=device.type == "cuda",
                multiprocessing_context="fork",  # a task from a notebook cannot be imported anew
                generator=torch.Generator(),
            )
        else:
            loaded = ((piece, self.load(piece, seed)) for piece in pieces)
        for piece, batch in loaded:
            yield piece, to_device(batch, device)

    def collate(self, examples: list[Any], device: torch.device) -> Any:
        return to_device(self._task.collate(examples), device)

    @cached_property
    def can_fork(self) -> bool:
        """False if an open file or a GPU tensor is involved, which forked copies cannot use."""
        try:
            _HandleFinder(io.BytesIO()).dump([self.dataset, self._task.collate([self.dataset[0]])])
        except Exception:
            return False
        return True


class _ByPiece(torch.utils.data.Dataset[Any]):
    def __init__(self, source: Source, task: Task, seed: int) -> None:
        self._source, self._task, self._seed = source, task, seed

    def __getitem__(self, piece: Piece) -> tuple[Piece, Any]:
        self._task.step = piece.step  # in the loader's own copy of the task
        return piece, self._source.load(piece, self._seed)


class _HandleFinder(pickle.Pickler):
    """Pickling fails on open handles. Bulk data and code are passed over."""

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, torch.Tensor) and value.device.type != "cpu":
            raise pickle.PicklingError("a tensor on a device")
        passed = torch.Tensor | np.ndarray | str | bytes | type | type(_as_columns)
        return 0 if isinstance(value, passed) else None


def _looks_like_columns(dataset: Any) -> bool:
    if type(dataset) is not tuple or not 1 < len(dataset) <= 4:
        return False
    lengths = {len(item) if getattr(item, "ndim", 0) else 0 for item in dataset}
    return len(lengths) == 1 and lengths.pop() > len(dataset)


def _as_columns(task: Task, dataset: Any) -> Any:
    """The whole dataset as one collated batch, if indexing it is known to be only a look-up."""
    if type(dataset) is TensorDataset:
        return list(dataset.tensors)
    if type(dataset) is torch.Tensor:
        return dataset
    if type(dataset) is Subset and type(dataset.dataset) is TensorDataset:
        indices = torch.as_tensor(dataset.indices)
        if _row_bytes(dataset[0]) * len(dataset) <= _MOST_BYTES_TO_STACK:
            return [tensor[indices] for tensor in dataset.dataset.tensors]
    if type(dataset) in (list, tuple, np.ndarray):
        try:
            if _row_bytes(task.collate([dataset[0]])) * len(dataset) <= _MOST_BYTES_TO_STACK:
                return task.collate(list(dataset))
        except (TypeError, RuntimeError, KeyError):  # text or uneven shapes: example by example
            return None
    return None


def _row_bytes(row: Any) -> int:
    if isinstance(row, torch.Tensor):
        return row.nbytes
    if isinstance(row, dict | list | tuple):
        return sum(map(_row_bytes, row.values() if isinstance(row, dict) else row))
    raise TypeError("not a tensor")
