"""Telling a fault in the task from a lost peer."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

import raytrain
from raytrain.errors import RaytrainError, WorkerError
from raytrain.places import is_installed


@contextlib.contextmanager
def tagged_errors(rank: int) -> Iterator[None]:
    """Turn what a retry would only repeat into a `RaytrainError`. A lost peer's error passes."""
    try:
        yield
    except RaytrainError:
        raise
    except (Exception, SystemExit) as error:
        if _comes_from_a_lost_peer(error):
            raise
        trace = users_trace(error)
        raise WorkerError(f"The task raised an error on rank {rank}:\n{trace}") from None


def is_out_of_memory(error: BaseException) -> bool:
    # Only the GPU's caching allocator has an error class of its own.
    signs = ("can't allocate memory", "out of memory", "_STATUS_ALLOC_FAILED")
    if isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs):
        return True
    return isinstance(error, torch.OutOfMemoryError | MemoryError)


def _comes_from_a_lost_peer(error: BaseException) -> bool:
    if isinstance(error, dist.DistError):
        return True
    # gloo's errors have no class of their own, but they name its source file.
    return isinstance(error, RuntimeError) and "gloo/transport/" in str(error)


def users_trace(error: BaseException) -> str:
    """The traceback from the first frame that is neither raytrain's nor a library's."""
    frame = error.__traceback__
    package = Path(raytrain.__file__).parent
    while frame is not None:
        file = Path(frame.tb_frame.f_code.co_filename)
        if not (file.is_relative_to(package) or is_installed(file)):
            break
        frame = frame.tb_next
    shown = frame or error.__traceback__
    return "".join(traceback.format_exception(type(error), error, shown)).rstrip()
