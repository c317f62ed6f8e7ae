"""Training one stretch of a sweep's trial after another, in one process."""

import contextlib
import gc
import math
import time
import weakref
from typing import Any

import torch

from raytrain.config import Config, with_settings
from raytrain.engine.continuation import refuse_if_any
from raytrain.engine.jobs import Job, Plan, Report
from raytrain.engine.learning.schedule import rung_step
from raytrain.engine.loop import Training
from raytrain.engine.workbench import Workbench
from raytrain.engine.worker.blame import tagged_errors
from raytrain.engine.worker.garbage import Garbage
from raytrain.engine.worker.group import Group
from raytrain.engine.worker.process import torch_settings
from raytrain.errors import InputError, RaytrainError, Regroup, StorageError
from raytrain.recipe.arguments import make_task
from raytrain.recipe.identity import identity_of
from raytrain.seeds import derive
from raytrain.store.folder import Folder
from raytrain.store.manifests import committed_steps
from raytrain.store.memory import MEMORY
from raytrain.store.trials import trial_folder

_OF_THE_UPDATE = frozenset(
    {"lr", "warmup_steps", "warmup_share", "weight_decay", "clip_norm", "schedule", "lr_floor"}
)


class TrialWorker:
    """Every job ends in a checkpoint, so any worker can take a trial's next job.

    The task stays set up while its settings are the same, and the last trial stays in memory in
    case its next job comes here too.
    """

    def __init__(self, plan: Plan, group: Group) -> None:
        self._plan, self._group = plan, group
        self._folder = Folder(plan.storage)
        self._bench: Workbench | None = None
        self._task_settings: dict[str, Any] = {}
        self._training: Training | None = None
        self._garbage = Garbage()
        self._holds: Any = None
        self._compiled_for: Any = None
        self._last_model: weakref.WeakValueDictionary[int, torch.Tensor] = (
            weakref.WeakValueDictionary()
        )

    def attempt(self, job: Job) -> Report:
        """A fault in the task comes back as a report. The loss of a peer is raised."""
        alone = self._group.size == 1  # a larger group is replaced: its DDP may be in mid-step
        report = None
        try:
            with tagged_errors(self._group.rank):
                return self._run(job)
        except Regroup:
            self._pass_on_memory_limit(job)
            if not alone:
                raise
        except RaytrainError as error:
            report = Report.failure(error)
            with contextlib.suppress(StorageError):
                self._pass_on_memory_limit(job)
        finally:
            self._group.pulse.phase = "idle"
        if alone:
            self._forget()
        return report or self.attempt(job)

    def _run(self, job: Job) -> Report:
        began = time.monotonic()
        self._group.pulse.phase = "starting"
        config, task_settings = with_settings(self._plan.config, job.settings)
        with torch_settings(config, self._group.device):
            if self._holds != (job.trial, job.settings, job.step) or self._training is None:
                self._drop_trial()
                self._training = self._start(job, config, task_settings)
            self._holds = None
            report = self._train(self._training, job)
        self._holds = (job.trial, job.settings, report.step)
        return report._replace(seconds=time.monotonic() - began)

    def close(self) -> None:
        self._drop_trial()
        self._bench = None
        self._garbage.close()

    def _forget(self) -> None:
        """Let go of the task and its data. After an error, they cannot be trusted."""
        if self._bench:
            self._drop_trial()
            self._bench = None
            self._garbage.task_is_gone()

    def _drop_trial(self) -> None:
        self._training = self._holds = None

    def _kin(self, job: Job) -> Folder:
        """Stands for the trials whose forward and backward passes are the same work."""
        bearing = {k: v for k, v in job.settings.items() if k not in _OF_THE_UPDATE}
        return self._folder / f"memory/{derive(sorted(bearing.items())):x}"

    def _pass_on_memory_limit(self, job: Job) -> None:
        if limit := trial_folder(self._folder, job.trial).read_if_there(MEMORY):
            self._kin(job).write(MEMORY, limit)
        else:
            self._kin(job).delete(MEMORY)

    def _take_over_memory_limit(self, job: Job, folder: Folder) -> None:
        limit = self._group.rank == 0 and self._kin(job).read_if_there(MEMORY)
        if limit and not folder.exists(MEMORY) and not committed_steps(folder):
            folder.write(MEMORY, limit)
        self._group.barrier()

    def _reset_compiler(self, job: Job, config: Config, bench: Workbench) -> None:
        """Graphs would pile up until torch stops compiling, so only alike trials share them.

        What was compiled before can change rounding, so where that is promised, none do.
        """
        purpose = self._kin(job).path, weakref.ref(bench)
        exact = config.deterministic or self._group.device.type == "cpu"
        if self._compiled_for and (exact or purpose != self._compiled_for):
            torch.compiler.reset()
        self._compiled_for = purpose if config.compile in (True, "both") else None

    def _start(self, job: Job, config: Config, task_settings: dict[str, Any]) -> Training:
        bench = self._bench
        same_task = bench and self._task_settings == task_settings and bench.reset_for(config)
        if bench:
            gc.collect()  # DDP and hooks make cycles, which would hold a model's memory
        # If part of the last model is still alive, set-up made it, and training has changed it.
        if not all(self._group.gather(bool(same_task) and not self._last_model)):
            bench = None
            self._forget()  # first, so that two datasets are never in memory at once
        if bench:
            self._garbage.task_stays()
        else:
            self._garbage.before_set_up()
            task = make_task(self._plan.recipe.build(), task_settings)
            # Only the driver knows where a script's class came from: here __main__ is Ray's.
            origin = {key: self._plan.recipe.identity[key] for key in ("reference", "source")}
            bench = self._bench = Workbench(task, identity_of(task) | origin, config, self._group)
            bench.keep_for_reuse()
            self._task_settings = task_settings
        if self._plan.earlier and not bench.depends_on(job.settings):
            refuse_if_any(self._folder, bench.differences_from(self._plan.earlier))
        folder = trial_folder(self._folder, job.trial)
        self._take_over_memory_limit(job, folder)
        self._reset_compiler(job, config, bench)
        training = Training(
            bench, config, folder, echo=False, searched=job.settings, rules=self._plan.rules
        )
        model = training.learner.model
        if any(p.requires_grad and id(p) in self._last_model for p in model.parameters()):
            raise InputError(
                "model() returned parameters that an earlier trial has trained. Build or copy "
                "the model in model() or setup(), not in a global or a cache."
            )
        self._last_model.clear()
        self._last_model.update({id(t): t for t in (*model.parameters(), *model.buffers())})
        return training

    def _train(self, training: Training, job: Job) -> Report:
        until = rung_step(training.config, job.until)
        first_step, began = training.step, training.seconds()
        seconds_left = self._group.share(job.deadline - time.time())
        seconds = 0.0
        metrics: dict[str, float] = {}
        for progress in training.run(until):
            if progress.order == "stop":
                return Report(cancelled=True)
            metrics |= progress.metrics
            seconds = progress.seconds - began
            if seconds >= seconds_left or (progress.evaluated and seconds >= job.report_seconds):
                break
        training.save()
        best = training.best.summary or {}
        return Report(
            step=training.step,
            steps=training.steps,
            steps_trained=training.step - first_step,
            arrived=training.step >= until,
            out_of_time=training.step < until and seconds >= seconds_left,
            stopped_early=training.stopping.reason is not None,
            warnings=tuple(training.warnings),
            diverged=training.diverged,
            metric=training.config.metric,
            score=best.get("score"),
            ema_decay=best.get("ema_decay"),
            present_score=None if training.diverged else training.present_score(),
            metrics={name: value for name, value in metrics.items() if math.isfinite(value)},
        )
