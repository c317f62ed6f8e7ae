"""A `TorchTrainer` that runs in a thread of the driver."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import ray.train

from raytrain.config import Config
from raytrain.errors import RaytrainError, WorkersLost
from raytrain.runtime import private
from raytrain.runtime.controller_side import OwnRendezvous, Referee
from raytrain.runtime.heartbeat import Line
from raytrain.runtime.resources import worker_needs, worker_range
from raytrain.runtime.tower import Supervisor
from raytrain.runtime.watch import Wants
from raytrain.store.folder import Folder

_SECONDS_TO_ABORT = 5.0
_running: set["Launch"] = set()


class Launch:
    """Starts `work` on a group of workers. `done` holds None or the error once they have ended.

    On the main thread, `TorchTrainer.fit` would take over Ctrl-C for good and exit with status 0.
    """

    def __init__(
        self,
        work: Callable[[Line], Any],
        config: Config,
        folder: Folder,
        embedded: bool,
        supervisor: Supervisor,
        restarts: bool,
    ) -> None:
        """Without `restarts`, the group's first loss ends it."""
        # Ray refuses to start on a list that names a pruned checkpoint, and it never picks ours.
        folder.delete(private.CHECKPOINT_LIST)
        parent, _, name = folder.path.rpartition("/")
        needs, (least, most) = worker_needs(config), worker_range(config)
        line = self.line = supervisor.watch(name, Wants(needs, least, most, not embedded, restarts))
        self._trainer = private.lean_trainer_class(embedded, line.ask)(
            lambda: work(line),
            torch_config=OwnRendezvous(),
            scaling_config=ray.train.ScalingConfig(
                num_workers=least if least == most else (least, most),
                use_gpu="GPU" in needs,
                resources_per_worker=needs,
            ),
            run_config=ray.train.RunConfig(
                name=name,
                storage_path=parent or "/",
                storage_filesystem=folder.fs,
                failure_config=ray.train.FailureConfig(max_failures=-1),  # the referee counts
                callbacks=[Referee(line, config.max_failures if restarts else None)],
                logging_config=ray.train.LoggingConfig(log_level="CRITICAL"),
            ),
        )
        self.value: Any = None
        """What `work` returned on rank 0."""
        self.done: Future[RaytrainError | None] = Future()
        _running.add(self)
        threading.Thread(target=self._run, daemon=True, name="raytrain-trainer").start()

    def abort(self) -> None:
        if not self.done.done() and hasattr(self._trainer, "abort"):
            with contextlib.suppress(ray.exceptions.RayError):
                self._trainer.abort()

    def kill(self) -> None:
        if hasattr(self._trainer, "kill"):
            with contextlib.suppress(ray.exceptions.RayError):
                self._trainer.kill()

    def _run(self) -> None:
        outcome = None
        try:
            self.value = self._trainer.fit().return_value
        except BaseException as error:
            outcome = _explain(error)
        _running.discard(self)
        self.done.set_result(outcome)


class WaitingNotice:
    """What to say, now and then, while no worker has been heard from."""

    def __init__(self, config: Config) -> None:
        self.text = (
            f"Waiting for {worker_range(config)[0]} worker(s) with {worker_needs(config)} each to "
            "be scheduled and set up. `ray status` shows what the cluster has free."
        )
        self._due_at = time.monotonic() + 30

    def due(self) -> bool:
        if due := time.monotonic() > self._due_at:
            self._due_at = time.monotonic() + 300
        return due


def end(launches: list[Launch]) -> None:
    """Abort these groups, and give them a moment to free their resources."""
    for launch in launches:
        launch.abort()
    wait([launch.done for launch in launches], timeout=_SECONDS_TO_ABORT)


def kill_stragglers() -> None:
    """Call before `ray.shutdown()`, which can end the process if a thread still waits on Ray.

    A controller that is waiting for resources does not hear an abort for up to a minute.
    """
    launches = list(_running)
    for launch in launches:
        launch.kill()
    wait([launch.done for launch in launches], timeout=2 * _SECONDS_TO_ABORT)


def _explain(error: BaseException) -> RaytrainError:
    cause = getattr(error, "controller_failure", error)
    if isinstance(cause, RaytrainError):
        return cause
    return WorkersLost(f"Ray could not run the workers: {error}")
