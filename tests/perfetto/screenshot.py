"""Opens a trace in Perfetto's own UI, in headless Chromium with no network, and saves a picture.

    python screenshot.py UI_FOLDER TRACE PICTURE.png [SEQ]

With SEQ it zooms to that collective and selects it, so that its arrows show. It needs playwright and chromium.
"""

import shutil
import sys
from pathlib import Path
from urllib.parse import urlparse

from playwright.sync_api import Route, sync_playwright

ORIGIN = "http://localhost:1234"
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
ZOOM = """async (seq) => {
  const slices = `from slice where category = 'collective' and extract_arg(arg_set_id, 'args.seq') = ${seq}`;
  const value = async (sql) => BigInt((await app.trace.engine.query(sql)).firstRow({n: 0}).n);
  const start = await value(`select min(ts) n ${slices}`), end = await value(`select max(ts + dur) n ${slices}`);
  const margin = (end - start) / 30n, view = app.trace.timeline.visibleWindow;
  app.trace.timeline.updateVisibleTimeHP(view.constructor.fromTime(start - margin, end + margin));
  app.trace.selection.selectSqlEvent('slice', Number(await value(`select min(id) n ${slices}`)), {
    switchToCurrentSelectionTab: false,
  });
}"""


def main(ui: Path, trace: Path, picture: Path, seq: int | None) -> None:
    def answer(route: Route) -> None:
        path = urlparse(route.request.url).path
        file = trace if path == "/localtrace" else ui / (path[1:] or "index.html")
        if not route.request.url.startswith(ORIGIN + "/"):
            route.abort()
        elif path == "/vizviewer_info":
            route.fulfill(json={})
        elif file.is_file():
            route.fulfill(path=file)
        else:
            route.fulfill(status=404)

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        context = browser.new_context(viewport={"width": 1600, "height": 900}, service_workers="block")
        context.route("**/*", answer)
        context.route_web_socket("**/*", lambda socket: socket.close())
        context.add_init_script("localStorage.setItem('cookieAck', 'true')")
        page = context.new_page()
        page.goto(ORIGIN + "/")
        page.wait_for_function("() => window.app?.trace && !app.isLoadingTrace", timeout=120_000)
        page.evaluate("() => app.trace.workspace.flatTracks.forEach((track) => track.expand())")
        if seq is not None:
            page.evaluate(ZOOM, seq)
        page.evaluate("() => waitForPerfettoIdle()")
        page.screenshot(path=picture)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]) if len(sys.argv) > 4 else None)
