"""Finding a split's images under `task.data`, and telling which format lists them."""

import re
from functools import partial
from pathlib import Path

import raytrain
from raytrain.tasks.images import formats
from raytrain.tasks.images.formats import Listing
from raytrain.tasks.records import SUFFIXES
from raytrain.tasks.splits import find_split, load_split, set_name

_LIST_SUFFIXES = (*SUFFIXES, ".json")
_LIST_IN_A_FOLDER = re.compile(
    rf"metadata({'|'.join(map(re.escape, SUFFIXES))})|.*(annotations|captions|coco).*\.json",
    re.IGNORECASE,
)


def list_split(
    data: Path, split: str, image_column: str | None
) -> Listing | dict[str, Listing] | None:
    """One set, a dict of named sets, or None for a missing "val"."""
    read = partial(_read, image_column=image_column)
    if coco := _coco_file(data, split):
        return read(coco)
    if split not in ("train", "val") and _is_one_set(data, split):
        return read(data)
    if find_split(data, split, _LIST_SUFFIXES):  # a folder of that name then holds its images
        return load_split(data, split, read, _LIST_SUFFIXES)
    return load_split(data, split, read, _LIST_SUFFIXES, folders=True)


def _is_one_set(data: Path, split: str) -> bool:
    """Whether `data` is the split itself, and not a folder that holds splits."""
    if "" in find_split(data, split, _LIST_SUFFIXES) | find_split(data, split, folders=True):
        return False
    loose = any(path.suffix.lower() in formats.IMAGE_SUFFIXES for path in formats.visible(data))
    if set_name(data.resolve().name, split) == "":  # one of its classes may be called train
        return not (_has(data, "train") and _has(data, "val"))
    return not any(_has(data, name) for name in ("train", "val", *([] if loose else [split])))


def _has(data: Path, split: str) -> bool:
    return bool(
        _coco_file(data, split)
        or find_split(data, split, _LIST_SUFFIXES)
        or find_split(data, split, folders=True)
    )


def _coco_file(data: Path, split: str) -> Path | None:
    """COCO's own name for a split, as in `annotations/captions_val2017.json`."""
    paths = [*data.glob("captions_*.json"), *data.glob("annotations/captions_*.json")]
    stems = {path: path.stem.removeprefix("captions_").rstrip("0123456789") for path in paths}
    return _only([path for path, stem in stems.items() if set_name(stem, split) == ""])


def _read(path: Path, image_column: str | None) -> Listing:
    if (path / "image_data").is_dir():
        return formats.read_magma(path)
    if path.is_dir():
        lists = [p for p in formats.visible(path) if _LIST_IN_A_FOLDER.fullmatch(p.name)]
        path = _only(lists) or path
    if path.is_dir() or path.suffix.lower() in formats.IMAGE_SUFFIXES:
        return formats.read_images(path)
    if path.suffix.lower() == ".json":
        return formats.read_coco(path)
    return formats.read_table(path, image_column)


def _only(paths: list[Path]) -> Path | None:
    if len(paths) > 1:
        first, second, *_ = sorted(paths)
        raise raytrain.InputError(f"Both {first} and {second} list the images. Move one away.")
    return paths[0] if paths else None
