"""The bytes of an event file: framed protocol buffers.

Importing any part of tensorboardX loads torch, so whatever must do without torch uses these.
"""

import functools
import struct
from collections.abc import Iterator
from typing import Any

FOLDER = "tensorboard"
PREFIX = "events.out.tfevents."
PREVIEW = "preview/"
FILE_VERSION = "brain.Event:2"
TEXT_INDENT = "    "
"""Makes TensorBoard show a text as typed, and not as Markdown."""


def framed(data: bytes) -> bytes:
    blocks = struct.pack("<Q", len(data)), data
    return b"".join(block + struct.pack("<I", _masked_crc32c(block)) for block in blocks)


def records(content: bytes) -> Iterator[bytes]:
    """A file's records, up to the first that is cut short. Checksums are not looked at."""
    at = 0
    while at + 16 <= len(content):
        start = at + 12
        at = start + int.from_bytes(content[at : at + 8], "little") + 4
        if at <= len(content):
            yield content[start : at - 4]


def field(number: int, value: int | float | str | bytes, single: bool = False) -> bytes:
    """A message is its fields one after another. A float is a double, unless it is `single`."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    if isinstance(value, float):
        kind, layout = (5, "<f") if single else (1, "<d")
        return _varint(number << 3 | kind) + struct.pack(layout, value)
    data = value.encode(errors="backslashreplace") if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def fields(message: bytes) -> dict[int, Any]:
    """By number, the last of each: an integer, or else its bytes. Damage is an `IndexError`."""
    found: dict[int, Any] = {}
    at = 0
    while at < len(message):
        key, at = _read_varint(message, at)
        if key & 7 == 0:
            found[key >> 3], at = _read_varint(message, at)
            continue
        size, at = _read_varint(message, at) if key & 7 == 2 else (8 if key & 7 == 1 else 4, at)
        found[key >> 3], at = message[at : at + size], at + size
    return found


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    while data[at] & 128:
        number, shift, at = number | (data[at] & 127) << shift, shift + 7, at + 1
    return number | data[at] << shift, at + 1


@functools.cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [crc >> 1 ^ 0x82F63B78 * (crc & 1) for crc in table]
    return table


def _masked_crc32c(data: bytes) -> int:
    table, crc = _crc_table(), 0xFFFFFFFF
    for byte in data:
        crc = table[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return (crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF
