"""The page in Chromium and in Firefox."""

import base64
import csv
import io
import json
import re
import shutil
import subprocess
import time
import unicodedata

import numpy as np
import pytest
from PIL import Image

import kelpiex as kx
from kelpiex._report import page
from kelpiex._report.page import Live, Report
from kelpiex._results.catalog import Row, write_catalog
from tests.report.pages import ABOUT, FAILURE, FORMULA, LONG_NAME, RATES, SCRIPT, measured, runs_of
from tests.support.browsers import BROWSERS, started

pytestmark = pytest.mark.slow
needs_poppler = pytest.mark.skipif(not shutil.which("pdftotext"), reason="poppler-utils is not installed")


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module", params=BROWSERS)
def session(request, downloads):
    with started(request.param, downloads) as session:
        yield session


@pytest.fixture
def browser(session, campaign):
    is_chromium = session.name != "firefox"
    session.get("about:blank")
    session.set_window_size(1280, 1000)
    if is_chromium:
        session.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
        for log in ("browser", "performance"):
            session.get_log(log)  # reading empties it
    session.get(campaign[0].as_uri())
    yield session
    assert not is_chromium or session.get_log("browser") == []


def resize(browser, width, height):
    if browser.name == "firefox":
        browser.set_window_size(max(width, 500), height)  # its narrowest
    else:
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    return browser.execute_script("return innerWidth")


def wait_until(browser, condition):
    from selenium.common import WebDriverException
    from selenium.webdriver.support.wait import WebDriverWait

    WebDriverWait(browser, 60, 0.1, [WebDriverException, IndexError]).until(lambda _: condition())


def top_of(browser, selector):
    return browser.execute_script(
        "return document.querySelector(arguments[0]).getBoundingClientRect().top", selector
    )


def select(browser, selector):
    return browser.find_elements("css selector", selector)


def shown(browser):
    return [link.text for link in select(browser, "#runs tr:not([hidden]) a")]


def test_the_page_loads_alone_and_shows_names_as_text(browser, campaign):
    widths = browser.execute_script(
        "return Promise.all([...document.images].map((each) => each.decode().then(() => each.naturalWidth)))"
    )
    assert len(widths) == campaign[0].read_text("utf-8").count("<figcaption>") - 3  # three are listings
    assert all(widths)
    if browser.name != "firefox":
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

    select(browser, ".run:not([hidden]) .back")[0].send_keys("\ue007")  # enter
    wait_until(
        browser, lambda: browser.switch_to.active_element == select(browser, "#runs tr:not([hidden]) a")[0]
    )


@pytest.mark.parametrize("width", [1280, 375])
def test_hidden_columns_are_announced_and_names_stay_in_view(browser, width):
    width = resize(browser, width, 800)
    more, name, last = (select(browser, each)[-1] for each in ("#more", "#runs a", "#runs th"))
    wait_until(browser, lambda: last.rect["x"] > width and "more columns" in more.text)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    place = name.rect["x"]
    wait_until(browser, lambda: "First columns" in more.text or more.click())
    browser.execute_script("document.querySelector('.scroll').scrollLeft = 1e5")
    assert last.rect["x"] + last.rect["width"] < width
    assert name.rect["x"] == place


def printed(browser, path):
    """The text without its spaces."""
    from selenium.webdriver.common.print_page_options import PrintOptions

    options = PrintOptions()
    options.page_width, options.page_height = 21, 29.7
    path.write_bytes(base64.b64decode(browser.print_page(options)))
    return "".join(
        subprocess.check_output(["pdftotext", "-raw", "-enc", "UTF-8", path, "-"]).decode().split()
    )


