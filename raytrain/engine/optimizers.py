"""The default fused AdamW, and a task's own optimizer, behind one interface."""

from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim.adamw import adamw

from raytrain.config import Config
from raytrain.errors import InputError, did_you_mean
from raytrain.task import Task, defines


class Optimizer(Protocol):
    parameters: list[torch.Tensor]
    rates: list[float]
    """Each group's own peak rate."""

    def step(self, factor: float, finite: torch.Tensor) -> None:
        """Update at `factor` times each group's rate, unless `finite` is false."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the moments. Rates and decays stay as the settings give them."""


def build_optimizer(task: Task, model: nn.Module, config: Config) -> Optimizer:
    given = task.optimizer(model, config)
    optimizer: Optimizer
    if isinstance(given, torch.optim.Optimizer):
        optimizer = TorchOptimizer(given)
    else:
        groups = _adamw_groups(given, config)
        if any(p.is_complex() for group in groups for p in group["params"]):
            optimizer = TorchOptimizer(torch.optim.AdamW(groups))
        else:
            optimizer = FusedAdamW(groups)
    distinct = {id(p) for p in optimizer.parameters}
    if not distinct <= {id(p) for p in model.parameters()}:
        raise InputError(
            "optimizer() gave parameters that are not the model's. They would be neither shared "
            "between workers nor saved, so make them part of what model() returns."
        )
    if len(distinct) < len(optimizer.parameters):
        raise InputError("optimizer() gave a parameter twice. Put each in one group only.")
    return optimizer


def follows_lr(task: Task, model: nn.Module, config: Config) -> bool:
    """Whether another `lr` would give the task's optimizer other rates."""
    if not defines(task, "optimizer"):
        return True

    def rates(config: Config) -> list[float]:
        task.config = config
        given = task.optimizer(model, config)
        own = isinstance(given, torch.optim.Optimizer)
        return [
            float(g["lr"]) for g in (given.param_groups if own else _adamw_groups(given, config))
        ]

    return rates(config.replace(lr=2 * config.lr)) != rates(config)


def _adamw_groups(given: Any, config: Config) -> list[dict[str, Any]]:
    items = (
        list(given) if hasattr(given, "__iter__") and not isinstance(given, Mapping) else [given]
    )
    if all(isinstance(item, torch.Tensor) for item in items):
        items = [{"params": items}]
    if not all(isinstance(item, Mapping) and "params" in item for item in items):
        raise InputError(
            "optimizer() must return one torch optimizer, parameters, or a list of groups such as "
            "{'params': ..., 'lr': ...}. The schedule is a setting, not a return value."
        )
    usual = {"lr": config.lr, "betas": (0.9, 0.999), "eps": 1e-8}
    known = [*usual, "weight_decay", "params", "name"]
    groups = []
    for item in items:
        for key in item.keys() - known:
            raise InputError(
                f"optimizer() gave a group with the key {key!r}.{did_you_mean(key, known)} "
                "For more than AdamW's lr, betas, eps and weight_decay, return a torch optimizer."
            )
        listed = [item["params"]] if isinstance(item["params"], torch.Tensor) else item["params"]
        by_decay: dict[float, list[torch.Tensor]] = {}
        for p in listed:
            if p.requires_grad:
                decay = item.get("weight_decay", config.weight_decay if p.ndim >= 2 else 0.0)
                by_decay.setdefault(decay, []).append(p)
        groups += [{**usual, **item, "params": ps, "weight_decay": d} for d, ps in by_decay.items()]
    if not groups:
        raise InputError("optimizer() gave no trainable parameters.")
    return groups


class FusedAdamW:
    """torch's fused AdamW kernel, which can skip a step on the device.

    `torch.optim.AdamW` would give the same numbers, but constructing it imports the compiler, which
    takes a second in every worker, and its bookkeeping shows in a small model's step.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        self._groups = groups
        self.parameters = [p for group in groups for p in group["params"]]
        self.rates = [group["lr"] for group in groups]
        self._state = {
            p: (torch.zeros_like(p), torch.zeros_like(p), torch.zeros((), device=p.device))
            for p in self.parameters
        }

    def step(self, factor: float, finite: torch.Tensor) -> None:
        found_inf = torch.where(finite, 0.0, 1.0)
        for group in self._groups:
            # A parameter that the step did not reach is left alone, as in plain torch.
            rows = [(p, g, *self._state[p]) for p in group["params"] if (g := p.grad) is not None]
            if rows:
                parameters, gradients, means, squares, steps = map(list, zip(*rows, strict=True))
                adamw(
                    *(parameters, gradients, means, squares, [], steps),
                    fused=True,
                    found_inf=found_inf,
                    lr=group["lr"] * factor,
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    eps=group["eps"],
                    weight_decay=group["weight_decay"],
                    amsgrad=False,
                    maximize=False,
                )

    def state_dict(self) -> dict[str, Any]:
        keys = ("exp_avg", "exp_avg_sq", "step")
        states = (dict(zip(keys, self._state[p], strict=True)) for p in self.parameters)
        return {"state": dict(enumerate(states))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for index, own in self.state_dict()["state"].items():
            for key, tensor in own.items():
                tensor.copy_(state["state"][index][key])


class TorchOptimizer:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        groups = optimizer.param_groups
        self.parameters = [p for group in groups for p in group["params"]]
        self.rates = [float(group["lr"]) for group in groups]
        self._settings = [dict(group) for group in groups]

    def step(self, factor: float, finite: torch.Tensor) -> None:
        if finite.item():  # an arbitrary optimizer cannot be told to skip on the device
            for group, rate in zip(self._optimizer.param_groups, self.rates, strict=True):
                group["lr"] = rate * factor
            self._optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state)
        for group, settings in zip(self._optimizer.param_groups, self._settings, strict=True):
            # Only the usual settings: some optimizers keep running values in their groups.
            group.update(
                {k: settings[k] for k in ("betas", "eps", "weight_decay") if k in settings}
            )
