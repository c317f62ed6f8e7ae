"""TensorBoard event files, on any storage and with no background thread."""

import struct
import time
from collections.abc import Mapping
from typing import Any

from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from raytrain.errors import InputError
from raytrain.store.folder import Folder


class EventWriter:
    def __init__(self, folder: Folder, step: int) -> None:
        self._folder = folder
        self._name = f"tensorboard/events.out.tfevents.{time.time():.6f}"
        self._pending = bytearray()
        self._add(file_version="brain.Event:2")
        # Tells TensorBoard to forget what an interrupted attempt logged after this point.
        self._add(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, step: int, metrics: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        self._add(step=step, summary=Summary(value=values))

    def previews(self, step: int, previews: Mapping[str, Any]) -> None:
        for name, item in previews.items():
            if isinstance(item, str):
                # Indented, so that TensorBoard shows it as typed and not as Markdown.
                shown = summary.text(f"preview/{name}", "    " + item.replace("\n", "\n    "))
            elif _is_image(item):
                layout = "NCHW"[-item.ndim :]
                shown = summary.image(f"preview/{name}", item, dataformats=layout)
            else:
                raise InputError(
                    f"preview() cannot show {name!r}, a {type(item).__name__}. Give a string, or "
                    "images shaped [H, W], [C, H, W] or [N, C, H, W]."
                )
            self._add(step=step, summary=shown)

    def flush(self) -> None:
        if self._pending:
            self._folder.append(self._name, bytes(self._pending))
            self._pending.clear()

    def _add(self, **fields: Any) -> None:
        data = Event(wall_time=time.time(), **fields).SerializeToString()
        for block in (struct.pack("<Q", len(data)), data):
            self._pending += block + struct.pack("<I", masked_crc32c(block))


def _is_image(item: Any) -> bool:
    shape: Any = getattr(item, "shape", ())
    return len(shape) == 2 or (len(shape) in (3, 4) and shape[-3] in (1, 3, 4))
