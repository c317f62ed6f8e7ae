"""The ways in which people list images, each read into the same table. No image is opened."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import raytrain
from raytrain.tasks.records import Records, Row, as_text, read_records, read_text

# Some need a Pillow plugin. They are here so that they fail to decode, and are not passed over.
_IMAGE_TYPES = "apng avif bmp gif heic heif jfif jp2 jpe jpeg jpg jxl pbm pgm png pnm ppm svg tga"
IMAGE_SUFFIXES = frozenset(f".{name}" for name in f"{_IMAGE_TYPES} tif tiff webp".split())
_FILE_COLUMNS = ("file_name", "image_path", "image", "filename", "file", "path")
_CAPTION_COLUMNS = ("text", "caption", "captions")


@dataclass(frozen=True)
class Listing(Records):
    """A set's rows, each with an image."""

    files: list[Path]
    places: list[str]

    def where(self, index: int) -> str:
        return self.places[index]

    def text_lists(self, name: str) -> list[list[str]]:
        """Each row's texts, without spaces around them. A cell may hold none, one or a list."""
        cells = self.column(name, "task.text_column")
        lists = ([] if c in (None, "") else c if isinstance(c, list) else [c] for c in cells)
        return [
            [as_text(text, f"{place}: {name!r}").strip() for text in texts]
            for texts, place in zip(lists, self.places, strict=True)
        ]

    def caption_column(self, name: str | None) -> str:
        return self.heading(*(_CAPTION_COLUMNS if name in (None, "text") else [str(name)]))

    def captions(self, column: str | None) -> list[list[str]]:
        """Each row's captions. The other usual names stand in for the column `text`."""
        if self.in_folders:
            raise raytrain.InputError(
                f"{self.path} has images but no captions. List them in a metadata.csv or "
                "metadata.jsonl there, with the columns file_name and text."
            )
        captions = self.text_lists(self.caption_column(column))
        for place, texts in zip(self.places, captions, strict=True):
            if "" in texts:
                raise raytrain.InputError(f"{place} has a blank caption.")
        return captions

    @property
    def in_folders(self) -> bool:
        """Whether folders alone gave the rows, which are then sorted by class."""
        return self.places[0] == str(self.files[0])


def read_table(path: Path, image_column: str | None) -> Listing:
    records = read_records(path)
    column = image_column or records.heading(*_FILE_COLUMNS)
    names = records.texts(column, "task.image_column")
    places = [records.where(index) for index in range(len(records))]
    return _listing(path, records.rows, _locate(names, places, _beside(path)), places)


def read_magma(folder: Path) -> Listing:
    """`image_data/<shard>/<n>.json`. The captions become `text`, and `metadata` more columns."""
    paths = [path for path in walk(folder / "image_data") if path.suffix.lower() == ".json"]
    paths.sort(key=lambda path: [(len(part), part) for part in path.parts])  # 2 before 10
    rows, places = [], [str(path) for path in paths]
    for path in paths:
        row = _read_object(path, "image_path")
        extra = row["metadata"] if isinstance(row.get("metadata"), dict) else {}
        rows.append(extra | ({"text": row["captions"]} if "captions" in row else {}) | row)
    names = [row["image_path"] for row in rows]
    return _listing(folder, rows, _locate(names, places, [folder]), places)


def read_coco(path: Path) -> Listing:
    """A row for each of `images`, with its `annotations`' captions as `text`."""
    content = _read_object(path, "images")
    images = dict(_entries(path, content, "images", "id", "file_name"))
    known, captions = {image["id"] for image in images.values()}, defaultdict(list)
    if len(known) < len(images):
        raise raytrain.InputError(f"{path} gives two of its images the same id.")
    for place, note in _entries(path, content, "annotations", "image_id", "caption"):
        if note["image_id"] not in known:
            raise raytrain.InputError(f"{place}: no image has the id {note['image_id']!r}.")
        captions[note["image_id"]].append(note["caption"])
    rows = [image | {"text": captions[image["id"]]} for image in images.values()]
    names, places = [row["file_name"] for row in rows], list(images)
    return _listing(path, rows, _locate(names, places, _beside(path)), places)


def read_images(path: Path) -> Listing:
    """Every image at any depth. The first folder on the way to one is its label."""
    found = walk(path) if path.is_dir() else [path]
    files = [file for file in found if file.suffix.lower() in IMAGE_SUFFIXES]
    ways = [file.relative_to(path).parts for file in files]
    labels = {way[0] for way in ways if len(way) > 1}
    if labels and all(len(way) > 1 for way in ways):
        for folder in visible(path):
            if (
                folder.is_dir()
                and folder.name not in labels
                and (other := next(walk(folder), None))
            ):
                raise raytrain.InputError(
                    f"{folder} looks like a class, but has only files such as {other.name}, which "
                    "is no known kind of image. Convert them, or move the folder away."
                )
    rows = [{"label": way[0]} if len(way) > 1 else {} for way in ways]
    return _listing(path, rows, files, [str(file) for file in files])


def visible(folder: Path) -> list[Path]:
    names = sorted(os.listdir(folder))
    return [folder / name for name in names if not name.startswith((".", "__MACOSX", "@eaDir"))]


def walk(folder: Path) -> Iterator[Path]:
    for path in visible(folder):
        yield from walk(path) if path.is_dir() else [path]


def _listing(path: Path, rows: list[Row], files: list[Path], places: list[str]) -> Listing:
    if not rows:
        raise raytrain.InputError(f"{path} has no images.")
    columns = list(dict.fromkeys(name for row in rows for name in row))
    return Listing(path, columns, rows, None, files, places)


def _beside(path: Path) -> list[Path]:
    """Where the images that a file lists may be. The split's own folder wins."""
    root = path.parent.parent if path.parent.name == "annotations" else path.parent
    split = path.stem.removeprefix("captions_")
    return [root / split, root / f"{split}_images", root / "images" / split, root, root / "images"]


def _locate(names: list[Any], places: list[str], folders: list[Path]) -> list[Path]:
    """All in one folder, so that a missing image is not replaced by a namesake in another."""
    names = [str(name).strip().replace("\\", "/") for name in names]
    folders = [folder for folder in folders if folder.is_dir()]
    home = next((f for name in names for f in folders if os.path.isfile(f / name)), folders[0])
    files = [home / name for name in names]
    if missing := [index for index, file in enumerate(files) if not os.path.isfile(file)]:
        raise raytrain.InputError(
            f"{places[missing[0]]} names the image {files[missing[0]]}, which does not exist. "
            f"Missing: {len(missing)} of {len(files)}."
        )
    return files


def _read_object(path: Path, *keys: str) -> Row:
    try:
        return _with_keys(json.loads(read_text(path)), str(path), keys)
    except json.JSONDecodeError as error:
        raise raytrain.InputError(
            f"{path}, line {error.lineno} is not JSON: {error.msg}."
        ) from None


def _entries(path: Path, content: Row, name: str, *keys: str) -> Iterator[tuple[str, Row]]:
    for index, entry in enumerate(content.get(name) or []):
        place = f"{path}, {name}[{index}]"
        yield place, _with_keys(entry, place, keys)


def _with_keys(value: Any, place: str, keys: tuple[str, ...]) -> Row:
    if not isinstance(value, dict):
        raise raytrain.InputError(f"{place} must be a JSON object with {' and '.join(keys)}.")
    if missing := [key for key in keys if key not in value]:
        raise raytrain.InputError(
            f"{place} has no {missing[0]!r}. Its keys: {', '.join(map(repr, value)) or 'none'}."
        )
    return value
