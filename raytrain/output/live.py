"""A picture that is redrawn in place, in a terminal or a notebook. In a log there is none."""

import contextlib
import io
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console, RenderableType

from raytrain.output.log import routine_lines_hidden

Picture = Callable[[], RenderableType]

_ERASE_BELOW, _DOWN, _SAVE_CURSOR, _RESTORE_CURSOR = "\x1b[J", "\x1bD", "\x1b7", "\x1b8"
_NOTEBOOK_COLUMNS = 110


@contextlib.contextmanager
def showing(picture: Picture, wanted: bool) -> Iterator[None]:
    """Keep `picture` up to date from a thread, and leave its last state behind."""
    console = Console(stderr=True)
    in_terminal = sys.stderr.isatty() and console.is_interactive
    if not (wanted and (console.is_jupyter or in_terminal)):
        yield
        return
    screen = _Notebook(picture) if console.is_jupyter else _Terminal(picture, console)
    over = threading.Event()

    def keep_drawing() -> None:
        while not over.wait(screen.seconds_between_frames):
            with contextlib.suppress(OSError):  # a terminal that has gone must not end the run
                screen.draw()

    thread = threading.Thread(target=keep_drawing, daemon=True, name="raytrain-display")
    thread.start()
    try:
        with routine_lines_hidden():
            yield
    finally:
        over.set()
        thread.join()
        with contextlib.suppress(OSError):
            screen.close()


def _lines(picture: Picture, width: int, colors: Any = None) -> list[str]:
    text = io.StringIO()
    options: Any = {"force_terminal": bool(colors), "force_jupyter": False, "highlight": False}
    Console(file=text, width=width, color_system=colors, **options).print(picture())
    return [line.rstrip() for line in text.getvalue().splitlines()]


class _Terminal:
    """Draws below the cursor, and puts the cursor back.

    rich's `Live` erases upwards, which eats a debugger's prompt and whatever C code or a loader
    process has written, and it sends redirected standard output to the terminal. This changes no
    mode of the terminal either, so a killed process leaves nothing to reset.
    """

    seconds_between_frames = 0.5

    def __init__(self, picture: Picture, console: Console) -> None:
        self._picture, self._console, self._stream = picture, console, sys.stderr
        self.drawn = False
        self._streams = contextlib.ExitStack()
        self._streams.enter_context(contextlib.redirect_stderr(_Erasing(sys.stderr, self)))
        if sys.stdout.isatty():
            self._streams.enter_context(contextlib.redirect_stdout(_Erasing(sys.stdout, self)))

    def draw(self) -> None:
        lines = self._render()[: max(1, self._console.height - 2)]
        room = f"{_DOWN * len(lines)}\x1b[{len(lines)}A"  # scrolls if need be, and keeps the column
        below = "".join(f"\n{line}" for line in lines)
        # Another thread may print just before the frame or just after it. A lock is no answer: a
        # loader's process could be forked while it is held.
        self.drawn = True
        self._write(f"{room}{_SAVE_CURSOR}{below}{_RESTORE_CURSOR}")
        self.drawn = True

    def close(self) -> None:
        self._streams.close()
        self.drawn = False
        self._write("".join(f"\n{line}" for line in self._render()) + "\n")

    def _render(self) -> list[str]:
        return _lines(self._picture, self._console.width - 1, self._console.color_system)

    def _write(self, text: str) -> None:
        encoding = self._console.encoding
        self._stream.write(_ERASE_BELOW + text.encode(encoding, "replace").decode(encoding))
        self._stream.flush()


class _Erasing:
    """A stream that takes the picture away before it writes."""

    def __init__(self, stream: Any, terminal: _Terminal) -> None:
        self._stream, self._terminal = stream, terminal

    def write(self, text: str) -> int:
        drawn, self._terminal.drawn = self._terminal.drawn, False
        self._stream.write(_ERASE_BELOW + text if drawn else text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _Notebook:
    """One output of plain text, which every front end can show and update."""

    seconds_between_frames = 1.0

    def __init__(self, picture: Picture) -> None:
        self._picture = picture
        self._shown = self._bundle()
        display = sys.modules["IPython.display"].display
        self._handle = display(self._shown, raw=True, display_id=True)

    def draw(self) -> None:
        if (bundle := self._bundle()) != self._shown:
            self._handle.update(bundle, raw=True)
            self._shown = bundle

    close = draw

    def _bundle(self) -> dict[str, str]:
        return {"text/plain": "\n".join(_lines(self._picture, _NOTEBOOK_COLUMNS))}
