"""Ctrl-C and SIGTERM, held back until a checkpoint is taken."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from raytrain.errors import Terminated


@contextlib.contextmanager
def saving_first(ask_to_stop: Callable[[], bool]) -> Iterator[None]:
    """`ask_to_stop` says whether there is anything to wait for. A second signal does not wait."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[BaseException] = []
    process = os.getpid()

    def handle(number: int, frame: Any) -> None:
        if os.getpid() != process:  # a loader process, which its parent will end
            return
        caught.append(KeyboardInterrupt() if number == signal.SIGINT else Terminated())
        if len(caught) > 1 or not ask_to_stop():
            raise caught[-1]
        os.write(2, b"Taking a checkpoint first. Interrupt again to stop without one.\n")

    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            if (before := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                stack.callback(signal.signal, number, before)
                signal.signal(number, handle)
        yield
    if caught:
        raise caught[0]
