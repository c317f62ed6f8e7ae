"""Nested state as JSON and a flat dict of tensors, so that loading never unpickles anything."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from raytrain.errors import InputError

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


def encode(value: Any, put: Callable[[str, torch.Tensor], Any], path: str = "") -> Any:
    """JSON for `value`. Each tensor goes to `put(path, tensor)`, whose result stands in for it."""

    def inner(key: Any, item: Any) -> Any:
        return encode(item, put, f"{path}.{key}" if path else str(key))

    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.Tensor):
        return {"tensor" if value.device.type == "cpu" else "device_tensor": put(path, value)}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OU":
            return {"text_array": inner("", value.tolist())}
        return {"array": put(path, torch.from_numpy(value.copy()))}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, Mapping) and not isinstance(value, defaultdict):  # its factory is code
        pairs = [[inner("key", key), inner(key, item)] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    for kind, cls in _SEQUENCES.items():
        if isinstance(value, cls):
            return {kind: [inner(index, item) for index, item in enumerate(value)]}
    raise InputError(
        f"Cannot save {path or 'the state'}, which is a {type(value).__name__}. A state_dict may "
        "hold tensors, arrays, numbers, strings and None, in plain dicts, lists, tuples and sets."
    )


def decode(tree: Any, get: Callable[[Any], torch.Tensor], device: Any = "cpu") -> Any:
    """The inverse of `encode`. `get` turns what `put` returned back into the tensor.

    Tensors that were not on the host go to `device`.
    """
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    match kind:
        case "tensor":
            return get(content)
        case "device_tensor":
            return get(content).to(device)
        case "array":
            return get(content).numpy()
        case "text_array":
            return np.array(decode(content, get))
        case "dtype":
            return getattr(torch, content)
        case "bytes":
            return bytes.fromhex(content)
        case "dict" | "counter":
            items = {decode(key, get): decode(item, get, device) for key, item in content}
            return Counter(items) if kind == "counter" else items
    return _SEQUENCES[kind](decode(item, get, device) for item in content)
