"""Reading a folder in the layout of HumanML3D."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import raytrain
from raytrain.tasks.records import read_text

_IDS_SHOWN = 3
_LEAST_STD = 1e-6
# Both fields may hold a "#". The second is known by its form, word/TAG word/TAG ...
_CAPTION_AND_TOKENS = re.compile(r"(.*?)#((?:#|[^\s#]+)/\w+(?:\s+\S+/\w+)*)\s*")


class Caption(NamedTuple):
    text: str
    token: str = ""


@dataclass
class Clip:
    """Frames `start` to `stop` of a file, with the captions that describe just those."""

    file: Path
    start: int
    stop: int
    captions: list[Caption]
    meta: dict[str, Any] = field(default_factory=dict)
    """Passed on to the example's results."""

    def __len__(self) -> int:
        return self.stop - self.start

    def frames(self) -> np.ndarray:
        return _read_array(self.file)[self.start : self.stop]


def read_statistics(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's mean, and what to divide it by: 1 for a feature that never changes."""
    files = folder / "Mean.npy", folder / "Std.npy"
    for file in files:
        if not file.is_file():
            raise raytrain.InputError(
                f"{file} is missing. It holds a number for each feature, from the training frames."
            )
    mean, std = arrays = [np.atleast_1d(_read_array(file).squeeze()) for file in files]
    if mean.ndim != 1 or mean.shape != std.shape:
        raise raytrain.InputError(
            f"{files[0]} has the shape {mean.shape} and {files[1]} {std.shape}. Both must hold "
            "one number for each feature."
        )
    for file, array, least in zip(files, arrays, (-math.inf, 0), strict=True):
        if len(bad := np.flatnonzero(~np.isfinite(array) | (array < least))):
            raise raytrain.InputError(
                f"{file} holds {array[bad[0]]} for feature {bad[0]}. Compute it again, from the "
                "clips that hold no NaN."
            )
    return mean, np.where(std < _LEAST_STD, np.float32(1), std)


def read_clips(
    listing: Path, features: int, fps: float, min_frames: int
) -> tuple[list[Clip], str | None]:
    """The clips whose ids a file lists, and a sentence on what was skipped."""
    names = [line.strip() for line in read_text(listing).splitlines() if line.strip()]
    if not names:
        raise raytrain.InputError(f"{listing} is empty. It must list clips, one id on each line.")
    clips: list[Clip] = []
    skipped: dict[str, list[str]] = defaultdict(list)
    short, short_segments = f"shorter than task.min_frames={min_frames}", 0
    for name in names:
        file = listing.parent / "new_joint_vecs" / f"{name}.npy"
        texts = listing.parent / "texts" / f"{name}.txt"
        if not file.is_file():
            skipped["missing from new_joint_vecs/"].append(name)
        elif len(frames := _read_motion(file, features)) < min_frames:
            skipped[short].append(name)
        elif not np.isfinite(frames).all():
            skipped["with NaN or infinity"].append(name)
        elif not (spans := _read_captions(texts, len(frames), fps)):
            skipped["with no caption in texts/"].append(name)
        else:
            found = [Clip(file, *span, captions, {"id": name}) for span, captions in spans.items()]
            kept = [clip for clip in found if len(clip) >= min_frames]
            clips += kept
            short_segments += len(found) - len(kept)

    said = []
    if skipped:
        reasons = "; ".join(f"{len(ids)} {why} ({_some(ids)})" for why, ids in skipped.items())
        said.append(f"{sum(map(len, skipped.values()))} of {len(names)} clips: {reasons}")
    if short_segments:
        said.append(f"{short_segments} captioned segments {short}")
    report = f"Skipped {'. Skipped '.join(said)}."
    if not clips:
        raise raytrain.InputError(f"{listing} lists no clip that can be used. {report}")
    return clips, f"{listing}: {report}" if said else None


def _some(names: list[str]) -> str:
    return ", ".join(names[:_IDS_SHOWN]) + ", ..." * (len(names) > _IDS_SHOWN)


def _read_array(file: Path) -> np.ndarray:
    try:
        with file.open("rb") as opened:
            return np.lib.format.read_array(opened).astype(np.float32, copy=False)
    except (OSError, ValueError, TypeError) as error:
        raise raytrain.InputError(
            f"{file} cannot be read as an array of numbers ({error}). Write it with numpy.save."
        ) from None


def _read_motion(file: Path, features: int) -> np.ndarray:
    frames = _read_array(file)
    if frames.size == 0 or frames.shape == (features,):
        return frames.reshape(-1, features)
    if frames.shape[1:] != (features,):
        raise raytrain.InputError(
            f"{file} has the shape {frames.shape}, but must be [frames, {features}] to fit the "
            "Mean.npy that the run uses. Take the clips and the statistics from the same set."
        )
    return frames


def _read_captions(file: Path, length: int, fps: float) -> dict[tuple[int, int], list[Caption]]:
    """By the frames that they describe."""
    spans: dict[tuple[int, int], list[Caption]] = defaultdict(list)
    lines = re.split(r"\r\n?|\n", read_text(file)) if file.is_file() else []
    for number, line in enumerate(lines, start=1):
        try:
            caption, start, end = parse_line(line)
        except ValueError:
            raise raytrain.InputError(
                f"{file}, line {number} must be caption#tokens#start#end, with seconds from 0 up "
                f"at the end, not {line!r:.120}."
            ) from None
        if caption.text:
            stop = min(round(end * fps), length) if end else length
            spans[min(round(start * fps), stop), stop].append(caption)
    return spans


def parse_line(line: str) -> tuple[Caption, float, float]:
    """With its start and end in seconds. An end of 0 stands for the clip's."""
    if "#" not in line:
        return Caption(line.strip()), 0.0, 0.0
    words, *times = line.rsplit("#", 2)
    start, end = (0.0 if math.isnan(time) else time for time in map(float, times))
    if not (0 <= start < math.inf and 0 <= end < math.inf):
        raise ValueError(line)
    tagged = _CAPTION_AND_TOKENS.fullmatch(words)
    text, token = tagged.groups() if tagged else words.rsplit("#", 1)
    return Caption(text.strip(), token.strip()), start, end
