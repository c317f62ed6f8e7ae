"""Object storage, credentials, and one driver for each name."""

import contextlib
import json
import os
import pickle
import re
import resource
import shlex
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import numpy as np
import psutil
import pytest
from ray.tune import Callback
from ray.tune.schedulers import FIFOScheduler
from s3_server import KEY, LOGIN, OFFLINE, SECRET, S3Server
from toys import Crash, Fragile, Noisy, Regression, assert_equal, assert_same_run, wait_for

import raytrain
from raytrain import cli
from raytrain.cli.summaries import describe_sweep
from raytrain.credentials import public
from raytrain.output import log, tensorboard
from raytrain.store import folder, history, holder, remote
from raytrain.store.folder import Folder

SETTINGS = {"steps": 9, "batch_size": 8, "ema_decay": 0.8, "checkpoint_every": 3, "eval_every": 3}
DATA = f"s3://{KEY}:{SECRET}@data/set?region=x&session_token=hidden"


@pytest.fixture(scope="module", autouse=True)
def server():
    """Before the cluster, whose workers inherit an environment with no credentials in it."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        files = dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
        for name, value in (OFFLINE | files).items():
            patch.setenv(name, value)
        with S3Server() as server:
            yield server


@pytest.fixture
def bucket(server, monkeypatch):
    monkeypatch.setattr(server, "fault", server.fault)
    return server.new_bucket()


@pytest.fixture
def storage(server, bucket, monkeypatch):
    """A URI for this process, which has its credentials in the environment."""
    for name, value in LOGIN.items():
        monkeypatch.setenv(name, value)
    return server.uri(bucket)


@pytest.fixture(params=["folder", "s3"])
def place(request, tmp_path):
    return Folder(tmp_path if request.param == "folder" else request.getfixturevalue("storage"))


def assert_no_secret(*contents):
    for content in contents:
        data = content.encode() if isinstance(content, str) else content
        for secret in (KEY.encode(), b"hidden"):
            assert secret not in data
            assert secret.hex().encode() not in data  # Tune's JSON holds pickles as hex


def command_here(*words):
    with contextlib.suppress(SystemExit):
        cli.app(list(words))


class Reader(Noisy):
    """Has a URI among its settings, and quotes it when it fails."""

    def __init__(self, data: str = ""):
        super().__init__()
        self.data = data

    def loss(self, model, batch):
        if self.config.lr > 1:
            raise OSError(f"Cannot open {self.data}")
        return super().loss(model, batch)


def test_a_run_is_interrupted_continued_and_pruned(fit, server, bucket, storage, tmp_path):
    task = Fragile(str(tmp_path / "trigger"))
    unbroken = fit(task, **SETTINGS)
    Path(task.trigger).write_text("7")
    with pytest.raises(Crash):
        fit(task, storage=storage, name="a b", **SETTINGS)
    assert raytrain.load(server.uri(bucket, "runs/a%20b")).step == 6
    run = raytrain.load(fit(task, storage=storage, name="a b", **SETTINGS).path)
    assert_same_run(run, unbroken)
    assert (run.config.storage, run.config.name) == (storage, "a b")

    files = {key.removeprefix("runs/a b/"): data for key, data in server.objects(bucket).items()}
    assert {name[:26] for name in files if name.startswith("checkpoints/")} == {
        "checkpoints/step-000000006",
        "checkpoints/step-000000009",
    }
    tops = {name.partition("/")[0] for name in files}
    records = {"run.json", "newest.json", "writer.json", "log.txt", "report.html"}
    assert tops == records | {"metrics", "tensorboard", "checkpoints", "weights"}
    assert b"Continuing from step 6" in files["log.txt"]
    weights = Folder(run.weights_path)
    assert weights.parent.read(weights.name) == Path(unbroken.weights_path).read_bytes()


def test_workers_get_the_drivers_endpoint_and_login(
    fit, cluster, server, bucket, monkeypatch, capfd
):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    storage = f"s3://{KEY}:{quote(SECRET, safe='')}@{bucket}/runs"
    outage = iter(range(4))  # more than Ray's own copy of a stock filesystem would sit out
    server.fault = lambda r: "snapshot" in r.path and next(outage, None) is not None and 503
    run = fit(Reader(DATA), 1, storage=storage, name="run", **SETTINGS)
    assert run.path == f"s3://{bucket}/runs/run"
    assert run.task_settings == {"data": "s3://data/set?region=x"}
    assert_same_run(run, fit(Reader(), **SETTINGS))
    shown = capfd.readouterr().err
    assert shown.count("step 9/9") == 2
    assert_no_secret(shown, repr(run), repr(run.config), *server.objects(bucket).values())


class Pausing(FIFOScheduler):
    """Has the trials' actors save and load through the filesystem that Tune pickles."""

    def on_trial_result(self, tune_controller, trial, result):
        return self.PAUSE


