"""Turning indices into batches."""

import abc
import contextlib
import gc
import io
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from raytrain.engine.data.sampler import Piece, in_batches
from raytrain.engine.data.transfer import resident, rows, to_device
from raytrain.engine.worker.group import Group
from raytrain.engine.worker.process import no_collecting
from raytrain.errors import InputError
from raytrain.seeds import derive, seed_all
from raytrain.tables.parquet import ParquetDataset
from raytrain.tables.values import Column, as_rows
from raytrain.task import Task, changes_in_training, defines

_MOST_BYTES_TO_STACK = 2**28


class BaseSource(abc.ABC):
    """One of a task's datasets. Its batches are not yet on the device."""

    in_memory = False
    """Whether a batch is only a look-up, and not worth keeping."""

    def __init__(self, task: Task, dataset: Any, name: str) -> None:
        self.name, self.dataset, self._task = name, dataset, task
        self.notes: list[str] = []
        self.follows_training = changes_in_training(task)
        """Whether a validation batch may be another one at a later step."""
        self._call = f"dataset({name.partition('/')[0]!r})"

    @abc.abstractmethod
    def share(self, batch_size: int, group: Group) -> list[Piece]:
        """This rank's validation batches. In rank order, they are the whole set in its order."""

    @abc.abstractmethod
    def batches(
        self, pieces: Iterable[Piece], seed: int, processes: int = 0
    ) -> Iterator[tuple[Piece, Any]]:
        """Each piece with its batch. Loader processes change the speed, never the content."""

    @abc.abstractmethod
    def first_batch(self, batch_size: int, seed: int) -> tuple[Piece, Any]:
        """Needs no other rank."""

    def collate(self, examples: list[Any], device: torch.device) -> Any:
        return to_device(self._task.collate(examples), device)

    def _empty(self) -> InputError:
        fix = "" if self.name == "train" else ", or return None to train without validation"
        return InputError(
            f"{self._call} is empty ({self.name}). Check the data's path and filters{fix}."
        )

    def _seed_for(self, piece: Piece, seed: int) -> None:
        # Validation is the same at every step; training draws anew.
        step = piece.step if self.name == "train" else 0
        seed_all(derive(seed, "data", self.name, step, piece.number))

    def _from_columns(
        self, columns: Mapping[str, Column], transform: Callable[[Any], Any] | None = None
    ) -> Any:
        if transform or defines(self._task, "collate"):
            examples = as_rows(columns)
            return self._task.collate(list(map(transform, examples)) if transform else examples)
        return {name: self._stacked(name, column) for name, column in columns.items()}

    def _stacked(self, name: str, column: Column) -> Any:
        if isinstance(column, np.ndarray):
            return torch.from_numpy(column)
        reason = "it has nulls"
        try:
            if not any(value is None for value in column):
                return default_collate(column)
        except (TypeError, RuntimeError, ValueError) as error:
            reason = str(error)
        raise InputError(
            f"Column {name!r} of {self._call} cannot be made a batch: {reason}. Leave it out, "
            "or fill, pad or convert its values in a transform or in collate()."
        )

    @contextlib.contextmanager
    def _watching_step(self) -> Iterator[None]:
        """Notes whether the block reads the task's `step`."""

        def read(task: Task) -> int:
            self.follows_training = True
            return vars(task)["step"]

        watched = property(read, lambda task, step: vars(task).update(step=step))
        with mock.patch.object(type(self._task), "step", watched):
            yield


