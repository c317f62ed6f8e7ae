"""A run's history, log and previews, read back for a page."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from raytrain.output import events
from raytrain.store.folder import Folder
from raytrain.store.history import read_history

T = TypeVar("T")
R = TypeVar("R")
_AVERAGE = re.compile(r"ema_([\d.e-]+)/(.*)", re.DOTALL)
_PREVIEW = events.PREVIEW.encode()
_MOST_BYTES_OF_A_START = 32


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray

    def best(self, sign: int) -> tuple[int, float] | None:
        """The first step with the best finite value, and that value."""
        costs = np.where(np.isfinite(self.values), sign * self.values, np.inf)
        if not np.isfinite(costs).any():
            return None
        return int(self.steps[costs.argmin()]), float(self.values[costs.argmin()])


NO_CURVE = Curve(np.zeros(0, int), np.zeros(0))
ByDecay = dict[float | None, Curve]
"""One metric of the live weights, under None, and of each average."""


def for_each(folder: Folder, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """On an object store, where each of many small files is a round trip, several at a time."""
    if folder.is_local:
        return [work(item) for item in items]
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(work, items))


def read_curves(folder: Folder, only: Iterable[str] | None = None) -> dict[str, ByDecay]:
    pieces: dict[str, list[Curve]] = defaultdict(list)
    for batch in read_history(folder).to_batches():
        if not batch.num_rows:
            continue
        names = batch["name"].dictionary_encode()
        # DLPack, because to_numpy() imports pandas.
        codes, steps, values = map(np.from_dlpack, (names.indices, batch["step"], batch["value"]))
        groups = np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum()[:-1])
        for name, rows in zip(names.dictionary.to_pylist(), groups, strict=True):
            pieces[name].append(Curve(steps[rows], values[rows]))
    curves: dict[str, ByDecay] = {}
    for name, parts in pieces.items():
        average = _AVERAGE.fullmatch(name)
        decay, metric = (float(average[1]), average[2]) if average else (None, name)
        if only is None or metric in only:
            curves.setdefault(metric, {})[decay] = Curve(
                *map(np.concatenate, zip(*parts, strict=True))
            )
    return curves


def read_log(folder: Folder) -> list[tuple[str, str]]:
    """The time and the text of each message."""
    parts = [name for name in folder.names() if re.fullmatch(r"log(_\d+)?\.txt", name)]
    text = b"".join(for_each(folder, folder.read, parts)).decode(errors="replace")
    _, *cut = re.split(r"^(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)  ", text, flags=re.MULTILINE)
    return [(time, message.rstrip()) for time, message in zip(cut[::2], cut[1::2], strict=True)]


Previews = dict[int, dict[str, str | bytes]]
"""By step and name: a text, or a PNG file."""


def read_previews(folder: Folder) -> Previews:
    previews: Previews = {}
    for name in folder.names(events.FOLDER):
        if not name.startswith(events.PREFIX):
            continue
        for record in events.records(folder.read_if_there(f"{events.FOLDER}/{name}") or b""):
            if len(record) <= _MOST_BYTES_OF_A_START or _PREVIEW in record[:64]:
                # TensorBoard, too, passes over a damaged record.
                with contextlib.suppress(LookupError, TypeError, AttributeError):
                    _apply(record, previews)
    return previews


def _apply(record: bytes, previews: Previews) -> None:
    """The numbers are those of TensorBoard's Event, Summary.Value, Image and TensorProto."""
    event = events.fields(record)
    step = int(event.get(2, 0))
    if 7 in event:  # an attempt starts, so what an earlier one logged from here on is void
        for lost in [later for later in previews if later >= step]:
            del previews[lost]
    elif 5 in event:
        value = events.fields(events.fields(event[5])[1])
        name = value[1].decode(errors="replace").removeprefix(events.PREVIEW)
        if 4 in value:
            picture = events.fields(value[4])[4]
            previews.setdefault(step, {})[name] = picture
        elif 8 in value:
            text = events.fields(value[8])[8].decode(errors="replace")
            text = f"\n{text}".replace(f"\n{events.TEXT_INDENT}", "\n")[1:]
            previews.setdefault(step, {})[name.removesuffix("/text_summary")] = text
