"""From a caption to the vector that conditions a model."""

import torch
from torch import Tensor, nn

from raytrain.tasks.pretrained import loading, text_half

_CAPTIONS_AT_ONCE = 256


class FrozenEncoder:
    """The mean of a pretrained model's outputs, kept for each caption.

    It is no part of the trained model, so no checkpoint holds it.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        from transformers import AutoModel, AutoTokenizer

        self._device = device
        self._known: dict[str, Tensor] = {}
        with loading("task.text_encoder", name, "a text encoder") as location:
            with torch.random.fork_rng([]):  # loading must not change the model's initial weights
                model = AutoModel.from_pretrained(location, dtype=torch.float32)
            self._tokenizer = AutoTokenizer.from_pretrained(location)
            self._model = text_half(model).to(device).eval()
            self.width = self._encode(["a"]).shape[1]

    def __call__(self, captions: list[str]) -> list[Tensor]:
        new = sorted(set(captions) - self._known.keys(), key=lambda text: (len(text), text))
        for first in range(0, len(new), _CAPTIONS_AT_ONCE):
            some = new[first : first + _CAPTIONS_AT_ONCE]
            self._known.update(zip(some, self._encode(some), strict=True))
        return [self._known[caption] for caption in captions]

    @torch.no_grad()
    def _encode(self, captions: list[str]) -> Tensor:
        most = getattr(self._model.config, "max_position_embeddings", 512)
        most = min(most, self._tokenizer.model_max_length)
        tokens = self._tokenizer(
            captions, padding=True, truncation=True, max_length=most, return_tensors="pt"
        ).to(self._device)
        mask = tokens["attention_mask"]
        states = self._model(input_ids=tokens["input_ids"], attention_mask=mask).last_hidden_state
        return _masked_mean(states, mask).cpu()


class BagOfTokens(nn.Module):
    """The small, trained encoder: the mean embedding of token ids, which are padded with 0."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.embedding.weight, std=0.02)  # so that training soon outweighs it

    def forward(self, ids: Tensor) -> Tensor:
        return _masked_mean(self.embedding(ids), ids != 0)


class Condition(nn.Module):
    """Gives [B, width] for a batch's `text`, and a learned vector where the text is `dropped`."""

    def __init__(self, encoder: nn.Module, inputs: int, width: int) -> None:
        super().__init__()
        self.encoder, self.absent = encoder, nn.Parameter(torch.zeros(width))
        self.project = nn.Sequential(nn.LayerNorm(inputs), nn.Linear(inputs, width))

    def forward(self, text: Tensor, dropped: Tensor) -> Tensor:
        return torch.where(dropped[:, None], self.absent, self.project(self.encoder(text)))


def _masked_mean(states: Tensor, mask: Tensor) -> Tensor:
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
