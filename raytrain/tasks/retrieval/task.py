"""Train two encoders and their interaction so that a text and its image find each other."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, ClassVar

import torch
import xxhash
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

import raytrain
from raytrain.tasks.extras import require
from raytrain.tasks.hints import Chance, Count, NonNegative, Positive
from raytrain.tasks.images.layouts import list_split
from raytrain.tasks.learned import LearnsFromData
from raytrain.tasks.pretrained import SMALL, pretrained
from raytrain.tasks.retrieval import models, patches, scan
from raytrain.tasks.retrieval.interaction import WordToRegion
from raytrain.tasks.retrieval.pairs import Batch, Pair, Pairs
from raytrain.tasks.retrieval.ranking import Ranking, rank, wording
from raytrain.tasks.text.models import SMALL_POSITIONS
from raytrain.tasks.vocabulary import SMALLEST, learn_vocabulary, tokenizer_for

_TOPS = (1, 5, 10)


class Retrieval(LearnsFromData, raytrain.ContrastiveTask):
    """docs/retrieval.md describes the settings."""

    defaults: ClassVar = {
        "lr": 1e-3,
        "batch_size": 128,
        "warmup_share": 0.05,
        "schedule": "cosine",
        "maximize": "val/top1",
        "space": "contrastive",
    }

    def __init__(
        self,
        data: str | Path,
        model: str = SMALL,
        encoder_lr: NonNegative = 2e-5,
        width: Annotated[int, Field(ge=32, multiple_of=32)] = 128,
        layers: Annotated[int, Field(ge=0)] = 1,
        dropout: Chance = 0.1,
        temperature: Positive = 0.07,
        attention_temperature: Positive = 0.11,
        matches: Count = 10,
        max_length: Annotated[int, Field(ge=3)] | None = None,
        vocabulary_size: Annotated[int, Field(ge=SMALLEST)] = 8000,
        image_size: Count = 48,
        grid: Count = 4,
        jitter: Chance = 0.25,
        image_column: str | None = None,
        text_column: str = "text",
    ) -> None:
        require(type(self).__name__, "transformers")
        if image_size % grid:
            raise raytrain.InputError(
                f"task.image_size={image_size} must be a multiple of task.grid={grid}."
            )
        super().__init__(data)
        self.model_name, self.encoder_lr = model, encoder_lr
        self.width, self.layers, self.dropout = width, layers, dropout
        self.temperature, self.attention_temperature = temperature, attention_temperature
        self.matches, self.max_length, self.vocabulary_size = matches, max_length, vocabulary_size
        self.image_size, self.grid, self.jitter = image_size, grid, jitter
        self.image_column, self.text_column = image_column, text_column

    def image_encoder(self) -> nn.Module:
        """Turns features [B, R, `feature_width`] and boxes [B, R, 4], or None, into [B, R, E]."""
        boxes = self.learned["boxes"]
        return models.RegionEncoder(self.feature_width, boxes, self.width, self._context())

    def text_encoder(self) -> nn.Module:
        """Turns `tokenizer`'s ids [B, S] and their mask into [B, S, E]."""
        if self.model_name == SMALL:
            return models.SmallTextEncoder(len(self.tokenizer), self.width, self._context())
        return models.PretrainedTextEncoder(self.model_name, self.width, not self.encoder_lr)

    def interaction(self) -> nn.Module:
        """Turns words, their mask and regions into scores [texts, images]. See `Interaction`."""
        return WordToRegion(self.attention_temperature)

    def model(self) -> nn.Module:
        return models.Matcher(self.image_encoder(), self.text_encoder(), self.interaction())

    @property
    def feature_width(self) -> int:
        return self.learned["feature width"]

    @cached_property
    def tokenizer(self) -> Any:
        if self.model_name == SMALL:
            tokenizer = tokenizer_for(self.learned["vocabulary"])
            tokenizer.model_max_length = SMALL_POSITIONS
            return tokenizer
        tokenizer = pretrained("AutoTokenizer", self.model_name, split_special_tokens=True)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer

    def tokenize(self, texts: list[str]) -> tuple[Tensor, Tensor]:
        """Token ids [B, S], and a mask that is false at the padding."""
        limit = self.max_length and min(self.max_length, self.tokenizer.model_max_length)
        options = {"truncation": bool(limit), "max_length": limit, "padding_side": "right"}
        rows = self.tokenizer(texts, padding=True, **options)
        return torch.tensor(rows["input_ids"]), torch.tensor(rows["attention_mask"]).bool()

    def dataset(self, split: str) -> Pairs | dict[str, Pairs] | None:
        data = Path(self.data).expanduser()
        found: Any
        if scan.holds_scan(data):
            found = scan.load_split(data, split)
        else:
            found = list_split(data, split, self.image_column)
        if isinstance(found, dict):
            return {name: self._checked(one, split) for name, one in found.items()}
        return None if found is None else self._checked(found, split)

    def collate(self, examples: list[Pair]) -> Batch:
        texts, images = [pair.text for pair in examples], [pair.image for pair in examples]
        distinct = {pair.image: pair.regions for pair in examples}
        rows = {image: row for row, image in enumerate(distinct)}
        features, boxes = zip(*distinct.values(), strict=True)
        return Batch(
            texts,
            *self.tokenize(texts),
            owners=torch.tensor([rows[image] for image in images]),
            identities=torch.tensor([[_hash(wording(p.text)), _hash(p.image)] for p in examples]),
            images=images,
            features=torch.stack(features),
            boxes=torch.stack(boxes) if self.learned["boxes"] else None,
        )

    def optimizer(self, model: nn.Module, config: raytrain.Config) -> Any:
        parts = [m.network for m in model.modules() if isinstance(m, models.PretrainedTextEncoder)]
        slow = dict.fromkeys(p for part in parts for p in part.parameters())
        rest = {"params": [p for p in model.parameters() if p not in slow]}
        return [rest, {"params": list(slow), "lr": self.encoder_lr}] if slow else [rest]

    def encode(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        regions = model.image_encoder(batch.features, batch.boxes)
        return {
            "words": model.text_encoder(batch.tokens, batch.mask),
            "mask": batch.mask,
            "regions": regions.index_select(0, batch.owners),
            "identities": batch.identities,
        }

    def contrast(self, model: Any, encoded: dict[str, Tensor]) -> dict[str, Tensor]:
        scores = model.interaction(encoded["words"], encoded["mask"], encoded["regions"])
        same_text, same_image = ((ids[:, None] == ids).float() for ids in encoded["identities"].T)
        own = torch.arange(len(scores), device=scores.device)
        # A text is no negative for an image that has the same words for a caption.
        also_right = (same_text @ same_image > 0) & (own[:, None] != own)
        logits = (scores.float() / self.temperature).masked_fill(also_right, -torch.inf)
        return {"loss": (F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)) / 2}

    def evaluate(self, model: Any, batches: Iterable[Batch]) -> dict[str, Any]:
        """Only the images' encodings are kept. A text is encoded when its turn comes."""
        texts, owners, names, regions = self._read_set(model, batches)

        def score(strip: list[str]) -> Tensor:
            tokens, mask = (tensor.to(self.device) for tensor in self.tokenize(strip))
            words = model.text_encoder(tokens, mask).float()
            with torch.autocast(self.device.type, enabled=False):  # half precision would make ties
                return model.interaction(words, mask, regions)

        depth = max(self.matches, *_TOPS)
        of_texts, of_images = rank(score, texts, owners, depth, self.gather, self.worker_rank)
        figures: dict[str, Any] = {
            f"{prefix}top{k}": (ranking.ranks <= k).sum().item() / len(ranking.ranks)
            for prefix, ranking in (("", of_texts), ("image_to_text_", of_images))
            for k in _TOPS
        }
        return figures | {"predictions": self._rows(texts, owners, names, of_texts, of_images)}

    def _read_set(
        self, model: Any, batches: Iterable[Batch]
    ) -> tuple[list[str], list[int], list[str], Tensor]:
        """Every worker's captions, their images' numbers, and those images' names and regions."""
        pairs: list[tuple[str, str]] = []
        encoded: dict[str, Tensor] = {}
        for batch in batches:
            pairs += zip(batch.texts, batch.images, strict=True)
            distinct = enumerate(dict.fromkeys(batch.images))
            if new := {name: row for row, name in distinct if name not in encoded}:
                rows = list(new.values())
                boxes = None if batch.boxes is None else batch.boxes[rows]
                regions = model.image_encoder(batch.features[rows], boxes)
                encoded.update(zip(new, regions, strict=True))

        # An image whose captions two workers share comes twice.
        places = {name: place for place, name in enumerate(self.gather(list(encoded)))}
        regions = self.gather(torch.stack([*encoded.values()]) if encoded else [])
        numbers, pairs = {name: n for n, name in enumerate(places)}, self.gather(pairs)
        texts, owners = [text for text, _ in pairs], [numbers[name] for _, name in pairs]
        return texts, owners, list(places), regions[list(places.values())].float()

    def _rows(
        self,
        texts: list[str],
        owners: list[int],
        names: list[str],
        of_texts: Ranking,
        of_images: Ranking,
    ) -> Iterator[dict[str, Any]]:
        captions = defaultdict(list)
        for text, owner in zip(texts, owners, strict=True):
            captions[owner].append(text)
        rows = partial(_query_rows, count=self.matches)
        yield from rows("text_to_image", texts, [[names[n]] for n in owners], names, of_texts)
        yield from rows("image_to_text", names, list(captions.values()), texts, of_images)

    def _context(self) -> models.Context:
        return models.Context(self.width, self.layers, self.dropout)

    def _checked(self, found: Any, split: str) -> Pairs:
        pairs = found
        if not isinstance(found, Pairs):
            cut = self.image_size, self.grid, self.jitter if split == "train" else 0
            pairs = patches.from_listing(found, self.text_column, *cut)
        features, boxes = pairs.read(0)
        if split == "train" and not self._learned:
            self._learned = {"feature width": features.shape[1], "boxes": boxes is not None}
            if self.model_name == SMALL:
                vocabulary = learn_vocabulary(pairs.texts, self.vocabulary_size, lowercase=True)
                self._learned["vocabulary"] = vocabulary
        if features.shape[1] != self.feature_width:
            raise raytrain.InputError(
                f"{pairs.path} gives {features.shape[1]} features for each region, but the "
                f"training split gave {self.feature_width}. Make both in the same way."
            )
        if boxes is None and self.learned["boxes"]:
            raise raytrain.InputError(
                f"{pairs.path} has no file of boxes beside it, but the training split has one. "
                "Give boxes to every split, or to none."
            )
        if not self.max_length:
            self._check_lengths(pairs)
        return pairs

    def _check_lengths(self, pairs: Pairs) -> None:
        limit = self.tokenizer.model_max_length
        for index, text in enumerate(pairs.texts):
            if 2 * len(text.encode()) < limit:  # too short to be worth tokenizing
                continue
            if (count := len(self.tokenizer(text, verbose=False)["input_ids"])) > limit:
                raise raytrain.InputError(
                    f"{pairs.place(index)} has a caption of {count} tokens, and the limit is "
                    f"{limit}. Shorten it, or set task.max_length={limit} to drop such ends."
                )


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogateescape")) >> 1  # fits an int64


def _query_rows(
    direction: str,
    queries: Sequence[str],
    truths: Sequence[list[str]],
    answers: Sequence[str],
    ranking: Ranking,
    count: int,
) -> Iterator[dict[str, Any]]:
    columns = zip(queries, truths, *(column.tolist() for column in ranking), strict=True)
    for index, (query, truth, place, scores, matches) in enumerate(columns):
        scored = [score for score in scores[:count] if math.isfinite(score)]
        yield {
            "index": index,
            "direction": direction,
            "query": query,
            "truth": truth,
            "rank": int(place) if math.isfinite(place) else None,
            "matches": [answers[match] for match in matches[: len(scored)]],
            "scores": scored,
        }
