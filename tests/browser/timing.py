"""Times a page in headless Chromium, for the benchmark, and prints the milliseconds as JSON.

python timing.py PAGE

The first screen counts from the start of the navigation until a frame has all views. A selection counts from its event
until the next frame. Each has the time by the clock, and the CPU time of the page's thread, which depends less on what
else the machine does.
"""

import json
import statistics
import sys

from playwright.sync_api import CDPSession, Page
from session import chromium, drawn, opened

LOADS = 3
# Plots that are out of view are painted a little later.
SETTLING_MS = 500
NOTE_FIRST_SCREEN = """window.firstScreen = new Promise((done) => addEventListener("DOMContentLoaded", () =>
  requestAnimationFrame(() => setTimeout(() => done(performance.now())))))"""
CHOICES = """() => {
  const { ranks, steps } = JSON.parse(document.getElementById("data").textContent);
  const comms = [...document.getElementById("chosen-comm").options].map(({ value }) => value);
  const choices = { rank: ranks.numbers, step: steps.points.map(({ step }) => step), comm: comms };
  return [0.9, 0.1, 0.7, 0.3, 0.5].flatMap((share) =>
    Object.entries(choices).map(([name, values]) => [name, values[Math.floor(share * values.length)]]));
}"""
SELECT = """async ([name, value]) => {
  const field = document.getElementById(`chosen-${name}`);
  const start = performance.now();
  field.value = value;
  field.dispatchEvent(new Event("change"));
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return performance.now() - start;
}"""

Times = dict[str, float]


def cpu_millis(devtools: CDPSession) -> float:
    metrics = devtools.send("Performance.getMetrics")["metrics"]
    return 1e3 * next(float(metric["value"]) for metric in metrics if metric["name"] == "ThreadTime")


def time_load(tab: Page, devtools: CDPSession) -> Times:
    address = tab.url
    tab.goto("about:blank")
    tab.goto(address)
    # The thread's time counts from the navigation.
    return {"clock": tab.evaluate("() => window.firstScreen"), "cpu": cpu_millis(devtools)}


def time_selection(tab: Page, devtools: CDPSession, choice: list[object]) -> Times:
    tab.wait_for_timeout(SETTLING_MS)
    drawn(tab)
    before = cpu_millis(devtools)
    return {"clock": tab.evaluate(SELECT, choice), "cpu": cpu_millis(devtools) - before}


with chromium() as browser, opened(browser, sys.argv[1]) as tab:
    devtools = tab.context.new_cdp_session(tab)
    devtools.send("Performance.enable")
    tab.add_init_script(NOTE_FIRST_SCREEN)
    loads = [time_load(tab, devtools) for _ in range(LOADS)]
    tab.locator("#heat").scroll_into_view_if_needed()
    selections = [time_selection(tab, devtools, choice) for choice in tab.evaluate(CHOICES)]

figures = {
    kind: {
        "first_screen": statistics.median(times[kind] for times in loads),
        "median_selection": statistics.median(times[kind] for times in selections),
        "slowest_selection": max(times[kind] for times in selections),
    }
    for kind in ["clock", "cpu"]
}
print(json.dumps(figures))
