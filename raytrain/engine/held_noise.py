"""Two ways to hold a loss's noise still, so that two splits of a batch can be compared."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from raytrain import seeds

_GAUSSIAN = (torch.randn, torch.randn_like)
_DRAWS = (
    *(*_GAUSSIAN, torch.rand, torch.rand_like, torch.randint, torch.randint_like),
    *(torch.bernoulli, torch.multinomial, Tensor.bernoulli, Tensor.multinomial),
    *(Tensor.bernoulli_, Tensor.normal_, Tensor.uniform_),
)


class Inconclusive(Exception):
    """The loss is random, so two values of it cannot be compared."""


class HeldNoise(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def call(self, method: Callable[[Any], Any], given: Callable[[], Any], rows: np.ndarray) -> Any:
        """`method(given())`, which is about those rows of the whole batch."""
        raise NotImplementedError

    def held(self, function: Any, drawn: Tensor) -> Tensor:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _DRAWS:
            return func(*args, **kwargs or {})
        with seeds.preserved(self._device):
            seeds.seed_all(self._seed(), self._device)
            drawn = func(*args, **kwargs or {})
        return self.held(func, drawn)

    def _seed(self) -> int:
        return 0

    @contextlib.contextmanager
    def _no_other_draws(self) -> Iterator[None]:
        before = seeds.state(self._device)
        yield
        if seeds.state(self._device) != before:
            raise Inconclusive


class ConstantNoise(HeldNoise):
    """A diffusion loss's Gaussian noise and its times become constants, at any padding."""

    def call(self, method: Callable[[Any], Any], given: Callable[[], Any], rows: np.ndarray) -> Any:
        with self._no_other_draws():
            batch = given()
            with self:
                return method(batch)

    def held(self, function: Any, drawn: Tensor) -> Tensor:
        if function in _GAUSSIAN:
            return torch.full_like(drawn, 0.3)
        is_a_time = drawn.numel() and math.prod(drawn.shape[1:]) == 1
        if not is_a_time or function not in (torch.rand, torch.randint):
            raise Inconclusive
        return torch.full_like(drawn, 0.4 if function is torch.rand else drawn.flatten()[0].item())


class NoiseByRow(HeldNoise):
    """Each row gets the noise, such as a random mask, that it had in the first call.

    That call has the whole batch. The rows must be padded alike in every call.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._recorded: list[Tensor] = []
        self._examples = self._count = 0

    def call(self, method: Callable[[Any], Any], given: Callable[[], Any], rows: np.ndarray) -> Any:
        self._rows, self._count = torch.from_numpy(rows), 0
        with self._no_other_draws(), self:
            output = method(given())
        if self._count != len(self._recorded):
            raise Inconclusive
        self._examples = self._examples or len(rows)
        return output

    def held(self, function: Any, drawn: Tensor) -> Tensor:
        self._count += 1
        if not self._examples:
            self._recorded.append(drawn.detach().clone())
            return drawn
        if self._count > len(self._recorded):
            raise Inconclusive
        first = self._recorded[self._count - 1]
        if first.shape[:1] == (self._examples,) and drawn.shape[:1] == self._rows.shape:
            first = first[self._rows]
        if first.shape != drawn.shape:
            raise Inconclusive
        return drawn.copy_(first)

    def _seed(self) -> int:
        return self._count
