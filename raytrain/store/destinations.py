"""Where a command's output goes: somewhere that lasts, and never over something else."""

import os
import secrets
import time

from raytrain.errors import InputError
from raytrain.places import lasting_place
from raytrain.store.folder import Folder


def destination(out: str) -> Folder:
    return Folder(lasting_place(out))


def names_a_folder(out: str) -> bool:
    place = destination(out)
    return out.partition("?")[0].endswith("/") or (place.is_local and os.path.isdir(place.path))


def stamped(*words: str) -> str:
    """A name that is new each time."""
    return "-".join([*words, time.strftime("%Y%m%d-%H%M%S"), secrets.token_hex(2)])


def refuse_if_there(out: Folder) -> None:
    out.parent.probe()
    if out.parent.exists(out.name):
        raise InputError(f"{out} is there already. Delete it, or give another out.")
