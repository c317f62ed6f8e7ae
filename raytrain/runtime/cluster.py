"""Attaching to the user's Ray cluster, or starting a private one."""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Iterator

import ray

from raytrain.config import Config
from raytrain.errors import RaytrainError
from raytrain.places import in_job_folder
from raytrain.runtime import private
from raytrain.runtime.embedded import embedded_ray, environment, machine_capacity
from raytrain.runtime.resources import Capacity, place, worker_range

# Read by the driver and by the processes that Ray Train and Tune start for it.
_ENVIRONMENT = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the only one of Tune's reporters that can be silent
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # relative paths keep their meaning
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # the tower does its work
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",  # a report waits for a poll, by default for 2 s
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
    "TORCH_CPP_LOG_LEVEL": "ERROR",  # a fork server loads torch before a worker can set it
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # it would end an interrupted sweep as if it had finished
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # a trial that fails has no metrics
    "TUNE_MAX_PENDING_TRIALS_PG": "4096",  # by default it would start their actors one by one
}
# It asks only for what is free. If someone else was quicker, it counts again, and never gives up.
_ELASTIC = {"RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "10"}


def cluster_capacity() -> Capacity:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return Capacity(nodes, private.autoscaling_limits(), private.node_types())


@contextlib.contextmanager
def placed(config: Config, sweep: bool) -> Iterator[tuple[Config, Capacity]]:
    """Connect to Ray, and fill in the workers. Afterwards Ray is as it was before."""
    with contextlib.ExitStack() as stack:
        wanted = _ENVIRONMENT | (_ELASTIC if isinstance(config.workers, tuple) else {})
        stack.enter_context(environment({k: os.environ.get(k, v) for k, v in wanted.items()}))
        if threading.current_thread() is threading.main_thread():  # ray.init replaces it
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        ours = not ray.is_initialized()
        address = os.environ.get("RAY_ADDRESS") or "local"  # `ray job submit` sets it too
        if address == "local" and ours:
            capacity = machine_capacity()
            # What does not fit fails before Ray starts, but only Ray can name a GPU's type.
            config = place(config.replace(gpu_type=None), capacity, sweep).replace(
                gpu_type=config.gpu_type
            )
            # No worker counts on this CPU, which leaves a task's Ray Data pipeline room to run.
            offered = Capacity([{"CPU": 1}, *capacity.nodes])
            stack.enter_context(embedded_ray(offered, _needed_modules(config, capacity, sweep)))
            if config.gpu_type:
                place(
                    config.replace(gpus_per_worker=config.gpus_per_worker or 1),
                    cluster_capacity(),
                    sweep,
                )
        else:
            if in_job_folder():
                stack.enter_context(_directory_kept())
            if ours:
                stack.callback(ray.shutdown)
                _attach(address)
            capacity = cluster_capacity()
            config = place(config, capacity, sweep)
        if ours:
            from raytrain.runtime.trainer import kill_stragglers

            stack.callback(kill_stragglers)
        stack.enter_context(_quiet_loggers())
        yield config, capacity


def _needed_modules(config: Config, capacity: Capacity, sweep: bool) -> list[str]:
    modules = ["ray.train", "raytrain.runtime.single_run", *(["ray.tune"] if sweep else [])]
    if not capacity.total("GPU"):  # a process that may have touched CUDA must not be forked
        modules += ["ray.train.torch", "raytrain.engine.trials"]
        modules += ["torch._dynamo"] if worker_range(config)[1] > 1 else []  # DDP loads it
    return modules


def _attach(address: str) -> None:
    if address.startswith("ray://"):
        raise RaytrainError(
            f"RAY_ADDRESS={address} is a Ray Client address, over which Ray Train does not run. "
            "Use `ray job submit`, or run on a node of the cluster with RAY_ADDRESS=auto."
        )
    try:
        # A dashboard's address, as `ray job submit` takes it, is no way in for a driver.
        with environment({"RAY_ADDRESS": "auto"} if address.startswith("http") else {}):
            ray.init(logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise RaytrainError(
            f"Cannot attach to the Ray cluster at RAY_ADDRESS={address}: {error}\n"
            "Unset RAY_ADDRESS to run on this machine alone."
        ) from None


@contextlib.contextmanager
def _directory_kept() -> Iterator[None]:
    """A second node on the driver's machine deletes a job's files and unpacks them anew."""
    directory, over = os.getcwd(), threading.Event()

    def keep() -> None:
        last = False
        while not last:
            last = over.wait(0.05)
            try:
                os.getcwd()
            except FileNotFoundError:
                with contextlib.suppress(FileNotFoundError):
                    os.chdir(directory)

    thread = threading.Thread(target=keep, daemon=True, name="raytrain-directory")
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


@contextlib.contextmanager
def _quiet_loggers() -> Iterator[None]:
    import ray.train  # noqa: F401  # it sets its own level on import

    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, ("ray", "ray.train", "ray.tune")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
