"""Passing a run's stored history on to listeners, from the driver.

Each has a thread of its own, so one that is slow or broken costs neither the run nor the others.
"""

import contextlib
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from typing import NamedTuple

from raytrain.config import Config
from raytrain.credentials import public
from raytrain.errors import InputError, StorageError
from raytrain.output.log import show
from raytrain.results import Run
from raytrain.store.folder import Folder
from raytrain.store.history import read_steps
from raytrain.store.trials import CONCLUDED, Trial, trial_folder
from raytrain.watching.callback import Callback
from raytrain.watching.listeners import Hooks, Listener, Tracker
from raytrain.watching.rules import overrides

SECONDS_BETWEEN_LOOKS = 5.0
SECONDS_BEFORE_A_RETRY = 60.0
SECONDS_FOR_A_SILENT_TRACKER = 60.0
_STEPS_AT_ONCE = 200


class Source(NamedTuple):
    folder: Folder
    status: str
    step: int


def listeners_for(
    config: Config, callbacks: Sequence[Callback], sweep: Folder | None
) -> list[Listener]:
    hearing = (c for c in callbacks if overrides(c, "on_start", "on_metrics", "on_end"))
    listeners: list[Listener] = [Hooks(callback) for callback in hearing]
    for name in dict.fromkeys(config.trackers or ()):
        try:
            module = import_module(f"raytrain.watching.to_{name}")
        except ModuleNotFoundError as error:
            raise InputError(
                f"trackers={name} needs {error.name}. Run: pip install 'raytrain[{name}]'"
            ) from None
        listeners.append(getattr(module, name.title())(config.project, sweep))
    return listeners


def of_run(folder: Folder, step: int) -> Callable[[], list[Source]]:
    return lambda: [Source(folder, "running", step)]


def of_trials(sweep: Folder, trials: Sequence[Trial]) -> Callable[[], list[Source]]:
    """`trials` is the sweep's own list, which grows."""
    return lambda: [Source(trial_folder(sweep, t.number), t.status, t.steps) for t in list(trials)]


@contextlib.contextmanager
def feeding(listeners: Sequence[Listener], sources: Callable[[], list[Source]]) -> Iterator[None]:
    """However the block ends, the listeners hear all that was stored."""
    feeds = [_Feed(listener, sources) for listener in listeners]
    try:
        yield
    finally:
        for feed in feeds:
            feed.ending.set()
        for feed in feeds:
            feed.wait()


class _Feed:
    def __init__(self, listener: Listener, sources: Callable[[], list[Source]]) -> None:
        self._listener, self._sources = listener, sources
        self._at_first = {source.folder.path: source for source in sources()}
        self._settled: dict[str, tuple[str, int]] = {}
        self._open: dict[str, tuple[Run, int]] = {}
        self._last_error, self._active_at = "", time.monotonic()
        self.ending = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True, name="raytrain-feed")
        self._thread.start()

    def wait(self) -> None:
        """A callback may take as long as it likes, and a tracker as long as it gets on."""
        self._active_at = time.monotonic()
        while self._thread.is_alive():
            self._thread.join(0.1)
            silence = time.monotonic() - self._active_at
            if isinstance(self._listener, Tracker) and silence > SECONDS_FOR_A_SILENT_TRACKER:
                self._warn("it does not answer.")
                return

    def _run(self) -> None:
        pause, last = SECONDS_BETWEEN_LOOKS, False
        while not last:
            last, pause = self.ending.wait(pause), SECONDS_BETWEEN_LOOKS
            try:
                for source in self._sources():
                    self._look_at(source, last)
                if last:
                    self._listener.finish()
            except Exception as error:
                if not isinstance(self._listener, Tracker):
                    name, trace = self._listener.name, public(traceback.format_exc())
                    show(f"Warning: {name} failed, and is not called again.\n{trace}")
                    return
                self._warn(f"{type(error).__name__}: {error}")
                self._open.clear()  # opening again tells how much has arrived
                pause = SECONDS_BEFORE_A_RETRY

    def _look_at(self, source: Source, last: bool) -> None:
        folder, listener, key = source.folder, self._listener, source.folder.path
        state, concluded = (source.status, source.step), source.status in CONCLUDED
        if self._settled.get(key) == state and (concluded or not last):
            return
        first = self._at_first.get(key)
        if concluded and first and first[1:] == state and listener.has_all(folder, *state):
            self._settled[key] = state
            return
        run, heard = self._open.get(key, (None, 0))
        try:
            steps = read_steps(folder, heard)
            if steps and not run:  # only now has a worker filled in the settings
                run = Run(folder)
        except StorageError:  # a restart is rewriting the files, or the storage is down
            if last:
                raise
            return
        if run and key not in self._open:
            heard = listener.open(run, first.step if first else 0)
        if run:
            fresh = [step for step in steps if step > heard]
            for start in range(0, len(fresh), _STEPS_AT_ONCE):
                listener.send(run, {s: steps[s] for s in fresh[start : start + _STEPS_AT_ONCE]})
                self._active_at = time.monotonic()
            self._open[key] = run, max(fresh, default=heard)
        if run and (concluded or last):
            ended = Run(self._open.pop(key)[0].folder)
            listener.close(ended, source.status if concluded else ended.status)
            # A stopped trial may be revived, and then goes on from here.
            self._at_first[key] = source
        self._active_at = time.monotonic()
        if source.status != "running":
            self._settled[key] = state

    def _warn(self, problem: str) -> None:
        if problem != self._last_error:
            self._last_error = problem
            show(
                f"Warning: {self._listener.name} is behind: {public(problem)}\nThe run is not "
                "affected. If it has not caught up by the end, run the same name again.\n"
            )
