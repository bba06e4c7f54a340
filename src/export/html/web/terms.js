// The page's terms, each with a short explanation.

import { el } from "./dom.js";

const TERMS = {
  "bus bandwidth":
    "An operation's size over its latency, scaled as in nccl-tests so that it compares with a link's speed for any number of ranks.",
  bubble: "The time in which a pipeline stage runs no pass, because it waits for another stage.",
  channel: "One of the blocks among which NCCL splits an operation. Each has its own ring or tree.",
  communicator: "A group of ranks that run operations together. PyTorch calls it a process group.",
  "critical path":
    "The chain of work and transfers, across ranks, that a step's time consists of. Speeding up anything else gains nothing.",
  "exposed communication": "Communication with no compute kernel beside it.",
  gain: "The share of the step's time that a fix would save, by a replay of the job.",
  host: "Time in which a GPU had nothing to do, because its process had yet to launch the next work.",
  judged: "The steps that the verdict rests on. Start-up, checkpoints and a profiler's start don't count.",
  latency: "An operation's own time, once all of its ranks are there.",
  "own delay": "By how much a rank's own work took longer than that of its median peer. Waiting doesn't count.",
  peers: "The ranks that do the same work: all ranks, or those of one pipeline stage.",
  polled: "Timed by a thread that asks the GPU at intervals, and so known only to within such an interval.",
  replay: "A run of the job's graph of dependencies with other durations, which predicts the step after a change.",
  skew: "The time from the first rank's start of an operation to the last rank's.",
  transfer: "The time in an operation after its last rank has come.",
};

/** A word that explains itself. @param {keyof typeof TERMS} name @param {string} text */
export function term(name, text = name) {
  return el("dfn", { tabindex: 0, "data-tip": `${name}\n${TERMS[name]}` }, text);
}

/** @returns {View} */
export function termsView() {
  const entries = Object.entries(TERMS).sort(([a], [b]) => a.localeCompare(b));
  const list = el(
    "dl",
    { class: "terms" },
    ...entries.flatMap(([name, meaning]) => [el("dt", {}, name), el("dd", {}, meaning)]),
  );
  const root = el("section", { id: "terms", class: "card", tabindex: -1 }, el("h2", {}, "Terms"), list);
  return { id: "terms", name: "Terms", root };
}
