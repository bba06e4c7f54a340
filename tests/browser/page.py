"""Takes a picture of a page's first screen, or of one of its sections, in headless Chromium.

python page.py PAGE PICTURE.png [--section ID] [--dark]
"""

import argparse

from session import chromium, drawn, opened

parser = argparse.ArgumentParser()
parser.add_argument("page")
parser.add_argument("picture")
parser.add_argument("--section")
parser.add_argument("--dark", action="store_true")
arguments = parser.parse_args()

scheme = "dark" if arguments.dark else "light"
with chromium() as browser, opened(browser, arguments.page, color_scheme=scheme, device_scale_factor=1.5) as tab:
    drawn(tab)
    subject = tab.locator(f"#{arguments.section}") if arguments.section else tab
    subject.screenshot(path=arguments.picture)
