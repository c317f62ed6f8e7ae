"""Each private name of Ray's that raytrain uses. A failure here means that Ray has changed it."""

import inspect
import re
from pathlib import Path

import pytest
import ray
from toys import Regression, note, notes

from raytrain.runtime import private


@pytest.mark.parametrize("path", private.NAMES.values())
def test_the_name_exists(path):
    assert private.lookup(path) is not None


def test_no_other_module_reaches_into_ray():
    for file in Path(private.__file__).parents[1].rglob("*.py"):
        if file.name != "private.py":
            assert not re.search(r"\bray(\.\w+)*\._|ray\.train\.v2", file.read_text()), file


def test_the_methods_that_are_overridden_are_still_the_ones_called():
    from ray.train.torch import TorchTrainer

    fit = inspect.getsource(TorchTrainer.fit)
    assert "self._create_default_callbacks()" in fit
    assert "self._initialize_and_run_controller(" in fit
    policy = inspect.getsource(private.lookup(private.NAMES["fixed_policy"]))
    assert set(re.findall(r"self\.(_\w+)\(", policy)) == {"_maybe_send_resource_request"}
    elastic = inspect.getsource(private.lookup(private.NAMES["elastic_policy"]))
    assert "self._get_reserved_resources()" in elastic
    assert "worker_group_state.start_time, self._latest_monitor_time" in elastic
    assert hasattr(private.lookup(private.NAMES["group_callback"]), "after_worker_group_start")
    controller = inspect.getsource(private.lookup(private.NAMES["controller"]))
    assert "callback.on_controller_start_worker_group(" in controller


def test_node_types_are_read_from_the_autoscalers_record(monkeypatch):
    from ray.core.generated.autoscaler_pb2 import ClusterConfig

    kinds = [{"resources": {"CPU": 8, "GPU": 1}, "max_count": -1}, {"resources": {"GPU": 4}}]
    record = ClusterConfig(node_group_configs=kinds)
    monkeypatch.setattr(ray._private.state.state, "get_cluster_config", lambda: record)
    assert private.node_types() == [{"CPU": 8, "GPU": 1}]


class Curious(Regression):
    def __init__(self, log: str):
        super().__init__()
        self.log = log

    def setup(self):
        import psutil

        actors = ray._private.state.actors().values()
        alive = [actor["ActorClassName"] for actor in actors if actor["State"] == "ALIVE"]
        note(self.log, [sorted(alive), psutil.Process().parent().cmdline()])


def test_an_embedded_run_starts_four_actors_from_the_fork_server(command):
    log = command.folder / "log"
    done = command("fit", "test_ray_private:Curious", f"task.log={log}", "steps=1")
    assert done.returncode == 0, done.stderr
    ((actors, parent),) = notes(log)
    assert actors == ["RayTrainWorker", "SynchronizationActor", "Tower", "TrainController"]
    assert "--serve" in parent
