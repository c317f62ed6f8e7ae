"""Scoring the live weights and each average on every validation example, once."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import nn

from raytrain.config import Config
from raytrain.engine.data.loading import BaseSource
from raytrain.engine.data.sampler import Piece, largest_micro_batch
from raytrain.engine.data.transfer import to_device
from raytrain.engine.data.validation_cache import ValidationCache
from raytrain.engine.learning.averages import Averages
from raytrain.engine.learning.encodings import count_of, read_encoded, whole_batches
from raytrain.engine.learning.flat import Buffers
from raytrain.engine.learning.losses import Terms, WeightedMeans, read_terms, to_host
from raytrain.engine.learning.model import Autocast, eval_mode
from raytrain.engine.nested import map_tensors
from raytrain.engine.task_state import state_kept
from raytrain.engine.workbench import Bench
from raytrain.errors import InputError, did_you_mean
from raytrain.seeds import derive, seed_all
from raytrain.task import ContrastiveTask, defines

Scores = dict[float | None, dict[str, float]]
"""Metrics by decay, with None for the live weights."""
Batches = Iterator[tuple[Piece, Any]]


def best_of(scores: Scores, config: Config) -> tuple[float | None, float] | None:
    """The decay with the best finite deciding metric, and that value. Ties go to the first."""
    values = [(decay, metrics.get(config.metric, math.nan)) for decay, metrics in scores.items()]
    finite = [(decay, value) for decay, value in values if math.isfinite(value)]
    return min(finite, key=lambda pair: config.sign * pair[1], default=None)


def flatten(scores: Scores) -> dict[str, float]:
    return {
        name if decay is None else f"ema_{decay}/{name}": value
        for decay, metrics in scores.items()
        for name, value in metrics.items()
    }


def unknown_metric(config: Config, known: Mapping[str, Any]) -> InputError:
    return InputError(
        f"The deciding metric {config.metric!r} is not one that this task reports."
        f"{did_you_mean(config.metric, known)} Set minimize or maximize to one of: "
        f"{', '.join(sorted(known))}."
    )


class Subject(Protocol):
    """A model in training, or a stored one."""

    model: nn.Module
    buffers: Buffers
    averages: Averages

    @property
    def autocast(self) -> Autocast: ...


class Evaluator:
    def __init__(self, bench: Bench, learner: Subject, config: Config) -> None:
        self._bench, self._task, self._group = bench, bench.task, bench.group
        self._learner, self._config = learner, config
        self._processes = bench.loader_processes(config)
        self._batch_size = largest_micro_batch(config, bench.group.size)
        self._has_figures = defines(bench.task, "evaluate") or defines(bench.task, "metrics")
        self._cache = ValidationCache()

    def run(self, figures: bool = True) -> Scores:
        """The same on every rank. Without `figures`, only what the loss gives."""
        if not self._bench.validation:
            return {}
        self._cache.drop_stale()
        decays = [None, *self._config.decays]
        with eval_mode(self._learner.model):
            scores = {decay: self._measure(decay, self._losses) for decay in decays}
            if self._has_figures and figures:
                live, averages = self._measure(None, self._figures), decays[1:]
                scores[None] |= live
                # Figures may need costly generation: unless they decide, one average is enough.
                if self._config.metric not in live:
                    best = best_of({decay: scores[decay] for decay in averages}, self._config)
                    averages = [best[0]] if best else []
                for decay in averages:
                    scores[decay] |= self._measure(decay, self._figures)
        return scores

    def check_metric(self) -> None:
        """Fail at the start, not at the first evaluation, if the deciding metric never comes."""
        # One batch a worker usually settles it. But a key may come from some batches only, and
        # figures may need a whole set.
        attempts = [(self._losses, True), (self._losses, False)]
        attempts += [(self._figures, False)] if self._has_figures else []
        known: dict[str, float] = {}
        with eval_mode(self._learner.model):
            for measure, glance in attempts:
                known |= self._measure(None, measure, glance)
                if self._config.metric in known:
                    return
        raise unknown_metric(self._config, known)

    def predictions(self) -> dict[str, list[Any]]:
        """Each set's, in its order. Only rank 0 gets any."""
        with eval_mode(self._learner.model), self._weights(None):
            predict = self._predict if defines(self._task, "predict") else self._evaluated_rows
            return {s.name: predict(s, self._load(s, False)) for s in self._bench.validation}

    def previews(self, source: BaseSource, decay: float | None) -> dict[str, Any]:
        """The task's pictures and text for the source's first batch."""
        with eval_mode(self._learner.model), self._weights(decay):
            first = source.first_batch(self._batch_size, self._config.seed)
            ((_, batch),) = self._seeded(source, iter([first]), "preview")
            shown = self._task.preview(self._learner.model, batch)
            if not isinstance(shown, Mapping):
                raise InputError("preview() must return a dict of named strings and images.")
            return map_tensors(_own_host_copy, shown)

    def _measure(
        self,
        decay: float | None,
        measure: Callable[[BaseSource, Batches], dict[str, float]],
        glance: bool = False,
    ) -> dict[str, float]:
        with self._weights(decay):
            sets = {s.name: measure(s, self._load(s, glance)) for s in self._bench.validation}
        metrics = {f"{name}/{key}": value for name, of in sets.items() for key, value in of.items()}
        split = next(iter(sets)).partition("/")[0]
        for key in next(iter(sets.values())):  # val/<key> is the plain mean over named sets
            if all(key in of_set for of_set in sets.values()):
                metrics[f"{split}/{key}"] = sum(of_set[key] for of_set in sets.values()) / len(sets)
        return metrics

    @contextlib.contextmanager
    def _weights(self, decay: float | None) -> Iterator[None]:
        """One average in the model. What the block does to it or to the task is undone."""
        learner = self._learner
        learner.buffers.remember()
        with state_kept(self._task), learner.averages.swapped_in(decay), learner.autocast():
            yield
        learner.buffers.restore()

    def _load(self, source: BaseSource, glance: bool) -> Batches:
        """This rank's batches, or at a glance only the first."""
        pieces, seed = source.share(self._batch_size, self._group), self._config.seed
        if glance:
            return source.batches(pieces[:1], seed)
        processes = max(0, min(self._processes, len(pieces) - 1))
        return self._cache.batches(source, source.batches(pieces, seed, processes), pieces)

    def _seeded(self, source: BaseSource, loaded: Batches, use: str) -> Batches:
        device = self._group.device
        for piece, batch in loaded:
            self._group.pulse.batches += 1
            seed_all(derive(self._config.seed, use, source.name, piece.number), device)
            yield piece, to_device(batch, device)

    def _losses(self, source: BaseSource, loaded: Batches) -> dict[str, float]:
        task, model = self._task, self._learner.model
        batches = self._seeded(source, loaded, "loss")
        if isinstance(task, ContrastiveTask):
            terms = dict(self._contrasted(task, source, batches))
        else:
            terms = {p.number: read_terms(task.loss(model, b), len(p.indices)) for p, b in batches}
        numbered = self._group.concatenate(zip(terms, to_host([*terms.values()]), strict=True))
        means = WeightedMeans()
        means.add(one for _, one in sorted(numbered, key=lambda pair: pair[0]))
        return means.means()

    def _contrasted(
        self, task: ContrastiveTask, source: BaseSource, batches: Batches
    ) -> Iterator[tuple[int, Terms]]:
        model, config, group = self._learner.model, self._config, self._group
        examples = sum(len(piece.indices) for piece in source.share(self._batch_size, group))
        parts = (read_encoded(task.encode(model, b), len(piece.indices)) for piece, b in batches)
        for number, encoded in whole_batches(parts, examples, config.batch_size, group):
            seed_all(derive(config.seed, "contrast", source.name, number), group.device)
            count = count_of(encoded)
            yield number, read_terms(task.contrast(model, encoded), count)

    def _figures(self, source: BaseSource, loaded: Batches) -> dict[str, float]:
        task, group = self._task, self._group
        if defines(task, "evaluate"):
            figures, _ = self._evaluate(source, loaded)
            return group.share(_numbers(figures, "evaluate") if group.rank == 0 else None)
        seed_all(derive(self._config.seed, "figures", source.name), group.device)
        predictions = self._predict(source, loaded)
        seed_all(derive(self._config.seed, "metrics", source.name), group.device)
        return group.share(None if group.rank else _numbers(task.metrics(predictions), "metrics"))

    def _evaluate(self, source: BaseSource, loaded: Batches) -> tuple[Any, Any]:
        """The figures from the task's `evaluate`, and the predictions among them or None."""
        seed_all(derive(self._config.seed, "figures", source.name), self._group.device)
        batches = (batch for _, batch in self._seeded(source, loaded, "predict"))
        output = self._task.evaluate(self._learner.model, batches)
        rows = output.get("predictions") if isinstance(output, Mapping) else None
        if not isinstance(rows, list | Iterator):
            return output, None
        return {name: value for name, value in output.items() if name != "predictions"}, rows

    def _evaluated_rows(self, source: BaseSource, loaded: Batches) -> list[Any]:
        _, rows = self._evaluate(source, loaded)
        if self._group.share(rows is None):
            raise InputError(
                f"{type(self._task).__name__} needs a predict() method for this, or an evaluate() "
                "that returns a list under 'predictions'."
            )
        return [] if self._group.rank else list(rows)

    def _predict(self, source: BaseSource, loaded: Batches) -> list[Any]:
        predict, model = self._task.predict, self._learner.model
        # Copies, because pickling a view would send all of the tensor that it looks into.
        outputs = self._group.concatenate(
            (len(piece.indices), map_tensors(_own_host_copy, predict(model, batch)))
            for piece, batch in self._seeded(source, loaded, "predict")
        )
        if self._group.rank != 0:
            return []
        return [one for count, output in outputs for one in _per_example(output, count)]


def _own_host_copy(tensor: torch.Tensor) -> torch.Tensor:
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype  # NumPy lacks bf16
    return tensor.to("cpu", dtype, copy=True)


def _per_example(output: Any, count: int, where: str = "") -> list[Any]:
    """A list, tensor or array holds one item for each example; a dict or tuple holds columns."""
    if isinstance(output, Mapping):
        columns = (_per_example(v, count, f" under {k!r}") for k, v in output.items())
        return [dict(zip(output, row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(output, tuple):
        return list(zip(*(_per_example(column, count) for column in output), strict=True))
    sized = isinstance(output, list) or getattr(output, "ndim", 0) > 0
    if not sized or len(output) != count:
        found = f"{len(output)} outputs" if sized else f"a single {type(output).__name__}"
        raise InputError(
            f"predict() must give one output for each example, but gave {found} for {count}{where}."
        )
    return list(output)


def _numbers(figures: Any, method: str) -> dict[str, float]:
    try:
        return {str(name): float(value) for name, value in figures.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise InputError(
            f"{method}() must return a dict of single numbers, not {figures!r:.200}."
        ) from None
