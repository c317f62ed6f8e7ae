"""Decoding an image file into the square RGB picture that a viewer would show."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

import raytrain

if TYPE_CHECKING:
    from PIL.Image import Image


def read_pixels(file: Path, size: int, place: str) -> torch.Tensor:
    """Bytes shaped [3, size, size]. The image is stretched, since a crop would lose its edges.

    `place` is where the data names this image.
    """
    from PIL import Image, ImageOps

    try:
        with Image.open(file) as image:
            upright = _rgb(ImageOps.exif_transpose(image))
            square = upright.resize((size, size), Image.Resampling.BICUBIC)
    except Exception as error:  # Pillow's decoders raise many kinds
        origin = "" if place == str(file) else f", named in {place}"
        raise raytrain.InputError(
            f"Cannot read the image {file}{origin}: {error}. Mend it or take it out."
        ) from None
    return torch.from_numpy(np.array(square)).permute(2, 0, 1)


def _rgb(image: Image) -> Image:
    from PIL import Image

    if image.mode[0] in "IF":  # Pillow would clip these at 255, not scale them
        values, white = np.asarray(image, np.float32), 1 if image.mode == "F" else 2**16 - 1
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values are not between 0 and {white}")
        image = Image.fromarray((values * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:  # the colour under a clear pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