@needs_poppler
def test_a4_has_every_cell_and_the_folded_runs(browser, campaign, tmp_path):
    browser.execute_script("for (const run of document.querySelectorAll('.run')) run.open = false")
    text = printed(browser, tmp_path / "page.pdf")
    assert "Filteredby" not in text
    for name, row in runs_of(campaign[0]).items():
        cells = [heading + cell for heading, cell in list(row.items())[2:] if cell]
        assert "".join([name, row["Verdict"], *cells]).replace(" ", "") in text
    assert FAILURE.replace(" ", "") in text
    assert text.count("Hottestpixels") == 3
    assert not select(browser, ".run[open]")


@needs_poppler
def test_a_filtered_print_says_so_and_has_the_images_that_were_never_on_screen(
    browser, campaign, tmp_path, monkeypatch
):
    monkeypatch.setattr(page, "_MOST_UNFOLDED", 0)
    copy = shutil.copytree(campaign[0].parent, tmp_path / "results")
    with pytest.warns(kx.KelpieWarning):
        browser.get(kx.report(copy).as_uri())
    assert not select(browser, ".run img")
    select(browser, "#search")[0].send_keys("S0C")
    text = printed(browser, tmp_path / "page.pdf")
    assert 'Filteredby"S0C":3of7runsarelisted' in text
    subprocess.run(["pdfimages", "-png", tmp_path / "page.pdf", tmp_path / "image"], check=True)
    inked = [each for each in tmp_path.glob("image*") if np.std(Image.open(each).convert("L")) > 10]
    assert len(inked) == len(select(browser, "#scans img")) + 3 * 2

    select(browser, "#search")[0].send_keys("\ue003" * 3)  # backspace
    select(browser, ".run > summary")[2].click()
    wait_until(browser, lambda: select(browser, ".run[open] img")[0].is_displayed())


def test_the_filter_knows_signs_programs_and_accents(browser, tmp_path):
    composed, decomposed = (unicodedata.normalize(form, "měření") for form in ("NFC", "NFD"))
    names = [
        "DCR_20C",
        "DCR_-20C",
        "T-20C",
        "DCR_m20C",
        "DCR_0C",
        "DCR_S0C",
        "run-20",
        "T20C",
        f"1_{decomposed}",
    ]
    rows = [Row({"result": f"{name}.h5", "status": "failed", "error": "No."}) for name in [*names, "café"]]
    rows.append(Row({"result": "cold.h5", "status": "failed", "error": "No."}, scan={"temperature_c": -20.0}))
    write_catalog(tmp_path / "catalog.h5", rows)
    browser.get(kx.report(tmp_path).as_uri())
    cold = {"DCR_-20C", "T-20C", "DCR_m20C", "cold"}
    for text, expected in {
        "20C": {"DCR_20C", "T20C"},
        "20 °C": {"DCR_20C", "T20C"},
        "-20C": cold,
        "\N{MINUS SIGN}20c": cold,
        "0C": {"DCR_0C"},
        "S0C": {"DCR_S0C"},
        "run 20": {"run-20"},
        composed: {names[-1]},
        "mereni": {names[-1]},
        "cafe\N{COMBINING ACUTE ACCENT}": {"café"},
    }.items():
        browser.execute_script("search.value = arguments[0]; search.dispatchEvent(new Event('input'))", text)
        assert set(shown(browser)) == expected, text


def test_a_long_table_grows_as_it_is_scrolled_and_downloads_whole(browser, tmp_path, downloads):
    rows = [Row({"result": f"{number}.h5", "status": "failed", "error": "No."}) for number in range(200)]
    write_catalog(tmp_path / "catalog.h5", rows)
    browser.get(kx.report(tmp_path).as_uri())
    last, scroll = select(browser, "#runs a")[-1], "document.querySelector('.scroll').scrollTop = 1e6"
    assert not last.is_displayed()
    assert len(downloaded(browser, select(browser, "#download")[0], downloads)) == 200
    wait_until(browser, lambda: browser.execute_script(scroll) or last.is_displayed())

    select(browser, "#search")[0].send_keys("150")
    assert shown(browser) == ["150"]
    select(browser, "#runs tr:not([hidden]) a")[0].click()
    browser.execute_script("search.value = ''; filter()")
    select(browser, ".run[open] .back")[0].click()
    wait_until(browser, lambda: browser.switch_to.active_element.text == "150")


