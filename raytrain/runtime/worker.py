"""What every Ray Train worker does before and around its work."""

import contextlib
import gc
import os
import socket
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import ray

from raytrain.config import Config
from raytrain.engine.worker.pulse import Pulse
from raytrain.errors import InputError
from raytrain.places import in_job_folder
from raytrain.runtime.heartbeat import Line, beating
from raytrain.store.folder import Folder

if TYPE_CHECKING:
    from torch.distributed import Store

    from raytrain.engine.worker.group import Group

# A warm group's other ranks wait this long for rank 0 to be given a trial.
_CONTROL_TIMEOUT = timedelta(days=30)


@dataclass(frozen=True)
class Origin:
    """The driver's surroundings, which a worker takes on where its node has them."""

    storage: str
    record: str
    """A file that the driver has written in `storage`."""
    # The workers of a submitted job start in their own node's copy of its files.
    directory: str = field(default_factory=lambda: "" if in_job_folder() else os.getcwd())
    import_path: list[str] = field(default_factory=lambda: [os.path.abspath(p) for p in sys.path])

    def adopt(self) -> None:
        if os.path.isdir(self.directory):
            os.chdir(self.directory)
        sys.path += [p for p in self.import_path if p not in sys.path and os.path.isdir(p)]
        if not (folder := Folder(self.storage)).exists(self.record):
            raise InputError(
                f"The worker on {socket.gethostname()} cannot see {folder}. Every node must reach "
                "the storage: set storage to a shared folder, or a URI such as s3://bucket/runs."
            )


@contextlib.contextmanager
def joined_group(origin: Origin, line: Line, config: Config) -> Iterator["Group"]:
    from ray.train import get_context

    context = get_context()
    with beating(line, context.get_world_rank(), context.get_world_size()) as pulse:
        yield _join(origin, config, pulse)


def _join(origin: Origin, config: Config, pulse: Pulse) -> "Group":
    """Load torch and meet the other ranks."""
    # The collector would walk torch's million objects while they load, and in every later pass.
    gc.disable()
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # DDP's advice on options that we set
    # Matrix products then round alike on any number of threads, as a trial and its `fit` may have.
    os.environ.setdefault("MKL_CBWR", "AUTO,STRICT")
    import torch
    import torch.distributed as dist
    from ray.train import get_context
    from ray.train.torch import get_device

    import raytrain.engine.loop  # noqa: F401
    from raytrain.engine.worker.group import Group

    context = get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    if size > 1:
        import torch._dynamo  # DDP loads it
    gc.freeze()
    gc.enable()

    origin.adopt()
    os.environ.update(
        RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(context.get_local_rank())
    )
    device = get_device() if ray.get_gpu_ids() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)

    if size > 1 and hasattr(os, "SCHED_BATCH"):
        # When gloo's threads may preempt each other on waking, a collective on a node with no idle
        # core takes milliseconds. They inherit this policy, under which they may not.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    backend = "nccl" if device.type == "cuda" else "gloo"
    # Only a backstop: the tower ends a hung group much sooner, and can name the worker.
    timeout = timedelta(seconds=2 * max(3600, config.hang_seconds or 0))
    store = _meeting_place(rank, size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    control = dist.new_group(backend="gloo", timeout=_CONTROL_TIMEOUT) if size > 1 else None
    return Group(device, rank, size, context.get_local_rank(), control, pulse)


def _meeting_place(rank: int, size: int) -> "Store":
    import torch.distributed as dist
    from ray.train.collective import broadcast_from_rank_zero as share

    if size == 1:
        return dist.HashStore()
    host: Any = share(ray.util.get_node_ip_address())
    if host in ("127.0.0.1", "::1"):
        # One machine needs no socket, and torch's would ask a name server about its own address.
        context = ray.get_runtime_context()
        path = os.path.join(context.get_temp_dir(), context.get_session_name(), uuid.uuid4().hex)
        return dist.FileStore(share(path), size)
    if rank != 0:
        return dist.TCPStore(host, share(None), size, False)
    # Bound here, because torch would listen on every interface.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    port = listener.getsockname()[1]
    share(port)
    return dist.TCPStore(
        host, port, size, True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
