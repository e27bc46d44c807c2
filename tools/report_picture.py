"""The README's picture: python -m tools.report_picture demo/results docs/report.png [HEIGHT]"""

import sys
from pathlib import Path

from tests.report.browser import chromium, open_report

WIDTH, HEIGHT = 1240, 1080

if __name__ == "__main__":
    folder, picture, *height = sys.argv[1:]
    with chromium() as browser:
        size = {"width": WIDTH, "height": int(height[0]) if height else HEIGHT}
        screen = size | {"deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        browser.execute_cdp_cmd("Emulation.setScrollbarsHidden", {"hidden": True})
        open_report(browser, Path(folder))
        browser.execute_script("document.querySelectorAll('.modebar').forEach(bar => bar.remove())")
        browser.save_screenshot(picture)
