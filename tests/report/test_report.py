import base64
import html
import io
import json
import os
import re
import shutil

import h5py
import numpy as np
import pytest
from PIL import Image

import kelpiex as kx
from kelpiex._report.page import write_report
from kelpiex._store.catalog import Row, write_catalog

SCRIPT = "<script>document.title=1" if os.name == "posix" else "script"
FAILURE = "</script><img src=x onerror=alert(1)> is cut short"
RATES = {9: 90_000, 10: 1_000, 11: 5_000}  # by bias; as text, both would sort in another order


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    """Three runs in a catalogue, one that failed, one of kx.save, and two files that cannot be read."""
    root = tmp_path_factory.mktemp("campaign")
    out, rows, truths = root / "results", [], {}
    for volts, rate in RATES.items():
        settings = {"program": "S0C", "prefix": f"DCR_{volts}V"}
        truths[volts] = kx.simulate(
            root / "raw", n_files=1, nframes=300, tail=False, median_dcr=rate, hot_fraction=0,
            bias_voltage_v=volts, **settings,
        )  # fmt: skip
        results = kx.analyse(kx.open_run(root / "raw", **settings)).compute()
        name = f"scan/DCR_{volts}V.h5"
        kx.save(out / name, results)
        columns = {"result": name, "folder": "scan", "status": "done", "program": "S0C"}
        columns |= {"bias_voltage_v": volts, "median_dcr": float(results["dcr"].median_dcr)}
        rows.append(Row(columns, scan={"<b>board</b>": "$D_0^$"}))
    rows.append(Row({"result": "broken.h5", "status": "failed", "error": FAILURE, "program": "ORT"}))
    write_catalog(out / "catalog.h5", rows)

    kx.simulate(root / "raw", prefix=SCRIPT, program="S1C", n_files=2, nframes=50, tail=False)
    drift = kx.hitmap(kx.open_run(root / "raw", program="S1C"), by_file=True)
    kx.save(out / f"{SCRIPT}.h5", {SCRIPT: drift.assign_attrs(notes=f"A note with {SCRIPT}")})
    (out / "cut.h5").write_bytes((out / "scan/DCR_9V.h5").read_bytes()[:5000])
    with h5py.File(out / "foreign.h5", "w") as file:
        file["x"] = 1
    shutil.rmtree(root / "raw")  # the page comes from the result files alone
    with pytest.warns(kx.KelpieWarning, match="cut.h5|foreign.h5"):
        return write_report(out), truths


@pytest.fixture
def one_result(campaign, tmp_path):
    shutil.copy(campaign[0].parent / "scan/DCR_9V.h5", tmp_path)
    return tmp_path


def table_of(page):
    table = re.search(r'<table id="runs">.*?</table>', page.read_text("utf-8"), re.S)[0]
    head, *rows = (
        [
            html.unescape(re.sub("<.*?>", "", cell))
            for cell in re.findall(r"<t[hd](?: .*?)?>(.*?)</t[hd]>", row)
        ]
        for row in re.findall(r"<tr.*?</tr>", table, re.S)
    )
    return {row[0]: dict(zip(head, row, strict=True)) for row in rows}


def test_the_table_holds_the_simulated_truth(campaign):
    page, truths = campaign
    table = table_of(page)
    assert list(table) == [SCRIPT, "broken", "scan/DCR_9V", "scan/DCR_10V", "scan/DCR_11V"]
    for volts, truth in truths.items():
        row = table[f"scan/DCR_{volts}V"]
        assert row["Hits"] == f"{int(truth.hits.sum()):,}"
        median = float(row["Median DCR [1/s]"].replace(",", ""))
        assert median == pytest.approx(np.median(truth.hits) / (300 * 8e-6), rel=2e-3)
        assert (row["Bias [V]"], row["Shutter"], row["Frames"]) == (str(volts), "8 us", "300")
        assert (row["Verdict"], row["<b>board</b>"]) == ("pass", "$D_0^$")
    assert (table["broken"]["Verdict"], table["broken"]["Program"]) == ("failed", "ORT")
    assert (table[SCRIPT]["Verdict"], table[SCRIPT]["Files"]) == ("unchecked", "2")


def test_the_page_holds_its_figures_and_stays_small(campaign):
    text = campaign[0].read_text("utf-8")
    images = re.findall(r'alt="(.*?)" src="data:image/webp;base64,(.*?)"', text)
    captions = [caption for caption, _ in images]
    assert captions.count("Dark count rate") == 3
    assert captions[0] == "Median dark count rate against bias voltage"
    for _, data in images:
        assert np.asarray(Image.open(io.BytesIO(base64.b64decode(data))).convert("L")).std() > 10
    assert len(text) < 25_000 * len(images)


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
        page = write_report(one_result)
    assert table_of(page)["DCR_9V"]["Verdict"] == "failed"
    assert "those of an earlier result" in page.read_text("utf-8")


