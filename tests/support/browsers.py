"""Starts headless browsers that stay off the network. With both paths given, Selenium downloads nothing."""

import os
import shutil
import sys
from pathlib import Path

import pytest

BROWSERS = {
    "chromium": (["chromium"], "chromedriver"),
    "firefox": (["firefox-esr", "firefox"], "geckodriver"),
}
_FLAGS = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
_PREFERENCES = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.push.connection.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "browser.download.folderList": 2,
    "browser.download.alwaysOpenPanel": False,
}


def started(name, downloads):
    webdriver = pytest.importorskip("selenium.webdriver")
    programs, driver_name = BROWSERS[name]
    browser = next(filter(None, map(shutil.which, programs)), None)
    driver = shutil.which(driver_name) or shutil.which(driver_name, path=Path(sys.executable).parent)
    if not (browser and driver):
        pytest.skip(f"{name} and {driver_name} are not installed")
    options = webdriver.FirefoxOptions() if name == "firefox" else webdriver.ChromeOptions()
    options.binary_location = browser
    options.add_argument("--headless")
    if name == "firefox":
        for key, value in (_PREFERENCES | {"browser.download.dir": str(downloads)}).items():
            options.set_preference(key, value)
        return webdriver.Firefox(options, webdriver.FirefoxService(driver))
    for flag in (*_FLAGS, *["--no-sandbox"] * (os.name == "posix" and os.geteuid() == 0)):
        options.add_argument(flag)
    may_download = {"profile.default_content_setting_values.automatic_downloads": 1}
    options.add_experimental_option("prefs", {"download.default_directory": str(downloads)} | may_download)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(driver))
