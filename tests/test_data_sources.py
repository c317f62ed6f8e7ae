"""Hugging Face datasets, streams and Ray Data, alone and on several workers."""

import os
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info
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
from raytrain import InputError
from raytrain.engine.workbench import Workbench
from raytrain.engine.worker.group import Group

SETTINGS = {"steps": 7, "batch_size": 8, "lr": 0.01, "ema_decay": None, "eval_every": 7}


@pytest.fixture
def datasets():
    """Not at the top, since every Ray worker imports this module."""
    import datasets

    return datasets


def columns(split):
    x, y = points(40, 0) if split == "train" else points(11, 1)
    return {"x": x.numpy(), "y": y.numpy(), "id": torch.arange(len(x)).numpy()}


def rows(split):
    of = columns(split)
    return [dict(zip(of, row, strict=True)) for row in zip(*of.values(), strict=True)]


class Rows(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


class Sized(Rows):
    def __len__(self):
        return len(self.make())


def task_on(make, log=None, base=Regression):
    class OnSource(base):
        def dataset(self, split):
            return make(split)

        def loss(self, model, batch):
            if log and model.training:
                note(log, [self.step, batch["id"].tolist()])
            # torch collates a list of numbers as one tensor for each of its places.
            x, y = (torch.stack(v, 1) if isinstance(v, list) else v for v in map(batch.get, "xy"))
            return super().loss(model, (x.float(), y.float()))

        def predict(self, model, batch):
            return batch["id"]

        def metrics(self, predictions):
            ids = [int(i) for i in predictions]
            return {"once": sorted(ids) == list(range(11)), "in_order": ids == list(range(11))}

    return OnSource


def assert_trained_in_order(run):
    assert_close(run.weights("last"), plain_torch(InOrder(), 7, 8, 0.01)[0])
    model, (x, y) = Regression().model(), points(11, 1)
    model.load_state_dict(run.weights("last"))
    assert run.metrics["val/loss"] == pytest.approx((model(x) - y).square().mean().item())
    assert run.metrics["val/in_order"] == 1


def ids_by_step(log):
    steps = {}
    for step, ids in notes(log):
        steps[step] = sorted(steps.get(step, []) + ids)
    return steps


@pytest.mark.parametrize("kind", [None, "torch"])
def test_hugging_face_datasets_work_as_they_are(fit, datasets, kind):
    train, val = (datasets.Dataset.from_dict(columns(split)) for split in ("train", "val"))
    sets = {"train": train, "val": datasets.DatasetDict(a=val, b=val)}
    task = task_on(lambda split: sets[split].with_format(kind), base=InOrder)
    run = fit(task(), loader_workers=1, **SETTINGS)
    assert_trained_in_order(run)
    assert run.metrics["val/a/once"] == run.metrics["val/b/once"] == 1


def test_a_hugging_face_stream_is_shuffled_anew_each_pass(fit, datasets, tmp_path):
    def stream(split):
        data = datasets.Dataset.from_dict(columns(split)).to_iterable_dataset(num_shards=4)
        return (data.shuffle(seed=0) if split == "train" else data).with_format("torch")

    run = fit(task_on(stream, tmp_path / "ids")(), steps=2, batch_size=40, loader_workers=2)
    (_, first), (_, second) = notes(tmp_path / "ids")
    assert sorted(first) == sorted(second) == list(range(40))
    assert first != second
    assert run.metrics["val/in_order"] == 1


def test_a_stream_that_splits_itself_by_loader_process_is_read_whole(fit):
    def stream(split):
        info = get_worker_info()
        return rows(split)[info.id :: info.num_workers] if info else rows(split)

    task = task_on(lambda split: Rows(lambda: stream(split)))
    assert_trained_in_order(fit(task(), loader_workers=2, micro_batch_size=3, **SETTINGS))


@pytest.mark.parametrize("micro_batch_size", [4, 3])
def test_a_stream_continues_at_its_place(fit, tmp_path, micro_batch_size):
    failures = [Crash()]

    class Failing(Regression):
        def loss(self, model, batch):
            if self.step == 12 and model.training and failures:
                raise failures.pop()
            return super().loss(model, batch)

    def run(log, **settings):
        def shuffled(split):
            return Rows(lambda: random.sample(rows(split), len(rows(split))))

        task = task_on(shuffled, tmp_path / log, Failing)
        return fit(task(), steps=16, batch_size=8, checkpoint_every=12, **settings)

    with pytest.raises(Crash):
        run("before", name="broken", micro_batch_size=4)
    continued = run("after", name="broken", micro_batch_size=micro_batch_size)
    unbroken = run("whole", micro_batch_size=4)
    whole = ids_by_step(tmp_path / "whole")
    assert ids_by_step(tmp_path / "after") == {step: whole[step] for step in range(12, 16)}
    if micro_batch_size == 4:
        assert_same_run(continued, unbroken)


def test_a_stream_gives_previews_epochs_and_a_note(fit):
    class Shown(task_on(lambda split: Sized(lambda: rows(split)))):
        def preview(self, model, batch):
            assert batch["id"].tolist() == list(range(8))
            return {}

    assert fit(Shown(), epochs=1.5, batch_size=8).step == 8
    assert (
        "Only indexed data promises" in Workbench(Shown(), {}, raytrain.Config(), Group()).notes[0]
    )


def test_a_loss_that_depends_on_the_split_is_noticed_on_a_stream(fit):
    class Summed(task_on(lambda split: Rows(lambda: rows(split)))):
        def loss(self, model, batch):
            return model(batch["x"]).square().sum()

    with pytest.raises(InputError, match="depends on how the batch is split"):
        fit(Summed(), micro_batch_size=4, **SETTINGS)


def test_bad_sources_say_what_is_wrong(fit, datasets):
    def spent(split):
        once = iter(rows(split) * 2)
        return Rows(lambda: once)

    def shrinking(split):
        sizes = iter([11, 11, 11, 9])
        return Rows(lambda: rows(split)[: next(sizes)]) if split == "val" else rows(split)

    for task, settings, message in [
        (task_on(lambda s: Rows(lambda: rows(s))), {"epochs": 1}, "no __len__. Set steps"),
        (task_on(lambda s: Rows(list)), {}, r"dataset\('train'\) is empty"),
        (task_on(lambda s: Rows(lambda: rows(s)), base=InOrder), {}, "needs indexed data"),
        (task_on(lambda s: spent(s) if s == "train" else None), {}, "no example in pass 2"),
        (task_on(shrinking), {"steps": 1}, "gave 11 examples at first, and now fewer"),
        (task_on(lambda s: datasets.DatasetDict(a=[])), {}, r"gave a dict of \['a'\]"),
    ]:
        with pytest.raises(InputError, match=message):
            fit(task(), batch_size=8, **settings)


def test_workers_share_a_whole_stream_and_count_each_validation_row_once(fit):
    def sources(split):
        rank = int(os.environ["RANK"])
        if split == "train":
            return Rows(lambda: rows(split))
        return {
            "whole": Rows(lambda: rows(split)),
            "uneven": Rows(lambda: rows(split)[10:] if rank else rows(split)[:10]),
            "one share empty": Rows(lambda: rows(split) if rank else []),
            "unseeded": Rows(lambda: random.Random().sample(rows(split), 11)),
        }

    run = fit(task_on(sources)(), 2, micro_batch_size=3, **SETTINGS)
    assert_close(run.weights("last"), plain_torch(InOrder(), 7, 8, 0.01)[0])
    assert run.metrics["val/once"] == 1
    assert run.metrics["val/whole/in_order"] == run.metrics["val/uneven/in_order"] == 1


def test_uneven_shares_of_a_stream_that_splits_itself_go_round_and_continue(fit, tmp_path):
    def sources(split):
        share = slice(7, 10) if os.environ["RANK"] == "1" else slice(7)
        return Rows(lambda: rows(split)[share]) if split == "train" else None

    task = task_on(sources, tmp_path / "ids")
    for steps in (2, 5):
        fit(task(), 2, name="a", steps=steps, batch_size=4, ema_decay=None)
    assert ids_by_step(tmp_path / "ids") == {
        step: sorted(i for n in (2 * step, 2 * step + 1) for i in (n % 7, 7 + n % 3))
        for step in range(5)
    }
    with pytest.raises(InputError, match="some shares would never be read"):
        fit(task(), 2, steps=1, batch_size=4, micro_batch_size=4)


def test_parquet_gives_the_same_run_on_two_workers(fit, tmp_path):
    for split in ("train", "val"):
        table = pa.table({name: list(column) for name, column in columns(split).items()})
        pq.write_table(table, tmp_path / split, row_group_size=3)
    task = task_on(lambda split: raytrain.ParquetDataset(tmp_path / split, window=3))
    one, two = (fit(task(), workers, micro_batch_size=3, **SETTINGS) for workers in (0, 2))
    assert_close(two.weights("last"), one.weights("last"))
    assert two.metrics["val/in_order"] == 1


def ray_data(split):
    import ray.data

    of = columns(split)
    numbers = ray.data.range(len(of["id"]), override_num_blocks=3)
    return numbers.map_batches(lambda batch: {k: v[batch["id"]] for k, v in of.items()})


def test_ray_data_is_shared_out_and_continues_with_an_idle_worker(fit):
    settings = SETTINGS | {"name": "a"}
    fit(task_on(ray_data)(), 2, **settings | {"steps": 3, "micro_batch_size": 3})
    del settings["steps"]
    run = fit(task_on(ray_data)(), 2, epochs=1.4, micro_batch_size=8, **settings)
    assert_trained_in_order(run)


def test_ray_data_without_a_free_cpu_is_refused(fit):
    with pytest.raises(InputError, match="Ray Data needs a free CPU"):
        fit(task_on(ray_data)(), 1, cpus_per_worker=4, steps=1)
