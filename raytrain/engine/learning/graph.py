"""A whole step as a CUDA graph, which the host launches with one call."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from raytrain.config import Config
from raytrain.engine.data.sampler import Piece
from raytrain.engine.learning.host_effects import (
    layout,
    model_marks,
    nothing_frozen,
    refusal,
    task_marks,
)
from raytrain.engine.learning.losses import Scalar, Terms, to_floats
from raytrain.engine.learning.model import Autocast
from raytrain.engine.learning.optimizers import FusedAdamW
from raytrain.engine.learning.schedule import rate_factor
from raytrain.engine.learning.step import Learner, Outcome
from raytrain.engine.nested import map_tensors, tensors_in
from raytrain.engine.worker.blame import is_out_of_memory, users_trace
from raytrain.engine.worker.group import Group
from raytrain.engine.worker.process import no_collecting
from raytrain.task import ContrastiveTask, Task, defines

Loaded = list[tuple[Piece, Any]]


class GraphedLearner(Learner):
    """Each micro-batch is one graph, so that it can be seeded. The last one holds the update too.

    Every step is a replay. Some are first rehearsed without the graph and without an update, to
    see that both give the same losses and gradient norm.
    """

    def __init__(
        self, task: Task, model: nn.Module, autocast: Autocast, config: Config, group: Group
    ) -> None:
        if group.device.type != "cuda" or group.size > 1:
            raise refusal(f"it needs one worker on a GPU, not {group.size} x {group.device.type}.")
        super().__init__(task, model, autocast, config, group)
        if isinstance(task, ContrastiveTask) and self._share > 1:
            raise refusal("a contrastive step must be one micro-batch. Leave micro_batch_size out.")
        if defines(task, "after_step") or not isinstance(self.optimizer, FusedAdamW):
            raise refusal(
                "after_step() and a torch optimizer run on the host. Leave out after_step(), and "
                "return parameter groups from optimizer()."
            )
        self._own_update = False  # parameter groups draw nothing, and a recording cannot seed
        self._stream = torch.cuda.Stream(group.device)
        self._rate = torch.zeros((), device=group.device)
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._layouts: list[str] = []
        self._read: set[str] = set()
        self._task_marks: dict[str, Any] = {}
        self._model_marks: dict[str, Any] = {}

    def step(self, step: int, batches: Iterator[tuple[Piece, Any]]) -> Outcome:
        self._task.step = step
        loaded = [next(batches) for _ in range(self._share)]
        self._check_layouts(step, loaded)
        if not self._graphs or task_marks(self._task, self._read) != self._task_marks:
            self._record(step, loaded)
        self._replays += 1
        checking = self._replays <= 3 or self._replays.bit_count() == 1
        expected = self._rehearse(step, loaded) if checking else None

        self._rate.fill_(rate_factor(self._config, step))
        for graph, inputs, (piece, batch) in zip(self._graphs, self._inputs, loaded, strict=True):
            for target, source in zip(inputs, tensors_in(batch), strict=True):
                target.copy_(source)
            self._seed(step, piece)
            graph.replay()
        self._task.step = step + 1
        outcome = _refilled(self._outcome, iter(self._measured.clone().unbind()))
        if expected:
            self._compare(step, expected, outcome)
        return outcome

    def note_evaluation(self) -> None:
        if self._graphs and model_marks(self.model) != self._model_marks:
            self._graphs = []

    def _check_layouts(self, step: int, loaded: Loaded) -> None:
        layouts = [layout(batch) for _, batch in loaded]
        self._layouts = self._layouts or layouts
        for first, now in zip(self._layouts, layouts, strict=True):
            if first != now:
                raise refusal(
                    f"batches may differ only in the contents of their tensors, but the first was "
                    f"{first:.300} and that of step {step} is {now:.300}. Pad to a fixed size, "
                    "and leave strings and Python numbers out."
                )

    def _record(self, step: int, loaded: Loaded) -> None:
        self._graphs, self._replays = [], 0
        self._rehearse(step, loaded)  # compiles, and fills whatever caches the model keeps
        self._rehearse(step, loaded, watched=True)

        batches = [map_tensors(torch.clone, batch) for _, batch in loaded]
        self._inputs = [tensors_in(batch) for batch in batches]
        pool = torch.cuda.graph_pool_handle()
        terms: list[tuple[int, Terms]] = []
        for (piece, _), batch in zip(loaded, batches, strict=True):
            graph = torch.cuda.CUDAGraph()
            # Other threads go on using CUDA meanwhile, to pin batches.
            capture = torch.cuda.graph(graph, pool, self._stream, "thread_local")
            with _explained(), no_collecting(), capture:  # freeing a graph would break it
                if not terms:
                    self.buffers.remember()
                terms.append((piece.number, self._accumulate(piece, batch, last=True)))
                if len(terms) == len(loaded):
                    self._outcome = Outcome(terms, self._update(step, terms, self._rate))
                    on_device = filter(torch.is_tensor, _scalars(self._outcome))
                    self._measured = torch.stack([value.double() for value in on_device])
            self._graphs.append(graph)
        self._task.step = step
        self._task_marks = task_marks(self._task, self._read)
        self._model_marks = model_marks(self.model)

    def _rehearse(self, step: int, loaded: Loaded, watched: bool = False) -> Outcome:
        """On the recording's stream, to which autograd ties whatever outlives a pass."""
        working = torch.cuda.current_stream()
        self._stream.wait_stream(working)
        with torch.cuda.stream(self._stream):
            self.buffers.remember()
            terms = []
            for piece, batch in loaded:
                self._seed(step, piece)
                with self._watched() if watched else contextlib.nullcontext():
                    own = map_tensors(torch.clone, batch)
                    terms.append((piece.number, self._accumulate(piece, own, last=True)))
            with torch.no_grad():
                norm = self._norm(self._gradients(), self._total_weight(terms))
                self.buffers.restore()
            self.model.zero_grad()
        working.wait_stream(self._stream)
        return Outcome(terms, norm)

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._config.compile == "both":  # compiled code would not show what it reads
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            read = stack.enter_context(nothing_frozen(self._task, self.model))
            stack.enter_context(_no_waiting())
            yield
        self._read |= read

    def _compare(self, step: int, expected: Outcome, outcome: Outcome) -> None:
        # Kernels that add in no fixed order differ a little from run to run.
        tolerance = 1e-3 if self._config.precision == "fp32" else 2e-2
        pairs = zip(*(to_floats(_scalars(o)) for o in (expected, outcome)), strict=True)
        for wanted, found in pairs:
            close = math.isclose(wanted, found, rel_tol=tolerance, abs_tol=1e-6)
            if not close and (math.isfinite(wanted) or math.isfinite(found)):
                raise refusal(
                    f"at step {step} a loss or the gradient's norm is {found:.6g} in the graph and "
                    f"{wanted:.6g} without it. Look in loss() for something that changes on the "
                    "host from step to step, such as a counter, a clock or a generator."
                )


def _scalars(outcome: Outcome) -> list[Any]:
    of_terms = [value for _, t in outcome.terms for value in (*t.means.values(), t.weight)]
    return [*of_terms, math.nan if outcome.norm is None else outcome.norm]


def _refilled(outcome: Outcome, values: Iterator[torch.Tensor]) -> Outcome:
    """`outcome` with other tensors, which come in the order of `_scalars`."""

    def fill(value: Any) -> Scalar:
        return next(values) if isinstance(value, torch.Tensor) else value

    terms = [
        (number, Terms({key: fill(mean) for key, mean in t.means.items()}, fill(t.weight)))
        for number, t in outcome.terms
    ]
    return Outcome(terms, fill(outcome.norm))


@contextlib.contextmanager
def _no_waiting() -> Iterator[None]:
    """Stops at the very line that waits for the GPU. A recording would only fail at its end."""
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        with _explained():
            yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise refusal(
            f"loss() waits for the GPU, or copies from the host.\n{users_trace(error)}\n"
            "Do without .item(), `if tensor`, boolean indexing and tensors made on the CPU."
        ) from None
