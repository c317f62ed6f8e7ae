"""A worker's side of the watch: a thread that reports its pulse and brings back orders."""

import contextlib
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

import ray

from raytrain.engine.worker.pulse import Pulse
from raytrain.errors import StorageError
from raytrain.runtime.hangs import Beat
from raytrain.runtime.watch import Wants

_SECONDS_BEFORE_A_STACK = 1.0
_WAITING_PLACES = ("/torch/distributed/", "/torch/autograd/", "/raytrain/engine/worker/group.py")
_PLUMBING = ("/raytrain/engine/", "/raytrain/runtime/", "/ray/", "/threading.py", "/torch/nn/")


class Line(NamedTuple):
    """How a group of workers and its controller reach the tower."""

    tower: Any
    group: str
    wants: Wants

    def ask(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        """Call a method of the group's `Watch`."""
        answer = self.tower.ask.remote(self.group, self.wants, method, *arguments)
        return ray.get(answer, timeout=timeout)


@contextlib.contextmanager
def beating(line: Line, rank: int, size: int) -> Iterator[Pulse]:
    pulse, over, thread = Pulse(), threading.Event(), threading.get_ident()
    context = ray.get_runtime_context()
    attempt, node, actor = (
        context.get_placement_group_id(),
        context.get_node_id(),
        context.current_actor,
    )
    name = f"{rank} (process {os.getpid()} on {socket.gethostname()})"

    def send(*stack: Any) -> None:
        place = pulse.phase, pulse.step, pulse.batches
        beat = Beat(attempt, rank, size, name, node, pulse.run, *place, pulse.first_step, *stack)
        statuses = [] if rank else pulse.statuses()
        # Training must not depend on the tower, nor a busy tower be sent more.
        with contextlib.suppress(ray.exceptions.RayError, StorageError):
            order, lines = line.ask("hear", beat, actor, statuses, timeout=10)
            pulse.order = order or pulse.order
            for text in lines:
                pulse.log(text)

    def keep_sending() -> None:
        place, since = None, 0.0
        while not over.is_set():
            if place != (place := (pulse.phase, pulse.step, pulse.batches)):
                since = time.monotonic()
            still = pulse.phase != "idle" and time.monotonic() - since > _SECONDS_BEFORE_A_STACK
            send(*_whereabouts(thread) if still else ())
            over.wait(0.25 if rank == 0 else 1.0)  # only rank 0 takes orders

    threading.Thread(target=keep_sending, daemon=True, name="raytrain-heartbeat").start()
    try:
        yield pulse
    finally:
        over.set()
        pulse.phase = "idle"
        send()


def _whereabouts(thread: int) -> tuple[str, bool]:
    """The thread's stack, and whether it is only waiting for other ranks."""
    frames = traceback.extract_stack(sys._current_frames()[thread])
    waiting = any(place in frames[-1].filename for place in _WAITING_PLACES)
    own = [f for f in frames[:-1] if not any(place in f.filename for place in _PLUMBING)]
    return "".join(traceback.format_list([*own, frames[-1]][-8:])).rstrip(), waiting
