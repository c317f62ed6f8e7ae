"""The one problem that every side of every comparison trains: a small MLP on the digits."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from raytrain.tasks.digits import Digits

BATCH = 64
DECAY = 0.99
CLIP = 1.0


def model():
    return nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )


def dataset(split) -> TensorDataset:
    return Digits().dataset(split)


def loss(net, batch):
    return nn.functional.cross_entropy(net(batch[0]), batch[1])


def rates(count):
    return torch.logspace(-4, -2, count).tolist()
