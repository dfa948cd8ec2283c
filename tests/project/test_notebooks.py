import json
import os
import re
import sys
from pathlib import Path

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
pytest.importorskip("ipykernel")

pytestmark = pytest.mark.slow

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.ipynb"))


@pytest.fixture
def execute(tmp_path, monkeypatch):
    """In this Python, whatever kernels the user has installed, and with the notebook's own backend."""
    kernel = tmp_path / "jupyter" / "kernels" / "this-python"
    kernel.mkdir(parents=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (kernel / "kernel.json").write_text(
        json.dumps({"argv": command, "language": "python", "display_name": "test"})
    )
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    (tmp_path / "work").mkdir()

    def run(notebook):
        # Jupyter's kernels listen on loopback.
        nbclient.execute(notebook, cwd=str(tmp_path / "work"), kernel_name="this-python", timeout=600)
        assert not list((tmp_path / "work").iterdir())
        return [cell for cell in notebook.cells if cell.cell_type == "code"]

    return run


def figures(cell):
    return sum("image/png" in output.get("data", {}) for output in cell.outputs)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs_without_warnings_and_shows_each_figure_once(path, execute):
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    for package in re.findall(r"pip install (\w+)", notebook.cells[0].source):
        pytest.importorskip(package)
    cells = execute(notebook)
    assert [figures(cell) for cell in cells] == [
        int(".plot" in cell.source or ".explore(" in cell.source) for cell in cells
    ]
    assert not [out.text for cell in cells for out in cell.outputs if "Warning" in out.get("text", "")]


def test_a_figure_shows_once_however_it_is_made(execute):
    expected = {
        "import kelpiex as kx, xarray as xr\nvalues = xr.DataArray([[1, 2]], dims=('row', 'col'))": 0,
        "kx.plot(values)": 1,
        "figure = kx.plot(values)": 1,
        "figure": 1,
        "kx.plot(values);": 1,
        "kx.plot(values)\nkx.plot(values)": 2,
        "for _ in range(3): kx.plot(values)": 3,
        "display(kx.plot(values))": 1,
        "import matplotlib.pyplot as plt\nkx.plot(values, ax=plt.subplots()[1])": 1,
        "kx.plot(values)\nplt.xlabel('x')\nplt.show()": 1,
    }
    cells = execute(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in expected])
    )
    assert {cell.source: figures(cell) for cell in cells} == expected
