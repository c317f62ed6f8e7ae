"""Classify 8x8 handwritten digits.

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine
Learning Repository), as scikit-learn ships it.
"""

from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import raytrain
from raytrain.tasks.extras import require
from raytrain.tasks.hints import Chance, Count

VALIDATION_EXAMPLES = 360


class Digits(raytrain.Task):
    defaults: ClassVar = {"steps": 1000, "batch_size": 64, "maximize": "val/accuracy"}

    def __init__(
        self,
        width: Count = 256,
        dropout: Chance = 0.1,
    ) -> None:
        self.width, self.dropout = width, dropout
        require("The digits task", "sklearn")

    def model(self) -> nn.Module:
        return nn.Sequential(
            nn.Linear(64, self.width),
            nn.ReLU(),
            nn.Linear(self.width, self.width),
            nn.ReLU(),
            nn.Dropout(self.dropout),
            nn.Linear(self.width, 10),
        )

    def dataset(self, split: str) -> TensorDataset:
        if split not in ("train", "val"):
            raise raytrain.InputError(f"The digits have no {split!r} split. Set split=val.")
        table = np.loadtxt(_data_file(), delimiter=",", dtype=np.float32)
        # The split has its own seed, so that runs with different seeds are scored alike.
        rows = torch.from_numpy(np.random.RandomState(0).permutation(table))
        rows = rows[VALIDATION_EXAMPLES:] if split == "train" else rows[:VALIDATION_EXAMPLES]
        return TensorDataset(rows[:, :64] / 16, rows[:, 64].long())

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(model(images), labels)

    def predict(self, model: nn.Module, batch: list[Tensor]) -> dict[str, list[int]]:
        images, labels = batch
        return {"prediction": model(images).argmax(dim=1).tolist(), "label": labels.tolist()}

    def metrics(self, predictions: list[Any]) -> dict[str, float]:
        right = sum(one["prediction"] == one["label"] for one in predictions)
        return {"accuracy": right / len(predictions)}


def _data_file() -> Path:
    # Importing scikit-learn to call load_digits() would add a second to every worker's start.
    package: Any = find_spec("sklearn")
    return Path(package.origin).parent / "datasets" / "data" / "digits.csv.gz"
