"""What is settled and checked before a run's first step."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from torch import nn

from raytrain.config import Config
from raytrain.engine import split_check
from raytrain.engine.continuation import check_continuation
from raytrain.engine.data.sampler import Sampler, cut, micro_batch_count
from raytrain.engine.evaluation import Evaluator
from raytrain.engine.learning.model import Autocast, load_into
from raytrain.engine.learning.optimizers import parameter_groups
from raytrain.engine.learning.schedule import resolve
from raytrain.engine.state import contents
from raytrain.engine.task_state import TaskSnapshot
from raytrain.engine.workbench import Workbench
from raytrain.engine.worker.group import Group
from raytrain.errors import InputError, StorageError
from raytrain.initial import completed, initial_weights
from raytrain.store.checkpoints import read_newest
from raytrain.store.folder import Folder
from raytrain.store.manifests import Manifest
from raytrain.store.record import RUN, read_record
from raytrain.task import ContrastiveTask, Task, defines

_MOST_IDLE_SHARE = 0.2


def find_checkpoint(
    folder: Folder, group: Group, warn: Callable[[str], None]
) -> tuple[Manifest | None, dict[str, Any]]:
    manifest, parts = read_newest(folder, warn, group.device) or (None, {})
    steps = group.gather(manifest["step"] if manifest else 0)
    if len(set(steps)) > 1:
        raise StorageError(f"The workers see different checkpoints in {folder}: steps {steps}.")
    return manifest, parts


def load_initial_weights(
    task: Task, model: nn.Module, location: str, log: Callable[[str], None]
) -> None:
    initial = initial_weights(location)()
    own, theirs = task.state_dict() if task.constant_state else {}, initial.task_state
    shared = (key for key in own if key in theirs and not str(key).startswith("_"))
    if changed := [key for key in shared if contents(own[key]) != contents(theirs[key])]:
        raise InputError(
            f"The weights from {initial.source} belong with that run's {' and '.join(changed)}, "
            "and this data gives others, for which they would mean something else. To take them "
            "even so, start from the file that `raytrain export` writes."
        )
    weights, kept = completed(initial, model)
    load_into(model, weights, initial.source)
    log(f"The initial weights are from {initial.source}.")
    if kept:
        log(f"{len(kept)} that it lacks, such as {min(kept)}, stay as model() made them.")


def announce(
    bench: Workbench,
    config: Config,
    folder: Folder,
    step: int,
    log: Callable[[str], None],
    warn: Callable[[str], None],
) -> None:
    workers = bench.group.size
    paths = {
        False: "",
        True: ", compiled",
        "graph": ", as a CUDA graph",
        "both": ", compiled and as a CUDA graph",
    }
    log(
        f"{f'Continuing from step {step}' if step else 'Starting'}: {config.steps} steps of "
        f"{config.batch_size} examples, {workers} x {bench.group.device.type}, "
        f"{config.precision}{paths[config.compile]}, in {folder}"
    )
    for note in bench.notes:
        warn(note)
    parts = cut(np.arange(config.batch_size), config.micro_batch_size, workers)
    busiest = sum(map(len, parts[::workers]))
    if (idle := 1 - config.batch_size / (busiest * workers)) > _MOST_IDLE_SHARE:
        warn(
            f"Warning: {workers} workers share {len(parts)} micro-batches a step, which leaves "
            f"them idle {idle:.0%} of the time. Make batch_size a multiple of workers times "
            "micro_batch_size."
        )


def check_optimizer(
    bench: Workbench,
    model: nn.Module,
    config: Config,
    searched: Collection[str],
    warn: Callable[[str], None],
) -> None:
    """A task's own optimizer must heed the rate and the decay that are given or searched."""
    task = bench.task
    if not defines(task, "optimizer"):
        return

    def follows(name: str) -> bool:
        snapshot, seen = TaskSnapshot(task), []
        for value in (getattr(config, name), getattr(config, name) + 0.5):
            task.config = config.replace(**{name: value})
            groups = parameter_groups(task, model, task.config)
            seen.append([float(group.get(name, 0)) for group in groups])
        snapshot.restore()
        return seen[0] != seen[1]

    for name in {"lr", "weight_decay"} - bench.checks_passed:
        usual = task.defaults.get(name, Config.model_fields[name].default)
        if name not in searched and getattr(config, name) == usual:
            continue
        if not follows(name):
            message = (
                f"The task's optimizer() is the same whatever config.{name} is, so "
                f"{'searching' if name in searched else 'setting'} {name} does nothing to it. "
                f"Use config.{name} there, or leave {name} out."
            )
            if name == "lr":
                raise InputError(message)
            warn(f"Warning: {message}")  # loss() may be what uses it
        bench.checks_passed.add(name)


def check_metric(bench: Workbench, evaluator: Evaluator, config: Config) -> None:
    if config.metric.startswith("val/") and config.metric not in bench.checks_passed:
        snapshot = TaskSnapshot(bench.task)  # a warm worker checks once, so it must leave no trace
        evaluator.check_metric()
        snapshot.restore()
        bench.checks_passed.add(config.metric)


def settle_config(
    bench: Workbench, config: Config, folder: Folder, done: int, log: Callable[[str], None]
) -> Config:
    """The settings with every default filled in, checked against the `done` steps before."""
    steps = bench.sampler.steps_in(config.epochs, config.batch_size) if config.epochs else None
    if not (config.minimize or config.maximize):
        config = config.replace(minimize="val/loss" if bench.validation else "train/loss")
    elif config.metric.startswith("val/") and not bench.validation:
        raise InputError(
            f"The deciding metric is {config.metric}, but dataset('val') gave no data. "
            "Give it some (for a built-in task, a val file or folder beside train), or set "
            "minimize=train/loss."
        )
    if not done:
        return resolve(config, steps)
    record = read_record(folder, RUN)
    check_continuation(
        folder, record, done, bench.identity, config, steps, bench.differences_from(record)
    )
    if record["task"]["source"] != bench.identity["source"]:
        log("Note: the task's source code has changed since this run was last trained.")
    elif record.get("split_checked"):  # it takes ten backward passes, which a restart should not
        bench.checks_passed.add("split")
    return resolve(config, steps, Config(**record["config"]))


def check_split(
    bench: Workbench,
    model: nn.Module,
    autocast: Autocast,
    config: Config,
    log: Callable[[str], None],
) -> None:
    """Refuse to split a batch whose loss would change. If the run splits none, point it out."""
    most = config.workers[1] if isinstance(config.workers, tuple) else bench.group.size
    by_length = isinstance(bench.sampler, Sampler) and bench.sampler.cuts_freely(config)
    splits = by_length or micro_batch_count(config, most) > 1
    if not config.check_split or {"split", ("split", splits)} & bench.checks_passed:
        return
    if finding := split_check.split_dependence(bench, model, autocast, config):
        contrastive = isinstance(bench.task, ContrastiveTask)
        template = split_check.CONTRASTIVE_MESSAGE if contrastive else split_check.MESSAGE
        message = template.format(finding=finding)
        if splits:
            raise InputError(message)
        log(f"Warning: {message} This run does not split its training batches, so it goes on.")
    bench.checks_passed.add(("split", splits) if finding else "split")
