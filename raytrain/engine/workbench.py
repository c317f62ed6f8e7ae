"""A task that has been set up and has its data, which a warm worker keeps between trials."""

import contextlib
import itertools
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
from torch.utils.data import IterableDataset

from raytrain.config import Config
from raytrain.engine.continuation import differences
from raytrain.engine.data.iterables import Streamed
from raytrain.engine.data.loading import Source
from raytrain.engine.data.ray_data import RayData, is_ray_data
from raytrain.engine.data.sampler import Piece, Sampler
from raytrain.engine.data.sketches import SEED_THE_SPLIT, Sketch, other_sets, sketch_of
from raytrain.engine.data.transfer import to_device
from raytrain.engine.learning.schedule import resolve
from raytrain.engine.task_state import TaskSnapshot
from raytrain.engine.worker.group import Group
from raytrain.errors import InputError
from raytrain.seeds import seed_all
from raytrain.task import Task, changes_in_training, check_attributes


class Bench:
    """A task that has been set up, with the sets that it is scored on."""

    def __init__(self, task: Task, config: Config, group: Group) -> None:
        self.task, self.group = task, group
        self.validation: list[Source | Streamed] = []
        self._indexed: list[Source] = []
        self._settings_read = {"seed": config.seed}
        task.config = cast(Config, _Watched(_as_far_as_known(config), self._settings_read))
        task.device, task.worker_rank, task._group, task.step = group.device, group.rank, group, 0

        if group.local_rank != 0:
            group.barrier()
        seed_all(config.seed, group.device)
        task.setup()
        if group.local_rank == 0:
            group.barrier()

    def load_sets(self, split: str, config: Config) -> None:
        sets = self.sets(split, config)
        self.validation = [self._source(dataset, name, config) for name, dataset in sets.items()]

    def sets(self, split: str, config: Config) -> dict[str, Any]:
        given = self.dataset(split, config)
        if isinstance(given, Mapping):
            return {f"{split}/{name}": dataset for name, dataset in given.items()}
        return {} if given is None else {split: given}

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

    def dataset(self, split: str, config: Config) -> Any:
        # Seeded alike for both splits, so that a random split made in dataset() cannot overlap.
        seed_all(config.seed, self.group.device)
        return self.task.dataset(split)

    def sketches_of(self, sets: Mapping[str, Any]) -> dict[str, Sketch | None]:
        """A built-in task splits its data by rule, and its examples may change with a release."""
        if type(self.task).dataset.__module__.startswith("raytrain.tasks."):
            return {}
        return {
            name: sketch_of(dataset)
            for name, dataset in sets.items()
            if not (is_ray_data(dataset) or isinstance(dataset, IterableDataset))
        }

    def _source(self, dataset: Any, name: str, config: Config) -> Source | Streamed:
        if is_ray_data(dataset):
            return RayData(self.task, dataset, name, self.group, config.seed)
        if isinstance(dataset, IterableDataset):
            return Streamed(self.task, dataset, name, self.group, config.seed)
        self._indexed.append(Source(self.task, dataset, name))
        return self._indexed[-1]


class Workbench(Bench):
    """With its training data too."""

    def __init__(self, task: Task, identity: dict[str, Any], config: Config, group: Group) -> None:
        with _Said(instead=group.rank == 0) as said:
            super().__init__(task, config, group)
            self.train = self._source(self.dataset("train", config), "train", config)
            self.load_sets("val", config)
        self.identity = identity
        self.checks_passed: set[Any] = set()
        check_attributes(task)
        sources = (self.train, *self.validation)
        self.notes = said + [note for source in sources for note in source.notes]
        """What the run's log should say at each start."""
        self.sampler = (
            Sampler(task, self.train.dataset, config.seed, self._example_lengths())
            if isinstance(self.train, Source)
            else self.train
        )
        self.lengths = {source.name: len(source) for source in self._indexed}
        self.sketches = self.sketches_of({s.name: s.dataset for s in self.validation})
        lengths, sketches = map(
            list, zip(*group.gather((self.lengths, self.sketches)), strict=True)
        )
        if len(set(map(repr, lengths))) > 1:
            raise InputError(
                f"The workers see datasets of different lengths: {lengths}. Every worker must "
                "return the whole dataset; raytrain shares it out."
            )
        if differing := [name for of_rank in sketches for name in other_sets(sketches[0], of_rank)]:
            raise InputError(
                f"The workers see different examples in {differing[0]}. {SEED_THE_SPLIT}"
            )
        self._pristine: TaskSnapshot | None = None

    def differences_from(self, record: Mapping[str, Any]) -> list[str]:
        """How the data differs from that of a stored run."""
        return differences(record["lengths"], self.lengths, "examples in ") or [
            f"  the examples in {name} are others. {SEED_THE_SPLIT}"
            for name in other_sets(record.get("sketches", {}), self.sketches)
        ]

    def training_batches(self, config: Config, start: int) -> Iterator[tuple[Piece, Any]]:
        """This rank's micro-batches, on the device, from step `start` to the end of the run."""
        if isinstance(self.sampler, Sampler):
            pieces = self.sampler.pieces(config, start, self.group.rank, self.group.size)
            loaded = self.train.batches(pieces, config.seed, self.loader_processes(config))
        else:
            loaded = self.sampler.training(config, start)
        return ((piece, to_device(batch, self.group.device)) for piece, batch in loaded)

    def epochs(self, config: Config, start: int) -> Iterator[float | None]:
        """As `Sampler.epochs`. Those of a stream are not counted."""
        if isinstance(self.sampler, Sampler):
            return self.sampler.epochs(start, config.batch_size)
        return itertools.repeat(None)

    def training_sample(self, count: int) -> list[Any]:
        """A few examples from the start of training. It needs no other rank."""
        if not isinstance(self.sampler, Sampler):
            return self.sampler.sample(count)
        first = np.random.default_rng(0).permutation(next(self.sampler.batches(0, 256)))[:count]
        return [self.train.dataset[index] for index in first.tolist()]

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


class _Said(logging.Handler):
    """Collects what a task tells its logger. Unlike a method, a logger takes no name from users."""

    def __init__(self, instead: bool) -> None:
        """`instead` of other handlers, since the run's log will show it."""
        super().__init__()
        self._logger, self._instead = logging.getLogger("raytrain.task"), instead
        self._messages: list[str] = []

    def __enter__(self) -> list[str]:
        self._logger.addHandler(self)
        self._logger.propagate = not self._instead
        return self._messages

    def __exit__(self, *_: object) -> None:
        self._logger.removeHandler(self)
        self._logger.propagate = True

    def emit(self, record: logging.LogRecord) -> None:
        self._messages.append(record.getMessage())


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
