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
        if self._learned and state:
            refuse_other_data(self.data, self._learned, state)
        self._learned = dict(state) or self._learned


def refuse_other_data(data: str | Path, learned: dict[str, Any], stored: dict[str, Any]) -> None:
    if changed := [key for key in learned | stored if not _same(learned.get(key), stored.get(key))]:
        raise raytrain.InputError(
            f"The training split in {data} no longer gives the {' and '.join(changed)} that this "
            "run was trained with. Put the data back, or choose another name."
        )


def _same(first: Any, second: Any) -> bool:
    tensors = torch.is_tensor(first) and torch.is_tensor(second)
    return torch.equal(first, second) if tensors else first == second
