"""The private Ray that a call starts when there is no cluster."""

import contextlib
import ipaddress
import json
import os
import signal
import subprocess
import uuid
from pathlib import Path

import numpy as np
import psutil
import pytest
from toys import Slow, assert_same_run, notes, wait_for

import raytrain


@pytest.fixture
def ours(command):
    """Lists every process that descends from this test's commands, however it was re-parented."""
    mark = command.environment["TEST_MARK"] = uuid.uuid4().hex
    known = {}

    def processes():
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == mark:
                    known.update({p.pid: p for p in (process, *process.children(recursive=True))})
        alive = []
        for process in known.values():
            with contextlib.suppress(psutil.Error):
                alive += [process] if process.status() != psutil.STATUS_ZOMBIE else []
        return alive

    yield processes
    for process in processes():
        process.kill()


def test_the_main_job(command):
    done = command("tune", "digits", "steps=400", "storage=runs", "name=sweep")
    assert done.returncode == 0, done.stderr
    sweep = raytrain.load(command.folder / "runs/sweep")
    assert sweep.best.score >= 0.97
    assert f"Best settings: lr={sweep.best.config.lr} " in done.stdout
    # Only our own lines: none of Ray's.
    assert done.stderr == (command.folder / "runs/sweep/log.txt").read_text()
    assert done.stdout.startswith("trial")

    assert command("fit", "runs/sweep/best.toml", "storage=runs", "name=again").returncode == 0
    assert_same_run(raytrain.load(command.folder / "runs/again"), sweep.best)
    assert not list(command.home.iterdir())


# A private network whose one link leads nowhere, so that the machine has an address to be tempted
# by, and whatever tries to leave is counted.
DEAD_END = """
ip link set lo up
ip link add out type veth peer name nowhere
for link in out nowhere; do ip link set $link addrgenmode none up; done
ip address add 192.0.2.2/24 dev out
ip route add default via 192.0.2.1
"$@"
status=$?
ip -json -statistics link show out > link.json
exit $status
"""


def dead_end_network():
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    prefix = ["unshare", *user, "--net", "bash", "-c", DEAD_END, "dead-end"]
    probe = [*prefix[:-2], "ip link add one type veth peer name two"]
    with contextlib.suppress(FileNotFoundError):
        if subprocess.run(probe, capture_output=True).returncode == 0:
            return prefix
    return pytest.skip("needs unshare, iproute2 and the right to make a network namespace")


def listening_addresses(pid):
    """Of every TCP socket in that process's network namespace."""
    lines = [
        line.split()
        for table in ("tcp", "tcp6")
        for line in Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]
    ]
    addresses = (bytes.fromhex(line[1].partition(":")[0]) for line in lines if line[3] == "0A")
    # The kernel prints an address as 32-bit words in the machine's byte order.
    return [
        ipaddress.ip_address(np.frombuffer(a, ">u4").astype("=u4").tobytes()) for a in addresses
    ]


WITHOUT_PRIVATE_NAMES = """
import raytrain.cli, raytrain.runtime.private as private
lookup = private.lookup
private.lookup = lambda path: lookup(path) if "ENABLE_RAY_CLUSTER" in path else None
raytrain.cli.main()
"""


@pytest.mark.parametrize(
    "program",
    [("-m", "raytrain"), ("-c", WITHOUT_PRIVATE_NAMES)],
    ids=["as it is", "on a Ray without the private names"],
)
def test_it_listens_on_loopback_only_contacts_nobody_and_is_gone_afterwards(command, ours, program):
    (command.folder / "brake").touch()
    words = ("fit", "toys:Slow", "workers=2", "steps=500")
    process = command.start(*words, program=program, prefix=dead_end_network())
    wait_for(lambda: notes(command.folder / "notes") or process.poll())
    assert len(ours()) > 5
    addresses = listening_addresses(process.pid)
    (command.folder / "brake").unlink()
    _, err = process.communicate()
    assert process.returncode == 0, err
    assert len(addresses) >= 10  # Ray's services, its workers and gloo
    for address in addresses:
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback
    (link,) = json.loads((command.folder / "link.json").read_text())
    assert link["stats64"]["tx"]["packets"] == 0
    wait_for(lambda: not ours(), seconds=10)


