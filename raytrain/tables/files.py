"""Finding Parquet files, and reading their footers and row groups."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs as pafs

from raytrain.credentials import public
from raytrain.errors import InputError, StorageError, did_you_mean
from raytrain.store.folder import Folder

_SUFFIXES = (".parquet", ".parq", ".pq")
_FOOTERS_AT_ONCE = 16
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}  # the others take eight bytes or more


@dataclass(frozen=True)
class File:
    filesystem: pafs.FileSystem = field(repr=False)
    path: str
    name: str
    """For messages: it holds no credentials."""

    @contextlib.contextmanager
    def opened(self, footer: pq.FileMetaData | None = None) -> Iterator[pq.ParquetFile]:
        with _explained(f"the Parquet file {self.name}"):
            remote = not isinstance(self.filesystem, pafs.LocalFileSystem)
            with self.filesystem.open_input_file(self.path) as source:
                yield pq.ParquetFile(
                    source, metadata=footer, pre_buffer=remote, page_checksum_verification=True
                )


class RowGroup(NamedTuple):
    file: File
    number: int
    rows: int
    size: int
    """An estimate of the chosen columns' bytes in memory."""


def find(location: str | os.PathLike[str]) -> list[File]:
    """The file at `location`, or the Parquet files at any depth of that folder, by name."""
    name = public(os.fspath(location))
    try:
        root = Folder(location)
    except (StorageError, ValueError):  # pyarrow's reason may quote any part of the URI
        raise InputError(
            f"Cannot open {name}. Check its scheme, bucket and options, and write any / or + in a "
            "key as %2F or %2B."
        ) from None
    name = root.path if root.is_local else name.partition("?")[0].rstrip("/")
    with _explained(name):
        kind = root.fs.get_file_info(root.path).type
        if kind == pafs.FileType.NotFound:
            raise InputError(
                f"Cannot find {name}. Give a Parquet file, a folder or a list of them."
            )
        if kind == pafs.FileType.File:
            return [File(root.fs, root.path, name)]
        listed = root.fs.get_file_info(pafs.FileSelector(root.path, recursive=True))
    inside = sorted(info.path.removeprefix(root.path) for info in listed if info.is_file)
    files = [
        File(root.fs, root.path + path, name + path)
        for path in inside
        if path.lower().endswith(_SUFFIXES) and "/." not in path and "/_" not in path
    ]
    if not files:
        raise InputError(
            f"{name} holds no file that ends in {', '.join(_SUFFIXES)}. If its Parquet files have "
            "other names, give a list of them."
        )
    return files


def survey(files: list[File], columns: Sequence[str] | None) -> tuple[list[str], list[RowGroup]]:
    """The columns to read, and every row group that has rows. It reads footers only."""
    first: tuple[File, dict[str, pa.DataType]] | None = None
    groups: list[RowGroup] = []
    with ThreadPoolExecutor(_FOOTERS_AT_ONCE) as pool:
        for types, of_file in pool.map(lambda file: _describe(file, columns), files):
            if of_file:
                first = first or (of_file[0].file, types)
                _check_alike(*first, of_file[0].file, types)
                groups += of_file
    if first is None:
        others = f" and {len(files) - 1} more" if len(files) > 1 else ""
        raise InputError(f"The Parquet data is empty: there is no row in {files[0].name}{others}.")
    return list(first[1]), groups


def _describe(
    file: File, columns: Sequence[str] | None
) -> tuple[dict[str, pa.DataType], list[RowGroup]]:
    with file.opened() as opened:
        schema, footer = opened.schema_arrow, opened.metadata
    if not footer.num_rows:  # writers give an empty part any schema
        return {}, []
    for name in columns or schema.names:
        if (count := schema.names.count(name)) != 1:
            raise InputError(
                f"{file.name} has {count or 'no'} column{'s' * bool(count)} {name!r}."
                f"{'' if count else did_you_mean(name, schema.names)} "
                f"Its columns: {', '.join(schema.names)}."
            )
    types = {name: schema.field(name).type for name in columns or schema.names}
    prefixes = tuple(f"{name}." for name in types)
    leaves = [i for i, leaf in enumerate(footer.schema) if f"{leaf.path}.".startswith(prefixes)]
    groups = []
    for number in range(footer.num_row_groups):
        if (group := footer.row_group(number)).num_rows:
            size = sum(
                max(c.total_uncompressed_size, c.num_values * _WIDTHS.get(c.physical_type, 8))
                for c in map(group.column, leaves)
            )
            groups.append(RowGroup(file, number, group.num_rows, size))
    return types, groups


def _check_alike(
    first: File, expected: dict[str, pa.DataType], file: File, types: dict[str, pa.DataType]
) -> None:
    for name in expected | types:
        if name not in expected or name not in types or expected[name] != types[name]:
            raise InputError(
                f"The Parquet files differ: column {name!r} is {expected.get(name, 'missing')} in "
                f"{first.name} and {types.get(name, 'missing')} in {file.name}. Write them alike, "
                "or leave it out of `columns`."
            )


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {what}: {public(str(error)).strip()}") from None
