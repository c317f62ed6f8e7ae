"""Stick figures, as a strip of poses or as an animation. Text is drawn as it is written."""

import io
import math
import textwrap
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from raytrain.tasks.motion.skeletons import Skeleton

_PAPER, _FLOOR, _TRAIL, _INK, _LEFT, _RIGHT = range(6)
_PALETTE = bytes.fromhex("ffffff d8d8d8 7fbf7f 202020 1f6fc4 e07010")
_CHAIN_COLOURS = (_INK, _LEFT, _LEFT, _RIGHT, _RIGHT)
# From the front right and a little above, so that walking forward goes to the right.
_TO_SCREEN = np.array([[0.5, 0, 0.866], [-0.224, -0.966, 0.129]]).T
_BONES_IN_METRES = 4.3  # all of an adult's together, which gives a scale to data in any unit
_METRES_SHOWN = 2.7
_LINE_HEIGHT = 16
_POSES, _POSE_SIZE = 8, (112, 144)
_ANIMATION_SIZE = (384, 384)
_MOST_GIF_FPS = 50  # viewers slow anything faster down


def strips(rows: Sequence[tuple[str, np.ndarray]], skeleton: Skeleton) -> torch.Tensor:
    """An image [3, H, W] with a titled row of evenly spaced poses for each motion."""
    width, height = _POSE_SIZE[0], _POSE_SIZE[1] + _LINE_HEIGHT
    sheet = _blank((_POSES * width, len(rows) * height))
    for row, (title, motion) in enumerate(rows):
        joints = _in_metres(motion, skeleton)
        for column, frame in enumerate(np.linspace(0, len(joints) - 1, _POSES).round()):
            pose = _pose(joints[: int(frame) + 1], skeleton, _POSE_SIZE)
            sheet.paste(pose, (column * width, row * height + _LINE_HEIGHT))
        _write(sheet, title, row * height, lines=1)
    return torch.from_numpy(np.array(sheet.convert("RGB"))).permute(2, 0, 1) / 255


def animation(title: str, motion: np.ndarray, skeleton: Skeleton, fps: float) -> bytes:
    """A GIF that plays at the motion's own speed."""
    joints = _in_metres(motion, skeleton)
    shown = range(0, len(joints), math.ceil(fps / _MOST_GIF_FPS))
    poses = [_pose(joints[: frame + 1], skeleton, _ANIMATION_SIZE) for frame in shown]
    for pose in poses:
        _write(pose, title, 2, lines=3)
    # A GIF counts in hundredths of a second, and rounding each frame alone would add up.
    milliseconds = (10 * np.diff(np.round(np.r_[shown, len(joints)] * 100 / fps))).tolist()
    file = io.BytesIO()
    poses[0].save(
        file, "GIF", save_all=True, append_images=poses[1:], duration=milliseconds, loop=0
    )
    return file.getvalue()


def _in_metres(motion: np.ndarray, skeleton: Skeleton) -> np.ndarray:
    # A diverged model's motion is drawn too.
    joints = skeleton.joints(np.nan_to_num(motion, posinf=0, neginf=0))
    bones = np.concatenate([np.diff(joints[:, chain], axis=1) for chain in skeleton.chains], 1)
    size = np.median(np.linalg.norm(bones, axis=2).sum(1))
    return (joints * _BONES_IN_METRES / (size or 1)).clip(-1e3, 1e3)


def _pose(joints: np.ndarray, skeleton: Skeleton, size: tuple[int, int]) -> Image.Image:
    """The last frame, followed by the camera, over a floor of one-metre squares and its trail."""
    image = _blank(size)
    draw, trail = ImageDraw.Draw(image), joints[:, 0] * (1, 0, 1)

    def line(points: np.ndarray, colour: int, width: int = 1) -> None:
        flat = (points - trail[-1]) @ _TO_SCREEN * size[1] / _METRES_SHOWN
        draw.line((flat + np.multiply(size, (0.5, 0.85))).ravel().tolist(), colour, width)

    for offset in range(-2, 3):
        across = np.array([[offset, 0, -2], [offset, 0, 2]])
        line(trail[-1].round() + across, _FLOOR)
        line(trail[-1].round() + across[:, ::-1], _FLOOR)
    line(trail, _TRAIL)
    for chain, colour in zip(skeleton.chains, _CHAIN_COLOURS, strict=True):
        line(joints[-1, chain], colour, size[1] // 72)
    return image


def _blank(size: tuple[int, int]) -> Image.Image:
    image = Image.new("P", size, _PAPER)
    image.putpalette(_PALETTE)
    return image


def _write(image: Image.Image, text: str, top: int, lines: int) -> None:
    for number, line in enumerate(textwrap.wrap(text, image.width // 8, max_lines=lines)):
        ImageDraw.Draw(image).text((4, top + number * _LINE_HEIGHT), line, _INK, _font())


@cache
def _font() -> Any:
    return ImageFont.load_default(13)
