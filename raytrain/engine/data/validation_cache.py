"""Keeping a worker's validation batches, so that they are decoded once."""

import os
from collections.abc import Iterator
from typing import Any

from raytrain.engine.data.frozen import Frozen
from raytrain.engine.data.loading import BaseSource
from raytrain.engine.data.sampler import Piece


def _room() -> int:
    """A quarter of the memory for each core, since each core may have a worker."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (4 * (os.cpu_count() or 1))


class ValidationCache:
    """Each use gets its own copy, so a loss may change its batch in place."""

    def __init__(self) -> None:
        self._kept: dict[BaseSource, list[Frozen]] = {}
        self._unfit: set[BaseSource] = set()

    def batches(
        self, source: BaseSource, loaded: Iterator[tuple[Piece, Any]], pieces: list[Piece]
    ) -> Iterator[tuple[Piece, Any]]:
        """What `loaded` would give for `pieces`, which are always the same for one source."""
        if source in self._kept:
            yield from zip(pieces, map(Frozen.thaw, self._kept[source]), strict=True)
            return
        kept: list[Frozen] = []
        room = _room() - sum(batch.nbytes for of in self._kept.values() for batch in of)
        for piece, batch in loaded:
            if not source.in_memory and source not in self._unfit:
                try:
                    kept.append(Frozen(batch))
                    room -= kept[-1].nbytes
                except Exception:  # what cannot be copied is loaded anew, like what is too large
                    room = -1
                if room < 0:
                    self._unfit.add(source)
                    kept.clear()
            # A copy's memory layout, and so its rounding, may differ from the original's.
            yield piece, kept[-1].thaw() if kept else batch
        if kept:
            self._kept[source] = kept

    def drop_stale(self) -> None:
        """Forget the batches that a later step might load differently."""
        self._kept = {s: kept for s, kept in self._kept.items() if not s.follows_training}
