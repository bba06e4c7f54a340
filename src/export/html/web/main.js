// Puts the views on the page, and keeps them in step with the selection and with a running job.

import { discardCharts } from "./chart.js";
import { button, byId, el, fill, prose, startTips } from "./dom.js";
import { loadData, pageData, report } from "./job.js";
import { followSelection, showSection } from "./selection.js";
import { selectionBar } from "./selection_bar.js";
import { ask, isServed, reasonOf } from "./server.js";
import { termsView } from "./terms.js";
import { themeButton } from "./theme.js";
import { bandwidthView } from "./views/bandwidth.js";
import { diffViews } from "./views/diff.js";
import { hangView } from "./views/hang.js";
import { heatView } from "./views/heat.js";
import { matrixView } from "./views/matrix.js";
import { operationView } from "./views/operation.js";
import { pathView } from "./views/path.js";
import { scheduleView } from "./views/schedule.js";
import { stepsView } from "./views/steps.js";
import { tablesView } from "./views/tables.js";
import { timelineView } from "./views/timeline.js";
import { whatIfView } from "./views/what_if.js";

const FOLLOW_INTERVAL_MS = 1000;
/** New views would close an open list and undo a zoom, so they wait this long after the user has used either. */
const QUIET_MS = 5000;
/** The parts of the page that the server writes as HTML. */
const WRITTEN_PARTS = ["badges", "overview", "limits"];

/** What shows the selection. @type {{update?: () => void}[]} */
let listeners = [];

/** The views with data come first, so that a hang leads the page and an empty view is in nobody's way. */
function reportViews() {
  const makers = [hangView, stepsView, pathView, whatIfView, heatView, scheduleView, bandwidthView, matrixView];
  const views = [...makers, operationView, timelineView, tablesView].map((make) => make());
  return [...views.filter((view) => !view.isEmpty), ...views.filter((view) => view.isEmpty)];
}

function showSelection() {
  for (const listener of listeners) listener.update?.();
}

function drawPage() {
  const focused = document.activeElement?.id;
  const holder = byId("views");
  // The page must not shrink while its views are made again, or it would lose its place.
  holder.style.minHeight = `${holder.offsetHeight}px`;
  discardCharts(holder);
  const views = pageData.page === "report" ? reportViews() : [...diffViews(pageData), tablesView()];
  const terms = termsView();
  fill(holder, ...views.map((view) => view.root));
  fill(byId("appendix"), terms.root);
  /** @type {{id: string, name: string, isEmpty?: boolean}[]} */
  const entries = [{ id: "overview", name: "Verdict" }, ...views, { id: "limits", name: "Limits of this data" }, terms];
  const links = entries.map(({ id, name, isEmpty }) =>
    el("a", { href: `#${id}`, class: isEmpty ? "faint" : null }, name),
  );
  fill(byId("contents"), ...links);
  listeners = views;
  if (pageData.page === "report") {
    const bar = selectionBar();
    fill(byId("selection"), ...bar.children);
    listeners = [bar, ...views];
  }
  showSelection();
  markSectionInView();
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
  requestAnimationFrame(() => holder.style.removeProperty("min-height"));
}

function markSectionInView() {
  const links = [...byId("contents").querySelectorAll("a")];
  const hasBegun = (/** @type {HTMLAnchorElement} */ link) =>
    byId(link.hash.slice(1)).getBoundingClientRect().top < innerHeight / 3;
  const current = links.findLast(hasBegun) ?? links[0];
  for (const link of links) link.setAttribute("aria-current", String(link === current));
}

async function takeNewReading() {
  const page = new DOMParser().parseFromString(await (await fetch(location.pathname)).text(), "text/html");
  const opened = [...document.querySelectorAll("details[open]")].map(({ id }) => id);
  for (const id of WRITTEN_PARTS) byId(id).replaceChildren(...byId(id, page).childNodes);
  for (const id of opened) document.getElementById(id)?.setAttribute("open", "");
  loadData(page);
  drawPage();
}

/** Asks the server whether the job has gone on, and says how current the page is. */
function followJob() {
  const state = el("span", { id: "following" }, "Up to date");
  let isPaused = false;
  const pause = button("Pause", () => {
    isPaused = !isPaused;
    pause.textContent = isPaused ? "Follow" : "Pause";
  });
  let lastUse = Number.NEGATIVE_INFINITY;
  for (const name of ["keydown", "pointerdown"]) {
    addEventListener(name, ({ target }) => {
      if (target instanceof Element && target.matches("input, select, canvas")) lastUse = performance.now();
    });
  }
  async function look() {
    try {
      const { version, error } = await ask("status");
      const isInUse = performance.now() - lastUse < QUIET_MS;
      if (version !== report.live?.version && !isPaused && !isInUse) await takeNewReading();
      if (error) throw new Error(`this is an earlier state of the job: ${error}`);
      state.className = "";
      fill(state, version === report.live?.version ? "Up to date" : "The job has gone on");
    } catch (error) {
      state.className = "badge grave";
      fill(state, ...prose(reasonOf(error)));
    }
    setTimeout(look, FOLLOW_INTERVAL_MS);
  }
  setTimeout(look, FOLLOW_INTERVAL_MS);
  return [state, pause];
}

loadData(document);
startTips();
fill(byId("tools"), ...(isServed() ? followJob() : []), themeButton(drawPage));
drawPage();
followSelection(showSelection);
addEventListener("scroll", markSectionInView, { passive: true });
const header = /** @type {HTMLElement} */ (document.querySelector("header"));
const noteHeaderHeight = () => document.documentElement.style.setProperty("--header", `${header.offsetHeight}px`);
new ResizeObserver(noteHeaderHeight).observe(header);
noteHeaderHeight();
showSection();
