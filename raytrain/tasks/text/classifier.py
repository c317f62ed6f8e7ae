"""What classifying texts and tagging words share: label names, and a model with a head for them."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from raytrain.tasks.labels import Labels, label_name, notes_on
from raytrain.tasks.notes import say
from raytrain.tasks.pretrained import SMALL, pretrained
from raytrain.tasks.records import Records
from raytrain.tasks.text.base import TextTask
from raytrain.tasks.text.batches import IGNORED
from raytrain.tasks.text.models import small_encoder


class Classifier(TextTask):
    auto_class: ClassVar[str]

    def __init__(
        self,
        data: str | Path,
        model: str = "distilbert/distilbert-base-uncased",
        text_column: str = "text",
        label_column: str = "label",
        **settings: Any,
    ) -> None:
        super().__init__(data, model, **settings)
        self.text_column, self.questions = text_column, (text_column, "task.text_column")
        self.answers = label_column, "task.label_column"

    def label_names(self, records: Records) -> Iterable[str | None]:
        """Every label in the file, with None for those that are ignored."""
        raise NotImplementedError

    def learn(self, train: Records) -> dict[str, Any]:
        counts = Counter(name for name in self.label_names(train) if name is not None)
        labels = Labels.learn(counts)
        for note in notes_on(counts):
            say(self, note)
        return super().learn(train) | {"labels": labels.names}

    @cached_property
    def labels(self) -> Labels:
        return Labels(self.state_dict()["labels"])

    def label_number(self, name: str | None, where: str) -> int:
        return IGNORED if name is None else self.labels.number(name, where)

    def model(self) -> Any:
        import transformers

        names = dict(enumerate(self.labels.names))
        head = {
            "id2label": names,
            "label2id": {name: number for number, name in names.items()},
            "problem_type": "single_label_classification",
        }
        if self.model_name == SMALL:
            config = small_encoder(self.tokenizer, self.width, self.layers, self.dropout, **head)
            return getattr(transformers, self.auto_class).from_config(config)
        # A head that was trained for another number of labels starts anew.
        model = pretrained(self.auto_class, self.model_name, ignore_mismatched_sizes=True, **head)
        model.config.pad_token_id = self.tokenizer.pad_token_id
        return model

    def configure_export(self, model: Any) -> None:
        config, numbers = model.config, range(len(self.labels))
        config.id2label = config.id2label | {n: str(self.decode(n)) for n in numbers}
        config.label2id = {name: number for number, name in config.id2label.items()}

    def decode(self, number: int) -> Any:
        """The prediction that the model's likeliest class stands for."""
        return self.labels.names[number]


def name_unless_ignored(value: Any, where: str) -> str | None:
    return None if (name := label_name(value, where)) == str(IGNORED) else name
