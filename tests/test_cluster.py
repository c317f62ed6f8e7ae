"""A stock cluster of several nodes, reached through RAY_ADDRESS and `ray job submit`."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from conftest import TESTS
from test_search import rows
from toys import Slow, notes, wait_for

import raytrain


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Nodes:
    """`ray start` processes with a home, a token and a temporary folder of their own."""

    def __init__(self, home):
        self.home, self.processes = home, []
        self.address, self.dashboard = f"127.0.0.1:{free_port()}", free_port()
        self.scratch = tempfile.mkdtemp(prefix="ray")  # short, since it will hold sockets
        # With this file, a head asks no cloud metadata address.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY")} | {
            "HOME": str(home),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_TMPDIR": self.scratch,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{self.dashboard}/nowhere",
            "RAY_health_check_period_ms": "500",
        }

    def start(self, *options):
        log = self.home / f"node{len(self.processes)}.log"
        with log.open("w") as file:
            self.processes.append(
                subprocess.Popen(
                    ["ray", "start", "--block", "--object-store-memory=100000000", *options],
                    env=self.environment | {"PYTHONUNBUFFERED": "1"},
                    stdout=file,
                    stderr=file,
                )
            )
        wait_for(lambda: "--block" in log.read_text() or self.processes[-1].poll())
        assert self.processes[-1].poll() is None, log.read_text()
        return self.processes[-1]

    def add(self):
        # Ray lets a node join only with this. Its address is still the one that reaches the head.
        self.environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
        own_folder = f"--temp-dir={self.scratch}/{len(self.processes)}"
        return self.start(f"--address={self.address}", "--num-cpus=1", own_folder)

    def kill(self, node):
        import psutil

        if node.poll() is None:
            for process in [*psutil.Process(node.pid).children(recursive=True), node]:
                try:
                    process.kill()
                except psutil.NoSuchProcess:
                    continue
            node.wait()


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """A head with no CPUs, and one node with one."""
    nodes = Nodes(tmp_path_factory.mktemp("home"))
    try:
        port = nodes.address.partition(":")[2]
        options = (f"--port={port}", f"--dashboard-port={nodes.dashboard}", "--num-cpus=0")
        nodes.start(
            "--head",
            *options,
            "--dashboard-agent-listen-port=0",
            f"--ray-client-server-port={free_port()}",
        )
        nodes.add()
        yield nodes
    finally:
        for node in reversed(nodes.processes):
            nodes.kill(node)
        shutil.rmtree(nodes.scratch, ignore_errors=True)


def test_a_submitted_job_finds_its_files_and_its_results_last(nodes, tmp_path):
    shutil.copy(TESTS / "toys.py", tmp_path)
    (tmp_path / "data.txt").write_text("24")
    (tmp_path / "mine.py").write_text(
        "import toys\n"
        "class Mine(toys.Regression):\n"
        "    def setup(self):\n"
        "        self.examples = int(open('data.txt').read())\n"
    )

    def submit(*words):
        address = f"--address=http://127.0.0.1:{nodes.dashboard}"
        command = ["ray", "job", "submit", address, f"--working-dir={tmp_path}", "--", "raytrain"]
        return subprocess.run(
            [*command, *words], env=nodes.environment, capture_output=True, text=True
        )

    done = submit(
        "tune", "mine:Mine", "epochs=2", "batch_size=4", "trials=3", "storage=out", "name=a"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    sweep = raytrain.load(nodes.home / "ray_results/out/a")
    assert sweep.best.step == 12
    assert f"Weights: {sweep.best.weights_path}" in done.stdout

    done = submit("fit", "mine.py:Mine", "workers=2")
    assert done.returncode != 0
    assert "workers=2 does not fit. The cluster has 1 CPUs" in done.stdout


def test_a_sweep_grows_with_the_cluster_and_survives_a_lost_node(nodes, command, tune):
    folder = command.folder
    command.environment = nodes.environment | {
        "RAY_ADDRESS": nodes.address,
        "PYTHONPATH": str(TESTS),
    }
    settings = {"trials": 3, "steps": 2000, "checkpoint_every": 20, "scheduler": "none"}
    words = [f"{key}={value}" for key, value in settings.items()]
    (folder / "brake").touch()
    process = command.start("tune", "toys:Slow", *words, "storage=runs", "name=sweep")
    try:
        first = wait_for(lambda: notes(folder / "notes"))[0][2]
        added = nodes.add()
        wait_for(
            lambda: any(pid != first and step > 25 for _, step, pid in notes(folder / "notes"))
        )
        nodes.kill(added)
        (folder / "brake").unlink()
        _, err = process.communicate()
    finally:
        process.kill()
    assert process.returncode == 0, err
    sweep = raytrain.load(folder / "runs/sweep")
    assert rows(sweep) == rows(tune(Slow(notes=os.devnull), **settings))
    assert "Continuing from step" in Path(sweep.run(1).path, "log.txt").read_text()


def test_a_sweep_ends_cleanly_while_a_group_still_waits_for_resources(nodes, command):
    nodes.add()
    command.environment = nodes.environment | {"RAY_ADDRESS": nodes.address}
    hold_one_cpu = (
        "import ray, time; ray.init(); ray.get(ray.util.placement_group([{'CPU': 1}]).ready());"
        "open('held', 'w'); time.sleep(300)"
    )
    holder = command.start(program=("-c", hold_one_cpu))
    try:
        wait_for((command.folder / "held").exists)
        done = command("tune", "digits", "steps=5", "trials=2", "storage=runs", "name=sweep")
    finally:
        holder.kill()
    assert done.returncode == 0, done.stderr
    assert "2 at a time" in done.stderr
    assert (command.folder / "runs/sweep/best.toml").exists()
