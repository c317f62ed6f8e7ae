"""Training from Parquet at two sizes: `python benchmarks/large_data.py [ROWS]`.

Each size is one epoch through `raytrain.fit(workers=0)` on one thread, in a new process. Memory
should not grow with the data, and the speed should not fall.
"""

import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import raytrain

ROWS, FEATURES, CLASSES = 400_000, 64, 10
GROUP_ROWS, FILE_ROWS, BATCH_SIZE = 10_000, 200_000, 256


class Classifier(raytrain.Task):
    def __init__(self, data: str):
        self.data = data

    def model(self):
        from torch import nn

        return nn.Sequential(nn.Linear(FEATURES, 256), nn.ReLU(), nn.Linear(256, CLASSES))

    def dataset(self, split):
        return raytrain.ParquetDataset(self.data) if split == "train" else None

    def loss(self, model, batch):
        from torch.nn.functional import cross_entropy

        return cross_entropy(model(batch["x"]), batch["y"])


def write(folder, rows):
    rng = np.random.default_rng(0)
    for first in range(0, rows, FILE_ROWS):
        x = rng.random((min(FILE_ROWS, rows - first), FEATURES), np.float32)
        vectors = pa.FixedSizeListArray.from_arrays(x.ravel(), FEATURES)
        table = pa.table({"x": vectors, "y": x[:, :CLASSES].argmax(1)})
        pq.write_table(table, f"{folder}/{first:012}.parquet", GROUP_ROWS, use_dictionary=False)


def train(folder, storage):
    settings = {"epochs": 1, "batch_size": BATCH_SIZE, "cpus_per_worker": 1, "gpus_per_worker": 0}
    run = raytrain.fit(Classifier(folder), workers=0, storage=storage, **settings)
    history = run.history.to_pylist()
    steps, speeds, waits = (
        np.array([row[key] for row in history if row["name"] == f"perf/{name}"])
        for key, name in [
            ("step", "examples_per_second"),
            ("value", "examples_per_second"),
            ("value", "data_wait_share"),
        ]
    )
    examples = np.diff(steps, prepend=0) * BATCH_SIZE
    seconds = examples / speeds
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    mebibytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
    return mebibytes, examples.sum() / seconds.sum(), np.average(waits, weights=seconds)


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


if __name__ == "__main__":
    smaller, lines = int(sys.argv[1]) if sys.argv[1:] else ROWS, []
    for rows in (smaller, 10 * smaller):
        with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as storage:
            in_new_process(write, data, rows)  # a child's peak starts from its parent's
            size = sum(file.stat().st_size for file in Path(data).iterdir()) / 2**20
            peak, speed, wait = in_new_process(train, data, storage)
        lines.append(f"{rows:>12,}{size:>12,.0f}{peak:>12,.0f}{speed:>12,.0f}{wait:>12.0%}")
    titles = ("rows", "MiB on disk", "peak MiB", "examples/s", "data wait")
    print("".join(f"{title:>12}" for title in titles), *lines, sep="\n")
