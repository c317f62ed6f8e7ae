"""One trial going on from another's checkpoint."""

from raytrain.config import Config
from raytrain.engine.learning.schedule import resolve
from raytrain.store.folder import Folder
from raytrain.store.manifests import committed_steps, prune, read_manifest, write_manifest
from raytrain.store.record import RUN, read_record, stored


def copy_run(source: Folder, target: Folder) -> None:
    """Replace the target's record, history and checkpoints with the source's newest."""
    prune(target, keep=[])
    target.delete("metrics")
    steps = committed_steps(source)
    if not steps:
        return
    manifest = read_manifest(source, steps[0])
    history = [f"metrics/{name}" for name in source.names("metrics")]
    for name in (RUN, *history, *manifest["files"]):
        target.write(name, source.read(name))
    write_manifest(target, manifest)


def inherit_run(source: Folder, target: Folder, config: Config) -> None:
    """Make the target a copy of the source that continues under `config`."""
    copy_run(source, target)
    record = read_record(target, RUN)
    before = Config(**record["config"])
    config = resolve(config, before.steps, before)
    config = config.replace(minimize=before.minimize, maximize=before.maximize)
    target.write_json(RUN, record | {"config": stored(config)})
