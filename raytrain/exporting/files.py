"""Putting an export in its place: whole or not at all, and never over something else."""

import contextlib
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa

from raytrain.store.destinations import refuse_if_there
from raytrain.store.folder import Folder


def write_file(out: Folder, blocks: Iterable[Any]) -> None:
    refuse_if_there(out)
    out.parent.write(out.name, *blocks)


def write_folder(out: Folder, source: Path) -> None:
    """An object store cannot rename, so there config.json goes last: nothing loads without it."""
    refuse_if_there(out)
    target = out.parent / f".{out.name}.{secrets.token_hex(4)}" if out.is_local else out
    found = (path for path in source.rglob("*") if path.is_file())
    with contextlib.ExitStack() as undo:
        undo.callback(target.parent.delete, target.name)
        for path in sorted(found, key=lambda path: path.name == "config.json"):
            with pa.memory_map(str(path)) as file:
                target.write(path.relative_to(source).as_posix(), file.read_buffer())
        if out.is_local:
            refuse_if_there(out)
            out.fs.move(target.path, out.path)
        undo.pop_all()
