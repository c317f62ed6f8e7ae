"""A stock Ray cluster of several nodes on this machine, which drivers reach as processes."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import psutil

# In a process of its own, since `Cluster` makes its head the one that the process talks to.
ADD_NODES = """
import json, os, sys
from ray.cluster_utils import Cluster
cluster, answers = Cluster(shutdown_at_exit=False), os.fdopen(int(sys.argv[1]), "w")
for line in sys.stdin:
    node = cluster.add_node(dashboard_agent_listen_port=0, **json.loads(line))
    pids = [info.process.pid for infos in node.all_processes.values() for info in infos]
    print(json.dumps([cluster.address, node.node_id, pids]), file=answers, flush=True)
"""


class Node(NamedTuple):
    node_id: str
    processes: list[psutil.Process]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Nodes(contextlib.AbstractContextManager):
    """A head without CPUs. It has a home, a token and a temporary folder of its own."""

    def __init__(self, home, dashboard=False):
        self.home, self.workers, port = Path(home), [], free_port()
        self.dashboard = f"http://127.0.0.1:{port}"
        self._scratch = tempfile.mkdtemp(prefix="ray")  # short, since it will hold sockets
        # With this file, a head asks no cloud metadata address.
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY")} | {
            "HOME": str(home),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(Path(__file__).parent),
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_worker_niceness": "0",  # or other tests would starve them
            "RAY_TMPDIR": self._scratch,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"{self.dashboard}/nowhere",
        }
        ours, theirs = os.pipe()
        self._starter = subprocess.Popen(
            [sys.executable, "-c", ADD_NODES, str(theirs)],
            env=self.environment,
            stdin=subprocess.PIPE,
            pass_fds=[theirs],
            text=True,
        )
        os.close(theirs)
        self._answers = os.fdopen(ours)
        self._head = self._start(num_cpus=0, include_dashboard=dashboard, dashboard_port=port)
        self.for_drivers = self.environment | {"RAY_ADDRESS": self.address}

    def __exit__(self, *exception):
        for node in [*self.workers, self._head]:
            self._end(node)
        self._starter.kill()
        self._starter.communicate()
        self._answers.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def add(self):
        """A node with one CPU."""
        # In a shared folder, each node would replace the others' copy of a job's files.
        folder = tempfile.mkdtemp(prefix="", dir=self._scratch)
        self.workers.append(self._start(num_cpus=1, wait=False, temp_dir=folder))
        return self.workers[-1]

    def resize(self, count):
        while len(self.workers) < count:
            self.add()
        while len(self.workers) > count:
            self.kill(self.workers[-1])

    def kill(self, node):
        """All of its processes at once, with no word to the head."""
        self.workers.remove(node)
        self._end(node)

    def node_of(self, pid):
        parents = psutil.Process(pid).parents()
        return next(node for node in self.workers if set(node.processes) & set(parents))

    def give_notice(self, node):
        words = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=test"]
        words += [f"--address={self.address}", f"--node-id={node.node_id}"]
        command = ["ray", "drain-node", *words, "--deadline-remaining-seconds=600"]
        subprocess.run(command, env=self.environment, check=True, capture_output=True)

    def _start(self, **options):
        print(json.dumps(options), file=self._starter.stdin, flush=True)
        self.address, node_id, pids = json.loads(self._answers.readline())
        return Node(node_id, list(map(psutil.Process, pids)))

    def _end(self, node):
        family = []
        for process in node.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                family += [process, *process.children(recursive=True)]
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
