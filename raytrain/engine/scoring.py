"""Running a stored run's weights over a split of data."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from raytrain.config import Config
from raytrain.engine.data.frozen import Frozen
from raytrain.engine.data.loading import Source
from raytrain.engine.data.sketches import SEED_THE_SPLIT, other_sets
from raytrain.engine.evaluation import Evaluator
from raytrain.engine.learning.averages import Averages
from raytrain.engine.learning.flat import Buffers
from raytrain.engine.learning.model import (
    Autocast,
    autocast_for,
    build_model,
    float32_products,
    load_into,
)
from raytrain.engine.workbench import Bench
from raytrain.engine.worker.group import Group
from raytrain.engine.worker.process import torch_settings
from raytrain.errors import InputError
from raytrain.output.log import show
from raytrain.recipe.identity import identity_of
from raytrain.results import Run
from raytrain.store.folder import Folder
from raytrain.store.record import RUN, read_record
from raytrain.task import Task


class Request(NamedTuple):
    location: str
    split: str
    predictions: bool
    """Whether they are wanted, in place of the metrics."""


@dataclasses.dataclass
class _Stored:
    model: nn.Module
    autocast: Autocast
    buffers: Buffers
    averages: Averages


def score(task: Task, config: Config, request: Request, group: Group) -> Any:
    """On rank 0, the metrics or a row for each example, as plain values and NumPy arrays."""
    with torch_settings(config, group.device):
        bench = Bench(task, config, group)
        model = stored_model(bench, config, Run(Folder(request.location)), request.split)
        config, group.pulse.phase = task.config, "evaluating"
        if not bench.validation:
            raise InputError(f"dataset({request.split!r}) gave no data. Choose another split.")

        no_averages = Averages(model, [], group.device)
        stored = _Stored(
            model, autocast_for(config, group.device), Buffers(model, group), no_averages
        )
        evaluator = Evaluator(bench, stored, config)
        with float32_products(config, group.device):
            return _rows(evaluator.predictions()) if request.predictions else evaluator.run()[None]


def stored_model(bench: Bench, config: Config, run: Run, split: str | None = None) -> nn.Module:
    """The model with the run's best weights. The task gets its state, and the bench that split."""
    task, device = bench.task, bench.group.device
    state, usual = run.task_state(device), {}
    if task.constant_state:
        task.load_state_dict(state)
    else:  # as in training, since model() may use what dataset() has found out
        usual = {"train": bench.dataset("train", config), **bench.sets("val", config)}
    if split:
        bench.load_sets(split, config)
        _refuse_a_usual_set(bench, split, usual)
        _point_out_another_split(bench, run, usual)
    task.config = config
    with _no_warnings():
        model, precision = build_model(task, config, device)
    task.config = config.replace(precision=precision)
    load_into(model, run.weights(), run.path)
    task.load_state_dict(state)
    task.step = run.best_step or 0
    return model


@contextlib.contextmanager
def _no_warnings() -> Iterator[None]:
    """Such as transformers' that a head is untrained, just before the trained one is loaded."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)


def _refuse_a_usual_set(bench: Bench, split: str, usual: Mapping[str, Any]) -> None:
    for source in bench.validation if split not in ("train", "val") else ():
        for name, dataset in usual.items():
            if isinstance(source, Source) and _same(source.dataset, dataset):
                name = name.partition("/")[0]
                raise InputError(
                    f"dataset({split!r}) gave the same examples as dataset({name!r}). Add that "
                    f"split to the task, or set split={name}."
                )


def _point_out_another_split(bench: Bench, run: Run, usual: Mapping[str, Any]) -> None:
    if bench.group.rank or identity_of(bench.task)["settings"] != run.task_settings:
        return
    stored = read_record(run.folder, RUN).get("sketches", {})
    loaded = {**usual, **{source.name: source.dataset for source in bench.validation}}
    for name in other_sets(
        stored, bench.sketches_of({n: loaded[n] for n in stored.keys() & loaded})
    ):
        show(
            f"Warning: the examples in {name} are not those that the run had, so a set may now "
            f"hold some that it trained on. {SEED_THE_SPLIT}\n"
        )


def _same(first: Any, second: Any) -> bool:
    if not hasattr(second, "__getitem__") or len(first) != len(second):
        return False
    with torch.random.fork_rng([]):
        ours = Frozen([first[0], first[len(first) - 1]])
    return ours.digest() == Frozen([second[0], second[len(first) - 1]]).digest()


def _rows(by_set: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    rows = []
    for name, outputs in by_set.items():
        where = {"set": name.partition("/")[2]} if "/" in name else {}
        for index, output in enumerate(map(_plain, outputs)):
            columns = output if isinstance(output, dict) else {"prediction": output}
            rows.append({**where, "index": index, **columns})
    return rows


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if type(value) is np.ndarray and value.ndim and value.dtype.kind in "biuf":
        return value  # as a list it would take eight times the memory
    if hasattr(value, "tolist"):
        return value.tolist()
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, str):  # a file's name need not be valid UTF-8
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, int | float | None):
        return value
    raise InputError(
        f"predict() gave a {type(value).__name__}, which cannot be written. Give numbers, strings "
        "and tensors, in lists and dicts."
    )
