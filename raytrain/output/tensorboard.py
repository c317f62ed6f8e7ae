"""TensorBoard event files, on any storage and with no background thread."""

import contextlib
import struct
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from google.protobuf.message import DecodeError
from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from raytrain.errors import InputError
from raytrain.output.events import FOLDER, PREFIX, PREVIEW
from raytrain.store.folder import Folder

FILE_BYTES = 256 * 1024
FILE_VERSION = "brain.Event:2"
_TEXT_INDENT = "    "  # makes TensorBoard show a text as typed, and not as Markdown

Previews = dict[int, dict[str, str | bytes]]
"""By step and name: a text, or a PNG file."""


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
                indented = _TEXT_INDENT + item.replace("\n", f"\n{_TEXT_INDENT}")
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
        header = b"" if self._written else record(file_version=FILE_VERSION)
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
        self._pending.append(record(**fields))


def record(**fields: Any) -> bytes:
    """An event, as a file holds it."""
    data = Event(wall_time=time.time(), **fields).SerializeToString()
    blocks = struct.pack("<Q", len(data)), data
    return b"".join(block + struct.pack("<I", masked_crc32c(block)) for block in blocks)


def previews_in(files: Iterable[bytes]) -> Previews:
    previews: Previews = {}
    for event in (event for content in files for event in _events(content)):
        if event.HasField("session_log"):  # what an earlier attempt logged from here on is void
            previews = {step: shown for step, shown in previews.items() if step < event.step}
        for value in (v for v in event.summary.value if v.tag.startswith(PREVIEW)):
            name = value.tag.removeprefix(PREVIEW)
            if value.HasField("image"):
                previews.setdefault(event.step, {})[name] = value.image.encoded_image_string
            for text in value.tensor.string_val:
                lines = f"\n{text.decode(errors='replace')}".replace(f"\n{_TEXT_INDENT}", "\n")
                previews.setdefault(event.step, {})[name.removesuffix("/text_summary")] = lines[1:]
    return previews


def _events(content: bytes) -> Iterator[Any]:
    """Up to the first that is cut short. TensorBoard, too, passes over a damaged one."""
    at = 0
    while (end := at + 12 + int.from_bytes(content[at : at + 8], "little")) + 4 <= len(content):
        with contextlib.suppress(DecodeError):
            yield Event.FromString(content[at + 12 : end])
        at = end + 4


def _is_image(item: Any) -> bool:
    shape: Any = getattr(item, "shape", ())
    return len(shape) == 2 or (len(shape) in (3, 4) and shape[-3] in (1, 3, 4))