def figure_named(browser, caption, number=0):
    found = [each for each in select(browser, "figure") if select(each, "figcaption")[0].text == caption]
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", found[number])
    return found[number]


def told_at(browser, image, x, y, pointer="mouse"):
    """What the page says at this share of the image's width and height."""
    from selenium.webdriver.common.actions.action_builder import ActionBuilder
    from selenium.webdriver.common.actions.pointer_input import PointerInput

    browser.execute_script("document.getElementById('value').textContent = ''")
    box = browser.execute_script("return arguments[0].getBoundingClientRect()", image)
    actions = ActionBuilder(browser, mouse=PointerInput(pointer, pointer), duration=0)
    actions.pointer_action.move_to_location(
        round(box["x"] + x * box["width"]), round(box["y"] + y * box["height"])
    )
    if pointer == "touch":
        actions.pointer_action.pointer_down().pointer_up()
    actions.perform()
    wait_until(browser, lambda: select(browser, "#value")[0].text)
    return select(browser, "#value")[0].text


def place_of(image, colour):
    """The middle of the leftmost patch of this colour, as shares of the image."""
    pixels = np.asarray(
        Image.open(io.BytesIO(base64.b64decode(image.get_attribute("src").partition(",")[2])))
    )
    rows, cols = np.nonzero((pixels[..., :3] == colour).all(axis=-1))
    near = cols < cols.min() + 9
    return (cols[near].mean() + 0.5) / pixels.shape[1], (rows[near].mean() + 0.5) / pixels.shape[0]


