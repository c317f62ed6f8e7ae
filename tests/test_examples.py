from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("task", ["sine.py:Sine", "digits.toml"])
def test_the_examples_run(command, task):
    done = command("fit", ROOT / "examples" / task, "workers=0", "steps=20")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("Best val/")


def test_the_readmes_task_learns(fit):
    code = (ROOT / "README.md").read_text().split("```python\n")[1].split("```")[0]
    namespace = {"__name__": "readme"}
    exec(code, namespace)
    assert fit(namespace["Sine"](), lr=0.02, ema_decay=0.99).score < 0.01
