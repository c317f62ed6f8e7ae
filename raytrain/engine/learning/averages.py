"""Exponential moving averages of the weights, any number of them in one kernel."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from raytrain.engine.learning.flat import Slots, buffer_names, copy_all, padded_sizes, split_like


class Averages:
    """Row k is the average with decay k, corrected for its start.

    The t-th update has weight (1 - d) / (1 - d^t), so the initial weights are forgotten at once.
    The usual ramp would make all slow decays identical for thousands of steps.
    """

    def __init__(self, model: nn.Module, decays: list[float], device: torch.device) -> None:
        self.decays = decays
        self._model = model
        self._parameters = [p for p in model.parameters() if p.requires_grad] if decays else []
        # A mask of -inf cannot be averaged: inf - inf is NaN.
        self._buffers = Slots(
            model,
            [
                name
                for name in (buffer_names(model) if decays else [])
                if (buffer := model.get_buffer(name)).is_floating_point()
                and buffer.isfinite().all()
            ],
        )
        self._any_complex = any(p.is_complex() for p in self._parameters)
        live = self._live()
        wide = any(tensor.dtype == torch.float64 for tensor in live)
        self._scratch = torch.zeros(
            sum(padded_sizes(live)),
            dtype=torch.float64 if wide else torch.float32,
            device=device,
        )
        self._scratch_parts = split_like(self._scratch, live)
        self._read_live()
        self._rows = self._scratch.repeat(len(decays), 1)
        self._parts = {d: split_like(row, live) for d, row in zip(decays, self._rows, strict=True)}
        self._decay = torch.tensor(decays, dtype=torch.float64, device=device)[:, None]
        # (1 - d^t) / (1 - d), the sum of the weights so far, whose inverse is the next weight.
        self._mass = torch.zeros_like(self._decay)
        self._one = torch.ones_like(self._decay)

    def update(self, applied: torch.Tensor) -> None:
        """Take in the live weights, unless the step was skipped."""
        if self.decays:
            self._read_live()
            mass = torch.addcmul(self._one, self._mass, self._decay)
            torch.where(applied, mass, self._mass, out=self._mass)
            self._rows.lerp_(self._scratch, (applied / mass).to(self._rows.dtype))

    @contextlib.contextmanager
    def swapped_in(self, decay: float | None) -> Iterator[None]:
        """One average's weights, or the live ones for None. Afterwards all is as it was."""
        live: list[torch.Tensor]
        if not self.decays:  # a forward pass may change weights, as Embedding(max_norm=...) does
            live = [p for p in self._model.parameters() if p.requires_grad]
            saved = [p.detach().clone() for p in live]
        else:
            self._read_live()
            live, saved = self._live(), self._scratch_parts
        if decay is not None:
            copy_all(live, self._parts[decay])
        yield
        copy_all(self._live() if self.decays else live, saved)

    def weights(self, decay: float | None) -> dict[str, Any]:
        """The model's state dict with one average in it. It shares memory with its sources."""
        state = self._model.state_dict(keep_vars=True)
        if decay is not None:
            averaged = {
                id(tensor): torch.view_as_complex(part.clone()) if tensor.is_complex() else part
                for tensor, part in zip(self._tensors(), self._parts[decay], strict=True)
            }
            state = {name: averaged.get(id(value), value) for name, value in state.items()}
        return {k: v.detach() if torch.is_tensor(v) else v for k, v in state.items()}

    def state_dict(self) -> dict[str, Any]:
        """What is left to save beside each average's `weights`."""
        return {"mass": self._mass.flatten().tolist()}

    def load(self, state: Mapping[str, Any], weights: Mapping[float, Mapping[str, Any]]) -> None:
        self._mass.copy_(torch.tensor(state["mass"], dtype=torch.float64)[:, None])
        names = {id(v): name for name, v in self._model.state_dict(keep_vars=True).items()}
        for decay in self.decays:
            for tensor, part in zip(self._tensors(), self._parts[decay], strict=True):
                part.copy_(_real(weights[decay][names[id(tensor)]]))

    def _tensors(self) -> list[torch.Tensor]:
        return [*self._parameters, *self._buffers.tensors()]

    def _live(self) -> list[torch.Tensor]:
        return [_real(t) for t in self._tensors()] if self._any_complex else self._tensors()

    def _read_live(self) -> None:
        copy_all(self._scratch_parts, self._live())


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
