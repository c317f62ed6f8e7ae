"""`check`: a few real steps in this process, and what they show about a task."""

from typing import Any

from raytrain.api import read_request
from raytrain.checking.findings import Findings
from raytrain.config import SweepConfig, split_sweep, validate
from raytrain.task import Task


def check(task: Task | type[Task] | str, **settings: Any) -> Findings:
    """Train, evaluate, save and continue `task` for a few steps, without Ray, and keep nothing.

    The arguments are those of `fit` or `tune`. What would stop a run at once is raised, as it is
    there. What would go wrong later is in the result's `faults` and `warnings`.
    """
    settings, of_sweep = split_sweep(settings)
    validate(SweepConfig, of_sweep)
    task, _, config = read_request(task, settings)

    from raytrain.checking.examination import examine

    return examine(task, config)
