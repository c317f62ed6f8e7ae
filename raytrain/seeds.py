"""Randomness that depends on where in the run it is drawn, not on what was drawn before."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash


def derive(*address: object) -> int:
    """A seed for an address such as (seed, "model", step, micro-batch)."""
    return xxhash.xxh3_64_intdigest(repr(address).encode())


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seed Python, NumPy and torch. `torch.manual_seed` is slow enough to show in a small step."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def state(device: torch.device | None = None) -> list[Any]:
    """Changes whenever something is drawn from a global generator of the host or that device."""
    numpy: Any = np.random.get_state()
    of_torch = [torch.get_rng_state()]
    if device and device.type == "cuda":
        of_torch.append(torch.cuda.get_rng_state(device))
    arrays = numpy[1], *(tensor.numpy() for tensor in of_torch)
    return [random.getstate(), numpy[2:], *(array.tobytes() for array in arrays)]


@contextlib.contextmanager
def preserved(device: torch.device | None = None) -> Iterator[None]:
    """Put the global generators back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device and device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
