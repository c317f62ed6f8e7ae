"""Keeping a second driver out of a live run or sweep.

No lock works on NFS and object stores alike. So a driver writes a file of its own and then looks
for others: of two that do so at once, at least one sees the other. It keeps rewriting the file,
which lets another host tell that it is alive without comparing clocks.
"""

import _thread
import contextlib
import itertools
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from raytrain.errors import InputError, StorageError
from raytrain.store.folder import Folder

_PREFIX = ".holder-"
_SECONDS_BETWEEN_BEATS = 3.0
_BEATS_MISSED_BY_THE_DEAD = 5
_MOST_CLOCK_SKEW = 3600.0
_held_here: set[str] = set()


@contextlib.contextmanager
def held(folder: Folder, say: Callable[[str], None]) -> Iterator[None]:
    """Hold the folder, or raise with the name of the process that does."""
    holder = _Holder(folder, say)
    _held_here.add(holder.name)
    try:
        holder.acquire()
        yield
    except KeyboardInterrupt:
        if not holder.lost:
            raise
    finally:
        _held_here.discard(holder.name)
        holder.release()
    if holder.lost:
        raise StorageError(
            f"This process no longer holds {folder}: the folder was deleted, or another process "
            "took it over while this one was suspended or cut off."
        )


def is_held(folder: Folder, written: Mapping[str, float]) -> bool:
    """Whether a driver is at work in it. `written` says when each of its files last changed."""
    for name in (name for name in written if name.startswith(_PREFIX)):
        first = folder.read_if_there(name) or b""
        alive = _is_alive_here(name, _parsed(first))
        if alive is None and time.time() - written[name] < _MOST_CLOCK_SKEW:
            alive = _is_beating(folder, name, first, beats=2)
        if alive:
            return True
    return False


class _Holder:
    def __init__(self, folder: Folder, say: Callable[[str], None]) -> None:
        self.name = _PREFIX + secrets.token_hex(8)
        self.lost = False
        self._folder, self._say = folder, say
        self._beats = itertools.count()
        self._has_file = False
        self._ousted: set[str] = set()
        self._ending = threading.Event()
        self._heart = threading.Thread(target=self._keep_alive, daemon=True, name="raytrain-holder")
        self._on_main_thread = threading.current_thread() is threading.main_thread()
        self._record = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "since": time.strftime("%Y-%m-%d %H:%M:%S %Z"),
            "machine": _machine(),
            "started": _start_of(os.getpid()),
        }

    def acquire(self) -> None:
        while True:
            self._oust_the_dead()
            self._beat()
            if self._holders() == {self.name}:
                break
            self._withdraw()
            time.sleep(secrets.randbelow(200) / 1000)  # the task may have seeded `random`
        self._heart.start()

    def release(self) -> None:
        self._ending.set()
        if self._heart.is_alive():
            self._heart.join()
        with contextlib.suppress(StorageError):  # a file that stays behind counts as dead
            self._withdraw()

    def _holders(self) -> set[str]:
        return {name for name in self._folder.names() if name.startswith(_PREFIX)}

    def _beat(self) -> None:
        self._has_file = True
        self._folder.write_json(self.name, self._record | {"beat": next(self._beats)})

    def _withdraw(self) -> None:
        if self._has_file:
            self._folder.delete(self.name)
            self._has_file = False

    def _oust_the_dead(self) -> None:
        for name in self._holders():
            first = self._folder.read_if_there(name)
            if first is None:
                continue
            record = _parsed(first)
            who = f"process {record.get('pid', '?')} on {record.get('host', '?')}"
            if (alive := _is_alive_here(name, record)) is None:
                seconds = _BEATS_MISSED_BY_THE_DEAD * _SECONDS_BETWEEN_BEATS
                self._say(
                    f"Waiting up to {seconds:g} s to see whether {who} still uses {self._folder}\n"
                )
                alive = _is_beating(self._folder, name, first, _BEATS_MISSED_BY_THE_DEAD)
            if alive:
                raise InputError(
                    f"{self._folder} is in use by {who}, since {record.get('since')}. "
                    "Wait for it, stop it, or choose another name."
                )
            self._ousted.add(name)
            self._folder.delete(name)

    def _keep_alive(self) -> None:
        while not self._ending.wait(_SECONDS_BETWEEN_BEATS):
            with contextlib.suppress(StorageError):
                holders = self._holders()
                if self.name not in holders:
                    self.lost = True
                    if self._on_main_thread and not self._ending.is_set():
                        _thread.interrupt_main()
                    return
                self._beat()
                for name in holders & self._ousted:  # a write that was under way brought it back
                    self._folder.delete(name)


def _parsed(content: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError):  # a power cut can leave it empty
        return {}


def _is_alive_here(name: str, record: Mapping[str, Any]) -> bool | None:
    """None for a process of another machine."""
    if not _machine() or record.get("machine") != _machine():
        return None
    runs = _start_of(record["pid"]) == record["started"]
    return runs and (record["pid"] != os.getpid() or name in _held_here)


def _is_beating(folder: Folder, name: str, first: bytes, beats: int) -> bool:
    for _ in range(4 * beats):
        time.sleep(_SECONDS_BETWEEN_BEATS / 4)
        folder.names()  # a listing makes an NFS client drop what it has cached of the folder
        if (now := folder.read_if_there(name)) != first:
            return now is not None
    return False


def _machine() -> str | None:
    """Equal for processes that can see each other. Containers can share a host's name."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    except OSError:
        return None


def _start_of(pid: int) -> int | None:
    """When a live process started, which tells it from a later one with its number."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] in (b"Z", b"X") else int(fields[19])
