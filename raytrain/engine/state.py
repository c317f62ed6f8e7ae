"""Collecting a run's state into a checkpoint, and handing it back."""

from collections.abc import Mapping
from typing import Any

import torch

from raytrain.config import Config
from raytrain.engine.evaluation import Scores, best_of
from raytrain.engine.group import Group
from raytrain.engine.meter import Meter
from raytrain.engine.nested import map_tensors
from raytrain.engine.step import Learner
from raytrain.errors import InputError
from raytrain.store import trees
from raytrain.store.checkpoints import fingerprint, host_copy, view_of
from raytrain.task import Task, defines


class Best:
    """The best finite score so far. Its weights wait on the host for the next checkpoint."""

    def __init__(self, config: Config, summary: dict[str, Any] | None) -> None:
        self._config = config
        self.summary = summary
        self.unsaved: dict[str, Any] | None = None

    def consider(self, step: int, scores: Scores, learner: Learner, keep_weights: bool) -> None:
        if not (candidate := best_of(scores, self._config)):
            return
        decay, score = candidate
        if self.summary and self._config.sign * (score - self.summary["score"]) >= 0:
            return
        self.summary = {"step": step, "score": score, "ema_decay": decay}
        if keep_weights:
            copies: dict[Any, torch.Tensor] = {}  # tied weights stay one tensor

            def copy_once(tensor: torch.Tensor) -> torch.Tensor:
                if view_of(tensor) not in copies:
                    copies[view_of(tensor)] = host_copy(tensor)
                return copies[view_of(tensor)]

            self.unsaved = map_tensors(copy_once, learner.averages.weights(decay))


def collect_parts(task: Task, learner: Learner, meter: Meter, group: Group) -> dict[str, Any]:
    """Every rank calls it, and rank 0's result is saved."""
    averages = learner.averages
    return {
        "model": averages.weights(None),
        **{f"ema_{decay}": averages.weights(decay) for decay in averages.decays},
        "optimizer": learner.optimizer.state_dict(),
        **_task_parts(task, group),
        "engine": {"meter": meter.state_dict(), "averages": averages.state_dict()},
    }


def _task_parts(task: Task, group: Group) -> dict[str, Any]:
    """One state, or one for each rank if they differ, as running means of losses do."""
    state = task.state_dict()
    if group.size == 1 or not defines(task, "state_dict"):
        return {"task": state}
    contents = group.gather(repr(trees.encode(state, lambda _, tensor: fingerprint(tensor))))
    if len(set(contents)) == 1:
        return {"task": state}
    # Through the host: a pickled GPU tensor would come back on the sender's device.
    on_device: list[bool] = []

    def to_host(tensor: torch.Tensor) -> torch.Tensor:
        on_device.append(tensor.device.type != "cpu")
        return tensor.cpu()

    def back(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(group.device) if next(flags) else tensor

    gathered = group.gather((map_tensors(to_host, state), on_device))
    flags = (flag for _, of_rank in gathered for flag in of_rank)
    states = [map_tensors(back, of_rank) for of_rank, _ in gathered]
    return {"task": state} | {f"task_{r}_of_{group.size}": states[r] for r in range(1, group.size)}


def restore_parts(
    parts: Mapping[str, Any], task: Task, learner: Learner, meter: Meter, group: Group
) -> None:
    averages = learner.averages
    try:
        learner.model.load_state_dict(parts["model"])
    except RuntimeError as error:
        raise InputError(
            f"The checkpoint does not fit the model that the task builds now. Put the model back, "
            f"or choose another name.\n{error}"
        ) from None
    averages.load(parts["engine"]["averages"], {d: parts[f"ema_{d}"] for d in averages.decays})
    learner.optimizer.load_state_dict(parts["optimizer"])
    task.load_state_dict(parts.get(f"task_{group.rank}_of_{group.size}", parts["task"]))
    meter.load_state_dict(parts["engine"]["meter"])
