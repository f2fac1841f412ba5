"""Runs the notebooks on the demo's data."""

import tomllib

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.commands import stallwatch
from tests.support.shared import ROOT


@pytest.fixture(scope="module")
def demo_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebooks") / "data"
    stallwatch("demo", "--once", "--data", folder)
    return folder


@pytest.fixture
def run(demo_data, tmp_path, monkeypatch):
    """Gives what each cell printed, and the number of charts."""
    monkeypatch.setenv("STALLWATCH_STORE__DATA", str(demo_data))
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))

    def run_notebook(name):
        notebook = nbformat.read(ROOT / "notebooks" / name, as_version=4)
        assert not any(cell.get("outputs") for cell in notebook.cells), "notebooks are stored without outputs"
        NotebookClient(notebook, startup_timeout=240, resources={"metadata": {"path": str(tmp_path)}}).execute()
        cells = [cell.outputs for cell in notebook.cells if cell.get("outputs")]
        printed = ["".join(output.get("text", "") for output in outputs) for outputs in cells]
        return printed, sum("image/png" in output.get("data", {}) for outputs in cells for output in outputs)

    return run_notebook


def test_looking_into_a_regression(run):
    printed, charts = run("look-into-a-regression.ipynb")
    assert "Likely cause: prompt_version=v8 is new" in "".join(printed)
    assert "get_order > " in printed[-1]
    assert charts == 2


def test_choosing_thresholds(run):
    printed, charts = run("choose-thresholds.ipynb")
    table = next(text for text in printed if text.startswith("repeats"))
    rows = [[float(cell.rstrip("%")) for cell in line.split()] for line in table.splitlines()[1:]]
    (_, eager_interrupted, eager_caught), (_, patient_interrupted, patient_caught) = rows[0], rows[-1]
    assert eager_interrupted >= patient_interrupted
    assert eager_caught > patient_caught
    assert tomllib.loads(printed[-1])["detection"]["repeats"] in [row[0] for row in rows]
    assert charts == 1
