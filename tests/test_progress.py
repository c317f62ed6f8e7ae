"""What a terminal and a log show, and what goes to a file."""

import contextlib
import io
import os
import pty
import re
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from test_watching import NOISY, Below, first_stop
from toys import Fragile, Regression, series, wait_for

from raytrain.cli.summaries import describe_run
from raytrain.config import Config
from raytrain.engine.measuring.gauge import Gauge
from raytrain.engine.worker.group import Group
from raytrain.output.live import showing
from raytrain.watching import Callback


class TwoLosses(Regression):
    def loss(self, model, batch):
        return {"fit_loss": super().loss(model, batch), "size_loss": model(batch[0]).abs().mean()}


@contextlib.contextmanager
def terminal(monkeypatch):
    """Standard error is a pseudo-terminal. Yields the bytes that reach it."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    (ours, theirs), seen = pty.openpty(), bytearray()

    def read():
        with open(ours, "rb", buffering=0) as file, contextlib.suppress(OSError):
            while data := file.read(4096):
                seen.extend(data)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(read)
        with open(theirs, "w", encoding="utf-8") as stream, contextlib.redirect_stderr(stream):
            yield seen
            assert sys.stderr is stream


def test_a_log_has_few_plain_lines_that_say_where_the_run_is(fit, capsys):
    run = fit(TwoLosses(), steps=200, batch_size=8, eval_every=1)
    shown = capsys.readouterr().err
    assert shown == Path(run.path, "log.txt").read_text()
    assert 20 <= shown.count("  step ") < 60
    assert re.search(
        r"step \d+/200 .* \(\d+%, epoch [\d.]+, \d+:\d\d elapsed, \d+:\d\d left", shown
    )
    last = shown.splitlines()[-1]
    assert "(100%, epoch 40.00, " in last
    for name in ("train/loss", "train/fit_loss", "train/size_loss", "train/epoch_loss", "val/loss"):
        assert f" {name}={run.metrics[name]:.4g} " in last


def test_the_time_left_leaves_out_a_slow_first_step(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: now)
    now = 0
    gauge = Gauge(Config(steps=2011), Group(), 0, None)
    now = 100
    assert gauge.measure(1, {}).position() == "0%, 1:40 elapsed"
    now = 120
    assert gauge.measure(11, {}).position() == "0%, 2:00 elapsed, 1:06:40 left"


def test_a_terminal_shows_the_run_as_it_goes_and_leaves_standard_output_alone(fit, monkeypatch):
    class Chatty(TwoLosses):
        def after_step(self, model):
            if self.step == 7:
                wait_for(lambda: b"step 6/10" in seen, 60)
                print("to a pipe")
                sys.stderr.write("[bold]mine[/]\n")  # a frame may come between print's two writes

    with terminal(monkeypatch) as seen, contextlib.redirect_stdout(io.StringIO()) as out:
        fit(Chatty(), steps=10, batch_size=8, name="[red]x")
    assert out.getvalue() == "to a pipe\n"
    assert b"\x1b[J[bold]mine[/]\r\n" in seen
    assert not re.search(rb"\d\d  step \d", seen)  # the log's own lines
    last = seen.decode().rpartition("\x1b[J")[2]
    for words in ("[red]x", "1 x cpu", "checkpoint at step 10", "100%, epoch 2.00", "size_loss="):
        assert words in last
    assert b"\x1b[?" not in seen  # no mode of the terminal is changed


def test_a_print_just_as_a_frame_goes_out_takes_it_away(monkeypatch):
    def flush_and_print():
        del stream.flush
        stream.flush()
        sys.stderr.write("mine\n")

    with terminal(monkeypatch) as seen:
        stream = sys.stderr
        stream.flush = flush_and_print
        with showing(lambda: "picture", wanted=True):
            wait_for(lambda: b"mine" in seen, 60)
    assert b"picture\x1b8\x1b[Jmine\r\n" in seen


def test_a_terminal_shows_a_sweeps_leaderboard_unless_told_not_to(tune, monkeypatch):
    with terminal(monkeypatch) as seen:
        sweep = tune(Regression(), steps=20, trials=2)
    assert re.search(rf"2 trials: .*{sweep.best.score:.4g} +finished", seen.decode(), re.DOTALL)
    with terminal(monkeypatch) as seen:
        sweep = tune(Regression(), steps=20, trials=2, progress=False)
    assert seen.decode().splitlines() == Path(sweep.path, "log.txt").read_text().splitlines()


def test_a_sweep_without_validation_does_not_call_its_score_val_loss(tune, monkeypatch):
    class Unvalidated(Regression):
        def dataset(self, split):
            return super().dataset(split) if split == "train" else None

    for _ in range(2):  # the second time, no trial is left to say so
        with terminal(monkeypatch) as seen:
            sweep = tune(Unvalidated(), steps=4, trials=2, name="sweep")
        shown = seen.decode() + Path(sweep.path, "log.txt").read_text()
        assert b"train/loss" in seen
        assert "val/loss" not in shown


def test_a_file_of_weights_is_named_only_if_it_is_the_whole_model(fit):
    class PartlyFrozen(Regression):
        def model(self):
            model = super().model()
            model[0].requires_grad_(False)
            return model

    whole, partial = (fit(task, steps=1) for task in (Regression(), PartlyFrozen()))
    assert f"Weights: {whole.weights_path}\n" in describe_run(whole)
    assert partial.weights_path not in describe_run(partial)
    assert "raytrain export" in describe_run(partial)


class Stale(Callback):
    def should_stop(self, evaluation):
        return evaluation.stale == 2


class Talking(Fragile):
    def setup(self):
        print("my own print")
        warnings.warn("my own warning", stacklevel=1)


def test_on_ray_a_lost_worker_changes_no_stop_and_rays_words_go_to_a_file(
    fit, cluster, monkeypatch, tmp_path, capfd
):
    settings = NOISY | {"micro_batch_size": 4, "checkpoint_every": 1}
    task = Talking(str(tmp_path / "trigger"), kill=True)
    (tmp_path / "trigger").write_text("3")
    with terminal(monkeypatch) as seen:
        run = fit(task, workers=2, patience=3, callbacks=[Below(0)], **settings)
    assert not os.path.exists(tmp_path / "trigger")
    assert run.step == first_stop(series(run, "val/loss"), patience=3) < 60
    out = capfd.readouterr().out
    assert "my own print" in out
    assert b"my own warning" in seen
    assert f"2 x cpu, checkpoint at step {run.step}" in seen.decode()
    assert "(raylet)" not in out + seen.decode()
    assert "(raylet) A worker died" in Path(run.path, "ray.txt").read_text()


def test_trials_on_ray_stop_early_where_they_do_in_one_process(tune):
    space = {"lr": {"grid": [0.1, 0.2]}}
    usual = {"steps": 60, "eval_every": 2, "batch_size": 8, "space": space, "concurrency": 1}
    here, there = (tune(Regression(), workers, **usual, callbacks=[Stale()]) for workers in (0, 1))
    assert here.trials["steps"] == there.trials["steps"]
    assert there.best.status == "stopped_early"
