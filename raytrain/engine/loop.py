"""The training loop that `fit`, a trial and `workers=0` all run."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from raytrain.config import Config
from raytrain.engine.evaluation import Evaluator, Scores, best_of, flatten, unknown_metric
from raytrain.engine.meter import Meter
from raytrain.engine.model import autocast_for, build_model
from raytrain.engine.schedule import rate_factor
from raytrain.engine.startup import (
    check_follows_lr,
    check_metric,
    check_split,
    find_checkpoint,
    settle_config,
)
from raytrain.engine.state import Best, collect_parts, restore_parts
from raytrain.engine.step import Learner
from raytrain.engine.stream import Piece
from raytrain.engine.workbench import Workbench
from raytrain.errors import InputError
from raytrain.output.journal import Journal
from raytrain.output.log import Log
from raytrain.store import trees
from raytrain.store.checkpoints import CheckpointWriter
from raytrain.store.folder import Folder
from raytrain.store.record import RUN, stored, write_record
from raytrain.task import defines

PATIENCE = 25  # skipped steps in a row that end a run
_MOST_STEPS_UNREAD = 100


@dataclass(frozen=True)
class Progress:
    """A point at which the loop can be saved, or left. It is the same on every rank."""

    step: int
    metrics: dict[str, float]
    evaluated: bool
    saved: bool
    seconds: float


class Training:
    """One run on one rank, from its newest checkpoint if it has one."""

    def __init__(
        self,
        bench: Workbench,
        config: Config,
        folder: Folder,
        echo: bool,
        searches_lr: bool = False,
    ) -> None:
        self.folder, self._bench, self._group = folder, bench, bench.group
        self._leads = bench.group.rank == 0
        self.log = Log(folder, echo) if self._leads else lambda message: None
        self.warnings: list[str] = []
        task = self._task = bench.task

        resumed, parts = find_checkpoint(folder, bench.group, self._warn)
        self.step: int = resumed["step"] if resumed else 0
        self.saved_step = self.step
        self.diverged: bool = resumed["diverged"] if resumed else False
        task.config = settle_config(bench, config, folder, self.step, self._warn)
        model, precision = build_model(task, task.config, task.device)
        config = self.config = task.config = task.config.replace(precision=precision)
        assert config.steps is not None
        self.steps = config.steps

        autocast = autocast_for(config, task.device)
        check_split(bench, model, autocast, config, self._warn)
        if searches_lr:
            check_follows_lr(bench, model, config)
        self.learner = Learner(task, model, autocast, config, bench.group)
        self._meter = Meter(bench.group)
        self.best = Best(config, resumed["best"] if resumed else None)
        self._evaluated: tuple[int, Scores] = -1, {}
        if resumed:
            restore_parts(parts, task, self.learner, self._meter, bench.group)
        task.step = self.step
        state = {"task": task.state_dict(), "optimizer": self.learner.optimizer.state_dict()}
        trees.encode(state, lambda *_: None)  # fail now, not at the first checkpoint
        self._evaluator = Evaluator(bench, self.learner, config)
        check_metric(bench, self._evaluator, config)

        self._group.barrier()  # every rank has read the folder before rank 0 changes it
        if self._leads:
            write_record(
                folder, RUN, task=bench.identity, config=stored(config), lengths=bench.lengths
            )
            self._checkpoints = CheckpointWriter(folder, model.state_dict(), resumed)
            self._journal = Journal(folder, self.log, self.step, self.steps)
        self.log(
            f"{f'Continuing from step {self.step}' if resumed else 'Starting'}: {self.steps} steps "
            f"of {config.batch_size} examples, {self._group.size} x {task.device.type}, {precision}"
        )
        self._group.barrier()
        self._started = time.monotonic()
        self._saved_at = self._save_seconds = self._data_seconds = 0.0

    def run(self, until: int | None = None) -> Iterator[Progress]:
        """Train to the end, or to step `until`, yielding wherever the metrics are read."""
        config, until = self.config, until or self.steps
        batches = self._timed(self._bench.training_batches(config, self.step))
        while self.step < until and not self.diverged:
            began, first, pause = time.monotonic(), self.step, min(until, self._next_pause())
            for step in range(first, pause):
                self._meter.add(self.learner.step(step, batches))
            self.step = pause
            self._meter.collect()
            speed = self._speed(pause - first, time.monotonic() - began)
            self._check_health()

            last = self.step == self.steps or self.diverged
            evaluating = last or self._due(config.eval_every)
            metrics = {}
            if evaluating or self._due(config.log_every):
                metrics = self._log_step(speed, evaluating)
            seconds = self.seconds()
            if last or self._due(config.checkpoint_every) or self._save_overdue(seconds):
                self.save()
            yield Progress(self.step, metrics, evaluating, self.saved_step == self.step, seconds)

    def save(self) -> None:
        """Take a checkpoint, if this step has none. Every rank calls it."""
        if self.saved_step == self.step:
            return
        began = time.monotonic()
        parts = collect_parts(self._task, self.learner, self._meter, self._group)
        if self._leads:
            self._journal.flush()
            if self.best.unsaved is not None:
                parts["best"], self.best.unsaved = self.best.unsaved, None
            summary = {"step": self.step, "best": self.best.summary, "diverged": self.diverged}
            self._checkpoints.write(summary, parts)
        now = time.monotonic()
        self._saved_at, self._save_seconds = self._group.share((now - self._started, now - began))
        self.saved_step = self.step

    def seconds(self) -> float:
        """Rank 0's clock since the start, for decisions that all ranks must share."""
        return self._group.share(time.monotonic() - self._started)

    def present_score(self) -> float | None:
        """The score of the present weights or their best average. It leaves no trace in the run."""
        step, scores = self._evaluated
        if step != self.step and self.config.metric.startswith("val/"):
            scores = self._evaluator.run()
        elif step != self.step:
            scores = {None: self._meter.means()}
            if not best_of(scores, self.config):  # no step since the last log
                return self.best.summary["score"] if self.best.summary else None
        best = best_of(scores, self.config)
        return best[1] if best else None

    def _warn(self, message: str) -> None:
        self.warnings.append(message)
        self.log(message)

    def _log_step(self, speed: dict[str, float], evaluating: bool) -> dict[str, float]:
        config = self.config
        metrics = self._meter.flush()
        metrics["train/lr"] = self.learner.optimizer.rates[0] * rate_factor(config, self.step - 1)
        headline = {}
        if evaluating:
            scores = self._evaluator.run()
            metrics |= flatten(scores)
            if config.metric.startswith("train/"):
                if config.metric not in metrics and not self.diverged:
                    raise unknown_metric(config, metrics)
                scores = {None: metrics}
            self.best.consider(self.step, scores, self.learner, keep_weights=self._leads)
            decay, score = best_of(scores, config) or (None, math.nan)
            self._evaluated = self.step, scores
            headline = flatten({decay: {config.metric: score}})
            if self._leads and defines(self._task, "preview"):
                self._journal.add_previews(self.step, self._evaluator.previews(decay))
        metrics |= speed
        if self._leads:
            self._journal.add(self.step, metrics, headline)
        return metrics

    def _check_health(self) -> None:
        self.learner.check_unchanged()
        patience = min(PATIENCE, self.steps)
        if self._meter.unreached_in_a_row >= self.step >= patience:
            raise InputError(
                f"The loss gave no gradient in {self.step} steps. It must be computed from the "
                "model's output, without .item(), .detach() or no_grad, and have a weight above 0."
            )
        if self._meter.non_finite_in_a_row >= patience:
            self.diverged = True
            self.log(f"Diverged: {self._meter.non_finite_in_a_row} non-finite gradients in a row.")

    def _next_pause(self) -> int:
        config = self.config
        periods = (config.log_every, config.eval_every, config.checkpoint_every, _MOST_STEPS_UNREAD)
        return min(self.steps, *((self.step // p + 1) * p for p in periods if p))

    def _due(self, period: int | None) -> bool:
        return period is not None and self.step % period == 0

    def _save_overdue(self, seconds: float) -> bool:
        period = self.config.checkpoint_seconds or max(30.0, 100 * self._save_seconds)
        return seconds - self._saved_at >= period

    def _timed(self, batches: Iterator[tuple[Piece, Any]]) -> Iterator[tuple[Piece, Any]]:
        began = time.monotonic()
        for batch in batches:
            self._data_seconds += time.monotonic() - began
            yield batch
            began = time.monotonic()

    def _speed(self, steps: int, seconds: float) -> dict[str, float]:
        waited, self._data_seconds = self._data_seconds, 0.0
        return {
            "perf/steps_per_second": steps / seconds,
            "perf/examples_per_second": steps * self.config.batch_size / seconds,
            "perf/data_wait_share": waited / seconds,
        }
