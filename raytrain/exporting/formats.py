"""What each format holds. A file is given as blocks of bytes."""

import contextlib
import io
import json
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from raytrain import seeds
from raytrain.engine.learning.model import build_model, load_into
from raytrain.engine.learning.optimizers import parameter_groups
from raytrain.engine.learning.schedule import rate_factor
from raytrain.errors import InputError
from raytrain.initial import LEFT_OUT, value_checksum
from raytrain.results import Run
from raytrain.store.checkpoints import read_parts
from raytrain.store.manifests import read_manifest
from raytrain.store.snapshots import safetensors_blocks
from raytrain.task import Task, defines

Weights = dict[str, Any]
_MOMENTS = {"step", "exp_avg", "exp_avg_sq"}


def whole(weights: Weights) -> list[Any]:
    """A tied weight is written under each of its names, which a strict load asks for."""
    return safetensors_blocks(_only_tensors(weights))


def adapters(task: Task, weights: Weights) -> list[Any]:
    """What `model()` cannot give again: the trainable parameters, and whatever else has changed."""
    with seeds.preserved(task.device):
        fresh = build_model(task, task.config, task.device)[0].state_dict(keep_vars=True)
    left_out = {
        key: checksum
        for key, tensor in _only_tensors(weights).items()
        if not fresh[key].requires_grad
        and (checksum := value_checksum(tensor)) == value_checksum(fresh[key])
    }
    kept = {key: tensor.clone() for key, tensor in weights.items() if key not in left_out}
    return [safetensors.torch.save(kept, {"format": "pt", LEFT_OUT: json.dumps(left_out)})]


@contextlib.contextmanager
def pretrained_folder(task: Task, model: nn.Module, weights: Weights) -> Iterator[Path]:
    if not defines(task, "save_pretrained"):
        raise InputError(
            f"{type(task).__name__} needs a save_pretrained() method for format=huggingface. "
            "Add one, or use format=safetensors."
        )
    load_into(model, weights, "the run")
    with tempfile.TemporaryDirectory(prefix="raytrain-export-") as name:
        task.save_pretrained(model, folder := Path(name))
        if not any(path.is_file() for path in folder.rglob("*")):
            raise InputError(
                f"{type(task).__name__}.save_pretrained() wrote no file in its folder."
            )
        yield folder


def mardm(task: Task, model: nn.Module, run: Run, average: Weights, name: str) -> list[Any]:
    """The newest checkpoint, for a script that goes on with an AdamW and a MultiStepLR."""
    config, step = run.config, run.step
    assert config.steps is not None
    parts = read_parts(run.folder, read_manifest(run.folder, step), ["model", "optimizer"])
    optimizer = _one_adamw(model, parameter_groups(task, model, config), parts["optimizer"])
    scheduler = torch.optim.lr_scheduler.MultiStepLR(
        optimizer, config.milestones or [], config.milestone_factor
    )
    # The other schedules end with the run, so their last rate is kept.
    following = step if config.schedule == "step" else min(step, config.steps - 1)
    (group,) = optimizer.param_groups
    group["lr"] = group["initial_lr"] * rate_factor(config, following)
    position = {"last_epoch": step, "_step_count": step + 1, "_last_lr": [group["lr"]]}
    rows = run.history.to_pylist()
    epochs = [row["value"] for row in rows if row["name"] == "train/epoch" and row["step"] <= step]
    checkpoint = {
        name: parts["model"],
        f"ema_{name}": average,
        f"opt_{name}": optimizer.state_dict(),
        "scheduler": scheduler.state_dict() | position,
        "ep": int(max(epochs, default=0)),
        "total_it": step,
    }
    torch.save(checkpoint, file := io.BytesIO())
    return [file.getbuffer()]


def _one_adamw(
    model: nn.Module, groups: list[dict[str, Any]], stored: dict[str, Any]
) -> torch.optim.AdamW:
    """`AdamW(model.parameters())` with the run's moments, and its largest group's settings."""
    largest = max(groups, key=lambda group: sum(p.numel() for p in group["params"]))
    settings: dict[str, Any] = {
        key: largest[key] for key in ("lr", "weight_decay") if key in largest
    }
    moments = stored["state"]
    if all(state.keys() >= _MOMENTS for state in moments.values()) and "betas" in largest:
        settings |= {key: largest[key] for key in ("betas", "eps") if key in largest}
    else:
        moments = {}
        warnings.warn("The run's optimizer is no Adam, so the AdamW has no moments.", stacklevel=4)
    if any(group["lr"] != largest["lr"] for group in groups):
        warnings.warn(
            "The run's parameter groups have different rates, and the AdamW has one group. "
            f"It gets lr={largest['lr']:g}, the largest group's.",
            stacklevel=4,
        )
    optimizer = torch.optim.AdamW(model.parameters(), **settings)
    in_order = [p for group in groups for p in group["params"]]
    for index, state in moments.items():
        if index >= len(in_order) or state["exp_avg"].shape != in_order[index].shape:
            raise InputError(
                "The run's optimizer state does not fit the parameters that the task trains now. "
                "Put model() and optimizer() back as they were."
            )
        optimizer.state[in_order[index]] = {key: state[key] for key in _MOMENTS}
    return optimizer


def _only_tensors(weights: Weights) -> Weights:
    for key, value in weights.items():
        if not torch.is_tensor(value):
            raise InputError(
                f"The model's {key} is a {type(value).__name__}, and safetensors holds only "
                "tensors. Use format=mardm."
            )
    return weights
