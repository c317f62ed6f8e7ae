"""SCAN's files: `<split>_ims.npy`, `<split>_caps.txt` and perhaps boxes."""

import io
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import raytrain
from raytrain.tasks.records import read_text
from raytrain.tasks.retrieval.pairs import Pairs, Regions
from raytrain.tasks.splits import set_name

_FEATURES, _CAPTIONS = "_ims.npy", "_caps.txt"
_BOXES = r"_(ims_)?(bbx|b?box(es)?)\.npy"
_SEVERAL = 5


def holds_scan(data: Path) -> bool:
    return bool(_stems(data))


def load_split(data: Path, split: str) -> Pairs | dict[str, Pairs] | None:
    """One set, a dict of named sets, or None for a missing "val"."""
    stems = _stems(data)
    if data.is_file():
        if split in ("train", "val"):
            raise raytrain.InputError(f"task.data={data} is a file. Give the folder that holds it.")
        return _read(data.parent, stems[0])
    found: dict[str, str] = {}
    for stem in stems:
        if (name := set_name(stem, split)) is not None and found.setdefault(name, stem) != stem:
            raise raytrain.InputError(
                f"Both {found[name]}_* and {stem}_* in {data} could be the {split} split. "
                "Move one away."
            )
    if "" in found and (split != "val" or len(found) == 1):
        return _read(data, found[""])
    if not found and split != "val":
        raise raytrain.InputError(
            f"{data} has no {split}{_FEATURES} and {split}{_CAPTIONS}. "
            f"Its splits: {', '.join(stems)}."
        )
    return {name or split: _read(data, stem) for name, stem in found.items()} or None


def _stems(data: Path) -> list[str]:
    names = [path.name for path in ([data] if data.is_file() else data.glob("[!.]*"))]
    endings = _FEATURES, _CAPTIONS
    return sorted({n.removesuffix(end) for n in names for end in endings if n.endswith(end)})


def _read(folder: Path, stem: str) -> Pairs:
    file, captions = folder / f"{stem}{_FEATURES}", folder / f"{stem}{_CAPTIONS}"
    for needed, other in (file, captions), (captions, file):
        if not needed.is_file():
            raise raytrain.InputError(f"{other} needs {needed.name} beside it.")
    rows = _array(file)
    if rows.ndim not in (2, 3) or not rows.size:
        raise raytrain.InputError(
            f"{file} has the shape {rows.shape}. It must be [images, regions, features] or "
            "[images, features], and not empty."
        )
    # Not splitlines(), which also breaks at characters that may stand within a caption.
    lines = [line.strip() for line in io.StringIO(read_text(captions).rstrip(), newline=None)]
    numbers = [number for number, line in enumerate(lines, start=1) if line]
    if len(numbers) not in (len(rows), _SEVERAL * len(rows)):
        blank = f" Line {lines.index('') + 1} is blank." if "" in lines else ""
        raise raytrain.InputError(
            f"{captions} has {len(numbers)} captions, but the {len(rows)} rows of {file.name} need "
            f"{len(rows)} (one each) or {_SEVERAL * len(rows)} (five each).{blank}"
        )

    stride = _SEVERAL if len(numbers) == len(rows) and _repeats(rows) else 1
    each, names = stride * len(numbers) // len(rows), range(0, len(rows), stride)
    features = _Rows(file, rows if rows.ndim == 3 else rows[:, None], stride)
    boxes = _boxes(folder, stem, len(names), len(numbers), features.array.shape[1])
    return Pairs(
        path=file,
        texts=[line for line in lines if line],
        owners=[index // each for index in range(len(numbers))],
        place=_Lines(captions, numbers),
        names=names,
        read=_Images(features, boxes),
    )


def _repeats(rows: np.ndarray) -> bool:
    """Whether each image's row stands five times, as in SCAN's own dev and test files."""
    groups = (rows[first : first + _SEVERAL] for first in range(0, len(rows), _SEVERAL))
    return len(rows) >= _SEVERAL and all((group == group[0]).all() for group in groups)


def _boxes(folder: Path, stem: str, images: int, captions: int, regions: int) -> "_Rows | None":
    files = sorted(p for p in folder.iterdir() if re.fullmatch(re.escape(stem) + _BOXES, p.name))
    if not files:
        return None
    if len(files) > 1:
        raise raytrain.InputError(f"Both {files[0]} and {files[1]} hold boxes. Move one away.")
    rows = _array(files[0])
    if rows.shape[1:] != (regions, 4) or len(rows) not in (images, captions):
        raise raytrain.InputError(
            f"{files[0]} has the shape {rows.shape}, but the features need {(images, regions, 4)}: "
            "left, top, right and bottom for each region."
        )
    return _Rows(files[0], rows, 1 if len(rows) == images else _SEVERAL)


def _array(file: Path) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(file, mode="r")
    except (OSError, ValueError) as error:
        raise raytrain.InputError(
            f"Cannot read {file}: {error}. It must be one array of numbers, as numpy.save writes."
        ) from None
    if array.dtype.kind not in "fiub":
        raise raytrain.InputError(f"{file} holds {array.dtype}, and must hold real numbers.")
    return array


@dataclass
class _Rows:
    file: Path
    array: np.ndarray
    stride: int

    def of(self, image: int) -> torch.Tensor:
        row = np.array(self.array[image * self.stride], np.float32)
        if not np.isfinite(row).all():
            raise raytrain.InputError(
                f"{self.file} has NaN or infinity in row {image * self.stride}, counted from 0."
            )
        return torch.from_numpy(row)


@dataclass
class _Images:
    features: _Rows
    boxes: _Rows | None

    def __call__(self, image: int) -> Regions:
        if self.boxes is None:
            return Regions(self.features.of(image), None)
        # The files do not say how large an image is, so its boxes' reach stands in for that.
        corners = self.boxes.of(image).reshape(-1, 2)
        boxes = corners / corners.amax(dim=0).clamp(min=1)
        return Regions(self.features.of(image), boxes.view(-1, 4))


@dataclass
class _Lines:
    file: Path
    numbers: list[int]

    def __call__(self, index: int) -> str:
        return f"{self.file}, line {self.numbers[index]}"
