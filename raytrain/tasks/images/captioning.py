"""Write a caption for an image."""

from itertools import zip_longest
from pathlib import Path
from typing import Any

from torch import nn

import raytrain
from raytrain.tasks.extras import require
from raytrain.tasks.hints import Count
from raytrain.tasks.images.base import SCORED, ImageTask
from raytrain.tasks.images.examples import Batch, Example
from raytrain.tasks.images.formats import Listing
from raytrain.tasks.images.models import IGNORED, Captioner


class Captioning(ImageTask):
    def __init__(self, data: str | Path, *, max_new_tokens: Count = 50, **settings: Any) -> None:
        require("Captioning", "PIL", "transformers", "sacrebleu")
        super().__init__(data, **settings)
        self.max_new_tokens = max_new_tokens

    def model(self) -> nn.Module:
        return Captioner(self.backbone())

    def examples(self, listing: Listing, split: str) -> list[Example]:
        """Each caption for training. Otherwise each image, with all of its captions."""
        rows = list(zip(listing.files, listing.places, self._captions(listing, split), strict=True))
        if split == "train":
            for row in rows:
                self.check_target(Example(*row))
            return [Example(file, place, [text]) for file, place, texts in rows for text in texts]
        images: dict[Path, Example] = {}
        annotated = any(texts for *_, texts in rows)
        for file, place, texts in rows:
            images.setdefault(file, Example(file, place, annotated=annotated)).texts.extend(texts)
        return list(images.values())

    def check_target(self, example: Example) -> None:
        if not example.texts:
            raise raytrain.InputError(f"{example.place} has no caption, so it has no loss.")

    def loss(self, model: Any, batch: Batch) -> dict[str, Any]:
        for example in batch.examples:
            self.check_target(example)
        loss = nn.functional.cross_entropy(model(batch).flatten(0, 1), batch.tokens.flatten())
        return {"loss": loss, "weight": (batch.tokens != IGNORED).sum()}

    def predict(self, model: Any, batch: Batch) -> dict[str, list[Any]]:
        end = self.tokenizer.eos_token_id
        rows = model.generate(batch.images, self.max_new_tokens, end).tolist()
        captions = self.tokenizer.batch_decode(rows, skip_special_tokens=True)
        references = {"references": [example.texts for example in batch.examples]}
        return {
            "file": [str(example.file) for example in batch.examples],
            "prediction": [caption.strip() for caption in captions],
            "cut_off": [end not in row for row in rows],
            **(references if batch.examples[0].annotated else {}),
        }

    def metrics(self, predictions: list[Any]) -> dict[str, float]:
        from sacrebleu import BLEU, CHRF

        captions = [row["prediction"] for row in predictions]
        references: list[Any] = list(zip_longest(*(row["references"] for row in predictions)))
        count = len(predictions)
        return {
            "bleu": BLEU(force=True).corpus_score(captions, references).score,
            "chrf": CHRF().corpus_score(captions, references).score,
            "exact": sum(row["prediction"] in row["references"] for row in predictions) / count,
            "cut_off": sum(row["cut_off"] for row in predictions) / count,
        }

    def describe(self, row: dict[str, Any]) -> str:
        return f"{row['prediction']} [{row['references'][0]}]"

    def _captions(self, listing: Listing, split: str) -> list[list[str]]:
        if split not in SCORED and not listing.has_values(listing.caption_column(self.text_column)):
            return [[] for _ in listing.rows]
        return listing.captions(self.text_column)
