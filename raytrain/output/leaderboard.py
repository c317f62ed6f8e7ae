"""A sweep's progress: a line in its log for each trial, and a live table on a terminal."""

import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from raytrain.config import Config
from raytrain.output.log import Log, brief, short
from raytrain.store.folder import Folder
from raytrain.store.trials import Trial

_ROWS = 10
_SECONDS_BETWEEN_PROGRESS_LINES = 30.0


def standings(trials: Sequence[Trial], config: Config, rows: int) -> Table:
    """The best trials: those that have come furthest first, since only they can win."""
    scored = [t for t in trials if t.score is not None and t.status not in ("diverged", "failed")]
    order = sorted(
        scored, key=lambda t: (t.status != "finished", -t.rung, config.sign * (t.score or 0.0))
    )
    names = list(dict.fromkeys(name for trial in order[:rows] for name in trial.settings))
    table = Table(box=None, pad_edge=False)
    for heading in ("trial", *names, "ema_decay", "steps", config.metric, "status"):
        table.add_column(Text(heading), justify="right", overflow="fold")
    for t in order[:rows]:
        cells = (t.number, *map(t.settings.get, names), t.ema_decay, t.steps, t.score, t.status)
        table.add_row(*(Text("-" if cell is None else short(cell)) for cell in cells))
    return table


class Leaderboard(contextlib.AbstractContextManager["Leaderboard"]):
    def __init__(self, folder: Folder, config: Config) -> None:
        self._config = config
        self._trials: Sequence[Trial] = []
        self._budget = 0
        self._first_with_error: dict[str, int] = {}
        self._progress_at = time.monotonic()
        console = Console(stderr=True)
        self._live = None
        if console.is_terminal:
            self._live = Live(
                console=console, get_renderable=self._table, transient=True, refresh_per_second=2
            )
        self.note = Log(folder, echo=True)

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *exception: Any) -> None:
        if self._live:
            self._live.stop()

    def follow(self, trials: Sequence[Trial], budget: int) -> None:
        """`trials` is the sweep's own list, which grows."""
        self._trials, self._budget = trials, budget

    def changed(self, trial: Trial) -> None:
        if trial.status in ("pending", "running", "waiting"):
            quiet_for = time.monotonic() - self._progress_at
            if not trial.steps or quiet_for < _SECONDS_BETWEEN_PROGRESS_LINES:
                return
        self._progress_at = time.monotonic()
        score = {} if trial.score is None else {self._config.metric: trial.score}
        line = f"trial {trial.number} {trial.status} at step {trial.steps}  "
        line += brief(trial.settings | score)
        if trial.error:
            first = self._first_with_error.setdefault(trial.error.splitlines()[-1], trial.number)
            line += f"\n{trial.error}" if first == trial.number else f"  as trial {first} did"
        self.note(line)

    def _table(self) -> Table:
        trials = list(self._trials)
        table = standings(trials, self._config, _ROWS)
        counts = Counter(trial.status for trial in trials)
        states = ", ".join(f"{count} {status}" for status, count in counts.items())
        table.caption = f"{self._budget} trials: {states}"
        table.caption_justify, table.min_width = "left", len(table.caption)
        return table
