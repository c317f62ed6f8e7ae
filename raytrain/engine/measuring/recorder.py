"""All that rank 0 writes while it trains, done in the background."""

import time
import uuid
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from raytrain.config import Config
from raytrain.engine.nested import tensors_in
from raytrain.errors import StorageError
from raytrain.output.journal import Journal
from raytrain.output.status import Status
from raytrain.store.checkpoints import CheckpointWriter
from raytrain.store.folder import Folder
from raytrain.store.manifests import Manifest
from raytrain.store.snapshots import Copier, Snapshot

WRITER = "writer.json"
_LEAST_SECONDS_BETWEEN_SAVES = 30.0
_SAVING_SHARE = 0.01


class Recorder:
    """Metrics and checkpoints have a thread each, so a long upload does not hold up the log.

    An error in either is raised by the next call. Neither may compute with torch: it would start
    OpenMP threads of its own, and once those outnumber the cores, the ones that train go to sleep
    after every operation.
    """

    def __init__(
        self,
        folder: Folder,
        log: Callable[[str], None],
        config: Config,
        states: Mapping[str, Any],
        resumed: Manifest | None,
    ) -> None:
        """`states` is what a checkpoint would hold now."""
        self._folder, self._config, self._token = folder, config, uuid.uuid4().hex
        self._log = log
        folder.write_json(WRITER, self._token)
        self.committed: int = resumed["step"] if resumed else 0
        """The step of the newest checkpoint that is written to its end."""
        keep = None if config.keep_checkpoints == "all" else config.keep_checkpoints
        self._checkpoints = CheckpointWriter(
            folder, states["model"], resumed, keep, self._check_writer
        )
        self._journal = Journal(folder, log, self.committed, self._check_writer)
        self._journal_thread, self._checkpoint_thread = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._entries: deque[Future[None]] = deque()
        self._copier = Copier()
        self._in_flight: Future[None] | None = self._checkpoint_thread.submit(
            self._copier.reserve, tensors_in(states)
        )
        self._saved_at = time.monotonic()
        self._pause = self._writing_seconds = 0.0

    def add(self, status: Status, metrics: Mapping[str, float], evaluated: bool) -> None:
        pause = {"perf/checkpoint_pause_seconds": self._pause}
        self._enter(self._journal.add, status, {**metrics, **pause}, evaluated)

    def note(self, text: str) -> None:
        """A line in the log, after those of the steps so far."""
        self._enter(self._log, text)

    def add_epochs(self, by_step: Mapping[int, Mapping[str, float]]) -> None:
        self._enter(self._journal.add_epochs, by_step)

    def add_previews(self, step: int, previews: Mapping[str, Any]) -> None:
        self._enter(self._journal.add_previews, step, previews)

    def save(
        self, summary: dict[str, Any], states: Mapping[str, Any], copied: Mapping[str, Snapshot]
    ) -> None:
        """Returns once `states` may change again. At most one checkpoint is in flight."""
        began = time.monotonic()
        self.wait()
        parts = self._copier(states) | dict(copied)
        self._enter(self._journal.flush)
        self._in_flight = self._checkpoint_thread.submit(
            self._write, list(self._entries), summary, parts
        )
        self._saved_at = time.monotonic()
        self._pause = self._saved_at - began

    def save_is_due(self, on_cpu: bool) -> bool:
        """By the clock. On a CPU, the writing takes its time from training too."""
        self._raise_errors()
        waited = time.monotonic() - self._saved_at
        if self._config.checkpoint_seconds:
            return waited >= self._config.checkpoint_seconds
        cost = self._pause + on_cpu * self._writing_seconds
        period = max(_LEAST_SECONDS_BETWEEN_SAVES, cost / _SAVING_SHARE)
        return waited >= period and self._in_flight is None

    def wait(self) -> None:
        """Until the checkpoint in flight is committed."""
        if self._in_flight:
            self._in_flight.result()
            self._in_flight = None

    def finish(self) -> None:
        """Until nothing more is being written, whatever has failed."""
        for future in (*self._entries, self._in_flight):
            if future:
                future.exception()

    def _enter(self, method: Callable[..., None], *arguments: Any) -> None:
        self._raise_errors()
        self._entries.append(self._journal_thread.submit(method, *arguments))

    def _raise_errors(self) -> None:
        while self._entries and self._entries[0].done():
            self._entries.popleft().result()
        if self._in_flight and self._in_flight.done():
            self.wait()

    def _write(
        self, entries: list[Future[None]], summary: dict[str, Any], parts: dict[str, Snapshot]
    ) -> None:
        for entry in entries:  # a checkpoint is never ahead of the history
            entry.result()
        began = time.thread_time()
        self._checkpoints.write(summary, parts)
        self._writing_seconds, self.committed = time.thread_time() - began, summary["step"]

    def _check_writer(self) -> None:
        """A worker that is cut off from the cluster may still reach the storage."""
        if self._folder.read_json(WRITER) != self._token:
            raise StorageError(f"Another worker has taken over {self._folder}, so this one stops.")
