"""A sweep as a Ray Tune experiment.

Tune starts, pauses and stops the trials, and its callbacks and tools see them. What to try and how
far comes from the conductor, unless the user brings a searcher or a scheduler.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.logger import JsonLoggerCallback
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import SearchAlgorithm, Searcher, SearchGenerator

from raytrain.config import Config, SweepConfig
from raytrain.credentials import public
from raytrain.engine.jobs import Report
from raytrain.engine.worker.interrupts import Interrupts
from raytrain.errors import RaytrainError
from raytrain.runtime.pool import Pool
from raytrain.search.conductor import Conductor
from raytrain.search.sealed import Key, sealed_filesystem
from raytrain.search.trainable import ORDER, REPORT, WarmTrial, settings_of
from raytrain.store.trials import Trial

_EXPERIMENT = "tune"


def run_on_tune(conductor: Conductor, pool: Pool, config: Config, options: SweepConfig) -> None:
    folder = conductor.folder
    folder.delete(_EXPERIMENT)  # a sweep is restored from its own records, never from Tune's
    foreign = options.scheduler if isinstance(options.scheduler, TrialScheduler) else None
    link = _Link(conductor, pool, judges_every_evaluation=foreign is not None)
    goal = {"metric": "score", "mode": "max" if config.maximize else "min"}

    trainable: Any = type(
        "RaytrainTrial",
        (WarmTrial,),
        # Tune does not store the class, and an actor loads it before the filesystem.
        {"mailbox": pool.mailbox, "storage": Key(folder.location), "base": config},
    )
    tuner = tune.Tuner(
        # The groups hold the CPUs and GPUs. Trials that reserved any could starve them.
        tune.with_resources(trainable, tune.PlacementGroupFactory([{"memory": 1024}])),
        tune_config=tune.TuneConfig(
            search_alg=_Algorithm(_Searcher(link)),
            scheduler=foreign or _Scheduler(link),
            num_samples=-1,
            reuse_actors=True,
            trial_name_creator=_Namer(link),
            trial_dirname_creator=_Namer(link),
            **({} if foreign and foreign.metric else goal),
        ),
        run_config=tune.RunConfig(
            name=_EXPERIMENT,
            storage_path=folder.path,
            storage_filesystem=sealed_filesystem(public(folder.location)),
            verbose=0,
            progress_reporter=_Silence(),
            callbacks=[_Watcher(link), JsonLoggerCallback(), *options.tune_callbacks],
            failure_config=tune.FailureConfig(max_failures=config.max_failures),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False, num_to_keep=4),
        ),
    )

    def end_in_good_order() -> bool:
        link.end(KeyboardInterrupt())
        return True

    with Interrupts(end_in_good_order):
        tuner.fit()
    if link.error:
        raise link.error


class _Link:
    """Which of Tune's trials is which of ours, and whether one more may start."""

    def __init__(self, conductor: Conductor, pool: Pool, judges_every_evaluation: bool) -> None:
        self.conductor, self.pool = conductor, pool
        self._judges_every_evaluation = judges_every_evaluation
        self.ours: dict[str, Trial] = {}
        self.paused: dict[int, TuneTrial] = {}
        self.active: set[str] = set()
        self.error: BaseException | None = None

    def __reduce__(self) -> Any:
        return type(None), ()  # Tune pickles its searcher and callbacks; nothing reads them back

    def __deepcopy__(self, memo: Any) -> "_Link":
        return self

    @property
    def over(self) -> bool:
        return self.error is not None or self.conductor.over

    def next_trial(self) -> Trial | None:
        if self.error or len(self.active) >= self.pool.size:
            return None
        return self.conductor.peek()

    def start(self, trial: Trial, tune_id: str) -> dict[str, Any]:
        """The trial's Tune config."""
        self.ours[tune_id] = trial
        self.active.add(tune_id)
        job = self.conductor.start(trial)
        seconds = 0 if self._judges_every_evaluation else job.report_seconds
        order = {"until": job.until, "report_seconds": seconds, "deadline": job.deadline}
        return {**trial.settings, ORDER: order}

    def end(self, error: BaseException) -> None:
        """Let Tune's loop run out, so that it frees its actors. Running trials return at once."""
        if self.error is None:
            self.error = error
            self.pool.mailbox.close.remote()

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except RaytrainError as error:
            self.end(error)


