"""The command as people type it. Nothing here starts Ray."""

import subprocess
import sys

import pytest

import raytrain
from raytrain import cli
from raytrain.config import Config, SweepConfig, validate
from raytrain.recipe.arguments import make_task
from raytrain.settings_input import parse_words

TASK = """
from pathlib import Path
from typing import Literal
from toys import Regression

class Mine(Regression):
    defaults = {"epochs": 2, "batch_size": 8, "maximize": "val/loss"}

    def __init__(self, data: Path, label: str = "", norm: Literal["none", "l2"] = "l2",
                 limit: int | None = 3, sizes: tuple[int, ...] = (), loose=1, **rest):
        super().__init__(**rest)
        self.data, self.got = data, (label, norm, limit, sizes, loose)

    def setup(self):
        assert self.data.read_text() == "found"
"""


def test_a_file_then_overrides(command):
    (command.folder / "my task.py").write_text(TASK)
    (command.folder / "data.txt").write_text("found")
    toml = (
        'lr = 1e-4\nsteps = 3\nclip_norm = "none"\n[task]\nclass = "my task.py:Mine"\nwidth = 5\n'
    )
    # As Windows saves it, with a byte-order mark and CRLF.
    (command.folder / "run.toml").write_text(toml, encoding="utf-8-sig", newline="\r\n")
    words = "task.data=data.txt minimize=val/loss workers=0 storage=out name=007"
    done = command("fit", "run.toml", *words.split())
    assert done.returncode == 0, done.stderr
    run = raytrain.load(command.folder / "out/007")
    assert f"Weights: {run.weights_path}\n" in done.stdout
    config = run.config
    assert (config.lr, config.steps, config.batch_size, config.clip_norm) == (0.0001, 3, 8, None)
    assert (config.minimize, config.maximize) == ("val/loss", None)
    assert run.weights()["0.weight"].shape == (5, 4)


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("lr=1e-4", 0.0001),
        ("steps=1e4", 10_000),
        ("steps=10_000", 10_000),
        ("workers=2:8", (2, 8)),
        ("workers=[2,8]", (2, 8)),
        ("ema_decay=0.9", 0.9),
        ("ema_decay=0.9,0.99", [0.9, 0.99]),
        ("ema_decay=[0.9, 0.99]", [0.9, 0.99]),
        ("clip_norm=None", None),
        ("compile=true", True),
        ("name=1e3", "1e3"),
        ("storage=s3://b/runs?region=x", "s3://b/runs?region=x"),
    ],
)
def test_overrides(word, value):
    assert getattr(validate(Config, parse_words([word])), word.partition("=")[0]) == value


def test_a_tasks_type_hints_decide_what_a_word_means(tmp_path):
    (tmp_path / "test.py").write_text(TASK)  # the name of a standard module
    words = "data=1 label=007 norm=none limit=none sizes=[1,2] loose=2.5"
    settings = parse_words(f"task.{word}" for word in words.split())
    task = make_task(f"{tmp_path}/test.py:Mine", {k[5:]: v for k, v in settings.items()})
    assert (task.data.name, task.got) == ("1", ("007", "none", None, (1, 2), 2.5))
    with pytest.raises(raytrain.InputError, match=r"needs the setting task\.data"):
        make_task(f"{tmp_path}/test.py:Mine", {})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("fit digits lr=1e-4x", "Bad setting lr='1e-4x'"),
        ("tune digits trails=3", "Did you mean 'trials'"),
        ("fit digits --batch-size 8", "written as batch_size=8, not as --batch-size 8"),
        ("fit digits eval_steps=5", "Did you mean 'eval_every'"),
        ("fit nothing", "Unknown task 'nothing'"),
        ("check digits lrr=1", "Did you mean 'lr'"),
        ("fit broken.toml", "broken.toml is not valid TOML"),
    ],
)
def test_a_mistake_is_one_line_and_loads_neither_torch_nor_ray(command, words, message):
    (command.folder / "broken.toml").write_text("lr = 1e-4x")
    done = command(*words.split(), program=("-X", "importtime", "-m", "raytrain"))
    lines = done.stderr.splitlines()
    (error,) = (line for line in lines if not line.startswith("import time:"))
    assert done.returncode == 2
    assert message in error
    assert not {line.split("|")[-1].strip() for line in lines} & {"torch", "ray"}


def test_an_inline_space_and_a_long_value(tmp_path):
    axes = [f"a_setting_with_a_long_name_{n} = {{ uniform = [0, 1] }}" for n in range(9)]
    (tmp_path / "run.toml").write_text("\n".join(["[space]", *axes]))
    settings = parse_words([str(tmp_path / "run.toml"), f"task.prompt={'x' * 300}"])
    assert (len(settings["space"]), len(settings["task.prompt"])) == (9, 300)


def test_help_lists_every_setting_and_loads_neither_torch_nor_ray(command):
    done = command("tune", "--help", program=("-X", "importtime", "-m", "raytrain"))
    for name in [*Config.model_fields, *SweepConfig.model_fields]:
        assert f"  {name}=" in done.stdout
    assert "  lr=0.001 " in done.stdout
    assert not {line.split("|")[-1].strip() for line in done.stderr.splitlines()} & {"torch", "ray"}


def test_help_with_a_task_adds_its_own_settings(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(TASK)
    cli.main(["fit", f"{tmp_path}/mine.py", "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "batch_size=64" in shown
    assert "task.data=REQUIRED Path" in shown
    assert "task.norm=l2 none or l2 task.limit=3 int or none" in shown
    assert "task.width=8 int" in shown
    assert shown.endswith("epochs=2 batch_size=8 maximize=val/loss")


@pytest.mark.parametrize("text", ["a person jumps", "speed=2", "-5 steps", "--fast", "a.toml", "1"])
def test_the_text_of_a_sample_stays_text(monkeypatch, capsys, text):
    def sample(run, text, **settings):
        return [run, text, repr(settings)]

    monkeypatch.setitem(vars(raytrain), "sample", sample)
    with pytest.raises(SystemExit, match="0"):
        cli.main(["sample", "the run", text, "out=007"])
    assert capsys.readouterr().out.splitlines() == ["the run", text, "{'out': '007'}"]


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("raytrain ch", ["check "]),
        ("raytrain fit di", ["digits ", r"dir\ one/"]),
        ("raytrain fit ./di", []),
        ("raytrain fit digits warmup_s", ["warmup_steps=", "warmup_share="]),
        ("raytrain fit digits tria", []),
        ("raytrain tune lr=1 digits tria", ["trials="]),
        ("raytrain fit digits schedule=co", ["constant ", "cosine "]),
        ("raytrain fit digits storage=di", []),
        (r"raytrain predict dir\ one o", ["out="]),
    ],
)
def test_completion(monkeypatch, tmp_path, capsys, line, offered):
    (tmp_path / "dir one").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COMP_LINE", f"{line} seed=1")
    monkeypatch.setenv("COMP_POINT", str(len(line)))
    cli.main(["__complete_line", "raytrain"])
    assert capsys.readouterr().out.splitlines() == offered


def test_importing_and_loading_need_neither_torch_nor_ray(fit):
    path = fit("digits", steps=1).path
    code = f"import sys, raytrain; raytrain.load({path!r}).metrics; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "raytrain.results" in loaded
    assert not {"torch", "ray"} & set(loaded)
