"""Parquet files as a dataset."""

import itertools
import os
import pickle
import subprocess
import sys
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import Subset
from toys import (
    Crash,
    InOrder,
    Regression,
    assert_close,
    assert_same_run,
    note,
    notes,
    plain_torch,
    points,
)

import raytrain
from raytrain import InputError, ParquetDataset
from raytrain.engine.data.sampler import Sampler
from raytrain.engine.workbench import Workbench
from raytrain.engine.worker.group import Group


def write(path, columns, rows_per_group=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=rows_per_group, **options)
    return path


@pytest.fixture
def folder(tmp_path):
    """The examples of `Regression`, in two files a split and three rows a group."""
    vector = partial(pa.array, type=pa.list_(pa.float32()))
    for split, (x, y) in {"train": points(40, 0), "val": points(11, 1)}.items():
        for name, rows in {"a": slice(7), "b": slice(7, None)}.items():
            columns = {"x": vector(x[rows].tolist()), "y": vector(y[rows].tolist())}
            write(tmp_path / "data" / split / f"{name}.parquet", columns, 3)
    return tmp_path / "data"


@pytest.fixture
def reads(monkeypatch):
    """The row groups that this process reads."""
    seen, read = [], pq.ParquetFile.read_row_group

    def noted(file, number, *args, **kwargs):
        seen.append(number)
        return read(file, number, *args, **kwargs)

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", noted)
    return seen


def on_parquet(make, base=Regression):
    class OnParquet(base):
        def dataset(self, split):
            return make(split)

        def loss(self, model, batch):
            return super().loss(model, list(batch.values()) if isinstance(batch, dict) else batch)

    return OnParquet


class Pairs(ParquetDataset):
    def transform(self, row):
        return row["x"], row["y"]


class OwnIndexing(ParquetDataset):
    def __getitem__(self, index):
        row = super().__getitem__(index)
        return row["y"], row["x"]


def jitter(row):
    return torch.from_numpy(row["x"]) + 0.1 * torch.rand(4), row["y"]


@pytest.mark.parametrize(
    "kind",
    [
        ParquetDataset,
        Pairs,
        partial(ParquetDataset, columns=["y", "x"], transform=lambda row: (row["x"], row["y"])),
        partial(OwnIndexing, transform=lambda row: {"x": row["y"], "y": row["x"]}),
    ],
)
def test_it_trains_like_plain_torch(fit, folder, kind):
    task = on_parquet(lambda split: kind(folder / split), InOrder)()
    run = fit(task, steps=7, batch_size=8, micro_batch_size=3, lr=0.01, ema_decay=None)
    assert_close(run.weights("last"), plain_torch(InOrder(), 7, 8, 0.01)[0])
    model, (x, y) = task.model(), points(11, 1)
    model.load_state_dict(run.weights("last"))
    assert run.metrics["val/loss"] == pytest.approx((model(x) - y).square().mean().item())


def test_neither_an_interruption_nor_loader_processes_change_a_run(fit, folder):
    failures = [Crash()]

    class Failing(on_parquet(lambda s: ParquetDataset(folder / s, transform=jitter, window=3))):
        def loss(self, model, batch):
            if self.step == 4 and failures:
                raise failures.pop()
            return super().loss(model, batch)

    settings = {"steps": 9, "batch_size": 8, "micro_batch_size": 4, "checkpoint_every": 3}
    with pytest.raises(Crash):
        fit(Failing(), name="broken", **settings)
    continued = fit(Failing(), name="broken", loader_workers=2, **settings)
    assert_same_run(continued, fit(Failing(), **settings))


def test_loader_processes_transform_but_do_not_read(fit, folder, tmp_path, reads):
    def noted(row):
        note(tmp_path / "pids", os.getpid())
        return row

    task = on_parquet(lambda s: ParquetDataset(folder / s, None, noted) if s == "train" else None)
    fit(task(), steps=5, batch_size=8, loader_workers=2, check_split=False)
    assert len(set(notes(tmp_path / "pids")) - {os.getpid()}) == 2
    assert len(reads) == 14


