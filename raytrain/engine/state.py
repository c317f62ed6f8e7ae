"""Collecting a run's state into a checkpoint, and handing it back."""

from collections.abc import Mapping
from typing import Any

from raytrain.config import Config
from raytrain.engine.evaluation import Scores, best_of
from raytrain.engine.learning.step import Learner
from raytrain.engine.measuring.meter import Meter
from raytrain.engine.worker.group import Group
from raytrain.errors import InputError
from raytrain.store import trees
from raytrain.store.checkpoints import fingerprint
from raytrain.store.manifests import TASK_AT_BEST
from raytrain.store.snapshots import Copier, Snapshot
from raytrain.task import Task, defines


class Best:
    """The best finite score so far. Its weights wait on the host for the next checkpoint."""

    def __init__(self, config: Config, summary: dict[str, Any] | None) -> None:
        self._config = config
        self.summary = summary
        self._unsaved: dict[str, Snapshot] = {}

    def consider(
        self, step: int, scores: Scores, task: Task, learner: Learner, keep_weights: bool
    ) -> None:
        if not (candidate := best_of(scores, self._config)):
            return
        decay, score = candidate
        if self.summary and self._config.sign * (score - self.summary["score"]) >= 0:
            return
        self.summary = {"step": step, "score": score, "ema_decay": decay}
        if keep_weights:
            self._unsaved.clear()  # first, so that its memory can be used again
            parts = {"best": learner.averages.weights(decay)}
            if defines(task, "state_dict") and not task.constant_state:
                parts[TASK_AT_BEST] = task.state_dict()
            self._unsaved = Copier()(parts)

    def take_unsaved(self) -> dict[str, Snapshot]:
        unsaved, self._unsaved = self._unsaved, {}
        return unsaved


def live_states(task: Task, learner: Learner, meter: Meter) -> dict[str, Any]:
    """The parts of a checkpoint. They share memory with the run."""
    averages = learner.averages
    return {
        "model": averages.weights(None),
        **{f"ema_{decay}": averages.weights(decay) for decay in averages.decays},
        "optimizer": learner.optimizer.state_dict(),
        "task": task.state_dict(),
        "engine": {"meter": meter.state_dict(), "averages": averages.state_dict()},
    }


def contents(state: Any) -> str:
    """Equal for equal states."""
    return repr(trees.encode(state, lambda _, tensor: fingerprint(tensor)))


def other_task_states(task: Task, group: Group) -> dict[str, Snapshot]:
    """One for each further rank if they differ, as running means of losses do."""
    if group.size == 1 or not defines(task, "state_dict"):
        return {}
    state = task.state_dict()
    if len(set(group.gather(contents(state)))) == 1:
        return {}
    own = Copier(pin=False)({f"task_{group.rank}_of_{group.size}": state} if group.rank else {})
    return {name: part for of_rank in group.gather(own) for name, part in of_rank.items()}


def restore_parts(
    parts: Mapping[str, Any], task: Task, learner: Learner, meter: Meter, group: Group
) -> None:
    averages = learner.averages
    # First, since the task can say better than a shape what has changed.
    task.load_state_dict(parts.get(f"task_{group.rank}_of_{group.size}", parts["task"]))
    try:
        learner.model.load_state_dict(parts["model"])
    except RuntimeError as error:
        raise InputError(
            f"The checkpoint does not fit the model that the task builds now. Put the model back, "
            f"or choose another name.\n{error}"
        ) from None
    averages.load(parts["engine"]["averages"], {d: parts[f"ema_{d}"] for d in averages.decays})
    learner.optimizer.load_state_dict(parts["optimizer"])
    meter.load_state_dict(parts["engine"]["meter"])
