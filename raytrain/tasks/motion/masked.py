"""Generate a motion by filling in masked positions, a few in each round."""

from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from raytrain.tasks.hints import Count
from raytrain.tasks.motion.base import MotionTask
from raytrain.tasks.motion.batches import Batch
from raytrain.tasks.motion.masks import cosine_schedule, random_ranks, random_subset
from raytrain.tasks.motion.models import MaskedTransformer, fold, unfold
from raytrain.tasks.motion.noise import (
    add_noise,
    denoise,
    guided,
    second_half,
    straight_path,
    twice,
)

_NOISED, _HIDDEN = 0.1, 0.88


def corrupt(mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The positions to predict, and those of them that get noise and that get the mask token."""
    share = cosine_schedule(torch.rand(len(mask), device=mask.device))
    chosen = random_subset(mask, share, least=1)
    noised = random_subset(chosen, _NOISED)
    return chosen, noised, random_subset(chosen & ~noised, _HIDDEN)


class MaskedMotion(MotionTask):
    usual: ClassVar = {
        "steps": 100_000,
        "lr": 2e-4,
        "warmup_steps": 2000,
        "schedule": "step",
        "ema_decay": 0.9999,
        "space": "diffusion",
    }
    defaults: ClassVar = usual

    def __init__(self, data: str | Path, *, rounds: Count = 18, **settings: Any) -> None:
        super().__init__(data, **settings)
        self.rounds = rounds

    def model(self) -> nn.Module:
        text, size = self.condition(self.width), self.frames_per_token * self.features
        return MaskedTransformer(text, size, self.width, self.depth, self.dropout)

    def loss(self, model: Any, batch: Batch) -> dict[str, Any]:
        tokens, mask, real = self._tokens(batch)
        chosen, noised, hidden = corrupt(mask)
        shown = torch.where(noised[..., None], torch.randn_like(tokens) * real, tokens)
        context = model(shown, hidden, mask, batch.text, self.dropped(model, batch))
        # The head runs at every position, since picking the chosen ones would wait for the GPU.
        time = torch.rand(mask.shape, device=mask.device)
        estimate = model.head(add_noise(tokens, time, straight_path) * real, time, context)
        scored = unfold(real & chosen[..., None], batch.motion)[..., 0]
        return self.errors(unfold(estimate, batch.motion), batch.motion, scored)

    def generate(self, model: Any, batch: Batch, guidance: float) -> Tensor:
        tokens, mask, real = self._tokens(batch)
        tokens, hidden, ranks = torch.zeros_like(tokens), mask, random_ranks(mask)
        fixed = twice(mask), twice(batch.text), second_half(len(mask), mask.device)

        def estimate(context: Tensor, kept: Tensor, noisy: Tensor, time: Tensor) -> Tensor:
            return guided(model.head(twice(noisy * kept), twice(time), context), guidance)

        for share in cosine_schedule(torch.linspace(0, 1, self.rounds + 1)[1:]).tolist():
            later = ranks < (share * mask.sum(1, keepdim=True)).floor()
            if (now := hidden & ~later).any():
                context = model(twice(tokens), twice(hidden), *fixed)[twice(now)]
                head, noise = partial(estimate, context, real[now]), torch.randn_like(tokens[now])
                tokens[now] = denoise(head, noise, self.sampling_steps, straight_path) * real[now]
            hidden = later
        return unfold(tokens, batch.motion)

    def _tokens(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """With the positions, and the numbers within them, that are not padding."""
        real = fold(batch.mask[..., None].expand_as(batch.motion), self.frames_per_token)
        return fold(batch.motion, self.frames_per_token), real[..., 0], real
