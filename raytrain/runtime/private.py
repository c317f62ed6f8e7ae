"""Every private name of Ray's that raytrain uses. `tests/test_ray_private.py` watches each.

If a Ray release lacks one, the functions here do nothing, and runs are slower but still right.
"""

import contextlib
import importlib
import json
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import ray

from raytrain.errors import StorageError
from raytrain.store.folder import Folder

CHECKPOINT_LIST = "checkpoint_manager_snapshot.json"
_TRAIN = "ray.train.v2._internal"
NAMES = {
    "start_monitor": "ray._private.node:Node.start_monitor",
    "start_api_server": "ray._private.node:Node.start_api_server",
    "beyond_loopback": "ray._private.ray_constants:ENABLE_RAY_CLUSTER",
    "launcher_name": "ray._private.ray_constants:SETUP_WORKER_FILENAME",
    "launcher": "ray._private.workers.setup_worker:__file__",
    "token_loader": "ray._raylet:AuthenticationTokenLoader",
    "cpu_count": "ray._private.utils:get_num_cpus",
    "limits": "ray._private.state:state.get_max_resources_from_cluster_config",
    "cluster_config": "ray._private.state:state.get_cluster_config",
    "report_logger": f"{_TRAIN}.execution.context:logger",
    "controller": f"{_TRAIN}.execution.controller:TrainController",
    "datasets": f"{_TRAIN}.callbacks:DatasetsCallback",
    "cleaner": f"{_TRAIN}.callbacks.placement_group_callback:PlacementGroupCleanerCallback",
    "group_callback": f"{_TRAIN}.execution.callback:WorkerGroupCallback",
    "fixed_policy": f"{_TRAIN}.execution.scaling_policy:FixedScalingPolicy",
    "elastic_policy": f"{_TRAIN}.execution.scaling_policy:ElasticScalingPolicy",
    "controller_callback": f"{_TRAIN}.execution.callback:ControllerCallback",
    "free": "ray._private.state:available_resources_per_node",
    "draining": "ray._private.state:state.get_draining_nodes",
    "printer": "ray._private.worker:print_worker_logs",
    "forwarded": f"{_TRAIN}.constants:get_env_vars_to_propagate",
}


def lookup(path: str) -> Any:
    """The object at "module:attribute.attribute", or None if this Ray lacks it."""
    module, _, attributes = path.partition(":")
    try:
        found = importlib.import_module(module)
        for attribute in attributes.split("."):
            found = getattr(found, attribute)
    except (ImportError, AttributeError):
        return None
    return found


@contextlib.contextmanager
def _replaced(path: str, value: Any) -> Iterator[bool]:
    if lookup(path) is None:
        yield False
        return
    with mock.patch(path.replace(":", "."), value):
        yield True


def stock_launcher() -> str | None:
    """The script that Ray starts each worker with."""
    return lookup(NAMES["launcher"])


@contextlib.contextmanager
def lean_start(launcher: str | None) -> Iterator[bool]:
    """Around an embedded `ray.init`: start workers with `launcher`, and no cluster services.

    Yields whether the API server, which asks cloud metadata addresses about the machine, is off.
    """
    # Ray joins this name to its own folder, which an absolute path overrides.
    script = NAMES["launcher_name"]
    with (
        _replaced(script, launcher or lookup(script)),
        _replaced(NAMES["start_monitor"], lambda *_, **__: None),
        _replaced(NAMES["start_api_server"], lambda *_, **__: None) as no_server,
        # Ray reads the variable behind this on import, which the user's program may have done.
        _replaced(NAMES["beyond_loopback"], False),
    ):
        yield no_server


def forget_token() -> None:
    """Ray keeps the first token that it reads for the life of the process."""
    if loader := lookup(NAMES["token_loader"]):
        loader.instance().reset_cache()


def machine_cpus() -> int | None:
    """The CPUs that an embedded Ray would find, a container's limit included."""
    count = lookup(NAMES["cpu_count"])
    return max(1, int(count(override_docker_cpu_warning=True))) if count else None


def autoscaling_limits() -> dict[str, float] | None:
    """The most that the cluster can grow to, or None if it has no autoscaler."""
    limits = lookup(NAMES["limits"])
    return limits() if limits else None


def node_types() -> list[dict[str, float]]:
    """The resources of each kind of node that an autoscaler may start."""
    read = lookup(NAMES["cluster_config"])
    config = read() if read else None
    return [dict(g.resources) for g in config.node_group_configs if g.max_count] if config else []


def free_resources() -> dict[str, dict[str, float]]:
    """By node."""
    free = lookup(NAMES["free"])
    return free() if free else {node["NodeID"]: node["Resources"] for node in ray.nodes()}


def draining_nodes() -> set[str]:
    """Those with a preemption notice. Ray's public way costs an actor and a barrier."""
    draining = lookup(NAMES["draining"])
    return set(draining()) if draining else set()


def quiet_reports() -> None:
    """Ray logs every report in full, through a logger that its own log level does not reach."""
    if logger := lookup(NAMES["report_logger"]):
        logger.setLevel(logging.WARNING)


