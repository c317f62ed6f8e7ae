"""Ending a run early, from its metrics alone."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from raytrain.config import Config
from raytrain.engine.evaluation import Scores, best_of
from raytrain.engine.worker.group import Group
from raytrain.recipe.parcels import Parcel
from raytrain.store.manifests import Manifest
from raytrain.watching import Evaluation


class Stopping:
    """Every rank has the same scores, so only the answer of a user's rule has to be shared."""

    def __init__(
        self, config: Config, group: Group, rules: Sequence[Parcel], resumed: Manifest | None
    ) -> None:
        self._config, self._group, self._has_rules = config, group, bool(rules)
        self._rules = [] if group.rank else [rule.open() for rule in rules]
        saved = resumed or {}
        self.reason: str | None = saved.get("stopped")
        self._to_beat, self._stale = saved.get("plateau", (None, 0))

    def summary(self) -> dict[str, Any]:
        """Its part of a manifest."""
        return {"stopped": self.reason, "plateau": [self._to_beat, self._stale]}

    def consider(self, step: int, scores: Scores, metrics: Mapping[str, float]) -> None:
        config = self._config
        if config.metric not in scores.get(None, {}):  # it is a figure, and not due
            return
        _, score = best_of(scores, config) or (None, math.nan)
        gain = math.inf if self._to_beat is None else config.sign * (self._to_beat - score)
        if math.isfinite(score) and gain > config.min_improvement:
            self._to_beat, self._stale = score, 0
        elif step > (config.warmup_steps or 0):
            self._stale += 1
        if step == config.steps:
            return
        if config.patience and self._stale >= config.patience:
            self.reason = f"{config.metric} has not improved in {self._stale} evaluation(s)"
        elif self._has_rules:
            evaluation = Evaluation(step, dict(metrics), score, self._stale)
            names = (type(rule).__name__ for rule in self._rules if rule.should_stop(evaluation))
            if name := self._group.share(next(names, None)):
                self.reason = f"{name} said so"
