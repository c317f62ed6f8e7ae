"""Runs and sweeps as each released format stored them. Never regenerate a folder in `formats/`."""

import shutil
from pathlib import Path

import pytest
from test_store import Distilled
from toys import Regression, assert_close, values

import raytrain
from raytrain.engine.data import shuffle

FORMATS = sorted((Path(__file__).parent / "formats").iterdir())
RUN = {"batch_size": 8, "lr": 0.05, "ema_decay": [0.5, 0.9], "eval_every": 3, "name": "run"}


class Stored(Distilled):
    """Frozen, tied and late-changing weights, and state of its own."""

    def model(self):
        model = super().model()
        del model["table"]
        return model


@pytest.mark.parametrize("release", FORMATS, ids=lambda path: path.name)
def test_a_run_opens_and_goes_on(fit, tmp_path, monkeypatch, release):
    run, fresh = raytrain.load(release / "run"), fit(Stored(), steps=6, **RUN | {"name": "fresh"})
    assert (run.status, run.step, run.config.decays) == ("finished", 6, [0.5, 0.9])
    assert (run.score, run.ema_decay) == (pytest.approx(fresh.score, rel=1e-4), fresh.ema_decay)
    assert values(run, "val/loss") == pytest.approx(values(fresh, "val/loss"), rel=1e-4)
    assert_close(run.weights(), fresh.weights())

    shutil.copytree(release / "run", tmp_path / "runs/run")
    fresh = fit(Stored(), steps=12, **RUN | {"name": "fresh"})
    monkeypatch.setattr(shuffle, "MOST_TO_HOLD", 1)  # as if the dataset were huge
    *_, continued = (fit(Stored(), steps=steps, **RUN) for steps in (9, 12))
    for ema in (None, 0.5, 0.9):
        assert_close(continued.weights("last", ema=ema), fresh.weights("last", ema=ema))


@pytest.mark.parametrize("release", FORMATS, ids=lambda path: path.name)
def test_a_sweep_opens(fit, release):
    sweep = raytrain.load(release / "sweep")
    assert sweep.trials["lr"].to_pylist() == [0.001, 0.05]
    assert sweep.trials["status"].to_pylist() == ["stopped", "finished"]
    assert sweep.run(0).score == sweep.trials["score"][0].as_py()
    assert_close(sweep.best.weights(), fit(Regression(), steps=10, lr=0.05).weights())
