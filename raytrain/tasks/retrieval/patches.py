"""Plain images, cut into a grid of patches that stand in for regions."""

from functools import partial
from pathlib import Path

import torch

import raytrain
from raytrain.tasks.extras import require
from raytrain.tasks.images.formats import Listing
from raytrain.tasks.images.pixels import read_pixels
from raytrain.tasks.retrieval.pairs import Pairs, Regions


def from_listing(listing: Listing, text_column: str, size: int, grid: int) -> Pairs:
    require("Reading images", "PIL")
    numbers: dict[Path, int] = {}
    images, texts, owners, places = [], [], [], []
    rows = zip(listing.files, listing.places, listing.captions(text_column), strict=True)
    for file, place, captions in rows:
        if not captions:
            raise raytrain.InputError(f"{place} has no caption. Give it one, or take it out.")
        if file not in numbers:
            numbers[file] = len(images)
            images.append((file, place))
        texts += captions
        owners += [numbers[file]] * len(captions)
        places += [place] * len(captions)

    corners = torch.cartesian_prod(*[torch.arange(grid)] * 2).flip(1)
    read = partial(_read, images, size, grid, torch.cat([corners, corners + 1], dim=1) / grid)
    return Pairs(listing.path, texts, owners, places.__getitem__, list(numbers), read)


def _read(
    images: list[tuple[Path, str]], size: int, grid: int, boxes: torch.Tensor, number: int
) -> Regions:
    file, place = images[number]
    patches = read_pixels(file, size, place).reshape(3, grid, size // grid, grid, size // grid)
    return Regions(patches.permute(1, 3, 0, 2, 4).reshape(grid**2, -1) / 127.5 - 1, boxes)