@contextlib.contextmanager
def diverted_output(take: Callable[[dict[str, Any]], bool]) -> Iterator[None]:
    """Offer `take` each batch of lines from Ray's processes. The driver prints those it leaves."""
    stock = lookup(NAMES["printer"])

    def printer(batch: dict[str, Any], *arguments: Any, **options: Any) -> None:
        if not take(batch):
            stock(batch, *arguments, **options)

    with _replaced(NAMES["printer"], printer):
        yield


def drop_pruned_checkpoints(run: Folder) -> None:
    """Take pruned checkpoints off Ray's list, which `ray.train.Result.from_path` insists on."""
    with contextlib.suppress(StorageError, KeyError):
        listed = run.read_json(CHECKPOINT_LIST)
        results = listed["checkpoint_results"]
        kept = [i for i, result in enumerate(results) if run.exists(result["checkpoint_dir_name"])]
        for key in ("checkpoint_results", "checkpoint_report_indices"):
            listed[key] = [listed[key][i] for i in kept]
        run.write(CHECKPOINT_LIST, json.dumps(listed).encode())


def lean_trainer_class(embedded: bool, ask: Callable[..., Any]) -> Any:
    """A `TorchTrainer` that starts fewer actors and can be aborted from another thread.

    It takes the cluster's state from `ask`, which calls the group's `Watch`.
    """
    from ray.train.torch import TorchTrainer

    controller = lookup(NAMES["controller"])
    datasets = lookup(NAMES["datasets"])
    cleaner = lookup(NAMES["cleaner"])
    group_callback = lookup(NAMES["group_callback"])
    fixed_policy = lookup(NAMES["fixed_policy"])
    forwarded = lookup(NAMES["forwarded"])
    elastic_policy = lookup(NAMES["elastic_policy"])
    controller_callback = lookup(NAMES["controller_callback"])
    bases = [group_callback, controller_callback, fixed_policy, elastic_policy]
    if not all([controller, datasets, cleaner, forwarded, *bases]):
        return TorchTrainer

    class Placement(group_callback, controller_callback):  # type: ignore[misc, valid-type]
        def on_controller_start_worker_group(self, **_: Any) -> dict[str, str] | None:
            avoided = ",".join(ask("nodes_to_avoid"))
            return {"ray.io/node-id": f"!in({avoided})"} if avoided else None

        def before_worker_group_start(self, context: Any) -> None:
            ask("placed", [])

        def after_worker_group_start(self, group: Any) -> None:
            ask("placed", [worker.metadata.node_id for worker in group.get_workers()])

    class WatchedElastic(elastic_policy):  # type: ignore[misc, valid-type]
        """Ray's own count is up to 20 s old and includes what others use."""

        def _get_reserved_resources(self) -> dict[str, dict[str, float]]:
            one = self.scaling_config.resources_per_worker
            return dict.fromkeys(map(str, range(ask("room"))), one)

        def make_decision_for_running_worker_group(self, **state: Any) -> Any:
            self._latest_monitor_time = math.inf  # it would resize without a checkpoint
            return super().make_decision_for_running_worker_group(**state)

    class NoDatasets(group_callback):  # type: ignore[misc, valid-type]
        def before_init_train_context(self, workers: list[Any]) -> dict[str, list[None]]:
            return {"dataset_shard_provider": [None] * len(workers)}

    class NoCoordinator(fixed_policy):  # type: ignore[misc, valid-type]
        def after_controller_start(self, train_run_context: Any) -> None:
            pass

        def _maybe_send_resource_request(self) -> None:
            pass

    class LeanTorchTrainer(TorchTrainer):
        _controller: Any = None
        _aborted = False

        def abort(self) -> None:
            self._aborted = True
            if self._controller is not None:
                self._controller.abort.remote()

        def kill(self) -> None:
            if (handle := self._controller) is not None:
                ray.kill(handle)

        def _create_default_callbacks(self) -> list[Any]:
            # The cleaner frees a dead controller's placement group. Ours dies only with the
            # driver, and Ray then frees the job's groups itself.
            stock = super()._create_default_callbacks()
            own = [NoDatasets()] if embedded else [NoDatasets(), Placement()]
            return [*own, *(c for c in stock if not isinstance(c, datasets | cleaner))]

        def _initialize_and_run_controller(self, **arguments: Any) -> Any:
            if embedded and type(arguments["scaling_policy"]) is fixed_policy:
                arguments["scaling_policy"] = NoCoordinator(self.scaling_config)
            elif type(arguments["scaling_policy"]) is elastic_policy:
                arguments["scaling_policy"] = WatchedElastic(self.scaling_config)
            actor = ray.remote(
                num_cpus=0,
                label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
                runtime_env={"env_vars": forwarded()},
            )(controller)
            self._controller = handle = actor.remote(**arguments)
            try:
                if self._aborted:
                    self.abort()
                ray.get(handle.run.remote())
                return ray.get(handle.get_result.remote())
            finally:
                self._controller = None
                if ray.is_initialized():
                    ray.kill(handle)

    return LeanTorchTrainer
