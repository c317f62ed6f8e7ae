"""How many workers, with how many CPUs and GPUs each, and how many groups of them fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from raytrain.config import Config
from raytrain.errors import InputError

_MOST_CPUS_PER_GPU = 8


@dataclass(frozen=True)
class Capacity:
    nodes: list[dict[str, float]]
    """The resources of each node that is up."""
    limits: dict[str, float] | None = None
    """The totals that an autoscaler may grow the cluster to."""
    node_types: Sequence[dict[str, float]] = ()
    """Those that it may start."""
    embedded: bool = False

    def total(self, resource: str) -> float:
        return sum(node.get(resource, 0) for node in self.nodes)

    def workers_that_fit(self, needs: dict[str, float]) -> int:
        """Now, or once the cluster has grown."""
        now = sum(fitting_on(node, needs) for node in self.nodes)
        # The limits list only what the node types declare, which may leave accelerator types out.
        grown = {name: amount for name, amount in needs.items() if name in ("CPU", "GPU")}
        return max(now, fitting_on(self.limits, grown)) if self.limits else now


def fitting_on(node: dict[str, float], needs: dict[str, float]) -> int:
    def count(name: str, amount: float) -> int:
        if name == "GPU":  # a fraction cannot straddle two devices
            return int(node.get(name, 0)) * math.floor(1 / amount + 1e-9)
        return math.floor(node.get(name, 0) / amount + 1e-9)

    return min(count(name, amount) for name, amount in needs.items())


def worker_needs(config: Config) -> dict[str, float]:
    needs = {"CPU": config.cpus_per_worker or 1.0, "GPU": config.gpus_per_worker or 0.0}
    if config.gpu_type:
        needs[f"accelerator_type:{config.gpu_type}"] = 0.001
    return {name: amount for name, amount in needs.items() if amount}


def worker_range(config: Config) -> tuple[int, int]:
    workers = config.workers or 1
    return workers if isinstance(workers, tuple) else (workers, workers)


def place(config: Config, capacity: Capacity, sweep: bool) -> Config:
    """Fill in the workers and their resources. Raises if the cluster can never hold them."""
    gpus = config.gpus_per_worker
    if gpus is None:
        # GPU nodes that are scaled to zero count, so that a CPU head never stands in for them.
        has_gpus = capacity.total("GPU") or (capacity.limits or {}).get("GPU") or config.gpu_type
        gpus = 1.0 if has_gpus else 0.0
    config = config.replace(gpus_per_worker=gpus)
    if config.cpus_per_worker is None:
        config = config.replace(cpus_per_worker=_usual_cpus(config, capacity, sweep))
    needs = worker_needs(config)
    if config.workers is None:
        up = sum(fitting_on(node, needs) for node in capacity.nodes)
        every_gpu = gpus == 1 and not sweep and not config.graphed
        config = config.replace(workers=max(1, up) if every_gpu else 1)

    wanted, room = worker_range(config)[0], capacity.workers_that_fit(needs)
    if wanted > room:
        where = "This machine" if capacity.embedded else "The cluster"
        each = " and ".join(f"{amount:g} {name}" for name, amount in needs.items())
        lacks_gpu = gpus and not capacity.total("GPU")
        fix = "Set gpus_per_worker=0" if lacks_gpu else "Lower workers or cpus_per_worker"
        raise InputError(
            f"workers={wanted} does not fit. {where} has {capacity.total('CPU'):g} CPUs and "
            f"{capacity.total('GPU'):g} GPUs: room for {room} with {each} each. {fix}, or "
            f"{'use a cluster' if capacity.embedded else 'add nodes'}."
        )
    least, most = worker_range(config)
    # A sweep follows the cluster with the number of its groups, and a machine does not change.
    most = least if sweep else min(most, room) if capacity.embedded else most
    micro_batches = math.ceil(config.batch_size / (config.micro_batch_size or 1))
    most = max(least, min(most, micro_batches))
    return config.replace(workers=most if capacity.embedded or least == most else (least, most))


def _usual_cpus(config: Config, capacity: Capacity, sweep: bool) -> float:
    if gpus := config.gpus_per_worker:
        kinds = [*capacity.nodes, *(kind for kind in capacity.node_types if "CPU" in kind)]
        ratios = [node.get("CPU", 0) / node["GPU"] for node in kinds if node.get("GPU")]
        per_gpu = min([*ratios, _MOST_CPUS_PER_GPU + 1]) if ratios else 1
        # One CPU for each GPU stays free for whatever else runs on the node.
        return _round_down((per_gpu - 1 if per_gpu >= 2 else per_gpu) * gpus) or 0.01
    if not capacity.embedded:
        return 1.0
    share = max(0.5, _round_down(capacity.total("CPU") / worker_range(config)[1]))
    return min(1.0, share) if sweep else share


def _round_down(cpus: float) -> float:
    return float(math.floor(cpus)) if cpus >= 1 else math.floor(cpus * 100) / 100


def groups_that_fit(config: Config, capacity: Capacity) -> int:
    return max(1, capacity.workers_that_fit(worker_needs(config)) // worker_range(config)[0])
