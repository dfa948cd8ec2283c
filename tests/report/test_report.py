import base64
import gc
import io
import os
import re
import shutil
import weakref
from dataclasses import replace

import h5py
import numpy as np
import pytest
import xarray as xr
from PIL import Image

import kelpiex as kx
from kelpiex._engine import registry
from kelpiex._engine.kind import Display, Headline, View
from kelpiex._report import cache, entries, images
from kelpiex._report.images import picture
from kelpiex._report.page import Report
from kelpiex._results.catalog import Row, write_catalog
from kelpiex._results.results import read_results
from tests.report.pages import (
    LONG_NAME,
    RATES,
    SCRIPT,
    captions_of,
    figures_of,
    measured,
    runs_of,
    summary_of,
)


@pytest.fixture
def one_result(campaign, tmp_path, undrawn):
    shutil.copy(campaign[0].parent / "scan/DCR_9V.h5", tmp_path)
    return tmp_path


def test_the_table_holds_the_simulated_truth(campaign):
    page, truths = campaign
    table = runs_of(page)
    assert list(table) == [SCRIPT, "broken", "mine", LONG_NAME, "scan/DCR_9V", "scan/DCR_10V", "scan/DCR_11V"]
    for volts, truth in truths.items():
        row = table[f"scan/DCR_{volts}V"]
        assert row["Hits"] == f"{int(truth.hits.sum()):,}"
        median, error = measured(row["Median DCR [1/s]"])
        assert median == pytest.approx(RATES[volts], rel=0.1, abs=3 * error)
        assert (row["Bias [V]"], row["Shutter"], row["Frames"]) == (str(volts), "8 us", "300")
        assert (row["Verdict"], row["<b>board</b>"]) == ("pass", "$D_0^$")
    assert (table["broken"]["Verdict"], table["broken"]["Program"]) == ("not processed", "ORT")
    assert (table[SCRIPT]["Verdict"], table[SCRIPT]["Files"]) == ("unchecked", "2")


def pixels_of(data):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(data))).convert("L"))


def test_the_page_holds_its_figures_uncut_and_stays_small(campaign):
    text = campaign[0].read_text("utf-8")
    images = re.findall(r'alt="(.*?)" src="data:image/webp;base64,(.*?)"', text)
    captions = [caption for caption, _ in images]
    assert captions.count("Dark count rate") == 3
    assert captions[0] == "Median dark count rate against bias voltage"
    for _, data in images:
        pixels = pixels_of(data)
        assert pixels.std() > 10
        assert min(pixels[[0, -1]].min(), pixels[:, [0, -1]].min()) == 255
    assert len(text) < 25_000 * len(images)


@pytest.mark.parametrize("view", ["map", "distribution"])
def test_labels_in_the_millions_are_whole(campaign, view):
    dcr = kx.load(campaign[0].parent / "scan/DCR_9V.h5")["dcr"].to_dataset()
    uri = picture("", dcr.assign(dcr=dcr.dcr.copy(data=50 * dcr.dcr.values)), view=view).uri
    assert pixels_of(uri.partition(",")[2])[:, [0, 1, -2, -1]].min() == 255


def test_a_users_own_group_has_its_column_and_its_figure(campaign):
    assert runs_of(campaign[0])["mine"]["lamp_glow [lx]"] == "12.50 ± 0.50"
    assert "lamp" in captions_of(campaign[0])


def test_figures_and_columns_come_from_the_registry(one_result, monkeypatch):
    hitmap, dcr = registry.KINDS["hitmap"], registry.KINDS["dcr"]
    new = {
        "views": {"new": View(print, "A new view")},
        "headlines": {"idle": Headline("idle_frames", "Idle")},
    }
    monkeypatch.setitem(registry._registered, "hitmap", replace(hitmap, display=Display(**new)))
    monkeypatch.setitem(
        registry._registered, "dcr", replace(dcr, display=replace(dcr.display, views={}, listings={}))
    )
    page = kx.report(one_result)
    assert captions_of(page) == ["A new view"]
    assert runs_of(page)["DCR_9V"]["Idle"] == "0"


