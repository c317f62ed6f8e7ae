"""Checking a call's callbacks, and packing those that the workers must ask."""

from collections.abc import Sequence
from typing import Any

from raytrain.errors import InputError
from raytrain.recipe.parcels import Parcel
from raytrain.watching.callback import Callback


def checked_callbacks(given: Any) -> list[Callback]:
    callbacks = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise InputError(
                f"callbacks takes instances of raytrain.Callback, from Python, not {callback!r}. "
                "Early stopping is the setting patience, MLflow and W&B are trackers, and Ray "
                "Tune's callbacks are tune_callbacks."
            )
    return callbacks


def overrides(callback: Callback, *hooks: str) -> bool:
    return any(getattr(type(callback), hook) is not getattr(Callback, hook) for hook in hooks)


def packed_rules(callbacks: Sequence[Callback], stays_here: bool) -> list[Parcel]:
    """Pickled, because a worker can load a user's class only once it has the driver's paths."""
    rules = []
    for callback in (c for c in callbacks if overrides(c, "should_stop")):
        try:
            rules.append(Parcel(callback, stays_here))
        except Exception as error:
            raise InputError(
                f"{type(callback).__name__} has should_stop, but cannot be sent to workers: "
                f"{error}. Open files and connections in on_start."
            ) from None
    return rules
