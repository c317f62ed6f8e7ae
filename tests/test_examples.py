"""Each example does what its first line says."""

import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from toys import assert_close, assert_equal, series

import raytrain
from raytrain.exporting import export

EXAMPLES = Path(__file__).parents[1] / "examples"


def example(file, name):
    return runpy.run_path(str(EXAMPLES / file))[name]


@pytest.mark.parametrize("task", ["sine.py:Sine", "digits.toml"])
def test_the_examples_run(command, task):
    done = command("fit", EXAMPLES / task, "workers=0", "steps=20")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("Best val/")


def test_the_readmes_task_learns(fit):
    code = (EXAMPLES.parent / "README.md").read_text().split("```python\n")[1].split("```")[0]
    namespace = {"__name__": "readme"}
    exec(code, namespace)
    assert fit(namespace["Sine"](), lr=0.02, ema_decay=0.99).score < 0.01


def test_lora_reads_mirrored_digits_with_its_base_untouched(fit):
    run = fit(f"{EXAMPLES}/lora.py:Lora")
    task, model = raytrain.restore(run, gpus_per_worker=0)
    base, (images, labels) = task.pretrained(), task.dataset("val").tensors
    assert (base(images).argmax(1) == labels).float().mean() < 0.5
    assert (model(images).argmax(1) == labels).float().mean() > 0.85
    assert_equal(model[0].base.state_dict(), base[0].state_dict())
    assert load_file(export(run, format="adapters")).keys() == {"0.down.weight", "0.up.weight"}


def test_the_teacher_is_the_students_moving_average_across_a_continuation(fit):
    task = example("momentum_teacher.py", "MeanTeacher")(momentum=0.75)
    torch.manual_seed(0)
    expected = task.model().student.state_dict()
    for steps in (1, 2, 3):
        last = fit(task, steps=steps, name="teacher").weights("last")
        expected = {k: 0.75 * v + 0.25 * last[f"student.{k}"] for k, v in expected.items()}
        assert_close({k: last[f"teacher.{k}"] for k in expected}, expected)


def test_the_teacher_makes_use_of_unlabelled_digits(fit):
    task = f"{EXAMPLES}/momentum_teacher.py:MeanTeacher"
    taught, alone = (fit(task, **{"task.consistency": weight}).score for weight in (0.1, 0))
    assert taught > alone + 0.02


def test_the_kl_term_fades_in_by_the_step_and_not_in_validation(fit):
    task = f"{EXAMPLES}/annealed_loss.py:AnnealedVae"
    for steps in (3, 6):
        run = fit(task, steps=steps, log_every=1, eval_every=1, name="v", **{"task.ramp_steps": 4})
    for split, betas in (("train", [0, 0.25, 0.5, 0.75, 1, 1]), ("val", [1] * 6)):
        loss, error, kl = (dict(series(run, f"{split}/{n}")) for n in ("loss", "error", "kl"))
        expected = {step: error[step] + beta * kl[step] for step, beta in enumerate(betas, 1)}
        assert loss == pytest.approx(expected, rel=1e-6)


def test_balanced_sampling_finds_the_rare_class(fit):
    balanced, seen = example("balanced_sampling.py", "Balanced"), []

    class Watched(balanced):
        def loss(self, model, batch):
            seen.extend(batch[1].tolist() if model.training else [])
            return super().loss(model, batch)

    class Plain(balanced):
        order = raytrain.Task.order

    even, plain = (fit(task, eval_every=300).metrics for task in (Watched, Plain))
    assert sum(seen) / len(seen) == pytest.approx(0.5, abs=0.02)
    assert even["val/rare_recall"] > 0.75 > 0.4 > plain["val/rare_recall"]