def test_a_view_that_raises_costs_only_its_figure(campaign, tmp_path, monkeypatch):
    shutil.copy(campaign[0].parent / "scan/DCR_9V.h5", tmp_path)
    dcr, views = registry.KINDS["dcr"], {"map": View(lambda ax, result: result["absent"], "Broken")}
    broken = replace(dcr, display=replace(dcr.display, views=views))
    monkeypatch.setitem(registry._registered, "dcr", broken)
    page = kx.report(tmp_path)
    assert "cannot be drawn" in page.read_text("utf-8")
    assert runs_of(page)["DCR_9V"]["Median DCR [1/s]"]


def test_no_large_result_stays_in_memory(tmp_path, monkeypatch):
    large = xr.Dataset({"image": (("row", "col"), np.eye(4)), "trace": ("time", np.ones(2_000_000))})
    for name in "ab":
        kx.save(tmp_path / f"{name}.h5", {"large": large})
    arrays = []

    def load(path):
        assert all(each() is None for each in arrays)
        attrs, groups = read_results(path)
        values = groups["large"].trace.values
        arrays.append(weakref.ref(values if values.base is None else values.base))
        return attrs, groups

    monkeypatch.setattr(entries, "read_results", load)
    report = Report(tmp_path)
    gc.disable()  # it runs too rarely to be relied on
    try:
        report.refresh()
        assert [each() is None for each in arrays] == [True, True]
    finally:
        gc.enable()


def test_only_what_has_changed_is_drawn_again(campaign, tmp_path, undrawn):
    report, scan = Report(tmp_path), campaign[0].parent / "scan"
    report.refresh()
    assert runs_of(report.write()) == {}
    for volts in (9, 10):
        shutil.copy(scan / f"DCR_{volts}V.h5", tmp_path)
    report.refresh()
    captions = captions_of(report.write())
    undrawn.clear()
    report.refresh()
    assert not undrawn
    assert captions_of(report.write()) == captions

    kx.save(tmp_path / "DCR_9V.h5", kx.load(scan / "DCR_11V.h5"), overwrite=True)
    report.refresh()
    assert runs_of(report.write())["DCR_9V"]["Bias [V]"] == "11"
    assert "Median dark count rate against bias voltage" in undrawn
    (tmp_path / "DCR_10V.h5").unlink()
    report.refresh()
    assert list(runs_of(report.write())) == ["DCR_9V"]


def undated(page):
    return re.sub("Made .*? UTC", "", page.read_text("utf-8"))


def drawings_in(folder):
    return sorted(folder.glob(".kelpiex/report-*/*"))


def test_a_second_call_reads_no_result_and_writes_the_same_page(campaign, tmp_path, monkeypatch):
    moved = shutil.copytree(campaign[0].parent, tmp_path / "results", copy_function=shutil.copy)
    monkeypatch.setattr(entries, "read_results", None)
    monkeypatch.setattr(images, "drawn", None)
    with pytest.warns(kx.KelpieWarning, match="cut.h5|foreign.h5"):
        page = kx.report(moved)
    old, new = (
        re.sub('data-code=".*?"|<header.*?<section id="table">', "", undated(each), flags=re.S)
        for each in (campaign[0], page)
    )
    assert new.partition("<body>")[2] == old.partition("<body>")[2]
    assert summary_of(page) == summary_of(campaign[0])
    assert all(repr(str(moved))[:-1] in each["code"] for each in figures_of(page))


def test_a_change_that_keeps_the_size_and_the_time_is_seen(one_result):
    kx.report(one_result)
    path = one_result / "DCR_9V.h5"
    before, first = path.stat(), drawings_in(one_result)
    with h5py.File(path, "a") as file:
        file["dcr/median_dcr"][()] = 77_000
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert measured(runs_of(kx.report(one_result))["DCR_9V"]["Median DCR [1/s]"])[0] == 77_000
    assert not set(first) & set(drawings_in(one_result))


