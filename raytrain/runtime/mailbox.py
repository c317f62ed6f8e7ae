"""The actor through which trials reach warm worker groups."""

import asyncio
import math
from collections import Counter
from typing import Any

from raytrain.engine.jobs import Job, Report


class Mailbox:
    """A job outlives the group that took it: if the group is lost, the next free one goes on."""

    def __init__(self, max_failures: int) -> None:
        self._max_failures = max_failures
        self._queue: list[Job] = []
        self._answers: dict[int, asyncio.Future[Report]] = {}
        self._idle: dict[str, asyncio.Future[Job | None]] = {}
        self._busy: dict[str, Job] = {}
        self._last_trial: dict[str, int] = {}
        self._losses: Counter[tuple[int, int]] = Counter()
        self._gone: set[str] = set()
        self._most_groups = math.inf
        self._closed = False

    async def run(self, job: Job) -> Report:
        if self._closed:
            return Report(cancelled=True)
        # A trial whose actor was restarted asks again for what is already under way.
        if job.trial not in self._answers:
            self._answers[job.trial] = asyncio.get_running_loop().create_future()
            self._queue.append(job)
        answer = self._answers[job.trial]
        self._dispatch()
        return await asyncio.shield(answer)

    async def exchange(self, group: str, report: Report | None) -> Job | None:
        """Hand in a group's last report, and wait for its next job. None means that it may end."""
        if report is not None:
            self._answer(group, report)
        if self._closed or group in self._gone:
            return None
        turn = self._idle[group] = asyncio.get_running_loop().create_future()
        self._dispatch()
        return await turn

    async def trial_of(self, group: str) -> int | None:
        return self._busy[group].trial if group in self._busy else None

    async def group_ended(
        self, group: str, report: Report, lost: bool, planned: bool, saved: int
    ) -> bool:
        """Fail or requeue the group's job. Returns whether it had ever asked for one.

        Only losses since the trial's newest checkpoint, of step `saved`, count against it.
        """
        self._gone.add(group)
        if turn := self._idle.pop(group, None):
            turn.set_result(None)
        job = self._busy.get(group)
        if job and (planned or (lost and self._losses[job.trial, saved] < self._max_failures)):
            self._losses[job.trial, saved] += lost
            self._queue.insert(0, self._busy.pop(group)._replace(step=None))
            self._dispatch()
        else:
            self._answer(group, report)
        return self._last_trial.pop(group, None) is not None or turn is not None

    async def keep_at_most(self, groups: int) -> None:
        """Let idle groups end once there are more than this, so that their GPUs are freed."""
        self._most_groups = groups
        self._dispatch()

    async def has_groups(self) -> bool:
        return bool(self._idle or self._busy)

    async def close(self) -> None:
        self._closed = True
        self._queue, self._busy = [], {}
        while self._idle:
            self._idle.popitem()[1].set_result(None)
        while self._answers:
            self._answers.popitem()[1].set_result(Report(cancelled=True))

    def _answer(self, group: str, report: Report) -> None:
        if job := self._busy.pop(group, None):
            self._answers.pop(job.trial).set_result(report)

    def _dispatch(self) -> None:
        while self._queue and self._idle:
            job = self._queue.pop(0)
            holders = (g for g in self._idle if self._last_trial.get(g) == job.trial)
            group: Any = next(holders, None) or next(iter(self._idle))
            self._busy[group], self._last_trial[group] = job, job.trial
            self._idle.pop(group).set_result(job)
        while self._idle and len(self._idle) + len(self._busy) > self._most_groups:
            self._idle.pop(next(iter(self._idle))).set_result(None)
