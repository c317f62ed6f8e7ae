"""`log.txt`, and showing it on the terminal."""

import sys
import time
from collections.abc import Mapping

from raytrain.store.folder import Folder

LOG = "log.txt"


def show(text: str) -> None:
    """Progress goes to standard error, which leaves standard output to results."""
    sys.stderr.write(text)
    sys.stderr.flush()


def short(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
    return str(value)


def brief(values: Mapping[str, object]) -> str:
    return "  ".join(f"{name}={short(value)}" for name, value in values.items())


class Log:
    """Time-stamped lines. One process at a time writes a folder's log."""

    def __init__(self, folder: Folder, echo: bool) -> None:
        self._folder = folder
        self._echo = echo

    def __call__(self, message: str) -> None:
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {message}\n"
        if self._echo:
            show(line)
        self._folder.append(LOG, line.encode(errors="backslashreplace"))


class Follower:
    """Shows the lines that a worker adds to a log."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._position = len(self._unseen(0))
        self.has_shown = False

    def __call__(self) -> None:
        data = self._unseen(self._position)
        whole_lines = data[: data.rfind(b"\n") + 1]
        self._position += len(whole_lines)
        self.has_shown |= bool(whole_lines)
        show(whole_lines.decode(errors="replace"))

    def _unseen(self, position: int) -> bytes:
        return self._folder.read(LOG, position) if self._folder.exists(LOG) else b""
