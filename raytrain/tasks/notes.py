"""What a task has to say about its data."""

import logging

import raytrain


def say(task: raytrain.Task, message: str) -> None:
    """It goes into the run's log. `check` shows it too if it begins with "Warning: "."""
    if task.worker_rank == 0:
        logging.getLogger("raytrain.task").warning(message)
