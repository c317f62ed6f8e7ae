"""A private Ray for the length of one call: on loopback, silent, and gone afterwards."""

import contextlib
import importlib
import inspect
import logging
import os
import secrets
import signal
import site
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
import ray

from raytrain.engine.worker.interrupts import Interrupts
from raytrain.errors import RaytrainError
from raytrain.runtime import fork_server, private
from raytrain.runtime.resources import Capacity

_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this binds Ray to loopback
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",  # there is no dashboard to show them
}


def machine_capacity() -> Capacity:
    import torch

    cpus = private.machine_cpus() or os.cpu_count() or 1
    return Capacity([{"CPU": cpus, "GPU": torch.cuda.device_count()}], embedded=True)


@contextlib.contextmanager
def embedded_ray(capacity: Capacity, preload: Sequence[str]) -> Iterator[None]:
    """`preload` names the modules that the workers will need."""
    with contextlib.ExitStack() as stack:
        # Ctrl-C between the start of a process and Ray's note of it would leave that behind.
        with Interrupts(signals=[signal.SIGINT], notice=b"Stopping once Ray has started.\n"):
            _start(stack, capacity, preload)
        yield


def _start(stack: contextlib.ExitStack, capacity: Capacity, preload: Sequence[str]) -> None:
    # Its own token: nothing is written to ~/.ray, and other users of the machine stay out.
    stack.callback(private.forget_token)
    stack.enter_context(environment(_ENVIRONMENT | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}))
    private.forget_token()
    scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="raytrain-"))
    launcher = stack.enter_context(_fork_server(scratch, preload))
    for module in preload:  # the driver's own imports, while the fork server does the same
        if module.startswith("ray."):
            importlib.import_module(module)
    stack.callback(ray.shutdown, wait_for_processes=True)
    with (
        _nothing_half_started(),
        private.lean_start(launcher) as no_api_server,
        _decoy_home(None if no_api_server else scratch) as options,
    ):
        ray.init(
            address="local",
            num_cpus=int(capacity.total("CPU")),
            num_gpus=int(capacity.total("GPU")),
            include_dashboard=False,
            logging_level=logging.ERROR,
            **options,
        )


@contextlib.contextmanager
def _nothing_half_started() -> Iterator[None]:
    """If `ray.init` does not return, `ray.shutdown` knows nothing of its processes."""
    before = set(psutil.Process().children())
    try:
        yield
    except BaseException as error:
        for child in set(psutil.Process().children()) - before:
            with contextlib.suppress(psutil.Error):
                if os.path.dirname(inspect.getfile(ray)) in " ".join(child.cmdline()):
                    for process in (child, *child.children(recursive=True)):
                        process.kill()
        if not isinstance(error, Exception):
            raise
        raise RaytrainError(
            f"Ray did not start: {error}\nOn a busy machine, try again. workers=0 needs no Ray."
        ) from None


@contextlib.contextmanager
def _fork_server(scratch: str, preload: Sequence[str]) -> Iterator[str | None]:
    """Yields the script that Ray should start its workers with, or None for its own."""
    path, stock = os.path.join(scratch, "fork"), private.stock_launcher()
    # Forking without exec is only safe on Linux, and a socket's path has a length limit.
    if sys.platform != "linux" or stock is None or len(os.fsencode(path)) > 100:
        yield None
        return
    with socket.create_server(path, family=socket.AF_UNIX, backlog=1024) as listener:
        command = [sys.executable, "-P", fork_server.__file__, "--serve", str(listener.fileno())]
        server = subprocess.Popen(
            [*command, *preload],
            stdin=subprocess.PIPE,  # closes if this process is killed, which ends the server
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    with server, environment(fork_server.client_environment(path, stock)):
        try:
            yield fork_server.__file__
        finally:
            server.kill()


@contextlib.contextmanager
def _decoy_home(folder: str | None) -> Iterator[dict[str, Any]]:
    """Ray's API server asks cloud metadata addresses where it is, unless its home has this file."""
    if folder is None:
        yield {}
        return
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    real_home = {"HOME": str(Path.home())}
    with environment({"HOME": folder, "PYTHONUSERBASE": site.getuserbase()}):
        yield {"runtime_env": {"env_vars": real_home}}


@contextlib.contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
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
