"""Attaching to the user's Ray cluster, or starting a private one for the length of a call."""

import contextlib
import logging
import os
import secrets
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ray

from raytrain.config import Config
from raytrain.errors import RaytrainError
from raytrain.runtime import private
from raytrain.runtime.resources import Capacity, place

# Read by the driver and by the processes that Ray Train and Tune start for it.
_ALWAYS = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # relative paths keep their meaning
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",  # a report waits for a poll, by default for 2 s
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # a trial that fails has no metrics
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # it would end an interrupted sweep as if it had finished
}
_EMBEDDED = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this binds Ray to loopback
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",  # there is no dashboard to show them
}


def will_embed() -> bool:
    """`ray job submit` sets RAY_ADDRESS too."""
    return not ray.is_initialized() and os.environ.get("RAY_ADDRESS", "local") in ("local", "")


def machine_capacity() -> Capacity:
    """What an embedded Ray will have."""
    import torch

    cpus = private.machine_cpus() or os.cpu_count() or 1
    return Capacity([{"CPU": cpus, "GPU": torch.cuda.device_count()}], embedded=True)


def cluster_capacity() -> Capacity:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return Capacity(nodes, limits=private.autoscaling_limits())


@contextlib.contextmanager
def placed(config: Config, sweep: bool) -> Iterator[tuple[Config, Capacity]]:
    """Connect, and fill in the workers. What does not fit this machine fails before Ray starts."""
    if will_embed():
        capacity = machine_capacity()
        config = place(config, capacity, sweep)
        with connected():
            yield config, capacity
    else:
        with connected():
            capacity = cluster_capacity()
            yield place(config, capacity, sweep), capacity


@contextlib.contextmanager
def connected() -> Iterator[None]:
    """Ray is initialized inside the block. Afterwards it is as it was before."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_environment({k: os.environ.get(k, v) for k, v in _ALWAYS.items()}))
        stack.enter_context(_quiet_loggers())
        if not ray.is_initialized():
            if threading.current_thread() is threading.main_thread():  # ray.init replaces it
                stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            if will_embed():
                stack.enter_context(_embedded())
            else:
                stack.callback(ray.shutdown)
                _attach()
        yield


def _attach() -> None:
    address = os.environ["RAY_ADDRESS"]
    if address.startswith("ray://"):
        raise RaytrainError(
            f"RAY_ADDRESS={address} is a Ray Client address, over which Ray Train does not run. "
            "Use `ray job submit`, or run on a node of the cluster with RAY_ADDRESS=auto."
        )
    try:
        # A dashboard's address, as `ray job submit` takes it, is no way in for a driver.
        with _environment({"RAY_ADDRESS": "auto"} if address.startswith("http") else {}):
            ray.init(logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise RaytrainError(
            f"Cannot attach to the Ray cluster at RAY_ADDRESS={address}: {error}\n"
            "Unset RAY_ADDRESS to run on this machine alone."
        ) from None


@contextlib.contextmanager
def _embedded() -> Iterator[None]:
    machine = machine_capacity().nodes[0]
    with contextlib.ExitStack() as stack:
        # Its own token: nothing is written to ~/.ray, and other users of the machine stay out.
        stack.callback(private.forget_token)
        stack.enter_context(_environment(_EMBEDDED | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}))
        private.forget_token()
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="raytrain-"))
        stack.callback(ray.shutdown, wait_for_processes=True)
        with private.lean_start() as no_server, _decoy_home(None if no_server else home) as options:
            ray.init(
                address="local",
                num_cpus=int(machine["CPU"]),
                num_gpus=int(machine["GPU"]),
                include_dashboard=False,
                logging_level=logging.ERROR,
                **options,
            )
        yield


@contextlib.contextmanager
def _decoy_home(folder: str | None) -> Iterator[dict[str, Any]]:
    """Ray's API server asks cloud metadata addresses where it is, unless its home has this file."""
    if folder is None:
        yield {}
        return
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    real_home = {"HOME": str(Path.home())}
    with _environment({"HOME": folder, "PYTHONUSERBASE": site.getuserbase()}):
        yield {"runtime_env": {"env_vars": real_home}}


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _quiet_loggers() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, ("ray", "ray.train", "ray.tune")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
