"""Ray's own messages go to `ray.txt`. What a task prints or warns of still shows."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from raytrain.errors import StorageError
from raytrain.output.log import Log
from raytrain.runtime import private
from raytrain.store.folder import Folder

_SERVICES = ("raylet", "autoscaler", "gcs_server")
_ACTORS = ("TrainController", "SynchronizationActor", "PlacementGroupCleaner", "RaytrainTrial")


@contextlib.contextmanager
def chatter_to_file(folder: Folder) -> Iterator[None]:
    log = Log(folder, echo=False, stem="ray")

    def keep(text: str) -> None:
        with contextlib.suppress(StorageError):  # an error would end Ray's thread
            log(text)

    def take_output(batch: Mapping[str, Any]) -> bool:
        source = batch.get("actor_name") or batch.get("pid")
        if is_rays := source in _SERVICES + _ACTORS:
            keep(f"({source}) " + "\n".join(batch["lines"]))
        return is_rays

    def take_record(record: logging.LogRecord) -> bool:
        keep(f"({record.name}) {logging.Formatter().format(record)}")
        return False

    with contextlib.ExitStack() as stack:
        stack.enter_context(private.diverted_output(take_output))
        for handler in logging.getLogger("ray").handlers:
            handler.addFilter(take_record)
            stack.callback(handler.removeFilter, take_record)
        yield
