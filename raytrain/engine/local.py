"""A run in this process, for `workers=0`."""

from raytrain.config import Config
from raytrain.engine.group import Group
from raytrain.engine.loop import Training
from raytrain.engine.process import local_device, torch_settings
from raytrain.engine.workbench import Workbench
from raytrain.recipe import identity_of
from raytrain.store.folder import Folder
from raytrain.task import Task


def train_here(task: Task, config: Config, folder: Folder) -> None:
    group = Group(local_device(config))
    with torch_settings(config, group.device):
        bench = Workbench(task, identity_of(task), config, group)
        for _ in Training(bench, config, folder, echo=True).run():
            pass
