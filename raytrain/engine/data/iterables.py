"""Datasets that can only be read from their beginning, and how the workers share them."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from raytrain import seeds
from raytrain.config import Config
from raytrain.engine.data.frozen import Frozen
from raytrain.engine.data.loading import BaseSource
from raytrain.engine.data.sampler import Piece, cut, in_batches
from raytrain.engine.nested import map_tensors
from raytrain.engine.worker.group import Group
from raytrain.errors import InputError
from raytrain.task import Task, defines

_CHUNK = 64  # examples that are read under one seed


class Streamed(BaseSource):
    """A torch `IterableDataset`.

    Some give each worker a share of their own, and say so nowhere. The workers find out by
    comparing what they read. No loader process is used, so none can split it or repeat it.
    """

    def __init__(self, task: Task, dataset: Any, name: str, group: Group, seed: int) -> None:
        super().__init__(task, dataset, name)
        self._group, self._seed = group, seed
        self._own_share = False
        self._counts: list[int] = []
        """For validation: the examples that each rank has to itself, or all on each."""
        for method in ("order", "lengths") if name == "train" else ():
            if defines(task, method):
                raise InputError(
                    f"{method}() needs indexed data, but dataset('train') gave a stream. Remove it."
                )
        self._head = self._first_examples()
        if not any(group.gather(bool(self._head))):
            raise self._empty()
        self.notes.append(self._survey_training() if name == "train" else self._survey_validation())

    def steps_in(self, epochs: float, batch_size: int) -> int:
        if not (size := self._size()):
            raise InputError(
                "epochs needs the number of examples, but dataset('train') gave a stream that "
                f"{'splits itself between workers' if self._own_share else 'has no __len__'}. "
                "Set steps instead."
            )
        return max(1, math.ceil(round(epochs * size) / batch_size))

    def training(self, config: Config, start: int) -> Iterator[tuple[Piece, Any]]:
        """This rank's micro-batches from step `start` on. Their indices are places in the step."""
        assert config.steps is not None
        group = self._group
        parts = cut(np.arange(config.batch_size), config.micro_batch_size, group.size)
        if self._own_share and len(parts) < group.size:
            raise InputError(
                f"dataset('train') gives each of the {group.size} workers its own share, but a "
                f"step has only {len(parts)} micro-batches, so some shares would never be read. "
                "Lower micro_batch_size or workers."
            )
        numbers = range(group.rank, len(parts), group.size)
        shares = self._shares(parts, start)

        def batches() -> Iterator[tuple[Piece, Any]]:
            for step, share in zip(range(start, config.steps or 0), shares, strict=False):
                for number, examples in zip(numbers, share, strict=True):
                    piece = Piece(step, number, parts[number])
                    yield piece, self._collated(piece, examples, config.seed)

        return batches()

    def share(self, batch_size: int, group: Group) -> list[Piece]:
        step, counts, rank = self._task.step, self._counts, group.rank
        if not self._own_share:
            return in_batches(step, counts[0], batch_size, rank, group.size)
        before = sum(math.ceil(count / batch_size) for count in counts[:rank])
        own = in_batches(step, counts[rank], batch_size, 0, 1)
        return [piece._replace(number=before + piece.number) for piece in own]

    def batches(
        self, pieces: Iterable[Piece], seed: int, processes: int = 0
    ) -> Iterator[tuple[Piece, Any]]:
        """Validation batches, for a contiguous run of pieces."""
        examples, count = None, self._counts[self._group.rank]
        for piece in pieces:
            examples = examples or self._pass(0, int(piece.indices[0]))
            wanted, last = len(piece.indices), piece.indices[-1] == count - 1
            with self._watching_step():
                taken = list(itertools.islice(examples, wanted + int(last)))
                if len(taken) != wanted:
                    raise InputError(
                        f"The stream {self.name} gave {count} examples at first, and now "
                        f"{'fewer' if len(taken) < wanted else 'more'}. It must give the same "
                        "ones each time that it is iterated."
                    )
                batch = self._collated(piece, taken, seed)
            yield piece, batch

    def first_batch(self, batch_size: int, seed: int) -> tuple[Piece, Any]:
        examples = map_tensors(torch.clone, self._head[:batch_size])
        if not examples:
            raise InputError(f"preview() needs an example, but {self.name} gives rank 0 none.")
        piece = Piece(self._task.step, 0, np.arange(len(examples)))
        return piece, self._collated(piece, examples, seed)

    def sample(self, count: int) -> list[Any]:
        return list(itertools.islice(itertools.cycle(self._head), count))

    def _collated(self, piece: Piece, examples: Any, seed: int) -> Any:
        self._seed_for(piece, seed)
        return self._task.collate(examples)

    def _size(self) -> int | None:
        """A source that splits itself may mean its share by its length, or the whole."""
        with contextlib.suppress(TypeError, NotImplementedError):
            return None if self._own_share else len(self.dataset)
        return None

    def _first_examples(self) -> list[Any]:
        return list(itertools.islice(self._pass(0), _CHUNK))

    def _pass(self, epoch: int, skip: int = 0) -> Iterator[Any]:
        """One pass. Its draws from the global generators depend on nothing but the position."""

        def chunks() -> Iterator[list[Any]]:
            examples = None
            for number in itertools.count():
                with seeds.preserved():
                    seeds.seed_all(seeds.derive(self._seed, "stream", self.name, epoch, number))
                    if examples is None:
                        if self.name == "train" and hasattr(self.dataset, "set_epoch"):
                            self.dataset.set_epoch(epoch)
                        examples = iter(self.dataset)
                    chunk = list(itertools.islice(examples, _CHUNK))
                yield chunk
                if len(chunk) < _CHUNK:
                    return

        return itertools.islice(itertools.chain.from_iterable(chunks()), skip, None)

    def _blocks(self, epoch: int) -> Iterable[Any]:
        """One pass, as sequences of examples."""
        return ([example] for example in self._pass(epoch))

    def _endless(self, skip: int, each: int) -> Iterator[list[Any]]:
        """After `skip` examples, the blocks that hold each next `each`, pass after pass."""
        epoch, waiting, count = 0, [], 0
        while True:
            length = 0
            for block in self._blocks(epoch):
                length += len(block)
                block, skip = block[min(skip, len(block)) :], max(0, skip - len(block))
                while len(block):
                    taken, block = block[: each - count], block[each - count :]
                    waiting.append(taken)
                    if (count := count + len(taken)) == each:
                        yield waiting
                        waiting, count = [], 0
            if not length:
                raise InputError(
                    f"dataset('train') gave no example in pass {epoch + 1}. Its __iter__ must "
                    "start from the beginning each time."
                )
            # Taking passes to be equally long spares a continued run from reading them all.
            passed, skip = divmod(skip, length)
            epoch += 1 + passed

    def _shares(self, parts: list[np.ndarray], start: int) -> Iterator[list[Any]]:
        """For each step, the examples of each of this rank's micro-batches."""
        mine = parts[self._group.rank :: self._group.size]
        each = sum(map(len, mine if self._own_share else parts))
        if self._own_share:
            mine = np.split(
                np.arange(each), np.cumsum([len(part) for part in mine[:-1]], dtype=int)
            )
        for blocks in self._endless(start * each, each):
            examples = list(itertools.chain.from_iterable(blocks))
            yield [[examples[i] for i in part.tolist()] for part in mine]

    def _survey_training(self) -> str:
        group, how = self._group, "in the worker itself"
        if not all(group.gather(bool(self._head))):
            raise InputError(
                f"dataset('train') gives some of the {group.size} workers no example. Give it at "
                "least as many shards as workers, or do not split it by rank."
            )
        if group.size > 1:
            self._own_share = len(set(group.gather(self._digests(self._head)))) > 1
            how = "whole by each worker, which keeps its share of each step"
        if self._own_share:
            how = (
                "as a share for each worker, since they see different examples (if it does not "
                "split itself by rank, seed its shuffle, or workers will repeat each other)"
            )
        return self._training_note(f"{how}, without loader processes")

    @staticmethod
    def _training_note(how: str) -> str:
        return (
            f"The training data is a stream, read {how}. A continued run reads up to its place "
            "again. Only indexed data promises the same steps at any number of workers and after "
            "an interruption."
        )

    def _survey_validation(self) -> str:
        group = self._group
        if group.size == 1:
            self._counts = [sum(1 for _ in self._pass(0))]
            return f"{self.name} is a stream of {self._counts[0]} examples."
        # Twice, to tell a share of its own from a whole set that comes out differently each time.
        ranks = group.gather([self._digests(self._pass(0)) for _ in range(2)])
        if any(first[:2] != second[:2] for first, second in ranks):
            raise InputError(
                f"The stream {self.name} gives other examples each time that it is iterated, so "
                "the workers cannot count each one once. Seed or remove its random steps."
            )
        self._counts = [first[0] for first, _ in ranks]
        passes = [digests for both in ranks for digests in both]
        if len(set(passes)) == 1:
            return f"{self.name} is a stream of {self._counts[0]} examples."
        self._own_share = True
        if len({digests[:2] for digests in passes}) == 1:
            self._counts[1:] = [0] * (group.size - 1)
            return f"{self.name} is a stream in no fixed order, so one worker evaluates all of it."
        return f"{self.name} is a stream that splits itself, into {self._counts} examples."

    def _digests(self, examples: Iterable[Any]) -> tuple[int, int, int]:
        """The number of examples, a digest of them in any order, and one of them in this order."""
        count = unordered = ordered = 0
        for count, example in enumerate(examples, 1):
            try:
                digest = Frozen(example).digest()
            except Exception as error:
                raise InputError(
                    f"The workers must compare the examples of the stream {self.name} to share "
                    f"them out, but cannot pickle one: {error}. Yield tensors, arrays or bytes."
                ) from None
            unordered, ordered = unordered + digest, ordered + count * digest
        return count, unordered, ordered
