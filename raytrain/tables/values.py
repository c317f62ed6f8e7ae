"""Arrow columns as NumPy and Python values, with every type and every null kept."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Column = np.ndarray | list[Any]
"""One value a row. It is an array only if the rows are numbers of one shape, without nulls."""

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def unpack(column: pa.ChunkedArray) -> np.ndarray | pa.ChunkedArray:
    """The column in the form that `take` is quickest on."""
    kind = column.type
    tensors = column.num_chunks and hasattr(column.chunk(0), "to_numpy_ndarray")
    if isinstance(getattr(kind, "storage_type", None), _LISTS) and not tensors:
        column = pa.chunked_array([chunk.storage for chunk in column.chunks], kind.storage_type)
    dense = _dense(column.chunk(0)) if column.num_chunks == 1 else None
    return column if dense is None else dense


def take(column: np.ndarray | pa.ChunkedArray, rows: np.ndarray) -> Column:
    """Copies of these rows of an unpacked column."""
    if isinstance(column, np.ndarray):
        return column[rows]
    return [_value(column[row]) for row in rows.tolist()]


def join(parts: list[Column], order: np.ndarray) -> Column:
    """The rows of all parts, in this order."""
    if all(isinstance(part, np.ndarray) for part in parts) and (
        len({np.shape(part)[1:] for part in parts}) == 1
    ):
        return np.concatenate(parts)[order]
    values = [value for part in parts for value in part]
    return [values[i] for i in order.tolist()]


def as_rows(columns: Mapping[str, Column]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def _dense(array: pa.Array) -> np.ndarray | None:
    if array.null_count:  # NumPy would turn them into NaN, and the integers beside them into floats
        return None
    if _is_number(array.type):
        return array.to_numpy(zero_copy_only=False)
    if hasattr(array, "to_numpy_ndarray") and isinstance(array.type.storage_type, _LISTS):
        return None if array.storage.flatten().null_count else array.to_numpy_ndarray()
    if not isinstance(array.type, _LISTS):
        return None
    shortest, longest = pc.min_max(pc.list_value_length(array)).as_py().values()
    if shortest != longest or (inner := _dense(array.flatten())) is None:
        return None
    return inner.reshape(len(array), longest or 0, *inner.shape[1:])


def _value(scalar: pa.Scalar) -> Any:
    if not scalar.is_valid:
        return None
    if isinstance(scalar.type, _LISTS) and (dense := _dense(scalar.values)) is not None:
        return dense.copy()
    if _is_number(scalar.type):
        return scalar.type.to_pandas_dtype()(scalar.as_py())
    if hasattr(scalar, "to_numpy") and (dense := _dense(pa.repeat(scalar, 1))) is not None:
        return dense[0].copy()
    return scalar.as_py()