def test_a_sweep_on_ray_and_its_printed_command(
    tune, cluster, server, bucket, storage, tmp_path, capfd
):
    settings = {"space": {"lr": {"grid": [0.03, 2.0]}}, "steps": 4, "concurrency": 1}
    secret = server.uri(bucket, login=f"{KEY}:{SECRET}@")
    sweep = tune(Reader(DATA), 1, storage=secret, scheduler=Pausing(), eval_every=2, **settings)
    assert raytrain.load(sweep.path).trials["status"].to_pylist() == ["finished", "failed"]
    summary, files = describe_sweep(sweep), server.objects(bucket)
    assert any(key.endswith("tune/tuner.pkl") for key in files)
    assert any("/tune/0000/checkpoint_" in key for key in files)
    assert_no_secret(summary, *capfd.readouterr(), repr(sweep.config), *files.values())

    words = shlex.split(summary.rpartition("Train it again: raytrain ")[2])
    command_here(*words, "workers=0", "gpus_per_worker=0", f"storage={tmp_path}", "name=again")
    assert_equal(raytrain.load(tmp_path / "again").weights(), sweep.best.weights())


def test_a_sweep_is_continued_and_equals_one_in_a_folder(tune, cluster, server, bucket):
    class Interrupt(Callback):
        def on_trial_result(self, **info):
            signal.raise_signal(signal.SIGINT)

    settings = {"space": {"lr": {"grid": [1e-4, 0.03, 1e-3]}}, "steps": 10, "name": "sweep"}
    there = settings | {"storage": server.uri(bucket, login=f"{KEY}:{SECRET}@"), "concurrency": 1}
    with pytest.raises(KeyboardInterrupt):
        tune(Noisy(), 1, tune_callbacks=[Interrupt()], **there)
    sweep, here = tune(Noisy(), 1, **there), tune(Noisy(), **settings)
    assert sweep.trials == here.trials
    assert_same_run(sweep.best, here.best)
    assert {key[:22] for key in server.objects(bucket) if "safetensors" in key} == {
        "runs/sweep/trials/0001"
    }


def test_requests_for_a_checkpoint_and_for_a_trial(fit, tune, server, storage, monkeypatch):
    monkeypatch.setattr("raytrain.api._report_on", lambda result: None)  # it follows the training

    def requests(call, **settings):
        server.requests.clear()
        call(Regression(), storage=storage, **settings)
        # The holder's requests go by the clock.
        return sum(
            ".holder-" not in r.path and not re.search(r"prefix=runs/[^/]+/$", r.query)
            for r in server.requests
        )

    few, more = (requests(fit, steps=6, eval_every=6, checkpoint_every=n) for n in (3, 1))
    assert (more - few) / 4 <= 24
    trial = requests(tune, steps=4, eval_every=4, trials=3, scheduler="none") / 3
    assert trial <= 75


def test_the_log_stays_small_and_in_order(place, server, monkeypatch, capsys):
    monkeypatch.setattr(log, "PART_BYTES", 100)
    driver, worker = log.Log(place, echo=False), log.Log(place, echo=False)
    driver("before")
    follow = log.Follower(place)
    server.requests.clear()
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(worker, "abcdefghijkl"))
    follow()
    driver("between")
    log.Log(place, echo=False)("after")
    follow()
    shown = capsys.readouterr().err
    words = shown.split()[2::3]
    assert (sorted(words[:-2]), words[-2:]) == (list("abcdefghijkl"), ["between", "after"])
    assert b"".join(map(place.read, place.names())).decode().partition("before\n")[2] == shown
    assert len(place.names()) == (1 if place.is_local else 3)
    server.requests.clear()
    follow()
    assert [r.method for r in server.requests] == ([] if place.is_local else ["HEAD"])


