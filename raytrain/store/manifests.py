"""Finding and pruning a run's checkpoints. A checkpoint exists once its manifest does."""

import json
import re
from collections.abc import Iterator
from typing import Any

import xxhash

from raytrain.errors import DamagedError
from raytrain.store.folder import Folder

Manifest = dict[str, Any]
NEWEST = "newest.json"  # only so that a checkpoint which someone deletes is missed
TASK_AT_BEST = "task_at_best"


def checkpoint_name(step: int) -> str:
    return f"checkpoints/step-{step:09d}"


def best_file(step: int) -> str:
    return f"weights/best-{step:09d}.safetensors"


def best_files(step: int) -> dict[str, str]:
    """By part. The task's state is the one that the best weights were scored with."""
    return {"best": best_file(step), TASK_AT_BEST: f"weights/task-{step:09d}.safetensors"}


def checksum(*blocks: Any) -> str:
    digest = xxhash.xxh3_128()
    for block in blocks:
        digest.update(block)
    return digest.hexdigest()


def _manifest_name(step: int) -> str:
    return f"{checkpoint_name(step)}/manifest.json"


def _seal(manifest: Manifest) -> str:
    return checksum(json.dumps(manifest, sort_keys=True).encode())


def write_manifest(folder: Folder, manifest: Manifest) -> None:
    sealed = {**manifest, "checksum": _seal(manifest)}
    folder.write(_manifest_name(manifest["step"]), json.dumps(sealed).encode())


def read_manifest(folder: Folder, step: int) -> Manifest:
    manifest = folder.read_json(_manifest_name(step))
    if not isinstance(manifest, dict) or manifest.pop("checksum", None) != _seal(manifest):
        raise DamagedError(f"{folder / _manifest_name(step)} is damaged: its checksum is wrong.")
    return manifest


def _folder_steps(folder: Folder) -> list[int]:
    names = (re.fullmatch(r"step-(\d+)", name) for name in folder.names("checkpoints"))
    return sorted((int(name[1]) for name in names if name), reverse=True)


def committed_steps(folder: Folder) -> list[int]:
    """The steps of the checkpoints that were written to their end, newest first."""
    return [step for step in _folder_steps(folder) if folder.exists(_manifest_name(step))]


def readable_manifests(folder: Folder) -> Iterator[Manifest]:
    """Newest first, passing over damaged ones."""
    for step in committed_steps(folder):
        try:
            yield read_manifest(folder, step)
        except DamagedError:
            continue


def discard_checkpoint(folder: Folder, step: int) -> None:
    folder.delete(_manifest_name(step))  # first, so that a kill leaves no half checkpoint
    folder.delete(checkpoint_name(step))


def prune(folder: Folder, keep: list[Manifest]) -> None:
    """Delete all other checkpoints, and the shared files that only they used. Newest first."""
    if keep:
        folder.write_json(NEWEST, keep[0]["step"])
    else:
        folder.delete(NEWEST)
    for step in set(_folder_steps(folder)) - {manifest["step"] for manifest in keep}:
        discard_checkpoint(folder, step)
    used = {file for manifest in keep for file in manifest["files"]}
    for name in folder.names("weights"):
        if f"weights/{name}" not in used:
            folder.delete(f"weights/{name}")
