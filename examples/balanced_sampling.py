"""Class-balanced sampling: a class of one example in fifty gets half of every epoch.

raytrain fit examples/balanced_sampling.py:Balanced
"""

from typing import ClassVar

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import raytrain


class Balanced(raytrain.Task):
    defaults: ClassVar = {"steps": 300, "lr": 0.03, "maximize": "val/mean_recall"}

    def model(self):
        return nn.Linear(2, 2)

    def dataset(self, split):
        generator = torch.Generator().manual_seed(["train", "val", "test"].index(split))
        labels = (torch.arange(2000) % 50 == 0).long()
        points = torch.randn(2000, 2, generator=generator) + 1.5 * labels[:, None]
        return TensorDataset(points, labels)

    def order(self, dataset, epoch, rng):
        # Draw from rng alone, so that every worker, and a continued run, finds the same order.
        labels = dataset.tensors[1].numpy()
        chances = 1 / np.bincount(labels)[labels]
        return rng.choice(len(labels), size=len(labels), p=chances / chances.sum())

    def loss(self, model, batch):
        points, labels = batch
        return nn.functional.cross_entropy(model(points), labels)

    def predict(self, model, batch):
        points, labels = batch
        return {"prediction": model(points).argmax(1).tolist(), "label": labels.tolist()}

    def metrics(self, predictions):
        common, rare = (
            np.mean([row["prediction"] == label for row in predictions if row["label"] == label])
            for label in (0, 1)
        )
        return {"mean_recall": (common + rare) / 2, "rare_recall": rare}
