"""Running out of memory, hangs, signals, and the saving that goes on beside training."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import (
    InOrder,
    Noisy,
    Regression,
    assert_close,
    assert_equal,
    assert_same_run,
    note,
    notes,
    plain_torch,
    series,
    values,
)

import raytrain
from raytrain.engine.jobs import Job, Report
from raytrain.engine.startup import check_split
from raytrain.engine.workbench import Workbench
from raytrain.engine.worker.group import Group
from raytrain.runtime.hangs import Attempt, Beat, Patience
from raytrain.runtime.mailbox import Mailbox
from raytrain.store import folder
from raytrain.store.snapshots import Copier, safetensors_blocks

SETTINGS = {"steps": 9, "batch_size": 8, "lr": 0.05, "ema_decay": 0.8, "checkpoint_every": 3}


def log_of(run):
    return Path(run.path, "log.txt").read_text()


class Greedy(InOrder):
    """From one step on, the last rank asks for too much memory, unless its batches are small."""

    def __init__(self, fits: int, onset: int = 4, log: str = os.devnull):
        super().__init__()
        self.fits, self.onset, self.log = fits, onset, log

    def loss(self, model, batch):
        last = self.worker_rank == int(os.environ.get("WORLD_SIZE", 1)) - 1
        if model.training and last and self.step >= self.onset and len(batch[0]) > self.fits:
            note(self.log, len(batch[0]))
            torch.empty(2**55, device=self.device)
        return super().loss(model, batch)


@pytest.mark.parametrize(("workers", "fits", "tried"), [(0, 2, [8, 4]), (2, 2, [4])])
def test_out_of_memory_halves_the_micro_batches_for_good(fit, tmp_path, workers, fits, tried):
    task = Greedy(fits, log=str(tmp_path / "log"))
    run = fit(task, workers, name="run", max_failures=0, **SETTINGS)
    assert_close(run.weights("last"), plain_torch(InOrder(), 9, 8, 0.05)[0])
    assert [step for step, _ in series(run, "train/loss")] == list(range(1, 10))
    assert run.config.micro_batch_size == fits
    assert "micro_batch_size=2" in log_of(run)
    assert fit(task, name="run", **SETTINGS | {"steps": 12}).step == 12
    assert notes(tmp_path / "log") == tried


@pytest.mark.parametrize("workers", [0, 2])
def test_out_of_memory_with_nothing_left_to_halve(fit, workers):
    with pytest.raises(
        raytrain.WorkerError, match=r"(?s)micro-batches of 1, which cannot.*2\*\*55"
    ):
        fit(Greedy(0), workers, micro_batch_size=1, **SETTINGS)


def test_micro_batches_whose_examples_interact_are_not_halved(fit):
    with pytest.raises(raytrain.WorkerError, match="check_split=false"):
        fit(Greedy(4), check_split=False, **SETTINGS)


def test_memory_that_no_batch_size_could_save_leaves_the_size_alone(fit):
    class Wasteful(Regression):
        def predict(self, model, batch):
            return batch[0]

        def metrics(self, predictions):
            raise MemoryError

    with pytest.raises(MemoryError):
        fit(Wasteful(), **SETTINGS)
    task = Greedy(0)
    with pytest.raises(raytrain.WorkerError, match="cannot shrink"):
        fit(task, name="run", **SETTINGS)
    task.fits = 8
    assert fit(task, name="run", **SETTINGS).config.micro_batch_size is None


def test_a_model_that_cannot_be_built_anew_is_not_trained_twice(fit):
    class Kept(Greedy):
        net = Regression().model()

        def model(self):
            return self.net

    with pytest.raises(raytrain.WorkerError, match="initial weights"):
        fit(Kept(4), steps=9, batch_size=8)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sweep_runs_out_of_memory_once(tune, fit, tmp_path, workers):
    task = Greedy(2, onset=0, log=str(tmp_path / "log"))
    sweep = tune(task, workers, steps=6, batch_size=8, trials=3, concurrency=1, max_failures=0)
    assert notes(tmp_path / "log") == ([4] if workers else [8, 4])
    assert "failed" not in sweep.trials["status"].to_pylist()
    assert "micro_batch_size = 2" in Path(sweep.path, "best.toml").read_text()


class Stuck(Noisy):
    """Rank 1 hangs in step 4 while `trigger` is there, and deletes it if it is empty."""

    def __init__(self, trigger: str = "", freeze: bool = False):
        super().__init__()
        self.trigger, self.freeze = trigger, freeze

    def loss(self, model, batch):
        if (
            model.training
            and self.worker_rank == 1
            and self.step == 4
            and os.path.exists(self.trigger)
        ):
            if not Path(self.trigger).read_text():
                os.unlink(self.trigger)
            if self.freeze:
                os.kill(os.getpid(), signal.SIGSTOP)
            threading.Event().wait()  # the line that hangs
        return super().loss(model, batch)


def test_a_hung_worker_is_named_and_replaced(fit, tmp_path):
    settings, trigger = SETTINGS | {"micro_batch_size": 4, "hang_seconds": 5}, tmp_path / "trigger"
    unbroken = fit(Stuck(), 2, **settings)
    for freeze, sign in ((False, "the line that hangs"), (True, "does not answer")):
        trigger.touch()
        run = fit(Stuck(str(trigger), freeze), 2, **settings)
        assert_same_run(run, unbroken)
        assert re.search(rf"(?s)Rank 1 \(process \d+ on .* has stood still .*{sign}", log_of(run))


def test_a_worker_that_always_hangs_ends_the_run(fit, tmp_path):
    (tmp_path / "trigger").write_text("always")
    with pytest.raises(raytrain.WorkerError, match=r"(?s)Rank 1 .* in step 4.*raise hang_seconds"):
        fit(Stuck(str(tmp_path / "trigger")), 2, hang_seconds=3, **SETTINGS)


def beat(rank, step, phase="training", waiting=False):
    return Beat("a", rank, 2, str(rank), "node", "run", phase, step, 0, 0, "stack", waiting)


def test_a_slow_run_earns_a_longer_wait():
    attempt = Attempt(Patience(None), 0)
    for now, step in ((0, 1), (200, 2), (2199, 2)):
        attempt.hear(beat(0, step), now)
        assert attempt.hang(now) is None
    assert attempt.hang(2201)[0].step == 2


def test_the_rank_that_is_behind_is_the_one_blamed():
    attempt = Attempt(Patience(None), 0)
    for now in (0, 301):
        attempt.hear(beat(0, 8), now)  # on a GPU it has run on, and waits in the user's own code
        attempt.hear(beat(1, 7), now)
    assert attempt.hang(299) is None
    assert attempt.hang(301)[0].rank == 1


def test_a_first_step_may_take_longer_than_hang_seconds():
    attempt = Attempt(Patience(60), 0)
    attempt.hear(beat(0, 0, "warming"), 0)
    assert attempt.hang(599) is None
    assert attempt.hang(601)


def test_a_frozen_worker_is_placed_by_those_that_wait_for_it():
    attempt = Attempt(Patience(5), 0)
    attempt.hear(beat(1, 0, "starting"), 0)
    for now in (0, 6):
        attempt.hear(beat(0, 4, waiting=True), now)
    assert attempt.hang(6)[1].endswith("6 s in step 4. Its process does not answer.")


def test_idle_workers_do_not_hang():
    attempt = Attempt(Patience(1), 0)
    attempt.hear(beat(0, 7, "idle"), 0)
    assert attempt.hang(10**6) is None


class Mortal(Noisy):
    """Dies once at each of the steps that `folder` has a file for."""

    def __init__(self, folder: str):
        super().__init__()
        self.folder = folder

    def loss(self, model, batch):
        import time

        if model.training and (trigger := Path(self.folder, str(self.step))).exists():
            time.sleep(0.5)  # for Ray to hear of the last checkpoint
            trigger.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().loss(model, batch)


def test_only_losses_without_progress_count_against_max_failures(fit, tmp_path):
    settings = {"steps": 9, "checkpoint_every": 1, "max_failures": 1}
    for step in "36":
        (tmp_path / step).touch()
    assert log_of(fit(Mortal(str(tmp_path)), 1, **settings)).count("Restarted at step") == 2
    (tmp_path / "0").touch()
    with pytest.raises(raytrain.WorkerError, match=r"max_failures=0 .* Rank 0 .* was lost"):
        fit(Mortal(str(tmp_path)), 1, steps=9, max_failures=0)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_this_process_saves_first(fit, tmp_path, how):
    class Signalled(Noisy):
        def after_step(self, model):
            if self.step == 5 and self.config.name == "run":
                signal.raise_signal(how)

    before = signal.getsignal(how)
    with pytest.raises(KeyboardInterrupt):
        fit(Signalled(), steps=9, name="run")
    assert signal.getsignal(how) == before
    assert raytrain.load(tmp_path / "runs/run").step == 5
    assert_same_run(fit(Signalled(), steps=9, name="run"), fit(Signalled(), steps=9))


def test_a_checkpoint_that_fails_after_a_signal_is_not_passed_off_as_taken(fit, tmp_path):
    class Signalled(Noisy):
        def after_step(self, model):
            (tmp_path / "runs/run/checkpoints").touch()
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(raytrain.StorageError, match="checkpoints"):
        fit(Signalled(), steps=9, name="run")


def test_a_trial_may_lose_any_number_of_groups_while_it_gets_on():
    async def lose_groups(saved_steps):
        mailbox = Mailbox(max_failures=1)
        answer = asyncio.ensure_future(mailbox.run(Job(0, {})))
        for name, saved in enumerate(saved_steps):
            await mailbox.exchange(name, None)
            await mailbox.group_ended(name, Report(error="lost"), True, False, saved)
        return bool((await asyncio.wait([answer], timeout=0.01))[0])

    assert not asyncio.run(lose_groups([1, 2, 3]))
    assert asyncio.run(lose_groups([1, 2, 2]))


def test_training_goes_on_while_one_checkpoint_is_written_as_it_was(fit, monkeypatch):
    class Counted(Noisy):
        def after_step(self, model):
            steps.append(self.step)
            if self.step == 6:
                reached.set()

    def held_up(self, name, *blocks):
        if name.endswith("000003/model.safetensors"):
            assert reached.wait(30)
            threading.Event().wait(0.2)
            assert steps[-1] == 6  # it waits there to take the next one
        write(self, name, *blocks)

    steps, reached, write = [], threading.Event(), folder.Folder._write
    with monkeypatch.context() as patch:
        patch.setattr(folder.Folder, "_write", held_up)
        run = fit(Counted(), keep_checkpoints="all", **SETTINGS)
    assert len(os.listdir(f"{run.path}/checkpoints")) == 3
    third = safetensors.torch.load_file(f"{run.path}/checkpoints/step-000000003/model.safetensors")
    assert_equal(third, fit(Counted(), **SETTINGS | {"steps": 3}).weights("last"))
    assert values(run, "perf/checkpoint_pause_seconds")[-1] > 0


def test_a_worker_that_has_been_replaced_writes_nothing_more(fit, tmp_path):
    class Replaced(Noisy):
        def after_step(self, model):
            if self.step == 2:
                (tmp_path / "runs/run/writer.json").write_text('"another"')

    with pytest.raises(raytrain.StorageError, match="Another worker has taken over"):
        fit(Replaced(), name="run", **SETTINGS)
    assert not list((tmp_path / "runs/run").glob("[cm]*/*"))


def test_a_deleted_checkpoint_is_missed(fit):
    import shutil

    run = fit(Noisy(), name="run", **SETTINGS)
    shutil.rmtree(f"{run.path}/checkpoints/step-000000009")
    assert_same_run(fit(Noisy(), name="run", **SETTINGS), fit(Noisy(), **SETTINGS))
    assert re.search(r"step 9 is gone.*\n.*Continuing from step 6", log_of(run))


DTYPES = [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex64]


@given(st.lists(st.tuples(st.sampled_from(DTYPES), st.lists(st.integers(0, 3), max_size=3))))
def test_the_safetensors_library_reads_what_is_written(kinds):
    copier = Copier()
    for _ in range(2):  # the second time, into the memory of the first
        state = {
            f"é{i}": (9 * torch.rand(shape)).to(dtype) for i, (dtype, shape) in enumerate(kinds)
        }
        state = {k: v.mT if v.ndim > 1 else v for k, v in state.items()}
        copies = {entry.path: entry.tensor for entry in copier({"x": state})["x"].entries}
        assert_equal(safetensors.torch.load(b"".join(safetensors_blocks(copies))), state)


COUNTS_THREADS = """
import sys, threading, psutil, torch, raytrain
import pyarrow  # its allocator has a thread

