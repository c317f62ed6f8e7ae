"""What the text tasks share: the tokenizer, the data, the loss and the scoring."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field

import raytrain
from raytrain.config import overlay
from raytrain.tasks.extras import require
from raytrain.tasks.hints import Chance, Count, NonNegative
from raytrain.tasks.learned import refuse_other_data
from raytrain.tasks.notes import say
from raytrain.tasks.pretrained import SMALL, pretrained
from raytrain.tasks.records import SUFFIXES, Records, read_records
from raytrain.tasks.splits import load_split
from raytrain.tasks.text.batches import Batch, Example, pad
from raytrain.tasks.text.holdout import marks_of, part_of
from raytrain.tasks.text.models import SMALL_POSITIONS
from raytrain.tasks.text.rows import carry_over, notes_on_inputs
from raytrain.tasks.vocabulary import SMALLEST, learn_vocabulary, tokenizer_for

LossTerm = Callable[[Any, Batch, Any], torch.Tensor]

_TERM = "_loss_term_"
_SCORED = ("train", "val")


class TextTask(raytrain.Task):
    """A Hugging Face model whose output has `.loss`, trained on tables of text."""

    constant_state = True

    fine_tuning_lr: ClassVar[float] = 5e-5
    tokenizer_options: ClassVar[Mapping[str, Any]] = {}
    advice_on_length: ClassVar[str] = "Shorten them, or set task.truncate=true to drop their ends."
    stratified: ClassVar[bool] = False
    """Whether an answer is a class, of which a file that is split gives a share each."""
    questions: tuple[str, str]
    """The column of inputs, and the setting that names it."""
    answers: tuple[str, str]
    """The column of labels or targets, and the setting that names it."""

    def __init__(
        self,
        data: str | Path,
        model: str,
        max_length: Count | None = None,
        truncate: bool = False,
        headline: str | None = None,
        extra_loss_scale: NonNegative = 0.001,
        width: Annotated[int, Field(ge=32, multiple_of=32)] = 128,
        layers: Count = 2,
        dropout: Chance = 0.1,
        vocabulary_size: Annotated[int, Field(ge=SMALLEST)] = 4000,
        val_share: Annotated[float, Field(gt=0, le=0.5)] = 0.1,
    ) -> None:
        require(type(self).__name__, "transformers")
        self.data, self.model_name = data, model
        self.max_length, self.truncate = max_length, truncate
        self.headline, self.extra_loss_scale = headline, extra_loss_scale
        self.width, self.layers, self.dropout = width, layers, dropout
        self.vocabulary_size, self.val_share = vocabulary_size, val_share
        self._learned: dict[str, Any] | None = None
        self._stored_terms: list[str] = []
        self._split_file: list[str] = []
        self._trained_on: frozenset[str] = frozenset()
        vars(self)["defaults"] = self._defaults()

    def add_loss_term(self, name: str, term: LossTerm) -> None:
        """Add `extra_loss_scale` times `term(model, batch, output)` to this task's loss."""
        if name in ("loss", "model_loss", "weight"):
            raise raytrain.InputError(f"The name {name!r} is taken. Give the loss term another.")
        # An attribute each, because those are carried over when a setting constructs the task anew.
        setattr(self, _TERM + name, term)

    def texts(self, records: Records) -> Iterable[str]:
        """The text that a small model's vocabulary is learned from."""
        raise NotImplementedError

    def examples(self, records: Records, labelled: bool) -> list[Example]:
        """One for each row."""
        raise NotImplementedError

    def decode_label(self, label: Any) -> Any:
        """A label or target from the data, as predictions are compared with it."""
        return label

    def score(self, predictions: list[Any], labels: list[Any]) -> dict[str, float]:
        """Figures over one set. The first is its headline, unless `task.headline` names another."""
        raise NotImplementedError

    def learn(self, train: Records) -> dict[str, Any]:
        """What the model's shape and meaning take from the training split. The run keeps it."""
        if self.model_name != SMALL:
            return {}
        return {"vocabulary": learn_vocabulary(self.texts(train), self.vocabulary_size)}

    @cached_property
    def tokenizer(self) -> Any:
        if self.model_name == SMALL:
            tokenizer = tokenizer_for(self.state_dict()["vocabulary"])
            tokenizer.model_max_length = SMALL_POSITIONS
            return tokenizer
        tokenizer = pretrained("AutoTokenizer", self.model_name, **self.tokenizer_options)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer

    def setup(self) -> None:
        if self.model_name != SMALL:
            _ = self.tokenizer  # downloaded by the worker that goes first

    def state_dict(self) -> dict[str, Any]:
        if self._learned is None:
            self._learned = self.learn(self._load("train", lambda records: records))
            self._split_file = marks_of(self.data)
        notes = {"terms": list(self._terms()) or self._stored_terms, "_file": self._split_file}
        return self._learned | {name: note for name, note in notes.items() if note}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = dict(state)
        self._stored_terms, split_file = state.pop("terms", []), state.pop("_file", [])
        if self._learned is not None:
            refuse_other_data(self.data, self._learned, state)
            self._refuse_another_file(split_file)
        self._learned, self._split_file = state, split_file

    def dataset(self, split: str) -> Any:
        return self._load(split, partial(self._read, split=split))

    def lengths(self, dataset: Any) -> list[int]:
        return [len(example.inputs["input_ids"]) for example in dataset]

    def collate(self, examples: list[Example]) -> Batch:
        return pad(examples, self.tokenizer.pad_token_id)

    def loss(self, model: Any, batch: Batch) -> dict[str, Any]:
        if "unlabelled" in batch:
            raise raytrain.InputError(batch["unlabelled"])
        if missing := [name for name in self._stored_terms if name not in self._terms()]:
            raise raytrain.InputError(
                f"The run's loss has the added term {missing[0]!r}, which this task lacks. "
                "Give the task with its terms, as in raytrain.evaluate(run, task)."
            )
        output = model(**batch["inputs"])
        losses = {"loss": output.loss, "weight": batch["weight"]}
        terms = {name: term(model, batch, output).mean() for name, term in self._terms().items()}
        if terms:
            total = output.loss + self.extra_loss_scale * sum(terms.values())
            losses |= {"loss": total, "model_loss": output.loss, **terms}
        return losses

    def metrics(self, predictions: list[Any]) -> dict[str, float]:
        scored = [row for row in predictions if row.get("label") is not None]
        if not scored:
            raise raytrain.InputError(f"A set in {self.data} has no labels to be scored against.")
        figures = self.score([r["prediction"] for r in scored], [r["label"] for r in scored])
        headline = self.headline or next(iter(figures))
        if headline not in figures:
            raise raytrain.InputError(
                f"task.headline={headline} is not one of this task's figures: {', '.join(figures)}."
            )
        return {**figures, "mean": figures[headline]}  # val/mean is its mean over the sets

    def save_pretrained(self, model: Any, folder: Path) -> None:
        if hasattr(model, "merge_and_unload"):  # peft would save its adapters alone
            model = model.merge_and_unload()
        if not hasattr(model, "save_pretrained"):
            raise raytrain.InputError(
                f"{type(model).__name__} is not a transformers model. Use format=safetensors, or "
                f"give {type(self).__name__} its own save_pretrained()."
            )
        self.configure_export(model)
        model.save_pretrained(folder)
        self.tokenizer.model_max_length = self._limit()
        self.tokenizer.save_pretrained(folder)

    def configure_export(self, model: Any) -> None:
        """Put into the model's configuration what it needs to predict as this task does."""

    def columns(self, batch: Batch, **predicted: list[Any]) -> dict[str, list[Any]]:
        """What `predict` returns: these columns, and those of the batch's rows."""
        columns = {name: [row[name] for row in batch["rows"]] for name in batch["rows"][0]}
        if "label" in columns:
            columns["label"] = [
                None if label is None else self.decode_label(label) for label in columns["label"]
            ]
        return columns | predicted

    def tokenize(self, records: Records, column: str, **texts: Any) -> Any:
        """The tokenizer's output for every row. What it cannot hold or spell is pointed out."""
        tokenizer, limit = self.tokenizer, self._limit()
        cutting = {"truncation": True, "max_length": min(limit, 2**31)} if self.truncate else {}
        encoded = tokenizer(**texts, **cutting, verbose=False)
        ids, unknown = encoded["input_ids"], tokenizer.unk_token_id
        if long := [i for i, tokens in enumerate(ids) if len(tokens) > limit]:
            raise raytrain.InputError(
                f"{records.where(long[0])}: column {column!r} has {len(ids[long[0]])} tokens, and "
                f"the limit is {limit} (rows over it: {len(long)} of {len(ids)}). "
                + self.advice_on_length
            )
        if lossy := [i for i, tokens in enumerate(ids) if unknown in tokens]:
            say(
                self,
                f"Warning: {records.where(lossy[0])}: column {column!r} has characters that "
                f"{self.model_name} knows only as {tokenizer.unk_token} "
                f"(such rows: {len(lossy)} of {len(ids)}).",
            )
        return encoded

    def _limit(self) -> int:
        most = self.tokenizer.model_max_length
        return min(self.max_length or most, most)

    def _load(self, split: str, use: Callable[[Records], Any]) -> Any:
        file = Path(self.data).expanduser()
        if split not in _SCORED or not file.is_file():
            return load_split(self.data, split, lambda path: use(read_records(path)), SUFFIXES)
        if self._learned is not None:
            self._refuse_another_file(marks_of(file))
        records = read_records(file)
        inputs, answers = records.column(*self.questions), records.column(*self.answers)
        classes = [str(answer).strip() * self.stratified for answer in answers]
        return use(part_of(records, split, inputs, classes, self.val_share))

    def _refuse_another_file(self, marks: list[str]) -> None:
        if self._split_file[1:] != marks[1:]:  # it may have moved
            raise raytrain.InputError(
                f"{self.data} is not the file that this run split, so its held-out rows would "
                "be others. Put that file back, or score a new one with split=test."
            )

    def _read(self, records: Records, split: str) -> list[Example]:
        examples = self._labelled_if_possible(records, scored=split in _SCORED)
        if split not in _SCORED and set(self._split_file) & set(marks_of(self.data)):
            reason = (
                f"{records.path} is the file that the run trained on. Score its held-out rows "
                "with split=val, or another file with task.data=FILE."
            )
            examples = [example._replace(unlabelled=reason) for example in examples]
        inputs = [str(value).strip() for value in records.column(*self.questions)]
        if split == "train":
            self._trained_on = frozenset(inputs)
        known = () if split == "train" else self._trained_on
        for note in notes_on_inputs(records, self.questions[0], inputs, known):
            say(self, note)
        used = records.columns if split == "train" else [self.questions[0], self.answers[0]]
        carry_over(records, examples, used)
        return examples

    def _labelled_if_possible(self, records: Records, scored: bool) -> list[Example]:
        """A prediction needs no label, so in other splits a bad one is only for `loss` to raise."""
        column, setting = self.answers
        reason = (
            f"{records.path} has no values in a column {column!r}. Its columns: "
            f"{', '.join(map(repr, records.columns))}. Choose one with {setting}=NAME."
        )
        if records.has_values(column):
            try:
                return self.examples(records, labelled=True)
            except raytrain.InputError as error:
                if scored:
                    raise
                reason = str(error)
        reason = f"A loss needs labels, but {reason}"
        return [e._replace(unlabelled=reason) for e in self.examples(records, labelled=False)]

    def _terms(self) -> dict[str, LossTerm]:
        return {k.removeprefix(_TERM): v for k, v in vars(self).items() if k.startswith(_TERM)}

    def _defaults(self) -> dict[str, Any]:
        """The usual settings for this kind of model, under the `defaults` of a subclass."""
        usual: dict[str, Any] = (
            {"steps": 2000, "lr": 1e-3}
            if self.model_name == SMALL
            else {"epochs": 3, "lr": self.fine_tuning_lr, "space": "fine-tuning"}
        )
        usual |= {"batch_size": 32, "schedule": "linear", "warmup_share": 0.05}
        return overlay(usual, {"maximize": "val/mean"}, type(self).defaults)
