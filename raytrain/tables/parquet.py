"""A dataset of Parquet rows that holds only a few row groups in memory."""

import itertools
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from raytrain.errors import InputError
from raytrain.tables.files import File, find, survey
from raytrain.tables.values import Column, as_rows, join, take, unpack

Location = str | os.PathLike[str]

# These decide the order of training, which a continued run must find unchanged.
_WINDOW_BYTES = 2**29
_WINDOW_RANGE = (2, 16)
_INDEX_BYTES = 16  # what the shuffle of a window needs for each row


class ParquetDataset:
    """The rows of Parquet files, of any total size. An example is a dict of one row's columns.

    `source` is a file, a folder, a URI, or a list of them. `transform`, given here or written as a
    subclass's method, turns a row into an example. Training mixes the rows of `window` row groups
    at a time; the default is as many as fit in 512 MiB, from 2 to 16.
    """

    def __init__(
        self,
        source: Location | Iterable[Location],
        columns: Sequence[str] | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        window: int | None = None,
    ) -> None:
        if isinstance(columns, str) or (columns is not None and not len(columns)):
            raise InputError(f"columns must be a list of names, or None for all, not {columns!r}.")
        if window is not None and (not isinstance(window, int) or window < 1):
            raise InputError(f"window must be a number of row groups, from 1, not {window!r}.")
        locations = [source] if isinstance(source, str | os.PathLike) else list(source)
        if not locations:
            raise InputError("ParquetDataset was given an empty list of files.")
        if isinstance(source, set | frozenset):  # its order differs from one process to the next
            locations.sort()
        self.columns, self._groups = survey([f for at in locations for f in find(at)], columns)
        self.bounds = np.cumsum([0, *(group.rows for group in self._groups)])
        """Row group g holds the rows from `bounds[g]` up to `bounds[g + 1]`."""
        largest = max(group.size + _INDEX_BYTES * group.rows for group in self._groups)
        self.window = window or int(np.clip(_WINDOW_BYTES // largest, *_WINDOW_RANGE))
        if transform is not None:
            vars(self)["transform"] = transform
        self._held: dict[int, list[Any]] = {}
        self._footers: dict[str, Any] = {}

    def transform(self, row: dict[str, Any]) -> Any:
        """The example for one row."""
        return row

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def __getitem__(self, index: int) -> Any:
        index = operator.index(index)
        (row,) = as_rows(self.read([index + len(self) if index < 0 else index]))
        return self.transform(row)

    def __repr__(self) -> str:
        first = self._groups[0].file.name
        return f"{type(self).__name__}({len(self)} rows of {self.columns}, from {first})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": {}, "_footers": {}}

    def read(self, indices: Sequence[int] | np.ndarray) -> dict[str, Column]:
        """These rows by column, without `transform`."""
        rows = np.asarray(indices, dtype=np.int64)
        if not len(rows):
            return {name: [] for name in self.columns}
        order = np.argsort(rows)
        rows = rows[order]
        if rows[0] < 0 or rows[-1] >= self.bounds[-1]:
            raise IndexError(f"Rows go from 0 to {self.bounds[-1] - 1}.")
        groups = np.searchsorted(self.bounds, rows, side="right") - 1
        rows -= self.bounds[groups]
        edges = [0, *(np.flatnonzero(groups[1:] != groups[:-1]) + 1).tolist(), len(rows)]
        wanted = {int(groups[a]): rows[a:b] for a, b in itertools.pairwise(edges)}
        # Those in memory go first, since reading another may push them out.
        parts = {
            group: [take(column, wanted[group]) for column in self._columns_of(group)]
            for group in sorted(wanted, key=lambda group: group not in self._held)
        }
        back = np.argsort(order)
        return {
            name: join([parts[group][i] for group in wanted], back)
            for i, name in enumerate(self.columns)
        }

    def _columns_of(self, group: int) -> list[Any]:
        columns = self._held.pop(group, None)
        if columns is None:
            _make_room(self._held, self.window)
            file, number, rows, _ = self._groups[group]
            table = self._read_group(file, number)
            if table is None or len(table) != rows:
                raise InputError(f"{file.name} has changed since the run began.")
            columns = [unpack(table[name]) for name in self.columns]
        self._held[group] = columns
        return columns

    def _read_group(self, file: File, number: int) -> Any:
        # A footer grows with its file, so parsing it for each row group would take quadratic time.
        with file.opened(self._footers.pop(file.name, None)) as opened:
            _make_room(self._footers, self.window)
            self._footers[file.name] = opened.metadata
            if number >= opened.num_row_groups:
                return None
            return opened.read_row_group(number, self.columns, use_threads=False)


def _make_room(recent: dict[Any, Any], most: int) -> None:
    while len(recent) >= most:
        del recent[next(iter(recent))]
