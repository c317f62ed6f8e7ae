"""What Ray Train's controller loads. Importing torch here would delay every start by seconds."""

import re
from typing import Any

from ray.exceptions import OutOfMemoryError, RayActorError
from ray.train import BackendConfig, UserCallback
from ray.train.backend import Backend

from raytrain.errors import RaytrainError, Regroup, WorkerError, WorkersLost
from raytrain.runtime.heartbeat import Line


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see a node's other GPUs


class OwnRendezvous(BackendConfig):
    """In place of `TorchConfig`, whose rendezvous listens on every interface."""

    backend = "raytrain"

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


class Referee(UserCallback):
    """Decides whether Ray starts the workers again. An exception from here ends the run."""

    def __init__(self, line: Line, max_failures: int | None) -> None:
        """With None, it is for the caller to start another group."""
        self._line, self._max_failures = line, max_failures
        self._failures, self._newest = 0, ""

    def after_report(self, run_context: Any, metrics: Any, checkpoint: Any) -> None:
        # A run on spot nodes may lose any number of them, as long as it gets on.
        if checkpoint and checkpoint.path > self._newest:
            self._failures, self._newest = 0, checkpoint.path

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        errors = dict(sorted(worker_exceptions.items()))
        own = [error for error in errors.values() if isinstance(error, RaytrainError)]
        if bug := next((error for error in own if not isinstance(error, Regroup)), None):
            raise bug
        deaths = {rank: error for rank, error in errors.items() if _death(error)}
        cause = f"{own[0]}." if own else _summary(next(iter((deaths or errors).values())))
        verdict = self._line.ask("ended", list(deaths), cause, bool(own))
        if verdict.hopeless:
            raise WorkerError(verdict.reason)
        if self._max_failures is None:
            raise own[0] if own else WorkersLost(verdict.reason)
        self._failures += not own
        if self._failures > self._max_failures:
            raise WorkersLost(
                f"Workers were lost more often than max_failures={self._max_failures} allows. "
                f"{verdict.reason}"
            )


def _death(error: Exception) -> Exception | None:
    return getattr(error, "health_check_failure", None)


def _summary(error: Exception) -> str:
    death = _death(error)
    if isinstance(death, OutOfMemoryError):
        return "its node ran low on memory. Lower micro_batch_size or loader_workers."
    if isinstance(death, RayActorError):
        return "its node was taken away." if death.preempted else "its process died."
    first_line = str(death or error).strip().partition("\n")[0]
    return re.sub(r"^\[\S+\] ", "", first_line).partition(". ")[0][:300] + "."  # gloo is wordy
