"""Goes through all views and tables of any pages, and prints as JSON which views of each have data.

python tour.py PAGE...
"""

import json
import sys

from playwright.sync_api import Page
from session import chromium, drawn, opened

# These go through the elements' own events. The pointer would wait for several frames at each of them.
USE_EVERY_CONTROL = """() => {
  const faults = [];
  const look = (place) => {
    const odd = /\\bNaN\\b|\\bundefined\\b|Infinity|\\[object /.exec(document.querySelector("main").innerText);
    if (odd) faults.push(`${place}: ${odd[0]}`);
    if (document.documentElement.scrollWidth > innerWidth) faults.push(`${place}: wider than the window`);
  };
  const choose = (id, value) => {
    const field = document.getElementById(id);
    field.value = value;
    field.dispatchEvent(new Event("change"));
    look(`${id}=${value}`);
  };
  const values = (id) => [...(document.getElementById(id)?.options ?? [])].map(({ value }) => value);
  look("at first");
  for (const id of [...document.querySelectorAll(".tabs button")].map(({ id }) => id)) {
    document.getElementById(id).click();
    document.querySelector("th:last-child button").click();
    if (!document.querySelector("tbody tr")) faults.push(`${id} has no rows`);
    look(id);
  }
  document.querySelector(".evidence")?.click();
  for (const id of ["heat-measure", "heat-group", "matrix-kind", "operation-key", "chosen-comm"]) {
    for (const value of values(id).slice(0, 3)) choose(id, value);
  }
  for (const id of ["chosen-rank", "chosen-step"]) for (const value of ["1", "987654"]) choose(id, value);
  document.getElementById("clear").click();
  return faults;
}"""
BLANK_PLOTS = """() => [...document.querySelectorAll("main canvas")]
  .filter((canvas) => canvas.checkVisibility())
  .filter((canvas) => !canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.some(Boolean))
  .map((canvas) => canvas.closest("section").id)"""
VIEWS_WITH_DATA = """() => [...document.querySelectorAll("#views section:not(.without-data)")].map(({ id }) => id)"""


def tour(tab: Page) -> list[str]:
    drawn(tab)
    faults = tab.evaluate(BLANK_PLOTS) + tab.evaluate(USE_EVERY_CONTROL)
    assert not faults, f"{tab.url}: {faults}"
    views: list[str] = tab.evaluate(VIEWS_WITH_DATA)
    return views


if __name__ == "__main__":
    seen = []
    with chromium() as browser:
        for index, page in enumerate(sys.argv[1:]):
            with opened(browser, page, color_scheme="dark" if index % 2 else "light") as tab:
                seen.append(tour(tab))
    print(json.dumps(seen))
