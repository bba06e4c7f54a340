"""Times a page in headless Chromium, for the benchmark, and prints the milliseconds as JSON.

python timing.py PAGE

The first screen counts from the start of the navigation until a frame has all views. A selection counts from its event
until the next frame.
"""

import json
import statistics
import sys

from session import chromium, opened

LOADS = 3
NOTE_FIRST_SCREEN = """window.firstScreen = new Promise((done) => addEventListener("DOMContentLoaded", () =>
  requestAnimationFrame(() => setTimeout(() => done(performance.now())))))"""
TIME_SELECTIONS = """async () => {
  const { ranks, steps } = JSON.parse(document.getElementById("data").textContent);
  const comms = [...document.getElementById("chosen-comm").options].map(({ value }) => value);
  const choices = { rank: ranks.numbers, step: steps.points.map(({ step }) => step), comm: comms };
  const frame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  const times = [];
  for (const share of [0.9, 0.1, 0.7, 0.3, 0.5]) {
    for (const [name, values] of Object.entries(choices)) {
      await frame();
      const field = document.getElementById(`chosen-${name}`);
      const start = performance.now();
      field.value = values[Math.floor(share * values.length)];
      field.dispatchEvent(new Event("change"));
      await frame();
      times.push(performance.now() - start);
    }
  }
  return times;
}"""

with chromium() as browser, opened(browser, sys.argv[1]) as tab:
    tab.add_init_script(NOTE_FIRST_SCREEN)
    loads = []
    for _ in range(LOADS):
        tab.reload()
        loads.append(tab.evaluate("() => window.firstScreen"))
    tab.locator("#heat").scroll_into_view_if_needed()
    selections = tab.evaluate(TIME_SELECTIONS)

figures = {
    "first_screen": statistics.median(loads),
    "median_selection": statistics.median(selections),
    "slowest_selection": max(selections),
}
print(json.dumps(figures))
