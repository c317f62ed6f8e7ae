"""The default fused AdamW, and a task's own optimizer, behind one interface."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from raytrain.config import Config
from raytrain.errors import ContinuationError, InputError, did_you_mean
from raytrain.task import Task

_DEFAULT = "the default AdamW"
_OURS = ("kind", "initial")


class Optimizer(Protocol):
    parameters: list[torch.Tensor]
    rates: list[float]
    """Each group's own peak rate."""

    def step(self, factor: Any, finite: torch.Tensor) -> None:
        """Update at `factor` times each group's rate, unless `finite` is false.

        The default optimizer also takes a `factor` that is a tensor on the device.
        """

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the moments. Rates, decays and the like are as the task gives them now."""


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


def parameter_groups(task: Task, model: nn.Module, config: Config) -> list[dict[str, Any]]:
    """With their peak rates, and in the order by which the optimizer's state is numbered."""
    given = task.optimizer(model, config)
    own = isinstance(given, torch.optim.Optimizer)
    return given.param_groups if own else _adamw_groups(given, config)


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


class _Call(NamedTuple):
    group: dict[str, Any]
    parameters: list[torch.Tensor]
    means: list[torch.Tensor]
    squares: list[torch.Tensor]
    steps: list[torch.Tensor]


class FusedAdamW:
    """torch's fused AdamW kernel, which can skip a step on the device.

    `torch.optim.AdamW` would give the same numbers, but constructing it imports the compiler, which
    takes a second in every worker, and its bookkeeping shows in a small model's step.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        self._groups = groups
        self.parameters = [p for group in groups for p in group["params"]]
        self.rates = [group["lr"] for group in groups]
        self._steps = torch.zeros(len(self.parameters), device=self.parameters[0].device)
        self._state = {
            p: {"exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p), "step": step}
            for p, step in zip(self.parameters, self._steps.unbind(), strict=True)
        }
        self._whole = self._calls(self.parameters)

    def step(self, factor: Any, finite: torch.Tensor) -> None:
        calls, counted = self._whole, finite.float()
        if all(p.grad is not None for p in self.parameters):
            self._steps.add_(counted)
        else:  # a parameter that the step did not reach is left alone, as in plain torch
            calls = self._calls([p for p in self.parameters if p.grad is not None])
            steps = [step for call in calls for step in call.steps]
            torch._foreach_add_(steps, [counted] * len(steps))
        found_inf = 1 - counted
        for group, parameters, means, squares, steps in calls:
            gradients: Any = [p.grad for p in parameters]
            torch._fused_adamw_(
                *(parameters, gradients, means, squares, [], steps),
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
        return {"state": dict(enumerate(self._state.values())), "kind": _DEFAULT}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        _refuse_another_kind(state, _DEFAULT)
        for index, own in enumerate(self._state.values()):
            for key, tensor in own.items():
                tensor.copy_(state["state"][index][key])

    def _calls(self, reached: list[torch.Tensor]) -> list[_Call]:
        """The kernel takes one group's tensors of one dtype at a time."""
        calls: dict[Any, _Call] = {}
        chosen = set(reached)
        for index, group in enumerate(self._groups):
            for p in filter(chosen.__contains__, group["params"]):
                call = calls.setdefault((index, p.dtype), _Call(group, [], [], [], []))
                for tensors, tensor in zip(call[1:], (p, *self._state[p].values()), strict=True):
                    tensors.append(tensor)
        return list(calls.values())


class TorchOptimizer:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        groups = optimizer.param_groups
        self.parameters = [p for group in groups for p in group["params"]]
        self.rates = [float(group["lr"]) for group in groups]
        self._kind = type(optimizer).__name__
        self._initial = copy.deepcopy(optimizer.state_dict()["param_groups"])

    def step(self, factor: Any, finite: torch.Tensor) -> None:
        if finite.item():  # an arbitrary optimizer cannot be told to skip on the device
            for group, rate in zip(self._optimizer.param_groups, self.rates, strict=True):
                group["lr"] = rate * factor
            self._optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        return self._optimizer.state_dict() | {"kind": self._kind, "initial": self._initial}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        _refuse_another_kind(state, self._kind)
        self._optimizer.load_state_dict({k: v for k, v in state.items() if k not in _OURS})
        # Only what the task now gives differently: training may keep running values in a group.
        earlier = state.get("initial") or [
            now | {key: group[key] for key in ("betas", "eps", "weight_decay") if key in group}
            for now, group in zip(self._initial, state["param_groups"], strict=True)
        ]
        for group, now, was in zip(
            self._optimizer.param_groups, self._initial, earlier, strict=True
        ):
            group.update({k: v for k, v in now.items() if repr(v) != repr(was.get(k))})


def _refuse_another_kind(state: Mapping[str, Any], kind: str) -> None:
    if state.get("kind", kind) != kind:
        raise ContinuationError(
            f"This run was trained with {state['kind']}, and optimizer() now gives {kind}. Put it "
            "back, or start a run under another name with init_from."
        )
