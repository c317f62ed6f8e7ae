"""A run's history, log and previews, read back for a page."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from raytrain.output import events
from raytrain.store.folder import Folder
from raytrain.store.history import read_history

if TYPE_CHECKING:
    from raytrain.output.tensorboard import Previews

T = TypeVar("T")
R = TypeVar("R")
_AVERAGE = re.compile(r"ema_([\d.e-]+)/(.*)", re.DOTALL)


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


def read_previews(folder: Folder) -> "Previews":
    names = (name for name in folder.names(events.FOLDER) if name.startswith(events.PREFIX))
    files = (folder.read_if_there(f"{events.FOLDER}/{name}") or b"" for name in names)
    first = next((content for content in files if events.PREVIEW.encode() in content), None)
    if first is None:
        return {}

    from raytrain.output.tensorboard import previews_in

    return previews_in(itertools.chain([first], files))