def test_a_file_of_several_runs_shows_no_value_of_only_one(campaign, tmp_path):
    runs = {f"at_{v}": kx.load(campaign[0].parent / f"scan/DCR_{v}V.h5")["dcr"] for v in (9, 10)}
    kx.save(tmp_path / "two.h5", runs)
    row = table_of(write_report(tmp_path))["two"]
    assert row["Program"] == "S0C"
    assert not row.keys() & {"Bias [V]", "Median DCR [1/s]", "Hits"}


def test_the_command_replaces_its_own_page_and_no_other_file(cli, one_result):
    page = one_result / "report.html"
    page.write_text("<html>mine</html>")
    refused = cli("report", one_result)
    assert (refused.exit_code, page.read_text()) == (1, "<html>mine</html>")
    assert "--out" in refused.stderr

    other = one_result / "pages" / "other.html"
    assert cli("report", one_result, "--out", other).stdout == f"{other}\n"
    (one_result / "empty.h5").touch()
    again = cli("report", one_result, "--out", other)
    assert again.exit_code == 1
    assert "empty.h5" in again.stderr
    assert "empty.h5" in other.read_text("utf-8")
    assert list(table_of(other)) == ["DCR_9V"]


def test_a_folder_without_results_is_refused(cli, tmp_path):
    assert cli("report", tmp_path / "absent").exit_code == 2
    result = cli("report", tmp_path)
    assert result.exit_code == 1
    assert "holds no .h5 file" in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    webdriver = pytest.importorskip("selenium.webdriver")
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        pytest.skip("chromium and chromedriver are not installed")
    options = webdriver.ChromeOptions()
    # With both paths given, Selenium downloads nothing.
    options.binary_location = browser
    for flag in (
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        f"--user-data-dir={tmp_path_factory.mktemp('profile')}",
        *(["--no-sandbox"] if os.name == "posix" and os.geteuid() == 0 else []),
    ):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        session.set_window_size(1400, 5000)  # tall enough for every image to load
        yield session


@pytest.fixture
def browser(chromium, campaign):
    chromium.get("about:blank")
    for log in ("browser", "performance"):
        chromium.get_log(log)  # reading empties it
    chromium.get(campaign[0].as_uri())
    yield chromium
    assert chromium.get_log("browser") == []


def select(browser, selector):
    return browser.find_elements("css selector", selector)


def shown(browser):
    return [link.text for link in select(browser, "#runs tr:not([hidden]) a")]


def test_chromium_loads_the_page_alone_and_shows_names_as_text(browser, campaign):
    widths = browser.execute_script(
        "return Promise.all([...document.images].map((each) => each.decode().then(() => each.naturalWidth)))"
    )
    assert len(widths) == 9
    assert all(widths)
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    urls = {e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"}
    assert {url for url in urls if not url.startswith("data:")} == {campaign[0].as_uri()}

    assert shown(browser)[0] == SCRIPT
    assert select(browser, ".notes li")[0].text == f"A note with {SCRIPT}"
    assert select(browser, ".error")[0].text == FAILURE
    assert len(select(browser, "script")) == 1
    assert browser.title.endswith("results: Kelpie runs")


def test_chromium_sorts_and_filters_the_table(browser):
    heading = next(each for each in select(browser, "th button") if each.text.startswith("Median DCR"))
    by_rate = [f"scan/DCR_{volts}V" for volts in sorted(RATES, key=RATES.get)]
    heading.click()
    assert shown(browser)[:3] == by_rate
    heading.click()
    assert shown(browser)[:3] == by_rate[::-1]

    search = select(browser, "#search")[0]
    search.send_keys("s0c 10v")
    assert shown(browser) == ["scan/DCR_10V"]
    assert [each.text for each in select(browser, ".run:not([hidden]) > summary b")] == ["scan/DCR_10V"]
    search.clear()
    next(each for each in select(browser, "#verdict option") if each.text == "failed").click()
    assert shown(browser) == ["broken"]

    select(browser, ".run:not([hidden]) > summary")[0].click()
    assert not select(browser, ".error")[0].is_displayed()
    select(browser, "#runs tr:not([hidden]) a")[0].click()
    assert select(browser, ".error")[0].is_displayed()
