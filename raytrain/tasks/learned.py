"""Keeping with a run what its training split decided, such as a vocabulary."""

from pathlib import Path
from typing import Any

import torch

import raytrain


class LearnsFromData(raytrain.Task):
    """`dataset("train")` fills `_learned`, unless a stored run's state has done so."""

    constant_state = True

    def __init__(self, data: str | Path) -> None:
        self.data = data
        self._learned: dict[str, Any] = {}

    @property
    def learned(self) -> dict[str, Any]:
        """The training split is read only if no state has been loaded."""
        if not self._learned:
            self.dataset("train")
        return self._learned

    def state_dict(self) -> dict[str, Any]:
        return dict(self._learned)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        known = self._learned
        changed = [key for key in known | state if not _same(known.get(key), state.get(key))]
        if known and state and changed:
            raise raytrain.InputError(
                f"The training split in {self.data} no longer gives the {' and '.join(changed)} "
                "that this run was trained with. Put the data back, or choose another name."
            )
        self._learned = dict(state) or known


def _same(first: Any, second: Any) -> bool:
    tensors = torch.is_tensor(first) and torch.is_tensor(second)
    return torch.equal(first, second) if tensors else first == second
