"""Spaces and the search itself, with the trials in this process."""

import dataclasses
import gc
import math
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from toys import Noisy, Regression, assert_same_run, note, notes, values

import raytrain
from raytrain import InputError
from raytrain.search.space import named_spaces
from raytrain.settings_input import read_settings
from raytrain.store import folder


def rows(sweep):
    return sweep.trials.to_pylist()


class Bowl(Regression):
    """Its score is known beforehand: the squared distance of log10(lr) from that of `best`."""

    def __init__(self, best: float = 4e-3):
        super().__init__()
        self.best = best

    def evaluate(self, model, batches):
        return {"miss": math.log10(self.config.lr / self.best) ** 2 + 1e-3 / (self.step + 1)}


BOWL = {"steps": 10, "minimize": "val/miss", "ema_decay": None}


def test_halving_keeps_the_best_and_starts_from_the_users_settings(tune):
    sweep = tune(Bowl(), trials=8, lr=2e-3, warmup_steps=1, **BOWL | {"steps": 100})
    first = rows(sweep)[0]
    assert (first["lr"], first["warmup_steps"]) == (2e-3, 1)
    by_merit = sorted(rows(sweep), key=lambda row: abs(math.log(row["lr"] / 4e-3)))
    trained = [row["steps"] for row in by_merit]
    assert [steps >= 20 for steps in trained] == [True] * 3 + [False] * 5
    assert trained[:2] == [100, 100] != trained[1:3]
    assert sweep.best.config.lr == by_merit[0]["lr"]
    assert sweep.best.config.decays == []  # the user fixed it, so the named space leaves it alone


def test_the_model_closes_in_on_the_best_rate(tune):
    # Near an end of the range, where an even spread of trials is mostly far off.
    sweeps = [tune(Bowl(best=1e-2), search_seed=seed, **BOWL) for seed in range(6)]
    misses = np.abs(np.log10([sweep.trials["lr"].to_pylist() for sweep in sweeps]) + 2)
    assert misses[:, 8:].mean() < 0.8 * misses[:, 1:8].mean()
    assert misses.min(axis=1).max() < 0.2


def test_a_long_warm_up_is_not_judged_before_it_ends(tune):
    space = {"lr": {"grid": [4e-3, 1]}, "warmup_steps": {"grid": [0, 8, 40]}}
    sweep = tune(Bowl(), space=space, **BOWL | {"steps": 100})
    # The first rung is at step 5, plus half of the warm-up, and never inside the warm-up.
    assert [row["steps"] for row in rows(sweep) if row["lr"] == 1] == [5, 9, 40]


def test_only_a_full_length_trial_wins(tune):
    class Fading(Bowl):
        def evaluate(self, model, batches):
            # No evaluation is due at a rung, and the best score that counts is the last.
            return {"miss": super().evaluate(model, batches)["miss"] + self.step}

    sweep = tune(Fading(), trials=8, eval_every=10, **BOWL)
    assert sweep.best.step == 10
    assert min(sweep.trials["score"].to_pylist()) < sweep.best.score
    history = sweep.best.history.to_pylist()
    assert {row["step"] for row in history if row["name"] != "train/epoch_loss"} == {10}


def test_a_best_value_at_the_edge_is_pointed_out(tune, capsys):
    tune(Bowl(best=1.0), **BOWL)
    assert "lies at the upper edge" in capsys.readouterr().err
    tune(Bowl(), space={"lr": {"around": 30}}, **BOWL)
    assert " edge " not in capsys.readouterr().err


class Listed(Regression):
    def __init__(self, scores: dict):
        super().__init__()
        self.scores = scores

    def evaluate(self, model, batches):
        return {"figure": self.scores[self.config.lr]}


