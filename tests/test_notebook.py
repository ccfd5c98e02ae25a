"""The notebook for Colab and Kaggle, shrunken, on a CPU. `T2T_JAX_TEST_INSTALL` runs its install cell too."""

import os
import sys

import pytest

import t2t_jax
from tests.support import ROOT, TINY
from tests.training.accidents import Killed, at_step

pytestmark = pytest.mark.slow
IN_PYTHON = """
from t2t_jax.base.progress import progress_bar
with progress_bar("training", 3000) as update:
    for step in range(1, 3001):
        update(step, "loss 1.5")
"""


def as_shown(cell):
    """The lines of a cell's text output, with each carriage return obeyed."""
    text = "".join(output.get("text", "") for output in cell.outputs)
    return [line.rpartition("\r")[2].rstrip() for line in text.replace("\r\n", "\n").split("\n")]


def test_the_notebook_resumes_after_a_disconnection_translates_and_draws(tmp_path, monkeypatch):
    import nbclient
    import nbformat

    settings = [*TINY, "train.checkpoint_every=4"]
    with pytest.raises(Killed):
        t2t_jax.train(t2t_jax.load_config("demo", settings), tmp_path / "runs" / "it's", callbacks=at_step(6, Killed))

    notebook = nbformat.read(ROOT / "examples" / "notebook.ipynb", as_version=4)
    nbformat.validate(notebook)
    cells = {cell.id: cell for cell in notebook.cells}
    cells["settings"].source += f"\nSOURCE, DEVICE, PRESET, SETTINGS = {str(ROOT)!r}, 'cpu', 'demo', {settings}"
    cells["settings"].source += '\nRUN_NAME = "it\'s"'
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    if not os.environ.get("T2T_JAX_TEST_INSTALL"):
        (command := tmp_path / "t2t-jax").write_text(
            f'#!/bin/sh\nPYTHONPATH="{ROOT}" exec "{sys.executable}" -m t2t_jax "$@"\n'
        )
        command.chmod(0o755)
        cells["install"].source = f"os.environ['PATH'] = {str(tmp_path)!r} + os.pathsep + os.environ['PATH']"
    notebook.cells.append(nbformat.v4.new_code_cell(f"sys.path.insert(0, {str(ROOT)!r}){IN_PYTHON}"))
    try:
        nbclient.NotebookClient(notebook, timeout=1800, startup_timeout=600).execute(cwd=str(tmp_path))
    finally:
        nbformat.write(notebook, tmp_path / "executed.ipynb")

    trained = as_shown(cells["train"])
    assert "resuming from step 4" in trained and any(line.startswith("BLEU ") for line in trained)
    assert "step 10: validating" in trained  # on a line of its own, although the bar was there
    printed = "".join(output.text for output in cells["train"].outputs)
    assert f"\rtraining {'━' * 20} 10/10 loss" in printed and "\x1b" not in printed
    assert "Gradient norm" in cells["report"].outputs[-1].data["text/html"]
    assert len(as_shown(cells["translate"])) >= 3
    assert sum("image/svg+xml" in output.get("data", ()) for output in cells["attention"].outputs) == 2
    [bar] = notebook.cells[-1].outputs
    assert bar.data["text/plain"] == f"training {'━' * 20} 3,000/3,000 loss 1.5"
