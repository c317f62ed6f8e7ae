"""An elastic run across network namespaces, on S3, whose leading node is cut off and not killed.

`python tests/cut_off.py`, on Linux with iproute2. It is too slow for the suite.
"""

import contextlib
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from s3_server import LOGIN, OFFLINE, S3Server
from toys import Located, assert_close, notes, series, wait_for

import raytrain

HEAD, PORT = "192.0.2.1", 6379
SETTINGS = {"steps": 3000, "batch_size": 12, "micro_batch_size": 2, "ema_decay": 0.9}


def ip(words, inside=()):
    subprocess.run([*inside, "ip", *words.split()], check=True)


class Network(contextlib.AbstractContextManager):
    """This process's namespace has the head and a bridge, and no way out."""

    def __init__(self, folder):
        self.folder, self.namespaces = folder, []
        (folder / "ray_bootstrap_config.yaml").write_text("{}")  # no look-up of cloud metadata
        os.environ.update(OFFLINE | LOGIN)
        os.environ.update(
            HOME=str(folder),
            PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            PYTHONPATH=str(Path(__file__).parent),
            GLOO_SOCKET_IFNAME="eth0",
            RAY_AUTH_TOKEN=secrets.token_hex(16),
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/nowhere",
        )
        for words in ("link set lo up", "link add eth0 type bridge", "link set eth0 up"):
            ip(words)
        ip(f"address add {HEAD}/24 dev eth0")
        self.start(
            (), HEAD, "--head", f"--port={PORT}", "--num-cpus=0", "--include-dashboard=false"
        )

    def __exit__(self, *exception):
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def add(self):
        number = len(self.namespaces)
        holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
        wait_for(lambda: namespace(holder.pid) != namespace("self"))
        self.namespaces.append(namespace(holder.pid))
        inside, address = ("nsenter", f"--target={holder.pid}", "--net"), f"192.0.2.{10 + number}"
        ip(f"link add node{number} master eth0 up type veth peer name eth0 netns {holder.pid}")
        for words in ("link set lo up", "link set eth0 up", f"address add {address}/24 dev eth0"):
            ip(words, inside)
        self.start(inside, address, f"--address={HEAD}:{PORT}", "--num-cpus=1")

    def cut_off(self, pid):
        ip(f"link set node{self.namespaces.index(namespace(pid))} nomaster")

    def start(self, inside, address, *options):
        log = self.folder / f"{address}.log"
        command = [*inside, "ray", "start", "--block", f"--node-ip-address={address}", *options]
        command += ["--object-store-memory=100000000", f"--temp-dir={self.folder}/{address[8:]}"]
        with log.open("w") as file:
            environment = os.environ | {"PYTHONUNBUFFERED": "1"}
            node = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
        wait_for(lambda: "--block" in log.read_text() or node.poll())
        assert node.poll() is None, log.read_text()


def namespace(pid):
    return os.readlink(f"/proc/{pid}/ns/net")


def main(folder, network, server):
    def leader_of(size):
        def trained():
            assert driver.poll() is None
            own = [n for n in notes(folder / "notes") if n["rank"] == 0][-40:]
            return {n["size"] for n in own} == {size} and len(own) == 40 and own

        return wait_for(trained)[0]

    network.add()
    network.add()
    (folder / "brake").touch()
    bucket = server.new_bucket()
    words = [f"{key}={value}" for key, value in (SETTINGS | {"checkpoint_every": 25}).items()]
    words += ["workers=1:3", f"task.folder={folder}", f"storage={server.uri(bucket)}", "name=run"]
    environment = os.environ | {"RAY_ADDRESS": f"{HEAD}:{PORT}"}
    driver = subprocess.Popen(["raytrain", "fit", "toys:Located", *words], env=environment)

    network.cut_off(leader_of(2)["pid"])
    began = time.time()
    leader_of(1)
    first = next(note for note in notes(folder / "notes") if note["size"] == 1)
    network.add()
    network.add()
    leader_of(3)
    (folder / "brake").unlink()
    assert driver.wait() == 0

    run = raytrain.load(server.uri(bucket, "runs/run"))
    fixed = raytrain.fit(Located(), workers=0, storage=folder, **SETTINGS)
    for ema in (None, 0.9):
        assert_close(run.weights("last", ema=ema), fixed.weights("last", ema=ema))
    assert list(dict(series(fixed, "train/loss"))) == [s for s, _ in series(run, "train/loss")]
    log = server.objects(bucket)["runs/run/log.txt"].decode()
    assert re.search(r"(?s)is cut off.*from 2 to 1 workers.* to 3 workers", log), log
    print(
        f"It trained again {first['time'] - began:.0f} s after the cut, and ended as a fixed run."
    )


if __name__ == "__main__":
    if sys.argv[1:] != ["inside"]:
        user = [] if os.geteuid() == 0 else ["--map-root-user"]
        os.execvp("unshare", ["unshare", *user, "--net", sys.executable, __file__, "inside"])
    with (
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as scratch,
        Network(Path(scratch)) as network,
        S3Server(HEAD) as server,
    ):
        main(Path(scratch), network, server)
