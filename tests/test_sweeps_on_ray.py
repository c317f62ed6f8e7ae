"""Sweeps on a real Tuner and real warm worker groups."""

import contextlib
import os
import signal
from collections import Counter

import psutil
import pytest
import ray
from ray import tune as ray_tune
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, PopulationBasedTraining
from test_search import BOWL, POPULATION, Bowl, Descent, Listed, Touchy, check_population, rows
from toys import Fragile, Noisy, Regression, Slow, assert_same_run, notes, values, wait_for

import raytrain


def assert_nothing_is_left():
    def leftovers():
        groups = ray.util.placement_group_table().values()
        actors = ray._private.state.actors().values()
        alive = [actor["ActorClassName"] for actor in actors if actor["State"] != "DEAD"]
        shared = "_AutoscalingCoordinatorActor"  # Ray's own, one for the cluster
        return [g for g in groups if g["state"] != "REMOVED"] + [a for a in alive if a != shared]

    wait_for(lambda: not leftovers(), seconds=20)


def test_four_trials_with_room_for_one_run_on_the_same_warm_workers(tune, tmp_path):
    task = Slow(notes=str(tmp_path / "notes"))
    sweep = tune(task, 2, cpus_per_worker=2, trials=4, steps=10, batch_size=8)
    assert all(row["steps"] for row in rows(sweep))
    assert Counter(row["status"] for row in rows(sweep))["stopped"] >= 2
    assert len({pid for *_, pid in notes(tmp_path / "notes")}) == 1
    assert_nothing_is_left()


def test_the_result_does_not_depend_on_how_many_trials_run_at_once(tune):
    settings = {"steps": 20, "trials": 8, "batch_size": 8}
    assert rows(tune(Noisy(), 1, **settings)) == rows(tune(Noisy(), 0, **settings))


