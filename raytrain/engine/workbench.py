"""A task that has been set up and has its data, which a warm worker keeps between trials."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np

from raytrain.config import Config
from raytrain.engine.group import Group
from raytrain.engine.loading import Source
from raytrain.engine.seeds import seed_all
from raytrain.engine.stream import Stream
from raytrain.errors import InputError
from raytrain.task import Task, check_attributes, defines


class Workbench:
    def __init__(self, task: Task, identity: dict[str, Any], config: Config, group: Group) -> None:
        self.task, self.identity, self.group = task, identity, group
        self.checks_passed: set[Any] = set()
        self._settings_read = {"seed": config.seed}
        task.config = cast(Config, _Watched(config, self._settings_read))
        task.device, task.worker_rank, task._group, task.step = group.device, group.rank, group, 0

        if group.local_rank != 0:
            group.barrier()
        seed_all(config.seed, group.device)
        task.setup()
        if group.local_rank == 0:
            group.barrier()

        self.train = Source(task, self._dataset("train", config), "train")
        self.validation = [
            Source(task, dataset, name)
            for name, dataset in _named_sets(self._dataset("val", config)).items()
        ]
        check_attributes(task)
        self.stream = Stream(task, self.train.dataset, config.seed, self._example_lengths())
        self.lengths = {source.name: len(source) for source in (self.train, *self.validation)}
        if len(set(map(repr, lengths := group.gather(self.lengths)))) > 1:
            raise InputError(
                f"The workers see datasets of different lengths: {lengths}. Every worker must "
                "return the whole dataset; raytrain shares it out."
            )
        self._pristine = TaskSnapshot(task)
        self._used = False

    def suits(self, config: Config) -> bool:
        """Whether setting up again under `config` would give the same task and data."""
        return all(getattr(config, name) == value for name, value in self._settings_read.items())

    def fresh_task(self) -> Task:
        """The task as it was just after it was set up."""
        if self._used:
            self._pristine.restore()
        self._used = True
        return self.task

    def _dataset(self, split: str, config: Config) -> Any:
        # Seeded alike for both splits, so that a random split made in dataset() cannot overlap.
        seed_all(config.seed, self.group.device)
        return self.task.dataset(split)

    def _example_lengths(self) -> np.ndarray | None:
        given = self.task.lengths(self.train.dataset)
        if given is None:
            return None
        lengths = np.asarray(given, dtype=np.float64)
        if lengths.shape != (len(self.train),):
            raise InputError(
                f"lengths() must give one number for each of the {len(self.train)} examples, "
                f"not an array of shape {lengths.shape}."
            )
        return lengths


class TaskSnapshot:
    """A task's attributes and declared state. Datasets and other objects are shared, not copied."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._attributes = dict(vars(task))
        self._contents = {
            name: copy.copy(value)
            for name, value in self._attributes.items()
            if isinstance(value, list | dict | set)
        }
        self._state = copy.deepcopy(task.state_dict())

    def restore(self) -> None:
        attributes = vars(self._task)
        attributes.clear()
        attributes.update(self._attributes)
        for name, contents in self._contents.items():  # in place: a dataset may hold them too
            container = attributes[name]
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        if defines(self._task, "load_state_dict"):
            self._task.load_state_dict(copy.deepcopy(self._state))


@contextlib.contextmanager
def state_kept(task: Task) -> Iterator[None]:
    """Undo what the block does to the state that the task declares."""
    state = copy.deepcopy(task.state_dict())
    yield
    if state:
        task.load_state_dict(state)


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


def _named_sets(validation: Any) -> dict[str, Any]:
    if validation is None:
        return {}
    if isinstance(validation, Mapping):
        return {f"val/{name}": dataset for name, dataset in validation.items()}
    return {"val": validation}