@pytest.mark.parametrize("scheduler", ["halving", "none"])
def test_nan_never_wins_or_goes_on(tune, scheduler):
    settings = {"space": {"lr": {"grid": [1.0, 2.0, 3.0]}}, "minimize": "val/figure", "steps": 10}
    sweep = tune(Listed({1: math.nan, 2: 0.5, 3: 0.3}), scheduler=scheduler, **settings)
    assert (sweep.best.score, sweep.best.config.lr) == (0.3, 3)
    assert sweep.best.weights()
    assert rows(sweep)[0]["steps"] == (1 if scheduler == "halving" else 10)
    with pytest.raises(raytrain.DivergedError, match=r"^No winner: no trial had a finite"):
        tune(Listed(dict.fromkeys((1, 2, 3), math.nan)), scheduler=scheduler, **settings)


class Touchy(Regression):
    """Diverges at lr 2, and has a bug at lr 3 and above."""

    def loss(self, model, batch):
        if self.config.lr >= 3:
            raise ValueError("too hot")
        return super().loss(model, batch) * (math.nan if self.config.lr == 2 else 1)


def test_failed_and_diverged_trials_do_not_end_the_sweep(tune):
    sweep = tune(Touchy(), steps=1000, scheduler="none", space={"lr": {"grid": [3, 2, 0.01]}})
    failed, diverged, finished = rows(sweep)
    assert failed["status"] == "failed"
    assert failed["error"].endswith("ValueError: too hot")
    assert (diverged["status"], diverged["steps"]) == ("diverged", 50)
    assert finished["status"] == "finished"


def test_the_same_error_in_the_first_trials_ends_it_and_frees_the_name(tune, tmp_path):
    with pytest.raises(raytrain.WorkerError, match=r"(?s)first 3 trials.*ValueError: too hot"):
        tune(Touchy(), steps=2, name="sweep", space={"lr": {"uniform": [3, 9]}}, lr=4)
    assert [row["status"] for row in rows(raytrain.load(tmp_path / "runs/sweep"))].count(
        "failed"
    ) == 3
    assert tune(Touchy(), steps=2, name="sweep", trials=2).best


