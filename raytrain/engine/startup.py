"""What is settled and checked before a run's first step."""

from collections.abc import Callable

from torch import nn

from raytrain.config import Config
from raytrain.engine import split_check
from raytrain.engine.continuation import check_continuation
from raytrain.engine.model import Autocast
from raytrain.engine.schedule import resolve
from raytrain.engine.stream import micro_batch_count
from raytrain.engine.workbench import Workbench
from raytrain.errors import InputError
from raytrain.store.folder import Folder
from raytrain.store.record import RUN, read_record


def settle_config(
    bench: Workbench, config: Config, folder: Folder, done: int, log: Callable[[str], None]
) -> Config:
    """The settings with every default filled in, checked against the `done` steps before."""
    steps = bench.stream.steps_in(config.epochs, config.batch_size) if config.epochs else None
    if not (config.minimize or config.maximize):
        config = config.replace(minimize="val/loss" if bench.validation else "train/loss")
    elif config.metric.startswith("val/") and not bench.validation:
        raise InputError(
            f"The deciding metric is {config.metric}, but dataset('val') gave no data. "
            "Give it some, or set minimize=train/loss."
        )
    if not done:
        return resolve(config, steps)
    record = read_record(folder, RUN)
    check_continuation(folder, record, done, bench.identity, config, steps, bench.lengths)
    if record["task"]["source"] != bench.identity["source"]:
        log("Note: the task's source code has changed since this run was last trained.")
    return resolve(config, steps, Config(**record["config"]))


def check_split(
    bench: Workbench,
    model: nn.Module,
    autocast: Autocast,
    config: Config,
    log: Callable[[str], None],
) -> None:
    """Refuse to split a batch whose loss would change. If the run splits none, point it out."""
    splits = micro_batch_count(config, bench.group.size) > 1
    if not config.check_split or ("split", splits) in bench.checks_passed:
        return
    if finding := split_check.split_dependence(bench, model, autocast, config):
        message = split_check.MESSAGE.format(finding=finding)
        if splits:
            raise InputError(message)
        log(f"Warning: {message} This run does not split its training batches, so it goes on.")
    bench.checks_passed.add(("split", splits))
