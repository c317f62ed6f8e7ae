"""The training loop that `fit`, a trial and `workers=0` all run."""

import contextlib
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from raytrain.config import Config
from raytrain.engine import startup
from raytrain.engine.data.sampler import Piece, Sampler
from raytrain.engine.evaluation import Evaluator, Scores, best_of, flatten, unknown_metric
from raytrain.engine.learning.contrastive import ContrastiveLearner
from raytrain.engine.learning.graph import GraphedLearner
from raytrain.engine.learning.model import autocast_for, build_model, float32_products
from raytrain.engine.learning.schedule import rate_factor
from raytrain.engine.learning.step import Learner
from raytrain.engine.measuring.gauge import Gauge
from raytrain.engine.measuring.meter import Meter
from raytrain.engine.measuring.pace import Pace
from raytrain.engine.measuring.profile import step_tracer
from raytrain.engine.measuring.recorder import Recorder
from raytrain.engine.memory import halving_on_exhaustion, within_memory
from raytrain.engine.state import Best, live_states, other_task_states, restore_parts
from raytrain.engine.stopping import Stopping
from raytrain.engine.workbench import Workbench
from raytrain.engine.worker.pulse import Order
from raytrain.errors import InputError
from raytrain.output.log import Log
from raytrain.recipe.parcels import Parcel
from raytrain.store import trees
from raytrain.store.folder import Folder
from raytrain.store.manifests import Manifest
from raytrain.store.record import HELD_SHUFFLE, stored, update_run_record
from raytrain.task import ContrastiveTask, defines

PATIENCE = 25  # skipped steps in a row that end a run
_MOST_STEPS_UNREAD = 100


@dataclass(frozen=True)
class Progress:
    """A point at which the loop can be saved, or left. It is the same on every rank."""

    step: int
    metrics: dict[str, float]
    evaluated: bool
    saved: bool
    """Whether a checkpoint of this step has been begun."""
    committed: int
    """The step of the newest checkpoint that is written to its end."""
    seconds: float
    order: Order | None
    """What rank 0 was told from outside. This step is then saved."""


