"""A folder on any pyarrow filesystem."""

import contextlib
import copy
import json
import os
import posixpath
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit, urlunsplit

import pyarrow as pa
from pyarrow import fs as pafs

from raytrain.credentials import escaped, public
from raytrain.errors import DamagedError, StorageError
from raytrain.store import remote

T = TypeVar("T")
_RETRY_DELAYS = (0.1, 0.5, 2.0)
_MOST_SECONDS_TO_RETRY = 20.0  # an object store's client has done its own retrying by then
_ADVICE = {
    "ACCESS_DENIED|ACCESS_KEY|SIGNATURE": "Check the credentials, on every node.",
    "NETWORK_CONNECTION": "Check the endpoint, and whether it speaks http or https.",
}


class Folder:
    """Whole files, by names relative to a path or URI. A file is seen complete or not at all.

    `str(folder)` has no credentials. A URI may end in a query, so name a file as `folder / name`.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        location = os.fspath(location)
        self._shown = public(location)
        if "://" in location:
            try:
                self.fs, path, location = remote.open_uri(escaped(location))
            except (OSError, ValueError, pa.ArrowException) as error:
                raise StorageError(f"Cannot use {self}: {public(str(error))}") from None
        else:
            self.fs, path = pafs.LocalFileSystem(), os.path.abspath(os.path.expanduser(location))
        self.path: str = path.rstrip("/")
        self.is_local = isinstance(self.fs, pafs.LocalFileSystem)
        self.location: str = self.path if self.is_local else location
        """Opens this folder again, in any process. A URI may hold credentials."""
        if self.is_local:
            self._shown = self.path

    def __str__(self) -> str:
        return self._shown

    def __truediv__(self, name: str) -> "Folder":
        return self._moved(f"{self.path}/{name}", lambda path: f"{path}/{quote(name)}")

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Folder":
        return self._moved(posixpath.dirname(self.path), posixpath.dirname)

    def _moved(self, path: str, move: Callable[[str], str]) -> "Folder":
        other = copy.copy(self)
        other.path = other.location = other._shown = path
        if not self.is_local:
            other.location, other._shown = (
                urlunsplit(uri._replace(path=move(uri.path.rstrip("/"))))
                for uri in map(urlsplit, (self.location, self._shown))
            )
        return other

    def probe(self) -> None:
        """Call before the first use, when a store that fails is more likely mistyped than down."""
        if not self.is_local:
            with self._explained("use", ""):
                remote.probe(self.fs, self.path)

    def exists(self, name: str) -> bool:
        info = self._retried("read", name, lambda: self.fs.get_file_info(f"{self.path}/{name}"))
        return info.type != pafs.FileType.NotFound

    def names(self, name: str = "") -> list[str]:
        """What a subfolder holds, sorted; nothing if it is missing."""
        selector = pafs.FileSelector(f"{self.path}/{name}".rstrip("/"), allow_not_found=True)
        infos = self._retried("list", name, lambda: self.fs.get_file_info(selector))
        return sorted(info.base_name for info in infos)

    def read(self, name: str, start: int = 0) -> bytes:
        return self._retried("read", name, lambda: self._read(name, start))

    def read_if_there(self, name: str, start: int = 0) -> bytes | None:
        try:
            return self.read(name, start)
        except DamagedError:
            return None

    def read_json(self, name: str) -> Any:
        try:
            return json.loads(self.read(name))
        except ValueError as error:
            raise DamagedError(f"{self / name} is damaged: {error}") from None

    def write(self, name: str, *blocks: Any) -> None:
        """Write contiguous bytes-like blocks, one after another, without joining them."""
        buffers = [pa.py_buffer(block) for block in blocks]
        self._retried("write", name, lambda: self._write(name, *buffers))

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, indent=1).encode())

    def append(self, name: str, data: bytes) -> None:
        """An object store cannot append, so there the whole file travels both ways."""
        if not self.is_local:
            self.write(name, self.read_if_there(name) or b"", data)
            return
        path = f"{self.path}/{name}"
        with self._explained("write", name):
            self.fs.create_dir(os.path.dirname(path))
            with self.fs.open_append_stream(path, compression=None) as file:
                file.write(data)

    def delete(self, name: str) -> None:
        """Remove a file or a subfolder, if it is there."""
        self._retried("delete", name, lambda: self._delete(f"{self.path}/{name}"))

    def _retried(self, verb: str, name: str, operation: Callable[[], T]) -> T:
        deadline = time.monotonic() + _MOST_SECONDS_TO_RETRY
        with self._explained(verb, name):
            for delay in _RETRY_DELAYS:
                try:
                    return operation()
                except (FileNotFoundError, NotADirectoryError):
                    raise
                except OSError:
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(delay)
            return operation()

    def _read(self, name: str, start: int) -> bytes:
        with self.fs.open_input_file(f"{self.path}/{name}") as file:
            file.seek(min(start, file.size()))
            return file.read()

    def _write(self, name: str, *blocks: pa.Buffer) -> None:
        path = f"{self.path}/{name}"
        if not self.is_local:
            remote.upload(self.fs, path, blocks)
            return
        parent, base = os.path.split(path)
        self.fs.create_dir(parent)
        partial = f"{parent}/.{base}.partial"
        try:
            with self.fs.open_output_stream(partial, compression=None) as file:
                file.writelines(blocks)
            self.fs.move(partial, path)
        except BaseException:
            with contextlib.suppress(OSError):
                os.remove(partial)
            raise

    def _delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            kind = self.fs.get_file_info(path).type
            if kind == pafs.FileType.Directory:
                self.fs.delete_dir(path)
            elif kind != pafs.FileType.NotFound:
                self.fs.delete_file(path)

    @contextlib.contextmanager
    def _explained(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else public(str(error)).rstrip(".")
            advice = "".join(f" {text}" for cue, text in _ADVICE.items() if re.search(cue, reason))
            kind = DamagedError if isinstance(error, FileNotFoundError) else StorageError
            raise kind(
                f"Cannot {verb} {self / name if name else self}: {reason}.{advice}"
            ) from None
