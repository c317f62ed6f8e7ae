"""Building the user's model, and the precision and modes that it runs in."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from raytrain.config import Config
from raytrain.errors import InputError
from raytrain.seeds import seed_all
from raytrain.task import Task

Autocast = Callable[[], contextlib.AbstractContextManager[Any]]

_HALF = (torch.float16, torch.bfloat16)


def build_model(task: Task, config: Config, device: torch.device) -> tuple[nn.Module, str]:
    """The model on its device in training mode, and the precision that it will run in."""
    seed_all(config.seed, device)
    model = task.model()
    _check(model)
    model.to(device)
    bf16 = config.precision == "bf16"
    if config.precision == "auto" and device.type == "cuda":
        bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    elif config.precision == "auto":  # a half-precision model expects half-precision inputs
        bf16 = any(p.dtype in _HALF for p in model.parameters())

    # A half-precision weight would round small updates away. Frozen ones may stay small on a GPU.
    keep_frozen = bf16 and device.type == "cuda"
    for module in model.modules():
        parameters = list(module.parameters(recurse=False))
        if not keep_frozen or any(p.requires_grad for p in parameters):
            for tensor in (*parameters, *module.buffers(recurse=False)):
                if tensor.dtype in _HALF:
                    tensor.data = tensor.data.float()

    for p in model.parameters():  # the fused kernel takes a parameter's memory for one block
        if p.requires_grad and torch.empty_like(p, device="meta").stride() != p.stride():
            p.data = p.data.contiguous()

    kept_in_eval = [module for module in _meant_for_eval(model) if module is not model]
    model.train()
    for module in kept_in_eval:
        module.eval()
    return model, "bf16" if bf16 else "tf32" if config.precision == "tf32" else "fp32"


def load_into(model: nn.Module, weights: dict[str, Any], source: str) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"The weights from {source} do not fit this model.\n{error}") from None


def autocast_for(config: Config, device: torch.device) -> Autocast:
    if config.precision != "bf16":
        return contextlib.nullcontext
    return partial(torch.autocast, device.type, torch.bfloat16)


@contextlib.contextmanager
def float32_products(config: Config, device: torch.device) -> Iterator[None]:
    """Whether a GPU may round them to TF32. Under bf16, what opts out of autocast means it."""
    if device.type != "cuda" or config.precision == "bf16":
        yield
        return
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    # Only the newer names can always be read, and only the older ones set both.
    newer: list[Any] = [matmul, cudnn.conv]  # type: ignore[attr-defined]
    before = [backend.fp32_precision == "tf32" for backend in newer]
    matmul.allow_tf32 = cudnn.allow_tf32 = config.precision == "tf32"
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


def _meant_for_eval(module: nn.Module) -> Iterator[nn.Module]:
    """Frozen parts and single layers that are in eval mode.

    A trainable pretrained network is not one of them: it only arrives in eval mode.
    """
    children = list(module.children())
    if not module.training:
        if not children or not any(p.requires_grad for p in module.parameters()):
            yield module
            return
        if not any(inner.training for inner in module.modules()):
            children = [child for child in children if _is_frozen(child)]
    for child in children:
        yield from _meant_for_eval(child)


def _is_frozen(module: nn.Module) -> bool:
    parameters = list(module.parameters())
    return bool(parameters) and not any(p.requires_grad for p in parameters)


def _check(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"model() must return an nn.Module, not {type(model).__name__}.")
    if any(nn.parameter.is_lazy(p) for p in model.parameters()):
        raise InputError("The model has lazy layers. Run one forward pass in model() to size them.")
    if not any(p.requires_grad for p in model.parameters()):
        raise InputError("The model has no trainable parameters.")
    for name, value in model.state_dict().items():
        if isinstance(value, torch.Tensor) and value.layout != torch.strided:
            raise InputError(
                f"{name} is sparse, and cannot be saved. Register it with persistent=False."
            )
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise InputError(f"Sparse gradients are not supported: give {name} sparse=False.")


@contextlib.contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients; afterwards every submodule has its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train()  # a module's own train() may do more than set the flag
        for module, training in modes:
            module.training = training
