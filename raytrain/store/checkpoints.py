"""Writing and reading the contents of checkpoints.

A checkpoint is a set of named parts, such as "model" or "optimizer". Each part's tensors are one
safetensors file, and its structure is in the manifest. Files under `weights/` are shared between
checkpoints: the best weights, and the weights that have not changed since the start.
"""

import contextlib
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import safetensors.torch
import torch

from raytrain.errors import DamagedError, StorageError
from raytrain.store import trees
from raytrain.store.folder import Folder
from raytrain.store.manifests import (
    NEWEST,
    Manifest,
    best_files,
    checkpoint_name,
    checksum,
    committed_steps,
    prune,
    read_manifest,
    readable_manifests,
    write_manifest,
)
from raytrain.store.snapshots import Entry, Snapshot, raw_bytes, safetensors_blocks

UNCHANGED = "weights/unchanged.safetensors"
Fingerprinter = Callable[[torch.Tensor], str]


def fingerprint(tensor: torch.Tensor) -> str:
    return f"{checksum(raw_bytes(tensor))} {tensor.dtype} {list(tensor.shape)}"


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
                raise DamagedError(f"{folder / file} is damaged: its checksum is wrong.")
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
    problems, steps = [], committed_steps(folder)
    with contextlib.suppress(DamagedError):
        if (newest := folder.read_json(NEWEST)) > max(steps, default=0):
            warn(f"The checkpoint of step {newest} is gone, so its steps are done again.")
    for step in steps:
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

    def __init__(
        self,
        folder: Folder,
        model: Mapping[str, Any],
        resumed: Manifest | None,
        keep: int | None,
        before_commit: Callable[[], None],
    ) -> None:
        """`model` is the state dict at the start; `resumed` is the checkpoint it came from."""
        self._folder, self._keep, self._before_commit = folder, keep, before_commit
        self._kept: list[Manifest] = []
        self._initial: dict[str, str] = {}
        self._unchanged: dict[str, dict[str, Any]] = {}
        self._checksums: dict[str, str] = {}
        self._trees: Mapping[str, Any] = resumed["parts"] if resumed else {}
        if resumed:
            earlier = (m for m in readable_manifests(folder) if m["step"] <= resumed["step"])
            self._kept = [_for_pruning(manifest) for manifest in earlier]
            self._unchanged, self._checksums = resumed["unchanged"], dict(resumed["files"])
        else:
            self._initial = {k: fingerprint(v) for k, v in model.items() if torch.is_tensor(v)}
        prune(folder, self._kept)

    def write(self, summary: dict[str, Any], parts: Mapping[str, Snapshot]) -> None:
        """Commit a checkpoint. The best step's parts are only needed when that is a new one."""
        step, best = summary["step"], summary["best"]
        fingerprint_of = cache(fingerprint)  # the averages share the model's frozen tensors
        if self._initial:
            self._store_unchanged(parts["model"].entries, fingerprint_of)
        files = {name: f"{checkpoint_name(step)}/{name}.safetensors" for name in parts}
        encoded = {name: part.tree for name, part in parts.items()}
        if best:
            files |= (of_best := best_files(best["step"]))
            if "best" not in parts:
                encoded |= {name: tree for name, tree in self._trees.items() if name in of_best}
        self._trees = encoded
        for name, part in parts.items():
            self._store(files[name], part.entries, fingerprint_of)
        used = {UNCHANGED, *files.values()}
        self._checksums = {file: sum_ for file, sum_ in self._checksums.items() if file in used}
        manifest = summary | {
            "files": dict(self._checksums),
            "unchanged": self._unchanged,
            "parts": encoded,
        }
        self._before_commit()
        write_manifest(self._folder, manifest)
        self._kept = [_for_pruning(manifest), *self._kept][: self._keep]
        prune(self._folder, self._kept)

    def _store_unchanged(self, model: list[Entry], fingerprint_of: Fingerprinter) -> None:
        same = [
            entry._replace(place=[])
            for entry in model
            if fingerprint_of(entry.tensor) == self._initial.get(entry.path)
        ]
        self._store(UNCHANGED, same, fingerprint_of)
        self._unchanged = {
            path: {"fingerprint": self._initial[path], "tensor": place} for path, _, place in same
        }
        self._initial = {}

    def _store(self, file: str, entries: list[Entry], fingerprint_of: Fingerprinter) -> None:
        tensors: dict[str, torch.Tensor] = {}
        keys: dict[torch.Tensor, str] = {}
        for path, tensor, place in entries:
            unchanged = self._unchanged.get(path)
            if unchanged and fingerprint_of(tensor) == unchanged["fingerprint"]:
                place[:] = unchanged["tensor"]
                continue
            if tensor not in keys:  # tied weights are stored once
                keys[tensor] = f"{path}#{len(tensors)}" if path in tensors else path
                tensors[keys[tensor]] = tensor
            place[:] = file, keys[tensor]
        if tensors:
            blocks = safetensors_blocks(tensors)
            self._folder.write(file, *blocks)
            self._checksums[file] = checksum(*blocks)


def _for_pruning(manifest: Manifest) -> Manifest:
    return {"step": manifest["step"], "files": manifest["files"]}
