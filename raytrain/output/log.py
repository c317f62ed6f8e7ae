"""`log.txt`, and showing it on the terminal."""

import contextlib
import re
import sys
import threading
import time
from collections.abc import Iterator, Mapping

from raytrain.credentials import public
from raytrain.errors import StorageError
from raytrain.store.folder import Folder

PART_BYTES = 32 * 1024

_ROUTINE = re.compile(
    r"^[\d-]+ [\d:]+  (step \d+/|trial \d+ (?!failed|diverged)[a-z ]+ at step \d).*\n", re.MULTILINE
)
_displays: list[None] = []


@contextlib.contextmanager
def routine_lines_hidden() -> Iterator[None]:
    """While a live display says the same, the lines of steps and trials are only in the file."""
    _displays.append(None)
    try:
        yield
    finally:
        _displays.pop()


def show(text: str) -> None:
    """Progress goes to standard error, which leaves standard output to results."""
    if text := _ROUTINE.sub("", text) if _displays else text:
        sys.stderr.write(text)
        sys.stderr.flush()


def short(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
    return str(value)


def brief(values: Mapping[str, object]) -> str:
    return "  ".join(f"{name}={short(value)}" for name, value in values.items())


class _Tail:
    """The end of a log.

    An object store can only rewrite a file, so there the log goes on in a new part once the last
    has `PART_BYTES`. Writers and readers all see that from its size.
    """

    def __init__(self, folder: Folder, stem: str = "log") -> None:
        self._folder, self._stem = folder, stem
        parts = (re.fullmatch(rf"{stem}_(\d+)\.txt", name) for name in folder.names())
        self._part = max((int(part[1]) for part in parts if part), default=0)
        self._content = bytearray()

    def read_on(self) -> bytes:
        """The whole lines that were added since the last call."""
        lines = b""
        while True:
            data = self._folder.read_if_there(self._name(), len(self._content)) or b""
            if self._folder.is_local:  # the rest is still being written
                data = data[: data.rfind(b"\n") + 1]
            self._content += data
            lines += data
            if self._folder.is_local or len(self._content) < PART_BYTES:
                return lines
            self._part, self._content = self._part + 1, bytearray()

    def append(self, line: bytes) -> None:
        if self._folder.is_local:
            self._folder.append(self._name(), line)
            return
        self.read_on()  # another process may have had its turn
        self._folder.write(self._name(), bytes(self._content), line)
        self._content += line

    def _name(self) -> str:
        return f"{self._stem}_{self._part:05d}.txt" if self._part else f"{self._stem}.txt"


class Log:
    """Time-stamped lines, from any thread. One process at a time writes a folder's log."""

    def __init__(self, folder: Folder, echo: bool, stem: str = "log") -> None:
        self._folder, self._stem = folder, stem
        self._echo = echo
        self._lock = threading.Lock()
        self._tail: _Tail | None = None

    def __call__(self, message: str) -> None:
        with self._lock:
            line = f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {public(message)}\n"
            if self._echo:
                show(line)
            self._tail = self._tail or _Tail(self._folder, self._stem)
            self._tail.append(line.encode(errors="backslashreplace"))


class Follower:
    """Shows the lines that a worker adds to a log."""

    def __init__(self, folder: Folder) -> None:
        self._tail = _Tail(folder)
        self._tail.read_on()
        self.has_shown = False

    def __call__(self) -> None:
        with contextlib.suppress(StorageError):  # whether an outage ends the run is up to rank 0
            lines = self._tail.read_on()
            self.has_shown |= bool(lines)
            show(lines.decode(errors="replace"))
