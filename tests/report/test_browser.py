"""The page in Chromium."""

import base64
import json
import os
import shutil
import subprocess

import pytest

import kelpiex as kx
from kelpiex._report.page import Live, Report
from tests.report.pages import ABOUT, FAILURE, LONG_NAME, RATES, SCRIPT, measured, runs_of

pytestmark = pytest.mark.slow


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
        yield session


@pytest.fixture
def browser(chromium, campaign):
    chromium.get("about:blank")
    resize(chromium, 1280, 900)
    for log in ("browser", "performance"):
        chromium.get_log(log)  # reading empties it
    chromium.get(campaign[0].as_uri())
    yield chromium
    assert chromium.get_log("browser") == []


def resize(browser, width, height):
    size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)


def wait_until(browser, condition):
    from selenium.common import WebDriverException
    from selenium.webdriver.support.wait import WebDriverWait

    WebDriverWait(browser, 60, 0.1, [WebDriverException]).until(lambda _: condition())


def top_of(browser, selector):
    return browser.execute_script(
        "return document.querySelector(arguments[0]).getBoundingClientRect().top", selector
    )


def select(browser, selector):
    return browser.find_elements("css selector", selector)


def shown(browser):
    return [link.text for link in select(browser, "#runs tr:not([hidden]) a")]


def test_chromium_loads_the_page_alone_and_shows_names_as_text(browser, campaign):
    widths = browser.execute_script(
        "for (const each of document.images) each.loading = 'eager';"
        "return Promise.all([...document.images].map((each) => each.decode().then(() => each.naturalWidth)))"
    )
    assert len(widths) == campaign[0].read_text("utf-8").count("<figcaption>") - 3  # three are listings
    assert all(widths)
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    urls = {e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"}
    assert {url for url in urls if not url.startswith("data:")} == {campaign[0].as_uri()}

    assert shown(browser)[0] == SCRIPT
    assert select(browser, ".notes li")[0].text == f"A note with {SCRIPT}"
    assert select(browser, ".error")[0].text == FAILURE
    assert select(browser, "#about")[0].text == ABOUT
    assert len(select(browser, "script")) == 1
    assert browser.title.endswith("results: Kelpie runs")


def test_the_page_opens_with_the_numbers_and_links_to_their_run(browser, campaign):
    fit = kx.load(campaign[0].parent / f"{LONG_NAME}.h5")["fit_peak"]
    topic = next(each for each in select(browser, "article") if each.text.startswith("Timing"))
    assert top_of(browser, "#summary") < 300
    sigma, car = (measured(each.text) for each in select(topic, "dd")[:2])
    assert sigma == pytest.approx([fit["sigma"].item(), fit["sigma_error"].item()], abs=0.5)
    assert car == pytest.approx(
        [fit["car"].item(), fit["car_error"].item()], abs=0.05 * fit["car_error"].item()
    )

    select(browser, "#search")[0].send_keys("S0C")
    select(topic, "a")[0].click()
    assert select(browser, ".run:target > summary b")[0].text == LONG_NAME
    assert abs(top_of(browser, ".run:target")) < 2


def test_the_table_sorts_and_a_verdict_filters_it(browser):
    heading = next(each for each in select(browser, "th button") if each.text.startswith("Median DCR"))
    by_rate = [f"scan/DCR_{volts}V" for volts in sorted(RATES, key=RATES.get)]
    heading.click()
    assert shown(browser)[:3] == by_rate
    heading.click()
    assert shown(browser)[:3] == by_rate[::-1]

    next(each for each in select(browser, "#verdict option") if each.text == "not processed").click()
    assert shown(browser) == ["broken"]
    assert not heading.is_displayed()
    select(browser, ".run:not([hidden]) > summary")[0].click()
    assert not select(browser, ".error")[0].is_displayed()
    select(browser, "#runs tr:not([hidden]) a")[0].click()
    assert select(browser, ".error")[0].is_displayed()


def test_the_filter_finds_names_and_settings_but_no_counts(browser, campaign):
    search, scan = select(browser, "#search")[0], [f"scan/DCR_{volts}V" for volts in RATES]
    for text, expected in {
        "s0c 10v": ["scan/DCR_10V"],
        "S0C 11 V": ["scan/DCR_11V"],
        "s0c 1": [],
        "s0c 8us": scan,
        "s0c 8 µs": scan,
        "800ns": [LONG_NAME],
        "300": [],  # the frames
        runs_of(campaign[0])["scan/DCR_9V"]["Hits"]: [],
        "$D_0^$": scan,
        "([": [],
    }.items():
        search.clear()
        search.send_keys(text)
        assert shown(browser) == expected, text
        assert [each.text for each in select(browser, ".run:not([hidden]) > summary b")] == expected


def test_back_applies_the_filter_and_the_way_to_the_table_takes_the_focus(browser):
    select(browser, "#search")[0].send_keys("10V")
    browser.get("about:blank")
    browser.back()
    assert select(browser, "#search")[0].get_property("value") == "10V"
    assert shown(browser) == ["scan/DCR_10V"]

    select(browser, ".run:not([hidden]) .back")[0].send_keys("\n")
    assert browser.switch_to.active_element == select(browser, "#runs tr:not([hidden]) a")[0]


@pytest.mark.parametrize("width", [1280, 375])
def test_hidden_columns_are_announced_and_names_stay_in_view(browser, width):
    resize(browser, width, 800)
    more, name, last = (select(browser, each)[-1] for each in ("#more", "#runs a", "#runs th"))
    wait_until(browser, lambda: last.rect["x"] > width and "more columns" in more.text)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    place = name.rect["x"]
    wait_until(browser, lambda: "First columns" in more.text or more.click())
    browser.execute_script("document.querySelector('.scroll').scrollLeft = 1e5")
    assert last.rect["x"] + last.rect["width"] < width
    assert name.rect["x"] == place


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="pdftotext (poppler-utils) is not installed")
def test_a4_has_every_cell_and_the_folded_runs(browser, campaign):
    browser.execute_script("for (const run of document.querySelectorAll('.run')) run.open = false")
    pdf = browser.execute_cdp_cmd("Page.printToPDF", {"paperWidth": 8.27, "paperHeight": 11.69})["data"]
    command = ["pdftotext", "-raw", "-enc", "UTF-8", "-", "-"]
    done = subprocess.run(command, input=base64.b64decode(pdf), capture_output=True, check=True)
    text = "".join(done.stdout.decode().split())
    for name, row in runs_of(campaign[0]).items():
        cells = [heading + cell for heading, cell in list(row.items())[2:] if cell]
        assert "".join([name, row["Verdict"], *cells]).replace(" ", "") in text
    assert FAILURE.replace(" ", "") in text
    assert text.count("Hottestpixels") == 3
    assert not select(browser, ".run[open]")