def native():
    every = {thread.id for thread in psutil.Process().threads()}
    return every - {thread.native_id for thread in threading.enumerate()}

class Wide(raytrain.Task):
    def model(self):
        return torch.nn.Linear(512, 512)

    def dataset(self, split):
        return torch.utils.data.TensorDataset(torch.ones(8, 512))

    def loss(self, model, batch):
        if model.training and self.step == 3:
            print("started:", len(native() - before))
        return model(batch[0]).square().mean()

    def preview(self, model, batch):
        return {"weight": model.weight.sigmoid()}

torch.set_num_threads(3)
torch.ones(512, 512).exp()
before = native()
raytrain.fit(
    Wide(), workers=0, gpus_per_worker=0, storage=sys.argv[1],
    steps=4, batch_size=8, eval_every=1, checkpoint_every=1,
)
"""


def test_writing_in_the_background_starts_no_second_team_of_torch_threads(tmp_path):
    script = tmp_path / "count.py"
    script.write_text(COUNTS_THREADS)
    printed = subprocess.check_output([sys.executable, script, tmp_path], text=True)
    assert re.findall(r"started: (\d+)", printed) == ["0"]


def test_init_from_takes_the_best_weights_and_nothing_else(fit, tune):
    source = fit(InOrder(), steps=4, batch_size=8, lr=0.1, ema_decay=0.5)
    sweep = tune(InOrder(), steps=4, batch_size=8, trials=2)
    for place, run in (
        (source.path, source),
        (source.weights_path, source),
        (sweep.path, sweep.best),
    ):

        class Loaded(InOrder):
            def model(self, weights=run.weights()):  # noqa: B008
                model = super().model()
                model.load_state_dict(weights)
                return model

        name = f"from-{Path(place).name}"
        fit(InOrder(), steps=2, batch_size=8, init_from=place, name=name)
        started = fit(InOrder(), steps=5, batch_size=8, init_from=place, name=name)
        assert_close(started.weights("last"), plain_torch(Loaded(), 5, 8, 1e-3)[0])
    with pytest.raises(raytrain.InputError, match=r"(?s)do not fit this model.*0\.weight"):
        fit(InOrder(width=3), steps=1, init_from=source.path)
    with pytest.raises(raytrain.InputError, match="no run or sweep"):
        fit(InOrder(), steps=1, init_from=source.path + "x")


def test_a_loss_that_a_later_growth_would_change_is_refused_at_the_start():
    class Summed(Regression):
        def loss(self, model, batch):
            return model(batch[0]).square().sum()

    config = raytrain.Config(steps=1, workers=(1, 2))
    bench = Workbench(Summed(), {}, config, Group())
    with pytest.raises(raytrain.InputError, match="depends on how the batch is split"):
        check_split(bench, Summed().model(), contextlib.nullcontext, config, print)


def test_micro_batches_that_leave_workers_idle_are_pointed_out(fit):
    run = fit(Regression(), 2, steps=1, batch_size=12, micro_batch_size=4)
    assert "idle 25% of the time" in log_of(run)


def test_a_trace_is_written_and_changes_nothing(fit):
    import gzip

    run = fit(Noisy(), profile=True, **SETTINGS)
    assert b"aten::addmm" in gzip.decompress(Path(run.path, "profile/rank-0.json.gz").read_bytes())
    assert_same_run(run, fit(Noisy(), **SETTINGS))