def test_an_epoch_reads_each_row_group_once_and_holds_a_window(tmp_path, reads):
    path = write(tmp_path / "a.parquet", {"id": np.arange(2000)}, 100)

    class ByLength(on_parquet(lambda s: ParquetDataset(path, window=4) if s == "train" else None)):
        def lengths(self, dataset):
            return np.arange(2000) * 7 % 13

    config = raytrain.Config(steps=16, batch_size=125, micro_batch_size=5)
    bench, ids = Workbench(ByLength(), {}, config, Group()), []
    for _, batch in bench.training_batches(config, 0):
        ids += batch["id"].tolist()
        assert len(bench.train.dataset._held) <= 4
    assert sorted(ids) == list(range(2000))
    assert sorted(reads) == list(range(20)) != reads
    assert len({row // 100 for row in ids[:125]}) == 4


def test_each_epoch_mixes_other_row_groups(tmp_path):
    data = ParquetDataset(write(tmp_path / "a.parquet", {"id": np.arange(640)}, 10))
    assert data.window == 16
    first, second = itertools.islice(Sampler(Regression(), data, 0, None).batches(0, 640), 2)
    assert set(first[:160] // 10) != set(second[:160] // 10)


def test_an_order_that_scatters_reads_is_pointed_out(folder):
    def notes_of(task):
        return Workbench(task(), {}, raytrain.Config(), Group()).notes

    small = partial(ParquetDataset, folder / "train", window=2)
    assert not notes_of(on_parquet(lambda _: small()))
    assert not notes_of(on_parquet(lambda _: small(window=14), InOrder))
    assert "row groups" in notes_of(on_parquet(lambda _: small(), InOrder))[0]
    assert "row groups" in notes_of(on_parquet(lambda _: Subset(small(), [1, 2])))[0]


@pytest.mark.parametrize("rows_per_group", [1, 2, 4])
def test_values_keep_their_types_and_nulls(tmp_path, rows_per_group):
    columns = {
        "big": [2**60 + 1, None, 3, 4],
        "half": pa.array([0.5, 1, None, 2], pa.float32()),
        "flag": [True, False, None, True],
        "text": ["a", None, "", "d"],
        "bytes": [b"\x00", b"", None, b"d"],
        "ragged": pa.array([[1, 2], [], None, [3, None]], pa.list_(pa.int16())),
        "grid": [[[1, 2], [3, 4]], [[5, 6], [7, 8]], [[1], [2, 3]], [[9]]],
        "record": [{"a": 1}, {"a": None}, None, {"a": 2}],
        "label": pa.array(["x", "y", "x", None]).dictionary_encode(),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(24).reshape(4, 2, 3)),
    }
    data = ParquetDataset(write(tmp_path / "a.parquet", columns, rows_per_group), window=1)
    expected = pa.table(columns).to_pydict() | {"tensor": np.arange(24).reshape(4, 2, 3).tolist()}
    indices = [3, 0, 2, 1, 0]
    for name, column in data.read(indices).items():
        plain = [value.tolist() if hasattr(value, "tolist") else value for value in column]
        assert plain == [expected[name][i] for i in indices], name
    first = data[0]
    assert [first[name].dtype for name in ("big", "half", "ragged")] == ["i8", "f4", "i2"]
    first["grid"] += 1
    first["ragged"] += 1
    assert (data[-4]["grid"][0, 0], data[0]["ragged"][0]) == (1, 1)
    assert len(list(pickle.loads(pickle.dumps(data)))) == 4


@pytest.mark.parametrize(
    ("values", "reason"), [([1, None], "it has nulls"), ([[1], [2, 3]], "stack expects")]
)
def test_a_column_that_makes_no_batch_is_named(fit, tmp_path, values, reason):
    path = write(tmp_path / "a.parquet", {"odd": values})
    with pytest.raises(InputError, match=f"Column 'odd' .* {reason}"):
        fit(on_parquet(lambda _: ParquetDataset(path))(), steps=1, batch_size=2)


def test_a_folder_is_read_in_order_of_name_without_its_stray_files(tmp_path):
    root = tmp_path / "_out"
    write(root / "b" / "0.parquet", {"id": [2, 3]})
    write(root / "a.parquet", {"id": [0, 1]})
    write(root / "empty.parquet", {"other": pa.array([], pa.string())})
    write(root / "_temporary" / "0.parquet", {"id": [9]})
    for name in ("_SUCCESS", ".DS_Store", "._a.parquet", "a.parquet.crc", "README.md"):
        (root / name).write_text("stray")
    bare = write(tmp_path / "000000_0", {"id": [4]})
    assert [row["id"] for row in ParquetDataset([root.as_uri(), bare])] == [0, 1, 2, 3, 4]


def test_bad_input_says_what_is_wrong(tmp_path):
    good = write(tmp_path / "good.parquet", {"label": [1], "text": ["a"]})
    other = write(tmp_path / "other.parquet", {"label": [1.5], "text": ["a"]})
    fewer = write(tmp_path / "fewer.parquet", {"text": ["a"]})
    empty = write(tmp_path / "empty.parquet", {"label": pa.array([], pa.int64())})
    (cut := tmp_path / "cut.parquet").write_bytes(good.read_bytes()[:-20])
    (tmp_path / "bare").mkdir()
    for arguments, message in [
        ((good, ["lable"]), "no column 'lable'. Did you mean 'label'. Its columns: label, text"),
        ((good, "label"), "must be a list of names"),
        ((good, None, None, 0), "window must be"),
        (([good, other],), "'label' is int64 in .*good.parquet and double in .*other.parquet"),
        (([good, fewer],), "'label' is int64 in .*good.parquet and missing in .*fewer.parquet"),
        (([good, cut],), "Cannot read the Parquet file .*cut.parquet"),
        ((empty,), "no row in .*empty.parquet"),
        (([],), "empty list"),
        ((tmp_path / "bare",), "holds no file that ends in .parquet"),
        ((tmp_path / "gone",), "Cannot find .*gone"),
    ]:
        with pytest.raises(InputError, match=message):
            ParquetDataset(*arguments)
    assert len(ParquetDataset([good, other, fewer], ["text"])) == 3


def test_a_file_that_is_damaged_inside_or_replaced_is_named(tmp_path):
    options = {"compression": None, "write_page_checksum": True, "use_dictionary": False}
    path = write(tmp_path / "a.parquet", {"id": np.arange(1000)}, **options)
    content = bytearray(path.read_bytes())
    content[4000] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"Cannot read the Parquet file .*a\.parquet"):
        ParquetDataset(path)[0]
    data = ParquetDataset(path)
    write(path, {"id": [1]})
    with pytest.raises(InputError, match=r"a\.parquet has changed"):
        data[0]


def test_an_object_store_is_read_and_its_credentials_stay_out_of_messages(folder, monkeypatch):
    from moto.server import ThreadedMotoServer

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        _, port = server.get_host_and_port()
        options = f"?scheme=http&region=us-east-1&endpoint_override=127.0.0.1:{port}"
        uri = f"s3://someone:hunter2@bucket/%s{options}"
        store, _ = pa.fs.FileSystem.from_uri(uri % "" + "&allow_bucket_creation=true")
        store.create_dir("bucket/train")
        pa.fs.copy_files(str(folder / "train"), "bucket/train", destination_filesystem=store)
        store.open_output_stream("bucket/bad.parquet").close()
        data = ParquetDataset(uri % "train")
        assert np.array_equal(data.read(range(40))["x"], points(40, 0)[0])
        shown = [repr(data)]
        for arguments in [
            (uri % "train", ["z"]),
            (uri % "bad.parquet",),
            (uri % "gone",),
            ("unknown://someone:hun/ter2@bucket/a",),
        ]:
            with pytest.raises(InputError, match="://bucket/") as caught:
                ParquetDataset(*arguments)
            shown.append(str(caught.value))
        assert not any(word in text for text in shown for word in ("someone", "ter2"))
    finally:
        server.stop()


def test_importing_raytrain_loads_no_pyarrow_and_the_dataset_no_torch():
    code = "import sys, raytrain; print(*sys.modules); raytrain.ParquetDataset; print(*sys.modules)"
    before, after = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert not {"torch", "ray", "pyarrow"} & set(before.split())
    assert not {"torch", "ray"} & set(after.split())
