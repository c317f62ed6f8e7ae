"""`fit` and `tune`. Whatever can be refused is refused before torch or Ray is loaded."""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from raytrain.config import Config, SweepConfig, overlay, split_settings, split_sweep, validate
from raytrain.errors import DivergedError, InputError, StorageError
from raytrain.places import in_job_folder
from raytrain.recipe.arguments import defaults_of, make_task
from raytrain.recipe.finding import file_being_imported
from raytrain.recipe.identity import identity_of
from raytrain.task import Task
from raytrain.watching import Callback
from raytrain.watching.rules import checked_callbacks, packed_rules

if TYPE_CHECKING:
    from raytrain.results import Run, Sweep
    from raytrain.store.folder import Folder


def fit(
    task: Task | type[Task] | str, *, callbacks: Sequence[Callback] = (), **settings: Any
) -> "Run":
    """Train `task` and return the finished run. A `name` that was used before continues.

    `task` is an instance, a class, a built-in name, "module:Class" or "file.py:Class". The
    settings are the fields of `Config`; `**{"task.width": 128}` reaches the task's constructor.
    """
    callbacks = checked_callbacks(callbacks)
    task, _, config = read_request(task, settings)

    from raytrain.output.live import showing
    from raytrain.output.log import show
    from raytrain.output.progress import RunPicture
    from raytrain.results import Run
    from raytrain.store.holder import held
    from raytrain.watching.feed import feeding, listeners_for, of_run

    rules = packed_rules(callbacks, stays_here=config.workers == 0)
    listeners = listeners_for(config, callbacks, None)
    config, folder = _locate(task, config)
    with _saying_how_to_continue(config), held(folder, show):
        done, picture = _claim(task, config, folder), RunPicture(folder.name)
        with feeding(listeners, of_run(folder, done)), showing(picture, config.progress):
            if config.workers == 0:
                from raytrain.engine.local import train_here

                train_here(task, config, folder, rules, picture)
            else:
                from raytrain.runtime.single_run import train_on_ray

                train_on_ray(task, config, folder, rules, picture)

    run = Run(folder)
    _report_on(run)
    if run.status == "diverged":
        raise DivergedError(
            f"{run.path} diverged: its gradients were not finite up to step {run.step}. Lower lr, "
            "add warm-up, or look for NaN in the data, and start again under another name."
        )
    return run


def tune(
    task: Task | type[Task] | str, *, callbacks: Sequence[Callback] = (), **settings: Any
) -> "Sweep":
    """Search for the best settings of `task`. A `name` that was used before continues.

    It takes the settings of `fit`, which every trial starts from, and those of `SweepConfig`.
    """
    callbacks = checked_callbacks(callbacks)
    settings, own = split_sweep(settings)
    validate(SweepConfig, own)
    task, given, config = read_request(task, settings)
    _, usual = split_sweep(defaults_of(task))

    from raytrain.search.sweep import run_sweep

    config, folder = _locate(task, config)
    with _saying_how_to_continue(config):
        plan = validate(SweepConfig, usual | own)
        sweep = run_sweep(task, config, plan, given, folder, callbacks)
    _report_on(sweep)
    return sweep


def _report_on(result: "Run | Sweep") -> None:
    from raytrain.report import write_hparams, write_report
    from raytrain.results import Sweep

    try:
        write_report(result)
        if isinstance(result, Sweep):
            write_hparams(result)
    except Exception as error:  # the result itself is safe, and its caller must get it
        reason = error if isinstance(error, StorageError) else repr(error)
        print(f"Warning: no report was written. {reason}", file=sys.stderr)


def _claim(task: Task, config: Config, folder: "Folder") -> int:
    """Record the run, or check that it continues the recorded one. Returns the steps done."""
    from raytrain.engine.continuation import check_continuation
    from raytrain.initial import initial_weights
    from raytrain.store.manifests import committed_steps
    from raytrain.store.provenance import provenance_of
    from raytrain.store.record import RUN, TRACKERS, claim, stored, write_record

    record, done = claim(folder, RUN), committed_steps(folder)
    if record and done:
        check_continuation(folder, record, done[0], identity_of(task), config)
        record["provenance"] = provenance_of(task, record.get("provenance"), done[0])
        write_record(folder, RUN, **record)
        return done[0]
    if config.init_from:
        initial_weights(config.init_from)  # a wrong place is refused before Ray starts
    if record:  # an attempt that saved nothing has no claim on the name, nor on its tracker runs
        folder.delete("metrics")
        folder.delete(TRACKERS)
    facts = {"config": stored(config), "lengths": {}, "provenance": provenance_of(task)}
    write_record(folder, RUN, task=identity_of(task), **facts)
    return 0


@contextlib.contextmanager
def _saying_how_to_continue(config: Config) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        name = f"name={config.name!r}"  # for a shell and for Python
        print(
            f"Interrupted. To go on from the last checkpoint, run it again with {name}",
            file=sys.stderr,
        )
        raise


def read_request(task: Any, settings: Mapping[str, Any]) -> tuple[Task, set[str], Config]:
    """The task, the names of the settings that the user gave, and the checked settings."""
    if file := file_being_imported.get():
        raise InputError(
            f"{file} starts training when it is imported. "
            'Put that call under `if __name__ == "__main__":`.'
        )
    of_run, of_task = split_settings(settings)
    # Importing the task loads torch, so a misspelt setting is looked for first.
    validate(Config, of_run, partial=True)
    task = make_task(task, of_task)
    usual, _ = split_sweep(defaults_of(task))
    try:
        validate(Config, usual, partial=True)
    except InputError as error:
        raise InputError(f"In {type(task).__name__}.defaults: {error}") from None
    return task, set(settings), validate(Config, overlay(usual, of_run))


def _locate(task: Task, config: Config) -> tuple[Config, "Folder"]:
    from raytrain.store.destinations import destination, stamped
    from raytrain.store.folder import Folder

    name = config.name or stamped(type(task).__name__.lower())
    root = destination(config.storage)
    (root / name).probe()
    if config.init_from and "://" not in config.init_from and not in_job_folder():
        config = config.replace(init_from=Folder(config.init_from).location)
    return config.replace(name=name, storage=str(root)), root / name
