"""Finding the file or folder that holds a split."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

import raytrain

T = TypeVar("T")

_VALIDATION = ("val", "valid", "validation", "dev")
_MOST_NAMES_SHOWN = 20


def load_split(
    data: str | Path,
    split: str,
    read: Callable[[Path], T],
    suffixes: Collection[str] = (),
    folders: bool = False,
) -> T | dict[str, T] | None:
    """What `Task.dataset` returns: one set, a dict of named sets, or None for a missing "val"."""
    found = find_split(data, split, suffixes, folders)
    if not found and split != "val":
        forms = [f"{split}{suffix}" for suffix in suffixes] + [f"{split}/"] * folders
        names = sorted(p.name for p in _entries(Path(data).expanduser()))
        shown = ", ".join(names[:_MOST_NAMES_SHOWN]) + ", ..." * (len(names) > _MOST_NAMES_SHOWN)
        alone = "" if split == "train" else " task.data may also be that one set's file or folder."
        raise raytrain.InputError(
            f"{data} has no {split} split. It needs one of {', '.join(forms)}, "
            f"and holds: {shown or 'nothing'}.{alone}"
        )
    if found.keys() == {""}:
        return read(found[""])
    return {name or split: read(path) for name, path in found.items()} or None


def find_split(
    data: str | Path, split: str, suffixes: Collection[str] = (), folders: bool = False
) -> dict[str, Path]:
    """A split's paths by the name of their set, which is "" for the plain one. There may be none.

    Files count if they have one of the lower-case `suffixes`, and folders if `folders` is set.
    """
    root = Path(data).expanduser()
    if not root.exists():
        raise raytrain.InputError(f"task.data={data} does not exist (looked for {root.resolve()}).")
    if root.is_file():
        if split in ("train", "val"):
            raise raytrain.InputError(
                f"task.data={data} is a file. Give the folder that holds the train and val splits."
            )
        return {"": root}
    found: dict[str, Path] = {}
    for path in _entries(root):
        if path.is_dir():
            name = set_name(path.name, split) if folders else None
        else:
            name = set_name(path.stem, split) if path.suffix.lower() in suffixes else None
        if name in found:
            raise raytrain.InputError(
                f"Both {found[name]} and {path} could be the {split} split. Move one away."
            )
        if name is not None:
            found[name] = path
    if "" in found and split != "val":  # test_predictions.jsonl beside test.csv is not a set
        return {"": found[""]}
    return dict(sorted(found.items()))


def set_name(stem: str, split: str) -> str | None:
    """The set of `split` that a name stands for: "" for the plain one, None if it is not one."""
    split = split.lower()
    aliases = _VALIDATION if split in _VALIDATION else (split,)
    if stem.lower() in aliases:
        return ""
    head, _, name = stem.partition("_")
    return name.lower() if name and split != "train" and head.lower() in aliases else None


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
