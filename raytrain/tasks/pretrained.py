"""Loading a pretrained model that a setting names."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import raytrain

SMALL = "small"
"""In place of a name: a model that is built from scratch."""


@contextlib.contextmanager
def loading(setting: str, name: str, kind: str) -> Iterator[str]:
    """Yields what to give `from_pretrained`, and says which setting is at fault if that fails."""
    try:
        yield os.path.expanduser(name)
    except (OSError, ValueError) as error:
        raise raytrain.InputError(
            f"Cannot load {setting}={name}: {str(error).strip().partition(os.linesep)[0]}\n"
            f"Give the Hugging Face name or the folder of {kind}, or {SMALL}, which needs no "
            "download."
        ) from None


def pretrained(auto_class: str, name: str, **options: Any) -> Any:
    """What one of transformers' Auto classes loads for `task.model`."""
    import transformers

    with loading("task.model", name, f"a model for {auto_class}") as location:
        return getattr(transformers, auto_class).from_pretrained(location, **options)


def text_half(network: Any) -> Any:
    """A model such as T5 or CLIP has more than an encoder of text."""
    network = network.get_encoder() if network.config.is_encoder_decoder else network
    return getattr(network, "text_model", network)
