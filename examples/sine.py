"""A complete task. Try: raytrain tune examples/sine.py:Sine"""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import raytrain


class Sine(raytrain.Task):
    def __init__(self, width: int = 64):
        self.width = width

    def model(self):
        return nn.Sequential(nn.Linear(1, self.width), nn.Tanh(), nn.Linear(self.width, 1))

    def dataset(self, split):
        x = torch.linspace(-3, 3, 4096 if split == "train" else 257)[:, None]
        return TensorDataset(x, torch.sin(2 * x))

    def loss(self, model, batch):
        x, y = batch
        return nn.functional.mse_loss(model(x), y)


if __name__ == "__main__":
    sweep = raytrain.tune(Sine(), steps=2000)
    print(sweep.best.config.lr, sweep.best.ema_decay, sweep.best.score)
