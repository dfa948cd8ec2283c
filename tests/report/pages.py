"""A small campaign, and what its page says."""

import base64
import html
import json
import os
import re
import shutil
import zlib

import h5py
import xarray as xr

import kelpiex as kx
from kelpiex._results.catalog import Row, write_catalog
from tests.support.photons import record

SCRIPT = "<script>document.title=1" if os.name == "posix" else "a script"
FAILURE = "</script><img src=x onerror=alert(1)> is cut short"
RATES = {9: 90_000, 10: 1_000, 11: 5_000}  # by bias; as text, both would sort in another order
ABOUT = "All of this is <b>simulated</b>."
FORMULA = '=SUM(1,2) "$x$"'
LONG_NAME = "pairs/" + "a_long_name_" * 6


def make_campaign(root):
    """Three runs in a catalogue, one that failed, three files of kx.save, and two that cannot be read."""
    out, rows, truths = root / "results", [], {}
    for volts, rate in RATES.items():
        settings = {"program": "S0C", "prefix": f"DCR_{volts}V"}
        truths[volts] = kx.simulate(
            root / "raw", n_files=1, nframes=300, tail=False, median_dcr=rate, hot_fraction=0,
            bias_voltage_v=volts, **settings,
        )  # fmt: skip
        name = f"scan/DCR_{volts}V.h5"
        kx.save(out / name, kx.analyse(kx.open_run(root / "raw", **settings)))
        rows.append(Row({"result": name, "status": "done"}, scan={"<b>board</b>": "$D_0^$"}))
    rows.append(Row({"result": "broken.h5", "status": "failed", "error": FAILURE, "program": "ORT"}))
    write_catalog(out / "catalog.h5", rows)

    kx.simulate(root / "raw", prefix=SCRIPT, program="S1C", n_files=2, nframes=50, tail=False)
    drift = kx.hitmap(kx.open_run(root / "raw", program="S1C"), by_file=True)
    kx.save(out / f"{SCRIPT}.h5", {SCRIPT: drift.assign_attrs(notes=f"A note with {SCRIPT}")})

    run = record(photons=0.1, pairs=0.05, jitter_s=200e-12).ds
    fit = kx.fit_peak(kx.coincidences(run, [(0, 0)], [(0, 1)]))
    kx.save(out / f"{LONG_NAME}.h5", {"dcr": kx.dcr(run), "fit_peak": fit})
    own = {"glow": ((), 12.5, {"units": "lx"}), "glow_error": 0.5, "word": FORMULA}
    own |= {"profile": ("x", [1.0, -3.25, 2.0], {"long_name": FORMULA}), "x": ["a", "-b", "c"]}
    kx.save(out / "mine.h5", {"lamp": xr.Dataset(own)})

    (out / "about.txt").write_text(ABOUT, "utf-8-sig")
    (out / "cut.h5").write_bytes((out / "scan/DCR_9V.h5").read_bytes()[:5000])
    with h5py.File(out / "foreign.h5", "w") as file:
        file["x"] = 1
    shutil.rmtree(root / "raw")  # the page comes from the result files alone
    return out, truths


def save_scanned(path, results, **scan):
    """With scan variables, as `reprocess` stores them."""
    kx.save(path, results)
    with h5py.File(path, "a") as file:
        file.attrs["scan"] = json.dumps(scan)


def text_of(markup):
    return " ".join(html.unescape(re.sub("<.*?>", " ", markup)).split())


def part_of(page, pattern):
    return re.search(pattern, page.read_text("utf-8"), re.S)[0]


def table_of(page, pattern=r'<table id="runs">.*?</table>'):
    head, *rows = (
        [text_of(cell) for cell in re.findall(r"<t[hd](?: .*?)?>(.*?)</t[hd]>", row)]
        for row in re.findall(r"<tr.*?</tr>", part_of(page, pattern), re.S)
    )
    return [dict(zip(head, row, strict=True)) for row in rows]


def runs_of(page):
    return {row["Run"]: row for row in table_of(page)}


def summary_of(page):
    topics = re.findall("<article>.*?<h3>(.*?)</h3>(.*?)</article>", page.read_text("utf-8"), re.S)
    return {title: text_of(markup) for title, markup in topics}


def captions_of(page):
    return [text_of(each) for each in re.findall("<figcaption>(.*?)</figcaption>", page.read_text("utf-8"))]


def unpacked(numbers):
    return json.loads(zlib.decompress(base64.b64decode(numbers)))


def figures_of(page):
    found = re.findall(
        '<figure data-numbers="(.*?)" data-code="(.*?)"><figcaption>(.*?)<', page.read_text("utf-8"), re.S
    )
    return [
        {"panels": unpacked(numbers), "code": html.unescape(code), "caption": html.unescape(caption)}
        for numbers, code, caption in found
    ]


def measured(text):
    """The value and the error of `1,268 ± 35 ps`."""
    return [float(each.replace(",", "")) for each in re.search(r"([-\d,.]+) ± ([\d,.]+)", text).groups()]
