"""What both motion tasks share: settings, data, text, results, metrics and pictures."""

import io
import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from statistics import median_low
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

import raytrain
from raytrain.tasks.extras import require
from raytrain.tasks.hints import Chance, Count, NonNegative, Positive
from raytrain.tasks.learned import LearnsFromData
from raytrain.tasks.motion import scores
from raytrain.tasks.motion.batches import Batch, Example, Motions, split_results
from raytrain.tasks.motion.captions import BagOfTokens, Condition, FrozenEncoder
from raytrain.tasks.motion.clips import Clip, read_clips, read_statistics
from raytrain.tasks.motion.models import HEAD_WIDTH
from raytrain.tasks.motion.skeletons import BY_FEATURES, HUMAN_ML3D, ROOT_FEATURES, Skeleton
from raytrain.tasks.notes import say
from raytrain.tasks.pretrained import SMALL
from raytrain.tasks.splits import load_split
from raytrain.tasks.vocabulary import learn_vocabulary, tokenizer_for

_TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_WIDTH_AND_DEPTH = {"base": (512, 8), SMALL: (128, 3)}
# The usual settings are for runs of a day, and would spend a short one warming up.
_SMALL_DEFAULTS = {
    "steps": 2000,
    "batch_size": 32,
    "lr": 1e-3,
    "warmup_share": 0.05,
    "schedule": "step",
    "ema_decay": "auto",
    "space": "diffusion",
}
# The root has few features, but an error in them moves the whole body, and adds up over time.
_ROOT_WEIGHT = 0.25
_PREVIEWED = 4


