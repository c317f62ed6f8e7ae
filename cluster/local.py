"""A small Ray cluster on this machine, for trying jobs, elastic runs and lost nodes.

It listens on loopback only, has a token of its own, and leaves any other Ray alone.
Type `add` or `kill [NODE]` while it runs. Ctrl-C ends everything that it started.
"""

import argparse
import contextlib
import fcntl
import itertools
import os
import secrets
import shlex
import signal
import site
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
START_SECONDS = 180
PROGRAMS = Path(sys.executable).parent
# One switch binds Ray to loopback and also makes `ray start` refuse a second node. This is the
# `ray` command with the switch flipped for that check alone.
RAY = """
import types
from ray.scripts import scripts
constants = vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True}
scripts.ray_constants = types.SimpleNamespace(**constants)
scripts.main()
"""


class ClusterError(Exception):
    pass


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


class Cluster:
    """`ray start` processes. Node 0 is the head, which has no CPUs to train on."""

    def __init__(self, folder: Path, scratch: str, cpus: int):
        self.folder, self.scratch, self.cpus = folder, scratch, cpus
        self.nodes: dict[int, subprocess.Popen] = {}
        self.numbers = itertools.count()
        self.port, self.dashboard_port, self.client_port = free_ports(3)
        self.dashboard = f"http://127.0.0.1:{self.dashboard_port}"
        self.for_clients = {
            "RAY_ADDRESS": f"127.0.0.1:{self.port}",
            "RAY_API_SERVER_ADDRESS": self.dashboard,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this binds Ray to loopback
        }
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
        self.environment = inherited | self.for_clients
        self.environment |= {
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "PATH": f"{PROGRAMS}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            "PYTHONUNBUFFERED": "1",
            "RAY_TMPDIR": scratch,  # or this would become the machine's current cluster
            "RAY_USAGE_STATS_ENABLED": "0",
            # A head reports even that its statistics are off.
            "RAY_USAGE_STATS_REPORT_URL": f"{self.dashboard}/nowhere",
            "RAY_health_check_period_ms": "500",  # a killed node is missed sooner
        }
        del self.environment["RAY_ADDRESS"]

    def start_head(self) -> None:
        # A head asks cloud metadata addresses where it is, unless its home has this file.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        # Jobs inherit that home, and their results belong in the real one.
        results, link = Path.home() / "ray_results", self.folder / "ray_results"
        results.mkdir(exist_ok=True)
        if not os.path.lexists(link):
            link.symlink_to(results)
        self._start(
            {"HOME": str(self.folder), "PYTHONUSERBASE": site.getuserbase()},
            "--head",
            "--num-cpus=0",
            f"--port={self.port}",
            "--dashboard-host=127.0.0.1",
            f"--dashboard-port={self.dashboard_port}",
            f"--ray-client-server-port={self.client_port}",
        )

    def add(self) -> int:
        # In a shared folder, each node would replace the others' copy of a job's files.
        folder = tempfile.mkdtemp(prefix="", dir=self.scratch)
        options = f"--address=127.0.0.1:{self.port}", f"--num-cpus={self.cpus}"
        return self._start({}, *options, f"--temp-dir={folder}")

    def _start(self, environment: dict[str, str], *options: str) -> int:
        number = next(self.numbers)
        log = self.folder / f"node{number}.log"
        command = [sys.executable, "-P", "-c", RAY, "start", "--block", *options]
        command += ["--num-gpus=0"]  # every node would claim the same ones
        command += ["--object-store-memory=100000000", "--dashboard-agent-listen-port=0"]
        command += ["--min-worker-port=0", "--max-worker-port=0"]  # nodes share no range of ports
        with log.open("w") as file:
            self.nodes[number] = node = subprocess.Popen(
                command,
                env=self.environment | environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        deadline = time.monotonic() + START_SECONDS
        while "--block" not in log.read_text():  # the heading of its last message
            if node.poll() is not None or time.monotonic() > deadline:
                self.kill(number)
                raise ClusterError(f"Node {number} did not start:\n{log.read_text()}")
            time.sleep(0.1)
        return number

    def kill(self, number: int) -> None:
        """Without notice, as when a machine is lost."""
        node = self.nodes[number]
        # Workers and jobs leave the node's process group, so they are found as its descendants.
        family = psutil.Process(node.pid).children(recursive=True) if node.poll() is None else []
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(node.pid, signal.SIGKILL)
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        node.wait()
        del self.nodes[number]

    def close(self) -> None:
        for ending in ENDING_SIGNALS:  # a second Ctrl-C must not leave half a cluster
            signal.signal(ending, signal.SIG_IGN)
        for number in list(self.nodes):
            self.kill(number)

    def obey(self, line: str) -> str:
        workers = [number for number in self.nodes if number]
        match line.split():
            case ["add"]:
                return f"Added node {self.add()}."
            case ["kill"] if workers:
                return self.obey(f"kill {workers[-1]}")
            case ["kill", word] if word in map(str, workers):
                self.kill(int(word))
                return f"Killed node {word}."
        return f"Nodes: {', '.join(map(str, workers)) or 'none'}. Type `add` or `kill [NODE]`."


def serve(folder: Path, nodes: int, cpus: int) -> None:
    with contextlib.ExitStack() as stack:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = stack.enter_context((folder / "lock").open("w"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ClusterError(f"A cluster runs in {folder}. Give another --folder.") from None
        # Short, since it will hold sockets.
        scratch = tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True)
        cluster = Cluster(folder, stack.enter_context(scratch), cpus)
        stack.callback(cluster.close)

        settings = folder / "env"
        stack.callback(settings.unlink, missing_ok=True)
        settings.unlink(missing_ok=True)
        settings.touch(mode=0o600, exist_ok=False)
        settings.write_text("".join(f"export {k}={v}\n" for k, v in cluster.for_clients.items()))

        cluster.start_head()
        for _ in range(nodes):
            cluster.add()
        print(f"The cluster is up at {cluster.dashboard}. In another shell:")
        print(f"  source {shlex.quote(str(settings))}")
        print(cluster.obey(""), "Ctrl-C ends the cluster.", flush=True)
        for line in sys.stdin:
            try:
                print(cluster.obey(line), flush=True)
            except ClusterError as error:
                print(error, file=sys.stderr)
        cluster.nodes[0].wait()  # started in the background, it has no input
        raise ClusterError(f"The head has ended: see {folder / 'node0.log'}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2, help="besides the head (default: 2)")
    parser.add_argument("--cpus", type=int, default=1, help="of each node (default: 1)")
    parser.add_argument(
        "--folder",
        default="~/.cache/raytrain/cluster",
        help="the head's home, with the logs and the token (default: %(default)s)",
    )
    options = parser.parse_args()
    folder = Path(options.folder).expanduser().resolve()
    if options.nodes < 0 or options.cpus < 1:
        parser.error("--nodes must be 0 or more, and --cpus 1 or more")
    if folder == Path.home().resolve():
        parser.error("--folder cannot be your home: Ray would take this machine for a cloud head")
    for ending in ENDING_SIGNALS:
        signal.signal(ending, signal.default_int_handler)
    try:
        serve(folder, options.nodes, options.cpus)
    except KeyboardInterrupt:
        pass
    except (ClusterError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
