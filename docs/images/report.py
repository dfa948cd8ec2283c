"""Makes report.png and watch.png with Chromium. Run it in a folder where `kelpiex demo demo` has run."""

import getpass
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from PIL import Image

import kelpiex as kx


def photograph(page, name, height):
    picture = Path(__file__).resolve().with_name(name)
    flags = ["--headless", "--disable-background-networking", "--hide-scrollbars"]
    if getpass.getuser() == "root":
        flags.append("--no-sandbox")  # Chromium refuses to start otherwise
    flags += [f"--window-size=1262,{height}", f"--screenshot={picture}"]
    subprocess.run(["chromium", *flags, page.resolve(strict=True).as_uri()], check=True)
    Image.open(picture).quantize(128, Image.Quantize.FASTOCTREE).save(picture, optimize=True)


photograph(Path("demo/results/report.html"), "report.png", 900)

with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch, "simulated")
    source = {"prefix": "SPDC", "pairs_per_frame": 2, "light": 0.01, "hot_fraction": 0}
    kx.simulate(folder / "raw", n_files=20, nframes=1000, tail=False, **source)
    command = "kelpiex reprocess raw --out results --watch --clock 10MHz --a 8-9,8-9 --b 21-23,21-23"
    page = folder / "results/report.html"
    with subprocess.Popen(command.split(), cwd=folder) as watcher:
        try:
            while not (page.exists() and "20 finished files" in (text := page.read_text("utf-8"))):
                if watcher.poll() is not None:
                    raise SystemExit("The command has stopped.")
                time.sleep(1)
            still = folder / "still.html"
            still.write_text(text, "utf-8")
        finally:
            watcher.send_signal(signal.SIGINT)
    photograph(still, "watch.png", 620)
