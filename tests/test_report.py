"""The report's pages, read back as a browser would parse them."""

import base64
import hashlib
import io
import json
import math
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import pytest
import torch
from PIL import Image
from toys import Regression

import raytrain
from raytrain.errors import DivergedError, InputError
from raytrain.output.log import Log
from raytrain.output.tensorboard import EventWriter
from raytrain.report import write_report
from raytrain.report.stored import read_previews
from raytrain.store.folder import Folder
from raytrain.store.history import HistoryWriter
from raytrain.store.trials import Trial, write_trial

STORED = Path(__file__).parent / "formats/1"
MARKUP = '</title></pre>"><script>alert(1)</script><img src=x>&amp;'


class Page(HTMLParser):
    """Opening one checks that it is well formed and that every place in it is a number."""

    def __init__(self, path):
        super().__init__()
        self._tree, self._open = TreeBuilder(), []
        self.source = Path(path).read_text("utf-8")
        self.feed(self.source)
        self.root = self._tree.close()
        self.text = "\n".join(self.root.find("body").itertext())

    def handle_starttag(self, tag, attributes):
        for name, value in attributes:
            if name in ("d", "x", "y", "cx", "cy", "x1", "y1", "width", "r"):
                assert re.fullmatch(r"[-\d.% MLh]*", value), (name, value)
        self._tree.start(tag, dict(attributes))
        self._open.append(tag)
        if tag in ("meta", "link", "img"):
            self.handle_endtag(tag)

    def handle_endtag(self, tag):
        assert self._open.pop() == tag
        self._tree.end(tag)

    def handle_data(self, data):
        self._tree.data(data)

    def card(self, title):
        (found,) = (f for f in self.root.iter("figure") if f.findtext("figcaption") == title)
        return found

    def rows(self, title):
        parts = [*self.root.iter("section"), *self.root.iter("figure")]
        (found,) = (part for part in parts if part[0].text == title)
        return [[td.text for td in tr] for body in found.iter("tbody") for tr in body]


def report(run):
    return Page(write_report(run))


def dots(card):
    """By the first two words of its title: a dot's place from the left and from the bottom."""
    return {
        re.match(r"\w+:? [\w.]+", dot.findtext("title"))[0]: (
            float(dot.get("cx")[:-1]),
            100 - float(dot.get("cy")[:-1]),
            dot.get("class"),
        )
        for dot in card.iter("circle")
    }


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(STORED, tmp_path / "stored"))


class Shown(Regression):
    def __init__(self, note: str = ""):
        super().__init__()

    def predict(self, model, batch):
        return model(batch[0])[:, 0].tolist()

    def metrics(self, predictions):
        return {MARKUP: sum(predictions)}

    def preview(self, model, batch):
        picture = torch.tensor([[0.0, 1.0, 0.0], [1.0, 1.0, 0.0]])
        return {f"picture {MARKUP}": picture, f"text {MARKUP}": f"    {MARKUP}\n at {self.step}"}


class Explodes(Regression):
    def loss(self, model, batch):
        return super().loss(model, batch) * (math.nan if self.config.lr > 1 else 1)


class Unvalidated(Regression):
    def dataset(self, split):
        return super().dataset(split) if split == "train" else None


def test_a_run_shows_its_history_averages_and_restart(fit):
    settings = {"name": "a", "eval_every": 2, "ema_decay": [0.5, 0.9], "lr": 0.05}
    fit(Regression(), steps=4, **settings)
    run = fit(Regression(), steps=8, **settings)
    page = report(run)

    history = run.history.to_pylist()
    card, expected = page.card("val/loss"), []
    heights, values = [], []
    for path, prefix in zip(card.iter("path"), ("", "ema_0.5/", "ema_0.9/"), strict=True):
        rows = [(r["value"], r["step"]) for r in history if r["name"] == f"{prefix}val/loss"]
        expected.append([f"{min(rows)[0]:.4g}", str(min(rows)[1]), f"{rows[-1][0]:.4g}"])
        heights += [float(y) for y in re.findall(r" (\d+)", path.get("d"))]
        values += [value for value, _ in rows]
    assert [row[1:] for row in page.rows("Each average against the live weights")] == expected
    # The lines lie where the labels of the axis say that their values are.
    ticks = [(float(t.text), float(t.get("y")[:-1])) for t in card.iterfind(".//text[@class='y']")]
    axis = np.polynomial.Polynomial.fit(*zip(*ticks, strict=True), deg=1)
    assert np.array(heights) / 10 == pytest.approx(axis(np.array(values)), abs=0.3)

    assert f"{run.score:.6g}" in page.text
    assert "train/lr: 0.05" in "".join(page.card("train/lr").itertext())
    ((step, what),) = page.rows("Restarts and resizes")
    assert (step, what.split(",")[0]) == ("4", "Restarted")


