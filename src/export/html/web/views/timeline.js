// A cut of the timeline, for Perfetto. Nothing is sent anywhere before the user's click.

import { button, download, el, fill, prose } from "../dom.js";
import { size } from "../format.js";
import { report } from "../job.js";
import { section } from "../section.js";
import { selection } from "../selection.js";
import { askForFile, isServed, reasonOf } from "../server.js";

const PERFETTO = "https://ui.perfetto.dev";
const PING_INTERVAL_MS = 100;

/** The form outlives its view, so that a running job doesn't take the user's choice away. */
let cutForm = /** @type {ReturnType<typeof timelineForm> | undefined} */ (undefined);

/** Perfetto answers a ping once it has loaded. @param {Window} tab @returns {Promise<void>} */
function perfettoIsReady(tab) {
  return new Promise((resolve, reject) => {
    const listening = new AbortController();
    const pings = setInterval(() => {
      if (tab.closed) {
        listening.abort();
        reject(new Error("Perfetto's tab was closed before it had loaded"));
      } else {
        // The tab may still be blank, and a ping holds nothing of the job.
        tab.postMessage("PING", "*");
      }
    }, PING_INTERVAL_MS);
    listening.signal.addEventListener("abort", () => clearInterval(pings));
    const onMessage = (/** @type {MessageEvent} */ { source, origin, data }) => {
      if (source !== tab || origin !== PERFETTO || data !== "PONG") return;
      listening.abort();
      resolve();
    };
    addEventListener("message", onMessage, { signal: listening.signal });
  });
}

/** @typedef {{steps: string, ranks: string}} Cut */

/** @param {Cut} cut */
function cutName({ steps, ranks }) {
  const words = ["cclscope", steps && `steps-${steps}`, ranks && `ranks-${ranks}`];
  return `${words
    .filter(Boolean)
    .join("-")
    .replace(/[^\w-]+/g, "_")}.pftrace`;
}

/** @param {Cut} cut @param {(text: string) => void} say */
async function openInPerfetto(cut, say) {
  // A browser opens a tab only at the time of the click.
  const tab = window.open(PERFETTO);
  if (!tab) throw new Error("the browser blocked Perfetto's tab. Allow pop-ups for this page");
  const file = await askForFile("cut", cut).catch((error) => {
    tab.close();
    throw error;
  });
  say("Waiting for Perfetto to load. Without a network, download the cut.");
  const [buffer] = await Promise.all([file.arrayBuffer(), perfettoIsReady(tab)]);
  tab.postMessage({ perfetto: { buffer, title: cutName(cut), fileName: cutName(cut) } }, PERFETTO);
  return `Perfetto has the cut (${size(file.size)}).`;
}

/** @param {Cut} cut */
async function downloadCut(cut) {
  const file = await askForFile("cut", cut);
  download(cutName(cut), file);
  return `Downloaded ${cutName(cut)} (${size(file.size)}).`;
}

function timelineForm() {
  const steps = el("input", { id: "cut-steps", placeholder: "all, or 10-12" });
  const ranks = el("input", { id: "cut-ranks", placeholder: "all, or 0,8-15" });
  const outcome = el("p", { id: "cut-outcome", role: "status" });
  const run = async (/** @type {(cut: Cut) => Promise<string>} */ action) => {
    outcome.className = "";
    fill(outcome, "Cutting the timeline…");
    try {
      fill(outcome, await action({ steps: steps.value.trim(), ranks: ranks.value.trim() }));
    } catch (error) {
      outcome.className = "refusal";
      fill(outcome, ...prose(reasonOf(error)));
    }
  };
  const controls = el(
    "div",
    { class: "controls" },
    el("label", {}, "Steps", steps),
    el("label", {}, "Ranks", ranks),
    button("Open in Perfetto", () => run((cut) => openInPerfetto(cut, (text) => fill(outcome, text))), {
      class: "primary",
    }),
    button("Download the cut", () => run(downloadCut)),
  );
  let taken = { step: selection.step, rank: selection.rank, isNew: true };
  return {
    root: el("div", {}, controls, outcome),
    /** A field follows the selection when that changes, and otherwise keeps what the user typed. */
    update() {
      if (taken.isNew || taken.step !== selection.step) steps.value = String(selection.step ?? "");
      if (taken.isNew || taken.rank !== selection.rank) ranks.value = String(selection.rank ?? "");
      taken = { step: selection.step, rank: selection.rank, isNew: false };
    },
  };
}

/** The command that writes the selected part. */
function traceCommand() {
  const { step, rank } = selection;
  const steps = step !== undefined && report.replay.steps_from === "marks" && `--steps ${step}`;
  return ["cclscope trace INPUT", steps, rank !== undefined && `--ranks ${rank}`, "-o cut.pftrace"]
    .filter(Boolean)
    .join(" ");
}

/** @returns {View} */
export function timelineView() {
  const name = "Timeline";
  if (!isServed()) {
    const command = el("code");
    const introduction = [
      "This file has no timeline. ",
      ...prose("`cclscope view` opens the selection in Perfetto with one click, and this writes it: "),
      command,
    ];
    return {
      id: "timeline",
      name,
      root: section("timeline", name, introduction),
      update: () => fill(command, traceCommand()),
    };
  }
  cutForm ??= timelineForm();
  const introduction = [
    "Every span of the chosen steps and ranks. Perfetto loads from ui.perfetto.dev when you click, and reads the cut in your browser.",
  ];
  return { id: "timeline", name, root: section("timeline", name, introduction, cutForm.root), update: cutForm.update };
}