def test_events_and_history_are_flushed_from_another_thread(storage, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setattr(tensorboard, "FILE_BYTES", 150)
    monkeypatch.setattr(history, "SEGMENT_ROWS", 5)
    run = Folder(storage)
    writers = tensorboard.EventWriter(run, 0), history.HistoryWriter(run, 0, print)
    with ThreadPoolExecutor(1) as thread:
        for step in range(1, 13):
            writers[0].scalars(step, {"x": step})
            writers[1].add(step, {"x": step})
            flushed = [thread.submit(writer.flush) for writer in writers]
            if step % 4 == 0:
                flushed[1].result()
    for name in run.names("tensorboard"):
        (tmp_path / name).write_bytes(run.read(f"tensorboard/{name}"))
    assert len(run.names("tensorboard")) >= 3
    steps = [event.step for event in EventAccumulator(str(tmp_path)).Reload().Scalars("x")]
    assert steps == history.read_history(run)["step"].to_pylist() == list(range(1, 13))


def test_blocks_are_written_in_order(place, monkeypatch):
    monkeypatch.setattr(remote, "_BYTES_IN_FLIGHT", 7)
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    place.write("file", b"head", array, b"", memoryview(b"end"))
    with pytest.raises(TypeError):
        place.write("file", b"head", "text")
    assert place.read("file") == b"head" + array.tobytes() + b"end"


def test_a_write_that_finds_no_room_leaves_the_old_file_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "_RETRY_DELAYS", ())
    Folder(tmp_path).write("file", b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with pytest.raises(raytrain.StorageError, match="File too large"):
            Folder(tmp_path).write("file", b"head", bytes(2**22))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


@pytest.mark.parametrize("stage", ["uploads", "partNumber=1", "partNumber=2"])
def test_a_failed_upload_leaves_no_stump(server, bucket, storage, monkeypatch, stage):
    monkeypatch.setattr(folder, "_RETRY_DELAYS", ())
    once = iter([400])
    server.fault = lambda request: stage in request.query and next(once, None)
    with pytest.raises(raytrain.StorageError, match="Cannot write s3://"):
        Folder(storage).write("file", b"head", bytes(11 * 2**20), b"end")
    assert not Folder(storage).exists("file")


@pytest.mark.parametrize("seconds_to_start", [0, 0.5])
def test_ctrl_c_does_not_cut_an_upload_short(server, storage, monkeypatch, seconds_to_start):
    main, start = threading.main_thread().ident, threading.Thread.start

    def start_and_lag(thread):  # on a busy machine, a new thread gets ahead of its starter
        start(thread)
        if threading.get_ident() == main:
            time.sleep(seconds_to_start)

    monkeypatch.setattr(threading.Thread, "start", start_and_lag)
    server.fault = lambda r: "uploads" in r.query and signal.pthread_kill(main, signal.SIGINT)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            Folder(storage).write("file", bytes(11 * 2**20), b"end")
    finally:
        signal.signal(signal.SIGINT, before)
    assert Folder(storage).read("file", 11 * 2**20) == b"end"


def test_a_passing_outage_is_waited_out(server, storage, monkeypatch):
    monkeypatch.setattr(folder, "_RETRY_DELAYS", ())
    outage = iter([503] * 5)
    server.fault = lambda request: next(outage, None)
    copy = pickle.loads(pickle.dumps(Folder(storage)))
    copy.write("file", b"data")
    assert copy.read("file") == b"data"


def test_a_wrong_bucket_login_or_endpoint_is_named_at_once(fit, server, bucket, storage):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nobody = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for uri, message in {
            server.uri("absent"): "there is no bucket 'absent'",
            server.uri(bucket, login=f"other:{SECRET}@"): "Check the credentials",
            storage.replace(server.url, nobody): "Check the endpoint",
            DATA: "session_token",
            f"s4://{KEY}:{SECRET}@bucket/runs": "Cannot use s4://bucket/runs",
        }.items():
            for call in (raytrain.load, lambda uri: fit(Regression(), storage=uri)):
                server.requests.clear()
                with pytest.raises(raytrain.StorageError, match=message) as caught:
                    call(uri)
                assert_no_secret(str(caught.value))
                assert len(server.requests) <= 2


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("s3://k:a/b+c@bucket/runs@2?region=x", "s3://bucket/runs@2?region=x"),
        ("s3://k:12/b@bucket", "s3://bucket"),
        ("s3:/k:a%2Fb@bucket/a", "s3:/bucket/a"),
        ("ftp://me:a?b#c@host:21/a", "ftp://host:21/a"),
        ("postgresql://me:p@ss@host:5432/db", "postgresql://host:5432/db"),
        ("https://token@host/a?X-Amz-Signature=a/b&v=1&sig=c&api_key=d", "https://host/a?v=1"),
        ("abfs://box:key@account.dfs.example/a?sig=x", "abfs://box@account.dfs.example/a"),
        (
            "s3://b/a?endpoint_override=http://u:p@host:9",
            "s3://b/a?endpoint_override=http://host:9",
        ),
        ("No 'gs://k:s@b/a?token=t' or s3://k:s@c.", "No 'gs://b/a' or s3://c."),
        ("hdfs://host:8020/users/me@corp?sort_key=a", "hdfs://host:8020/users/me@corp?sort_key=a"),
        ("gs://anonymous@bucket/a", "gs://anonymous@bucket/a"),
        ("/data/a:b@c?token=1", "/data/a:b@c?token=1"),
    ],
)
def test_public(given, shown):
    assert public(given) == shown


