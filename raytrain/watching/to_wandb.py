"""Weights & Biases: a run for each run, and a group for a sweep's trials."""

import os
import secrets
from typing import Any

import wandb

from raytrain.places import lasting_place
from raytrain.results import Run
from raytrain.store.folder import Folder
from raytrain.watching.listeners import Steps, Tracker, origin_of, outcome_of, settings_of

# By default it uploads the command line, the console and the git remote, any of which may hold a
# storage's credentials, and watches the driver's hardware, which does not train.
_ONLY_WHAT_IS_SENT: dict[str, Any] = {
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
}


class Wandb(Tracker):
    name = "wandb"

    def __init__(self, project: str | None, sweep: Folder | None) -> None:
        self._project = project or os.environ.get("WANDB_PROJECT") or "raytrain"
        self._group = sweep.name if sweep else None
        self._runs: dict[str, Any] = {}

    def open(self, run: Run, began_at: int) -> int:
        known = self.recall(run.folder)
        identifier = known.get("id") or secrets.token_hex(8)
        self.remember(run.folder, id=identifier)
        if run.path not in self._runs:
            self._runs[run.path] = wandb.init(
                project=self._project,
                dir=lasting_place(os.environ.get("WANDB_DIR", os.getcwd())),
                id=identifier,
                resume="allow",
                name=f"{self._group}/{run.folder.name}" if self._group else run.folder.name,
                group=self._group,
                reinit="create_new",
                settings=wandb.Settings(quiet=True, silent=bool(self._group), **_ONLY_WHAT_IS_SENT),
            )
        tracked = self._runs[run.path]
        tracked.config.update(settings_of(run) | origin_of(run), allow_val_change=True)
        # A server knows what reached it before a kill. Offline there is only our own note.
        return max(0, tracked.step - 1) if tracked.resumed else known.get("step", 0)

    def send(self, run: Run, steps: Steps) -> None:
        for step, metrics in steps.items():
            self._runs[run.path].log(dict(metrics), step=step, commit=True)
        self.remember(run.folder, step=max(steps))

    def close(self, run: Run, status: str) -> None:
        tracked = self._runs.pop(run.path)
        tracked.config.update(settings_of(run), allow_val_change=True)
        tracked.summary.update(outcome_of(run, status))
        tracked.finish(exit_code=int(status in ("unfinished", "diverged", "failed")))
        self.remember(run.folder, ended=[status, run.step])