def downloaded(browser, button, folder):
    for path in folder.iterdir():
        path.unlink()
    button.click()
    wait_until(
        browser,
        lambda: [(each.suffix, each.stat().st_size > 0) for each in folder.iterdir()] == [(".csv", True)],
    )
    with open(next(folder.iterdir()), encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def test_pointing_at_the_brightest_pixel_gives_its_place_and_rate(browser, campaign):
    rates = campaign[1][9].hits.values / 2.4e-3
    row, col = np.unravel_index(rates.argmax(), rates.shape)
    expected = f"row [pixel]: {row}\ncolumn [pixel]: {col}\ndark count rate [1/s]: {rates.max():.6g}"
    figure = figure_named(browser, "Dark count rate")
    image = select(figure, "img")[0]
    place, small = place_of(image, (253, 231, 36)), image.rect["width"]  # the top of viridis
    assert told_at(browser, image, *place) == expected
    assert told_at(browser, image, *place, "touch") == expected

    select(figure, ".enlarge")[0].click()
    (image,) = select(browser, "dialog[open] img")
    assert image.rect["width"] > 1.6 * small
    assert told_at(browser, image, *place) == expected
    browser.switch_to.active_element.send_keys("\ue00c")  # escape
    assert browser.switch_to.active_element == select(figure, ".enlarge")[0]


def test_pointing_at_a_curve_on_a_log_scale_gives_the_point_and_its_error(browser, campaign):
    dcr = kx.load(campaign[0].parent / "scan/DCR_9V.h5")["dcr"]
    image = select(figure_named(browser, "Median dark count rate against bias voltage"), "img")[0]
    x, y = place_of(image, (0, 114, 178))
    assert told_at(browser, image, x, y).splitlines() == [
        "bias voltage [V]: 9",
        f"median dark count rate [1/s]: {dcr.median_dcr.item():.6g}",
        f"error: {dcr.median_dcr_error.item():.6g}",
    ]
    marker, box = (
        browser.execute_script("return arguments[0].getBoundingClientRect()", each)
        for each in (select(browser, "#marker")[0], image)
    )
    assert marker["y"] + marker["height"] / 2 == pytest.approx(box["y"] + y * box["height"], abs=5)


def test_a_figure_gives_its_data_as_csv_and_as_python(browser, campaign, downloads):
    figure = figure_named(browser, "Dark count rate", 1)
    rates = np.full((32, 32), np.nan)
    for line in downloaded(browser, select(figure, ".csv")[0], downloads):
        rates[int(line["row [pixel]"]), int(line["column [pixel]"])] = line["dark count rate [1/s]"]
    assert (rates == 0).any()  # which a log scale cannot draw
    np.testing.assert_allclose(rates, campaign[1][10].hits / 2.4e-3, rtol=1e-10)

    lines = downloaded(browser, select(figure_named(browser, "lamp"), ".csv")[0], downloads)
    assert [list(each.items()) for each in lines] == [
        [("x", x), (f"'{FORMULA}", y)] for x, y in (("a", "1"), ("'-b", "-3.25"), ("c", "2"))
    ]

    select(figure_named(browser, "Dark count rate", 1), ".python")[0].click()
    exec(browser.execute_script("return getSelection().toString()"), names := {})
    np.testing.assert_allclose(names["data"]["dcr"], rates, rtol=1e-10)


def test_the_table_downloads_with_all_digits_and_without_formulas(browser, campaign, downloads):
    button = select(browser, "#download")[0]
    runs = {line["Run"]: line for line in downloaded(browser, button, downloads)}
    assert list(runs) == shown(browser)
    dcr, line = kx.load(campaign[0].parent / "scan/DCR_9V.h5")["dcr"], runs["scan/DCR_9V"]
    assert float(line["Median DCR [1/s]"]) == dcr.median_dcr
    assert float(line["Hot pixels [%] error"]) == 100 * dcr.hot_fraction_error
    assert (float(line["Shutter [s]"]), line["Frames"], line["<b>board</b>"]) == (8e-6, "300", "$D_0^$")
    assert runs[LONG_NAME]["Peak sigma [ps] remark"] == "uncalibrated"
    assert runs["mine"]["lamp_word"] == f"'{FORMULA}"

    select(browser, "#search")[0].send_keys("10V")
    assert [line["Run"] for line in downloaded(browser, button, downloads)] == ["scan/DCR_10V"]


def test_a_live_page_tells_its_age_and_when_the_camera_or_the_command_has_stopped(
    browser, tmp_path, monkeypatch
):
    def heading_and_text(file_age_s, page_age_s):
        now = time.time()
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: now - page_age_s)
            path = Report(tmp_path).write(
                Live("SPDC", reload_s=1000, last_file_s=now - file_age_s, looked_s=now, patience_s=200)
            )
        browser.get("about:blank")
        browser.get(path.as_uri())
        return select(browser, "#live h2")[0].text, select(browser, "#live")[0].text

    heading, text = heading_and_text(130, 0)
    assert heading == "Live: SPDC"
    assert re.search(r"The last file is 2 min old\. This page is \d+ s old\.", text)
    assert heading_and_text(300, 0)[0] == "The camera has stopped: SPDC"
    text = heading_and_text(130, 125)[1]
    assert "Live" not in text
    assert "no longer writes this page" in text
    assert "This page is 2 min old." in text


def test_a_reload_keeps_the_keyboard_focus(browser):
    select(browser, "#runs a")[1].click()  # so that the address has a #
    select(browser, "#search")[0].send_keys("S0C" + "\ue012")  # left arrow
    for control in ("#search", "th:nth-child(2) button", ".run > summary", ".run .csv"):
        visible = f"[...document.querySelectorAll('{control}')].findLast((each) => each.checkVisibility())"
        browser.execute_script(f"{visible}.focus()")
        browser.refresh()
        assert browser.execute_script(f"return document.activeElement === {visible}"), control
        assert control != "#search" or select(browser, control)[0].get_property("selectionStart") == 2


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
