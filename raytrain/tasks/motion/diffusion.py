"""Generate a motion by denoising all of it at once."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from raytrain.tasks.motion.base import MotionTask
from raytrain.tasks.motion.batches import Batch
from raytrain.tasks.motion.models import Denoiser
from raytrain.tasks.motion.noise import add_noise, cosine_path, denoise, guided, second_half, twice


class MotionDiffusion(MotionTask):
    usual: ClassVar = {"steps": 100_000, "lr": 2e-4, "weight_decay": 0.0, "space": "diffusion"}
    defaults: ClassVar = usual

    def model(self) -> nn.Module:
        size = self.width, self.depth, self.dropout
        return Denoiser(self.condition(self.width), self.features, self.frames_per_token, *size)

    def loss(self, model: Any, batch: Batch) -> dict[str, Any]:
        time = torch.rand(len(batch.motion), device=batch.motion.device)
        noisy = add_noise(batch.motion, time, cosine_path) * batch.mask[..., None]
        estimate = model(noisy, time, batch.mask, batch.text, self.dropped(model, batch))
        return self.errors(estimate, batch.motion, batch.mask)

    def generate(self, model: Any, batch: Batch, guidance: float) -> Tensor:
        mask, text = twice(batch.mask), twice(batch.text)
        dropped = second_half(len(batch.text), text.device)

        def estimate(noisy: Tensor, time: Tensor) -> Tensor:
            both = model(twice(noisy) * mask[..., None], twice(time), mask, text, dropped)
            return guided(both, guidance)

        return denoise(estimate, torch.randn_like(batch.motion), self.sampling_steps, cosine_path)
