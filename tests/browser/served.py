"""Uses the page of `cclscope view` as a person would. tests/it/page.rs makes the files in the folder that this runs in.

python served.py ADDRESS WHAT_IF_ANSWER
"""

import re
import sys
from pathlib import Path

from playwright.sync_api import Page, Route, expect
from session import chromium, opened

PERFETTO = "https://ui.perfetto.dev/"
# It speaks Perfetto's protocol, and shows what it was sent. No request reaches the real one.
PERFETTO_STAND_IN = """<script>addEventListener("message", ({ data, source }) => {
  if (data === "PING") source.postMessage("PONG", "*");
  else document.title = `${data.perfetto.fileName} ${data.perfetto.buffer.byteLength}`;
});</script>"""


def own_what_if(tab: Page, expected: str) -> None:
    tab.locator("#fix").fill("rank=99")
    tab.keyboard.press("Enter")
    expect(tab.locator("#answer")).to_contain_text('There is no rank "99": choose from 0-3')
    tab.locator("#fix").fill("rank=1")
    tab.locator("#scale").fill("all_reduce=0.5")
    tab.keyboard.press("Enter")
    expect(tab.locator("#answer b")).to_have_text(expected)


def opens_what_a_file_lacks(tab: Page) -> None:
    data = tab.evaluate("() => JSON.parse(document.getElementById('data').textContent)")
    step = min({point["step"] for point in data["steps"]["points"]} - {each["step"] for each in data["schedules"]})
    tab.locator("#chosen-step").fill(str(step))
    tab.keyboard.press("Enter")
    expect(tab.locator("#shown-step")).to_have_text(f"Step {step}")
    rows = next(table["rows"] for table in data["tables"] if table["key"] == "collectives")
    key = min({f"{comm}/{op}/{seq}" for comm, seq, op, *_ in rows} - {each["key"] for each in data["operations"]})
    tab.evaluate("(op) => { location.hash = new URLSearchParams({ op: op + '000000' }) }", key)
    expect(tab.locator("#operation")).to_contain_text("The input has no operation")
    tab.evaluate("(op) => { location.hash = new URLSearchParams({ op }) }", key)
    expect(tab.locator("#operation .figures")).to_contain_text("4 of 4")


def cut_goes_to_perfetto_on_a_click(tab: Page) -> None:
    requests = []

    def stand_in(route: Route) -> None:
        requests.append(route.request.url)
        route.fulfill(content_type="text/html", body=PERFETTO_STAND_IN)

    tab.context.route(f"{PERFETTO}**", stand_in)
    tab.locator("#cut-steps").fill("3-4")
    tab.locator("#cut-ranks").fill("1,2")
    with tab.expect_download() as download:
        tab.get_by_role("button", name="Download the cut").click()
    download.value.save_as("cut.pftrace")
    assert not requests and len(tab.context.pages) == 1
    with tab.expect_popup() as popup:
        tab.get_by_role("button", name="Open in Perfetto").click()
    expect(popup.value).to_have_title(f"cclscope-steps-3-4-ranks-1_2.pftrace {Path('cut.pftrace').stat().st_size}")
    popup.value.close()


def follows_the_job(tab: Page) -> None:
    tab.evaluate("() => { window.isSamePage = true }")
    for file in Path("later").iterdir():
        file.replace(Path("capture") / file.name)
    expect(tab.locator("#verdict h2")).to_have_text("Healthy")
    expect(tab.locator("#fix")).to_have_value("rank=1")
    assert tab.evaluate("() => window.isSamePage")


with chromium() as browser, opened(browser, sys.argv[1], allowed=(PERFETTO,)) as tab:
    expect(tab.locator(".finding").first).to_contain_text(re.compile("ank 1 "))
    opens_what_a_file_lacks(tab)
    own_what_if(tab, sys.argv[2])
    cut_goes_to_perfetto_on_a_click(tab)
    follows_the_job(tab)
