"""Going on with smaller micro-batches when memory runs out."""

import contextlib
import math
import traceback
from collections.abc import Callable, Iterator

from raytrain.config import Config
from raytrain.engine.data.sampler import largest_micro_batch
from raytrain.engine.worker.blame import is_out_of_memory, users_trace
from raytrain.engine.worker.group import Group
from raytrain.errors import Regroup, WorkerError
from raytrain.store.folder import Folder
from raytrain.store.memory import MEMORY, remember_size, remembered_size


def within_memory(
    config: Config, folder: Folder, workers: int, log: Callable[[str], None]
) -> Config:
    size = remembered_size(folder, config)
    if size is None or size >= largest_micro_batch(config, workers):
        return config
    log(f"Memory ran out with larger micro-batches, so this run uses micro_batch_size={size}.")
    return config.replace(micro_batch_size=size)


@contextlib.contextmanager
def halving_on_exhaustion(
    config: Config, asked: int | None, folder: Folder, group: Group
) -> Iterator[None]:
    """DDP cannot leave a step halfway, so the run starts again from its checkpoint."""
    try:
        yield
    except Exception as error:
        # metrics() is given a whole set, whatever the batches were.
        frames = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
        if "metrics" in frames or not is_out_of_memory(error):
            raise
        size = largest_micro_batch(config, group.size)
        what = f"Rank {group.rank} ran out of memory with micro-batches of {size}"
        if size == 1 and "contrast" in frames:
            folder.delete(MEMORY)
            fix = "in contrast(), which sees the whole batch. Lower batch_size, or work in blocks."
        elif size == 1:
            folder.delete(MEMORY)  # the size was not the cause
            fix = "which cannot shrink. Use a smaller model, shorter examples or fewer averages."
        elif not config.check_split:
            fix = (
                "and with check_split=false, smaller ones might change the loss. Lower it yourself."
            )
        else:
            remember_size(folder, asked, math.ceil(size / 2))
            raise Regroup(what) from None
        raise WorkerError(f"{what}, {fix}\n{users_trace(error)}") from None
