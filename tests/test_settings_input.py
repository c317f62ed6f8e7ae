"""Settings as people type and save them, and the reference page."""

import contextlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import Regression

from raytrain import Config, InputError, cli
from raytrain.cli.reference import page
from raytrain.recipe.arguments import make_task
from raytrain.search.space import load_space
from raytrain.settings_input import Word, parse_words


@pytest.fixture
def refusal(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))

    def refusal(*words):
        with pytest.raises(SystemExit, match="2"):
            cli.main(words)
        return capsys.readouterr().err

    return refusal


def test_the_reference_page_is_current():
    stored = (Path(__file__).parents[1] / "docs/settings.md").read_text()
    assert stored == page(), "Run: raytrain settings > docs/settings.md"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("fit digits --lr 1e-3", "written as lr=1e-3, not as --lr 1e-3"),
        ("fit digits --lr=1e-3", "written as lr=1e-3"),
        ("fit --compile digits", "written as compile=true"),
        ("fit digits --lr steps=3", "written as lr=VALUE"),
        ("fit digits \u2014lr 1", "written as lr=1"),
        ("fit digits lr = 1", "Write lr=VALUE, with no spaces"),
        ("fit digits storage=", "storage has no value"),
        ("fit digits lr 0.1", "Cannot place 'lr'"),
        ("fit digits LR=1", "Did you mean 'lr'"),
        ("fit digits batch-size=1", "Did you mean 'batch_size'"),
        ("fit digits steps=10,000", "Bad setting steps"),
        ("fit digits name=../up", "one folder's name"),
        ("fit digits name=/tmp/up", "one folder's name"),
        (r"fit digits name=..\up", "one folder's name"),
        ("fit lr=0.1", "Name a task"),
        ("fit mine", "Did you mean 'mine.py'"),
        ("fit mien.py", "Did you mean 'mine.py'"),
        ("fit ./mine:Mine", "write ./mine.py:Class"),
        (
            "fit rnu.toml",
            "Cannot read rnu.toml: No such file or directory. Did you mean 'run.toml'",
        ),
        ("fit digits run.yaml", "is TOML"),
        ("fitt digits", 'Did you mean "fit"'),
        ("report run output=x", "Did you mean 'out'"),
        ("eval first run=second", "given by its place"),
    ],
)
def test_a_slip_in_the_words_gets_its_fix(refusal, tmp_path, words, message):
    (tmp_path / "mine.py").touch()
    (tmp_path / "run.toml").touch()
    assert message in refusal(*words.split())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (rb'storage = "C:\Users\me"', "single quotes"),
        (b"seed = 1\r\nworkers = 2:8\r\n", 'write workers = "2:8"'),
        (b"lr = 0,001", "as 0.5"),
        (b"profile = True", "profile = true"),
        ("lr =\xa01".encode(), r"invisible character '\xa0'"),
        (b"lr: 0.1", "key = value"),
        (b"lr = 1\nlr = 2\n", "lr is given twice"),
        (b'task = "digits"\n[task]\nwidth = 3', "task.class"),
        ("name = \u201cx\u201d".encode(), "straight quotes"),
        ("lr = 1".encode("utf-16"), "Save it as UTF-8"),
        ("lr = 1".encode("utf-16-le"), "Save it as UTF-8"),
        (b"#" * (2**20 + 1), "over 1 MiB"),
        (b"a = " + b"[" * 17 + b"]" * 17, "more than 16 levels"),
        (b"a = " + b"[" * 100_000, "more than 16 levels"),
        (b"a." * 400_000 + b"a = 1", "more than 16 levels"),
        (b"a = " + b"1" * 5000, "too many digits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_slip_in_a_file_gets_its_fix(refusal, tmp_path, content, message):
    (tmp_path / "run.toml").write_bytes(content)
    assert message in refusal("fit", "run.toml")


def test_a_file_in_the_home_folder_finds_its_task_and_its_data(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (folder := tmp_path / "mes données").mkdir()
    (folder / "mine.py").write_text(
        "from toys import Regression\n"
        "class Mine(Regression):\n"
        "    def __init__(self, data): self.data = data"
    )
    (folder / "run.toml").write_text('task = "mine.py"')
    settings = parse_words(["~/mes données/run.toml", "task.data=~/mes données/\r"])
    assert make_task(settings["task"], {"data": settings["task.data"]}).data == f"{folder}/"


class Loose(Regression):
    def __init__(
        self, rate=0.1, count=1, note=None, sizes: tuple[int, ...] = (), tags: tuple[str, ...] = ()
    ):
        vars(self).update(rate=rate, count=count, note=note, sizes=sizes, tags=tags)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("rate", ".5", 0.5),
        ("count", "1e3", 1000),
        ("count", "08", 8),
        ("note", "1 # of 2", "1 # of 2"),
        ("note", "2024-01-02", "2024-01-02"),
        ("note", "~/not there", "~/not there"),
        ("sizes", "64,32", (64, 32)),
        ("sizes", "64", (64,)),
        ("tags", "a,1", ("a", "1")),
    ],
)
def test_a_tasks_words(name, text, value):
    assert repr(getattr(make_task(Loose, {name: Word(text)}), name)) == repr(value)


@given(st.lists(st.text("ab1.=-[]{}\"',#~ \n", max_size=8), max_size=3))
def test_any_words_are_read_or_refused(words):
    with contextlib.suppress(InputError):
        assert isinstance(parse_words(words), dict)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"seed": {"grid": range(10**9)}}, "1,000,000,000 values"),
        # The values are bad too, and would be found first if they were looked at.
        ({key: {"grid": range(-5000, 0)} for key in ("seed", "steps")}, "25,000,000 points"),
        ({"lr": {"uniform": [1, 2], "or_zero": "false"}}, "without quotes"),
    ],
)
def test_a_space_past_its_limits(space, message):
    with pytest.raises(InputError, match=message):
        load_space(space, Regression(), Config(), set())
