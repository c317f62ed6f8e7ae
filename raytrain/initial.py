"""The weights that `init_from` names."""

import io
import json
import pickle
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from raytrain.errors import InputError
from raytrain.results import best_run
from raytrain.store.folder import Folder
from raytrain.store.manifests import checksum
from raytrain.store.record import RUN, SWEEP

LEFT_OUT = "raytrain.left_out"
"""In an export of adapters: the metadata that holds the checksum of each weight that it lacks."""

_TORCH_ENDINGS = (".pt", ".pth", ".tar", ".ckpt", ".bin")
_ENTRY = re.compile(r"#([\w.-]+)(?=\?|$)")  # in a URI, before or after the query
_WRAPPERS = re.compile(r"(module|_orig_mod|model)\.")  # DDP, torch.compile, Lightning


class Initial(NamedTuple):
    source: str
    """In words."""
    weights: Mapping[str, Any]
    left_out: Mapping[str, str] = {}
    """The checksums of weights that the model must have already."""
    may_lack_frozen: bool = False
    task_state: Mapping[str, Any] = {}


def initial_weights(location: str) -> Callable[[], Initial]:
    """A function that reads what `init_from` names. A wrong place is refused at once."""
    place, entry = Folder(_ENTRY.sub("", location)), _ENTRY.search(location)
    is_torch = place.name.endswith(_TORCH_ENDINGS)
    if is_torch or (place.name.endswith(".safetensors") and not entry):
        place.parent.probe()
        if not place.parent.exists(place.name):
            raise InputError(f"init_from is {place}, but there is no such file.")
        if not (place.exists(RUN) or place.exists(SWEEP)):  # a run may have any name
            read = partial(_read_torch, entry=entry[1] if entry else None)
            return partial(read if is_torch else _read_safetensors, place)
    run = best_run(location)
    return lambda: Initial(
        f"step {run.best_step} of {run.path}", run.weights(), task_state=run.task_state()
    )


def completed(initial: Initial, model: Any) -> tuple[dict[str, Any], list[str]]:
    """A state dict for `model`, and the keys in it that the model itself has supplied."""
    own, weights = model.state_dict(), dict(initial.weights)
    while weights and not weights.keys() & own.keys() and all(map(_WRAPPERS.match, weights)):
        weights = {key.partition(".")[2]: value for key, value in weights.items()}
    for key, expected in initial.left_out.items():
        if key not in own or value_checksum(own[key]) != expected:
            raise InputError(
                f"The adapters in {initial.source} were trained on another base: this model's "
                f"{key} is {'different' if key in own else 'missing'}. Use that run's model and "
                "seed, or start from the run itself or from an export of the whole model."
            )
    supplied = list(initial.left_out)
    if initial.may_lack_frozen:
        for name, module in model.named_modules():
            parameters = list(module.parameters())
            if parameters and not any(p.requires_grad for p in parameters):
                supplied += module.state_dict(prefix=f"{name}.").keys() - weights.keys()
    kept = {key: own[key] for key in supplied}
    return kept | weights, list(kept)


def value_checksum(tensor: Any) -> str:
    """The same for a half-precision weight and for its copy in fp32."""
    from raytrain.store.snapshots import raw_bytes

    is_half = tensor.is_floating_point() and tensor.itemsize == 2
    return checksum(raw_bytes(tensor.float() if is_half else tensor))


def _read_safetensors(file: Folder) -> Initial:
    import safetensors.torch

    data = file.parent.read(file.name)
    try:
        weights = safetensors.torch.load(data)
    except safetensors.SafetensorError as error:
        raise InputError(f"{file} is not a whole safetensors file: {error}") from None
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    metadata = header.get("__metadata__") or {}
    return Initial(str(file), weights, json.loads(metadata.get(LEFT_OUT, "{}")))


def _read_torch(file: Folder, entry: str | None) -> Initial:
    import torch

    def is_state_dict(value: Any) -> bool:
        return isinstance(value, Mapping) and any(map(torch.is_tensor, value.values()))

    data = io.BytesIO(file.parent.read(file.name))
    try:
        content = torch.load(data, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{file} is no torch file, or holds objects whose loading could run code. If you "
            "trust it, load it yourself and save only the model's state_dict()."
        ) from None
    except Exception as error:  # a cut file fails in many ways
        raise InputError(f"{file} is not a whole torch file: {error!r}") from None
    items = content.items() if isinstance(content, Mapping) else ()
    entries = [str(k) for k, v in items if is_state_dict(v) and not str(k).endswith("_extra_state")]
    if not entries and not is_state_dict(content):
        raise InputError(f"{file} holds no state dict. Save model.state_dict() in it.")
    if not entries and not entry:
        return Initial(str(file), content)
    live = [key for key in entries if not re.search(r"(^|_)ema($|_)", key)]
    if entry is None and len(only := live or entries) == 1:
        entry = only[0]
    if entry not in entries:
        choices = " or ".join(f"#{key}" for key in entries) or "no #entry"
        problem = f"has no state dict {entry!r}" if entry else "holds several state dicts"
        raise InputError(f"{file} {problem}. Put {choices} after its name in init_from.")
    others = "".join(f" (#{key} would choose that entry)" for key in entries if key != entry)
    # MARDM's scripts leave their frozen text encoder out.
    return Initial(f"{entry!r} in {file}{others}", content[entry], {}, "total_it" in content)
