"""Fine-tuning on sentences of uneven length: raytrain, the transformers Trainer and Accelerate.

    python benchmarks/text_speed.py data/sentiment     # from text_data.py

All three train the same model on the same batches in this process, taking turns. Each pads a batch
to its own longest, clips at 1 and uses fused AdamW. A side's first step is not timed. Grouping an
epoch by length is left off, since it would change which examples share a step.
"""

import argparse
import statistics
import tempfile
import time
from typing import Any

import numpy as np
import torch
import transformers
from accelerate import Accelerator
from torch.utils.data import DataLoader, SequentialSampler

import raytrain
from raytrain.tasks.text import TextClassification

LR = 5e-5


class Timed(TextClassification):
    """A fixed draw of the training split, in order, without validation."""

    count: int
    ticks: list[float] = []  # noqa: RUF012 (on the class, since fit trains a copy of the task)

    def dataset(self, split: str) -> Any:
        if split != "train":
            return None
        examples = super().dataset(split)
        return [examples[i] for i in np.random.default_rng(0).choice(len(examples), self.count)]

    def order(self, dataset: Any, epoch: int, rng: Any) -> Any:
        return range(len(dataset))

    def after_step(self, model: Any) -> None:
        tick()


def tick() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    Timed.ticks.append(time.perf_counter())


def with_raytrain(task: Timed, rows: list[dict], batch_size: int, folder: str) -> None:
    steps = len(rows) // batch_size
    raytrain.fit(
        task,
        steps=steps,
        batch_size=batch_size,
        lr=LR,
        schedule="constant",
        warmup_steps=0,
        eval_every=steps,
        minimize="train/loss",
        precision="fp32",
        workers=0,
        cpus_per_worker=torch.get_num_threads(),
        storage=folder,
    )


def with_trainer(task: Timed, rows: list[dict], batch_size: int, folder: str) -> None:
    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_: Any) -> Any:
            return SequentialSampler(rows)

    class Ticking(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            tick()

    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=batch_size,
        learning_rate=LR,
        lr_scheduler_type="constant",
        weight_decay=0.01,
        optim="adamw_torch_fused",
        save_strategy="no",
        logging_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    pad = transformers.DataCollatorWithPadding(task.tokenizer)
    InOrder(task.model(), arguments, pad, rows, callbacks=[Ticking()]).train()


def with_accelerate(task: Timed, rows: list[dict], batch_size: int, folder: str) -> None:
    accelerator = Accelerator()
    model = task.model().to(accelerator.device).train()
    model, optimizer, loader = accelerator.prepare(
        model,
        torch.optim.AdamW(model.parameters(), LR, fused=True),
        DataLoader(
            rows, batch_size, collate_fn=transformers.DataCollatorWithPadding(task.tokenizer)
        ),
    )
    for batch in loader:
        accelerator.backward(model(**batch).loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tick()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=4, help="timed steps in each turn")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    transformers.logging.set_verbosity_error()

    size = arguments.batch_size
    task = Timed(arguments.data, model=arguments.model)
    task.count = (arguments.steps + 1) * size
    rows = [example.inputs for example in task.dataset("train")]
    sides = {"raytrain": with_raytrain, "Trainer": with_trainer, "Accelerate": with_accelerate}
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(arguments.rounds):
        for name, train in sides.items():
            Timed.ticks.clear()
            with tempfile.TemporaryDirectory() as folder:
                train(task, rows, size, folder)
            assert len(Timed.ticks) == arguments.steps + 1
            rates[name].append(arguments.steps * size / (Timed.ticks[-1] - Timed.ticks[0]))

    lengths = np.array([len(row["input_ids"]) for row in rows[size:]]).reshape(-1, size)
    print(f"\nPadding is {1 - lengths.mean() / lengths.max(1).mean():.0%} of a whole batch.")
    print("| | Examples a second | Each round | raytrain's multiple |\n|---|---|---|---|")
    for name, own in rates.items():
        median, each = statistics.median(own), ", ".join(f"{rate:.1f}" for rate in own)
        multiple = statistics.median(rates["raytrain"]) / median
        print(f"| {name} | {median:.1f} | {each} | {multiple:.2f} |")


if __name__ == "__main__":
    main()
