"""Writing predictions. Their arrays become lists only a few rows at a time."""

import csv
import json
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raytrain.errors import InputError
from raytrain.store.folder import Folder

Rows = list[dict[str, Any]]

_NUMBERS_IN_A_GROUP = 2**22


def write_rows(rows: Rows, file: Folder, kind: str) -> None:
    with tempfile.NamedTemporaryFile() as scratch:
        WRITERS[kind](rows, scratch.name)
        with pa.memory_map(scratch.name) as written:
            file.parent.write(file.name, written.read_buffer())


def _json_lines(rows: Rows, path: str) -> None:
    with open(path, "w", encoding="utf-8") as file:
        for row in rows:
            print(json.dumps(row, ensure_ascii=False, default=np.ndarray.tolist), file=file)


def _csv(rows: Rows, path: str) -> None:
    def cell(value: Any) -> Any:
        nested = isinstance(value, list | dict | np.ndarray)
        return json.dumps(value, ensure_ascii=False, default=np.ndarray.tolist) if nested else value

    # Excel reads UTF-8 only after a byte-order mark.
    with open(path, "w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows({name: cell(value) for name, value in row.items()} for row in rows)


def _parquet(rows: Rows, path: str) -> None:
    names = dict.fromkeys(name for row in rows for name in row)
    sizes = [1]

    def corner(array: np.ndarray) -> Any:
        """Its first number alone gives a column the same type."""
        sizes.append(array.size)
        return array[(slice(1),) * array.ndim].tolist()

    def columns(some: Rows, listed: Callable[[np.ndarray], Any]) -> dict[str, Any]:
        return {name: [_map_arrays(listed, row.get(name)) for row in some] for name in names}

    try:
        schema = pa.table(columns(rows, corner)).schema
        count = max(1, len(rows) * _NUMBERS_IN_A_GROUP // sum(sizes))
        with pq.ParquetWriter(path, schema) as writer:
            for first in range(0, len(rows), count):
                group = rows[first : first + count]
                writer.write_table(pa.table(columns(group, np.ndarray.tolist), schema))
    except pa.ArrowException as error:
        raise InputError(
            f"The predictions do not form typed columns: {error}. Give an out that ends in .jsonl."
        ) from None


def _map_arrays(function: Callable[[np.ndarray], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_arrays(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_arrays(function, item) for item in value]
    return function(value) if isinstance(value, np.ndarray) else value


WRITERS = {".parquet": _parquet, ".jsonl": _json_lines, ".csv": _csv}
