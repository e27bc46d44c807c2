"""A real headless Chromium that can reach no network."""

import contextlib
import os
import shutil

from tests.conftest import require

FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--window-size=1240,1000",
)


@contextlib.contextmanager
def chromium():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    require(program and driver, "Chromium or its driver is missing: run .ci/system_packages")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in (*FLAGS, *["--no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def open_report(browser, folder, name="report.html"):
    """The page's text, once it has drawn every plot without a request or a console message."""
    browser.get((folder / name).resolve().as_uri())
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    drawn = "return [...document.querySelectorAll('.plot')].map(p => !!p.querySelector('.trace'))"
    assert all(browser.execute_script(drawn))
    return browser.execute_script("return document.body.innerText")
