"""A sheet of images, each with a few words under it."""

import math
import textwrap

import numpy as np
import torch

_SIDE, _GAP, _COLUMNS = 160, 8, 4
_LETTERS_A_LINE, _LINE_HEIGHT = 24, 16


def image_grid(images: torch.Tensor, notes: list[str]) -> torch.Tensor:
    """One picture [3, H, W] of `images` [N, 3, S, S]. Both are from 0 to 1."""
    from PIL import Image, ImageDraw, ImageFont

    lines = [textwrap.wrap(note, _LETTERS_A_LINE) for note in notes]
    width, height = _SIDE + _GAP, _SIDE + _GAP + _LINE_HEIGHT * max(map(len, lines))
    columns = min(_COLUMNS, len(notes))
    size = columns * width + _GAP, math.ceil(len(notes) / columns) * height + _GAP
    sheet = Image.new("RGB", size, "gainsboro")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)
    for number, pixels in enumerate((images * 255).round().byte().permute(0, 2, 3, 1).cpu()):
        x, y = _GAP + number % columns * width, _GAP + number // columns * height
        sheet.paste(Image.fromarray(pixels.numpy()).resize((_SIDE, _SIDE)), (x, y))
        pen.text((x, y + _SIDE + 2), "\n".join(lines[number]), "black", font)
    return torch.from_numpy(np.array(sheet)).permute(2, 0, 1) / 255
