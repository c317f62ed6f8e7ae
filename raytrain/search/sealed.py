"""Keeping credentials out of the pickles in which Tune stores its filesystem."""

from typing import Any

from raytrain.credentials import public
from raytrain.store.folder import Folder
from raytrain.store.remote import options_of

_locations: dict[str, str] = {}


class Key:
    """Lets the process that makes or unpickles it use the sealed filesystem of a location."""

    def __init__(self, location: str) -> None:
        self.location = _locations[public(location)] = location

    def __reduce__(self) -> Any:
        return Key, (self.location,)


def sealed_filesystem(address: str) -> Any:
    """A filesystem that pickles as `address`. Without a key, it has the process's own login."""
    location = _locations.get(address, address)
    fs = Folder(location).fs
    if location == address:
        return fs
    methods = {"__reduce__": lambda _: (sealed_filesystem, (address,))}
    return type("Sealed", (type(fs),), methods)(**options_of(fs))
