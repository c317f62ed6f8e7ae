"""Noticing a loss whose value depends on how its batch is split."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from raytrain.config import Config
from raytrain.engine.data.sampler import largest_micro_batch
from raytrain.engine.held_noise import ConstantNoise, HeldNoise, Inconclusive, NoiseByRow
from raytrain.engine.learning.encodings import join
from raytrain.engine.learning.losses import Terms, read_terms
from raytrain.engine.learning.model import Autocast
from raytrain.engine.nested import map_tensors
from raytrain.engine.task_state import TaskSnapshot
from raytrain.engine.workbench import Workbench
from raytrain.task import ContrastiveTask

MESSAGE = (
    "The loss depends on how the batch is split: {finding}. If it is a mean over tokens or masked "
    "positions, return their number too, as {{'loss': loss, 'weight': mask.sum()}}. If it is a "
    "sum, return a mean. If examples are meant to interact within a micro-batch, set "
    "check_split=false."
)

CONTRASTIVE_MESSAGE = (
    "The loss depends on how the batch is split: {finding}. An example's encoding must not depend "
    "on the others, and contrast() must leave out padding, for which encode() can give it a mask. "
    "If that is meant, set check_split=false."
)

_EXAMPLES = 8
# Far above rounding, and above a ReLU that rounding has flipped.
_GRADIENT_TOLERANCE = 0.03
_VALUE_TOLERANCE = 1e-4


def split_dependence(
    bench: Workbench, model: nn.Module, autocast: Autocast, config: Config
) -> str | None:
    """What shows that the loss of a few examples is not the weighted mean of its parts' losses.

    It works on a copy of the model in eval mode, which turns dropout and BatchNorm off, and puts
    the task back as it was.
    """
    if any(_always_uses_batch_statistics(module) for module in model.modules()):
        return None
    if isinstance(bench.task, ContrastiveTask):  # a low temperature would magnify the rounding
        autocast = contextlib.nullcontext
    snapshot, device = TaskSnapshot(bench.task), bench.group.device
    # Each example alone, but twice over: a batch of one breaks code that squeezes.
    repeats = min(2, largest_micro_batch(config, bench.group.size))
    try:
        frozen = {id(p): p for p in model.parameters() if not p.requires_grad}
        probe = partial(_Probe, bench, copy.deepcopy(model, frozen).eval(), autocast)
        # Fetched once, so that an example has the same augmentation in every split.
        examples = bench.training_sample(_EXAMPLES)
        # cuDNN has no backward pass for an RNN in eval mode, and rounds convolutions to TF32.
        with torch.backends.cudnn.flags(enabled=False):
            with contextlib.suppress(Inconclusive):
                return _finding(probe(examples, ConstantNoise(device)), repeats)
            if isinstance(bench.task, ContrastiveTask):
                return None
            # Copies of one example differ in their noise alone, and are padded alike.
            return _finding(probe(examples[:1] * _EXAMPLES, NoiseByRow(device)), repeats)
    except Exception:
        # Noise, no memory, or a model that only takes its usual batch. A real fault in the task
        # comes up again in the first step, on the rank that has it.
        return None
    finally:
        snapshot.restore()


def _finding(probe: "_Probe", repeats: int) -> str | None:
    indices = np.arange(_EXAMPLES)
    whole = probe.measure([indices])
    if not math.isfinite(whole[0]):
        return None
    if probe.differ(whole, probe.measure([indices[::-1].copy()])):
        return None  # noise from a generator of the task's own
    split = probe.measure(list(np.stack([indices] * repeats, axis=1)))
    if not probe.differ(whole, split):
        return None
    finding = f"{_EXAMPLES} examples give {whole[0]:.6g} together and {split[0]:.6g} one by one"
    distance = _distance(whole[1], split[1])
    return f"{finding}, with gradients {distance:.0%} apart" if distance >= 0.01 else finding


Measurement = tuple[float, list[torch.Tensor]]


class _Probe:
    def __init__(
        self,
        bench: Workbench,
        model: nn.Module,
        autocast: Autocast,
        examples: list[Any],
        noise: HeldNoise,
    ) -> None:
        self._bench, self._model, self._autocast = bench, model, autocast
        self._examples, self._noise = examples, noise
        self._parameters = [p for p in model.parameters() if p.requires_grad]
        self._scale = 0.0

    def measure(self, parts: list[np.ndarray]) -> Measurement:
        """The weighted mean loss of these micro-batches, and its gradient."""
        total = weights = 0.0
        self._model.zero_grad()
        for means, weight in self._terms(parts):
            if weight:
                loss: Any = means["loss"]
                (loss * weight).backward(inputs=self._parameters)
                total, weights = total + loss.item() * float(weight), weights + float(weight)
                self._scale = max(self._scale, abs(loss.item()))
        return total / weights, [p.grad / weights for p in self._parameters if p.grad is not None]

    def _terms(self, parts: list[np.ndarray]) -> Iterator[Terms]:
        task = self._bench.task
        if not isinstance(task, ContrastiveTask):
            yield from (read_terms(self._call(task.loss, rows), len(rows)) for rows in parts)
            return
        encoded = [self._call(task.encode, rows) for rows in parts]
        if len(parts) > 1:  # without the repeats
            encoded = [{name: rows[:1] for name, rows in part.items()} for part in encoded]
        whole = self._call(task.contrast, np.arange(_EXAMPLES), lambda: join(encoded))
        yield read_terms(whole, _EXAMPLES)

    def _call(
        self,
        method: Callable[[Any, Any], Any],
        rows: np.ndarray,
        given: Callable[[], Any] | None = None,
    ) -> Any:
        def batch() -> Any:
            examples = [map_tensors(torch.clone, self._examples[row]) for row in rows]
            return self._bench.train.collate(examples, self._bench.group.device)

        def under_autocast(argument: Any) -> Any:
            with self._autocast():
                return method(self._model, argument)

        return self._noise.call(under_autocast, given or batch, rows)

    def differ(self, first: Measurement, second: Measurement) -> bool:
        if math.isfinite(first[0]) != math.isfinite(second[0]):  # a mean over nothing
            return True
        with self._autocast():
            coarse = torch.is_autocast_enabled(self._bench.group.device.type)
        if coarse or torch.get_float32_matmul_precision() != "highest":
            return _distance(first[1], second[1]) > 3 * _GRADIENT_TOLERANCE
        if abs(first[0] - second[0]) > _VALUE_TOLERANCE * max(self._scale, 1e-2):
            return True
        return _distance(first[1], second[1]) > _GRADIENT_TOLERANCE


def _distance(first: list[torch.Tensor], second: list[torch.Tensor]) -> float:
    """Relative to the first's size, unless that is itself only rounding."""
    if len(first) != len(second):
        return 0.0
    apart = math.hypot(*((a - b).norm().item() for a, b in zip(first, second, strict=True)))
    return apart / max(math.hypot(*(a.norm().item() for a in first)), 1e-4)


def _always_uses_batch_statistics(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm) and not module.track_running_stats
