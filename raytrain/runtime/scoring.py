"""`evaluate` and `predict` on Ray."""

import functools
import tempfile
from concurrent.futures import wait
from typing import TYPE_CHECKING, Any

from raytrain.config import Config
from raytrain.output.log import show
from raytrain.recipe.shipping import Recipe, recipe_for
from raytrain.runtime import cluster
from raytrain.runtime.chatter import chatter_to_file
from raytrain.runtime.heartbeat import Line
from raytrain.runtime.tower import Supervisor
from raytrain.runtime.worker import Origin, joined_group
from raytrain.store.folder import Folder
from raytrain.store.record import RUN
from raytrain.task import Task

if TYPE_CHECKING:
    from raytrain.engine.scoring import Request


def score_on_ray(task: Task, config: Config, request: "Request") -> Any:
    recipe, origin = recipe_for(task), Origin(request.location, RUN)
    with (
        tempfile.TemporaryDirectory() as scratch,  # only the controller writes, and it is here
        chatter_to_file(Folder(request.location)),
        cluster.placed(config, sweep=False) as (config, capacity),
        Supervisor(config.hang_seconds, lambda text: show(f"{text}\n")) as supervisor,
    ):
        from raytrain.runtime.trainer import Launch, WaitingNotice, end

        work = functools.partial(_work, recipe, config, request, origin)
        folder, notice = Folder(scratch) / "scoring", WaitingNotice(config)
        launch = Launch(work, config, folder, capacity.embedded, supervisor, restarts=True)
        try:
            while wait([launch.done], timeout=0.1).not_done:
                supervisor.poll()
                if notice.due() and not (capacity.embedded or launch.line.ask("is_at_work")):
                    show(f"{notice.text}\n")
        finally:
            end([launch])
    if error := launch.done.result():
        raise error
    return launch.value


def _work(recipe: Recipe, config: Config, request: "Request", origin: Origin, line: Line) -> Any:
    with joined_group(origin, line, config) as group:
        from raytrain.engine.scoring import score
        from raytrain.engine.worker.blame import tagged_errors

        with tagged_errors(group.rank):
            return score(recipe.build(), config, request, group)
