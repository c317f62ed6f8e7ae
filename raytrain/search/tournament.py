"""The state of a search: which trial trains next, and how far. It does no I/O of its own."""

from collections import deque
from collections.abc import Callable

from raytrain.credentials import public
from raytrain.engine.jobs import Report
from raytrain.search.policies import Policy
from raytrain.search.proposals import Proposer
from raytrain.store.trials import CONCLUDED, Trial

_UNSETTLED = ("pending", "running")


class Tournament:
    """Trials compete in cohorts, whose members wait for each other at each rung.

    A cohort is filled in waves, and each wave is proposed once the ones before it have reached
    the first rung. Everything follows from the trials' records, so reading them restores a sweep.
    """

    def __init__(
        self,
        policy: Policy,
        proposer: Proposer,
        budget: int,
        trials: list[Trial],
        record: Callable[[list[Trial]], None],
    ) -> None:
        """`record` is called with the trials that have changed, before any of them trains on."""
        self.policy, self.trials = policy, trials
        self._proposer, self._record = proposer, record
        self._ready: deque[Trial] = deque()
        self._cohorts: dict[int, list[Trial]] = {}
        self.running = 0
        if trials and len(trials) < trials[-1].wave[1]:  # the driver died while recording a wave
            del trials[trials[-1].wave[0] :]
        proposer.remember(trials)
        for trial in trials:
            self._cohorts.setdefault(trial.cohort, []).append(trial)
            if trial.status in _UNSETTLED:
                trial.status = "pending"
                self._ready.append(trial)
        self._vacancies = {
            key: cohort[0].cohort_size - len(cohort)
            for key, cohort in self._cohorts.items()
            if len(cohort) < cohort[0].cohort_size
        }
        self.budget = max(budget, self._promised())
        for key in self._cohorts:
            self._settle(key)

    @property
    def over(self) -> bool:
        return not (self.running or self._ready) and len(self.trials) >= self.budget

    def peek(self) -> Trial | None:
        """The trial that should train next. A worker that would idle gets a new cohort."""
        for key in list(self._vacancies):
            if not self._ready and not any(t.status in _UNSETTLED for t in self._cohorts[key]):
                self._add_wave(key)
        if not self._ready and (left := self.budget - self._promised()):
            key = len(self.trials)
            self._cohorts[key], self._vacancies[key] = [], self.policy.cohort_size(key, left)
            self._add_wave(key)
        return self._ready[0] if self._ready else None

    def start(self, trial: Trial) -> float:
        """Mark a trial as running, and return the share of the run that it should reach."""
        self._ready.remove(trial)
        trial.status = "running"
        self.running += 1
        self._record([trial])
        return self.policy.rungs[trial.rung]

    def report(self, trial: Trial, report: Report) -> None:
        if report.error is None:
            trial.steps, trial.score, trial.ema_decay = report.step, report.score, report.ema_decay
        if report.error is not None:
            trial.status, trial.error = "failed", public(report.error)
        elif report.diverged:
            trial.status = "diverged"
        elif report.finished:
            rungs_left = len(self.policy.rungs) - trial.rung
            trial.status, trial.stopped_early = "finished", report.stopped_early
            trial.rung_scores = trial.rung_scores[: trial.rung] + [report.score] * rungs_left
        elif report.arrived:
            trial.status = "waiting"
            if trial.score is None:  # the first rung may come before the first evaluation
                trial.score = report.present_score
            trial.rung_scores = [*trial.rung_scores[: trial.rung], report.present_score]
        self._record([trial])
        if trial.status != "running":
            self._left(trial)

    def stop(self, trial: Trial) -> None:
        """End a trial on somebody else's word."""
        trial.status = "stopped"
        self._record([trial])
        self._left(trial)

    def put_back(self, trial: Trial) -> None:
        """A running trial was interrupted, and is to go on when there is time."""
        trial.status = "pending"
        self.running -= 1
        self._ready.appendleft(trial)
        self._record([trial])

    def hurry(self, trial: Trial) -> None:
        """Send a waiting trial on, ahead of all others and without waiting for its cohort."""
        trial.status, trial.rung = "pending", trial.rung + 1
        self._record([trial])
        self._ready.appendleft(trial)

    def _promised(self) -> int:
        return len(self.trials) + sum(self._vacancies.values())

    def _add_wave(self, key: int) -> None:
        cohort, first, vacancies = self._cohorts[key], len(self.trials), self._vacancies.pop(key)
        size = min(vacancies, self.policy.wave_size(first))
        wave = self._proposer.wave(range(first, first + size), self.trials)
        for trial in wave:
            trial.cohort, trial.cohort_size = key, len(cohort) + vacancies
            trial.wave = [first, first + len(wave)]
        if 0 < len(wave) < vacancies:
            self._vacancies[key] = vacancies - len(wave)
        elif not (wave or cohort or self.running):  # a user's searcher has nothing more to offer
            self.budget = first
        self.trials += wave
        cohort += wave
        self._record(wave)
        self._ready += wave
        self._settle(key)

    def _left(self, trial: Trial) -> None:
        self.running -= 1
        self._settle(trial.cohort)

    def _settle(self, key: int) -> None:
        cohort = self._cohorts[key]
        while key not in self._vacancies and (
            waiting := [t for t in cohort if t.status == "waiting"]
        ):
            rung = min(trial.rung for trial in waiting)
            if any(trial.status in _UNSETTLED and trial.rung <= rung for trial in cohort):
                return
            judged = [trial for trial in waiting if trial.rung == rung]
            going_on = [t for t in self.policy.decide(rung, cohort) if t in judged]
            for trial in judged:
                trial.status = "stopped"
            for trial in going_on:
                trial.status, trial.rung = "pending", rung + 1
            self._record(judged)
            # Ahead of new trials: results at full length are what the sweep is for.
            self._ready.extendleft(reversed(going_on))
        if all(trial.status in CONCLUDED for trial in cohort) and key not in self._vacancies:
            self._revive_if_no_finisher(cohort)

    def _revive_if_no_finisher(self, cohort: list[Trial]) -> None:
        """If all that went on have diverged or failed, the best that was stopped gets its turn."""
        if any(trial.status == "finished" for trial in self.trials):
            return
        last = len(self.policy.rungs) - 1
        for rung in reversed(range(last)):
            stopped = [
                trial for trial in cohort if trial.status == "stopped" and trial.rung == rung
            ]
            for trial in self.policy.decide(rung, stopped)[:1] if stopped else ():
                trial.status, trial.rung = "pending", last
                self._record([trial])
                self._ready.appendleft(trial)
                return
