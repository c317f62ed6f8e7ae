"""The state of a search: which trial trains next, and how far. It does no I/O of its own."""

from collections import deque
from collections.abc import Callable

from raytrain.engine.jobs import Report
from raytrain.search.policies import Policy
from raytrain.search.proposals import Proposer
from raytrain.store.trials import Trial

_UNSETTLED = ("pending", "running")


class Tournament:
    """Trials are created in cohorts, whose members wait for each other at each rung.

    Everything follows from the trials' records, so a sweep is restored by reading them again.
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
        self.policy, self.trials, self.budget = policy, trials, max(budget, len(trials))
        self._proposer, self._record = proposer, record
        self._ready: deque[Trial] = deque()
        self.running = 0
        proposer.remember(trials)
        for trial in trials:
            if trial.status in _UNSETTLED:
                trial.status = "pending"
                self._ready.append(trial)
        for cohort in {tuple(trial.cohort) for trial in trials if trial.status == "waiting"}:
            self._settle(*cohort)

    @property
    def over(self) -> bool:
        return not (self.running or self._ready) and len(self.trials) >= self.budget

    def peek(self) -> Trial | None:
        """The trial that should train next. A worker that would idle gets a new cohort."""
        if not self._ready and len(self.trials) < self.budget:
            first = len(self.trials)
            size = self.policy.cohort_size(first, self.budget - first)
            cohort = self._proposer.cohort(range(first, first + size), self.trials)
            if not (cohort or self.running):  # it has nothing more to offer, nor to learn
                self.budget = first
            for trial in cohort:
                trial.cohort = [first, first + len(cohort)]
            self.trials += cohort
            self._record(cohort)
            self._ready += cohort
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
            trial.warming_up = report.warming_up
        if report.error is not None:
            trial.status, trial.error = "failed", report.error
        elif report.diverged:
            trial.status = "diverged"
        elif report.arrived:
            trial.status, score = "waiting", report.present_score
            if report.step == report.steps:
                trial.status, score = "finished", report.score
            trial.rung_scores = [*trial.rung_scores[: trial.rung], score]
        self._record([trial])
        if trial.status != "running":
            self._left(trial)

    def stop(self, trial: Trial) -> None:
        """End a trial on somebody else's word."""
        trial.status, trial.rung_scores = "stopped", trial.rung_scores or [trial.score]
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

    def _left(self, trial: Trial) -> None:
        self.running -= 1
        self._settle(*trial.cohort)

    def _settle(self, first: int, end: int) -> None:
        cohort = self.trials[first:end]
        while waiting := [trial for trial in cohort if trial.status == "waiting"]:
            rung = min(trial.rung for trial in waiting)
            if any(trial.status in _UNSETTLED and trial.rung <= rung for trial in cohort):
                return
            going_on = self.policy.decide(rung, cohort, self.trials[:first])
            judged = [trial for trial in waiting if trial.rung == rung]
            for trial in judged:
                trial.status = "pending" if trial.number in going_on else "stopped"
                trial.rung += trial.number in going_on
            self._record(judged)
            # Ahead of new trials: results at full length are what the sweep is for.
            self._ready.extendleft(reversed([t for t in judged if t.status == "pending"]))
