"""The training metrics between two logs."""

import math
from typing import Any

from raytrain.engine.group import Group
from raytrain.engine.losses import Terms, WeightedMeans, to_floats, to_host
from raytrain.engine.step import Outcome


class Meter:
    """Steps wait on the device until `collect`.

    They are then added in the order of steps and micro-batches, so a figure depends neither on
    when it was collected nor on which rank computed what.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._waiting: list[Outcome] = []
        self._window = WeightedMeans()
        self.skipped = 0
        self.non_finite_in_a_row = 0
        self.unreached_in_a_row = 0

    def add(self, outcome: Outcome) -> None:
        self._waiting.append(outcome)

    def collect(self) -> None:
        """Read the waiting steps from the device and from the other ranks."""
        outcomes, self._waiting = self._waiting, []
        addresses = [(i, number) for i, o in enumerate(outcomes) for number, _ in o.terms]
        own = to_host([terms for outcome in outcomes for _, terms in outcome.terms])
        by_step: list[list[Terms]] = [[] for _ in outcomes]
        shares = self._group.gather(dict(zip(addresses, own, strict=True)))
        for (index, _), terms in sorted(item for share in shares for item in share.items()):
            by_step[index].append(terms)

        norms = to_floats([math.nan if o.norm is None else o.norm for o in outcomes])
        for outcome, terms_of_step, norm in zip(outcomes, by_step, norms, strict=True):
            if math.isfinite(norm):
                self._window.add([*terms_of_step, Terms({"grad_norm": norm}, 1)])
                self.non_finite_in_a_row = self.unreached_in_a_row = 0
                continue
            self.skipped += 1
            if outcome.norm is None or not any(terms.weight for terms in terms_of_step):
                self.unreached_in_a_row += 1
            else:
                self.non_finite_in_a_row += 1

    def means(self) -> dict[str, float]:
        """The means since the last flush. Skipped steps are counted, and left out of them."""
        means = {"loss": math.nan} | self._window.means() | {"skipped": float(self.skipped)}
        return {f"train/{key}": value for key, value in means.items()}

    def flush(self) -> dict[str, float]:
        means, self._window = self.means(), WeightedMeans()
        return means

    def state_dict(self) -> dict[str, Any]:
        return {
            "window": self._window.sums,
            "skipped": self.skipped,
            "non_finite_in_a_row": self.non_finite_in_a_row,
            "unreached_in_a_row": self.unreached_in_a_row,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._window = WeightedMeans(state["window"])
        self.skipped = state["skipped"]
        self.non_finite_in_a_row = state["non_finite_in_a_row"]
        self.unreached_in_a_row = state["unreached_in_a_row"]
