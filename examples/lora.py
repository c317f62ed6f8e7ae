"""LoRA (Hu et al. 2021): a frozen reader of digits learns to read them in a mirror.

raytrain fit examples/lora.py:Lora name=mirror
raytrain export ~/ray_results/mirror format=adapters
"""

from typing import ClassVar

import torch
from torch import nn
from torch.utils.data import TensorDataset

from raytrain.tasks import digits


class LowRank(nn.Module):
    """A linear layer plus a product of two thin matrices, which starts at zero."""

    def __init__(self, base, rank):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Lora(digits.Digits):
    defaults: ClassVar = {"steps": 300, "lr": 0.03, "maximize": "val/accuracy"}

    def __init__(self, rank: int = 4):
        super().__init__()
        self.rank = rank

    def pretrained(self):
        """Yours would be loaded. This one picks the digit whose mean upright image is nearest."""
        images, labels = super().dataset("train").tensors
        means = torch.stack([images[labels == digit].mean(0) for digit in range(10)])
        layer = nn.Linear(64, 10)
        layer.load_state_dict({"weight": means, "bias": -means.square().sum(1) / 2})
        return nn.Sequential(layer)

    def model(self):
        # Only what requires a gradient is optimized and averaged. The rest is stored once.
        model = self.pretrained().requires_grad_(False)
        for name, module in list(model.named_modules()):
            if isinstance(module, nn.Linear):
                model.set_submodule(name, LowRank(module, self.rank))
        return model

    def dataset(self, split):
        images, labels = super().dataset(split).tensors
        return TensorDataset(images.view(-1, 8, 8).flip(2).flatten(1), labels)
