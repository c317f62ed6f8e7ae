"""Telling a hung group of workers from a slow one, and finding the worker at fault."""

from collections import Counter, defaultdict
from typing import NamedTuple

from raytrain.engine.worker.pulse import Phase

_USUAL_SECONDS = {"training": 300.0}
_OTHER_SECONDS = 1800.0
_TIMES_THE_SLOWEST = 10
_SECONDS_OF_SILENCE = 3.0
_DOING = {
    "starting": "while setting up",
    "warming": "in step {}",
    "training": "in step {}",
    "evaluating": "in the evaluation after step {}",
    "saving": "while saving step {}",
}


class Beat(NamedTuple):
    attempt: str
    rank: int
    size: int
    name: str
    node: str
    run: str
    phase: Phase
    step: int
    batches: int
    first_step: int | None
    stack: str = ""
    """Only from a worker that has stood still for a moment."""
    waiting: bool = False

    @property
    def place(self) -> tuple[Phase, int, int]:
        return self.phase, self.step, self.batches


class Patience:
    """How long to wait. It learns from every group of a run or a sweep."""

    def __init__(self, hang_seconds: float | None) -> None:
        self._given = hang_seconds
        self._slowest: dict[Phase, float] = defaultdict(float)
        self._hangs: Counter[tuple[str, Phase, int]] = Counter()

    def learn(self, phase: Phase, seconds: float) -> None:
        self._slowest[phase] = max(self._slowest[phase], seconds)

    def count_hang(self, beat: Beat) -> int:
        """Returns how often this place has hung."""
        self._hangs[beat.run, beat.phase, beat.step] += 1
        return self._hangs[beat.run, beat.phase, beat.step]

    def limit(self, beat: Beat) -> float:
        phase = beat.phase
        usual = _USUAL_SECONDS.get(phase, _OTHER_SECONDS)
        if self._given and phase in ("starting", "saving"):
            return max(self._given, usual)
        if self._given:
            return self._given * (_TIMES_THE_SLOWEST if phase == "warming" else 1)
        # What stood still here before may only have been slow.
        hangs = self._hangs[beat.run, phase, beat.step]
        return max(usual, _TIMES_THE_SLOWEST * self._slowest[phase]) * 2**hangs


class Attempt:
    """What has been heard from one start of a group."""

    def __init__(self, patience: Patience, now: float) -> None:
        self._patience, self._moved_at = patience, now
        self.beats: dict[int, Beat] = {}
        self._heard_at: dict[int, float] = {}

    def hear(self, beat: Beat, now: float) -> None:
        before = self.beats.get(beat.rank)
        if before is None or before.place != beat.place:
            if before:
                self._patience.learn(before.phase, now - self._moved_at)
            self._moved_at = now
        self.beats[beat.rank], self._heard_at[beat.rank] = beat, now

    @property
    def step(self) -> int:
        return max(beat.step for beat in self.beats.values())

    def silences(self, now: float) -> dict[int, float]:
        """The seconds since each rank that has fallen silent was heard."""
        seconds = {rank: now - heard_at for rank, heard_at in self._heard_at.items()}
        return {rank: s for rank, s in seconds.items() if s > _SECONDS_OF_SILENCE}

    def hang(self, now: float) -> tuple[Beat, str] | None:
        """The worker that holds up the group for too long, and what to say about it."""
        busy = [beat for beat in self.beats.values() if beat.phase != "idle"]
        if not busy:
            return None
        silent = self.silences(now)
        # On a GPU the others run on into their next step before they have to wait.
        beat = min(busy, key=lambda b: (b.rank not in silent, b.waiting, b.step, b.rank))
        if beat.rank in silent:  # its last word may be from well before it stopped
            peer = next((b for b in busy if b.rank not in silent), beat)
            beat = beat._replace(run=peer.run, phase=peer.phase, step=peer.step)
        if (seconds := now - self._moved_at) < self._patience.limit(beat):
            return None
        text = f"Rank {beat.name} has stood still for {seconds:.0f} s "
        text += _DOING[beat.phase].format(beat.step)
        if beat.rank in silent:
            return beat, f"{text}. Its process does not answer."
        return beat, f"{text}, at:\n{beat.stack}"
