"""Opens a report in headless Chromium with no network, and prints what it shows as JSON.

python page.py PAGE.html [PICTURE.png]
"""

import json
import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
LOOK = """() => ({
  text: document.body.innerText,
  foreign_elements: document.querySelectorAll('script, img, link, iframe').length,
  overflows: document.documentElement.scrollWidth > innerWidth,
  marks: Object.fromEntries([...document.querySelectorAll('figure')].map((figure) => [
    figure.id,
    [...figure.querySelectorAll('title')].filter((tip) => tip.parentNode.getBoundingClientRect().width > 0).length,
  ])),
})"""

with sync_playwright() as playwright:
    url, requests, complaints = Path(sys.argv[1]).resolve().as_uri(), [], []
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
    page = browser.new_context(offline=True, viewport={"width": 1300, "height": 1500}).new_page()
    page.on("request", lambda request: request.url == url or requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(url)
    if len(sys.argv) > 2:
        page.screenshot(path=sys.argv[2])
    print(json.dumps({**page.evaluate(LOOK), "requests": requests, "complaints": complaints}))
