"""A folder on any pyarrow filesystem."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit, urlunsplit

from pyarrow import fs as pafs

from raytrain.errors import DamagedError, StorageError

T = TypeVar("T")
_RETRY_DELAYS = (0.1, 0.5, 2.0)


class Folder:
    """Whole files, by names relative to a path or URI. A file is seen complete or not at all."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        location = os.fspath(location)
        if "://" in location:
            try:
                self.fs, path = pafs.FileSystem.from_uri(location)
            except (OSError, ValueError) as error:
                reason = str(error).replace(location, _public(location))
                raise StorageError(f"Cannot use {_public(location)}: {reason}") from None
        else:
            self.fs, path = pafs.LocalFileSystem(), os.path.abspath(os.path.expanduser(location))
        self.path: str = path.rstrip("/")
        self.is_local = isinstance(self.fs, pafs.LocalFileSystem)
        self.location: str = self.path if self.is_local else location
        """Opens this folder again, in any process. A URI may hold credentials."""

    def __str__(self) -> str:
        return self.path if self.is_local else _public(self.location)

    def __truediv__(self, name: str) -> "Folder":
        child = object.__new__(Folder)
        child.fs, child.is_local, child.path = self.fs, self.is_local, f"{self.path}/{name}"
        child.location = child.path
        if not self.is_local:
            uri = urlsplit(self.location)
            child.location = urlunsplit(uri._replace(path=f"{uri.path.rstrip('/')}/{quote(name)}"))
        return child

    def exists(self, name: str) -> bool:
        with self._explained("read", name):
            return self.fs.get_file_info(f"{self.path}/{name}").type != pafs.FileType.NotFound

    def names(self, name: str = "") -> list[str]:
        """What a subfolder holds, sorted; nothing if it is missing."""
        selector = pafs.FileSelector(f"{self.path}/{name}".rstrip("/"), allow_not_found=True)
        with self._explained("list", name):
            return sorted(info.base_name for info in self.fs.get_file_info(selector))

    def read(self, name: str, start: int = 0) -> bytes:
        return self._retried("read", name, lambda: self._read(name, start))

    def read_json(self, name: str) -> Any:
        try:
            return json.loads(self.read(name))
        except ValueError as error:
            raise DamagedError(f"{self}/{name} is damaged: {error}") from None

    def write(self, name: str, *blocks: Any) -> None:
        data = b"".join(blocks)
        self._retried("write", name, lambda: self._write(name, data))

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, indent=1).encode())

    def append(self, name: str, data: bytes) -> None:
        if not self.is_local:  # object stores cannot append
            self.write(name, (self.read(name) if self.exists(name) else b"") + data)
            return
        path = f"{self.path}/{name}"
        with self._explained("write", name):
            self.fs.create_dir(os.path.dirname(path))
            with self.fs.open_append_stream(path, compression=None) as file:
                file.write(data)

    def delete(self, name: str) -> None:
        """Remove a file or a subfolder, if it is there."""
        path = f"{self.path}/{name}"
        with self._explained("delete", name), contextlib.suppress(FileNotFoundError):
            if self.fs.get_file_info(path).type == pafs.FileType.Directory:
                self.fs.delete_dir(path)
            else:
                self.fs.delete_file(path)

    def _retried(self, verb: str, name: str, operation: Callable[[], T]) -> T:
        with self._explained(verb, name):
            for delay in _RETRY_DELAYS:
                try:
                    return operation()
                except FileNotFoundError:
                    break
                except OSError:
                    time.sleep(delay)
            return operation()

    def _read(self, name: str, start: int) -> bytes:
        with self.fs.open_input_file(f"{self.path}/{name}") as file:
            file.seek(min(start, file.size()))
            return file.read()

    def _write(self, name: str, data: bytes) -> None:
        path = target = f"{self.path}/{name}"
        if self.is_local:  # an object store shows an upload only once it is whole
            parent, base = os.path.split(path)
            self.fs.create_dir(parent)
            target = f"{parent}/.{base}.partial"
        with self.fs.open_output_stream(target, compression=None) as file:
            file.write(data)
        if target != path:
            self.fs.move(target, path)

    @contextlib.contextmanager
    def _explained(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else error
            kind = DamagedError if isinstance(error, FileNotFoundError) else StorageError
            raise kind(f"Cannot {verb} {self}/{name}: {reason}.") from None


def _public(uri: str) -> str:
    """A URI without the user name and password in it."""
    parts = urlsplit(uri)
    return urlunsplit(parts._replace(netloc=parts.netloc.rpartition("@")[2]))
