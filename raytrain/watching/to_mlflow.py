"""MLflow: a run for each run, and a parent for a sweep's trials."""

import os
import re
import time
from collections.abc import Mapping
from typing import Any

from mlflow import MlflowClient, get_tracking_uri
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from raytrain.places import lasting_place
from raytrain.results import Run, Sweep
from raytrain.store.folder import Folder
from raytrain.watching.listeners import Steps, Tracker, origin_of, outcome_of, settings_of

_SENT = "raytrain.last_step"
_MOST_METRICS = 900  # a larger batch is split, and its tag could then arrive without its metrics
_LONGEST_VALUE = 6000
_STATES = {"unfinished": "KILLED", "diverged": "FAILED", "failed": "FAILED"}


class Mlflow(Tracker):
    name = "mlflow"

    def __init__(self, project: str | None, sweep: Folder | None) -> None:
        self._project = project or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "raytrain"
        self._sweep = sweep
        self._client: Any = None
        self._parent: str | None = None
        self._ids: dict[str, str] = {}

    def open(self, run: Run, began_at: int) -> int:
        self._client = self._client or MlflowClient(_lasting_store())
        if self._sweep and not self._parent:
            self._parent = self._resume(self._sweep, origin_of(Sweep(self._sweep))).info.run_id
        tracked = self._resume(run.folder, origin_of(run))
        self._ids[run.path] = tracked.info.run_id
        self._describe(run, {})
        return int(tracked.data.tags.get(_SENT, 0))

    def send(self, run: Run, steps: Steps) -> None:
        now, last = int(1000 * time.time()), max(steps)
        batch: list[Metric] = []
        for step, metrics in steps.items():
            batch += [Metric(_key(name), value, now, step) for name, value in metrics.items()]
            if len(batch) + 2 * len(metrics) > _MOST_METRICS or step == last:
                tags = [RunTag(_SENT, str(step))]
                self._client.log_batch(self._ids[run.path], batch, tags=tags, synchronous=True)
                batch = []

    def close(self, run: Run, status: str) -> None:
        self._describe(run, outcome_of(run, status))
        self._client.set_terminated(self._ids.pop(run.path), _STATES.get(status, "FINISHED"))
        self.remember(run.folder, ended=[status, run.step])

    def finish(self) -> None:
        if self._sweep and self._parent:
            best = Sweep(self._sweep).best
            if best:
                facts = {"best_trial": best.folder.name, "score": best.score}
                self._client.log_batch(self._parent, tags=_tags(facts), synchronous=True)
            self._client.set_terminated(self._parent, "FINISHED" if best else "KILLED")

    def _resume(self, folder: Folder, origin: Mapping[str, Any]) -> Any:
        """The folder's MLflow run, which is new if this store does not have it."""
        client = self._client
        try:
            known = self.recall(folder).get("id")
            if known and (tracked := client.get_run(known)).info.lifecycle_stage == "active":
                client.update_run(known, "RUNNING")
                return tracked
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        found = client.get_experiment_by_name(self._project)
        experiment = found.experiment_id if found else client.create_experiment(self._project)
        tags = {tag.key: tag.value for tag in _tags(origin)}
        tags |= {"mlflow.parentRunId": self._parent} if self._parent else {}
        tracked = client.create_run(experiment, tags=tags, run_name=folder.name)
        self.remember(folder, id=tracked.info.run_id)
        return tracked

    def _describe(self, run: Run, facts: Mapping[str, Any]) -> None:
        """MLflow's parameters cannot change, so a continued run's new values become tags."""
        identifier = self._ids[run.path]
        before = self._client.get_run(identifier).data.params
        now = {_key(name): str(value)[:_LONGEST_VALUE] for name, value in settings_of(run).items()}
        new = [Param(name, value) for name, value in now.items() if name not in before]
        changed = {f"now.{k}": value for k, value in now.items() if before.get(k, value) != value}
        tags = _tags({**facts, **changed})
        self._client.log_batch(identifier, params=new, tags=tags, synchronous=True)


def _lasting_store() -> str:
    """By default MLflow writes into the working directory."""
    uri = get_tracking_uri()
    path = re.sub(r"^(sqlite:///|file://)", "", uri)
    if ":" in path or path == "databricks":
        return uri
    return uri.removesuffix(path) + lasting_place(path)


def _key(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)


def _tags(facts: Mapping[str, Any]) -> list[RunTag]:
    return [RunTag(f"raytrain.{name}", str(value)) for name, value in facts.items()]