def test_groups_with_no_trial_left_free_their_workers(tune):
    class Watch(ray_tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            if trial.config["steps"] == 50 and result["step"] == 45:
                wait_for(lambda: ray.available_resources().get("CPU") == 3)
                seen.append(True)

    seen, space = [], {"steps": {"grid": [1, 2, 50]}}
    tune(
        Slow(__file__, os.devnull),
        1,
        space=space,
        scheduler=FIFOScheduler(),
        tune_callbacks=[Watch()],
    )
    assert seen


def test_nan_scores(tune):
    settings = {"space": {"lr": {"grid": [1.0, 2.0, 3.0]}}, "minimize": "val/figure", "steps": 10}
    nan = float("nan")
    assert tune(Listed({1: nan, 2: 0.5, 3: 0.3}), 1, **settings).best.score == 0.3
    with pytest.raises(raytrain.DivergedError, match=r"^No winner"):
        tune(Listed({1: nan, 2: nan, 3: nan}), 1, **settings)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_killed_worker_is_replaced_and_its_trial_goes_on(fit, tune, tmp_path, workers):
    trigger = tmp_path / "trigger"
    trigger.write_text("12 0.03")
    task = Fragile(str(trigger), kill=True)
    settings = {"steps": 20, "batch_size": 8, "checkpoint_every": 5}
    space = {"lr": {"grid": [1e-5, 0.03, 1e-4]}}
    sweep = tune(task, workers, space=space, scheduler="none", concurrency=1, **settings)
    assert not trigger.exists()
    assert [row["status"] for row in rows(sweep)] == ["finished"] * 3
    with open(f"{sweep.best.path}/log.txt") as log:
        assert "Continuing from step 10" in log.read()
    assert_same_run(sweep.best, fit(task, workers, lr=0.03, **settings))
    assert_nothing_is_left()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_bug_in_one_trial_and_in_all(tune, workers):
    sweep = tune(Touchy(), workers, steps=4, space={"lr": {"grid": [3, 0.01]}}, concurrency=1)
    assert [row["status"] for row in rows(sweep)] == ["failed", "finished"]
    with pytest.raises(raytrain.WorkerError, match=r"(?s)all failed alike.*ValueError: too hot"):
        tune(Touchy(), workers, steps=4, lr=4, space={"lr": {"uniform": [3, 9]}})
    assert_nothing_is_left()


def test_a_population_hands_over_between_groups(tune):
    check_population(tune(Descent(), 1, **POPULATION), 20)


class Listener(ray_tune.Callback):
    def __init__(self):
        self.results = []

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.results.append((trial.config["lr"], result["step"], result.get("val/miss")))


@pytest.mark.parametrize("goal", [{}, {"metric": "val/miss", "mode": "min"}])
def test_a_users_scheduler_and_callbacks(tune, goal):
    listener = Listener()
    asha = ASHAScheduler(time_attr="step", max_t=10, grace_period=2, reduction_factor=2, **goal)
    space = {"lr": {"grid": [4e-3, 1e-1, 1.0]}}
    options = {"scheduler": asha, "tune_callbacks": [listener], "concurrency": 1}
    sweep = tune(Bowl(), 1, space=space, **options, **BOWL)
    outcome = [(row["status"], row["steps"]) for row in rows(sweep)]
    assert outcome == [("finished", 10), ("stopped", 2), ("stopped", 2)]
    assert listener.results[:10] == [(4e-3, step, 1e-3 / (step + 1)) for step in range(1, 11)]


def test_tunes_own_population_based_training_really_copies(tune):
    scheduler = PopulationBasedTraining(
        time_attr="step",
        perturbation_interval=5,
        hyperparam_mutations={"lr": [0.5]},
        quantile_fraction=0.5,
        synch=True,
    )
    settings = {"steps": 10, "clip_norm": None, "eval_every": 5, "log_every": 1}
    sweep = tune(Descent(), 1, scheduler=scheduler, space={"lr": {"grid": [1e-6, 0.1]}}, **settings)
    assert sweep.best.path.endswith("0000")
    assert values(sweep.best, "train/lr") == [0.1] * 5 + [0.5] * 5
    velocities = [2 - 0.5**step for step in range(10)]
    assert sweep.best.score == pytest.approx(-0.1 * sum(velocities[:5]) - 0.5 * sum(velocities[5:]))


def test_tunes_own_tools_see_the_trials_though_the_working_directory_is_replaced(
    tune, cluster, tmp_path, monkeypatch
):
    class SecondNode(ray_tune.Callback):
        def on_step_end(self, iteration, trials, **info):
            if iteration == 1:
                job.rmdir()
                job.mkdir()
                (job / "file").touch()
                wait_for(lambda: os.path.exists("file"), 10)

    (job := tmp_path / "runtime_resources/working_dir_files/job").mkdir(parents=True)
    monkeypatch.chdir(job)
    options = {"scheduler": "none", "tune_callbacks": [SecondNode()]}
    sweep = tune(Regression(), 1, steps=10, trials=3, **options)
    assert os.getcwd() == str(job)
    analysis = ray_tune.ExperimentAnalysis(f"{sweep.path}/tune")
    assert analysis.get_best_config("score", "min")["lr"] == sweep.best.config.lr


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_sweep_that_is_ended_in_trial_three_goes_on_there(command, tune, how):
    folder = command.folder
    settings = {"trials": 6, "steps": 40, "checkpoint_every": 5, "scheduler": "none"}
    words = [f"{key}={value}" for key, value in settings.items()]
    words = ["tune", "toys:Slow", *words, "concurrency=1", "storage=runs", "name=sweep"]
    (folder / "brake").touch()
    process = command.start(*words)
    wait_for(lambda: len(notes(folder / "notes")) > 2 * 40 + 12 or process.poll())
    family = psutil.Process(process.pid).children(recursive=True)
    os.kill(process.pid, how)
    for member in family if how == signal.SIGKILL else ():  # as when the machine is lost
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    _, err = process.communicate()
    assert process.returncode == (130 if how == signal.SIGINT else -9), err
    assert not psutil.wait_procs(family, timeout=30)[1]
    before = raytrain.load(folder / "runs/sweep")
    assert [row["status"] for row in rows(before)][:4] == ["finished"] * 2 + ["running", "pending"]
    saved = before.run(2).step
    assert saved >= 10

    (folder / "brake").unlink()
    (folder / "notes").unlink()
    assert command(*words, f"workers={int(how == signal.SIGKILL)}").returncode == 0
    trained = [(lr, step) for lr, step, _ in notes(folder / "notes")]
    assert trained[0] == (rows(before)[2]["lr"], saved)
    assert len(trained) == 4 * 40 - saved
    unbroken = tune(Slow(notes=os.devnull), **settings)
    assert rows(raytrain.load(folder / "runs/sweep")) == rows(unbroken)