class _Silence(tune.ProgressReporter):
    """In a notebook, Tune's own reporter would clear the cell's output."""

    def should_report(self, trials: Any, done: bool = False) -> bool:
        return False


class _Namer:
    """A trial's name in Tune is its number, which is how its actor knows the trial's folder."""

    def __init__(self, link: _Link) -> None:
        self._link = link

    def __call__(self, trial: TuneTrial) -> str:
        return f"{self._link.ours[trial.trial_id].number:04d}"


class _Searcher(Searcher):
    def __init__(self, link: _Link) -> None:
        super().__init__()
        self._link = link

    def suggest(self, trial_id: str) -> Any:
        link = self._link
        with link.guarded():
            trial = link.next_trial()
            if trial is not None and trial.number not in link.paused:
                return link.start(trial, trial_id)
        return Searcher.FINISHED if link.over else None


class _Algorithm(SearchAlgorithm):
    """Tune's own adapter for a searcher, under a type that its PBT schedulers accept.

    They refuse searchers, whose model a changed trial would mislead. Ours sees the changes.
    """

    def __init__(self, searcher: Searcher) -> None:
        self._adapter = adapter = SearchGenerator(searcher)
        self.add_configurations = adapter.add_configurations
        self.next_trial = adapter.next_trial
        self.is_finished = adapter.is_finished

    @property
    def total_samples(self) -> int:
        return self._adapter.total_samples


class _Scheduler(FIFOScheduler):
    """Pauses a trial at each rung, until the conductor sends it on or stops it."""

    def __init__(self, link: _Link) -> None:
        super().__init__()
        self._link = link

    def on_trial_result(self, tune_controller: Any, trial: TuneTrial, result: Any) -> str:
        if not Report(*result[REPORT]).arrived:
            return self.CONTINUE
        self._link.paused[self._link.ours[trial.trial_id].number] = trial
        tune_controller.pause_trial(trial, should_checkpoint=False)  # the engine has saved it
        return self.NOOP

    def choose_trial_to_run(self, tune_controller: Any) -> TuneTrial | None:
        link = self._link
        for number, trial in list(link.paused.items()):
            if link.over or link.ours[trial.trial_id].status == "stopped":
                tune_controller.stop_trial(link.paused.pop(number))
        with link.guarded():
            ours = link.next_trial()
            if ours is not None and ours.number in link.paused:
                trial = link.paused[ours.number]
                trial.set_config(link.start(ours, trial.trial_id))
                return link.paused.pop(ours.number)
        return None


class _Watcher(tune.Callback):
    """Keeps the pool alive, and tells the conductor what became of each trial."""

    def __init__(self, link: _Link) -> None:
        self._link = link
        self._running: dict[str, TuneTrial] = {}

    def on_step_begin(self, iteration: int, trials: list[TuneTrial], **info: Any) -> None:
        link = self._link
        for trial in [t for t in self._running.values() if t.status == TuneTrial.PAUSED]:
            self._leave(trial)
        if not link.over:
            with link.guarded():
                link.pool.maintain(link.conductor.open_trials)

    def on_trial_start(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        self._running[trial.trial_id] = trial
        self._link.active.add(trial.trial_id)

    def on_trial_result(
        self, iteration: int, trials: Any, trial: TuneTrial, result: Any, **info: Any
    ) -> None:
        report, ours = Report(*result[REPORT]), self._link.ours[trial.trial_id]
        if not report.cancelled:
            ours.settings = settings_of(trial.config)  # a user's scheduler may have changed them
            with self._link.guarded():
                self._link.conductor.report(ours, report)

    def on_trial_complete(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        self._leave(trial)
        ours = self._link.ours[trial.trial_id]
        if ours.status == "running" and not self._link.error:
            with self._link.guarded():
                self._link.conductor.tournament.stop(ours)

    def on_trial_error(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        self._leave(trial)
        with self._link.guarded():
            report = Report(error=f"Tune lost the trial's actor: {trial.get_error()}")
            self._link.conductor.report(self._link.ours[trial.trial_id], report)

    def _leave(self, trial: TuneTrial) -> None:
        self._running.pop(trial.trial_id, None)
        self._link.active.discard(trial.trial_id)
