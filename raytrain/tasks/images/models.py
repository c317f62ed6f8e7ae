"""An image as the first few embeddings of a causal language model's input.

The design is MAGMA's (Eichenberg et al., 2021).
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

import raytrain
from raytrain.tasks.images.examples import Batch

IGNORED = -100
"""Pads a batch of tokens, on the right. A causal model needs no mask to overlook such padding."""


class Adapter(nn.Sequential):
    """A residual bottleneck on a layer's output, which starts as the identity."""

    def __init__(self, layer: nn.Module, width: int, inner: int) -> None:
        up = nn.Linear(inner, width)
        nn.init.zeros_(up.weight)
        nn.init.zeros_(up.bias)
        super().__init__(nn.LayerNorm(width), nn.Linear(width, inner), nn.ReLU(), up)
        # A hook leaves the frozen model whole, with its own names and in eval mode.
        layer.register_forward_hook(self._adapt)

    def _adapt(self, layer: nn.Module, inputs: Any, output: Any) -> Any:
        if isinstance(output, tuple):
            return (self._adapt(layer, inputs, output[0]), *output[1:])
        return output + self(output)


class Prefixed(nn.Module):
    """`encoder` has a `width`. `language` is from transformers, and gets adapters if frozen."""

    def __init__(self, encoder: Any, language: Any, prefix_length: int, adapter_width: int) -> None:
        super().__init__()
        self.encoder, self.language = encoder, language
        width = language.get_input_embeddings().weight.shape[1]
        self.project = nn.Sequential(
            nn.LayerNorm(encoder.width),
            nn.Linear(encoder.width, prefix_length * width),
            nn.Unflatten(1, (prefix_length, width)),
            nn.LayerNorm(width),
        )
        frozen = not any(parameter.requires_grad for parameter in language.parameters())
        self.adapters = nn.ModuleList(
            Adapter(layer, language.config.hidden_size, adapter_width)
            for layer in (_layers(language) if frozen and adapter_width else [])
        )
        positions = getattr(language.config, "max_position_embeddings", None) or math.inf
        self.room = positions - prefix_length
        """How many tokens fit behind the image."""

    def prefix(self, images: Tensor) -> Tensor:
        return self.project(self.encoder(images))

    def forward(self, batch: Batch) -> Tensor:
        """The language model's input: each row of tokens, behind the image that owns it."""
        if (length := batch.tokens.shape[1]) > self.room:
            example = batch.examples[int(batch.owners[batch.tokens[:, -1].argmax()])]
            raise raytrain.InputError(
                f"{example.place} has a text of {length} tokens, and the language model has room "
                f"for {self.room}. Shorten the text, or choose another task.model."
            )
        words = self.language.get_input_embeddings()(batch.tokens.clamp(min=0))
        return torch.cat([self.prefix(batch.images)[batch.owners], words], dim=1)


class Captioner(nn.Module):
    def __init__(self, backbone: Prefixed) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, batch: Batch) -> Tensor:
        """Logits [captions, length, vocabulary] for each token, given those before it."""
        inputs = self.backbone(batch)[:, :-1]
        logits = self.backbone.language(inputs_embeds=inputs, use_cache=False).logits
        return logits[:, -batch.tokens.shape[1] :]

    def generate(self, images: Tensor, most: int, end: int) -> Tensor:
        """Up to `most` greedy tokens for each image. A row that is done is filled with `end`."""
        from transformers import GenerationConfig

        language, prefix = self.backbone.language, self.backbone.prefix(images)
        # Replaced whole, or a model's own sampling and penalties would fill in what is unset.
        language.generation_config = GenerationConfig(
            max_new_tokens=min(most, self.backbone.room),
            eos_token_id=end,
            pad_token_id=end,
            use_cache=True,
        )
        mask = torch.ones(prefix.shape[:2], dtype=torch.long, device=prefix.device)
        return language.generate(inputs_embeds=prefix, attention_mask=mask)


class PrefixClassifier(nn.Module):
    """A head on the language model's last state, which has seen the image and all the text."""

    def __init__(self, backbone: Prefixed, classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = nn.Linear(backbone.language.get_output_embeddings().in_features, classes)

    def forward(self, batch: Batch) -> Tensor:
        body = self.backbone.language.base_model
        states = body(inputs_embeds=self.backbone(batch), use_cache=False).last_hidden_state
        return self.head(states[batch.owners, -1 - (batch.tokens == IGNORED).sum(dim=1)])


class EncoderClassifier(nn.Module):
    """A head on the encoder alone, for data without text."""

    def __init__(self, encoder: Any, classes: int) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(encoder.width, classes)

    def forward(self, batch: Batch) -> Tensor:
        return self.head(self.encoder(batch.images))


def _layers(language: Any) -> nn.ModuleList:
    count = getattr(language.config, "num_hidden_layers", None)
    for module in language.modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise raytrain.InputError(
        f"Cannot find the layers of {type(language).__name__} to put adapters on. "
        "Set task.adapter_width=0 to train without them."
    )
