"""The drivers of `recovery.py`: `python recovery_sides.py SIDE MODE FOLDER`.

`stock` is a `TorchTrainer` with retries turned on. `tuned` also has every public setting that makes
it quicker: a 0.1 s poll, a 1 s resize monitor, a 10 s start timeout, and background uploads.
"""

import itertools
import json
import os
import sys
import tempfile
import time

SAVE_EVERY, STEP_SECONDS = 20, 0.05
WORKERS = {"fixed": 2, "elastic": (1, 2), "large": 1}


def model(mode):
    from torch import nn

    # With AdamW's two moments, 90 million parameters are a checkpoint of 1.08 GB.
    widths = [64, 3000, *[3000] * 10, 10] if mode == "large" else [64, 256, 10]
    return nn.Sequential(*itertools.starmap(nn.Linear, itertools.pairwise(widths)))


def noted_loss(net, batch, folder):
    where = {"rank": int(os.environ["RANK"]), "size": int(os.environ["WORLD_SIZE"])}
    with open(f"{folder}/notes", "a") as file:
        print(json.dumps({"time": time.time(), "pid": os.getpid(), **where}), file=file)
    time.sleep(STEP_SECONDS)
    return net(batch).square().mean()


def on_raytrain(mode, folder):
    import torch

    import raytrain

    class Noted(raytrain.Task):
        def model(self):
            return model(mode)

        def dataset(self, split):
            return torch.randn(1000, 64) if split == "train" else None

        def loss(self, model, batch):
            return noted_loss(model, batch, folder) if model.training else model(batch).mean()

    settings = {"steps": 10**6, "batch_size": 4, "lr": 1e-5, "checkpoint_every": SAVE_EVERY}
    raytrain.fit(Noted(), workers=WORKERS[mode], cpus_per_worker=1, storage=folder, **settings)


def on_stock(mode, folder, tuned):
    if tuned:
        os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.1"
        os.environ["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"] = "10"
    import ray.train
    import torch
    from ray.train.torch import TorchTrainer, prepare_model

    def work():
        net = model(mode)
        wrapped, optimizer = (
            prepare_model(net),
            torch.optim.AdamW(net.parameters(), 1e-5, fused=True),
        )
        context, start = ray.train.get_context(), 0
        if checkpoint := ray.train.get_checkpoint():
            with checkpoint.as_directory() as path:
                start, weights, moments = torch.load(f"{path}/state.pt")
            net.load_state_dict(weights)
            optimizer.load_state_dict(moments)
        for step in itertools.count(start + 1):
            noted_loss(wrapped, torch.randn(4 // context.get_world_size(), 64), folder).backward()
            torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if step % SAVE_EVERY == 0:
                saved = None
                if context.get_world_rank() == 0:
                    saved = ray.train.Checkpoint(tempfile.mkdtemp(dir=folder))
                    state = step, net.state_dict(), optimizer.state_dict()
                    torch.save(state, f"{saved.path}/state.pt")
                how = ray.train.CheckpointUploadMode["ASYNC" if tuned else "SYNC"]
                ray.train.report({}, saved, checkpoint_upload_mode=how)

    ray.init(address=os.environ.get("RAY_ADDRESS", "local"), include_dashboard=False)
    TorchTrainer(
        work,
        scaling_config=ray.train.ScalingConfig(
            num_workers=WORKERS[mode], elastic_resize_monitor_interval_s=1 if tuned else 60
        ),
        run_config=ray.train.RunConfig(
            storage_path=folder,
            failure_config=ray.train.FailureConfig(max_failures=-1),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
        ),
    ).fit()


if __name__ == "__main__":
    side, mode, folder = sys.argv[1:]
    on_raytrain(mode, folder) if side == "raytrain" else on_stock(mode, folder, side == "tuned")
