"""Putting a task back as it was."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from raytrain.task import Task, defines

_MOST_BYTES_TO_COPY = 2**20  # anything larger is taken for data


class TaskSnapshot:
    """A task's attributes and declared state. Datasets and other objects are shared, not copied."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._attributes = dict(vars(task))
        self._undo = [undo for value in self._attributes.values() if (undo := _undoer(value))]
        self._state = copy.deepcopy(task.state_dict())

    def restore(self) -> None:
        vars(self._task).clear()
        vars(self._task).update(self._attributes)
        for undo in self._undo:
            undo()
        if defines(self._task, "load_state_dict"):
            self._task.load_state_dict(copy.deepcopy(self._state))


def _undoer(value: Any) -> Callable[[], Any] | None:
    """What gives `value` its present content back. In place, since a dataset may hold it too."""
    if isinstance(value, list | dict | set):
        return partial(_refill, value, copy.copy(value))
    if isinstance(value, torch.Generator | np.random.RandomState):
        state: Any = value.get_state()
        return partial(value.set_state, state)
    if isinstance(value, random.Random):
        return partial(value.setstate, value.getstate())
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, np.ndarray) and value.flags.writeable:
        return (
            partial(np.copyto, value, value.copy()) if value.nbytes <= _MOST_BYTES_TO_COPY else None
        )
    small = type(value) is torch.Tensor and value.numel() * value.itemsize <= _MOST_BYTES_TO_COPY
    if small and value.layout == torch.strided and value.is_contiguous():
        return partial(value.detach().copy_, value.detach().clone())
    return None


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)


@contextlib.contextmanager
def state_kept(task: Task) -> Iterator[None]:
    """Undo what the block does to the state that the task declares."""
    state = copy.deepcopy(task.state_dict())
    yield
    if state:
        task.load_state_dict(state)