def test_users_text_stays_text_and_nothing_can_be_fetched(fit):
    name = '<script>alert(1) "é&'
    run = fit(Shown(note=f"{MARKUP} s3://me:hunter2@bucket/x"), steps=2, name=name)
    Log(run.folder, echo=False)(f"Warning: {MARKUP}")
    record = run.folder.read_json("run.json")
    provenance = {"git": {MARKUP: "abc"}, "later": [{"n": [1]}]}
    run.folder.write_json("run.json", record | {"provenance": provenance})
    page = report(run)

    assert not list(page.root.iter("script"))
    assert page.root.findtext(".//h1") == name
    assert page.card(f"val/{MARKUP}").find(".//path") is not None
    texts = [f.findtext("pre") for f in page.root.iter("figure") if f[0].text == f"text {MARKUP}"]
    assert [text.splitlines()[0] for text in texts] == [f"    {MARKUP}"] * 2
    assert page.rows("Provenance") == [["later.0.n", "[1]"], [f"git.{MARKUP}", "abc"]]
    assert page.rows("Log")[-1][1] == f"Warning: {MARKUP}"
    assert "hunter2" not in page.source

    picture = page.root.find(".//img")
    assert picture.get("alt") == f"picture {MARKUP}"
    png = Image.open(io.BytesIO(base64.b64decode(picture.get("src").partition(",")[2])))
    assert np.array(png.convert("L")).tolist() == [[0, 255, 0], [255, 255, 0]]

    addresses = [e.get(key) for e in page.root.iter() for key in ("src", "href") if e.get(key)]
    assert all(address.startswith("data:") for address in addresses)
    digest = hashlib.sha256(page.root.findtext(".//style").encode()).digest()
    assert page.root.find(".//meta[@http-equiv]").get("content").split("; ")[:3] == [
        "default-src 'none'",
        f"style-src 'sha256-{base64.b64encode(digest).decode()}'",
        "img-src data:",
    ]


def test_previews_of_lost_work_and_a_torn_record_are_left_out(tmp_path):
    folder = Folder(tmp_path)
    for start, steps in ((0, (10, 200, 300)), (10, (250, 260))):
        writer = EventWriter(folder, start)
        for step in steps:
            writer.scalars(step, {"preview/not one": 1.0})
            writer.previews(step, {"t": f"{start}\n  {step}"})
        writer.flush()
    last = max((tmp_path / "tensorboard").iterdir())
    last.write_bytes(last.read_bytes()[:-9])
    assert read_previews(folder) == {10: {"t": "0\n  10"}, 250: {"t": "10\n  250"}}


def test_resizes_come_from_the_log_and_else_from_the_history(stored):
    folder = Folder(stored / "run")
    history, log = HistoryWriter(folder, 0, print), Log(folder, echo=False)
    for step, workers in enumerate([4, 4, 2, 2, 3, 3], 1):
        history.add(step, {"perf/workers": workers})
    history.flush()
    log("Starting: 6 steps of 8 examples, 4 x cpu, fp32")
    log("Continuing from step 2: 6 steps of 8 examples, 2 x cpu, fp32")
    page = report(stored / "run")
    assert [(step, what.split(",")[0]) for step, what in page.rows("Restarts and resizes")] == [
        ("2", "Resized from 4 to 2 workers"),
        ("4", "Resized from 2 to 3 workers"),
    ]
    assert len(page.card("perf/workers").findall(".//line[@class='event']")) == 2


def test_a_long_curve_keeps_its_spike_and_its_gap_in_a_small_page(stored):
    history = HistoryWriter(Folder(stored / "run"), 0, print)
    for step in range(1, 30_001):
        history.add(step, {"train/loss": {7_501: 9.0, 22_501: math.inf}.get(step, 1.0)})
    history.flush()
    page = report(stored / "run")
    card = page.card("train/loss")
    line = card.find(".//path").get("d")
    points = [tuple(map(int, point)) for point in re.findall(r"(\d+) (\d+)", line)]
    assert [x for x, y in points if y < 100] == [270]  # a quarter of the way, within 4% margins
    assert line.count("M") == 2
    assert "train/loss: inf at step 22501" in card.itertext()
    assert len(page.source) < 40_000


