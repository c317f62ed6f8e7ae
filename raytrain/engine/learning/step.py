"""One optimizer step: the gradient of the whole batch's weighted mean, then the update."""

import contextlib
import inspect
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from raytrain.config import Config
from raytrain.engine.data.sampler import Piece, micro_batch_count
from raytrain.engine.learning.averages import Averages
from raytrain.engine.learning.flat import Buffers
from raytrain.engine.learning.losses import Scalar, Terms, read_terms
from raytrain.engine.learning.model import Autocast
from raytrain.engine.learning.optimizers import build_optimizer
from raytrain.engine.learning.schedule import rate_factor
from raytrain.engine.worker.group import Group
from raytrain.errors import InputError
from raytrain.seeds import derive, seed_all
from raytrain.task import Task, defines


class Outcome(NamedTuple):
    """What a step measured. Nothing in it has been read from the device yet."""

    terms: list[tuple[int, Terms]]
    """This rank's micro-batches, by number."""
    norm: Scalar | None
    """The gradient's norm before clipping, or None if the loss reached no parameter."""


def _is_one(value: Scalar) -> bool:
    """Known to be 1 without asking the device."""
    return not isinstance(value, torch.Tensor) and value == 1


class Objective(nn.Module):
    """What DDP wraps, so that the task can call any method of its model, any number of times."""

    def __init__(self, task: Task, model: nn.Module, config: Config, autocast: Autocast) -> None:
        super().__init__()
        self.model = model
        self._loss = torch.compile(task.loss) if config.compile in (True, "both") else task.loss
        self._autocast, self._batch_size = autocast, config.batch_size
        self.tally: nn.Parameter | None = None
        self.terms: Terms

    def forward(self, batch: Any, examples: int) -> Any:
        total: Any = 0.0
        share: Scalar = 0.0
        if examples:
            with self._autocast():
                output = self._loss(self.model, batch)
            terms = read_terms(output, examples)
            self.terms = terms.detached()
            total, share = terms.means["loss"], terms.weight / self._batch_size
            if not _is_one(share):
                total = total * share
        return total if self.tally is None else total + self.tally * share


