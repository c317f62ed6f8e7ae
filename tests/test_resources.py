import pytest

from raytrain import Config, InputError
from raytrain.runtime.resources import Capacity, groups_that_fit, place

HEAD, GPU_NODE = {"CPU": 4}, {"CPU": 32, "GPU": 4, "accelerator_type:A100": 1}


def placed(capacity, sweep=False, **settings):
    config = place(Config(**settings), capacity, sweep)
    shape = config.workers, config.gpus_per_worker, config.cpus_per_worker
    return (*shape, groups_that_fit(config, capacity))


def test_fit_takes_a_worker_per_gpu_and_tune_a_trial_per_gpu():
    cluster = Capacity([HEAD, GPU_NODE, GPU_NODE])
    assert placed(cluster) == (8, 1, 7, 1)
    assert placed(cluster, sweep=True) == (1, 1, 7, 8)
    assert placed(cluster, sweep=True, workers=3) == (3, 1, 7, 2)
    assert placed(cluster, sweep=True, gpus_per_worker=0) == (1, 0, 1, 68)


def test_fractions_share_a_gpu_and_never_straddle_two():
    assert placed(Capacity([GPU_NODE]), sweep=True, gpus_per_worker=0.25) == (1, 0.25, 1, 16)
    assert placed(Capacity([GPU_NODE]), sweep=True, gpus_per_worker=0.4) == (1, 0.4, 2, 8)


def test_gpu_nodes_that_are_scaled_to_zero_are_waited_for():
    cluster = Capacity([HEAD], limits={"CPU": 68, "GPU": 8}, node_types=[HEAD, GPU_NODE])
    assert placed(cluster)[:3] == (1, 1, 7)
    assert placed(cluster, sweep=True, workers=2, gpu_type="A100")[3] == 4
    with pytest.raises(InputError, match="workers=9 does not fit"):
        placed(cluster, workers=9)


def test_a_range_of_workers():
    cluster = Capacity([HEAD, GPU_NODE])
    assert placed(cluster, workers=(2, 16))[0] == (2, 16)
    assert placed(cluster, workers=(2, 16), batch_size=10, micro_batch_size=4)[0] == (2, 3)
    assert placed(cluster, sweep=True, workers=(2, 16)) == (2, 1, 7, 2)
    assert placed(Capacity([GPU_NODE], embedded=True), workers=(2, 16))[0] == 4
    assert placed(cluster, compile="graph")[0] == 1


def test_one_machine():
    laptop = Capacity([{"CPU": 8}], embedded=True)
    assert placed(laptop) == (1, 0, 8, 1)
    assert placed(laptop, workers=3) == (3, 0, 2, 1)
    assert placed(laptop, sweep=True) == (1, 0, 1, 8)
    with pytest.raises(InputError, match="Set gpus_per_worker=0"):
        placed(laptop, gpus_per_worker=1)


def test_cpus_are_counted_node_by_node():
    with pytest.raises(InputError, match="room for 0 with 6 CPU each"):
        placed(Capacity([HEAD, HEAD]), cpus_per_worker=6)
    with pytest.raises(InputError, match="accelerator_type:H100"):
        placed(Capacity([GPU_NODE]), gpu_type="H100")
