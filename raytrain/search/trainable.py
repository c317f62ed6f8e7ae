"""The actor that stands for a trial in Tune. The training happens in a warm worker group."""

import signal
from collections.abc import Mapping
from typing import Any

import ray
from ray import tune

from raytrain.config import Config, with_settings
from raytrain.credentials import public_values
from raytrain.engine.jobs import Job, Report
from raytrain.search.inheritance import copy_run, inherit_run
from raytrain.search.sealed import Key
from raytrain.store.folder import Folder
from raytrain.store.trials import trial_folder

ORDER = "raytrain_order"
REPORT = "raytrain_report"
# What Tune hears of a trial with no finite score. ASHA lets NaN through, and infinity breaks it.
_WORST = 1e30


def settings_of(tune_config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in tune_config.items() if name != ORDER}


class WarmTrial(tune.Trainable):
    mailbox: Any
    storage: Key
    base: Config

    def setup(self, config: dict[str, Any]) -> None:
        self._step: int | None = None

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.setup(new_config)
        return True

    def step(self) -> dict[str, Any]:
        job = Job(int(self.trial_name), settings_of(self.config), step=self._step)
        job = job._replace(**self.config[ORDER])
        report: Report = ray.get(self.mailbox.run.remote(job))
        self._step = report.step
        ended = report.cancelled or report.error is not None or report.diverged
        done = ended or report.out_of_time or report.finished
        score = report.score if report.finished else report.present_score
        return report.metrics | {
            "score": self.base.sign * _WORST if ended or score is None else score,
            "step": report.step,
            "done": done,
            REPORT: public_values(report._replace(metrics={})),  # Tune stores it
        }

    def cleanup(self) -> None:
        # Tune also terminates an actor that is already leaving. Ray's handler would then raise in
        # the middle of its exit, and print a traceback on the user's terminal.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Only a user's scheduler asks for this, to pause a trial or to copy it to another."""
        copy_run(self._folder(), Folder(checkpoint_dir) / "run")
        Folder(checkpoint_dir).write_json("trial.json", self.trial_name)

    def load_checkpoint(self, checkpoint: Any) -> None:
        saved = Folder(checkpoint)
        if saved.read_json("trial.json") != self.trial_name:
            config, _ = with_settings(self.base, settings_of(self.config))
            inherit_run(saved / "run", self._folder(), config)

    def _folder(self) -> Folder:
        return trial_folder(Folder(self.storage.location), int(self.trial_name))
