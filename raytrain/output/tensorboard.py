"""TensorBoard event files, on any storage and with no background thread."""

import threading
import time
from collections.abc import Mapping
from typing import Any

from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from raytrain.errors import InputError
from raytrain.output.events import FILE_VERSION, FOLDER, PREFIX, PREVIEW, TEXT_INDENT, framed
from raytrain.store.folder import Folder

FILE_BYTES = 256 * 1024


class EventWriter:
    """Only `flush` touches the storage. It may run in another thread than the rest."""

    def __init__(self, folder: Folder, step: int) -> None:
        self._folder = folder
        self._stem = f"{FOLDER}/{PREFIX}{time.time():.6f}"
        self._files = 0
        self._pending: list[bytes] = []
        self._written = b""
        self._flushing = threading.Lock()
        # Tells TensorBoard to forget what an interrupted attempt logged after this point.
        self._add(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, step: int, metrics: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        self._add(step=step, summary=Summary(value=values))

    def previews(self, step: int, previews: Mapping[str, Any]) -> None:
        for name, item in previews.items():
            if isinstance(item, str):
                indented = TEXT_INDENT + item.replace("\n", f"\n{TEXT_INDENT}")
                shown = summary.text(f"{PREVIEW}{name}", indented)
            elif _is_image(item):
                layout = "NCHW"[-item.ndim :]
                shown = summary.image(PREVIEW, item, dataformats=layout)
                shown.value[0].tag = f"{PREVIEW}{name}"  # image() would blank its punctuation
            else:
                raise InputError(
                    f"preview() cannot show {name!r}, a {type(item).__name__}. Give a string, or "
                    "images shaped [H, W], [C, H, W] or [N, C, H, W]."
                )
            self._add(step=step, summary=shown)

    def flush(self) -> None:
        with self._flushing:
            if count := len(self._pending):
                self._write(b"".join(self._pending[:count]))
                del self._pending[:count]

    def _write(self, records: bytes) -> None:
        name = f"{self._stem}.{self._files:05d}"
        header = b"" if self._written else _record(file_version=FILE_VERSION)
        if self._folder.is_local:
            self._folder.append(name, header + records)
            self._written += header
            return
        # An object store can only rewrite a file, so a full one is followed by another.
        content = self._written + header + records
        self._folder.write(name, content)
        self._written = content
        if len(content) >= FILE_BYTES:
            self._files, self._written = self._files + 1, b""

    def _add(self, **fields: Any) -> None:
        self._pending.append(_record(**fields))


def _record(**fields: Any) -> bytes:
    return framed(Event(wall_time=time.time(), **fields).SerializeToString())


def _is_image(item: Any) -> bool:
    shape: Any = getattr(item, "shape", ())
    return len(shape) == 2 or (len(shape) in (3, 4) and shape[-3] in (1, 3, 4))
