"""Ctrl-C and SIGTERM, held back until it is safe to stop."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Sequence
from typing import Any, Self

from raytrain.errors import Terminated


class Interrupts(contextlib.AbstractContextManager["Interrupts"]):
    """The first signal is raised when the block ends, and a second one at once."""

    def __init__(
        self,
        worth_waiting: Callable[[], bool] = lambda: True,
        signals: Sequence[int] = (signal.SIGINT, signal.SIGTERM),
        notice: bytes = b"Stopping after a checkpoint. Interrupt again to stop without one.\n",
    ) -> None:
        self._signals, self._notice = signals, notice
        self.caught: KeyboardInterrupt | None = None
        self._worth_waiting, self._process = worth_waiting, os.getpid()
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in self._signals:
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, kind: Any, *exception: Any) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self.caught and kind is None:  # an error may say that the checkpoint has failed
            raise self.caught

    def _handle(self, number: int, frame: Any) -> None:
        if os.getpid() != self._process:  # a loader process, which its parent will end
            return
        first, self.caught = not self.caught, _SIGNALS[number]()
        if not first or not self._worth_waiting():
            raise self.caught
        os.write(2, self._notice)


_SIGNALS: dict[int, type[KeyboardInterrupt]] = {
    signal.SIGINT: KeyboardInterrupt,
    signal.SIGTERM: Terminated,
}
