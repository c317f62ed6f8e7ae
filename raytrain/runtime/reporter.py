"""Telling Ray Train about metrics and checkpoints without holding up training."""

import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import ray.train

from raytrain.engine.loop import Progress
from raytrain.engine.worker.group import Group
from raytrain.runtime import private
from raytrain.store.folder import Folder
from raytrain.store.manifests import checkpoint_name

_SECONDS_BETWEEN_REPORTS = 1.0
_MOST_WAITING = 16


class Reporter:
    """`ray.train.report` waits for the controller's next poll, so a thread makes the calls.

    It is a barrier, so what to report depends only on what all ranks know alike.
    """

    def __init__(self, folder: Folder, group: Group) -> None:
        self._folder, self._group = folder, group
        private.quiet_reports()
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._waiting: deque[Future[None]] = deque()
        self._metrics: dict[str, float] = {}
        self._metrics_at_saves: dict[int, dict[str, float]] = {}
        self._reported_at = -math.inf
        self._committed = self._reported_checkpoint = 0

    def add(self, progress: Progress) -> None:
        # Ray stores the metrics as JSON, which has no NaN.
        self._metrics |= {"step": progress.step, **progress.metrics}
        self._metrics = {k: v for k, v in self._metrics.items() if math.isfinite(v)}
        if progress.saved:
            self._metrics_at_saves[progress.step] = dict(self._metrics)
        self._committed = progress.committed
        too_soon = progress.seconds - self._reported_at < _SECONDS_BETWEEN_REPORTS
        if too_soon and self._committed == self._reported_checkpoint:
            return
        while self._waiting and self._waiting[0].done() and not self._waiting[0].exception():
            self._waiting.popleft()  # a failed one stays, and is raised by `close`
        # Checkpoints that come faster than Ray polls are pruned before it would hear of them.
        if self._group.share(len(self._waiting) < _MOST_WAITING):
            self._report()
            self._reported_at = progress.seconds

    def checkpoint(self, step: int) -> None:
        self._metrics["step"] = self._committed = step
        self._report()

    def close(self) -> None:
        """Wait until Ray has registered everything."""
        if self._committed != self._reported_checkpoint:
            self._report()
        for report in self._waiting:
            report.result()
        ray.train.get_all_reported_checkpoints(ray.train.CheckpointConsistencyMode.COMMITTED)

    def _report(self) -> None:
        checkpoint, metrics = None, dict(self._metrics)
        if self._committed != self._reported_checkpoint:
            saves = self._metrics_at_saves  # training has gone on while it was written
            metrics = saves.get(self._committed, metrics)
            self._metrics_at_saves = {s: m for s, m in saves.items() if s > self._committed}
            if self._group.rank == 0:
                path = f"{self._folder.path}/{checkpoint_name(self._committed)}"
                checkpoint = ray.train.Checkpoint(path, self._folder.fs)
        self._reported_checkpoint = self._committed
        self._waiting.append(
            self._thread.submit(
                ray.train.report,
                metrics,
                checkpoint,
                checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD,
            )
        )
