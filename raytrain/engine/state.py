"""Collecting a run's state into a checkpoint, and handing it back."""

from collections.abc import Mapping
from typing import Any

import torch

from raytrain.config import Config
from raytrain.engine.evaluation import Scores, best_of
from raytrain.engine.meter import Meter
from raytrain.engine.nested import map_tensors
from raytrain.engine.step import Learner
from raytrain.errors import InputError
from raytrain.store.checkpoints import host_copy, view_of
from raytrain.task import Task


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


def collect_parts(task: Task, learner: Learner, meter: Meter) -> dict[str, Any]:
    averages = learner.averages
    return {
        "model": averages.weights(None),
        **{f"ema_{decay}": averages.weights(decay) for decay in averages.decays},
        "optimizer": learner.optimizer.state_dict(),
        "task": task.state_dict(),
        "engine": {"meter": meter.state_dict(), "averages": averages.state_dict()},
    }


def restore_parts(parts: Mapping[str, Any], task: Task, learner: Learner, meter: Meter) -> None:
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
    task.load_state_dict(parts["task"])
    meter.load_state_dict(parts["engine"]["meter"])