class Learner:
    """The model with its optimizer and averages."""

    objective = Objective

    def __init__(
        self, task: Task, model: nn.Module, autocast: Autocast, config: Config, group: Group
    ) -> None:
        self.model, self.autocast = model, autocast
        self._task, self._config, self._group = task, config, group
        self._trainable = [p for p in model.parameters() if p.requires_grad]
        self._after_step = defines(task, "after_step")
        self._own_update = self._after_step or defines(task, "optimizer")
        self._share = len(range(group.rank, micro_batch_count(config, group.size), group.size))
        self._objective = self.objective(task, model, config, autocast)
        self._ddp = self._distribute() if group.size > 1 else None
        self._forward = self._ddp or self._objective.forward
        self.optimizer = build_optimizer(task, model, config)
        self.buffers = Buffers(model, group)
        with torch.no_grad():
            self.buffers.settle(torch.tensor(True, device=group.device))
        self.averages = Averages(model, config.decays, group.device)

    def step(self, step: int, batches: Iterator[tuple[Piece, Any]]) -> Outcome:
        self._task.step = step
        self.buffers.remember()
        terms = []
        for piece, batch, last in self._micro_batches(batches):
            self._seed(step, piece)
            terms.append((piece.number, self._accumulate(piece, batch, last)))
        if not self._share:  # more workers than micro-batches: it still takes part in the reduction
            self._forward(None, 0).backward()
        return Outcome(terms, self._update(step, terms, rate_factor(self._config, step)))

    def note_evaluation(self) -> None:
        """The task has had the model in its hands, and may have changed more than its weights."""

    def check_unchanged(self) -> None:
        known = {id(p) for p in self._trainable}
        for name, p in self.model.named_parameters():
            if p.requires_grad and id(p) not in known:
                raise InputError(
                    f"{name} became trainable during the run, so it is neither optimized nor "
                    "shared between workers. Make it trainable in model(), and detach what it "
                    "computes in loss() for as long as it should stay still."
                )

    def _distribute(self) -> DistributedDataParallel:
        # The step's total weight travels as this parameter's gradient, in the same reduction as
        # the others. Both are averaged over ranks, so their ratio is the whole batch's mean.
        dtype = torch.float64 if self._trainable[0].dtype == torch.float64 else torch.float32
        self._objective.tally = nn.Parameter(
            torch.zeros((), dtype=dtype, device=self._group.device)
        )
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        leave_buffers: dict[str, Any] = {
            "forward_sync_buffers" if renamed else "broadcast_buffers": False
        }
        # Looking for unused parameters also stops DDP from rebuilding its buckets after the first
        # step, which would change the order of sums between a resumed run and an unbroken one.
        return DistributedDataParallel(
            self._objective,
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
            **leave_buffers,
        )

    def _micro_batches(
        self, batches: Iterator[tuple[Piece, Any]]
    ) -> Iterator[tuple[Piece, Any, bool]]:
        """This rank's share of the next step, each with whether it is the last."""
        left = self._share
        while left:
            piece, batch = next(batches)
            left = left - 1 if piece.left is None else piece.left
            yield piece, batch, not left

    def _seed(self, step: int, piece: Piece) -> None:
        seed_all(derive(self._config.seed, "model", step, piece.number), self._group.device)

    def _accumulate(self, piece: Piece, batch: Any, last: bool) -> Terms:
        # Gradients are reduced once a step, during the last backward pass.
        with self._ddp.no_sync() if self._ddp and not last else contextlib.nullcontext():
            total = self._forward(batch, len(piece.indices))
            whole_step = len(piece.indices) == self._config.batch_size
            self._backward(total, self._objective.terms.weight, whole_step)
        return self._objective.terms

    def _backward(self, total: Any, weight: Scalar, whole_step: bool) -> None:
        if not (isinstance(total, torch.Tensor) and total.requires_grad):
            return
        # A whole step of weight 0 is skipped, whatever its gradient.
        alone = whole_step and self._group.size == 1
        if alone or (not isinstance(weight, torch.Tensor) and weight > 0):
            total.backward()
            return
        # A mean over nothing is NaN, and so is its gradient, even times a weight of 0.
        keep = torch.as_tensor(weight, device=total.device) > 0
        hooks = [
            p.register_hook(lambda gradient: None if gradient is None else gradient.where(keep, 0))
            for p in self._trainable
            if p.requires_grad
        ]
        total.backward()
        for hook in hooks:
            hook.remove()

    def _total_weight(self, terms: list[tuple[int, Terms]]) -> Any:
        """Per example of the batch, in the scale of the gradients."""
        if (tally := self._objective.tally) is None:
            return sum(t.weight for _, t in terms) / self._config.batch_size
        weight, tally.grad = tally.grad, None
        return weight

    def _gradients(self) -> list[torch.Tensor]:
        return [g for p in self.optimizer.parameters if (g := p.grad) is not None]

    def _norm(self, gradients: list[torch.Tensor], weight: Scalar) -> torch.Tensor | None:
        if not gradients:
            return None
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        return norm if _is_one(weight) else norm / weight

    @torch.no_grad()
    def _update(self, step: int, terms: list[tuple[int, Terms]], rate: Scalar) -> Scalar | None:
        config, device = self._config, self._group.device
        gradients, weight = self._gradients(), self._total_weight(terms)
        if (norm := self._norm(gradients, weight)) is not None:
            finite = norm < math.inf
            divisor = weight  # dividing by the weight and clipping are one pass
            if config.clip_norm is not None:
                excess = (norm + 1e-6).div_(config.clip_norm).clamp_(min=1)
                divisor = excess if _is_one(weight) else excess * weight
            if not _is_one(divisor):
                torch._foreach_div_(gradients, divisor)
            if self._own_update:  # what they draw must be the same on every rank
                seed_all(derive(config.seed, "update", step), device)
            self.optimizer.step(rate, finite)
        else:
            finite = torch.zeros((), dtype=torch.bool, device=device)
        self.buffers.settle(finite)
        self._task.step = step + 1
        if self._after_step and finite.item():
            self._task.after_step(self.model)
        self.averages.update(finite)
        for p in self._trainable:
            p.grad = None
        return norm
