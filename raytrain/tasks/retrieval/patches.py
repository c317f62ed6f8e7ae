"""Plain images, cut into a grid of patches that stand in for regions."""

from pathlib import Path

import torch
from torch.nn import functional as F

import raytrain
from raytrain.tasks.extras import require
from raytrain.tasks.images.formats import Listing
from raytrain.tasks.images.pixels import read_pixels
from raytrain.tasks.retrieval.pairs import Pairs, Regions


def from_listing(listing: Listing, text_column: str, size: int, grid: int, jitter: float) -> Pairs:
    require("Reading images", "PIL")
    numbers: dict[Path, int] = {}
    images: list[tuple[Path, str]] = []
    texts, owners, places = [], [], []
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
    boxes = torch.cat([corners, corners + 1], dim=1) / grid

    def read(number: int) -> Regions:
        file, place = images[number]
        pixels = read_pixels(file, size, place) / 127.5 - 1
        pixels = _moved(pixels, jitter) if jitter else pixels
        patches = pixels.reshape(3, grid, size // grid, grid, size // grid)
        return Regions(patches.permute(1, 3, 0, 2, 4).reshape(grid**2, -1), boxes)

    return Pairs(listing.path, texts, owners, places.__getitem__, list(numbers), read)


def _moved(pixels: torch.Tensor, jitter: float) -> torch.Tensor:
    """Zoomed and shifted at random. Otherwise a model learns each patch's pixels by heart."""
    zoom, across, down = (jitter * (2 * torch.rand(3) - 1)).tolist()
    matrix = torch.tensor([[[1 + zoom, 0, across / 2], [0, 1 + zoom, down / 2]]])
    places = F.affine_grid(matrix, [1, *pixels.shape], align_corners=False)
    return F.grid_sample(pixels[None], places, padding_mode="border", align_corners=False)[0]
