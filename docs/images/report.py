"""Makes report.png beside this script. Run it where `kelpiex demo demo` has run. It needs Chromium."""

import getpass
import subprocess
from pathlib import Path

page = Path("demo/results/report.html").resolve(strict=True)
picture = Path(__file__).resolve().with_suffix(".png")
flags = ["--headless", "--disable-background-networking", "--hide-scrollbars", "--window-size=1262,900"]
if getpass.getuser() == "root":
    flags.append("--no-sandbox")  # Chromium refuses to start otherwise
subprocess.run(["chromium", *flags, f"--screenshot={picture}", page.as_uri()], check=True)
