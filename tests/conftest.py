import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import raytrain

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")

TESTS = Path(__file__).parent
os.environ.pop("RAY_ADDRESS", None)  # never the developer's own cluster
os.environ.setdefault("MKL_CBWR", "AUTO,STRICT")  # as on a worker, whose results tests compare
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in a background job


def pytest_addoption(parser):
    parser.addoption(
        "--all-on-gpu", action="store_true", help="train on the GPU wherever a test has workers=0"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="module")
def cluster():
    """A Ray of four CPUs that a module's tests attach to, as to a user's own `ray.init()`."""
    from raytrain.runtime.embedded import embedded_ray
    from raytrain.runtime.resources import Capacity

    preload = ["ray.train.torch", "ray.tune", "torch._dynamo", "raytrain.engine.trials"]
    with embedded_ray(Capacity([{"CPU": 4}]), preload):
        yield


def _caller(function, request, storage):
    def call(task, workers=0, **settings):
        usual = {"storage": storage, "workers": workers}
        if workers:
            request.getfixturevalue("cluster")
        elif request.config.getoption("all_on_gpu") or request.node.get_closest_marker("gpu"):
            usual |= {"precision": "fp32", "deterministic": True}
        elif torch.cuda.is_available():
            usual |= {"gpus_per_worker": 0}
        return function(task, **usual | settings)

    return call


@pytest.fixture
def fit(request, tmp_path):
    """`raytrain.fit` in this test's storage: in this process, or on the shared cluster."""
    return _caller(raytrain.fit, request, tmp_path / "runs")


@pytest.fixture
def tune(request, tmp_path):
    return _caller(raytrain.tune, request, tmp_path / "runs")


class Command:
    """The installed command, in a folder and a home of its own."""

    def __init__(self, folder):
        self.folder, self.home = folder, folder / "home"
        self.home.mkdir()
        clean = {k: v for k, v in os.environ.items() if not k.startswith(("RAY", "GLOO"))}
        path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
        self.environment = clean | {"HOME": str(self.home), "PYTHONPATH": path}

    def start(self, *words, program=("-m", "raytrain"), prefix=()):
        return subprocess.Popen(
            [*prefix, sys.executable, *program, *map(str, words)],
            cwd=self.folder,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def __call__(self, *words, **options):
        process = self.start(*words, **options)
        out, err = process.communicate()
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)


@pytest.fixture
def command(request, tmp_path):
    command = Command(tmp_path)
    if not request.node.get_closest_marker("gpu"):
        command.environment["CUDA_VISIBLE_DEVICES"] = ""
    return command
