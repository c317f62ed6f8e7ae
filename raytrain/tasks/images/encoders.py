"""Image encoders. Each turns images [B, 3, S, S], from 0 to 1, into features [B, width]."""

import math
import os
import warnings

import torch
from torch import Tensor, nn

import raytrain
from raytrain.tasks.pretrained import loading

_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


class SmallEncoder(nn.Sequential):
    """A convolutional network. It has no BatchNorm, whose result depends on a batch's split."""

    width = 256

    def __init__(self, size: int) -> None:
        super().__init__()
        channels = 3
        while size > 4 or channels == 3:
            before, channels = channels, min(max(32, 2 * channels), 128)
            self.append(nn.Conv2d(before, channels, 3, padding=1))
            self.extend([nn.MaxPool2d(2, ceil_mode=True), nn.GroupNorm(8, channels), nn.ReLU()])
            size = math.ceil(size / 2)
        self.extend([nn.Flatten(), nn.Linear(channels * size**2, self.width), nn.ReLU()])

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(2 * images - 1)


class PretrainedEncoder(nn.Module):
    """A Hugging Face vision model, or the vision half of one such as CLIP."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, size: int) -> None:
        from transformers import AutoModel

        super().__init__()
        with loading("task.encoder", name, "an image encoder") as location:
            network = AutoModel.from_pretrained(location, dtype=torch.float32)
            mean, std = _statistics(location)
        self.network = getattr(network, "vision_model", network).eval()
        self.register_buffer("mean", mean, persistent=False)
        self.register_buffer("std", std, persistent=False)
        try:
            with torch.no_grad():
                self.width = self(torch.zeros(1, 3, size, size)).shape[1]
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise raytrain.InputError(
                f"task.encoder={name} cannot encode an image of task.image_size={size}: {error}"
            ) from None
        self.network.train()
        for module in self.network.modules():
            if isinstance(module, nn.BatchNorm2d):  # or a batch's split would change the result
                module.eval()

    def forward(self, images: Tensor) -> Tensor:
        states = self.network(pixel_values=(images - self.mean) / self.std).last_hidden_state
        if states.ndim == 4:
            return states.mean(dim=(2, 3))
        return torch.cat([states[:, 0], states.mean(dim=1)], dim=1)  # class token, and all tokens


def _statistics(name: str) -> tuple[Tensor, Tensor]:
    """The mean and deviation that the encoder's inputs were normalised by."""
    from transformers import ImageProcessingMixin

    try:  # the settings alone, since a processor itself may need torchvision
        settings, _ = ImageProcessingMixin.get_image_processor_dict(name)
    except OSError:
        if not os.path.isdir(name):  # a failed download must not change what the model sees
            raise
        settings = {}
    if not settings.get("do_normalize", True):
        return torch.zeros(1), torch.ones(1)
    if not all(settings.get(key) for key in _IMAGENET):
        warnings.warn(
            f"{name} has no preprocessor_config.json with image_mean and image_std, so images "
            "are normalised as for ImageNet.",
            stacklevel=1,
        )
        settings = _IMAGENET
    mean, std = (torch.tensor(settings[key]).view(-1, 1, 1) for key in _IMAGENET)
    return mean, std
