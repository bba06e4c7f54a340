// Two runs side by side: their critical paths, and their operations.

import { barList, stack } from "../bars.js";
import { el } from "../dom.js";
import { counted, duration, largest, signedPercent, sum, workload } from "../format.js";
import { rowsOf } from "../job.js";
import { cutRemark, emptyView, legend, RECORD, remarks, section } from "../section.js";
import { term } from "../terms.js";
import { pathKindName } from "./path.js";

const PATH_KINDS = ["compute", "host", "transfer", "waiting"];
/** The tables have the others. */
const MOST_COMPARED_ROWS = 12;
/** @type {Record<string, string>} */
const CHANGE_SIGNS = { slower: "▲ slower", faster: "▼ faster" };

/** @param {{label: string, a: number | null, b: number | null, detail: Child}[]} pairs @param {boolean} sharesScale */
function pairedBars(pairs, sharesScale) {
  const longest = largest(pairs.flatMap(({ a, b }) => [a ?? 0, b ?? 0]));
  const rows = pairs.map(({ label, a, b, detail }) => {
    const scale = (sharesScale ? longest : Math.max(a ?? 0, b ?? 0)) || 1;
    const bars = [
      { kind: "a", share: (a ?? 0) / scale },
      { kind: "b", share: (b ?? 0) / scale },
    ];
    return { label, bars, value: [a, b].map((time) => (time === null ? "none" : duration(time))).join(" → "), detail };
  });
  return [
    legend([
      { kind: "a", text: "A, above" },
      { kind: "b", text: "B, below" },
    ]),
    barList(rows),
  ];
}

/** @param {DiffData} data @returns {View} */
function phasesView({ paths }) {
  const name = "Where the step goes";
  const phases = rowsOf("phases");
  if (phases.length === 0)
    return emptyView(
      "path",
      name,
      `This needs steps that compare, and a critical path in both runs. ${RECORD} records them.`,
    );
  const totals = paths.map((path) => sum(Object.values(path)));
  const stacks = paths.map((path, run) => {
    const parts = PATH_KINDS.map((kind) => ({ kind, name: kind, time: path[kind] ?? 0 }));
    return el(
      "div",
      { class: "labelled" },
      el("span", {}, `${"AB"[run]}, ${duration(totals[run])}`),
      el("div", {}, stack(parts, largest(totals))),
    );
  });
  const kinds = PATH_KINDS.filter((kind) => paths.some((path) => path[kind]));
  const pairs = phases.slice(0, MOST_COMPARED_ROWS).map((row) => ({
    label: row.name,
    a: row.time_a_us,
    b: row.time_b_us,
    detail: `${row.kind}, ${row.change_us < 0 ? "−" : "+"}${duration(Math.abs(row.change_us))}`,
  }));
  const hidden = phases.length - pairs.length;
  const root = section(
    "path",
    name,
    ["The ", term("critical path"), " of the mean step, in each run."],
    legend(kinds.map((kind) => ({ kind, text: pathKindName(kind) }))),
    ...stacks,
    el("h3", {}, "The parts that changed most"),
    ...pairedBars(pairs, true),
    remarks(hidden > 0 && `The table \`phases\` has ${counted(hidden, "more part")}.`),
  );
  return { id: "path", name, root };
}

/** @returns {View} */
function latenciesView() {
  const name = "Operations";
  const isChanged = (/** @type {Rows["operations"]} */ { verdict }) => Number(verdict in CHANGE_SIGNS);
  const rows = rowsOf("operations").toSorted(
    (a, b) => isChanged(b) - isChanged(a) || (b.change_pct ?? 0) - (a.change_pct ?? 0),
  );
  if (rows.length === 0) {
    return emptyView(
      "latencies",
      name,
      "Neither run has an operation with a latency. For polled ones, `CCLSCOPE_TIMING=stream` measures it in windows.",
    );
  }
  const pairs = rows
    .slice(0, MOST_COMPARED_ROWS)
    .map(({ op, bytes, ranks, p50_a_us, p50_b_us, change_pct, verdict }) => {
      const change = change_pct === null ? "" : `, ${signedPercent(change_pct)}`;
      const detail = el(verdict in CHANGE_SIGNS ? "b" : "span", {}, `${CHANGE_SIGNS[verdict] ?? verdict}${change}`);
      return {
        label: `${workload(op, bytes)}${ranks ? `, ${counted(ranks, "rank")}` : ""}`,
        a: p50_a_us,
        b: p50_b_us,
        detail,
      };
    });
  const hidden = rows.length - pairs.length;
  const small = remarks(
    "Each pair has a scale of its own.",
    hidden > 0 && `The table \`operations\` has ${counted(hidden, "more kind")}.`,
    cutRemark("operations"),
  );
  const introduction = [
    "The median ",
    term("latency"),
    " of each kind of operation. Those that got slower come first.",
  ];
  return { id: "latencies", name, root: section("latencies", name, introduction, ...pairedBars(pairs, false), small) };
}

/** @param {DiffData} data */
export function diffViews(data) {
  return [phasesView(data), latenciesView()];
}
