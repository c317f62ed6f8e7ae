"""Warm worker groups: long-lived `TorchTrainer` runs that take trial after trial.

The driver owns them, because Tune drops its actors when trials pause, and because the head is not
a spot node.
"""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import ray

from raytrain.engine.jobs import Plan, Report
from raytrain.errors import RaytrainError, Regroup, WorkersLost
from raytrain.runtime import cluster
from raytrain.runtime.heartbeat import Line
from raytrain.runtime.mailbox import Mailbox
from raytrain.runtime.resources import Capacity, groups_that_fit
from raytrain.runtime.tower import Supervisor
from raytrain.runtime.trainer import Launch, WaitingNotice, end
from raytrain.runtime.worker import Origin, joined_group
from raytrain.store.folder import Folder
from raytrain.store.manifests import committed_steps
from raytrain.store.trials import trial_folder

_SECONDS_BETWEEN_LOOKS = 2.0
_MOST_FALSE_STARTS = 3
_GROUPS = "groups"


class Pool:
    def __init__(
        self,
        plan: Plan,
        origin: Origin,
        capacity: Capacity,
        most_groups: int,
        note: Callable[[str], None],
    ) -> None:
        self._plan, self._origin = plan, origin
        self._capacity, self._most = capacity, most_groups
        self._folder = Folder(plan.storage)
        self._names = (f"group-{number}" for number in itertools.count())
        self._launches: dict[str, Launch] = {}
        self._false_starts = 0
        self._look_at = 0.0
        self._note, self._notice = note, WaitingNotice(plan.config)
        self._supervisor = Supervisor(plan.config.hang_seconds, note)
        self.statuses = self._supervisor.statuses
        self.mailbox: Any = (
            ray.remote(Mailbox)
            .options(
                num_cpus=0,
                max_concurrency=100_000,
                label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
            )
            .remote(plan.config.max_failures)
        )

    @property
    def size(self) -> int:
        """How many trials may run at once."""
        return min(self._most, groups_that_fit(self._plan.config, self._capacity))

    def maintain(self, open_trials: int) -> None:
        """Replace lost groups, add some as the cluster grows, and free those with no trial left."""
        self._supervisor.poll()
        if open_trials < self._most:
            self._most = open_trials
            self.mailbox.keep_at_most.remote(open_trials)
        if not self._capacity.embedded and time.monotonic() > self._look_at:
            self._look_at = time.monotonic() + _SECONDS_BETWEEN_LOOKS
            self._capacity = cluster.cluster_capacity()
            if self._notice.due() and not ray.get(self.mailbox.has_groups.remote()):
                self._note(self._notice.text)
        for name in [name for name, launch in self._launches.items() if launch.done.done()]:
            self._bury(name, self._launches.pop(name).done.result())
        for name in itertools.islice(self._names, max(0, self.size - len(self._launches))):
            self._launches[name] = Launch(
                functools.partial(_serve, name, self.mailbox, self._plan, self._origin),
                self._plan.config,
                self._folder / f"{_GROUPS}/{name}",
                self._capacity.embedded,
                self._supervisor,
                restarts=False,
            )

    def close(self) -> None:
        launches = list(self._launches.values())
        with contextlib.suppress(ray.exceptions.RayError), self._supervisor:
            self.mailbox.close.remote()
            try:
                while self._supervisor.stop() and not all(one.done.done() for one in launches):
                    self._supervisor.poll()  # trials that are cut short take a checkpoint
                    time.sleep(0.1)
            finally:
                end(launches)
            ray.kill(self.mailbox)
        self._folder.delete(_GROUPS)

    def _bury(self, name: str, error: RaytrainError | None) -> None:
        self._supervisor.forget(name)
        if error is None:  # it was no longer needed
            return
        lost, planned = isinstance(error, WorkersLost), isinstance(error, Regroup)
        trial = ray.get(self.mailbox.trial_of.remote(name))
        saved = [] if trial is None else committed_steps(trial_folder(self._folder, trial))
        facts = Report.failure(error), lost, planned, max(saved, default=0)
        if ray.get(self.mailbox.group_ended.remote(name, *facts)):
            self._false_starts = 0
            return
        self._false_starts += 1
        if not lost or self._false_starts >= _MOST_FALSE_STARTS * self.size:
            raise error


def _serve(name: str, mailbox: Any, plan: Plan, origin: Origin, line: Line) -> None:
    with joined_group(origin, line, plan.config) as group:
        from raytrain.engine.trials import TrialWorker

        worker, report = TrialWorker(plan, group), None
        group.pulse.phase = "idle"
        while job := group.share(
            ray.get(mailbox.exchange.remote(name, report)) if group.rank == 0 else None
        ):
            report = worker.attempt(job)
            # Other ranks may be stuck in a collective, and a CUDA error outlasts its cause.
            if report.error and (group.size > 1 or group.device.type != "cpu"):
                raise report.exception()
