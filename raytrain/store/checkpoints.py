"""Writing and reading the contents of checkpoints.

A checkpoint is a set of named parts, such as "model" or "optimizer". Each part's tensors are one
safetensors file, and its structure is in the manifest. Files under `weights/` are shared between
checkpoints: the best weights, and the weights that have not changed since the start.
"""

from collections.abc import Callable, Mapping
from typing import Any

import safetensors.torch
import torch

from raytrain.errors import DamagedError, StorageError
from raytrain.store import trees
from raytrain.store.folder import Folder
from raytrain.store.manifests import (
    Manifest,
    best_file,
    checkpoint_name,
    checksum,
    committed_steps,
    prune,
    read_manifest,
    readable_manifests,
    write_manifest,
)

UNCHANGED = "weights/unchanged.safetensors"
KEEP = 2  # the one before the last is what a damaged checkpoint falls back to


def fingerprint(tensor: torch.Tensor) -> str:
    content = tensor.detach().reshape(-1).contiguous().cpu().view(torch.uint8).numpy()
    return f"{checksum(content)} {tensor.dtype} {list(tensor.shape)}"


def view_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for two tensors that are the same memory, as tied weights are."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def host_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def read_parts(
    folder: Folder, manifest: Manifest, names: list[str], device: Any = "cpu"
) -> dict[str, Any]:
    """On the host, except that the task's state goes back to `device` if it came from one."""
    files: dict[str, dict[str, torch.Tensor]] = {}

    def get(reference: list[str]) -> torch.Tensor:
        file, key = reference
        if file not in files:
            data = folder.read(file)
            if checksum(data) != manifest["files"][file]:
                raise DamagedError(f"{folder}/{file} is damaged: its checksum is wrong.")
            files[file] = safetensors.torch.load(data)
        return files[file][key]

    return {
        name: trees.decode(
            manifest["parts"][name], get, device if name.startswith("task") else "cpu"
        )
        for name in names
    }


def read_newest(
    folder: Folder, warn: Callable[[str], None], device: torch.device
) -> tuple[Manifest, dict[str, Any]] | None:
    """The newest checkpoint that reads back whole, or None if there never was one."""
    problems = []
    for step in committed_steps(folder):
        try:
            manifest = read_manifest(folder, step)
            return manifest, read_parts(folder, manifest, list(manifest["parts"]), device)
        except DamagedError as error:
            problems.append(str(error))
            warn(f"Passing over the checkpoint of step {step}: {error}")
    if problems:
        raise StorageError(
            f"No checkpoint of {folder} can be read. {problems[0]} "
            "Restore the files, or start again under another name."
        )
    return None


class CheckpointWriter:
    """Writes one run's checkpoints, and deletes those that are no longer needed."""

    def __init__(self, folder: Folder, model: Mapping[str, Any], resumed: Manifest | None) -> None:
        """`model` is the state dict at the start; `resumed` is the checkpoint it came from."""
        self._folder = folder
        self._kept: list[Manifest] = []
        self._initial: dict[str, str] = {}
        self._unchanged: dict[str, dict[str, Any]] = {}
        self._checksums: dict[str, str] = {}
        if resumed:
            self._kept = [m for m in readable_manifests(folder) if m["step"] <= resumed["step"]]
            self._unchanged, self._checksums = resumed["unchanged"], dict(resumed["files"])
        else:
            self._initial = {k: fingerprint(v) for k, v in model.items() if torch.is_tensor(v)}
        prune(folder, self._kept)

    def write(self, summary: dict[str, Any], parts: dict[str, Any]) -> None:
        """Commit a checkpoint. The part "best" is only needed when the last one's is outdated."""
        step, best = summary["step"], summary["best"]
        if self._initial:
            self._store_unchanged(parts["model"])
        files = {name: f"{checkpoint_name(step)}/{name}.safetensors" for name in parts}
        encoded = {}
        if best:
            files["best"] = best_file(best["step"])
            if "best" not in parts:
                encoded["best"] = self._kept[0]["parts"]["best"]
        fingerprints: dict[Any, str] = {}
        for name, state in parts.items():
            encoded[name] = self._store(files[name], state, fingerprints)
        used = {UNCHANGED, *files.values()}
        self._checksums = {file: sum_ for file, sum_ in self._checksums.items() if file in used}
        manifest = summary | {
            "files": dict(self._checksums),
            "unchanged": self._unchanged,
            "parts": encoded,
        }
        write_manifest(self._folder, manifest)
        self._kept = [manifest, *self._kept][:KEEP]
        prune(self._folder, self._kept)

    def _store_unchanged(self, model: Mapping[str, Any]) -> None:
        same = {
            name: model[name]
            for name, initial in self._initial.items()
            if name in model and fingerprint(model[name]) == initial
        }
        self._unchanged = {
            name: {"fingerprint": self._initial[name], "tensor": next(iter(place.values()))}
            for name, place in self._store(UNCHANGED, same, {})["dict"]
        }
        self._initial = {}

    def _store(self, file: str, state: Any, fingerprints: dict[Any, str]) -> Any:
        tensors: dict[str, torch.Tensor] = {}
        keys: dict[Any, str] = {}

        def put(path: str, tensor: torch.Tensor) -> list[str]:
            view = view_of(tensor)
            if path in self._unchanged:
                if view not in fingerprints:  # the averages share the model's frozen tensors
                    fingerprints[view] = fingerprint(tensor)
                if fingerprints[view] == self._unchanged[path]["fingerprint"]:
                    return self._unchanged[path]["tensor"]
            if view not in keys:  # tied weights are stored once
                keys[view] = f"{path}#{len(tensors)}" if path in tensors else path
                tensors[keys[view]] = tensor
            return [file, keys[view]]

        tree = trees.encode(state, put)
        if tensors:
            data = safetensors.torch.save({key: host_copy(t) for key, t in tensors.items()})
            self._folder.write(file, data)
            self._checksums[file] = checksum(data)
        return tree