@pytest.mark.parametrize("fault", ["cut", "digit", "swapped", "other code", "no folder"])
def test_a_faulty_cache_only_costs_time(campaign, one_result, undrawn, monkeypatch, fault):
    shutil.copy(campaign[0].parent / "mine.h5", one_result)
    page = undated(kx.report(one_result))
    files = drawings_in(one_result)
    contents = [each.read_bytes() for each in files]
    for path, own, other in zip(files, contents, contents[::-1], strict=True):
        faulty = {"cut": own[:100], "digit": own.replace(b"300", b"301"), "swapped": other}
        path.write_bytes(faulty.get(fault, own))
    if fault == "other code":
        monkeypatch.setattr(cache, "_code", lambda: "another release")
    if fault == "no folder":
        shutil.rmtree(one_result / ".kelpiex")
        (one_result / ".kelpiex").touch()
    undrawn.clear()
    assert undated(kx.report(one_result)) == page
    assert "Dark count rate" in undrawn


@pytest.mark.skipif(os.name != "posix", reason="Windows has no modes")
def test_the_cache_and_the_page_are_no_more_open_than_the_results(one_result):
    def rights_of_others():
        return {each.stat().st_mode & 0o77 for each in (kx.report(one_result), *drawings_in(one_result))}

    assert rights_of_others() == {(one_result / "DCR_9V.h5").stat().st_mode & 0o77}
    (one_result / "DCR_9V.h5").chmod(0o600)
    assert rights_of_others() == {0}

    (one_result / "DCR_9V.h5").chmod(0o644)
    (one_result / "private").mkdir(0o700)
    (one_result / "DCR_9V.h5").rename(one_result / "private/DCR_9V.h5")
    assert rights_of_others() == {0}


def test_unreadable_files_are_named(campaign):
    problems = re.search(r'<section id="problems">.*?</section>', campaign[0].read_text("utf-8"), re.S)[0]
    assert re.findall("<b>(.*?)</b>", problems) == ["cut.h5", "foreign.h5"]
    assert "is damaged" in problems
    assert "is not a kelpiex file" in problems


def test_the_catalogue_tells_of_missing_and_outdated_results(one_result):
    rows = [
        {"result": "gone.h5", "status": "done"},
        {"result": "DCR_9V.h5", "status": "failed", "error": "No."},
    ]
    write_catalog(one_result / "catalog.h5", [Row(row) for row in rows])
    with pytest.warns(kx.KelpieWarning, match="gone.h5, but it is not there"):
        page = kx.report(one_result)
    assert runs_of(page)["DCR_9V"]["Verdict"] == "not processed"
    assert "those of an earlier result" in page.read_text("utf-8")


def test_a_file_of_several_runs_shows_no_value_of_only_one(campaign, tmp_path, undrawn):
    runs = {f"at_{v}": kx.load(campaign[0].parent / f"scan/DCR_{v}V.h5")["dcr"] for v in (9, 10)}
    kx.save(tmp_path / "two.h5", runs)
    row = runs_of(kx.report(tmp_path))["two"]
    assert row["Program"] == "S0C"
    assert not row.keys() & {"Bias [V]", "Median DCR [1/s]", "Hits"}


def test_the_command_replaces_its_own_page_and_no_other_file(cli, one_result):
    page = one_result / "report.html"
    page.write_text("<html>mine</html>")
    refused = cli("report", one_result)
    assert (refused.exit_code, page.read_text("utf-8")) == (1, "<html>mine</html>")
    assert "--out" in refused.stderr

    other = one_result / "pages" / "other.html"
    assert cli("report", one_result, "--out", other).stdout == f"{other}\n"
    (one_result / "empty.h5").touch()
    again = cli("report", one_result, "--out", other)
    assert again.exit_code == 1
    assert "empty.h5" in again.stderr
    assert "empty.h5" in other.read_text("utf-8")
    assert list(runs_of(other)) == ["DCR_9V"]


def test_a_folder_without_results_is_refused(cli, tmp_path):
    assert cli("report", tmp_path / "absent").exit_code == 2
    result = cli("report", tmp_path)
    assert result.exit_code == 1
    assert "holds no .h5 file" in result.stderr
    assert not list(tmp_path.iterdir())
