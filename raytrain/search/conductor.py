"""The driver's side of a sweep: the tournament with its files, its log and its limits."""

import math
import time
from typing import Any

from raytrain.config import Config, with_settings
from raytrain.engine.jobs import Job, Report
from raytrain.errors import ContinuationError, InputError, StorageError, WorkerError
from raytrain.output.leaderboard import Leaderboard
from raytrain.search.inheritance import inherit_run
from raytrain.search.policies import Policy
from raytrain.search.proposals import Proposer
from raytrain.search.tournament import Tournament
from raytrain.store.folder import Folder
from raytrain.store.trials import (
    CONCLUDED,
    Trial,
    drop_weights,
    ranked,
    read_trials,
    trial_folder,
    write_trial,
)

_SAME_ERRORS_TO_GIVE_UP = 3
_SECONDS_BETWEEN_REPORTS = 60.0
_LOSERS = ("stopped", "diverged", "failed")


class Conductor:
    def __init__(
        self,
        folder: Folder,
        config: Config,
        policy: Policy,
        proposer: Proposer,
        budget: int,
        max_seconds: float | None,
        board: Leaderboard,
    ) -> None:
        self.folder, self._config, self._board = folder, config, board
        self._deadline = time.time() + (max_seconds or math.inf)
        self._seconds_per_run: float | None = None
        self._errors: list[Report] = []
        self._warnings: set[str] = set()
        self._hurried: Trial | None = None
        trials = read_trials(folder)
        self._any_trained = any(trial.steps for trial in trials)
        self._winner = next(iter(ranked(trials, config.sign)), None)
        for trial in trials:
            if trial.status == "failed" and not self._any_trained:
                trial.status, trial.error = "pending", None  # the task may have been mended since
            elif trial.status in CONCLUDED and trial is not self._winner:
                drop_weights(trial_folder(folder, trial.number))  # in case a kill came first
        self._concluded = {t.number for t in trials if t.status in CONCLUDED}
        self._record([trial for trial in trials if trial.inherit is not None])
        self.tournament = Tournament(policy, proposer, budget, trials, self._record)
        board.follow(trials, self.tournament.budget)

    @property
    def out_of_time(self) -> bool:
        return time.time() >= self._deadline

    @property
    def open_trials(self) -> int:
        """How many trials have training ahead of them, at the most."""
        return self.tournament.budget - len(self._concluded)

    @property
    def over(self) -> bool:
        return self.tournament.over or (self.out_of_time and not self.tournament.running)

    def announce(self, how: str) -> None:
        going_on = f", of which {len(self._concluded)} have ended" * self._any_trained
        self._board.note(
            f"{'Continuing' if going_on else 'Starting'} {self.folder}: "
            f"{self.tournament.budget} trials{going_on}, {how}"
        )

    def peek(self) -> Trial | None:
        if self.out_of_time:
            return None
        self._hurry_if_late()
        return self.tournament.peek()

    def start(self, trial: Trial) -> Job:
        until = self.tournament.start(trial)
        return Job(
            trial.number, trial.settings, until, None, _SECONDS_BETWEEN_REPORTS, self._deadline
        )

    def report(self, trial: Trial, report: Report) -> None:
        if isinstance(error := report.exception(), StorageError | ContinuationError):
            raise error  # no fault of the trial's, which goes on when the sweep is continued
        for warning in report.warnings:
            if warning not in self._warnings:
                self._warnings.add(warning)
                self._board.note(f"trial {trial.number}: {warning}")
        if report.error is None:
            self._any_trained, self._board.metric = True, report.metric
            if report.steps_trained:
                self._seconds_per_run = report.seconds * report.steps / report.steps_trained
        self.tournament.report(trial, report)
        if trial.status == "running" and report.out_of_time:
            self.tournament.put_back(trial)
        if report.error is not None and not self._any_trained:
            self._errors.append(report)
            self._give_up_on_repeated_error()

    def _record(self, changed: list[Trial]) -> None:
        for trial in changed:
            write_trial(self.folder, trial)
        for trial in changed:
            if trial.inherit is not None:
                source, target = (
                    trial_folder(self.folder, n) for n in (trial.inherit, trial.number)
                )
                inherit_run(source, target, with_settings(self._config, trial.settings)[0])
                self._board.note(
                    f"trial {trial.number} goes on from trial {trial.inherit}'s weights"
                )
                trial.inherit = None
                write_trial(self.folder, trial)
            if trial.status in CONCLUDED:
                self._concluded.add(trial.number)
            else:  # a stopped trial may be revived
                self._concluded.discard(trial.number)
            if trial.status == "finished":
                self._challenge_winner(trial)
            elif trial.status in _LOSERS:
                drop_weights(trial_folder(self.folder, trial.number))
            self._board.changed(trial)

    def _challenge_winner(self, trial: Trial) -> None:
        both = [trial, self._winner] if self._winner and self._winner is not trial else [trial]
        self._winner = next(iter(ranked(both, self._config.sign)), None)
        for loser in both:
            if loser is not self._winner:
                drop_weights(trial_folder(self.folder, loser.number))

    def _hurry_if_late(self) -> None:
        """Only a full-length trial can win, so make sure that one ends before the time is up."""
        if self._winner or self._seconds_per_run is None or self._deadline == math.inf:
            return
        if self._hurried is None or self._hurried.status in _LOSERS:
            if time.time() + 1.5 * self._seconds_per_run < self._deadline:
                return
            trials, sign = self.tournament.trials, self._config.sign
            scored: Any = [t for t in trials if t.score is not None and t.status not in _LOSERS]
            self._hurried = min(scored, key=lambda t: (-t.steps, sign * t.score), default=None)
        if self._hurried and self._hurried.status == "waiting":
            self.tournament.hurry(self._hurried)

    def _give_up_on_repeated_error(self) -> None:
        errors = self._errors
        enough = min(_SAME_ERRORS_TO_GIVE_UP, self.tournament.budget)
        if len(errors) >= enough and len({str(e.error).splitlines()[-1] for e in errors}) == 1:
            if isinstance(errors[0].exception(), InputError):
                raise errors[0].exception()
            raise WorkerError(f"The first {len(errors)} trials all failed alike. {errors[0].error}")
