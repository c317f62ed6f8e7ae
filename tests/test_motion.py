import dataclasses
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import raytrain
from raytrain.sampling import sample
from raytrain.settings_input import read_settings
from raytrain.tasks.motion import MaskedMotion, MotionDiffusion
from raytrain.tasks.motion.captions import FrozenEncoder
from raytrain.tasks.vocabulary import learn_vocabulary, tokenizer_for

TASKS = ["masked-motion", "motion-diffusion"]
SPEEDS = {"walk": 5.0, "run": 9.0}
TINY = {"width": 32, "depth": 1, "min_frames": 4, "sampling_steps": 3, "model": "small"}
LOCAL = {"workers": 0, "gpus_per_worker": 0}


def write_clip(folder, name, frames, lines="walk#walk/VERB#0.0#0.0\n"):
    np.save(folder / "new_joint_vecs" / f"{name}.npy", frames)
    (folder / "texts" / f"{name}.txt").write_bytes(lines.encode())


def write_data(folder, features=61):
    """Clips whose caption decides the root's speed. The last feature never changes."""
    (folder / "texts").mkdir(parents=True)
    (folder / "new_joint_vecs").mkdir()
    rng, clips = np.random.default_rng(0), []
    for index in range(20):
        text, speed = list(SPEEDS.items())[index % 2]
        frames = rng.normal(size=(9 + index % 7, features)) / 10 + speed * (np.arange(features) < 9)
        frames[:, -1] = 2
        write_clip(folder, index, frames, f"{text}#{text}/VERB#0.0#0.0\n")
        clips.append(frames)
    for split, ids in {"train": range(14), "val": range(14, 18), "test": (18, 19)}.items():
        (folder / f"{split}.txt").write_text("".join(f"{i}\n" for i in ids))
    frames = np.concatenate(clips[:14])
    np.save(folder / "Mean.npy", frames.mean(0))
    np.save(folder / "Std.npy", frames.std(0))
    return folder


