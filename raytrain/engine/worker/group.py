"""The workers of one run, as one of them sees the others."""

from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

from raytrain.engine.nested import concatenate_padded
from raytrain.engine.worker.pulse import Pulse


@dataclass(frozen=True)
class Group:
    """Gradients and buffers go over the default process group, which is NCCL on GPUs.

    Everything else goes over `control`, a gloo group whose timeout is long enough for one rank to
    wait while another downloads, evaluates or saves.
    """

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    control: Any = None
    pulse: Pulse = field(default_factory=Pulse)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order."""
        if self.size == 1:
            return [value]
        pickles: list[Any] = [None] * self.size
        # cloudpickle, because the value's class may come from a script or a notebook.
        dist.all_gather_object(pickles, cloudpickle.dumps(value), group=self.control)
        return [cloudpickle.loads(pickle) for pickle in pickles]

    def share(self, value: Any) -> Any:
        """Rank 0's value."""
        if self.size == 1:
            return value
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self.control)
        return box[0]

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(group=self.control)

    def concatenate(self, items: Any) -> Any:
        """Every rank's list or tensor, joined. A rank with nothing to add may give `[]`."""
        shares = self.gather(items.cpu() if isinstance(items, torch.Tensor) else list(items))
        filled = [share for share in shares if len(share)]
        if filled and all(isinstance(share, torch.Tensor) for share in filled):
            return concatenate_padded(filled).to(self.device)
        return [item for share in filled for item in share]
