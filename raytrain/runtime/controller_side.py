"""What Ray Train's controller loads. Importing torch here would delay every start by seconds."""

from typing import Any

from ray.train import BackendConfig, UserCallback
from ray.train.backend import Backend

from raytrain.errors import RaytrainError


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see a node's other GPUs


class OwnRendezvous(BackendConfig):
    """In place of `TorchConfig`, whose rendezvous listens on every interface."""

    backend = "raytrain"

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


def fatal_error(worker_errors: dict[int, Exception]) -> RaytrainError | None:
    """The first error that another attempt would only repeat."""
    errors = (error for _, error in sorted(worker_errors.items()))
    return next((error for error in errors if isinstance(error, RaytrainError)), None)


class NoRetryOfBugs(UserCallback):
    """An exception from here ends the run. Lost workers raise none, and Ray replaces them."""

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        if error := fatal_error(worker_exceptions):
            raise error
