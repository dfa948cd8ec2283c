"""The code in the README, the manual and the docstrings runs, and prints what they say."""

import doctest
import inspect
import re
import shlex
import textwrap
import tomllib
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr

import kelpiex as kx
from kelpiex._cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FUNCTIONS = [name for name in kx.__all__ if inspect.isfunction(getattr(kx, name))]
# These need a cluster or never end. Their own tests run them.
NOT_RUN = {"--cluster", "--scheduler", "--workers", "--watch"}


def blocks(page, language):
    found = re.findall(
        rf"^ *```{language}\n(.*?)^ *```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )
    return [textwrap.dedent(block) for block in found]


def commands(page):
    """Those that work on the demo's folders."""
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]
    words = [shlex.split(line, comments=True) for line in lines if line.startswith("kelpiex ")]
    on_demo = any(word.startswith("demo/") for line in words for word in line)
    return [line[1:] for line in words if on_demo and line[1] != "demo" and not set(line) & NOT_RUN]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs") / "demo"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder.parent)
        try:
            main(["demo", "demo"])
        except SystemExit as end:
            assert not end.code  # noqa: PT017
    return folder


@pytest.fixture
def beside_the_demo(demo, tmp_path, monkeypatch):
    (tmp_path / "demo").symlink_to(demo)
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.slow
@pytest.mark.usefixtures("beside_the_demo")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") or commands(p)], ids=lambda page: page.name
)
def test_the_code_of_a_page_runs_and_prints_what_it_says(page, cli, capsys):
    for arguments in commands(page):
        result = cli(*arguments)
        assert result.exit_code == 0, (arguments, result.output)
    namespace = {}
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), namespace)
        printed = capsys.readouterr().out.splitlines()
        promised = re.findall(r"# prints: (.*)", block)
        assert [line for line in printed if line in promised] == promised, printed


@pytest.mark.slow
@pytest.mark.usefixtures("beside_the_demo")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_example_of_a_function_gives_what_it_shows(name):
    names = {"kx": kx, "np": np, "xr": xr}
    example = doctest.DocTestParser().get_doctest(getattr(kx, name).__doc__, names, name, None, 0)
    assert any(each.want for each in example.examples), "there is no example with a result"
    complaints = []
    assert not doctest.DocTestRunner().run(example, out=complaints.append).failed, "".join(complaints)


def test_the_table_of_contents_lists_every_page_once():
    listed = re.findall(r"\]\(([\w-]+\.md)\)", (ROOT / "docs/index.md").read_text(encoding="utf-8"))
    assert sorted(listed) == sorted(page.name for page in PAGES[1:] if page.name != "index.md")


def test_the_conda_environment_has_the_same_bounds_as_the_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    conda = re.findall(
        r"- (?:python-)?([\w-]+?)(?:-core|-base)?(>=\S+)", (ROOT / "environment.yml").read_text("utf-8")
    )
    assert {re.sub(r"\[.*\]", "", each) for each in project["dependencies"]} <= {
        "".join(each) for each in conda
    }
