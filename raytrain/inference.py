"""`restore`, `evaluate` and `predict`: using a stored run's best weights."""

import os
from collections.abc import Mapping
from typing import Any

from raytrain.config import Config, overlay, split_settings, validate
from raytrain.errors import InputError
from raytrain.options import PLACEMENT, Predicting, Restoring, Scoring, read_options
from raytrain.output.log import show
from raytrain.recipe.finding import BUILT_IN
from raytrain.recipe.identity import stored_task
from raytrain.recipe.source import source_hash
from raytrain.results import Run, Sweep, best_run
from raytrain.store.destinations import destination, refuse_if_there, stamped
from raytrain.tables.predictions import WRITERS, write_rows
from raytrain.task import Task, defines

RunLike = Run | Sweep | str | os.PathLike[str]
TaskLike = Task | type[Task] | str | None


def restore(run: RunLike, task: TaskLike = None, **settings: Any) -> tuple[Any, Any]:
    """A run's task and its model, with the best weights and in eval mode, in this process.

    The arguments are as for `evaluate`.
    """
    found, (_, settings) = best_run(run), read_options(Restoring, settings)
    task, config = _prepare(found, task, settings | {"workers": 0})

    from raytrain import seeds
    from raytrain.engine.scoring import stored_model
    from raytrain.engine.workbench import Bench
    from raytrain.engine.worker.group import Group
    from raytrain.engine.worker.process import local_device

    with seeds.preserved(device := local_device(config)):
        return task, stored_model(Bench(task, config, Group(device)), config, found).eval()


def evaluate(
    run: RunLike, task: TaskLike = None, split: str = "test", **settings: Any
) -> dict[str, float]:
    """The loss and metrics of a run, or of a sweep's winner, on `dataset(split)`.

    `task` is needed only if the run's own cannot be found again. `**{"task.data": ...}` changes
    its settings, and the others say where to run.
    """
    _, settings = read_options(Scoring, settings | {"split": split})
    found = best_run(run)
    return _score(found, *_prepare(found, task, settings), split, predictions=False)


def predict(
    run: RunLike,
    task: TaskLike = None,
    split: str = "test",
    out: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> str:
    """Write a row for each example, in the data's order, and return where. Else as `evaluate`.

    `out` is a new .parquet, .jsonl or .csv file, by default in the run's folder.
    """
    asked, settings = read_options(Predicting, settings | {"split": split, "out": out})
    found, name = best_run(run), stamped(split)
    file = destination(asked.out) if asked.out else found.folder / f"predictions/{name}.parquet"
    kind = os.path.splitext(file.name)[1].lower()
    if kind not in WRITERS:
        raise InputError(f"out={file} must end in .parquet, .jsonl or .csv.")
    refuse_if_there(file)
    task, config = _prepare(found, task, settings)
    if not (defines(task, "predict") or defines(task, "evaluate")):
        raise InputError(f"{type(task).__name__} needs a predict() method for this.")
    file.parent.write(f".{name}")  # fail now, not after the work
    file.parent.delete(f".{name}")
    write_rows(_score(found, task, config, split, predictions=True), file, kind)
    return str(file)


def _prepare(run: Run, task: TaskLike, settings: Mapping[str, Any]) -> tuple[Task, Config]:
    of_run, of_task = split_settings(settings)
    # The run may have trained on quite another machine.
    anew = dict.fromkeys(PLACEMENT) | {"compile": False, "ema_decay": None}
    if run.config.precision == "bf16":
        anew["precision"] = "auto"
    config = validate(Config, overlay(dict(run.config), anew, of_run))
    task, before = stored_task(run.task_identity, task, of_task), run.task_identity
    is_its_own = type(task).__name__ == before["class"] and before.get("reference") not in BUILT_IN
    if is_its_own and source_hash(type(task)) != before["source"]:
        show("Note: the task's source code has changed since this run was trained.\n")
    return task, config


def _score(run: Run, task: Task, config: Config, split: str, predictions: bool) -> Any:
    from raytrain.engine.scoring import Request, score

    request = Request(run.folder.location, split, predictions)
    if config.workers == 0:
        from raytrain.engine.worker.group import Group
        from raytrain.engine.worker.process import local_device

        return score(task, config, request, Group(local_device(config)))

    from raytrain.runtime.scoring import score_on_ray

    return score_on_ray(task, config, request)
