"""The engine's own loop for three steps, on the head of each validation set."""

import contextlib
import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset

from raytrain.checking.traces import Trace, trace_of
from raytrain.config import DEFAULT_STEPS, Config
from raytrain.engine.data.iterables import Streamed
from raytrain.engine.data.loading import Source
from raytrain.engine.data.ray_data import is_ray_data
from raytrain.engine.loop import Training
from raytrain.engine.workbench import Workbench
from raytrain.engine.worker.group import Group
from raytrain.errors import RaytrainError
from raytrain.store.folder import Folder
from raytrain.task import Task, defines

SAVED, STEPS = 2, 3
"""It evaluates and saves after step 2. Step 3 is what a continued run must repeat."""
_VALIDATION_BATCHES = 2


@dataclass
class Rehearsal:
    """What was seen. It holds neither the model nor the data."""

    config: Config
    examples: dict[str, int]
    """The lengths of the indexed sets."""
    validated: int
    checks_passed: set[Any]
    parameters: int
    trainable: dict[str, int]
    warnings: list[str]
    traces: dict[int, Trace]
    first_parameter: "weakref.ref[nn.Parameter]"
    metrics: dict[int, dict[str, float]] = field(default_factory=dict)
    reached: set[str] = field(default_factory=set)
    optimized: set[str] = field(default_factory=set)
    outsiders: list[str] = field(default_factory=list)
    """The task's attributes that got gradients, and are no part of the model."""


def rehearse(
    task: Task,
    identity: dict[str, Any],
    config: Config,
    group: Group,
    folder: Folder,
    earlier: Rehearsal | None = None,
) -> Rehearsal:
    """From the start, or from the checkpoint that an `earlier` one left in the folder."""
    bench = _ShortBench(task, identity, config, group)
    bench.checks_passed |= earlier.checks_passed if earlier else set()
    training = Training(bench, _shortened(bench, config), folder, echo=False)
    model, initial = training.learner.model, f"{folder.path}/initial.pt"
    if not earlier:
        torch.save(model.state_dict(), initial)
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimized = {id(p) for p in training.learner.optimizer.parameters}
    seen = Rehearsal(
        training.config,
        bench.examples,
        bench.validated,
        bench.checks_passed,
        parameters=sum(p.numel() for p in model.parameters()),
        trainable={name: p.numel() for name, p in trainable.items()},
        warnings=[],
        first_parameter=weakref.ref(next(iter(trainable.values()))),
        traces={training.step: trace_of(task, model)},
        optimized={name for name, p in trainable.items() if id(p) in optimized},
    )
    hooks = [
        p.register_post_accumulate_grad_hook(lambda _, name=name: seen.reached.add(name))
        for name, p in trainable.items()
    ]
    try:
        for progress in training.run(until=STEPS):
            if progress.step == SAVED:
                training.save()
            seen.metrics[progress.step] = progress.metrics
            seen.traces[progress.step] = trace_of(task, model)
    finally:
        for hook in hooks:
            hook.remove()
        # It may be a global of the user's. A buffer that has changed its shape is reported anyway.
        with contextlib.suppress(RuntimeError):
            model.load_state_dict(torch.load(initial, mmap=True, weights_only=False))
    seen.outsiders = list(_outsiders(task, model))
    remarks = {note for note in bench.notes if not note.startswith("Warning: ")}
    said = [w.removeprefix("Warning: ") for w in training.warnings if w not in remarks]
    seen.warnings = [*said, *bench.excuses.values()]
    return seen


def _shortened(bench: Workbench, config: Config) -> Config:
    """The run keeps its length, which the schedule and the task may depend on."""
    steps = config.steps or DEFAULT_STEPS
    if config.epochs:
        steps = bench.sampler.steps_in(config.epochs, config.batch_size)
    periods = {"log_every": 1, "eval_every": SAVED, "metrics_every": None, "checkpoint_every": None}
    return config.replace(
        steps=max(steps, STEPS + 1), epochs=None, checkpoint_seconds=1e9, **periods
    )


def _outsiders(task: Task, model: nn.Module) -> Iterator[str]:
    inside = {id(p) for p in model.parameters()}
    for name, value in vars(task).items():
        held = value.parameters() if isinstance(value, nn.Module) else [value]
        if any(
            isinstance(p, nn.Parameter) and p.grad is not None and id(p) not in inside for p in held
        ):
            yield f"self.{name}"


class _ShortBench(Workbench):
    def __init__(self, task: Task, identity: dict[str, Any], config: Config, group: Group) -> None:
        self.examples: dict[str, int] = {}
        self.validated = 0
        self.excuses: dict[str, str] = {}
        self._most, self._cut = _VALIDATION_BATCHES * config.batch_size, False
        super().__init__(task, identity, config, group)
        for method in ("metrics", "evaluate") if self._cut else ():
            if defines(task, method):
                setattr(task, method, self._excused(method, config.metric))

    def _source(self, dataset: Any, name: str, config: Config) -> Source | Streamed:
        if name != "train" and is_ray_data(dataset):
            dataset = dataset.limit(self._most)
        elif name != "train" and isinstance(dataset, IterableDataset):
            dataset = _StreamHead(dataset, self._most)
        source = super()._source(dataset, name, config)
        if isinstance(source, Source):
            self.examples[name] = len(source)
            if name != "train" and len(source) > self._most:
                source = _IndexedHead(self.task, dataset, name, self._most)
        if name != "train":
            self.validated += (count := len(source.share(1, self.group)))
            self._cut |= count == self._most
        return source

    def _excused(self, method: str, metric: str) -> Callable[..., Any]:
        """Figures may need a whole set, to line predictions up with references of their own."""
        function = getattr(self.task, method)

        def excused(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except RaytrainError:
                raise
            except (ValueError, IndexError, AssertionError, RuntimeError) as error:
                self.excuses[method] = (
                    f"{method}() failed on the first {self._most} validation examples, with "
                    f"{error!r:.200}. Unless it needs the whole set, a run will fail too."
                )
                # The loop insists on the deciding metric, which may be of one named set.
                names = {metric.removeprefix("val/"), metric.split("/", 2)[-1]}
                return dict.fromkeys(names - {"loss"}, math.nan)

        return excused


class _IndexedHead(Source):
    """The dataset is not wrapped, so that it is read the way it is in a run."""

    def __init__(self, task: Task, dataset: Any, name: str, count: int) -> None:
        super().__init__(task, dataset, name)
        self._count = count

    def __len__(self) -> int:
        return self._count


class _StreamHead(IterableDataset[Any]):
    def __init__(self, stream: IterableDataset[Any], count: int) -> None:
        self._stream, self._count = stream, count

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._stream, self._count)
