"""Headless Chromium that can reach nothing but this machine, and that notes each error and each request elsewhere."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, Page, expect, sync_playwright

OFFLINE = [
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
LAPTOP = {"width": 1280, "height": 800}
# Nothing takes this long, but a busy machine may give the browser no core for a while.
PATIENCE_MS = 180_000


@contextmanager
def chromium() -> Iterator[Browser]:
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE, timeout=PATIENCE_MS)


def address_of(page: str) -> str:
    """A page is a file, or the address of `cclscope view`."""
    return page if page.startswith("http://") else Path(page).resolve().as_uri()


@contextmanager
def opened(browser: Browser, page: str, allowed: tuple[str, ...] = (), **options: Any) -> Iterator[Page]:
    """A tab with the page. It fails if the page logs anything, or asks for an address that is not its own or allowed."""
    address = address_of(page)
    complaints: list[str] = []
    own = (address, "blob:", "data:", *allowed)
    with browser.new_context(**{"viewport": LAPTOP, **options}) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.on("request", lambda request: None if request.url.startswith(own) else complaints.append(request.url))
        tab = context.new_page()
        tab.on("console", lambda message: complaints.append(message.text))
        tab.on("pageerror", lambda error: complaints.append(str(error.stack)))
        tab.goto(address)
        try:
            yield tab
        finally:
            assert not complaints, f"{page}: {complaints}"


def drawn(tab: Page) -> None:
    """Waits until the browser has shown a frame."""
    tab.evaluate("() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
