"""`fit` on Ray: one `TorchTrainer` for one run."""

import time
from concurrent.futures import wait

from raytrain.config import Config
from raytrain.output.log import Follower, show
from raytrain.recipe import Recipe, recipe_for
from raytrain.runtime import cluster, private
from raytrain.runtime.resources import worker_needs, worker_range
from raytrain.runtime.trainer import Launch, end
from raytrain.runtime.worker import Origin, join_group
from raytrain.store.folder import Folder
from raytrain.store.record import RUN
from raytrain.task import Task

SECONDS_BEFORE_WAIT_NOTICE = 20.0


def train_on_ray(task: Task, config: Config, folder: Folder) -> None:
    recipe, origin = recipe_for(task), Origin(folder.location, RUN)
    follow = Follower(folder)
    with cluster.placed(config, sweep=False) as (config, capacity):
        launch = Launch(
            lambda: _work(recipe, config, origin),
            config,
            folder,
            capacity.embedded,
            retries=config.max_failures,
        )
        try:
            notice_at = time.monotonic() + SECONDS_BEFORE_WAIT_NOTICE
            while wait([launch.done], timeout=0.2 if folder.is_local else 2).not_done:
                follow()
                if not follow.has_shown and time.monotonic() > notice_at:
                    show(waiting_notice(config) + "\n")
                    notice_at += 15 * SECONDS_BEFORE_WAIT_NOTICE
        finally:
            end([launch])
            follow()
            private.drop_pruned_checkpoints(folder)
    if error := launch.done.result():
        raise error


def waiting_notice(config: Config) -> str:
    return (
        f"Waiting for {worker_range(config)[0]} worker(s) with {worker_needs(config)} each "
        "to be scheduled and to set the task up."
    )


def _work(recipe: Recipe, config: Config, origin: Origin) -> None:
    group = join_group(origin)

    from raytrain.engine.blame import tagged_errors
    from raytrain.engine.loop import Training
    from raytrain.engine.process import torch_settings
    from raytrain.engine.workbench import Workbench
    from raytrain.runtime.reporter import Reporter

    folder = Folder(origin.storage)
    reporter = Reporter(folder, group)
    with tagged_errors(group.rank), torch_settings(config, group.device):
        bench = Workbench(recipe.build(), recipe.identity, config, group)
        training = Training(bench, config, folder, echo=False)
        if training.step:
            reporter.checkpoint(training.step)
        for progress in training.run():
            reporter.add(progress)
    reporter.close()
