"""A real Jupyter kernel, whose cells are edited and run again."""

import nbformat
import psutil
import pytest
from nbclient import NotebookClient
from toys import wait_for

TASK = """
import torch, raytrain
from torch import nn

SCALE = 1

class Net(nn.Linear):
    def forward(self, x):
        return SCALE * super().forward(x)

class Mine(raytrain.Task):
    def model(self):
        return Net(1, 1)

    def dataset(self, split):
        return torch.arange(8.0)[:, None]

    def loss(self, model, batch):
        return model(batch).abs().mean()

class Stop(raytrain.Callback):
    def should_stop(self, evaluation):
        return SCALE > 1
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        client = NotebookClient(nbformat.v4.new_notebook(), allow_errors=True)
        with client.setup_kernel():
            yield client


@pytest.fixture
def cell(kernel):
    def run(source):
        """The cell's outputs as a notebook would store them, as text."""
        kernel.nb.cells.append(new := nbformat.v4.new_code_cell(source))
        kernel.execute_cell(new, len(kernel.nb.cells) - 1)
        return [
            o.get("text") or "\n".join(o.get("traceback", ())) or o.data["text/plain"]
            for o in new.outputs
        ]

    assert not run(TASK)
    return run


def test_a_run_is_one_display_and_a_mistake_is_its_message(cell):
    *_, started, result = shown = cell("raytrain.fit(Mine(), steps=300, workers=0)")
    assert len(shown) == 3
    assert "step 300/300  100%" in shown[0]
    assert (started.count("\n"), result[:4]) == (1, "Run(")
    assert cell("raytrain.fit(Mine(), lrr=1)") == [
        "InputError: Unknown setting 'lrr'. Did you mean 'lr'?"
    ]


def test_classes_go_on_seeing_the_cells_globals(cell):
    cell("raytrain.check(Mine())")
    cell("raytrain.tune(Mine(), steps=2, trials=2, workers=0, callbacks=[Stop()])")
    scores = "raytrain.fit(Mine(), steps=1, workers=0, lr=1e-9).score"
    before = float(cell(scores)[-1])
    cell("SCALE = 10")
    assert float(cell(scores)[-1]) == pytest.approx(10 * before)
    stopped = cell("raytrain.fit(Mine(), steps=9, workers=0, callbacks=[Stop()]).status")
    assert stopped[-1] == "'stopped_early'"


@pytest.mark.parametrize("edit", [("abs", "square"), ("SCALE *", "SCALE +"), ("= 1", "= 2")])
def test_an_edit_anywhere_in_the_code_is_pointed_out(cell, tmp_path, edit):
    fit = f"run = raytrain.fit(Mine(), steps=1, workers=0, name='a', storage='{tmp_path}')"
    cell(fit)
    cell(f"\n{TASK}")
    said = "".join(cell(fit))
    assert "nothing is trained" in said
    assert "has changed" not in said
    cell(TASK.replace(*edit))
    assert "has changed" in cell("_ = raytrain.restore(run, Mine)")[0]
    assert "has changed" in "".join(cell(fit))


def test_a_sweep_on_ray_keeps_the_cells_output_and_shows_a_faults_line(cell):
    cell("class Hot(Mine):\n    def after_step(self, model):\n        assert self.config.lr < 1")
    tune = "sweep = raytrain.tune(Hot(), steps=2, space={'lr': {'grid': [0.1, 2]}}, concurrency=1)"
    shown = cell(f"print('before'); {tune}")
    assert shown[0] == "before\n"
    assert "1 finished" in shown[1]
    assert "assert self.config.lr < 1" in "".join(shown)
    assert not cell("_ = raytrain.restore(sweep)")


def test_an_interrupt_while_ray_starts_leaves_no_process(cell):
    process = psutil.Process(int(cell("import os; os.getpid()")[0]))
    shown = cell("""
import _thread, contextlib, psutil, threading, time

def half_up():
    with contextlib.suppress(psutil.Error):
        return any(child.name() == "gcs_server" for child in psutil.Process().children())

def interrupt_once_ray_is_half_up():
    while not half_up():
        time.sleep(0.005)
    time.sleep(0.05)
    _thread.interrupt_main()

threading.Thread(target=interrupt_once_ray_is_half_up).start()
raytrain.fit(Mine(), steps=1000)
""")
    assert "KeyboardInterrupt" in shown[-1]
    wait_for(lambda: all(p.status() == "zombie" for p in process.children(recursive=True)), 10)
