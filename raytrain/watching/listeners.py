"""The receivers of a stored run's metrics: a user's callback, or a tracker."""

from collections.abc import Mapping
from typing import Any, Protocol

from raytrain.credentials import masked
from raytrain.results import Run, Sweep
from raytrain.store.folder import Folder
from raytrain.store.record import TRACKERS, stored
from raytrain.watching.callback import Callback

Steps = Mapping[int, Mapping[str, float]]


class Listener(Protocol):
    name: str

    def has_all(self, folder: Folder, status: str, step: int) -> bool:
        """Whether it needs nothing of a trial that had ended so before this call."""

    def open(self, run: Run, began_at: int) -> int:
        """Returns the step after which it wants metrics. This call found the run at `began_at`."""

    def send(self, run: Run, steps: Steps) -> None: ...

    def close(self, run: Run, status: str) -> None: ...

    def finish(self) -> None:
        """After the last `close`."""


class Hooks:
    """A user's callback as a listener."""

    def __init__(self, callback: Callback) -> None:
        self.name, self._callback = type(callback).__name__, callback

    def has_all(self, folder: Folder, status: str, step: int) -> bool:
        return True

    def open(self, run: Run, began_at: int) -> int:
        self._callback.on_start(run)
        return began_at

    def send(self, run: Run, steps: Steps) -> None:
        for step, metrics in steps.items():
            self._callback.on_metrics(run, step, metrics)

    def close(self, run: Run, status: str) -> None:
        self._callback.on_end(run)

    def finish(self) -> None:
        pass


class Tracker:
    """A listener that remembers its place beside the run, so it can catch up at any time."""

    name: str

    def has_all(self, folder: Folder, status: str, step: int) -> bool:
        return self.recall(folder).get("ended") == [status, step]

    def recall(self, folder: Folder) -> dict[str, Any]:
        file = f"{TRACKERS}/{self.name}.json"
        return folder.read_json(file) if folder.exists(file) else {}

    def remember(self, folder: Folder, **facts: Any) -> None:
        folder.write_json(f"{TRACKERS}/{self.name}.json", self.recall(folder) | facts)

    def finish(self) -> None:
        pass


def settings_of(run: Run) -> dict[str, Any]:
    """What a tracker may show. Stored URIs have lost their credentials already."""
    of_task = {f"task.{name}": value for name, value in run.task_settings.items()}
    return masked(stored(run.config) | {"task": run.task_identity["class"]} | of_task)


def origin_of(found: Run | Sweep) -> dict[str, Any]:
    git = (found.provenance or {}).get("git") or {}
    return {"path": found.path, **{f"git_{key}": value for key, value in git.items()}}


def outcome_of(run: Run, status: str) -> dict[str, Any]:
    best = {"score": run.score, "best_step": run.best_step, "best_ema_decay": run.ema_decay}
    return {"status": status} | best