def test_an_optimizer_that_ignores_lr_stops_a_search_over_it(tune):
    class Deaf(Regression):
        def optimizer(self, model, config):
            return torch.optim.SGD(model.parameters(), 0.1)

    with pytest.raises(InputError, match=r"the same whatever config\.lr is, so searching"):
        tune(Deaf(), steps=2)
    assert tune(Deaf(), steps=2, space={"batch_size": {"grid": [2, 4]}}).best


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("defualt", "Did you mean 'default'"),
        ({"lrr": {"uniform": [1, 2]}}, "Unknown setting 'lrr'"),
        ({"task.depth": {"integer": [1, 2]}}, "no setting task.depth"),
        ({"lr": {"loguniform": [1, 2]}}, "Did you mean 'log_uniform'"),
        ({"lr": {"log_uniform": [1e-2, 1e-4]}}, "low first"),
        ({"lr": {"log_uniform": [0, 1]}}, "above 0"),
        ({"lr": {"log_uniform": ["1e-4x", 1]}}, "lr: '1e-4x' is not a finite number"),
        ({"lr": {"uniform": [1]}}, r"takes \[low, high\]"),
        ({"lr": {"uniform": [-1, 1]}}, "Bad setting lr=-1"),
        ({"lr": [1e-4, 1e-2]}, "a range or a choice"),
        ({"lr": {"choice": []}}, "at least one value"),
        ({"batch_size": {"uniform": [8, 21]}}, "Bad setting batch_size"),
        ({"workers": {"choice": [1, 2]}}, "the same for all trials"),
        ({"task.width": {"choice": [1, 2]}}, "Choose the deciding metric"),
        ({"seed": {"grid": range(400)}, "steps": {"grid": range(1, 400)}}, "the limit is 10,000"),
    ],
)
def test_a_bad_space_is_refused_before_anything_starts(tmp_path, space, message):
    with pytest.raises(InputError, match=message):
        raytrain.tune(Regression(), space=space, storage=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_space_file_with_every_kind_of_axis(tune, tmp_path):
    (tmp_path / "space.toml").write_text(
        """
        lr = { log_uniform = [1e-4, "1e-2"] }
        weight_decay = { uniform = [0, 0.1] }
        warmup_steps = { log_integer = [1, 3], or_zero = true }
        clip_norm = { choice = [0.5, "none"] }
        batch_size = { grid = [4, 8] }
        ema_decay = { choice = [0.5, 0.9] }
        schedule = "cosine"
        [task]
        width = { integer = [2, 4] }
        """
    )
    sweep = tune(
        Regression(), space=tmp_path / "space.toml", trials=16, steps=3, minimize="val/loss"
    )
    columns = sweep.trials.to_pydict()
    assert all(1e-4 <= lr <= 1e-2 for lr in columns["lr"])
    assert set(columns["task.width"]) == {2, 3, 4}
    assert set(columns["clip_norm"]) == {0.5, None}
    assert {0, 1} <= set(columns["warmup_steps"]) <= {0, 1, 2, 3}
    assert columns["batch_size"] == [4, 8] * 8
    assert (sweep.best.config.schedule, sweep.best.config.decays) == ("cosine", [0.5, 0.9])

    settings = read_settings(f"{sweep.path}/best.toml")
    assert_same_run(raytrain.fit(settings.pop("task"), storage=tmp_path, **settings), sweep.best)


@pytest.mark.parametrize("lrs", [[0.1], [0.1, 0.2, 0.3]], ids=["used once", "used again"])
def test_a_tasks_data_is_freed_before_the_next_is_set_up(tune, monkeypatch, lrs):
    class Cycle:
        def __init__(self):
            self.itself = self

    made, alive = [], []

    def setup(task):
        alive.append(sum(data() is not None for data in made))
        task.data = Cycle()
        made.append(weakref.ref(task.data))

    monkeypatch.setattr(Regression, "setup", setup)
    space = {"task.width": {"grid": [2, 3, 4]}, "lr": {"grid": lrs}}
    tune(Regression(), steps=1, space=space, scheduler="none", minimize="val/loss")
    assert alive == [0, 0, 0]
    assert any(one is made for one in gc.get_objects())  # which lists nothing that is frozen


def test_tune_domains_and_a_grid_that_runs_each_point_once(tune):
    from ray import tune as ray_tune

    space = {"lr": ray_tune.grid_search([0.1, 0.2, 0.3]), "seed": ray_tune.grid_search([1, 2])}
    sweep = tune(Regression(), steps=2, space=space, trials=50)
    assert sorted((row["lr"], row["seed"]) for row in rows(sweep)) == [
        (lr, seed) for lr in (0.1, 0.2, 0.3) for seed in (1, 2)
    ]
    space = {
        "lr": ray_tune.loguniform(1e-4, 1e-2),
        "warmup_steps": ray_tune.randint(0, 2),
        "weight_decay": ray_tune.quniform(0.01, 0.05, 0.01),
        "ema_decay": ray_tune.uniform(0.9, 0.999),
    }
    sweep = tune(Regression(), steps=2, space=space, trials=12)
    assert set(sweep.trials["warmup_steps"].to_pylist()) == {0, 1}
    assert {round(row["weight_decay"] * 100, 6) % 1 for row in rows(sweep)} == {0}
    assert sweep.best.config.decays[::2] == [0.9, 0.99, 0.999]


@pytest.mark.parametrize("name", ["default", "fine-tuning", "diffusion", "contrastive", "grid"])
def test_the_shipped_spaces(tune, name):
    assert name in named_spaces()
    sweep = tune(Regression(), steps=4, space=name, weight_decay=0.5)
    assert len({(row["lr"], row["warmup_steps"]) for row in rows(sweep)}) > 3
    assert sweep.best.config.weight_decay == 0.5


def test_a_users_searcher(tune):
    from ray.tune.search.optuna import OptunaSearch

    searcher = OptunaSearch(points_to_evaluate=[{"lr": 5e-3}], seed=0)
    sweep = tune(Bowl(), space={"lr": {"around": 30}}, searcher=searcher, scheduler="none", **BOWL)
    assert rows(sweep)[0]["lr"] == 5e-3
    told = [(trial.params["lr"], trial.value) for trial in searcher._ot_study.trials[:-1]]
    assert told == [(row["lr"], row["score"]) for row in rows(sweep)[:-1]]


class Hoarder(Noisy):
    """Everything that could leak from one trial into the next."""

    def __init__(self, log: str):
        super().__init__()
        self.log, self.history = log, []

    def dataset(self, split):
        note(self.log, split)
        return super().dataset(split)

    def model(self):
        model = super().model()
        self.history.append(model)
        self.models = getattr(self, "models", 0) + 1
        model.register_forward_hook(lambda *args: args[2] * len(self.history) * self.models)
        return model


def test_nothing_leaks_between_trials_and_the_data_is_loaded_once(fit, tune, tmp_path):
    space = {"lr": {"grid": [1e-5, 1e-4, 3e-2]}}
    sweep = tune(Hoarder(str(tmp_path / "log")), steps=20, space=space, scheduler="none")
    assert notes(tmp_path / "log") == ["train", "val"]
    assert_same_run(sweep.best, fit(Hoarder(str(tmp_path / "log")), steps=20, lr=3e-2))


def test_data_that_depends_on_a_searched_setting_is_loaded_again(tune):
    class Dependent(Regression):
        def dataset(self, split):
            self.examples = 2 * self.config.batch_size
            return super().dataset(split)

    sweep = tune(Dependent(), epochs=1, space={"batch_size": {"grid": [3, 9]}}, scheduler="none")
    assert sweep.trials["steps"].to_pylist() == [2, 2]


def test_only_the_winner_keeps_its_weights(tune):
    sweep = tune(Regression(), steps=10, trials=20)
    holders = {path.relative_to(sweep.path).parts[1] for path in Path(sweep.path).rglob("*.safet*")}
    assert holders == {Path(sweep.best.path).name}
    loser = next(row for row in rows(sweep) if row["status"] == "stopped")
    run = sweep.run(loser["trial"])
    assert (run.score, run.step) == (loser["score"], loser["steps"])
    assert values(run, "val/loss")
    with pytest.raises(raytrain.StorageError, match="lost in its sweep"):
        run.weights()


def test_more_trials_extend_a_sweep_and_other_changes_are_refused(tune):
    first = rows(tune(Bowl(), trials=8, name="sweep", **BOWL))
    extended = rows(tune(Bowl(), trials=12, name="sweep", **BOWL))
    assert (extended[:8], len(extended)) == (first, 12)
    with pytest.raises(
        InputError, match=r"(?s)batch_size: was 64, now 8.*scheduler: was 'halving'"
    ):
        tune(Bowl(), name="sweep", batch_size=8, scheduler="pbt", **BOWL)


class Killed(BaseException):
    pass


@pytest.mark.parametrize(("scheduler", "trials", "stride"), [("halving", 6, 11), ("pbt", 3, 31)])
def test_a_driver_killed_between_any_two_writes_ends_with_the_same_sweep(
    tune, monkeypatch, scheduler, trials, stride
):
    settings = {"steps": 10, "batch_size": 4, "trials": trials, "scheduler": scheduler}
    unbroken = tune(Noisy(), ema_decay=0.5, **settings)
    write = folder.Folder._write
    for allowed in range(1, 2000, stride):
        left = iter(range(allowed))

        def counted(*arguments, left=left):
            is_a_beat = threading.current_thread().name == "raytrain-holder"
            if not is_a_beat and next(left, None) is None:
                raise Killed
            write(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(folder.Folder, "_write", counted)
            try:
                tune(Noisy(), ema_decay=0.5, name=str(allowed), **settings)
                break
            except Killed:
                pass
        restored = tune(Noisy(), ema_decay=0.5, name=str(allowed), **settings)
        assert rows(restored) == rows(unbroken), allowed
        assert_same_run(restored.best, unbroken.best)
        assert len(list(Path(restored.path).glob("trials/*/weights/best*"))) <= 2
    assert allowed > 50


class Descent(raytrain.Task):
    """A weight that falls by lr at each step, as far as it can."""

    def model(self):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        return model

    def dataset(self, split):
        return torch.ones(2, 1)

    def loss(self, model, batch):
        return model(batch).mean()

    def optimizer(self, model, config):
        return torch.optim.SGD(model.parameters(), config.lr, momentum=0.5)


def check_population(sweep, steps):
    """By hand: momentum and an average, carried through every hand-over of the winner's line."""
    stages = sweep.schedule
    assert len({stage["trial"] for stage in stages}) > 1
    weight = velocity = average = 0.0
    for step in range(steps):
        velocity = 0.5 * velocity + 1
        weight -= [stage["lr"] for stage in stages if stage["step"] <= step][-1] * velocity
        average = 0.9 * average + 0.1 * weight
    assert sweep.best.weights("last")["weight"].item() == pytest.approx(weight, rel=1e-5)
    corrected = average / (1 - 0.9**steps)
    assert sweep.best.weights("last", ema=0.9)["weight"].item() == pytest.approx(
        corrected, rel=1e-5
    )
    assert stages[-1]["lr"] > stages[0]["lr"]


POPULATION = {"steps": 20, "scheduler": "pbt", "trials": 4, "ema_decay": 0.9, "clip_norm": None}
POPULATION |= {"space": {"lr": {"around": 1000}}}


def test_population_based_training_hands_over_weights_optimizer_and_averages(tune):
    check_population(tune(Descent(), **POPULATION), 20)


CLOCK = []


class Clocked(Bowl):
    def after_step(self, model):
        CLOCK.append(1)


def test_a_time_limit_still_gives_a_winner_and_the_rest_can_follow(tune, monkeypatch):
    # A clock that ticks once a step, so that the test does not depend on the machine's speed.
    CLOCK.clear()
    start = time.time()
    monkeypatch.setattr(time, "time", lambda: start + len(CLOCK))
    monkeypatch.setattr(time, "monotonic", lambda: float(len(CLOCK)))
    sweep = tune(Clocked(), trials=16, max_seconds=20, name="sweep", **BOWL)
    assert len(CLOCK) <= 21
    assert sweep.best.step == 10
    assert "pending" in sweep.trials["status"].to_pylist()
    finished = tune(Clocked(), trials=16, name="sweep", **BOWL)
    assert set(finished.trials["status"].to_pylist()) == {"stopped", "finished"}


class Pretrained(Noisy):
    """Its network and a generator are made in set-up, and its optimizer is kept as an attribute."""

    def setup(self):
        self.network, self.generator = super().model(), torch.Generator().manual_seed(1)

    def model(self):
        return self.network

    def loss(self, model, batch):
        return super().loss(model, batch) * (1 + torch.rand((), generator=self.generator))

    def optimizer(self, model, config):
        self.sgd = torch.optim.SGD(model.parameters(), config.lr)
        return self.sgd

    def after_step(self, model):
        self.sgd.param_groups[0]["weight_decay"] = 0.1


class OwnGenerator(Pretrained):
    model = Noisy.model


class LateState(Noisy):
    def model(self):
        self.teacher = super().model()
        return super().model()

    def state_dict(self):
        return self.teacher.state_dict()

    def load_state_dict(self, state):
        self.teacher.load_state_dict(state)


@pytest.mark.parametrize("task", [Pretrained, OwnGenerator, LateState])
def test_what_set_up_made_does_not_carry_training_into_the_next_trial(fit, tune, task):
    sweep = tune(task(), steps=10, space={"lr": {"grid": [0.01, 0.02, 0.03]}}, scheduler="none")
    expected = [fit(task(), steps=10, lr=lr).score for lr in (0.01, 0.02, 0.03)]
    assert sweep.trials["score"].to_pylist() == expected


SHARED_NETWORK = Regression().model()


class Global(Regression):
    def model(self):
        return SHARED_NETWORK


def test_a_model_that_outlives_the_task_is_never_trained_twice(tune):
    sweep = tune(Global(), steps=2, space={"lr": {"grid": [0.01, 0.02]}}, scheduler="none")
    assert "an earlier trial has trained" in rows(sweep)[1]["error"]


def test_if_every_survivor_diverges_the_best_stopped_trial_gets_its_turn(fit, tune):
    class LateBlowUp(Bowl):
        def loss(self, model, batch):
            doomed = self.config.lr > 2e-3 and self.step > 40
            return super().loss(model, batch) * (math.nan if doomed else 1)

    settings = BOWL | {"steps": 100}
    sweep = tune(LateBlowUp(), space={"lr": {"grid": [4e-3, 3e-3, 1e-3, 1e-4]}}, **settings)
    assert [row["status"] for row in rows(sweep)] == ["diverged"] * 2 + ["finished", "stopped"]
    assert_same_run(sweep.best, fit(LateBlowUp(), lr=1e-3, **settings))


def test_a_full_disk_stops_the_sweep_and_costs_no_trial(tune, monkeypatch):
    write = folder.Folder._write

    def failing(self, name, *blocks):
        if self.path.endswith("0001") and "step-000000008" in name:
            raise OSError(28, "full")
        write(self, name, *blocks)

    settings = {"steps": 8, "checkpoint_every": 4, "trials": 3, "scheduler": "none"}
    with monkeypatch.context() as patch:
        patch.setattr(folder, "_RETRY_DELAYS", ())
        patch.setattr(folder.Folder, "_write", failing)
        with pytest.raises(raytrain.StorageError, match="No space left"):
            tune(Regression(), name="sweep", **settings)
    assert rows(tune(Regression(), name="sweep", **settings)) == rows(
        tune(Regression(), **settings)
    )


def test_a_default_yields_to_the_users_range_and_a_conflict_is_refused(tune):
    space = {"lr": {"log_uniform": [1e-6, 1e-5]}, "weight_decay": 0.1}
    assert rows(tune(Regression(), steps=1, trials=2, space=space))[0]["lr"] == 1e-5
    with pytest.raises(InputError, match="given another value too"):
        tune(Regression(), space=space, weight_decay=0.5)


@dataclasses.dataclass
class Shape:
    width: int = 8


class Shaped(Regression):
    def __init__(self, shape: Shape, activation: type = nn.Tanh, spare: int = 0):
        super().__init__(shape.width)


def test_best_toml_holds_a_tasks_objects_or_asks_for_them(tune, tmp_path):
    def again(task):
        settings = read_settings(f"{tune(task, steps=1, trials=1).path}/best.toml")
        return raytrain.fit(settings.pop("task"), storage=tmp_path, **settings)

    assert again(Shaped(Shape(3))).weights()["0.weight"].shape == (3, 4)
    with pytest.raises(InputError, match=r"task\.activation was .*ReLU.*could not be stored"):
        again(Shaped(Shape(3), nn.ReLU))


def test_attributes_set_after_construction_survive_a_task_setting(fit):
    task = Shaped(Shape(3))
    task.width = 5
    assert fit(task, steps=1, **{"task.spare": 1}).weights()["0.weight"].shape == (5, 4)


def test_a_sweep_is_not_extended_on_other_data(tune):
    task = Regression()
    tune(task, steps=2, trials=2, name="sweep")
    task.examples = 41
    with pytest.raises(InputError, match="examples in train: was 40, now 41"):
        tune(task, steps=2, trials=4, name="sweep")
    task.examples = 40
    assert "failed" not in tune(task, steps=2, trials=4, name="sweep").trials["status"].to_pylist()
