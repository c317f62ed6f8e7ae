"""A loss that depends on the step: a variational autoencoder whose KL term is faded in.

raytrain fit examples/annealed_loss.py:AnnealedVae
"""

from typing import ClassVar

import torch
from torch import nn
from torch.utils.data import TensorDataset

import raytrain


class AnnealedVae(raytrain.Task):
    defaults: ClassVar = {"steps": 600, "lr": 0.01}

    def __init__(self, ramp_steps: int = 300):
        self.ramp_steps = ramp_steps

    def model(self):
        def network(inputs, outputs):
            return nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, outputs))

        return nn.ModuleDict({"encoder": network(2, 2), "decoder": network(1, 2)})

    def dataset(self, split):
        angles = torch.linspace(0, torch.pi, 1024 if split == "train" else 101)
        return TensorDataset(torch.stack([angles.cos(), angles.sin()], dim=1))

    def loss(self, model, batch):
        (points,) = batch
        mean, log_variance = model.encoder(points).chunk(2, dim=1)
        code = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        error = 50 * (model.decoder(code) - points).square().sum(1).mean()
        kl = (mean.square() + log_variance.exp() - 1 - log_variance).mean() / 2
        # self.step is right in a continued run too, as a counter of one's own would not be.
        # Validation takes the whole term, or the earliest weights would look best.
        beta = min(1.0, self.step / self.ramp_steps) if model.training else 1.0
        return {"loss": error + beta * kl, "error": error, "kl": kl, "beta": beta}
