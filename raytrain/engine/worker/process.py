"""The process-wide torch settings that a run needs."""

import contextlib
import gc
import os
from collections.abc import Iterator

import torch

from raytrain import seeds
from raytrain.config import Config
from raytrain.errors import InputError


def local_device(config: Config) -> torch.device:
    """The device of a run in this process."""
    if config.gpus_per_worker == 0 or not torch.cuda.is_available():
        if config.gpus_per_worker:
            raise InputError("gpus_per_worker is set, but torch finds no GPU here. Remove it.")
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


@contextlib.contextmanager
def no_collecting() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield


@contextlib.contextmanager
def torch_settings(config: Config, device: torch.device) -> Iterator[None]:
    """Apply the threads and determinism, and leave them and the generators as they were."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(seeds.preserved(device))
        stack.enter_context(torch.enable_grad())
        if config.cpus_per_worker:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(max(1, int(config.cpus_per_worker)))
        if config.deterministic and not torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            stack.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True)
        yield
