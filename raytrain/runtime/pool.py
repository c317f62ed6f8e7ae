"""Warm worker groups: long-lived `TorchTrainer` runs that take trial after trial.

The driver owns them, because Tune drops its actors when trials pause, and because the head is not
a spot node.
"""

import contextlib
import functools
import itertools
import time
from typing import Any

import ray

from raytrain.engine.jobs import Plan, Report
from raytrain.errors import RaytrainError
from raytrain.runtime import cluster
from raytrain.runtime.mailbox import Mailbox
from raytrain.runtime.resources import Capacity, groups_that_fit
from raytrain.runtime.trainer import Launch, WorkersLost, end
from raytrain.runtime.worker import Origin, join_group
from raytrain.store.folder import Folder
from raytrain.store.record import SWEEP

_SECONDS_BETWEEN_LOOKS = 2.0
_MOST_FALSE_STARTS = 3
_GROUPS = "groups"


class Pool:
    def __init__(self, plan: Plan, capacity: Capacity, most_groups: int) -> None:
        self._plan, self._capacity, self._most = plan, capacity, most_groups
        self._folder = Folder(plan.storage)
        self._origin = Origin(plan.storage, SWEEP)
        self._names = (f"group-{number}" for number in itertools.count())
        self._launches: dict[str, Launch] = {}
        self._false_starts = 0
        self._looked_at = time.monotonic()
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

    def maintain(self) -> None:
        """Replace groups that have ended, and add groups as the cluster grows."""
        if (
            not self._capacity.embedded
            and time.monotonic() > self._looked_at + _SECONDS_BETWEEN_LOOKS
        ):
            self._capacity, self._looked_at = cluster.cluster_capacity(), time.monotonic()
        for name in [name for name, launch in self._launches.items() if launch.done.done()]:
            self._bury(name, self._launches.pop(name).done.result())
        # After a shrink there are fewer to replace. Groups that are alive are never sent away.
        for name in itertools.islice(self._names, max(0, self.size - len(self._launches))):
            self._launches[name] = Launch(
                functools.partial(_serve, name, self.mailbox, self._plan, self._origin),
                self._plan.config,
                self._folder / f"{_GROUPS}/{name}",
                self._capacity.embedded,
                retries=0,
            )

    def close(self) -> None:
        launches = list(self._launches.values())
        with contextlib.suppress(ray.exceptions.RayError):
            self.mailbox.close.remote()
            end(launches)
            ray.kill(self.mailbox)
        self._folder.delete(_GROUPS)

    def _bury(self, name: str, error: RaytrainError | None) -> None:
        error = error or WorkersLost("A worker group ended by itself.")
        lost = isinstance(error, WorkersLost)
        if ray.get(self.mailbox.group_ended.remote(name, Report.failure(error), lost)):
            self._false_starts = 0
            return
        self._false_starts += 1
        if not lost or self._false_starts >= _MOST_FALSE_STARTS * self.size:
            raise error


def _serve(name: str, mailbox: Any, plan: Plan, origin: Origin) -> None:
    group = join_group(origin)

    from raytrain.engine.blame import tagged_errors
    from raytrain.engine.trials import TrialWorker

    worker, report = TrialWorker(plan, group), None
    while job := group.share(
        ray.get(mailbox.exchange.remote(name, report)) if group.rank == 0 else None
    ):
        try:
            with tagged_errors(group.rank):
                report = worker.run(job)
        except RaytrainError as error:
            # Other ranks may be stuck in a collective, and a CUDA error outlasts its cause.
            if group.size > 1 or group.device.type != "cpu":
                raise
            report = Report.failure(error)
        if report.error:
            worker.forget()