class MotionTask(LearnsFromData):
    """docs/motion.md describes the settings."""

    usual: ClassVar[Mapping[str, Any]] = {}
    """The built-in `defaults`. The small model replaces them, but not those of a subclass."""

    def __init__(
        self,
        data: str | Path,
        model: Literal["base", "small"] = "base",
        text_encoder: str | None = None,
        width: Annotated[int, Field(ge=1, multiple_of=HEAD_WIDTH)] | None = None,
        depth: Count | None = None,
        dropout: Chance = 0.1,
        frames_per_token: Count = 4,
        text_dropout: Chance = 0.1,
        guidance: NonNegative = 2.0,
        sampling_steps: Count = 20,
        fps: Positive | None = None,
        min_frames: Count | None = None,
        max_frames: Count = 196,
        evaluator: str | None = None,
    ) -> None:
        require(type(self).__name__, "PIL", "transformers")
        super().__init__(data)
        self.evaluator = evaluator
        self.text_encoder = text_encoder or (SMALL if model == SMALL else _TEXT_ENCODER)
        usual_width, usual_depth = _WIDTH_AND_DEPTH[model]
        self.width, self.depth, self.dropout = width or usual_width, depth or usual_depth, dropout
        self.frames_per_token, self.text_dropout = frames_per_token, text_dropout
        self.guidance, self.sampling_steps = guidance, sampling_steps
        self._fps, self._min_frames, self.max_frames = fps, min_frames, max_frames
        if model == SMALL and self.defaults is self.usual:
            vars(self)["defaults"] = _SMALL_DEFAULTS

    def generate(self, model: Any, batch: Batch, guidance: float) -> Tensor:
        """Normalised motions for the batch's texts and masks, in the shape of `batch.motion`."""
        raise NotImplementedError

    def setup(self) -> None:
        if self.text_encoder != SMALL:
            self._frozen = FrozenEncoder(self.text_encoder, self.device)

    def dataset(self, split: str) -> Motions | dict[str, Motions] | None:
        if not self._learned and split != "train":
            self.dataset("train")
        if self.evaluator and split != "train":
            self._evaluate = scores.load_evaluator(self.evaluator)
        return load_split(self.data, split, lambda file: self._motions(file, split), [".txt"])

    def clips(self, listing: Path) -> list[Clip]:
        """The examples of the set whose ids that file lists."""
        least = self._min_frames or (self.skeleton or HUMAN_ML3D).min_frames
        clips, skipped = read_clips(listing, self.features, self.fps, least)
        if skipped:
            say(self, skipped)
        return clips

    def collate(self, examples: list[Example]) -> Batch:
        return Batch.of(examples)

    def lengths(self, dataset: Motions) -> list[int]:
        frames = (min(len(clip), self.max_frames) for clip in dataset.clips)
        return [math.ceil(count / self.frames_per_token) for count in frames]

    def encode_texts(self, texts: list[str]) -> list[Tensor]:
        """What a batch's `text` is made of."""
        if self.text_encoder != SMALL:
            return self._frozen(texts)
        return [torch.tensor(ids) for ids in self._tokenizer(texts)["input_ids"]]

    def condition(self, width: int) -> nn.Module:
        """A new module from a batch's `text` and `dropped` to vectors [B, width]."""
        if self.text_encoder != SMALL:
            return Condition(nn.Identity(), self._frozen.width, width)
        return Condition(BagOfTokens(len(self._tokenizer), width), width, width)

    def dropped(self, model: nn.Module, batch: Batch) -> Tensor:
        """The examples that go without their text. There are none in validation."""
        chance = self.text_dropout if model.training else 0
        return torch.rand(len(batch.text), device=batch.text.device) < chance

    def errors(self, estimate: Tensor, motion: Tensor, scored: Tensor) -> dict[str, Any]:
        """The losses over the frames that `scored` [B, T] marks."""
        squares = (estimate.float() - motion).masked_fill(~scored[..., None], 0).square()
        frames = scored.sum()
        by_feature = squares.sum((0, 1)) / frames
        if self.skeleton is None:
            return {"loss": by_feature.mean(), "weight": frames}
        root, pose = by_feature[:ROOT_FEATURES].mean(), by_feature[ROOT_FEATURES:].mean()
        return {"root_loss": _ROOT_WEIGHT * root, "pose_loss": pose, "weight": frames}

    def predict(self, model: Any, batch: Batch) -> list[dict[str, Any]]:
        generated = self._in_own_units(self.generate(model, batch, self.guidance))
        return split_results(self._in_own_units(batch.motion), batch.mask, generated, batch.meta)

    def metrics(self, predictions: list[Any]) -> dict[str, float]:
        def described(name: str) -> Tensor:
            motions = ((_frames(row, name) - self.mean) / self.std for row in predictions)
            return torch.stack([scores.statistics(motion) for motion in motions])

        real, generated = described("motion"), described("pred_motion")
        return {
            "stats_frechet": scores.frechet_distance(real, generated),
            "stats_diversity": scores.diversity(generated),
            "stats_diversity_real": scores.diversity(real),
            **(self._evaluate(predictions) if self.evaluator else {}),
        }

    def preview(self, model: Any, batch: Batch) -> dict[str, Any]:
        from raytrain.tasks.motion import drawing  # needs Pillow, which __init__ asks for

        if self.skeleton is None:
            return {}
        results = self.predict(model, batch.first(_PREVIEWED))
        rows = [
            (f"{kind}: {row['text']}", _frames(row, name).numpy())
            for row in results
            for kind, name in (("real", "motion"), ("generated", "pred_motion"))
        ]
        captions = "\n".join(row["text"] for row in results)  # the font lacks some scripts
        return {"motions": drawing.strips(rows, self.skeleton), "captions": captions}

    @torch.no_grad()
    def motions_for(
        self,
        model: Any,
        texts: list[str],
        seconds: float | None = None,
        guidance: float | None = None,
    ) -> Tensor:
        """[len(texts), T, F] in the data's own units. The usual length is training's median."""
        frames = self._learned["frames"] if seconds is None else round(seconds * self.fps)
        if seconds is not None and not 1 <= frames <= self.max_frames:
            raise raytrain.InputError(
                f"seconds={seconds:g} is {frames} frames, but the model is for 1 to "
                f"task.max_frames={self.max_frames}. Give at most {self.max_frames / self.fps:g}."
            )
        blank = torch.zeros(frames, self.features)
        batch = Batch.of([Example(blank, text, {}) for text in self.encode_texts(texts)])
        tensors = (part.to(self.device) for part in (batch.motion, batch.mask, batch.text))
        batch.motion, batch.mask, batch.text = tensors
        strength = self.guidance if guidance is None else guidance
        return self._in_own_units(self.generate(model, batch, strength))

    def sample_files(
        self, model: Any, text: str, seconds: float | None, guidance: float | None
    ) -> dict[str, bytes]:
        """What `raytrain sample` writes, by suffix."""
        from raytrain.tasks.motion import drawing

        motion, array = self.motions_for(model, [text], seconds, guidance)[0].numpy(), io.BytesIO()
        np.save(array, motion)
        if self.skeleton is None:
            self._say_skeleton_is_unknown()
            return {".npy": array.getvalue()}
        gif = drawing.animation(text, motion, self.skeleton, self.fps)
        return {".npy": array.getvalue(), ".gif": gif}

    @property
    def mean(self) -> Tensor:
        return self._learned["mean"]

    @property
    def std(self) -> Tensor:
        return self._learned["std"]

    @property
    def features(self) -> int:
        return len(self.mean)

    @property
    def skeleton(self) -> Skeleton | None:
        return BY_FEATURES.get(self.features)

    @property
    def fps(self) -> float:
        return self._fps or (self.skeleton or HUMAN_ML3D).fps

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict({k: v.cpu() if torch.is_tensor(v) else v for k, v in state.items()})

    @cached_property
    def _tokenizer(self) -> Any:
        return tokenizer_for(self._learned["vocabulary"])

    def _motions(self, listing: Path, split: str) -> Motions:
        learning = not self._learned
        if learning:
            mean, std = map(torch.from_numpy, read_statistics(listing.parent))
            self._learned = {"mean": mean, "std": std}
        clips = self.clips(listing)
        texts = [caption.text for clip in clips for caption in clip.captions]
        if learning:
            self._learned["frames"] = min(median_low(map(len, clips)), self.max_frames)
            if self.text_encoder == SMALL:
                self._learned["vocabulary"] = learn_vocabulary(texts, lowercase=True)
            if self.skeleton is None:
                self._say_skeleton_is_unknown()
        if long := sum(len(clip) > self.max_frames for clip in clips):
            say(self, f"{listing}: {long} examples are cut to task.max_frames={self.max_frames}.")
        distinct = list(dict.fromkeys(texts))
        encoded = dict(zip(distinct, self.encode_texts(distinct), strict=True))
        return Motions(clips, encoded, self.mean, self.std, self.max_frames, split == "train")

    def _in_own_units(self, motion: Tensor) -> Tensor:
        return motion.float().cpu() * self.std + self.mean

    def _say_skeleton_is_unknown(self) -> None:
        known = ", ".join(map(str, BY_FEATURES))
        say(self, f"Nothing is drawn: skeletons have {known} features, not {self.features}.")


def _frames(row: Mapping[str, Any], name: str) -> Tensor:
    return row[name][: row[f"{name}_length"]]
