"""Saying which setting named a model that cannot be loaded."""

import contextlib
from collections.abc import Iterator

import raytrain


@contextlib.contextmanager
def loading(setting: str, name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise raytrain.InputError(
            f"Cannot load {setting}={name}: {str(error).strip().splitlines()[0]}\n"
            "task.model is a causal language model and task.encoder an image encoder. Each is a "
            "Hugging Face name, a folder, or small, which needs no download."
        ) from None
