"""The explorer in JupyterLab, in Chromium."""

import json
import os
import secrets
import subprocess
import sys
import time
from importlib.util import find_spec

import numpy as np
import pytest

import kelpiex as kx
from tests.report.test_browser import resize, select, wait_until
from tests.support.browsers import started

# Importing ipympl would make it Matplotlib's backend in all other tests.
if not (find_spec("jupyterlab") and find_spec("ipympl")):
    pytest.skip("jupyterlab and ipympl are not installed", allow_module_level=True)
nbformat = pytest.importorskip("nbformat")

pytestmark = pytest.mark.slow

CELLS = [
    'import kelpiex as kx\nexplorer = kx.explore(kx.open_run("raw", clock_period_s="50MHz"))',
    # Where things are on the canvas, as shares of its width and height.
    "import json\n"
    "axes = {ax.get_label(): ax for ax in explorer.figure.axes}\n"
    "to_figure = (axes['map'].transData - explorer.figure.transFigure).transform\n"
    "print(json.dumps([to_figure([(0, 0), (1, 1)]).tolist(), axes['pairs'].get_position().bounds]))",
    "print(explorer.code)",
]
# The share of the pixels in a box of the canvas that have the colour of a fitted curve.
FITTED = """
const canvas = document.querySelector('.jupyter-matplotlib-canvas-div canvas'), [x, y, w, h] = arguments[0];
const data = canvas.getContext('2d').getImageData(
    x * canvas.width, (1 - y - h) * canvas.height, w * canvas.width, h * canvas.height).data;
let n = 0;
for (let i = 0; i < data.length; i += 4) n += data[i] > 200 && data[i + 1] < 120 && data[i + 2] < 40;
return 4 * n / data.length;
"""


@pytest.fixture
def lab(tmp_path):
    """The address of a notebook, on a server that listens on loopback and asks for a token."""
    work, token = tmp_path / "work", secrets.token_hex(16)
    scene = {"pairs_per_frame": 0.5, "efficiency": 0.5, "light": 0.005, "jitter_s": 3e-10}
    kx.simulate(
        work / "raw", n_files=6, nframes=5000, tail=False, shutter_s=2e-7, clock_period_s=2e-8, **scene
    )
    kernel = tmp_path / "data" / "kernels" / "this-python"
    kernel.mkdir(parents=True)
    spec = {"language": "python", "display_name": "test", "name": "this-python"}
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (kernel / "kernel.json").write_text(json.dumps(spec | {"argv": command}), "utf-8")
    cells = [nbformat.v4.new_code_cell(each) for each in CELLS]
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": spec}), work / "look.ipynb")

    # JupyterLab's pages and ipympl's lie beside the packages, which need not be under this Python's prefix.
    shared = next(
        path
        for each in sys.path
        if os.path.isdir(path := os.path.join(each, "..", "..", "..", "share", "jupyter", "lab"))
    )
    folders = {f"JUPYTER_{name.upper()}_DIR": str(tmp_path / name) for name in ("data", "config", "runtime")}
    env = {key: value for key, value in os.environ.items() if key != "MPLBACKEND"} | folders
    env |= {"JUPYTER_TOKEN": token, "IPYTHONDIR": str(tmp_path / "ipython")}
    env |= {
        "JUPYTERLAB_DIR": os.path.abspath(shared),
        "JUPYTER_PATH": os.path.dirname(os.path.abspath(shared)),
    }
    flags = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--expose-app-in-browser"),
        # None of these may ask the internet for anything.
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with (tmp_path / "server.log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *flags], cwd=work, env=env, stdout=log, stderr=log
        )
    try:
        servers = []
        while not (servers and servers[0].stat().st_size):
            assert server.poll() is None, (tmp_path / "server.log").read_text("utf-8")
            time.sleep(0.2)
            servers = list((tmp_path / "runtime").glob("jpserver-*.json"))
        yield f"http://127.0.0.1:{json.loads(servers[0].read_bytes())['port']}/doc/tree/look.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait(60)


@pytest.fixture
def chromium(lab, tmp_path):
    with started("chromium", tmp_path) as session:
        yield session


def run_cell(browser, number):
    """Returns what it prints."""
    browser.execute_async_script(
        "const [number, done] = arguments, panel = jupyterapp.shell.currentWidget;"
        "panel.content.activeCellIndex = number;"
        "panel.sessionContext.ready.then(() => jupyterapp.commands.execute('notebook:run-cell')).then(done)",
        number,
    )
    outputs = browser.execute_script(
        "return jupyterapp.shell.currentWidget.model.cells.get(arguments[0]).outputs.toJSON()", number
    )
    assert not [each for each in outputs if each["output_type"] == "error" or each.get("name") == "stderr"]
    return "".join(each.get("text", "") for each in outputs)


def drag(browser, start, stop):
    """Between two points, as shares of the canvas from its lower left corner."""
    from selenium.webdriver import ActionChains

    canvas = select(browser, ".jupyter-matplotlib-canvas-div canvas")[-1]
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", canvas)
    scale = np.array([canvas.size["width"], -canvas.size["height"]])
    first, middle, last = (np.linspace(start, stop, 3) - 0.5) * scale
    actions = ActionChains(browser, duration=60).move_to_element_with_offset(canvas, *first).click_and_hold()
    actions.move_to_element_with_offset(canvas, *middle).move_to_element_with_offset(canvas, *last)
    actions.release().perform()


def open_explorer(browser, address):
    """Returns the function from (column, row) to a point of the canvas, and the box of the coincidences."""
    resize(browser, 1280, 1100)
    browser.set_script_timeout(180)
    browser.get(address)
    wait_until(browser, lambda: len(select(browser, ".jp-Notebook .jp-Cell")) == len(CELLS))
    run_cell(browser, 0)
    wait_until(
        browser, lambda: select(browser, ".jupyter-matplotlib-canvas-div canvas")[0].size["width"] > 900
    )
    (origin, next_pixel), box = json.loads(run_cell(browser, 1))
    return (lambda *pixel: origin + np.multiply(pixel, np.subtract(next_pixel, origin))), box


def test_dragging_a_region_changes_the_coincidences(chromium, lab):
    at, box = open_explorer(chromium, lab)

    def has_a_peak():
        return chromium.execute_script(FITTED, box) > 0.002

    assert not has_a_peak()
    drag(chromium, at(8, 8), at(9, 9))
    drag(chromium, at(21, 21), at(23, 23))
    wait_until(chromium, has_a_peak)
    drag(chromium, at(8, 8), at(8, 28))
    wait_until(chromium, lambda: not has_a_peak())
    assert "a = '28-29,8-9'\nb = '21-23,21-23'" in run_cell(chromium, 2)