def tiny(data, **changes):
    return {f"task.{key}": value for key, value in {"data": str(data), **TINY, **changes}.items()}


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "data")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Trained from the examples, on data that is no longer where it was."""
    folder = tmp_path_factory.mktemp("motion")
    settings = {"steps": 80, "eval_every": 80, "batch_size": 8, "lr": 0.01, "ema_decay": 0.8}
    settings |= tiny(write_data(folder / "gone"), text_dropout=0.3) | LOCAL | {"storage": folder}
    examples = Path(__file__).parents[1] / "examples"
    found = {t: raytrain.fit(**read_settings(examples / f"{t}.toml") | settings) for t in TASKS}
    shutil.rmtree(folder / "gone")
    return found


@pytest.mark.parametrize("name", TASKS)
def test_samples_follow_the_text_in_the_datas_units(runs, name):
    task, model = raytrain.restore(runs[name], gpus_per_worker=0)
    torch.manual_seed(0)
    speeds = {
        guidance: task.motions_for(model, [*SPEEDS] * 8, guidance=guidance)[..., 2].mean(1)
        for guidance in (0, 1)
    }
    assert speeds[1].reshape(8, 2).mean(0).tolist() == pytest.approx([5, 9], abs=0.7)
    torch.manual_seed(0)
    other = task.motions_for(model, ["run"] * 16, guidance=0)[..., 2].mean(1)
    assert torch.allclose(other, speeds[0], atol=1e-4)


@pytest.mark.parametrize("name", TASKS)
def test_a_run_logs_its_losses_figures_and_pictures(runs, name):
    metrics = runs[name].metrics
    assert metrics["val/loss"] == pytest.approx(metrics["val/root_loss"] + metrics["val/pose_loss"])
    for figure in ("stats_frechet", "stats_diversity", "stats_diversity_real"):
        assert 0 < metrics[f"val/{figure}"] < np.inf
    events = EventAccumulator(f"{runs[name].path}/tensorboard").Reload()
    assert events.Images("preview/motions")[0].height == 8 * 160


@pytest.mark.parametrize("name", TASKS)
def test_padding_changes_no_loss_and_no_sample(runs, name, data, monkeypatch):
    task, model = raytrain.restore(runs[name], gpus_per_worker=0, **{"task.data": data})
    batch = task.collate([task.dataset("val")[0]])
    padded = dataclasses.replace(
        batch,
        motion=nn.functional.pad(batch.motion, (0, 0, 0, 9)),
        mask=nn.functional.pad(batch.mask, (0, 9)),
        text=nn.functional.pad(batch.text, (0, 2)),
    )
    monkeypatch.setattr(torch, "rand", lambda size, device: torch.zeros(size).add(0.6))
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.ones_like(like))
    with torch.no_grad():
        torch.testing.assert_close(task.loss(model, padded), task.loss(model, batch))
        made = [task.generate(model, one, 2.0)[:, :9] for one in (batch, padded)]
    torch.testing.assert_close(*made, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", TASKS)
def test_the_loss_reads_no_value_from_the_device(runs, name, data):
    task, model = raytrain.restore(runs[name], gpus_per_worker=0, **{"task.data": data})
    batch = task.collate(list(task.dataset("val")))
    without_values = {key: getattr(batch, key).to("meta") for key in ("motion", "mask", "text")}
    terms = task.loss(model.to("meta").train(), dataclasses.replace(batch, **without_values))
    assert {key for key, value in terms.items() if value.is_meta} == {
        "root_loss",
        "pose_loss",
        "weight",
    }


def test_predictions_are_split_by_example(runs, data, tmp_path):
    out = raytrain.predict(runs[TASKS[1]], out=tmp_path / "p.jsonl", **{"task.data": data}, **LOCAL)
    first, second = map(json.loads, Path(out).read_text().splitlines())
    assert [first[key] for key in ("id", "text", "token")] == ["18", "walk", "walk/VERB"]
    assert (first["motion_length"], second["pred_motion_length"]) == (13, 14)
    assert first["pred_motion_mask"] == first["motion_mask"] == [True] * 13 + [False]
    real = np.load(data / "new_joint_vecs/18.npy")
    assert np.array(first["motion"][:13]) == pytest.approx(real, abs=1e-5)
    assert first["motion"][13] == first["pred_motion"][13] == [0] * 61


def test_sample_writes_an_array_and_an_animation(runs, tmp_path):
    run, text = runs[TASKS[0]], r"../../$\walk{ <b> 歩く"
    array, gif = map(Path, sample(run, text, seconds="1.5", seed="3", guidance="1"))
    assert array.parent == gif.parent == Path(run.path, "samples")
    assert array.name.startswith("walk-b-歩く-2")
    assert np.load(array).shape == (30, 61)
    with Image.open(gif) as image:
        assert (image.n_frames, image.info["duration"]) == (30, 50)

    again = sample(run.path, text, seconds=1.5, seed=3, guidance=1, out=tmp_path / "mine.gif")
    assert again == [str(tmp_path / "mine.npy"), str(tmp_path / "mine.gif")]
    assert Path(again[0]).read_bytes() == array.read_bytes()
    other, _ = map(Path, sample(run, text, seconds=1.5, guidance=1, out=tmp_path))
    assert other.parent == tmp_path
    assert other.read_bytes() != array.read_bytes()


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (" ", {}, "Give the text"),
        ("walk", {"second": 2}, "Did you mean 'seconds'"),
        ("walk", {"seconds": "nan"}, "Bad setting seconds"),
        ("walk", {"seconds": 60}, "at most 9.8"),
        ("walk", {"out": "a.mp4"}, "must end in .npy or .gif"),
        ("walk", {"out": "kept"}, "kept.gif is there already"),
    ],
)
def test_sample_refuses_and_writes_nothing(runs, tmp_path, monkeypatch, text, settings, message):
    monkeypatch.chdir(tmp_path)
    Path("kept.gif").write_text("mine")
    with pytest.raises(raytrain.InputError, match=message):
        sample(runs[TASKS[1]], text, **settings)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("kept.gif", "mine")]


def test_a_run_of_another_task_cannot_sample(fit):
    run = fit(f"{Path(__file__).parents[1]}/examples/sine.py:Sine", steps=1)
    with pytest.raises(raytrain.InputError, match="Sine, which cannot sample"):
        sample(run, "walk")


def test_unusable_clips_are_skipped_and_reported_once(fit, data):
    write_clip(data, "short", np.zeros((3, 61)))
    write_clip(data, "flat", np.zeros(61))
    write_clip(data, "nan", np.full((9, 61), np.nan))
    write_clip(data, "mute", np.zeros((9, 61)), "\r\n")
    ids = ["0", "1", "absent", "short", "", "flat", "nan", "mute", ""]
    (data / "train.txt").write_text("\r\n".join(ids), encoding="utf-8-sig")
    (data / "val.txt").write_text("14")
    run = fit(TASKS[1], steps=2, batch_size=4, eval_every=2, **tiny(data))
    (line,) = re.findall(".*Skipped.*", Path(run.path, "log.txt").read_text())
    assert line.endswith(
        "train.txt: Skipped 5 of 7 clips: 1 missing from new_joint_vecs/ (absent); 2 shorter than "
        "task.min_frames=4 (short, flat); 1 with NaN or infinity (nan); 1 with no caption in "
        "texts/ (mute)."
    )
    assert np.isfinite([run.score, run.metrics["val/stats_frechet"]]).all()


def test_segments_are_examples_and_long_clips_are_cut(data, caplog):
    frames = np.arange(30.0)[:, None].repeat(61, 1)
    lines = ["all#a/X#0.0#0.0", "", "whole#a/X#nan#nan", "mid#a/X#1#1.8", "late#a/X#2.9#9"]
    write_clip(data, "long", frames, "\ufeff" + "\r\n".join(lines))
    (data / "train.txt").write_text("long")
    task = MotionDiffusion(data, **TINY, fps=10, max_frames=20)
    motions = task.dataset("train")
    assert task.lengths(motions) == [5, 2]
    assert (motions[1].motion * task.std + task.mean)[:, 0].round().tolist() == [*range(10, 18)]
    torch.manual_seed(0)
    drawn = [motions[0].meta for _ in range(60)]
    assert {meta["text"] for meta in drawn} == {"all", "whole"}
    assert {meta["first_frame"] for meta in drawn} == {*range(11)}
    assert "Skipped 1 captioned segments" in caplog.text
    assert "1 examples are cut" in caplog.text


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("new_joint_vecs/3.npy", np.zeros((9, 60)), r"3.npy has the shape \(9, 60\).*frames, 61"),
        ("new_joint_vecs/3.npy", "", "3.npy cannot be read"),
        ("Std.npy", np.ones(60), r"Std.npy \(60,\)"),
        ("Mean.npy", np.full(61, np.nan), "Mean.npy holds nan for feature 0"),
        ("texts/3.txt", "\nwalk#walk/VERB#0.0", "3.txt, line 2 must be"),
        ("texts/3.txt", "walk#walk/VERB#-1#2", "3.txt, line 1 must be"),
        ("train.txt", "\r\n", "train.txt is empty"),
        ("val.txt", "absent", "val.txt lists no clip that can be used.*1 missing"),
    ],
)
def test_bad_data_names_its_file(fit, data, file, content, message):
    if isinstance(content, str):
        (data / file).write_text(content)
    else:
        np.save(data / file, content)
    with pytest.raises(raytrain.InputError, match=message):
        fit(TASKS[0], **tiny(data))


def test_a_continued_run_equals_an_unbroken_one_and_needs_its_statistics(fit, data):
    settings = tiny(data, rounds=2) | {"batch_size": 4, "eval_every": 4, "warmup_steps": 1}
    settings |= {"schedule": "constant", "ema_decay": None}
    whole = fit(TASKS[0], steps=4, **settings).weights("last")
    fit(TASKS[0], steps=2, name="broken", **settings)
    continued = fit(TASKS[0], steps=4, name="broken", **settings).weights("last")
    torch.testing.assert_close(continued, whole, atol=0, rtol=0)
    np.save(data / "Mean.npy", np.zeros(61))
    with pytest.raises(raytrain.InputError, match="no longer gives the mean"):
        fit(TASKS[0], steps=6, name="broken", **settings)


def test_a_frozen_encoder_reads_each_caption_once_and_is_not_stored(fit, tmp_path, monkeypatch):
    from transformers import BertConfig, BertModel

    tokenizer, folder = tokenizer_for(learn_vocabulary([*SPEEDS] * 2)), tmp_path / "encoder"
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    bert = BertModel(BertConfig(vocab_size=len(tokenizer), intermediate_size=8, **sizes)).eval()
    bert.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    alone = bert(**tokenizer("run", return_tensors="pt")).last_hidden_state[0].mean(0)
    encoder = FrozenEncoder(str(folder), torch.device("cpu"))
    torch.testing.assert_close(encoder(["run", "a longer caption"])[0], alone)

    seen, encode = [], FrozenEncoder._encode
    monkeypatch.setattr(FrozenEncoder, "_encode", lambda s, new: seen.extend(new) or encode(s, new))
    kit = tiny(write_data(tmp_path / "kit", 251), text_encoder=str(folder))
    run = fit(TASKS[1], steps=3, batch_size=4, eval_every=3, **kit)
    assert (seen.count("run"), seen.count("walk")) == (1, 1)
    assert not [name for name in run.weights() if "encoder" in name]
    assert np.load(sample(run, "jump", seconds=2)[0]).shape == (25, 251)
    with pytest.raises(raytrain.InputError, match=r"Cannot load task\.text_encoder"):
        fit(TASKS[1], **kit | {"task.text_encoder": str(tmp_path / "kit")})


def test_the_documented_model_and_evaluator_train_on_any_features(fit, tmp_path):
    page = (Path(__file__).parents[1] / "docs/motion.md").read_text()
    file = tmp_path / "mine.py"
    file.write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    settings = tiny(write_data(tmp_path / "odd", 10), evaluator=f"{file}:evaluate")
    run = fit(f"{file}:MyDiffusion", steps=2, eval_every=2, minimize="val/end_error", **settings)
    assert 0 < run.score < np.inf
    assert "Nothing is drawn" in Path(run.path, "log.txt").read_text()
    assert [Path(path).suffix for path in sample(run, "walk")] == [".npy"]
    with pytest.raises(raytrain.InputError, match=r"Cannot load task\.evaluator"):
        fit(TASKS[1], **settings | {"task.evaluator": f"{file}:absent"})


def test_the_small_model_keeps_a_subclasss_defaults():
    class Mine(MaskedMotion):
        defaults = {"lr": 0.5}  # noqa: RUF012

    assert Mine("data", model="small").defaults == {"lr": 0.5}
    assert MaskedMotion("data").defaults["warmup_steps"] == 2000
    assert "warmup_steps" not in MaskedMotion("data", model="small").defaults


def test_without_pillow_the_task_says_what_to_install(fit, data, monkeypatch):
    monkeypatch.setattr(raytrain.tasks, "motion", raytrain.tasks.motion)  # to be put back
    for name in [name for name in sys.modules if name.startswith("raytrain.tasks.motion")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(raytrain.InputError, match="pip install pillow"):
        fit(TASKS[0], **tiny(data))