def test_a_run_that_diverged_has_no_history_or_has_a_damaged_one(fit, tmp_path, stored):
    with pytest.raises(DivergedError):
        fit(Explodes(), steps=3, lr=2, name="lost")
    page = report(tmp_path / "runs/lost")
    assert "diverged" in page.root.findtext(".//header/p")
    assert "not finite" in page.card("val/loss").itertext()

    next((stored / "run/metrics").iterdir()).write_bytes(b"torn")
    assert "from-000000003.parquet is damaged" in report(stored / "run").text
    for part in ("metrics", "checkpoints"):
        shutil.rmtree(stored / "run" / part)
    assert "Steps saved\n0 of 6" in report(stored / "run").text
    record = json.loads((stored / "run/run.json").read_text())
    Folder(stored / "run").write_json("run.json", record | {"config": {"epochs": 2}})
    assert "Steps saved\n0\n" in report(stored / "run").text


def test_released_formats_are_reported_without_torch_or_ray(stored):
    program = (
        "import sys, raytrain.report as r\n"
        "for path in sys.argv[1:]: r.write_report(path)\n"
        "print({'torch', 'ray', 'matplotlib'} & set(sys.modules))"
    )
    places = [stored / "run", stored / "sweep/trials/0000", stored / "sweep"]
    done = subprocess.run([sys.executable, "-c", program, *places], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("set()\n", "")
    run, pruned, sweep = (Page(place / "report.html") for place in places)
    assert len(run.rows("Each average against the live weights")) == 3
    assert "deleted its weights" in pruned.text
    assert [row[-2:] for row in sweep.rows("Trials")] == [
        ["0.320695", "finished"],
        ["0.401068", "stopped"],
    ]
    assert "Too few trials to tell" in sweep.text


def test_only_its_own_report_is_ever_replaced(stored, tmp_path):
    run, own = stored / "run", str(stored / "run/report.html")
    assert write_report(run) == write_report(run.as_uri()) == write_report(run, own) == own
    other = tmp_path / "new folder/é.html"
    assert write_report(raytrain.load(run), other) == str(other)
    other.write_text("mine")
    with pytest.raises(InputError, match="is there already"):
        write_report(run, other)
    with pytest.raises(InputError, match=r"in \.html"):
        write_report(run, run / "sweep.json")
    assert other.read_text() == "mine"
    assert write_report(run, f"{tmp_path}/more/") == str(tmp_path / "more/report.html")
    with pytest.raises(InputError, match="is there already"):
        write_report(stored / "sweep", tmp_path / "more")


def test_a_sweep_shows_every_trial_where_it_belongs(tune):
    space = {"lr": {"grid": [1e-4, 1e-2, 2.0]}, "warmup_steps": {"grid": [0, 2]}}
    sweep = tune(Explodes(), steps=30, eval_every=10, ema_decay=[0.5], space=space, name="it's")
    page = report(sweep)

    placed = dots(page.card("val/loss over lr \N{MULTIPLICATION SIGN} warmup_steps"))
    for trial in sweep.records:
        x, y, _ = placed[f"trial {trial.number}"]
        across = math.log(trial.settings["lr"] / 1e-4) / math.log(2e4)
        up = trial.settings["warmup_steps"] / 2
        assert (x, y) == pytest.approx((4 + 92 * across, 4 + 92 * up), abs=0.1)
    winner = f"trial {int(sweep.best.folder.name)}"
    assert [name for name, dot in placed.items() if "ringed" in dot[2]] == [winner]

    ends = dots(page.card("val/loss of every trial"))
    steps = {f"trial {t.number}": t.steps for t in sweep.records if t.score is not None}
    assert len(set(steps.values())) > 2
    assert sorted(ends, key=lambda n: (ends[n][0], n)) == sorted(steps, key=lambda n: (steps[n], n))
    by_decay = "".join(page.card("val/loss against decay").itertext())
    weights = "live" if sweep.best.ema_decay is None else "EMA 0.5"
    assert f"{winner}, {weights}: {sweep.best.score:.6g}" in by_decay

    command = page.root.findtext(".//pre[@class='command']")
    words = subprocess.run(f"printf '%s\n' {command}", shell=True, capture_output=True, text=True)
    storage = f"storage={sweep.config.storage}"
    assert words.stdout.splitlines() == ["raytrain", "fit", sweep.settings_path, storage]
    Path(sweep.settings_path).write_text("# Trial 99: an earlier winner")
    assert "raytrain fit" not in report(sweep).text


def test_a_trial_that_stopped_early_says_so_and_no_page_shows_a_secret(tune):
    class Private(Regression):
        def __init__(self, hub_token: str = ""):
            super().__init__()

    settings = {"steps": 20, "patience": 1, "min_improvement": 9, "warmup_steps": 0}
    sweep = tune(Private("hunter2"), space={"lr": {"grid": [0.01]}}, **settings)
    for page in (report(sweep.best), report(sweep)):
        assert "hub_token" in page.text
        assert "hunter2" not in page.source
    assert page.rows("Trials")[0][-1] == "finished early"
    assert "at step 4" not in str(page.rows("Log"))


def test_a_report_that_fails_does_not_cost_the_run(fit, monkeypatch, capsys):
    monkeypatch.setattr("raytrain.report.writing.run_page", lambda run: 1 / 0)
    assert fit(Regression(), steps=1).status == "finished"
    assert "no report was written" in capsys.readouterr().err


def test_a_sweep_of_one_trial_without_validation(tune):
    page = report(tune(Unvalidated(), steps=4, trials=1))
    assert "val/loss" not in page.text
    assert len(dots(page.card("train/loss of every trial"))) == 1


def test_a_population_shows_its_winners_line_and_blames_no_setting(tune):
    sweep = tune(Regression(), steps=10, trials=2, scheduler="pbt")
    page = report(sweep)
    assert sweep.schedule
    assert [float(row[2]) for row in page.rows("The winner")] == [s["lr"] for s in sweep.schedule]
    assert "will not repeat it" in page.text
    assert "cannot tell" in "".join(page.card("Which setting mattered").itertext())


def test_being_stopped_early_is_not_held_against_a_setting(stored):
    """Only lr moves the score at the first rung, and only task.kind decides who went on."""
    shutil.rmtree(stored / "sweep/trials")
    rng = np.random.default_rng(0)
    for number in range(24):
        lr, kind = 10 ** rng.uniform(-4, 0), [MARKUP, None][number % 2]
        early = 5 + abs(math.log10(lr) + 2)
        trial = Trial(number, {"lr": lr, "task.kind": kind}, rung_scores=[early])
        trial.status, trial.steps, trial.score = "stopped", 1, early
        if kind:
            trial.status, trial.steps, trial.score = "finished", 10, 1.0
        write_trial(Folder(stored / "sweep"), trial)
    failed = Trial(24, {"lr": 1.0, "task.kind": None}, status="failed", error=MARKUP)
    write_trial(Folder(stored / "sweep"), failed)
    write_trial(Folder(stored / "sweep"), Trial(25, failed.settings))

    page = report(stored / "sweep")
    (first, _, share, verdict), second = page.rows("Which setting mattered")
    assert (first, verdict, second[0], second[3]) == ("lr", "clear", "task.kind", "may be chance")
    assert int(share[:-1]) > 70
    assert "24 trials at the first rung" in page.text
    assert f"Trial 24: {MARKUP}" in page.text


def test_trials_that_another_scheduler_stopped_are_compared_at_one_step(stored):
    folder = Folder(stored / "sweep")
    shutil.rmtree(stored / "sweep/trials")
    assert "no trials" in report(folder.path).text
    record = json.loads((stored / "sweep/sweep.json").read_text())
    record["search"] |= {"scheduler": "ASHAScheduler", "rungs": [1.0]}
    folder.write_json("sweep.json", record)
    for number in range(12):
        steps = (2, 4)[number % 2]
        history = HistoryWriter(folder / f"trials/{number:04d}", 0, print)
        for step in range(2, steps + 1, 2):
            history.add(step, {"val/loss": number + 100.0 * (step == 2)})
        history.flush()
        settings = {"lr": number + 1.0, "seed": number % 2}
        write_trial(folder, Trial(number, settings, status="stopped", steps=steps, score=-steps))
    page = report(folder.path)
    assert "12 trials at step 2" in page.text
    assert [row[2] for row in page.rows("Which setting mattered")][1] == "0%"
    assert "no trial has run to its end" in page.text