def test_a_live_page_reloads_itself_and_keeps_its_place(browser, campaign, tmp_path, undrawn):
    for volts in RATES:
        shutil.copy(campaign[0].parent / f"scan/DCR_{volts}V.h5", tmp_path)
    report = Report(tmp_path)
    report.refresh()
    browser.get(report.write(Live("File 1", reload_s=1000)).as_uri())
    select(browser, "#search")[0].send_keys("DCR")
    select(browser, "th button")[0].click()
    select(browser, "th button")[0].click()
    select(browser, ".run > summary")[0].click()
    run = "#" + select(browser, ".run")[1].get_attribute("id")
    browser.execute_script("document.querySelector(arguments[0]).scrollIntoView(); scrollBy(0, 40)", run)
    place = top_of(browser, run)

    for name in ("DCR_1V", "other"):
        shutil.copy(tmp_path / "DCR_9V.h5", tmp_path / f"{name}.h5")
    report.refresh()
    report.write(Live("File 2", ["One more line."], reload_s=0.2))
    browser.execute_script("location.reload()")  # from here on it does so by itself
    wait_until(browser, lambda: "File 2" in browser.page_source)
    report.write()
    wait_until(browser, lambda: select(browser, ".run") and not select(browser, "#live"))
    wait_until(browser, lambda: browser.execute_script("return document.readyState") == "complete")
    assert top_of(browser, run) == pytest.approx(place, abs=2)
    assert shown(browser) == ["DCR_11V", "DCR_10V", "DCR_9V", "DCR_1V"]
    assert [each.text for each in select(browser, ".run:not([open]) > summary b")] == ["DCR_9V"]