def test_a_pasted_password_reaches_the_client_as_it_is():
    for password in (SECRET, quote(SECRET, safe="")):
        child = Folder(f"s3://{KEY}:{password}@bucket/runs?region=us-east-1") / "run"
        assert remote.options_of(Folder(child.location).fs)["secret_key"] == SECRET


def test_refusals_do_not_quote_credentials(fit, tune, command):
    for call, settings in [
        (fit, {"name": DATA}),
        (fit, {"task.width": DATA}),
        (tune, {"space": {"task.data": {"grid": [DATA, ""]}}, "minimize": "val/loss"}),
    ]:
        with pytest.raises(raytrain.InputError, match=r"s3://data/set|credentials") as caught:
            call(Reader if call is tune else Regression, **settings)
        assert_no_secret(str(caught.value))
    done = command("fit", "digits", f"--storage={DATA}")
    assert done.returncode == 2
    assert_no_secret(done.stderr)


def test_a_run_goes_on_after_its_tasks_credentials_change(fit):
    record = Path(fit(Reader(DATA), name="run", steps=1).path, "run.json")
    record.write_text(record.read_text().replace("s3://data", "s3://as:stored-before@data"))
    assert fit(Reader(DATA.replace(KEY, "newer")), name="run", steps=2).step == 2


HOLD = """
import sys
from raytrain.store.folder import Folder
from raytrain.store.holder import held
with held(Folder(sys.argv[1]), print):
    print(flush=True)
    __import__("signal").pause()
"""


def test_a_live_holder_is_named_and_a_killed_one_is_passed(fit, tune, place, command, capsys):
    process = command.start((place / "run").location, program=("-c", HOLD))
    try:
        assert process.stdout.readline()
        before = place.names("run")
        for call in (fit, tune):
            who = f"in use by process {process.pid} on {socket.gethostname()}"
            with pytest.raises(raytrain.InputError, match=who):
                call(Regression(), storage=place.location, name="run")
        assert place.names("run") == before
        process.kill()
        wait_for(lambda: psutil.Process(process.pid).status() == psutil.STATUS_ZOMBIE)
        assert fit(Regression(), steps=1, storage=place.location, name="run").step == 1
    finally:
        process.kill()
        process.communicate()
    assert "Waiting" not in capsys.readouterr().err
    assert not [name for name in place.names("run") if name.startswith(".")]


def test_a_holder_on_another_host_is_judged_by_its_beats(place, monkeypatch):
    monkeypatch.setattr(holder, "_SECONDS_BETWEEN_BEATS", 0.02)
    with holder.held(place, print), monkeypatch.context() as patch:
        patch.setattr(holder, "_machine", lambda: "another")
        patch.setattr(holder, "_BEATS_MISSED_BY_THE_DEAD", 10_000)
        with pytest.raises(raytrain.InputError, match="in use by"), holder.held(place, print):
            pass
    said = []
    place.write(".holder-dead", json.dumps({"host": "far", "pid": 1, "machine": "x"}).encode())
    place.write(".holder-empty")
    with holder.held(place, said.append):
        assert len(place.names()) == 1
    assert any("process 1 on far" in line for line in said)


def test_of_two_that_start_together_one_goes_on(place, monkeypatch):
    together, ended, beat = threading.Barrier(2), threading.Barrier(2), holder._Holder._beat

    def beat_in_step(self):
        if not hasattr(self, "met"):  # both have found the folder free
            self.met = together.wait(60)
        beat(self)

    def start(_):
        try:
            with holder.held(place, print):
                ended.wait(60)
                return True
        except raytrain.InputError:
            ended.wait(60)
            return False

    monkeypatch.setattr(holder._Holder, "_beat", beat_in_step)
    with ThreadPoolExecutor(2) as threads:
        assert sorted(threads.map(start, range(2))) == [False, True]


def test_a_holder_that_was_taken_for_dead_stops(tmp_path, monkeypatch):
    def remove_the_file():  # again and again, since a beat may be under way
        for path in tmp_path.glob(".holder-*"):
            path.unlink()

    def go_on_regardless():
        with holder.held(Folder(tmp_path), print):
            wait_for(remove_the_file, 60)

    monkeypatch.setattr(holder, "_SECONDS_BETWEEN_BEATS", 0.02)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(raytrain.StorageError, match="no longer holds"):
            go_on_regardless()
    finally:
        signal.signal(signal.SIGINT, before)
