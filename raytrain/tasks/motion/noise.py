"""Paths from noise, at time 0, to data, at time 1, and the sampler that follows them."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

Path = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From a time to the weights of the data and of the noise."""

# Neighbouring frames and joints are so alike that a motion shows through strong noise. Without
# dividing the ratio of signal to noise, the model would seldom need the text.
_SHIFT = 4.0


def straight_path(time: Tensor) -> tuple[Tensor, Tensor]:
    """Flow matching's: the weights add up to 1."""
    data = time / (time + _SHIFT * (1 - time))
    return data, 1 - data


def cosine_path(time: Tensor) -> tuple[Tensor, Tensor]:
    """Diffusion's: their squares add up to 1."""
    angle = time * (math.pi / 2)
    angle = torch.atan2(angle.sin(), _SHIFT * angle.cos())
    return angle.sin(), angle.cos()


def add_noise(clean: Tensor, time: Tensor, path: Path) -> Tensor:
    """`time` has the leading axes of `clean`."""
    data, noise = path(time.reshape(*time.shape, *[1] * (clean.ndim - time.ndim)))
    return data * clean + noise * torch.randn_like(clean)


def denoise(
    estimate: Callable[[Tensor, Tensor], Tensor], noisy: Tensor, steps: int, path: Path
) -> Tensor:
    """DDIM, which on a straight path is Euler's method. `estimate(noisy, time)` gives the data."""
    for now, then in pairwise(torch.linspace(0, 1, steps + 1, device=noisy.device)):
        clean = estimate(noisy, now.expand(len(noisy))).float()
        (data, noise), (next_data, next_noise) = path(now), path(then)
        noisy = next_data * clean + next_noise / noise * (noisy - data * clean)
    return noisy


def twice(rows: Tensor) -> Tensor:
    """One copy to go with the text, and one without."""
    return torch.cat([rows, rows])


def second_half(count: int, device: torch.device) -> Tensor:
    """Marks the copies that go without."""
    return torch.arange(2 * count, device=device) >= count


def guided(both: Tensor, guidance: float) -> Tensor:
    """Classifier-free guidance: 0 ignores the text, 1 is the plain estimate, more exaggerates."""
    with_text, without = both.float().chunk(2)
    return without + guidance * (with_text - without)
