"""A task that has been set up and has its data, which a warm worker keeps between trials."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
from torch.utils.data import IterableDataset

from raytrain.config import Config
from raytrain.engine.group import Group
from raytrain.engine.iterables import Streamed
from raytrain.engine.loading import Source
from raytrain.engine.ray_data import RayData, is_ray_data
from raytrain.engine.schedule import resolve
from raytrain.engine.seeds import seed_all
from raytrain.engine.stream import Piece, Stream
from raytrain.engine.task_state import TaskSnapshot
from raytrain.engine.transfer import to_device
from raytrain.errors import InputError
from raytrain.task import Task, changes_in_training, check_attributes


class Workbench:
    def __init__(self, task: Task, identity: dict[str, Any], config: Config, group: Group) -> None:
        self.task, self.identity, self.group = task, identity, group
        self.checks_passed: set[Any] = set()
        self._settings_read = {"seed": config.seed}
        task.config = cast(Config, _Watched(_as_far_as_known(config), self._settings_read))
        task.device, task.worker_rank, task._group, task.step = group.device, group.rank, group, 0

        if group.local_rank != 0:
            group.barrier()
        seed_all(config.seed, group.device)
        task.setup()
        if group.local_rank == 0:
            group.barrier()

        self.train = self._source(self._dataset("train", config), "train", config)
        self.validation = [
            self._source(dataset, name, config)
            for name, dataset in _named_sets(self._dataset("val", config)).items()
        ]
        check_attributes(task)
        sources = (self.train, *self.validation)
        self.notes = [note for source in sources for note in source.notes]
        """What the run's log should say at each start."""
        self.stream = (
            Stream(task, self.train.dataset, config.seed, self._example_lengths())
            if isinstance(self.train, Source)
            else self.train
        )
        self._indexed = [source for source in sources if isinstance(source, Source)]
        self.lengths = {source.name: len(source) for source in self._indexed}
        if len(set(map(repr, lengths := group.gather(self.lengths)))) > 1:
            raise InputError(
                f"The workers see datasets of different lengths: {lengths}. Every worker must "
                "return the whole dataset; raytrain shares it out."
            )
        self._pristine: TaskSnapshot | None = None

    def training_batches(self, config: Config, start: int) -> Iterator[tuple[Piece, Any]]:
        """This rank's micro-batches, on the device, from step `start` to the end of the run."""
        if isinstance(self.stream, Stream):
            pieces = self.stream.pieces(config, start, self.group.rank, self.group.size)
            loaded = self.train.batches(pieces, config.seed, self.loader_processes(config))
        else:
            loaded = self.stream.training(config, start)
        return ((piece, to_device(batch, self.group.device)) for piece, batch in loaded)

    def training_sample(self, count: int) -> list[Any]:
        """A few examples from the start of training. It needs no other rank."""
        if not isinstance(self.stream, Stream):
            return self.stream.sample(count)
        first = np.random.default_rng(0).permutation(next(self.stream.batches(0, 256)))[:count]
        return [self.train.dataset[index] for index in first.tolist()]

    def loader_processes(self, config: Config) -> int:
        if config.loader_workers is not None:
            return config.loader_workers
        if (
            self.group.device.type == "cpu"  # the cores are busy with the model
            or changes_in_training(self.task)
            or not all(source.can_fork for source in self._indexed)
        ):
            return 0
        return min(8, max(0, int(config.cpus_per_worker or os.cpu_count() or 1) - 1))

    def depends_on(self, settings: Mapping[str, Any]) -> bool:
        """Whether setting up may have used any of these settings."""
        return any(name.startswith("task.") or name in self._settings_read for name in settings)

    def keep_for_reuse(self) -> None:
        """Remember the task as it is now, before its first trial."""
        with contextlib.suppress(AttributeError):  # its state includes something that model() makes
            self._pristine = TaskSnapshot(self.task)

    def reset_for(self, config: Config) -> bool:
        """Put the task back. False if setting it up under `config` might give another task."""
        config = _as_far_as_known(config)
        if not self._pristine or any(
            getattr(config, k) != v for k, v in self._settings_read.items()
        ):
            return False
        self._pristine.restore()
        return True

    def _dataset(self, split: str, config: Config) -> Any:
        # Seeded alike for both splits, so that a random split made in dataset() cannot overlap.
        seed_all(config.seed, self.group.device)
        return self.task.dataset(split)

    def _source(self, dataset: Any, name: str, config: Config) -> Source | Streamed:
        if is_ray_data(dataset):
            return RayData(self.task, dataset, name, self.group, config.seed)
        if isinstance(dataset, IterableDataset):
            return Streamed(self.task, dataset, name, self.group, config.seed)
        return Source(self.task, dataset, name)

    def _example_lengths(self) -> np.ndarray | None:
        given = self.task.lengths(self.train.dataset)
        if given is None:
            return None
        lengths = np.asarray(given, dtype=np.float64)
        if lengths.shape != (size := len(self.train.dataset),):
            raise InputError(
                f"lengths() must give one number for each of the {size} examples, "
                f"not an array of shape {lengths.shape}."
            )
        return lengths


class _Watched:
    """Stands in for the settings during set-up, and notes which ones the task looks at."""

    def __init__(self, config: Config, read: dict[str, Any]) -> None:
        self.__config, self.__read = config, read

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self.__config, name)
        self.__read.update(dict(self.__config) if callable(value) else {name: value})
        return value


def _as_far_as_known(config: Config) -> Config:
    return config if config.epochs else resolve(config)


def _named_sets(validation: Any) -> dict[str, Any]:
    if validation is None:
        return {}
    if isinstance(validation, Mapping):
        return {f"val/{name}": dataset for name, dataset in validation.items()}
    return {"val": validation}
