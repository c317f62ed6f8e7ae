"""A Ray Data dataset, known by its methods. Rank 0 alone runs its pipeline."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch.distributed as dist

from raytrain.engine.data.iterables import Streamed
from raytrain.engine.data.sampler import Piece
from raytrain.engine.worker.group import Group
from raytrain.errors import InputError
from raytrain.tables.values import Column, as_rows, join, take, unpack
from raytrain.task import Task

_HEAD = 64


def is_ray_data(dataset: Any) -> bool:
    return all(hasattr(type(dataset), name) for name in ("iter_batches", "streaming_split"))


class RayData(Streamed):
    """Ray's own `streaming_split` drops rows or makes uneven shares, and cannot seek."""

    def __init__(self, task: Task, dataset: Any, name: str, group: Group, seed: int) -> None:
        ray = sys.modules["ray"]  # the task has loaded it
        _check_free_cpu(ray)
        dataset.context.execution_options.preserve_order = True
        dataset.context.enable_progress_bars = False  # each pass would draw over the run's log
        if name != "train":  # Ray spills it to disk if need be, and any rank can then read it
            # Only Ray's pickler records who owns a block. Without that, a reader waits for ever.
            own = ray.cloudpickle.dumps(dataset.materialize()) if group.rank == 0 else None
            dataset = ray.cloudpickle.loads(group.share(own))
        super().__init__(task, dataset, name, group, seed)

    def _blocks(self, epoch: int) -> Iterable[Any]:
        return self.dataset.iter_batches(batch_size=None, batch_format="pyarrow")

    def _pass(self, epoch: int, skip: int = 0) -> Iterator[Any]:
        for table in self._blocks(epoch):
            for first in range(skip, len(table), _HEAD):
                yield from as_rows(_columns(table.slice(first, _HEAD)))
            skip = max(0, skip - len(table))

    def _first_examples(self) -> list[Any]:
        leads = self._group.rank == 0
        return self._group.share(list(itertools.islice(self._pass(0), _HEAD)) if leads else None)

    def _size(self) -> int:
        return self._group.share(self.dataset.count() if self._group.rank == 0 else None)

    def _collated(self, piece: Piece, examples: Any, seed: int) -> Any:
        if isinstance(examples, list):
            examples = {name: [row[name] for row in examples] for name in examples[0]}
        self._seed_for(piece, seed)
        return self._from_columns(examples)

    def _shares(self, parts: list[np.ndarray], start: int) -> Iterator[list[Any]]:
        # Sent point to point, because a rank without a micro-batch never asks for one.
        group, each = self._group, sum(map(len, parts))
        while group.rank != 0:
            box: list[Any] = [None]
            dist.recv_object_list(box, src=0, group=group.control)
            yield box[0]
        for tables in self._endless(start * each, each):
            blocks = [_columns(table) for table in tables]
            step = {name: [block[name] for block in blocks] for name in blocks[0]}
            columns = [{name: join(of, part) for name, of in step.items()} for part in parts]
            for rank in range(1, min(group.size, len(parts))):
                dist.send_object_list([columns[rank :: group.size]], dst=rank, group=group.control)
            yield columns[:: group.size]

    def _survey_training(self) -> str:
        return self._training_note("from Ray Data by one worker, which hands out each step")

    def _survey_validation(self) -> str:
        self._counts = [self._size()] * self._group.size
        return f"{self.name} is {self._counts[0]} examples in Ray's object store."


def _columns(table: pa.Table) -> dict[str, Column]:
    rows = np.arange(len(table))
    return {name: take(unpack(table[name]), rows) for name in table.column_names}


def _check_free_cpu(ray: Any) -> None:
    """Ray Data would wait for one without end."""
    if not ray.is_initialized():
        return
    groups = [g for g in ray.util.placement_group_table().values() if g["state"] == "CREATED"]
    taken = sum(bundle.get("CPU", 0) for g in groups for bundle in g["bundles"].values())
    if (total := ray.cluster_resources().get("CPU", 0)) - taken < 1:
        raise InputError(
            f"Ray Data needs a free CPU, but workers hold {taken:g} of the cluster's {total:g}. "
            "Lower cpus_per_worker or workers, or use raytrain.ParquetDataset, which needs none."
        )
