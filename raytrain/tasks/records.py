"""Tables with named columns, read as people save them: CSV, TSV, JSON Lines and Parquet."""

import codecs
import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import raytrain

Row = dict[str, Any]
_Fields = list[tuple[int, list[str]]]


@dataclass(frozen=True)
class Records:
    """A file's rows. Every value from CSV or TSV is a string, so "007" and "NA" stay as written."""

    path: Path
    columns: list[str]
    rows: list[Row]
    lines: list[int] | None
    """The line on which each row begins, or in a part of a Parquet file its number."""

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, index: int) -> str:
        unit = "row" if self.path.suffix.lower() == ".parquet" else "line"
        return f"{self.path}, {unit} {self.lines[index] if self.lines else index + 1}"

    def heading(self, *names: str) -> str:
        """The first of `names` that the file has, or has in just one other case. Else the first."""
        alike = ([c for c in self.columns if c.casefold() == name.casefold()] for name in names)
        exact = [name for name in names if name in self.columns]
        return [*exact, *(found[0] for found in alike if len(found) == 1), *names][0]

    def cells(self, name: str) -> list[Any]:
        """A value for each row, None where it has none."""
        name = self.heading(name)
        return [row.get(name) for row in self.rows]

    def column(self, name: str, setting: str | None = None) -> list[Any]:
        """The cells of a column that must be there. `setting` is what chooses the name."""
        if self.heading(name) not in self.columns:
            raise raytrain.InputError(
                f"{self.path} has no column {name!r}. Its columns: "
                f"{', '.join(map(repr, self.columns))}."
                + (f" Choose one with {setting}=NAME." if setting else "")
            )
        return self.cells(name)

    def texts(self, name: str, setting: str | None = None) -> list[str]:
        """A column of strings or numbers, as strings. A missing value is an error."""
        values = enumerate(self.column(name, setting))
        return [as_text(value, f"{self.where(i)}: column {name!r}") for i, value in values]

    def has_values(self, name: str) -> bool:
        """False for a column that is absent or blank throughout, as labels to be predicted are."""
        return any(cell not in (None, "", []) for cell in self.cells(name))


def by_row(columns: Mapping[str, list[Any]]) -> list[Row]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def as_text(value: Any, where: str) -> str:
    """The same text for a value whichever format held it: 1, 1.0 and "1" are all "1"."""
    if isinstance(value, str):
        if half := re.search("[\ud800-\udfff]", value):
            raise raytrain.InputError(f"{where} has half of a character, {half[0]!r}. Remove it.")
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        raise raytrain.InputError(f"{where} has no value.")
    if not isinstance(value, int | float):
        raise raytrain.InputError(f"{where} must be text or a number, not {value!r:.80}.")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def read_records(path: str | Path) -> Records:
    path = Path(path)
    if (reader := _READERS.get(path.suffix.lower())) is None:
        raise raytrain.InputError(f"Cannot read {path}: it must end in {', '.join(SUFFIXES)}.")
    records = reader(path)
    if not records.rows:
        raise raytrain.InputError(f"{path} has no rows.")
    return records


def read_text(path: Path) -> str:
    """A file in UTF-8, or in UTF-16 with a byte-order mark."""
    raw = path.read_bytes()
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        # Older encodings cannot be told apart, and a wrong guess would change letters unnoticed.
        line = error.object.count(b"\n", 0, error.start) + 1
        raise raytrain.InputError(
            f"{path}, line {line} is not valid {error.encoding.upper()}. Save the file as UTF-8."
        ) from None


def _read_delimited(path: Path) -> Records:
    text = read_text(path)
    header = re.sub(r'"[^"]*"', "", re.split(r"[\r\n]", text.lstrip("\r\n "), maxsplit=1)[0])
    delimiter = max("\t,;" if path.suffix.lower() == ".tsv" else ",;\t", key=header.count)
    found = _tab_fields(path, text) if delimiter == "\t" else _fields(path, text, delimiter)
    if not found:
        return Records(path, [], [], [])
    names = [name.strip() for name in found[0][1]]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise raytrain.InputError(f"{path} has more than one column {repeated[0]!r}.")
    for line, fields in found[1:]:
        if len(fields) < len(names) or any(fields[len(names) :]):
            raise raytrain.InputError(
                f"{path}, line {line} has {len(fields)} fields, but the header has {len(names)}. "
                f"A value that holds {delimiter!r} or a line break needs double quotes around it."
            )
    rows = [dict(zip(names, fields, strict=False)) for _, fields in found[1:]]
    return Records(path, [name for name in names if name], rows, [line for line, _ in found[1:]])


def _fields(path: Path, text: str, delimiter: str, quotes: bool = True) -> _Fields:
    """Each row that is not blank, with the line on which it begins."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        strict=True,
    )
    found, line = [], 1
    try:
        for fields in reader:
            if any(field.strip() for field in fields):
                found.append((line, fields))
            line = reader.line_num + 1
    except csv.Error as error:
        raise raytrain.InputError(
            f"{path}, line {line} cannot be read ({error}). Check its double quotes."
        ) from None
    return found


def _tab_fields(path: Path, text: str) -> _Fields:
    """Some programs quote values in TSV, and to others a quotation mark is only a character."""
    plain = _fields(path, text, "\t", quotes=False)
    try:
        quoted = _fields(path, text, "\t")
    except raytrain.InputError:
        return plain
    if len(quoted) == len(plain):
        return quoted
    width = len("\t".join(plain[0][1]).rstrip("\t").split("\t"))
    every_line_is_a_row = all(len(f) >= width and not any(f[width:]) for _, f in plain)
    return plain if every_line_is_a_row else quoted


def _read_json_lines(path: Path) -> Records:
    numbered = list(_json_objects(path))
    rows = [row for _, row in numbered]
    columns = list(dict.fromkeys(name for row in rows for name in row))
    return Records(path, columns, rows, [line for line, _ in numbered])


def _json_objects(path: Path) -> Iterator[tuple[int, Row]]:
    # Not splitlines(), which also breaks at characters that JSON allows within a string.
    for line, text in enumerate(io.StringIO(read_text(path), newline=None), start=1):
        if not text.strip():
            continue
        try:
            row = json.loads(text)
        except json.JSONDecodeError as error:
            raise raytrain.InputError(f"{path}, line {line} is not JSON: {error.msg}.") from None
        if not isinstance(row, dict):
            raise raytrain.InputError(f"{path}, line {line} must be a JSON object, {{...}}.")
        yield line, row


def _read_parquet(path: Path) -> Records:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        table = pq.ParquetFile(path).read()
    except (pa.ArrowException, OSError) as error:
        raise raytrain.InputError(f"{path} cannot be read as Parquet: {error}") from None
    return Records(path, table.column_names, table.to_pylist(), None)


_READERS: dict[str, Callable[[Path], Records]] = {
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".parquet": _read_parquet,
}
SUFFIXES = tuple(_READERS)
