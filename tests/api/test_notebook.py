import nbformat
from nbclient import NotebookClient

from tests.support.helpers import EXAMPLES_DIRECTORY
from tests.support.processes import REPOSITORY_ROOT

CELL_TIMEOUT_SECONDS = 600


def test_example_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(EXAMPLES_DIRECTORY / "study.ipynb", as_version=4)

    NotebookClient(notebook, timeout=CELL_TIMEOUT_SECONDS).execute(cwd=tmp_path)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("jepa - ds = " in output.get("text", "") for output in outputs)
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert len(list(tmp_path.glob("runs/notebook/*/seed-*/scores.csv"))) == 6
