"""The actor that hears every worker's heartbeat, and the driver's hold on it."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import ray

from raytrain.output.status import Status
from raytrain.runtime.hangs import Patience
from raytrain.runtime.heartbeat import Line
from raytrain.runtime.watch import Wants, Watch

_SECONDS_BETWEEN_LOOKS = 0.5


class Tower:
    def __init__(self, hang_seconds: float | None) -> None:
        self._patience = Patience(hang_seconds)
        self._watches: dict[str, Watch] = {}
        self._forgotten: set[str] = set()
        self._notes: list[str] = []

    def forget(self, group: str) -> None:
        self._watches.pop(group, None)
        self._forgotten.add(group)

    def ask(self, group: str, wants: Wants, method: str, *arguments: Any) -> Any:
        """Calls from different processes come in any order, so the first one starts the watch."""
        watch = self._watches.get(group) or Watch(wants, self._patience, self._notes.append)
        if group not in self._forgotten:
            self._watches[group] = watch
        return getattr(watch, method)(*arguments)

    def stop(self) -> bool:
        return any([watch.stop() for watch in self._watches.values()])  # noqa: C419

    def look(self) -> tuple[list[str], list[Status]]:
        """Returns what has happened since the last look, and where the runs stand."""
        for watch in self._watches.values():
            watch.look()
        notes = list(self._notes)
        self._notes.clear()
        return notes, [status for watch in self._watches.values() for status in watch.statuses]


class Supervisor(contextlib.AbstractContextManager["Supervisor"]):
    def __init__(self, hang_seconds: float | None, note: Callable[[str], None]) -> None:
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self._tower: Any = (
            ray.remote(Tower).options(num_cpus=0, label_selector=here).remote(hang_seconds)
        )
        self._note = note
        self._statuses: list[Status] = []
        self._look, self._looked_at = self._tower.look.remote(), time.monotonic()

    def __exit__(self, *exception: Any) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            for seen in ray.get([self._look, self._tower.look.remote()], timeout=5):
                self._pass_on(*seen)
        ray.kill(self._tower)

    def watch(self, group: str, wants: Wants) -> Line:
        return Line(self._tower, group, wants)

    def forget(self, group: str) -> None:
        self._tower.forget.remote(group)

    def poll(self) -> None:
        """Call it often. It never waits."""
        due = time.monotonic() - self._looked_at > _SECONDS_BETWEEN_LOOKS
        if due and ray.wait([self._look], timeout=0)[0]:
            seen, self._look = ray.get(self._look), self._tower.look.remote()
            self._looked_at = time.monotonic()
            self._pass_on(*seen)

    def statuses(self) -> list[Status]:
        return self._statuses

    def stop(self) -> bool:
        """Tell all workers to save and end. Returns whether any has work to save."""
        try:
            return ray.get(self._tower.stop.remote(), timeout=2)
        except ray.exceptions.RayError as error:
            return isinstance(error, ray.exceptions.GetTimeoutError)  # it is only busy

    def _pass_on(self, notes: list[str], statuses: list[Status]) -> None:
        self._statuses = statuses
        for note in notes:
            self._note(note)
