"""A sweep's progress: a line in its log for each trial, and a table for the live display."""

import time
from collections import Counter
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from raytrain.config import Config
from raytrain.output.log import Log, brief, short
from raytrain.output.progress import Statuses, bar
from raytrain.output.status import clock
from raytrain.store.folder import Folder
from raytrain.store.trials import Trial, by_standing

_ROWS, _BARS = 10, 4
_SECONDS_BETWEEN_PROGRESS_LINES = 30.0


def standings(trials: Sequence[Trial], metric: str, sign: int, rows: int) -> Table:
    order = [trial for trial in by_standing(trials, sign) if trial.has_standing]
    names = list(dict.fromkeys(name for trial in order[:rows] for name in trial.settings))
    table = Table(box=None, pad_edge=False)
    for heading in ("trial", *names, "ema_decay", "steps", metric, "status"):
        table.add_column(Text(heading), justify="right", overflow="fold")
    for t in order[:rows]:
        cells = (t.number, *map(t.settings.get, names), t.ema_decay, t.steps, t.score, t.state)
        table.add_row(*(Text("-" if cell is None else short(cell)) for cell in cells))
    return table


class Leaderboard:
    def __init__(self, folder: Folder, config: Config) -> None:
        self._config = config
        self.metric = config.metric
        """If it is unset, only a trial can tell whether there is validation data."""
        self._trials: Sequence[Trial] = []
        self._budget = 0
        self._first_with_error: dict[str, int] = {}
        self._began = self._progress_at = time.monotonic()
        self.statuses: Statuses = list
        self.note = Log(folder, echo=True)

    def follow(self, trials: Sequence[Trial], budget: int) -> None:
        """`trials` is the sweep's own list, which grows."""
        self._trials, self._budget = trials, budget

    def changed(self, trial: Trial) -> None:
        if trial.status in ("pending", "running", "waiting"):
            quiet_for = time.monotonic() - self._progress_at
            if not trial.steps or quiet_for < _SECONDS_BETWEEN_PROGRESS_LINES:
                return
        self._progress_at = time.monotonic()
        score = {} if trial.score is None else {self.metric: trial.score}
        line = f"trial {trial.number} {trial.state} at step {trial.steps}  "
        line += brief(trial.settings | score)
        if trial.error:
            first = self._first_with_error.setdefault(trial.error.splitlines()[-1], trial.number)
            line += f"\n{trial.error}" if first == trial.number else f"  as trial {first} did"
        self.note(line)

    def picture(self) -> RenderableType:
        trials = list(self._trials)
        counts = Counter(trial.status for trial in trials)
        states = "".join(f"{count} {status}, " for status, count in counts.items())
        facts = f"  {self._budget} trials: {states}{clock(time.monotonic() - self._began)} elapsed"
        running = {trial.number for trial in trials if trial.status == "running"}
        bars = [
            Text.assemble(f"trial {int(status.run):<3} ", bar(status))
            for status in self.statuses()
            if status.phase != "idle" and int(status.run) in running
        ]
        table = standings(trials, self.metric, self._config.sign, _ROWS)
        title = Text.assemble((self._config.name or "", "bold"), facts)
        return Group(title, *bars[:_BARS], *([table] if table.rows else []))
