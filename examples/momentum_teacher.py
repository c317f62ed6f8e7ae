"""A mean teacher (Tarvainen and Valpola 2017): only one training digit in twenty has a label.

raytrain fit examples/momentum_teacher.py:MeanTeacher
"""

import copy
from typing import ClassVar

import torch
from torch import nn
from torch.nn import functional as F

from raytrain.tasks import digits

UNLABELLED = -100  # cross_entropy gives these a loss of 0


class MeanTeacher(digits.Digits):
    defaults: ClassVar = {"steps": 600, "lr": 0.01, "maximize": "val/accuracy"}

    def __init__(self, momentum: float = 0.95, consistency: float = 0.1):
        super().__init__(width=64)
        self.momentum, self.consistency = momentum, consistency

    def model(self):
        # As a part of the model, the teacher is moved, saved and continued with the student.
        # Frozen and in eval mode, it stays in eval mode.
        student = super().model()
        teacher = copy.deepcopy(student).requires_grad_(False).eval()
        return nn.ModuleDict({"student": student, "teacher": teacher})

    def dataset(self, split):
        dataset = super().dataset(split)
        if split == "train":
            dataset.tensors[1][torch.arange(len(dataset)) % 20 > 0] = UNLABELLED
        return dataset

    def loss(self, model, batch):
        images, labels = batch
        scores = model.student(images + 0.3 * torch.randn_like(images))
        # Both are means over all examples, so they do not depend on how a batch is split.
        supervised = F.cross_entropy(scores, labels, reduction="none").mean()
        agreement = (scores.softmax(1) - model.teacher(images).softmax(1)).square().sum(1).mean()
        return {"label_loss": supervised, "consistency_loss": self.consistency * agreement}

    def after_step(self, model):
        pairs = zip(model.teacher.parameters(), model.student.parameters(), strict=True)
        for slow, fast in pairs:
            slow.lerp_(fast, 1 - self.momentum)

    def predict(self, model, batch):
        return super().predict(model.teacher, batch)
