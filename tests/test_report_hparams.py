"""A sweep's event files, as the backend of TensorBoard's HParams view reads them."""

import pytest
from tensorboard import context
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups
from toys import Regression

from raytrain.report import write_hparams


def table(logdir):
    multiplexer = EventMultiplexer().AddRunsFromDirectory(str(logdir))
    multiplexer.Reload()
    provider = MultiplexerDataProvider(multiplexer, str(logdir))
    backend = backend_context.Context(TBContext(data_provider=provider))
    request = api_pb2.ListSessionGroupsRequest(
        slice_size=100, allowed_statuses=api_pb2.Status.values()
    )
    answer = list_session_groups.Handler(context.RequestContext(), backend, "", request).run()
    return {
        group.name: (
            {name: getattr(v, v.WhichOneof("kind")) for name, v in group.hparams.items()},
            {m.name.tag: (m.training_step, m.value) for m in group.metric_values},
            group.sessions[0].status,
        )
        for group in answer.session_groups
    }


def test_two_sweeps_in_one_folder_and_one_of_them_extended(tune, tmp_path):
    mixed = {"clip_norm": {"grid": [1.0, "none"]}, "check_split": {"grid": [True, False]}}
    grid = tune(Regression(), steps=4, name="grid", space=mixed, ema_decay=0.5)
    write_hparams(grid)
    settings = {"steps": 4, "name": "rates", "space": {"lr": {"log_uniform": [0.01, 0.1]}}}
    write_hparams(tune(Regression(), trials=1, **settings))
    rates = tune(Regression(), trials=2, **settings)
    write_hparams(rates)

    rows = table(tmp_path / "runs")
    assert len(rows) == 6
    for sweep in (grid, rates):
        for trial in sweep.records:
            name = f"{sweep.config.name}/trials/{trial.number:04d}/tensorboard"
            hparams, metrics, status = rows[name]
            expected = trial.settings | {"best_ema_decay": trial.ema_decay or 0}
            if sweep is grid:
                expected["clip_norm"] = "1" if trial.settings["clip_norm"] == 1 else "none"
            assert hparams == expected | {"status": trial.status}
            assert metrics["best/val/loss"] == (trial.steps, pytest.approx(trial.score))
            last = sweep.run(trial.number).metrics["train/loss"]
            assert metrics["train/loss"][1] == pytest.approx(last)
            assert status == api_pb2.STATUS_SUCCESS


def test_a_trial_that_has_changed_is_shown_as_it_is_now(tune):
    sweep = tune(Regression(), steps=2, trials=1)
    (trial,) = sweep.records
    write_hparams(sweep)
    (sweep.run(0).folder / "tensorboard").write("events.out.tfevents.9", b"")
    trial.status, trial.settings = "diverged", {"task.data": "s3://me:hunter2@bucket/x"}
    write_hparams(sweep)
    ((hparams, _, status),) = table(sweep.path).values()
    assert (hparams["task.data"], hparams["status"]) == ("s3://bucket/x", "diverged")
    assert status == api_pb2.STATUS_FAILURE
