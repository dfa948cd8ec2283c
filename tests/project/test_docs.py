"""The code in the README and the manual runs."""

import re
import shlex
import textwrap
import tomllib
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import kelpiex as kx
from kelpiex._cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_A_CLUSTER = ("--cluster", "--scheduler", "--workers")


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
    return [
        line[1:] for line in words if on_demo and line[1] != "demo" and not set(line) & set(NEEDS_A_CLUSTER)
    ]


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


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") or commands(p)], ids=lambda page: page.name
)
def test_the_code_of_a_page_runs(page, demo, tmp_path, monkeypatch, cli):
    (tmp_path / "demo").symlink_to(demo)
    monkeypatch.chdir(tmp_path)
    for arguments in commands(page):
        result = cli(*arguments)
        assert result.exit_code == 0, (arguments, result.output)
    namespace = {}
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), namespace)
    plt.close("all")


def test_the_api_page_lists_every_public_name():
    listed = re.findall(r"^::: kelpiex\.(\w+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(set(kx.__all__) - {"__version__"})
    assert all(getattr(kx, name).__doc__ for name in listed)


def test_the_conda_environment_has_the_same_bounds_as_the_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    conda = re.findall(
        r"- (?:python-)?([\w-]+?)(?:-core|-base)?(>=\S+)", (ROOT / "environment.yml").read_text()
    )
    assert {re.sub(r"\[.*\]", "", each) for each in project["dependencies"]} <= {
        "".join(each) for each in conda
    }
