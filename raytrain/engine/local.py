"""A run in this process, for `workers=0`."""

import gc
import weakref
from collections.abc import Sequence

import torch

from raytrain.config import Config
from raytrain.engine.loop import Training
from raytrain.engine.workbench import Workbench
from raytrain.engine.worker.group import Group
from raytrain.engine.worker.interrupts import Interrupts
from raytrain.engine.worker.process import local_device, torch_settings
from raytrain.errors import Regroup, WorkerError
from raytrain.output.progress import RunPicture
from raytrain.recipe.identity import identity_of
from raytrain.recipe.parcels import Parcel
from raytrain.store.folder import Folder
from raytrain.task import Task


def train_here(
    task: Task, config: Config, folder: Folder, rules: Sequence[Parcel], picture: RunPicture
) -> None:
    group = Group(local_device(config))
    picture.statuses = group.pulse.statuses
    trained: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def attempt(bench: Workbench) -> None:
        training = Training(bench, config, folder, echo=True, rules=rules)
        parameters = training.learner.optimizer.parameters
        if not training.step and any(id(p) in trained for p in parameters):
            raise WorkerError(
                "Memory ran out before the first checkpoint, and model() cannot give the initial "
                "weights again. Build the model in model(), and run it again."
            )
        try:
            for progress in training.run():
                if progress.order:
                    return
        finally:
            group.pulse.phase = "idle"
            if group.pulse.step:
                trained.update({id(p): p for p in parameters})

    with torch_settings(config, group.device), Interrupts(group.pulse.ask_to_stop):
        while True:
            bench = Workbench(task, identity_of(task), config, group)
            bench.keep_for_reuse()
            try:
                return attempt(bench)
            except Regroup:
                bench.reset_for(config)
            del bench
            gc.collect()
