"""`fit` on Ray: one `TorchTrainer` for one run."""

import contextlib
import functools
from collections.abc import Sequence
from concurrent.futures import wait

from raytrain.config import Config
from raytrain.engine.worker.interrupts import Interrupts
from raytrain.errors import RaytrainError, Regroup, StorageError
from raytrain.output.log import Follower, Log, show
from raytrain.output.progress import RunPicture
from raytrain.recipe.parcels import Parcel
from raytrain.recipe.shipping import Recipe, recipe_for
from raytrain.runtime import cluster, private
from raytrain.runtime.chatter import chatter_to_file
from raytrain.runtime.heartbeat import Line
from raytrain.runtime.tower import Supervisor
from raytrain.runtime.worker import Origin, joined_group
from raytrain.store.folder import Folder
from raytrain.store.record import RUN
from raytrain.task import Task


def train_on_ray(
    task: Task, config: Config, folder: Folder, rules: Sequence[Parcel], picture: RunPicture
) -> None:
    recipe, origin, follow = recipe_for(task), Origin(folder.location, RUN), Follower(folder)
    log = Log(folder, echo=False)
    with chatter_to_file(folder), cluster.placed(config, sweep=False) as (config, capacity):
        work = functools.partial(_work, recipe, config, rules, origin)
        try:
            with contextlib.ExitStack() as stack:
                stack.callback(private.drop_pruned_checkpoints, folder)
                stack.callback(follow)
                supervisor = stack.enter_context(Supervisor(config.hang_seconds, log))
                picture.statuses = supervisor.statuses
                _supervise(work, config, folder, capacity.embedded, supervisor, follow)
        except RaytrainError as error:
            with contextlib.suppress(StorageError):
                log(f"Failed: {error}")
            raise


def _supervise(
    work: functools.partial[None],
    config: Config,
    folder: Folder,
    embedded: bool,
    supervisor: Supervisor,
    follow: Follower,
) -> None:
    # Not at the top: an embedded Ray loads Ray Train while its own processes start.
    from raytrain.runtime.trainer import Launch, WaitingNotice, end

    with Interrupts() as interrupts:
        launch = Launch(work, config, folder, embedded, supervisor, restarts=True)
        notice, turns, saving = WaitingNotice(config), 0, False
        try:
            while wait([launch.done], timeout=0.1).not_done:
                if interrupts.caught and supervisor.stop():
                    saving = True
                elif interrupts.caught and wait([launch.done], 3 * saving).not_done:
                    return  # after a moment to hear whether the save has failed
                supervisor.poll()
                if (turns := turns + 1) % (2 if folder.is_local else 20) == 0:
                    follow()
                if notice.due() and not (follow.has_shown or embedded):
                    show(f"{notice.text}\n")
        finally:
            end([launch])
        if error := launch.done.result():
            raise error


def _work(
    recipe: Recipe, config: Config, rules: Sequence[Parcel], origin: Origin, line: Line
) -> None:
    with joined_group(origin, line, config) as group:
        from raytrain.engine.loop import Training
        from raytrain.engine.workbench import Workbench
        from raytrain.engine.worker.blame import tagged_errors
        from raytrain.engine.worker.process import torch_settings
        from raytrain.runtime.reporter import Reporter

        folder = Folder(origin.storage)
        reporter = Reporter(folder, group)
        with tagged_errors(group.rank), torch_settings(config, group.device):
            bench = Workbench(recipe.build(), recipe.identity, config, group)
            training = Training(bench, config, folder, echo=False, rules=rules)
            if training.step:
                reporter.checkpoint(training.step)
            for progress in training.run():
                reporter.add(progress)
                if progress.order == "stop":
                    break
                if progress.order == "regroup" and not training.over:
                    raise Regroup(f"Step {progress.step} is saved, and the workers regroup")
        group.pulse.phase = "idle"
        reporter.close()
