"""Makes docs/report.png again, from the demo's job: `PYTHONPATH=tests .venv/bin/python tests/report/screenshot.py`."""

import subprocess
import sys
import tempfile
from pathlib import Path

from support.browser import chromium, opened

PICTURE = Path(__file__).parents[2] / "docs" / "report.png"
WIDTH = 1100
MOST_BYTES = 200_000
OPERATORS = 5


def main():
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        demo = (sys.executable, "-m", "cannstream", "demo", "--report", "--fault", "slow:2")
        subprocess.run(demo, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        tab = browser.new_page(viewport={"width": WIDTH, "height": 1600})
        with opened(tab, Path(folder, "demo-report.html")):
            # The picture is for the README's first screen, so it ends after a few operators.
            last = tab.locator("#operators tbody tr").nth(OPERATORS - 1).bounding_box()
            picture = tab.screenshot(clip={"x": 0, "y": 0, "width": WIDTH, "height": last["y"] + last["height"]})
    if len(picture) > MOST_BYTES:
        sys.exit(f"The picture has {len(picture):,} bytes, and may have {MOST_BYTES:,}.")
    PICTURE.write_bytes(picture)


if __name__ == "__main__":
    main()
