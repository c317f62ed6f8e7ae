"""Watching over one group of workers through all of its restarts."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ray

from raytrain.engine.worker.pulse import Order
from raytrain.output.status import Status
from raytrain.runtime import nodes, private
from raytrain.runtime.hangs import Attempt, Beat, Patience

_MOST_HANGS_IN_ONE_PLACE = 3
_SECONDS_CUT_OFF = 8.0
_SECONDS_BETWEEN_SAVES_ON_NOTICE = 10.0


class Wants(NamedTuple):
    needs: dict[str, float]
    """Of each worker."""
    least: int
    most: int
    on_cluster: bool
    may_regroup: bool


class Verdict(NamedTuple):
    reason: str
    hopeless: bool = False


class Watch:
    def __init__(self, wants: Wants, patience: Patience, note: Callable[[str], None]) -> None:
        self._wants, self._patience, self._note = wants, patience, note
        self._attempt: Attempt | None = None
        self._attempt_id = ""
        self._ended_ids: set[str] = set()
        self._actors: dict[int, Any] = {}
        self._verdict: Verdict | None = None
        self._before: tuple[int, int] | None = None
        """The last attempt's size and step, until the next one has said where it goes on."""
        self._held: Counter[str] = Counter()
        self._order: Order | None = None
        self._began = self._seconds_to_start = self._saved_on_notice = 0.0
        self._seen_room: tuple[int, float] = 0, 0.0
        self._growing_from: int | None = None
        self._vain_growths = 0
        self._said: set[str] = set()
        self._lines: list[str] = []
        self.statuses: Sequence[Status] = ()

    def hear(
        self, beat: Beat, actor: Any, statuses: Sequence[Status] = ()
    ) -> tuple[Order | None, list[str]]:
        """Returns an order and lines for the log, both only for rank 0."""
        if beat.attempt in self._ended_ids:
            return None, []
        now = time.monotonic()
        if self._attempt is None or beat.attempt != self._attempt_id:
            self._ended_ids.add(self._attempt_id)
            self._attempt, self._attempt_id = Attempt(self._patience, now), beat.attempt
            self._actors, self._verdict, self._said = {}, None, set()
            self._began, self._seconds_to_start = now, 0.0
        self._attempt.hear(beat, now)
        self._actors[beat.rank] = actor
        if beat.rank != 0:
            return None, []
        self.statuses = statuses
        if beat.first_step is not None and self._before:
            self._note_restart(beat, *self._before)
        if beat.phase == "training" and not self._seconds_to_start:
            self._seconds_to_start = now - self._began
        order, self._order = self._order, None if self._order == "save" else self._order
        lines, self._lines = self._lines, []
        return order, lines

    def placed(self, node_of_each: list[str]) -> None:
        self._held = Counter(node_of_each)

    def room(self) -> int:
        room = nodes.room(self._wants.needs, self._held, nodes.unusable())
        if room < self._wants.least and self._before:
            self._say_once(f"Waiting for room for {self._wants.least} worker(s).")
        return room

    def nodes_to_avoid(self) -> set[str]:
        return nodes.unusable() if self._ended_ids - {""} else set()

    def stop(self) -> bool:
        """Returns whether there is work to save."""
        self._order = "stop"
        return self.is_at_work()

    def is_at_work(self) -> bool:
        leader = self._attempt and self._attempt.beats.get(0)
        return bool(leader and leader.phase not in ("starting", "idle") and not self._verdict)

    def ended(self, lost: list[int], cause: str, planned: bool) -> Verdict:
        """The controller has seen an error, and `lost` are the ranks whose processes are gone."""
        attempt, self._attempt = self._attempt, None
        self.statuses = [status._replace(phase="restarting") for status in self.statuses]
        self._ended_ids.add(self._attempt_id)
        self._order, self._lines = self._order if self._order == "stop" else None, []
        if attempt is None:
            return Verdict(f"The workers were lost as they started: {cause}")
        size = next(iter(attempt.beats.values())).size
        if any(beat.first_step is not None for beat in attempt.beats.values()):
            self._before = size, attempt.step
        if planned:
            verdict = Verdict(cause)
        else:
            names = [attempt.beats[rank].name for rank in lost if rank in attempt.beats]
            who = f"Rank {', '.join(names)} was lost" if names else "The workers lost each other"
            verdict = self._verdict or Verdict(f"{who} at step {attempt.step}: {cause}")
        self._kill()
        if not self._verdict:
            self._note(verdict.reason)
        return verdict

    def look(self) -> None:
        attempt, now = self._attempt, time.monotonic()
        if attempt is None or self._verdict:
            return
        if verdict := self._lost_node(attempt, now) or self._hang(attempt, now):
            self._verdict = verdict
            self._note(verdict.reason)
            self._kill()
        elif self._wants.on_cluster and self._seconds_to_start and not self._order:
            self._order = self._on_notice(now) or self._on_new_room(now)

    def _lost_node(self, attempt: Attempt, now: float) -> Verdict | None:
        silences = attempt.silences(now) if self._wants.on_cluster else {}
        alive = nodes.alive() if silences else {}
        for beat in {attempt.beats[rank].node: attempt.beats[rank] for rank in silences}.values():
            contact = nodes.contact(alive[beat.node]) if beat.node in alive else "refuses"
            if contact == "refuses" or (
                contact == "silent" and silences[beat.rank] > _SECONDS_CUT_OFF
            ):
                how = "has ended" if contact == "refuses" else "is cut off"
                return Verdict(f"The node of rank {beat.name} {how}, at step {attempt.step}.")
        return None

    def _hang(self, attempt: Attempt, now: float) -> Verdict | None:
        if not (hang := attempt.hang(now)):
            return None
        beat, text = hang
        # A download may take hours, and there is nothing to go by.
        if beat.phase == "starting" and beat.rank not in attempt.silences(now):
            self._say_once(text, key="starting")
            return None
        if self._patience.count_hang(beat) < _MOST_HANGS_IN_ONE_PLACE:
            return Verdict(text)
        advice = "It hangs there every time. If it is only slow, raise hang_seconds."
        return Verdict(f"{text}\n{advice}", hopeless=True)

    def _on_notice(self, now: float) -> Order | None:
        if not private.draining_nodes() & self._held.keys():
            return None
        self._say_once("A node has notice that it will be taken away.")
        if self._wants.may_regroup and self.room() >= self._wants.least:
            return "regroup"
        if now - self._saved_on_notice < _SECONDS_BETWEEN_SAVES_ON_NOTICE:
            return None
        self._saved_on_notice = now
        return "save"

    def _on_new_room(self, now: float) -> Order | None:
        size = self._held.total()
        if not 0 < size < self._wants.most or not self._wants.may_regroup:
            return None
        room = min(self._wants.most, nodes.room(self._wants.needs, self._held, set()))
        if room != self._seen_room[0]:
            self._seen_room = room, now
        # Nodes arrive one by one, and each restart costs a start. So wait for them a little.
        patience = self._seconds_to_start / 10 * 4**self._vain_growths
        if room <= size or now - self._seen_room[1] <= patience:
            return None
        self._seen_room = 0, now
        if (room := min(self._wants.most, self.room())) <= size:
            return None
        self._growing_from = size
        self._tell(f"There is room for {room} workers.")
        return "regroup"

    def _note_restart(self, beat: Beat, size: int, reached: int) -> None:
        assert beat.first_step is not None
        if self._growing_from:
            self._vain_growths = 0 if beat.size > self._growing_from else self._vain_growths + 1
        self._before = self._growing_from = None
        what = "Restarted" if beat.size == size else f"Resized from {size} to {beat.size} workers"
        cost = max(0, reached - beat.first_step)
        self._tell(f"{what} at step {beat.first_step}, at a cost of {cost} steps.")

    def _say_once(self, text: str, key: str = "") -> None:
        if (key or text) not in self._said:
            self._said.add(key or text)
            self._tell(text)

    def _tell(self, text: str) -> None:
        """While a run trains, its log is for rank 0 to write."""
        leader = self._attempt and self._attempt.beats.get(0)
        if self._wants.may_regroup and leader and leader.first_step is not None:
            self._lines.append(text)
        else:
            self._note(text)

    def _kill(self) -> None:
        while self._actors:
            ray.kill(self._actors.popitem()[1])
