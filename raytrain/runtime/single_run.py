"""`fit` on Ray: one `TorchTrainer` for one run."""

import contextlib
import functools
from concurrent.futures import wait

from raytrain.config import Config
from raytrain.errors import StorageError
from raytrain.output.log import Follower, Log, show
from raytrain.recipe import Recipe, recipe_for
from raytrain.runtime import cluster, private
from raytrain.runtime.worker import Origin, join_group
from raytrain.store.folder import Folder
from raytrain.store.record import RUN
from raytrain.task import Task


def train_on_ray(task: Task, config: Config, folder: Folder) -> None:
    recipe, origin, follow = recipe_for(task), Origin(folder.location, RUN), Follower(folder)
    with cluster.placed(config, sweep=False) as (config, capacity):
        # Not at the top: an embedded Ray loads Ray Train while its own processes start.
        from raytrain.runtime.trainer import Launch, WaitingNotice, end

        work = functools.partial(_work, recipe, config, origin)
        launch = Launch(work, config, folder, capacity.embedded, retries=config.max_failures)
        notice = WaitingNotice(config)
        try:
            while wait([launch.done], timeout=0.2 if folder.is_local else 2).not_done:
                follow()
                if notice.due() and not (follow.has_shown or capacity.embedded):
                    show(f"{notice.text}\n")
        finally:
            end([launch])
            follow()
            private.drop_pruned_checkpoints(folder)
    if error := launch.done.result():
        with contextlib.suppress(StorageError):
            Log(folder, echo=False)(f"Failed: {error}")
        raise error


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
