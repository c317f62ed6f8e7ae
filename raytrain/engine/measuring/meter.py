"""The training metrics between two logs."""

import math
from typing import Any

from raytrain.engine.learning.losses import Terms, WeightedMeans, to_floats, to_host
from raytrain.engine.learning.step import Outcome
from raytrain.engine.worker.group import Group


class Meter:
    """Steps wait on the device until `collect`.

    They are then added in the order of steps and micro-batches, so a figure depends neither on
    when it was collected nor on which rank computed what.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._waiting: list[tuple[Outcome, float | None]] = []
        self._window = WeightedMeans()
        self._epochs: float | None = None
        self._epoch: WeightedMeans | None = WeightedMeans()
        self.skipped = 0
        self.non_finite_in_a_row = 0
        self.unreached_in_a_row = 0

    def add(self, outcome: Outcome, epochs: float | None) -> None:
        self._waiting.append((outcome, epochs))

    def collect(self, first_step: int) -> dict[int, dict[str, float]]:
        """Read the waiting steps from the device and from the other ranks.

        Returns the metrics of each epoch that ended, by the steps done then.
        """
        waiting, self._waiting = self._waiting, []
        outcomes = [outcome for outcome, _ in waiting]
        addresses = [(i, number) for i, o in enumerate(outcomes) for number, _ in o.terms]
        own = to_host([terms for outcome in outcomes for _, terms in outcome.terms])
        by_step: list[list[Terms]] = [[] for _ in outcomes]
        shares = self._group.gather(dict(zip(addresses, own, strict=True)))
        for (index, _), terms in sorted(item for share in shares for item in share.items()):
            by_step[index].append(terms)

        norms = to_floats([math.nan if o.norm is None else o.norm for o in outcomes])
        ended = {}
        for index, (outcome, epochs) in enumerate(waiting):
            self._count(by_step[index], norms[index], reached=outcome.norm is not None)
            place_known = self._epochs is not None or self._epoch is not None
            if place_known and int(epochs or 0) > int(self._epochs or 0):
                if self._epoch and self._epoch.sums:
                    loss = self._epoch.means()["loss"]
                    ended[first_step + index + 1] = {"train/epoch_loss": loss}
                self._epoch = WeightedMeans()
            self._epochs = epochs
        return ended

    def _count(self, terms: list[Terms], norm: float, reached: bool) -> None:
        if math.isfinite(norm):
            self._window.add([*terms, Terms({"grad_norm": norm}, 1)])
            if self._epoch:
                self._epoch.add(Terms({"loss": t.means["loss"]}, t.weight) for t in terms)
            self.non_finite_in_a_row = self.unreached_in_a_row = 0
            return
        self.skipped += 1
        if not reached or not any(t.weight for t in terms):
            self.unreached_in_a_row += 1
        else:
            self.non_finite_in_a_row += 1

    def means(self) -> dict[str, float]:
        """The means since the last flush. Skipped steps are counted, and left out of them."""
        means = {"loss": math.nan} | self._window.means() | {"skipped": float(self.skipped)}
        if self._epochs is not None:
            means["epoch"] = self._epochs
        return {f"train/{key}": value for key, value in means.items()}

    def flush(self) -> dict[str, float]:
        means, self._window = self.means(), WeightedMeans()
        return means

    def state_dict(self) -> dict[str, Any]:
        return {
            "window": self._window.sums,
            "epochs": self._epochs,
            "epoch": self._epoch and self._epoch.sums,
            "skipped": self.skipped,
            "non_finite_in_a_row": self.non_finite_in_a_row,
            "unreached_in_a_row": self.unreached_in_a_row,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._window = WeightedMeans(state["window"])
        # A checkpoint without these gives no mean for the epoch that it is in the middle of.
        self._epochs, sums = state.get("epochs"), state.get("epoch")
        self._epoch = None if sums is None else WeightedMeans(sums)
        self.skipped = state["skipped"]
        self.non_finite_in_a_row = state["non_finite_in_a_row"]
        self.unreached_in_a_row = state["unreached_in_a_row"]