class Training:
    """One run on one rank, from its newest checkpoint if it has one."""

    def __init__(
        self,
        bench: Workbench,
        config: Config,
        folder: Folder,
        echo: bool,
        searched: Collection[str] = (),
        rules: Sequence[Parcel] = (),
    ) -> None:
        """`rules` are the pickled callbacks that may stop it early."""
        self.folder, self._bench, self._task = folder, bench, bench.task
        self._group, self._pulse, self._leads = bench.group, bench.group.pulse, not bench.group.rank
        self._pulse.phase, self._pulse.run, self._pulse.status = "starting", folder.name, None
        self.log = self._pulse.log = Log(folder, echo) if self._leads else lambda message: None
        self.warnings: list[str] = []

        resumed, parts = startup.find_checkpoint(folder, bench.group, self._warn)
        self.step: int = resumed["step"] if resumed else 0
        self.saved_step = self.step
        self.diverged: bool = resumed["diverged"] if resumed else False
        asked = config.micro_batch_size
        config = startup.settle_config(bench, config, folder, self.step, self._warn)
        config = within_memory(config, folder, bench.group.size, self._warn)
        self._halving = partial(halving_on_exhaustion, config, asked, folder, bench.group)
        self.config = self._build(config, parts, searched)
        assert self.config.steps is not None
        self.steps = self.config.steps
        self.best = Best(self.config, resumed["best"] if resumed else None)
        self.stopping = Stopping(self.config, bench.group, rules, resumed)
        self._evaluated: tuple[int, Scores] = -1, {}

        self._group.barrier()  # every rank has read the folder before rank 0 changes it
        record = self._start_recording(resumed) if self._leads else {}
        self._announce()
        if isinstance(bench.sampler, Sampler):
            bench.sampler.holds_shuffle = self._group.share(record.get(HELD_SHUFFLE, False))
        self._pace = Pace(self.config.batch_size, self._group.device, self.log)
        self._gauge = Gauge(self.config, bench.group, self.step, self.best.summary)
        self._started, self._stride = time.monotonic(), 1

    @property
    def over(self) -> bool:
        return self.step == self.steps or self.diverged or self.stopping.reason is not None

    def run(self, until: int | None = None) -> Iterator[Progress]:
        """Train to the end, or to step `until`, yielding wherever the metrics are read."""
        config, until = self.config, until or self.steps
        batches = self._pace.timed(self._bench.training_batches(config, self.step))
        self._epochs = self._bench.epochs(config, self.step)
        with self._running() as after_step:
            while self.step < until and not self.over:
                due = min(until, self._next_due())
                self._train_to(min(due, self.step + self._stride), batches, after_step)
                if self.step == due:  # the other pauses depend on the clock, and results must not
                    self._check_health()

                figures = self.over or self._due(config.metrics_every or config.eval_every)
                evaluating = figures or self._due(config.eval_every)
                metrics = {}
                if evaluating or self._due(config.log_every):
                    metrics = self._log_step(evaluating, figures)

                seconds, self._stride, overdue, order, committed = self._look_up()
                if self.over or order:
                    self.save()
                    committed = self.step
                elif overdue or self._due(config.checkpoint_every):
                    self._start_saving()
                saved = self.saved_step == self.step
                self._show(committed)
                yield Progress(self.step, metrics, evaluating, saved, committed, seconds, order)

    def save(self) -> None:
        """Returns once this step has a checkpoint. Every rank calls it."""
        self._start_saving()
        if self._leads:
            self._recorder.wait()
        self._group.barrier()

    def seconds(self) -> float:
        """Rank 0's clock since the start, for decisions that all ranks must share."""
        return self._group.share(time.monotonic() - self._started)

    def present_score(self) -> float | None:
        """The score of the present weights or their best average. It leaves no trace in the run."""
        step, scores = self._evaluated
        if step != self.step and self.config.metric.startswith("val/"):
            with float32_products(self.config, self._group.device):
                scores = self._evaluate(figures=True)
            self.learner.note_evaluation()
        elif step != self.step:
            scores = {None: self._meter.means()}
            if not best_of(scores, self.config):  # no step since the last log
                return self.best.summary["score"] if self.best.summary else None
        best = best_of(scores, self.config)
        return best[1] if best else None

    def _build(self, config: Config, parts: dict[str, Any], searched: Collection[str]) -> Config:
        """The model and all around it, as the checkpoint's `parts` left them."""
        bench, task = self._bench, self._task
        task.config = config
        model, precision = build_model(task, config, task.device)
        config = task.config = config.replace(precision=precision)
        if config.init_from and not parts:
            startup.load_initial_weights(task, model, config.init_from, self.log)

        autocast = autocast_for(config, task.device)
        startup.check_split(bench, model, autocast, config, self._warn)
        if not parts:
            startup.check_optimizer(bench, model, config, searched, self._warn)
        kind: Any = ContrastiveLearner if isinstance(task, ContrastiveTask) else Learner
        kind = GraphedLearner if config.graphed else kind
        self.learner = kind(task, model, autocast, config, bench.group)
        self._meter = Meter(bench.group)
        if parts:
            restore_parts(parts, task, self.learner, self._meter, bench.group)
        task.step = self._pulse.step = self._pulse.first_step = self.step
        state = {"task": task.state_dict(), "optimizer": self.learner.optimizer.state_dict()}
        trees.encode(state, lambda *_: None)  # fail now, not at the first checkpoint
        self._evaluator = Evaluator(bench, self.learner, config)
        with self._halving():
            startup.check_metric(bench, self._evaluator, config)
        return config

    def _start_recording(self, resumed: Manifest | None) -> dict[str, Any]:
        """Returns the run's record."""
        bench = self._bench
        record = update_run_record(
            self.folder,
            task=bench.identity,
            config=stored(self.config),
            lengths=bench.lengths,
            sketches=bench.sketches,
            split_checked="split" in bench.checks_passed,
        )
        states = live_states(self._task, self.learner, self._meter)
        self._recorder = Recorder(self.folder, self.log, self.config, states, resumed)
        return record

    def _announce(self) -> None:
        if not self.over:
            startup.announce(self._bench, self.config, self.folder, self.step, self.log, self._warn)
            return
        self.log(
            f"It {'stopped early' if self.stopping.reason else 'ended'} at step {self.step} "
            "already, so nothing is trained. Another name starts a new run, from these weights "
            "with init_from."
        )

    @contextlib.contextmanager
    def _running(self) -> Iterator[Callable[[], None]]:
        """Yields what to call after each step."""
        with contextlib.ExitStack() as stack:
            if self._leads:
                stack.callback(self._recorder.finish)
            stack.enter_context(float32_products(self.config, self._group.device))
            if self.config.profile:
                tracer = step_tracer(
                    self.folder, self._group.rank, self.steps - self.step, self.log
                )
                yield stack.enter_context(tracer).step
            else:
                yield lambda: None

    def _train_to(
        self, pause: int, batches: Iterator[tuple[Piece, Any]], after_step: Callable[[], None]
    ) -> None:
        began, pulse = time.monotonic(), self._pulse
        pulse.phase = "warming" if self.step == pulse.first_step else "training"
        with self._halving():
            for step in range(self.step, pause):
                self._meter.add(self.learner.step(step, batches), next(self._epochs))
                pulse.step = step + 1
                after_step()
        if (ended := self._meter.collect(self.step)) and self._leads:
            self._recorder.add_epochs(ended)
            self._gauge.measure(pause, ended[max(ended)])
        self._pace.add(pause - self.step, time.monotonic() - began)
        self.step, pulse.phase = pause, "training"

    def _look_up(self) -> tuple[float, int, bool, Order | None, int]:
        """All that depends on a clock or comes from outside, as rank 0 sees it."""
        if not self._leads:
            return self._group.share(None)
        overdue = self._recorder.save_is_due(on_cpu=self._group.device.type == "cpu")
        seconds, order = time.monotonic() - self._started, self._pulse.take_order()
        return self._group.share(
            (seconds, self._pace.stride, overdue, order, self._recorder.committed)
        )

    def _start_saving(self) -> None:
        self._pulse.phase = "saving"
        if self.saved_step == self.step:
            return
        copied = other_task_states(self._task, self._group)
        if self._leads:
            states = live_states(self._task, self.learner, self._meter)
            summary = {"step": self.step, "best": self.best.summary, "diverged": self.diverged}
            summary |= self.stopping.summary()
            self._recorder.save(summary, states, copied | self.best.take_unsaved())
        self._group.barrier()  # or the others would wait in a step's collective, which times out
        self.saved_step = self.step

    def _evaluate(self, figures: bool) -> Scores:
        self._pulse.phase = "evaluating"
        with self._halving():
            return self._evaluator.run(figures)

    def _warn(self, message: str) -> None:
        self.warnings.append(message)
        self.log(message)

    def _log_step(self, evaluating: bool, figures: bool) -> dict[str, float]:
        metrics = self._meter.flush() | {"train/lr": self._rate()}
        facts = self._judge(metrics, figures) if evaluating else {}
        metrics |= self._pace.flush() | {"perf/workers": float(self._group.size)}
        if self._leads:
            status = self._gauge.measure(self.step, metrics, over=self.over, **facts)
            self._recorder.add(status, metrics, evaluating)
            if self.stopping.reason:
                self._recorder.note(f"Stopping early at step {self.step}: {self.stopping.reason}.")
        return metrics

    def _judge(self, metrics: dict[str, float], figures: bool) -> dict[str, Any]:
        """Evaluate, and add to `metrics`. Returns what the status is to say of it."""
        config = self.config
        scores = self._evaluate(figures)
        metrics |= flatten(scores)
        if config.metric.startswith("train/"):
            if config.metric not in metrics and not self.diverged:
                raise unknown_metric(config, metrics)
            scores = {None: metrics}
        self.best.consider(self.step, scores, self._task, self.learner, keep_weights=self._leads)
        if not self.diverged:
            self.stopping.consider(self.step, scores, metrics)
        if self.stopping.reason and not figures:  # a run's last step has them
            metrics |= flatten(self._evaluate(figures := True))
        shown = config
        if figures or config.metric in scores.get(None, {}):
            self._evaluated = self.step, scores
        else:  # the deciding metric is a figure, and not due
            shown = config.replace(minimize="val/loss", maximize=None)
        decay, score = best_of(scores, shown) or (None, math.nan)
        if self._leads and figures and defines(self._task, "preview"):
            source = (self._bench.validation or [self._bench.train])[0]
            self._recorder.add_previews(self.step, self._evaluator.previews(source, decay))
        self.learner.note_evaluation()
        return {"headline": flatten({decay: {shown.metric: score}}), "best": self.best.summary}

    def _show(self, checkpoint: int) -> None:
        """Logs may be minutes apart, so the display gets the means since the last one."""
        means = {
            name: value for name, value in self._meter.means().items() if not math.isnan(value)
        }
        pace = {
            "train/lr": self._rate(),
            "perf/examples_per_second": self._pace.examples_per_second,
        }
        self._gauge.measure(self.step, means | pace, checkpoint=checkpoint)

    def _rate(self) -> float:
        return self.learner.optimizer.rates[0] * rate_factor(self.config, self.step - 1)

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

    def _next_due(self) -> int:
        config = self.config
        periods = [config.log_every, config.eval_every, config.metrics_every]
        periods += [config.checkpoint_every, _MOST_STEPS_UNREAD]
        return min(self.steps, *((self.step // p + 1) * p for p in periods if p))

    def _due(self, period: int | None) -> bool:
        return period is not None and self.step % period == 0
