"""A run's metrics, as Parquet files of bounded size that are named by their first step."""

import threading
from collections.abc import Callable, Mapping

import pyarrow as pa
import pyarrow.parquet as pq

from raytrain.errors import DamagedError
from raytrain.store.folder import Folder

SCHEMA = pa.schema([("step", pa.int64()), ("name", pa.string()), ("value", pa.float64())])
SEGMENT_ROWS = 20_000
Row = tuple[int, str, float]


def _segments(folder: Folder) -> list[str]:
    return [f"metrics/{name}" for name in folder.names("metrics") if name.endswith(".parquet")]


def _segment_name(step: int) -> str:
    return f"metrics/from-{step:09d}.parquet"


def _read(folder: Folder, segment: str) -> pa.Table:
    data = pa.BufferReader(folder.read(segment))
    try:
        return pq.ParquetFile(data, page_checksum_verification=True).read(use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise DamagedError(f"{folder / segment} is damaged: {error}") from None


def read_history(folder: Folder) -> pa.Table:
    return pa.concat_tables(
        [pa.Table.from_batches([], SCHEMA), *(_read(folder, s) for s in _segments(folder))]
    )


def read_steps(folder: Folder, after: int) -> dict[int, dict[str, float]]:
    """The metrics of each later step, in order. It reads only the files that can hold any."""
    segments = _segments(folder)
    outdated = sum(segment <= _segment_name(after) for segment in segments[1:])
    steps: dict[int, dict[str, float]] = {}
    for segment in segments[outdated:]:
        table = _read(folder, segment)
        first = table["step"].to_numpy().searchsorted(after, side="right")
        for step, name, value in zip(*table.slice(first).to_pydict().values(), strict=True):
            steps.setdefault(step, {})[name] = value
    return steps


class HistoryWriter:
    """`add` does not touch the storage, and `flush` may run in another thread."""

    def __init__(self, folder: Folder, step: int, warn: Callable[[str], None]) -> None:
        """Continue after `step`. Later rows belong to work that was lost, and are dropped."""
        self._folder = folder
        self._rows: list[Row] = []
        self._unflushed: list[list[Row]] = []
        self._unwritten = False
        self._flushing = threading.Lock()
        segments = _segments(folder)
        while segments and segments[-1] > _segment_name(step):
            folder.delete(segments.pop())
        if segments:
            try:
                table = _read(folder, segments[-1])
            except DamagedError as error:
                warn(f"Warning: part of the history is lost, and training goes on. {error}")
                folder.write(f"{segments[-1]}.damaged", folder.read(segments[-1]))
                folder.delete(segments[-1])
                return
            rows = list(zip(*table.to_pydict().values(), strict=True))
            self._rows = [row for row in rows if row[0] <= step]
            self._unwritten = len(self._rows) < len(rows)
            self._write()

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        self._unflushed.append([(step, name, value) for name, value in metrics.items()])

    def flush(self) -> None:
        with self._flushing:
            for _ in range(len(self._unflushed)):
                if len(self._rows) >= SEGMENT_ROWS:
                    self._write()
                    self._rows = []
                self._rows += self._unflushed.pop(0)
                self._unwritten = True
            self._write()

    def _write(self) -> None:
        if self._unwritten and self._rows:
            table = pa.table([list(c) for c in zip(*self._rows, strict=True)], schema=SCHEMA)
            sink = pa.BufferOutputStream()
            pq.write_table(table, sink, write_page_checksum=True)
            self._folder.write(_segment_name(self._rows[0][0]), sink.getvalue())
        self._unwritten = False
