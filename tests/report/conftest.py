import pytest

import kelpiex as kx
from kelpiex._report import images
from tests.report.pages import make_campaign


@pytest.fixture(scope="session")
def campaign(tmp_path_factory):
    """The page, and the simulator's truth for each bias."""
    out, truths = make_campaign(tmp_path_factory.mktemp("campaign"))
    with pytest.warns(kx.KelpieWarning, match="cut.h5|foreign.h5"):
        return kx.report(out), truths


@pytest.fixture
def undrawn(monkeypatch):
    """Saves the time of drawing. It maps the caption of each figure that is asked for to its drawing."""
    asked = {}

    def drawn(caption, draw, **size):
        asked[caption] = draw
        return images.Picture(caption, "data:,")

    monkeypatch.setattr(images, "drawn", drawn)
    return asked
