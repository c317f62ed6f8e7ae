"""A step whose loss sees the whole batch, however the batch is split.

It is gradient caching (Gao et al. 2021): encode every micro-batch, back-propagate the loss as far
as the encodings, and carry that gradient through each micro-batch's encoder in turn.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from raytrain.config import Config
from raytrain.engine.data.sampler import Piece
from raytrain.engine.learning.encodings import (
    Encoded,
    count_of,
    exchange,
    join,
    read_encoded,
    unpadded,
)
from raytrain.engine.learning.flat import Buffers
from raytrain.engine.learning.losses import Terms, read_terms
from raytrain.engine.learning.model import Autocast
from raytrain.engine.learning.schedule import rate_factor
from raytrain.engine.learning.step import Learner, Objective, Outcome
from raytrain.engine.nested import map_tensors
from raytrain.engine.task_state import state_kept
from raytrain.engine.worker.group import Group
from raytrain.errors import InputError
from raytrain.seeds import derive, seed_all
from raytrain.task import ContrastiveTask, changes_in_training

_REPLAY_TOLERANCE = 0.01  # above what half precision and unordered sums do, and below dropout


class _Reduction(Objective):
    """Only the step's last backward pass goes through DDP, which then reduces all before it."""

    def forward(self, total: Any, examples: int) -> Any:
        return total if self.tally is None else total + self.tally


class _Pass(NamedTuple):
    piece: Piece
    batch: Any
    encoded: Encoded


class ContrastiveLearner(Learner):
    objective = _Reduction

    def __init__(
        self,
        task: ContrastiveTask,
        model: nn.Module,
        autocast: Autocast,
        config: Config,
        group: Group,
    ) -> None:
        super().__init__(task, model, autocast, config, group)
        self._contrast = task.contrast
        self._encoder = torch.compile(task.encode) if config.compile else task.encode
        self._after_first_passes = Buffers(model, group)
        self._weight: Any = 1.0
        self._replay_checked = False

    def step(self, step: int, batches: Iterator[tuple[Piece, Any]]) -> Outcome:
        self._task.step = step
        self.buffers.remember()
        replays_state = self._share > 1 and changes_in_training(self._task)
        state = copy.deepcopy(self._task.state_dict()) if replays_state else {}
        passes = [self._first_pass(step, *loaded) for loaded in self._micro_batches(batches)]
        terms, gradients = self._contrasted(step, passes)

        # The last micro-batch still has its graph, and only the others are encoded again.
        earlier = passes[:-1]
        if not passes:  # more workers than micro-batches: it still takes part in the reduction
            self._carry_back({}, {}, final=True)
        for last in passes[-1:]:
            self._carry_back(last.encoded, gradients[last.piece.number], final=not earlier)
        if earlier:
            with self._replaying(state):
                for one in earlier:
                    encoded = self._second_pass(step, one)
                    self._carry_back(encoded, gradients[one.piece.number], one is earlier[-1])
            self._replay_checked = True
        reported = [] if self._group.rank else [(0, terms)]
        return Outcome(reported, self._update(step, reported, rate_factor(self._config, step)))

    def _encode(self, step: int, piece: Piece, batch: Any) -> Encoded:
        self._seed(step, piece)
        with self.autocast():
            return read_encoded(self._encoder(self.model, batch), len(piece.indices))

    def _first_pass(self, step: int, piece: Piece, batch: Any, last: bool) -> _Pass:
        if last:
            return _Pass(piece, None, self._encode(step, piece, batch))
        # With gradients on, so that both passes take the same kernels and so the same dropout.
        encoded = self._encode(step, piece, map_tensors(torch.clone, batch))
        cut = {k: v.detach().clone().requires_grad_(v.requires_grad) for k, v in encoded.items()}
        return _Pass(piece, batch, cut)

    def _second_pass(self, step: int, first: _Pass) -> Encoded:
        encoded = self._encode(step, first.piece, first.batch)
        for name, before in () if self._replay_checked else first.encoded.items():
            if _differ(before, encoded[name]):
                raise InputError(
                    f"encode() gave another {name!r} when it was run again on the same batch, so "
                    "its gradient would be wrong. Draw its noise from the global generators of "
                    "torch, NumPy or Python, or set micro_batch_size to a worker's whole share."
                )
        return encoded

    def _contrasted(self, step: int, passes: list[_Pass]) -> tuple[Terms, dict[int, Encoded]]:
        """The whole batch's loss, and its gradient at each micro-batch's encodings."""
        group = self._group
        parts = exchange({one.piece.number: one.encoded for one in passes}, group)
        with torch.no_grad():
            whole = join(list(parts.values()))
        for name, leaf in whole.items():
            leaf.requires_grad_(any(part[name].requires_grad for part in parts.values()))

        seed_all(derive(self._config.seed, "contrast", step), group.device)
        with self.autocast():
            # Copies, which the task may change in place.
            output = self._contrast(self.model, {k: v.clone() for k, v in whole.items()})
        terms = read_terms(output, self._config.batch_size)
        total, self._weight = terms.means["loss"], (terms.weight > 0) * 1.0
        if isinstance(total, torch.Tensor) and total.requires_grad:
            total.backward()

        # DDP averages over ranks. That suits what `contrast` gave its own parameters, which is
        # the same everywhere, but the gradients of the ranks' encodings must add up.
        scaled = {k: v.grad * group.size for k, v in whole.items() if v.grad is not None}
        gradients, end = {}, 0
        for number, part in parts.items():
            begin, end = end, end + count_of(part)
            gradients[number] = {k: unpadded(v[begin:end], part[k]) for k, v in scaled.items()}
        return terms.detached(), gradients

    def _carry_back(self, encoded: Encoded, gradients: Encoded, final: bool) -> None:
        total: Any = sum(
            (encoded[name] * gradient).sum()
            for name, gradient in gradients.items()
            if encoded[name].requires_grad
        )
        if final:
            total = self._forward(total, 0)
        if isinstance(total, torch.Tensor):
            total.backward()

    @contextlib.contextmanager
    def _replaying(self, state: dict[str, Any]) -> Iterator[None]:
        """The second passes see the buffers and `state` that the first saw, and leave no trace."""
        self._after_first_passes.remember()
        self.buffers.restore()
        changes = changes_in_training(self._task)
        with state_kept(self._task) if changes else contextlib.nullcontext():
            if state:
                self._task.load_state_dict(state)
            yield
        self._after_first_passes.restore()

    def _total_weight(self, terms: list[tuple[int, Terms]]) -> Any:
        if self._objective.tally is not None:
            self._objective.tally.grad = None
        return self._weight


@torch.no_grad()
def _differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape:
        return True
    first, second = (t.double().nan_to_num(0, 0, 0) for t in (first, second))
    return bool((first - second).norm() > _REPLAY_TOLERANCE * first.norm())
