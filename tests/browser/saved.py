"""Uses saved pages as a person would. tests/it/page.rs makes them, in the folder that this runs in.

python saved.py HOSTILE_NAME
"""

import csv
import re
import sys
from pathlib import Path

from playwright.sync_api import Page, expect
from session import chromium, drawn, opened

HOSTILE = sys.argv[1]


def finding_leads_to_evidence(tab: Page) -> None:
    finding = tab.locator(".finding").first
    expect(finding).to_be_in_viewport(ratio=1)
    expect(finding).to_contain_text(re.compile(r"\d+% of the step to gain.*ank 1 .*Evidence.*Try"))
    finding.get_by_text("Show the evidence").click()
    expect(tab.locator("#heat-plot")).to_be_in_viewport()
    expect(tab.locator("#chosen-rank")).to_have_value("1")
    expect(tab.locator("#path")).to_contain_text("Rank 1 has")


def keys_read_and_select_a_cell(tab: Page) -> None:
    tab.locator("#heat-plot").focus()
    for key in ["ArrowDown", "ArrowDown"]:
        tab.keyboard.press(key)
    # Rank 1 computes for 9 ms, and its peers for 5 ms. Each takes up to 3% longer.
    expect(tab.locator("#tip")).to_contain_text(re.compile(r"Own delay: (3\.[89]\d?|4|4\.[0-2]\d?) msRank 1, step"))
    for key in ["ArrowDown", "ArrowRight", "Enter"]:
        tab.keyboard.press(key)
    expect(tab.locator("#chosen-rank")).to_have_value("2")
    expect(tab.locator("#shown-step")).to_contain_text(f"Step {tab.locator('#chosen-step').input_value()}")


def address_keeps_the_selection(tab: Page) -> None:
    tab.locator("#table-ranks").click()
    tab.reload()
    expect(tab.locator("tr.selected td").first).to_have_text("2")
    tab.locator("#clear").click()
    expect(tab.locator("tr.selected")).to_have_count(0)
    tab.go_back()
    expect(tab.locator("#chosen-rank")).to_have_value("2")
    tab.locator("#clear").click()


def rows_of(path: Path) -> list[list[object]]:
    def value(text: str) -> object:
        return float(text) if re.fullmatch(r"-?[\d.]+(e-?\d+)?", text) else text

    return [[value(text) for text in row] for row in csv.reader(path.read_text().splitlines())]


def tables_sort_filter_and_download(tab: Page) -> None:
    with tab.expect_download() as download:
        tab.locator("#download").click()
    rows = rows_of(download.value.path())
    assert rows == rows_of(Path("ranks.csv")) and str(rows[1][1]).startswith(f"'{HOSTILE}"), rows
    tab.locator("#sort-compute_us").click()
    expect(tab.locator("tbody td").first).to_have_text("1")
    expect(tab.locator("tbody tr").first).to_contain_text("110 ms")
    tab.locator("#filter").fill("110 MS")
    expect(tab.locator("tbody tr")).to_have_count(1)


def a_row_opens_its_operation(tab: Page) -> None:
    tab.locator("#table-collectives").click()
    number = tab.locator("#cell-3-1")
    seq = number.inner_text()
    number.click()
    expect(tab.locator("#operation-plot")).to_be_in_viewport()
    expect(tab.locator("#operation-key option:checked")).to_contain_text(f"all_reduce #{seq} of {HOSTILE}")
    expect(tab.locator("#operation .figures")).to_contain_text("4 of 4")


def names_stay_text(tab: Page) -> None:
    assert HOSTILE in tab.locator("main").inner_text()
    expect(tab.locator("img")).to_have_count(0)
    expect(tab.locator("script")).to_have_count(3)


def theme_changes(tab: Page) -> None:
    background = "() => getComputedStyle(document.body).backgroundColor"
    light = tab.evaluate(background)
    tab.get_by_role("button", name="Dark").click()
    drawn(tab)
    assert tab.evaluate(background) != light


with chromium() as browser:
    with opened(browser, "slow.html") as tab:
        finding_leads_to_evidence(tab)
        keys_read_and_select_a_cell(tab)
        address_keeps_the_selection(tab)
        tables_sort_filter_and_download(tab)
        a_row_opens_its_operation(tab)
        names_stay_text(tab)
        theme_changes(tab)

    with opened(browser, "slow.html", java_script_enabled=False) as tab:
        expect(tab.locator("#verdict")).to_contain_text("One fix would save")
        expect(tab.locator(".finding").first).to_contain_text(HOSTILE)

    with opened(browser, "hang.html") as tab:
        expect(tab.locator("#verdict")).to_contain_text("This job hangs")
        # Rank 0 waits for rank 1, which waits for rank 2.
        expect(tab.locator(".chain .box button")).to_have_text(["rank 1", "▲ rank 2", "rank 0", "rank 1"])
        expect(tab.locator(".calls")).to_have_count(3)
        expect(tab.locator("#bandwidth")).to_contain_text("cclscope run -o capture")

    with opened(browser, "loss.html") as tab:
        tab.locator("#terms").scroll_into_view_if_needed()
        for words in ["events lost", "Emulated times"]:
            expect(tab.locator("#badges").get_by_text(words)).to_be_in_viewport()

    with opened(browser, "link.html") as tab:
        tab.get_by_text("Show the evidence").first.click()
        expect(tab.locator("#matrix-plot")).to_be_in_viewport()
        expect(tab.locator("#matrix-kind")).to_have_value("origins")
        expect(tab.locator("#channels")).to_contain_text("waiting for a peer")
        tab.locator("#channels-plot").press("ArrowRight")
        expect(tab.locator("#tip")).to_contain_text(re.compile(r"[µm]?srank \d"))

    with opened(browser, "diff.html") as tab:
        expect(tab.locator("#verdict")).to_contain_text("B's step is slower")
        expect(tab.locator(".side")).to_have_text([re.compile("healthy"), re.compile("finding")])
        expect(tab.locator("#path .bars li").first).to_contain_text(
            re.compile(r"compute, \+(3\.[89]\d?|4|4\.[0-2]\d?) ms")
        )
        names_stay_text(tab)
