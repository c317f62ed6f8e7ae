"""Reading what `Task.loss` returns, and averaging it over micro-batches."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch

from raytrain.errors import InputError

Scalar = torch.Tensor | float


class Terms(NamedTuple):
    """One micro-batch's means, "loss" among them, and how many things they were taken over."""

    means: dict[str, Scalar]
    weight: Scalar

    def detached(self) -> "Terms":
        means = {k: v.detach() if isinstance(v, torch.Tensor) else v for k, v in self.means.items()}
        return Terms(means, self.weight)


def read_terms(output: Any, examples: int) -> Terms:
    if isinstance(output, torch.Tensor):
        if output.numel() != 1:
            raise InputError(
                f"loss() must return a scalar, not a tensor of shape {tuple(output.shape)}. "
                "Return its .mean()."
            )
        return Terms({"loss": output.reshape(()) if output.ndim else output}, examples)
    if not isinstance(output, Mapping):
        found = "None" if output is None else f"a {type(output).__name__}"
        raise InputError(f"loss() must return a scalar tensor or a dict, not {found}.")
    means = {str(key): _mean(key, value) for key, value in output.items() if key != "weight"}
    if "loss" not in means:
        # Sorted, so that the order of a dict's keys cannot change the rounding.
        parts = [means[key] for key in sorted(means) if "loss" in key]
        if not parts:
            raise InputError(
                f"loss() returned the keys {list(output)}, and none of them contains 'loss'. "
                "Name the value to minimize 'loss'."
            )
        means["loss"] = sum(parts[1:], parts[0])
    return Terms(means, _weight(output.get("weight", examples)))


def _mean(key: Any, value: Any) -> Scalar:
    if isinstance(value, torch.Tensor):
        if value.dtype not in (torch.float32, torch.float64):
            value = value.float()
        return value.mean()  # a copy even of a scalar, which may change before it is read
    if isinstance(value, list | tuple):
        return sum((_mean(key, item) for item in value), 0.0)
    if isinstance(value, Real):
        return float(value)
    raise InputError(
        f"loss() returned a {type(value).__name__} under {key!r}. "
        "Each value must be a tensor, a list of tensors or a number."
    )


def _weight(weight: Any) -> Scalar:
    if isinstance(weight, torch.Tensor) and weight.numel() == 1:
        if weight.device.type != "cpu":
            return weight.detach().reshape(()).float()  # reading it here would stall the GPU
        weight = weight.item()
    if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
        found = f"shape {tuple(weight.shape)}" if torch.is_tensor(weight) else repr(weight)
        raise InputError(
            f"The 'weight' from loss() must be one number, 0 or more, such as mask.sum(); "
            f"got {found}."
        )
    return float(weight)


def to_floats(values: list[Scalar]) -> list[float]:
    """Read many scalars with one copy from each device."""
    floats = list(values)
    places: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, value in enumerate(values):
        if isinstance(value, torch.Tensor):
            places.setdefault((value.device, value.dtype), []).append(index)
    for indices in places.values():
        stacked = torch.stack([torch.as_tensor(values[index]) for index in indices])
        for index, number in zip(indices, stacked.tolist(), strict=True):
            floats[index] = number
    return [float(number) for number in floats]


def to_host(terms: list[Terms]) -> list[Terms]:
    numbers = iter(to_floats([value for t in terms for value in (*t.means.values(), t.weight)]))
    return [Terms({key: next(numbers) for key in t.means}, next(numbers)) for t in terms]


class WeightedMeans:
    """Each key's mean over just the micro-batches that reported it."""

    def __init__(self, sums: dict[str, list[float]] | None = None) -> None:
        self.sums = sums or {}

    def add(self, host_terms: Iterable[Terms]) -> None:
        for means, weight in host_terms:
            for key, mean in means.items():
                sums = self.sums.setdefault(key, [0.0, 0.0])
                if weight:
                    sums[0] += float(mean * weight)
                    sums[1] += float(weight)

    def means(self) -> dict[str, float]:
        return {
            key: total / weight if weight else math.nan
            for key, (total, weight) in sorted(self.sums.items())
        }
