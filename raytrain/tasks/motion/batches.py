"""Examples, batches of them, and splitting a batch's results again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from raytrain.tasks.motion.clips import Clip
from raytrain.tasks.motion.masks import length_mask


class Example(NamedTuple):
    motion: Tensor
    text: Tensor
    meta: dict[str, Any]


@dataclass
class Batch:
    motion: Tensor
    """[B, T, F], normalised, and zero past each length."""
    mask: Tensor
    """[B, T], true at real frames."""
    text: Tensor
    """[B, E] from a frozen encoder, or token ids [B, L] padded with 0 for the small one."""
    meta: list[dict[str, Any]]

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Batch":
        motions, texts, meta = map(list, zip(*examples, strict=True))
        lengths = torch.tensor([len(motion) for motion in motions])
        motion, text = (pad_sequence(rows, batch_first=True) for rows in (motions, texts))
        return cls(motion, length_mask(lengths, motion.shape[1]), text, meta)

    def first(self, count: int) -> "Batch":
        return Batch(self.motion[:count], self.mask[:count], self.text[:count], self.meta[:count])


@dataclass
class Motions:
    """Frames are read when they are needed, so workers share them through the system's cache."""

    clips: list[Clip]
    encoded: Mapping[str, Tensor]
    mean: Tensor
    std: Tensor
    max_frames: int
    training: bool
    """Whether to draw a caption, and a window of a long clip, in place of taking the first."""

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> Example:
        clip = self.clips[index]
        caption = clip.captions[self._choose(len(clip.captions))]
        first = self._choose(len(clip) - self.max_frames + 1)
        frames = torch.from_numpy(clip.frames()[first : first + self.max_frames])
        meta = {**clip.meta, "first_frame": clip.start + first, "text": caption.text}
        meta |= {"token": caption.token} if caption.token else {}
        return Example((frames - self.mean) / self.std, self.encoded[caption.text], meta)

    def _choose(self, count: int) -> int:
        return int(torch.randint(count, ())) if self.training and count > 1 else 0


def split_results(
    motion: Tensor,
    motion_mask: Tensor,
    pred_motion: Tensor,
    meta: Sequence[Mapping[str, Any]],
    pred_motion_mask: Tensor | None = None,
) -> list[dict[str, Any]]:
    """A dict of copies for each example, on the CPU and zero past its lengths."""
    rows = [dict(known) for known in meta]
    predicted_mask = motion_mask if pred_motion_mask is None else pred_motion_mask
    sides = ("motion", motion, motion_mask), ("pred_motion", pred_motion, predicted_mask)
    for name, frames, mask in sides:
        frames, mask = frames.detach().cpu(), mask.to("cpu", torch.bool, copy=True)
        for row, own, real in zip(rows, frames, mask, strict=True):
            row[name] = own.masked_fill(~real[:, None], 0)
            row[f"{name}_length"], row[f"{name}_mask"] = int(real.sum()), real
    return rows
