import pytest

from kelpiex._tiles.raw import RawReader


@pytest.fixture
def raw(tmp_path):
    return tmp_path / "raw"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def cook(cli, raw, out, tmp_path):
    """Reprocesses with this text as the recipe."""

    def run(text, *flags):
        recipe = tmp_path / "recipes" / "recipe.toml"
        recipe.parent.mkdir(exist_ok=True)
        recipe.write_text(text, encoding="utf-8")
        return cli("reprocess", raw, "--out", out, "--recipe", recipe, *flags)

    return run


@pytest.fixture
def reads(monkeypatch):
    """Gives the names of the files whose frames were summed since it was last called, once a read."""
    names, opened = [], RawReader.opened

    def counted(self, file):
        names.append(file.path.replace("\\", "/").rpartition("/")[2].removesuffix(".bin"))
        return opened(self, file)

    def since():
        found = sorted(names)
        names.clear()
        return found

    monkeypatch.setattr(RawReader, "opened", counted)
    return since