class Source(BaseSource):
    """Data that is already in memory, or in Parquet files, is indexed a whole batch at a time."""

    def __init__(self, task: Task, dataset: Any, name: str) -> None:
        super().__init__(task, dataset, name)
        self._check()
        self._columns = None if defines(task, "collate") else _as_columns(task, dataset)
        self.in_memory = self._columns is not None
        if self.in_memory and not changes_in_training(task):
            self._columns = resident(self._columns, task.device)
        self._parquet = isinstance(dataset, ParquetDataset) and (
            type(dataset).__getitem__ is ParquetDataset.__getitem__
        )
        if name == "train" and _scatters_reads(dataset, defines(task, "order")):
            self.notes.append(
                "Warning: the training order does not follow the Parquet row groups, so each batch "
                "may read many of them. Return the ParquetDataset itself and leave out order(), or "
                "raise its window to hold them all."
            )

    def __len__(self) -> int:
        return len(self.dataset)

    def share(self, batch_size: int, group: Group) -> list[Piece]:
        return in_batches(self._task.step, len(self), batch_size, group.rank, group.size)

    def first_batch(self, batch_size: int, seed: int) -> tuple[Piece, Any]:
        piece = Piece(self._task.step, 0, np.arange(min(batch_size, len(self))))
        return next(self.batches([piece], seed))

    def batches(
        self, pieces: Iterable[Piece], seed: int, processes: int = 0
    ) -> Iterator[tuple[Piece, Any]]:
        orders = self._read(pieces) if self._parquet else ((piece, None) for piece in pieces)
        if not processes or self.in_memory:
            yield from ((piece, self.load(piece, columns, seed)) for piece, columns in orders)
            return
        loader = DataLoader(
            _ByPiece(self, self._task, seed),
            sampler=orders,
            batch_size=None,
            collate_fn=lambda loaded: loaded,
            num_workers=processes,
            prefetch_factor=4,
            pin_memory=self._task.device.type == "cuda",
            multiprocessing_context="fork",  # a task from a notebook cannot be imported anew
            generator=torch.Generator(),
            worker_init_fn=_leave_inherited_garbage,
        )
        with no_collecting():
            loaded = iter(loader)
        for piece, batch, follows_training in loaded:
            self.follows_training |= follows_training
            yield piece, batch

    def load(self, piece: Piece, columns: Mapping[str, Column] | None, seed: int) -> Any:
        if self.in_memory:
            return rows(self._columns, torch.from_numpy(piece.indices))
        with contextlib.nullcontext() if self.name == "train" else self._watching_step():
            self._seed_for(piece, seed)
            if columns is not None:
                transform = self.dataset.transform
                plain = getattr(transform, "__func__", None) is ParquetDataset.transform
                return self._from_columns(columns, None if plain else transform)
            if fetch := getattr(self.dataset, "__getitems__", None):
                return self._task.collate(fetch(piece.indices.tolist()))
            return self._task.collate([self.dataset[i] for i in piece.indices.tolist()])

    @cached_property
    def can_fork(self) -> bool:
        """False if an open file or a GPU tensor is involved, which forked copies cannot use."""
        try:
            _HandleFinder(io.BytesIO()).dump([self.dataset, self._task.collate([self.dataset[0]])])
        except Exception:
            return False
        return True

    def _read(self, pieces: Iterable[Piece]) -> Iterator[tuple[Piece, Mapping[str, Column]]]:
        """Files are read here, so that loader processes need no window and no connection."""
        # A step at a time: micro-batches cut by length go back and forth between two windows.
        training = self.name == "train"
        for _, grouped in itertools.groupby(pieces, lambda p: p.step if training else p.number):
            together, end = list(grouped), 0
            columns = self.dataset.read(np.concatenate([piece.indices for piece in together]))
            for piece in together:
                begin, end = end, end + len(piece.indices)
                yield piece, {name: column[begin:end].copy() for name, column in columns.items()}

    def _check(self) -> None:
        dataset, call = self.dataset, self._call
        if isinstance(dataset, str) or not (
            hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        ):
            found = "None" if dataset is None else f"a {type(dataset).__name__}"
            raise InputError(
                f"{call} gave {found}, which cannot be indexed. Return something with __len__ and "
                "__getitem__, such as a list or a TensorDataset, or else an IterableDataset or a "
                "Ray Data dataset (not a DataLoader or a generator)."
            )
        if len(dataset) == 0:
            raise self._empty()
        if isinstance(dataset, dict) and 0 not in dataset:
            raise InputError(f"{call} gave a dict of {list(dataset)!r:.200}. Return one dataset.")
        if _looks_like_columns(dataset):
            raise InputError(
                f"{call} gave a tuple of {len(dataset)} arrays, which would be {len(dataset)} "
                "examples. If they are columns, return TensorDataset(*them)."
            )


class _ByPiece(torch.utils.data.Dataset[Any]):
    def __init__(self, source: Source, task: Task, seed: int) -> None:
        self._source, self._task, self._seed = source, task, seed

    def __getitem__(self, order: tuple[Piece, Any]) -> tuple[Piece, Any, bool]:
        piece, columns = order
        self._task.step = piece.step  # in the loader's own copy of the task
        return piece, self._source.load(piece, columns, self._seed), self._source.follows_training


def _leave_inherited_garbage(worker: int) -> None:
    """A forked process aborts if it frees something of its parent's on the GPU."""
    gc.freeze()
    gc.enable()


class _HandleFinder(pickle.Pickler):
    """Pickling fails on open handles. Bulk data and code are passed over."""

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, torch.Tensor) and value.device.type != "cpu":
            raise pickle.PicklingError("a tensor on a device")
        passed = torch.Tensor | np.ndarray | str | bytes | type | type(_as_columns)
        return 0 if isinstance(value, passed) else None


def _scatters_reads(dataset: Any, reordered: bool) -> bool:
    """Whether a Parquet dataset that does not fit its window is read in an order not its own."""
    if isinstance(dataset, ParquetDataset):
        resized = len(dataset) != dataset.bounds[-1]
        return (reordered or resized) and len(dataset.bounds) - 1 > dataset.window
    if isinstance(dataset, torch.utils.data.ConcatDataset):
        return any(_scatters_reads(part, True) for part in dataset.datasets)
    return isinstance(dataset, Subset) and _scatters_reads(dataset.dataset, True)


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
