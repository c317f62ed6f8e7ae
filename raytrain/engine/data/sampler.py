"""Which examples each step and each micro-batch holds: a function of the seed and the step."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from raytrain.config import Config
from raytrain.engine.data.by_length import cheapest_cuts, deal
from raytrain.engine.data.shuffle import shuffled
from raytrain.errors import InputError
from raytrain.seeds import derive, seed_all
from raytrain.task import ContrastiveTask, Task, defines


class Piece(NamedTuple):
    """One forward pass's examples. `number` counts over all workers, and addresses its noise."""

    step: int
    number: int
    indices: np.ndarray
    left: int | None = None
    """How many more this rank has in the step, where that differs from one step to the next."""


def cut(indices: np.ndarray, micro_batch_size: int | None, workers: int) -> list[np.ndarray]:
    """A step's micro-batches. With a set size, they do not depend on the number of workers."""
    if micro_batch_size:
        return [indices[i : i + micro_batch_size] for i in range(0, len(indices), micro_batch_size)]
    return np.array_split(indices, min(workers, len(indices))) if workers > 1 else [indices]


def micro_batch_count(config: Config, workers: int) -> int:
    return len(cut(np.arange(config.batch_size), config.micro_batch_size, workers))


def largest_micro_batch(config: Config, workers: int) -> int:
    return min(config.batch_size, config.micro_batch_size or math.ceil(config.batch_size / workers))


def in_batches(step: int, examples: int, batch_size: int, rank: int, workers: int) -> list[Piece]:
    """One rank's batches of a whole set: contiguous, so that rank order is the set's order."""
    count = math.ceil(examples / batch_size)
    first, last = (math.ceil(count * r / workers) for r in (rank, rank + 1))
    return [
        Piece(step, n, np.arange(n * batch_size, min(examples, (n + 1) * batch_size)))
        for n in range(first, last)
    ]


class Sampler:
    """One epoch's order after another. Step s takes positions s·B to (s+1)·B."""

    def __init__(self, task: Task, dataset: Any, seed: int, lengths: np.ndarray | None) -> None:
        self._task, self._dataset, self._seed, self._lengths = task, dataset, seed, lengths
        self._own_order = defines(task, "order")
        self._order_sizes: dict[int, int] = {}
        self.holds_shuffle = False

    def steps_in(self, epochs: float, batch_size: int) -> int:
        whole, part = divmod(epochs, 1)
        examples = 0
        for epoch in range(int(whole)):
            examples += self._epoch_length(epoch, examples // batch_size)
        if part:
            examples += round(part * self._epoch_length(int(whole), examples // batch_size))
        return max(1, math.ceil(examples / batch_size))

    def batches(self, start: int, batch_size: int) -> Iterator[np.ndarray]:
        """The indices of each step from `start` on, without end."""
        epoch, begins = self._seek(start * batch_size, batch_size)
        chunks = self._chunks(epoch, begins // batch_size, start * batch_size - begins)
        waiting = np.empty(0, np.int64)
        for step in itertools.count(start):
            while len(waiting) < batch_size:
                if (chunk := next(chunks, None)) is not None:
                    waiting = np.concatenate([waiting, chunk])
                else:
                    epoch += 1
                    chunks = self._chunks(epoch, step, 0)
            yield waiting[:batch_size]
            waiting = waiting[batch_size:]

    def epochs(self, start: int, batch_size: int) -> Iterator[float]:
        """The epochs done after each step from `start` on. Ask once that step has had its batch."""
        epoch, begins, size = -1, 0, 0
        for position in itertools.count((start + 1) * batch_size, batch_size):
            if not self._own_order:
                yield position / len(self._dataset)
                continue
            while position > begins + size:
                epoch, begins = epoch + 1, begins + size
                # A rank that has no micro-batch has not asked for the order.
                size = self._order_sizes.get(epoch) or len(self._order(epoch, begins // batch_size))
            yield epoch + (position - begins) / size

    def pieces(self, config: Config, start: int, rank: int, workers: int) -> Iterator[Piece]:
        """One rank's micro-batches for the rest of the run."""
        assert config.steps is not None
        batches = self.batches(start, config.batch_size)
        for step, indices in zip(range(start, config.steps), batches, strict=False):
            if self._lengths is None:
                parts = cut(indices, config.micro_batch_size, workers)
                yield from (Piece(step, n, parts[n]) for n in range(rank, len(parts), workers))
            else:
                own = self._by_length(indices, self._lengths, config, rank, workers)
                for done, (number, part) in enumerate(own, start=1):
                    yield Piece(step, number, part, left=len(own) - done)

    def cuts_freely(self, config: Config) -> bool:
        """Whether the lengths decide how many micro-batches a step has.

        Not on a GPU, where a further pass may cost more than all the padding that it saves, nor
        if examples are meant to interact, nor if it would take a second pass.
        """
        if isinstance(self._task, ContrastiveTask):
            return False
        free = self._lengths is not None and config.check_split and not config.micro_batch_size
        return free and self._task.device.type == "cpu"

    def _by_length(
        self, indices: np.ndarray, lengths: np.ndarray, config: Config, rank: int, workers: int
    ) -> list[tuple[int, np.ndarray]]:
        """One rank's micro-batches of a step, with their numbers."""
        indices = indices[np.argsort(-lengths[indices], kind="stable")]
        if self.cuts_freely(config):
            own = indices[deal(lengths[indices], workers) == rank] if workers > 1 else indices
            parts = np.split(own, cheapest_cuts(lengths[own])) if len(own) else []
            return [(rank + n * workers, part) for n, part in enumerate(parts)]
        parts = cut(indices, config.micro_batch_size, workers)
        ranks = deal(np.array([len(part) * lengths[part[0]] for part in parts]), workers)
        return [(number, part) for number, part in enumerate(parts) if ranks[number] == rank]

    def _seek(self, position: int, batch_size: int) -> tuple[int, int]:
        """The epoch that holds `position`, and the position at which that epoch begins."""
        if not self._own_order:
            return position // len(self._dataset), position - position % len(self._dataset)
        epoch = begins = 0
        while begins < position:
            length = self._epoch_length(epoch, begins // batch_size)
            if position < begins + length:
                break
            epoch, begins = epoch + 1, begins + length
        return epoch, begins

    def _epoch_length(self, epoch: int, step: int) -> int:
        return len(self._order(epoch, step) if self._own_order else self._dataset)

    def _chunks(self, epoch: int, step: int, start: int) -> Iterator[np.ndarray]:
        if self._own_order:
            return iter([self._order(epoch, step)[start:]])
        return shuffled(
            self._dataset, derive(self._seed, "order", epoch), start, self.holds_shuffle
        )

    def _order(self, epoch: int, step: int) -> np.ndarray:
        """`step` is the one in which the epoch begins, and is what the task sees as `self.step`."""
        seed = derive(self._seed, "order", epoch)
        seed_all(seed)  # it may well draw from torch's generator instead of `rng`
        now, self._task.step = self._task.step, step
        given = self._task.order(self._dataset, epoch, np.random.default_rng(seed))
        order = np.asarray(given if hasattr(given, "__array__") else list(given))
        self._task.step = now
        size = len(self._dataset)
        if order.ndim != 1 or not order.size or order.dtype.kind not in "iu":
            raise InputError(
                f"order() must give a flat, non-empty list of indices (epoch {epoch})."
            )
        if order.min() < 0 or order.max() >= size:
            raise InputError(f"order() gave an index outside 0 to {size - 1} in epoch {epoch}.")
        self._order_sizes[epoch] = len(order)
        return order.astype(np.int64)
