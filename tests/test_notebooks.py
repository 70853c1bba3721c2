"""The notebooks run from top to bottom in a kernel, on less data."""

from pathlib import Path

import nbclient
import nbformat
import pytest

SMALL_PARAMETERS = {
    "first_tagger": "SENTENCES = 150",
    "flax_head": "SENTENCES, EPOCHS = 320, 2",
    "language_id": "LANGUAGES, STATES = ['en', 'ru'], 8",
    "the_paper": "WORDS, EPOCHS, SWEEP_STEPS = 128, 2, 5",
}


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parent.parent / "experiments/notebooks").glob("*.ipynb")), ids=lambda path: path.stem
)
def test_notebook_runs_and_shows_each_figure(path, data, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(path, 4)
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.metadata.tags for cell in code_cells[:2]] == [["install"], ["parameters"]]
    code_cells[1].source = SMALL_PARAMETERS[path.stem]
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    figures = [output for cell in code_cells for output in cell.outputs if "image/png" in output.get("data", ())]
    assert len(figures) == sum(cell.source.count("plots.") for cell in code_cells) > 0
