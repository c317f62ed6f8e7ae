"""What captioning and classification share: settings, data, the model's parts, and previews."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import nn

import raytrain
from raytrain.tasks.extras import require
from raytrain.tasks.hints import Count, NonNegative
from raytrain.tasks.images import language
from raytrain.tasks.images.encoders import PretrainedEncoder, SmallEncoder
from raytrain.tasks.images.examples import Batch, Example, Images
from raytrain.tasks.images.formats import Listing
from raytrain.tasks.images.grid import image_grid
from raytrain.tasks.images.layouts import list_split
from raytrain.tasks.images.models import IGNORED, Prefixed
from raytrain.tasks.learned import LearnsFromData
from raytrain.tasks.pretrained import SMALL
from raytrain.tasks.records import by_row
from raytrain.tasks.vocabulary import learn_vocabulary, tokenizer_for

SCORED = ("train", "val")
"""The splits that must have targets. Others may be there only to be predicted."""
_LANGUAGE_MODEL, _ENCODER = "distilbert/distilgpt2", "facebook/dinov2-small"
_PRETRAINED_ENCODER_LR = 2e-6
_PREVIEWED = 8


class ImageTask(LearnsFromData):
    """docs/images.md describes the settings."""

    defaults: ClassVar = {"lr": 8e-4, "warmup_steps": 100, "batch_size": 256, "space": "images"}
    training_only = ("val_batches",)

    def __init__(
        self,
        data: str | Path,
        model: str | None = None,
        encoder: str | None = None,
        encoder_lr: NonNegative | None = None,
        image_size: Count | None = None,
        prefix_length: Count = 4,
        adapter_width: Annotated[int, Field(ge=0)] = 128,
        blind: bool = False,
        val_batches: Count | None = None,
        image_column: str | None = None,
        text_column: str | None = "text",
    ) -> None:
        super().__init__(data)
        self.image_column, self.text_column = image_column, text_column
        self.language_name = model or _LANGUAGE_MODEL
        self.encoder_name = encoder or (SMALL if model == SMALL else _ENCODER)
        small = self.encoder_name == SMALL
        self.encoder_lr = _PRETRAINED_ENCODER_LR if encoder_lr is None and not small else encoder_lr
        self.image_size = image_size or (32 if small else 224)
        self.prefix_length, self.adapter_width = prefix_length, adapter_width
        self.blind, self.val_batches = blind, val_batches
        require(type(self).__name__, "PIL")
        if not small or self.language_name != SMALL:
            require("A pretrained model", "transformers")
            # A whole batch of 256 takes tens of GB, and a CPU gets no second try.
            vars(self)["defaults"] = {"micro_batch_size": 32, **self.defaults}

    # There is no setup(): which models are needed depends on the data, and the Hugging Face cache
    # has its own locks.

    def examples(self, listing: Listing, split: str) -> list[Example]:
        """One set's examples, from its rows."""
        raise NotImplementedError

    def check_target(self, example: Example) -> None:
        """Raise if the example cannot be given a loss."""
        raise NotImplementedError

    def learn(self, examples: list[Example]) -> dict[str, Any]:
        """What the training split decides about the model, to be kept with the run."""
        texts = [text for example in examples for text in example.texts]
        if not texts or self.language_name != SMALL:
            return {}
        require("The small language model", "transformers")
        return {"vocabulary": learn_vocabulary(texts)}

    def describe(self, row: dict[str, Any]) -> str:
        """A few words on one example's prediction, for the preview."""
        raise NotImplementedError

    def image_encoder(self) -> nn.Module:
        """Turns images [B, 3, S, S], from 0 to 1, into features [B, width]. It has a `width`."""
        if self.encoder_name == SMALL:
            return SmallEncoder(self.image_size)
        return PretrainedEncoder(self.encoder_name, self.image_size)

    def language_model(self) -> Any:
        """A transformers causal language model that fits `tokenizer`. Frozen, it gets adapters."""
        if self.language_name == SMALL:
            return language.small_language_model(self.tokenizer)
        return language.pretrained_language_model(self.language_name).requires_grad_(False).eval()

    @cached_property
    def tokenizer(self) -> Any:
        if self.language_name == SMALL:
            return tokenizer_for(self.learned["vocabulary"])
        return language.pretrained_tokenizer(self.language_name)

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        """Each text's tokens, and the end token."""
        rows = self.tokenizer(texts, add_special_tokens=False)["input_ids"] if texts else []
        return [[*row, self.tokenizer.eos_token_id] for row in rows]

    def backbone(self) -> Prefixed:
        """The language model, with the image in front of its input."""
        parts = self.trained_encoder(), self.language_model()
        return Prefixed(*parts, self.prefix_length, self.adapter_width)

    def trained_encoder(self) -> nn.Module:
        """`image_encoder`, frozen if its rate is 0."""
        encoder = self.image_encoder()
        return encoder.requires_grad_(False).eval() if self.encoder_lr == 0 else encoder

    def dataset(self, split: str) -> Images | dict[str, Images] | None:
        found = list_split(Path(self.data).expanduser(), split, self.image_column)
        if isinstance(found, dict):
            return {name: self._images(listing, split) for name, listing in found.items()}
        return None if found is None else self._images(found, split)

    def collate(self, examples: list[Any]) -> Batch:
        pixels = torch.stack([example.pixels for example in examples])
        rows = self.tokenize([text for example in examples for text in example.texts])
        longest = max(map(len, rows), default=0)
        padded = [row + [IGNORED] * (longest - len(row)) for row in rows]
        owners = [index for index, example in enumerate(examples) for _ in example.texts]
        return Batch(
            pixels=torch.zeros_like(pixels) if self.blind else pixels,
            examples=[replace(example, pixels=None) for example in examples],
            tokens=torch.tensor(padded, dtype=torch.long),
            owners=torch.tensor(owners, dtype=torch.long),
        )

    def optimizer(self, model: nn.Module, config: raytrain.Config) -> Any:
        rest: list[nn.Parameter] = []
        encoder: list[nn.Parameter] = []
        for name, parameter in model.named_parameters():
            in_encoder = name.removeprefix("backbone.").startswith("encoder.")
            (encoder if in_encoder else rest).append(parameter)
        return [{"params": rest}, {"params": encoder, "lr": self.encoder_lr or config.lr}]

    def preview(self, model: Any, batch: Batch) -> dict[str, Any]:
        batch = batch.first(_PREVIEWED)
        notes = [self.describe(row) for row in by_row(self.predict(model, batch))]
        # As text too, since the grid's font has few scripts.
        lines = [f"{e.file.name}: {note}" for e, note in zip(batch.examples, notes, strict=True)]
        return {"images": image_grid(batch.images, notes), "predictions": "\n".join(lines)}

    @property
    def uses_text(self) -> bool:
        return self.learned["text"]

    def _images(self, listing: Listing, split: str) -> Images:
        examples = self.examples(listing, split)
        if split == "train" and not self._learned:
            has_text = any(example.texts for example in examples)
            self._learned = {"text": has_text, **self.learn(examples)}
        if split in SCORED:
            for example in examples:
                self.check_target(example)
        elif not examples[0].annotated and not listing.in_folders:  # for the error of a loss
            columns = ", ".join(map(repr, listing.columns))
            examples = [replace(e, place=f"{e.place} (columns: {columns})") for e in examples]
        if split == "val" and self.val_batches:
            examples = examples[: self.val_batches * self.config.batch_size]
        return Images(examples, self.image_size)