OWN_RAY = """
import os, subprocess, ray, raytrain, toys
subprocess.run("ip route delete default".split(), check=True)  # so that name look-ups fail at once
os.environ["GLOO_SOCKET_IFNAME"] = "out"
ray.init(address="local", num_cpus=2, include_dashboard=False, _node_ip_address="192.0.2.2")
run = raytrain.fit(toys.InOrder(), steps=5, batch_size=8, workers=2)
toys.assert_close(run.weights("last"), toys.plain_torch(toys.InOrder(), 5, 8, 1e-3)[0])
assert ray.is_initialized()
"""


def test_on_a_users_ray_with_a_real_address_the_workers_meet_over_tcp(command):
    (command.home / "ray_bootstrap_config.yaml").write_text("{}")  # no look-up of cloud metadata
    done = command(program=("-c", OWN_RAY), prefix=dead_end_network())
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_after_a_signal_nothing_is_left_and_the_same_name_goes_on(command, ours, fit, how):
    folder = command.folder
    (folder / "brake").touch()
    words = ("fit", "toys:Slow", "steps=2000", "checkpoint_every=5", "storage=runs", "name=run")
    process = command.start(*words, "cpus_per_worker=1")
    wait_for(lambda: len(notes(folder / "notes")) > 7 or process.poll())
    assert len(ours()) > 5
    # A terminal sends Ctrl-C to the whole process group.
    (os.killpg if how == signal.SIGINT else os.kill)(process.pid, how)
    _, err = process.communicate()
    assert process.returncode != 0
    assert "Traceback" not in err
    # After a SIGKILL, Ray's two agents try for a minute to tell the dead cluster about it.
    wait_for(lambda: all(how == signal.SIGKILL and "Agent" in p.name() for p in ours()), seconds=30)
    assert raytrain.load(folder / "runs/run").step >= 5
    if how == signal.SIGINT:
        assert process.returncode == 130
        assert "name='run'" in err.splitlines()[-1]
        (folder / "brake").unlink()
        with contextlib.chdir(folder):
            assert_same_run(fit(Slow(), steps=2000, name="run"), fit(Slow(), steps=2000))


def test_an_error_is_one_message_and_leaves_nothing(command, ours):
    (command.folder / "helper.py").write_text("def explode():\n    return 1 / 0\n")
    (command.folder / "bug.py").write_text(
        "import helper, toys\n"
        "class Bug(toys.Regression):\n"
        "    def after_step(self, model):\n"
        "        if self.worker_rank == 1:\n"
        "            print('my own print')\n"
        "            helper.explode()\n"
    )
    done = command("fit", "bug.py:Bug", "workers=2")
    assert done.returncode == 1
    before, message = done.stderr.split("Error: The task raised an error on rank 1:\n")
    assert len(before.splitlines()) == 1  # that it has started
    assert 'helper.py", line 2' in message
    assert message.count("Traceback") == 1
    assert "my own print" in done.stdout
    wait_for(lambda: not ours(), seconds=10)


SCRIPT = """
import dataclasses, os, signal, sys, ray, raytrain, torch

@dataclasses.dataclass
class Guess:
    value: float

class Mine(raytrain.Task):
    def model(self): return torch.nn.Linear(1, 1)
    def dataset(self, split): return torch.load("data.pt")
    def loss(self, model, batch): return model(batch).square().mean()
    def predict(self, model, batch): return [Guess(1.0) for _ in batch]
    def metrics(self, guesses): return {"sum": sum(guess.value for guess in guesses)}

torch.save(torch.ones(5, 1), "data.pt")
before = dict(os.environ), signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
assert raytrain.fit(Mine(), steps=2, batch_size=4, workers=2).metrics["val/sum"] == 5
assert not ray.is_initialized()
assert raytrain.tune(Mine(), steps=2, trials=2, loader_workers=1).best.metrics["val/sum"] == 5
assert before[1:] == (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM))
assert not {"RAY_AUTH_TOKEN", "GLOO_SOCKET_IFNAME"} & os.environ.keys()
"""


def test_a_task_from_the_running_program_with_relative_paths(command):
    (command.folder / "script.py").write_text(SCRIPT)
    done = command(program=("script.py",))
    assert done.returncode == 0, done.stderr
    found = [raytrain.load(path) for path in (command.home / "ray_results").iterdir()]
    references = [getattr(one, "best", one).task_identity["reference"] for one in found]
    assert references == [f"{command.folder}/script.py:Mine"] * 2
