"""The two encoders, and the model that holds them with their interaction."""

import torch
from torch import Tensor, nn

from raytrain.tasks.pretrained import pretrained, text_half
from raytrain.tasks.text.models import SMALL_POSITIONS

_HEAD_WIDTH = 32


class Matcher(nn.Module):
    def __init__(self, images: nn.Module, texts: nn.Module, interaction: nn.Module) -> None:
        super().__init__()
        self.image_encoder, self.text_encoder, self.interaction = images, texts, interaction


class Context(nn.Module):
    """A transformer over a set of embeddings."""

    def __init__(self, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.before, self.dropout = nn.LayerNorm(width), nn.Dropout(dropout)
        sizes = width, width // _HEAD_WIDTH, 2 * width
        # Not nn.TransformerEncoder, whose layers all start with the same weights.
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(*sizes, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.after = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))

    def forward(self, states: Tensor, padding: Tensor | None = None) -> Tensor:
        states = self.dropout(self.before(states))
        for layer in self.layers:
            states = layer(states, src_key_padding_mask=padding)
        return self.after(states)


class RegionEncoder(nn.Module):
    def __init__(self, features: int, boxes: bool, width: int, context: Context) -> None:
        super().__init__()
        # Normalised, since detectors differ widely in the scale of their features.
        self.features = nn.Sequential(nn.Linear(features, width), nn.LayerNorm(width))
        self.boxes = nn.Linear(4, width) if boxes else None
        self.context = context

    def forward(self, features: Tensor, boxes: Tensor | None) -> Tensor:
        states = self.features(features)
        return self.context(states if self.boxes is None else states + self.boxes(boxes))


class SmallTextEncoder(nn.Module):
    def __init__(self, tokens: int, width: int, context: Context) -> None:
        super().__init__()
        self.tokens = nn.Embedding(tokens, width)
        self.positions = nn.Embedding(SMALL_POSITIONS, width)
        for embedding in self.tokens, self.positions:
            nn.init.normal_(embedding.weight, std=0.02)
        self.context = context

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return self.context(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]], ~mask)


class PretrainedTextEncoder(nn.Module):
    """A Hugging Face model, or the half of one such as CLIP or T5 that encodes text."""

    def __init__(self, name: str, width: int, frozen: bool) -> None:
        super().__init__()
        self.network = text_half(pretrained("AutoModel", name, dtype=torch.float32))
        self.network.requires_grad_(not frozen).train(not frozen)
        self.projection = nn.Linear(self.network.config.hidden_size, width)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        output = self.network(input_ids=tokens, attention_mask=mask.long())
        return self.projection(output.last_hidden_state)
