"""A user's own Ray Tune searcher in place of the default proposals."""

import contextlib
from collections.abc import Sequence
from typing import Any

from ray import tune
from ray.tune.search import Searcher

from raytrain.config import Config, with_settings
from raytrain.errors import InputError
from raytrain.search.axes import Axis, Choice, Range, Sampled
from raytrain.search.space import Space
from raytrain.settings_input import flatten_task
from raytrain.store.trials import CONCLUDED, Trial


class SearcherProposer:
    def __init__(self, searcher: Any, space: Space, config: Config) -> None:
        if not isinstance(searcher, Searcher):
            raise InputError(
                f"searcher must be a ray.tune.search.Searcher, not {type(searcher).__name__}."
            )
        self._searcher, self._config = searcher, config
        self._open: list[Trial] = []
        domains = {name: _domain(axis) for name, axis in space.axes.items()}
        # A searcher that was given a space of its own declines this one.
        searcher.set_search_properties("score", "max" if config.maximize else "min", domains)

    def remember(self, trials: Sequence[Trial]) -> None:
        for trial in trials:
            if trial.status in CONCLUDED and trial.score is not None:
                # Not every searcher can be told of points that it did not ask for.
                with contextlib.suppress(NotImplementedError, ValueError):
                    self._searcher.add_evaluated_point(trial.settings, trial.score)

    def wave(self, numbers: range, earlier: Sequence[Trial]) -> list[Trial]:
        for trial in [trial for trial in self._open if trial.status in CONCLUDED]:
            self._open.remove(trial)
            usable = trial.status in ("stopped", "finished") and trial.score is not None
            result = {self._searcher.metric or "score": trial.score} if usable else None
            self._searcher.on_trial_complete(str(trial.number), result, error=not usable)
        trials = []
        for number in numbers:
            suggestion: Any = self._searcher.suggest(str(number))
            if suggestion is None or suggestion == Searcher.FINISHED:
                break
            settings = {
                name: value.item() if hasattr(value, "dtype") else value
                for name, value in flatten_task(suggestion).items()
            }
            with_settings(self._config, settings)
            trials.append(Trial(number, settings))
        self._open += trials
        return trials


def _domain(axis: Axis) -> Any:
    """Tune has no log scale that includes 0, so such an axis loses its 0."""
    if isinstance(axis, Choice):
        return tune.choice(list(axis.values))
    if isinstance(axis, Sampled):
        return axis.domain
    assert isinstance(axis, Range)
    if axis.integer:
        return (tune.lograndint if axis.log else tune.randint)(int(axis.low), int(axis.high) + 1)
    return (tune.loguniform if axis.log else tune.uniform)(axis.low, axis.high)
