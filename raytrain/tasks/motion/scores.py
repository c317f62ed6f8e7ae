"""Comparing generated motions with real ones."""

import math
import pkgutil
import runpy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import raytrain


def statistics(frames: Tensor) -> Tensor:
    """Of one motion [T, F]: each feature's mean, deviation and mean change between frames."""
    change = frames.diff(dim=0).abs().sum(0) / max(1, len(frames) - 1)
    return torch.cat([frames.mean(0), frames.std(0, correction=0), change])


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Between Gaussians fitted to two sets of rows, squared as FID is. One row will do."""
    if not (first.isfinite().all() and second.isfinite().all()):
        return math.nan
    first, second = first.double(), second.double()
    # With covariances A'A and B'B, the trace of their product's root is the nuclear norm of AB'.
    a, b = (
        torch.linalg.qr(rows - rows.mean(0), "r").R / math.sqrt(max(1, len(rows) - 1))
        for rows in (first, second)
    )
    spread = a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()
    return float((first.mean(0) - second.mean(0)).square().sum() + spread.clamp(min=0))


def diversity(rows: Tensor) -> float:
    """The mean distance over all pairs of rows. NaN if there is no pair."""
    return float(torch.pdist(rows).mean())


def load_evaluator(reference: str) -> Callable[[list[Any]], Any]:
    where, _, name = reference.rpartition(":")
    try:
        is_file = where.endswith(".py")
        found = runpy.run_path(where)[name] if is_file else pkgutil.resolve_name(reference)
        if not callable(found):
            raise ValueError("it is not a function")
    except (OSError, ImportError, KeyError, AttributeError, ValueError) as error:
        raise raytrain.InputError(
            f"Cannot load task.evaluator={reference}: {error!r}. Give file.py:function, or "
            "module:function of an installed module."
        ) from None
    return found
