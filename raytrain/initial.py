"""The weights that `init_from` names."""

from collections.abc import Callable
from functools import partial
from typing import Any

from raytrain.errors import InputError
from raytrain.results import best_run
from raytrain.store.folder import Folder


def initial_weights(location: str) -> tuple[str, Callable[[], dict[str, Any]]]:
    """What `init_from` names, in words, and a function that reads it."""
    place = Folder(location)
    if place.name.endswith(".safetensors"):
        if not place.parent.exists(place.name):
            raise InputError(f"init_from is {place}, but there is no such file.")
        return str(place), partial(_read_safetensors, place)
    run = best_run(location)
    return f"step {run.best_step} of {run.path}", run.weights


def _read_safetensors(file: Folder) -> dict[str, Any]:
    import safetensors.torch

    try:
        return safetensors.torch.load(file.parent.read(file.name))
    except safetensors.SafetensorError as error:
        raise InputError(f"{file} is not a whole safetensors file: {error}") from None
