"""Kills parts of a run at random moments, then compares it with an unbroken one.

`python tests/soak.py [KILLS [SEED]]`. The test suite runs one kill of each kind.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from nodes import Nodes
from toys import Located, assert_same_run, notes, wait_for

import raytrain

KINDS = ["worker", "node", "driver", "save"]


class Soaked(Located):
    """With BatchNorm, and a buffer that makes a checkpoint long enough to be caught halfway."""

    def model(self):
        model = torch.nn.Sequential(torch.nn.BatchNorm1d(4), super().model())
        model.register_buffer("ballast", torch.zeros(2**18, dtype=torch.int64))
        return model

    def after_step(self, model):
        model.ballast += 1


class Soak:
    def __init__(self, nodes, folder, kills, seed):
        self.nodes, self.folder, self.random = nodes, Path(folder), random.Random(seed)
        self.kinds = (KINDS * kills)[:kills]
        self.random.shuffle(self.kinds)
        self.words = ["soak:Soaked", f"task.folder={folder}", f"storage={folder}", "workers=2"]
        self.words += [f"steps={60 * kills}", "batch_size=12", "ema_decay=0.9,0.99", "lr=0.01"]
        self.words += ["schedule=cosine", "warmup_steps=9", "eval_every=11", "checkpoint_every=7"]

    def run(self):
        self.nodes.resize(2)
        (self.folder / "brake").touch()
        self.start("broken")
        try:
            pids = []
            for kind in self.kinds:
                pids = wait_for(lambda old=pids: self.training_pids(old))
                time.sleep(self.random.uniform(0, 1))
                getattr(self, f"kill_{kind}")(pids)
                print(f"killed a {kind} at step {notes(self.folder / 'notes')[-1]['step']}")
            (self.folder / "brake").unlink()
            self.finish()
            self.start("unbroken")
            self.finish()
        finally:
            self.driver.kill()
        broken, unbroken = (raytrain.load(self.folder / name) for name in ("broken", "unbroken"))
        assert_same_run(broken, unbroken)
        assert Path(broken.path, "log.txt").read_text().count(" x cpu") == len(self.kinds) + 1

    def start(self, name):
        with open(self.folder / "output", "a") as output:
            command = [sys.executable, "-m", "raytrain", "fit", *self.words, f"name={name}"]
            self.driver = subprocess.Popen(
                command, env=self.nodes.for_drivers, stdout=output, stderr=output
            )

    def finish(self):
        assert self.driver.wait() == 0, (self.folder / "output").read_text()

    def training_pids(self, old):
        assert self.driver.poll() is None, (self.folder / "output").read_text()
        newest = {note["rank"]: note["pid"] for note in notes(self.folder / "notes")}
        pids = [pid for _, pid in sorted(newest.items()) if pid not in old]
        return pids if len(pids) == 2 else None

    def kill_worker(self, pids):
        os.kill(self.random.choice(pids), signal.SIGKILL)

    def kill_node(self, pids):
        self.nodes.kill(self.nodes.node_of(self.random.choice(pids)))
        self.nodes.add()

    def kill_driver(self, pids):
        self.driver.kill()
        self.driver.wait()
        self.start("broken")

    def kill_save(self, pids):
        def half_written():
            steps = sorted(self.folder.glob("broken/checkpoints/*"))
            return steps and not (steps[-1] / "manifest.json").exists()

        while self.driver.poll() is None:
            if half_written():
                os.kill(pids[0], signal.SIGSTOP)
                caught = half_written()
                os.kill(pids[0], signal.SIGKILL if caught else signal.SIGCONT)
                if caught:
                    return
            time.sleep(0.001)


if __name__ == "__main__":
    kills, seed = (*map(int, sys.argv[1:]), *(32, 0)[len(sys.argv) - 1 :])
    with tempfile.TemporaryDirectory() as folder, Nodes(folder) as nodes:
        Soak(nodes, folder, kills, seed).run()
    print(f"After {kills} kills, the run ended bit for bit as the unbroken one.")
