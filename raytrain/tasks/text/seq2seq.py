"""From a source text to a target text, with an encoder and a decoder."""

from pathlib import Path
from typing import Any

import torch

import raytrain
from raytrain.tasks.extras import require
from raytrain.tasks.hints import Count
from raytrain.tasks.pretrained import SMALL, pretrained
from raytrain.tasks.records import Records, by_row
from raytrain.tasks.text.base import TextTask
from raytrain.tasks.text.batches import Batch, Example, without_labels
from raytrain.tasks.text.models import SMALL_POSITIONS, small_encoder_decoder
from raytrain.tasks.text.scores import accuracy, word_error_rate


class Seq2Seq(TextTask):
    fine_tuning_lr = 3e-4

    def __init__(
        self,
        data: str | Path,
        model: str = "google-t5/t5-small",
        source_column: str = "source",
        target_column: str = "target",
        prefix: str = "",
        max_new_tokens: Count = 50,
        beams: Count = 1,
        **settings: Any,
    ) -> None:
        require(type(self).__name__, "transformers", "sacrebleu")
        super().__init__(data, model, **settings)
        self.source_column, self.questions = source_column, (source_column, "task.source_column")
        self.answers = target_column, "task.target_column"
        self.prefix, self.max_new_tokens, self.beams = prefix, max_new_tokens, beams
        if model == SMALL and max_new_tokens > SMALL_POSITIONS:
            raise raytrain.InputError(
                f"The small model writes at most {SMALL_POSITIONS} tokens. "
                "Lower task.max_new_tokens."
            )

    def model(self) -> Any:
        from transformers import AutoModelForSeq2SeqLM

        if self.model_name != SMALL:
            return pretrained("AutoModelForSeq2SeqLM", self.model_name)
        config = small_encoder_decoder(self.tokenizer, self.width, self.layers, self.dropout)
        return AutoModelForSeq2SeqLM.from_config(config)

    def texts(self, records: Records) -> list[str]:
        sources = [self.prefix + source for source in self._sources(records)]
        return sources + records.texts(*self.answers)

    def examples(self, records: Records, labelled: bool) -> list[Example]:
        rows = {"source": self._sources(records)}
        sources = [self.prefix + source for source in rows["source"]]
        inputs = dict(
            self.tokenize(records, self.source_column, text=sources, return_token_type_ids=False)
        )
        if labelled:
            rows["label"] = records.texts(*self.answers)
            if blank := [i for i, target in enumerate(rows["label"]) if not target.strip()]:
                raise raytrain.InputError(f"{records.where(blank[0])}: the target has no value.")
            targets = self.tokenize(records, self.answers[0], text_target=rows["label"])
            inputs["labels"] = targets["input_ids"]
        return list(map(Example, by_row(inputs), by_row(rows)))

    def lengths(self, dataset: Any) -> list[int]:
        return [len(e.inputs["input_ids"]) + len(e.inputs.get("labels", ())) for e in dataset]

    def generate(self, model: Any, batch: Batch) -> torch.Tensor:
        """The tokens that the model writes, without the one that it starts from."""
        written = model.generate(
            **without_labels(batch), max_new_tokens=self.max_new_tokens, num_beams=self.beams
        )
        return written[:, 1:]

    def configure_export(self, model: Any) -> None:
        model.generation_config.update(max_new_tokens=self.max_new_tokens, num_beams=self.beams)
        model.config.prefix = self.prefix

    def decode(self, tokens: list[int]) -> Any:
        """The prediction that one example's generated tokens stand for."""
        return self.tokenizer.decode(tokens, skip_special_tokens=True).strip()

    def decode_label(self, label: str) -> Any:
        return label.strip()

    def predict(self, model: Any, batch: Batch) -> dict[str, list[Any]]:
        written = self.generate(model, batch).tolist()
        return self.columns(
            batch,
            prediction=[self.decode(tokens) for tokens in written],
            unfinished=[self.tokenizer.eos_token_id not in tokens for tokens in written],
        )

    def metrics(self, predictions: list[Any]) -> dict[str, float]:
        unfinished = sum(row["unfinished"] for row in predictions) / len(predictions)
        return super().metrics(predictions) | {"unfinished": unfinished}

    def score(self, predictions: list[Any], labels: list[Any]) -> dict[str, float]:
        from sacrebleu import BLEU, CHRF

        return {
            "chrf": CHRF().corpus_score(predictions, [labels]).score,
            "bleu": BLEU(force=True).corpus_score(predictions, [labels]).score,
            "exact_match": accuracy(predictions, labels),
            "word_error_rate": word_error_rate(predictions, labels),
        }

    def _sources(self, records: Records) -> list[str]:
        return records.texts(*self.questions)
