// Where the step goes: the critical path, and the GPUs' time.

import { barList, stack } from "../bars.js";
import { el, fill } from "../dom.js";
import { counted, duration, percent, sum } from "../format.js";
import { report, rowsOf, stepNoun } from "../job.js";
import { cutRemark, emptyView, legend, RECORD, rankButton, remarks, section } from "../section.js";
import { selection } from "../selection.js";
import { term } from "../terms.js";

const GPU_TIMES = [
  { type: "computation", kind: "compute", name: "compute" },
  { type: "exposed_comm", kind: "transfer", name: "exposed communication" },
  { type: "exposed_memcpy", kind: "optimizer", name: "copies" },
  { type: "idle", kind: "other", name: "idle" },
];

/** @param {string} kind one of the critical path's */
export function pathKindName(kind) {
  if (kind === "host" || kind === "transfer") return term(kind);
  return kind === "waiting" ? "in operations with ranks outside the input" : kind;
}

/** @param {number} whole the path's time */
function pathParts(whole) {
  const { parts, other_parts } = report.path;
  const longest = parts[0].time;
  /** @type {import("../bars.js").BarRow[]} */
  const rows = parts.map(({ kind, name, time, ranks, top_rank, top_time, inferred }, index) => ({
    label: `${name}${inferred ? " *" : ""}`,
    bars: [{ kind, share: time / longest }],
    value: `${duration(time)} · ${percent((100 * time) / whole)}`,
    detail: el(
      "span",
      {},
      `${kind}, ${ranks > 1 ? percent((100 * top_time) / time) : "all"} on `,
      rankButton(top_rank, `path-rank-${index}`),
    ),
    isSelected: top_rank === selection.rank,
  }));
  if (other_parts > 0) {
    const time = whole - sum(parts.map((part) => part.time));
    const value = `${duration(time)} · ${percent((100 * time) / whole)}`;
    rows.push({ label: counted(other_parts, "other part"), bars: [{ kind: "other", share: time / longest }], value });
  }
  return barList(rows);
}

function pathBlock() {
  const { kinds, parts } = report.path;
  if (kinds.length === 0) return [];
  const whole = sum(kinds.map(({ time }) => time));
  const own = sum(rowsOf("critical_path").map(({ rank, time_us }) => (rank === selection.rank ? time_us : 0)));
  const hasRank = selection.rank !== undefined;
  return [
    legend(kinds.map(({ kind }) => ({ kind, text: pathKindName(kind) }))),
    stack(kinds.map(({ kind, time }) => ({ kind, name: kind, time }))),
    pathParts(whole),
    remarks(
      hasRank &&
        `Rank ${selection.rank} has ${own > 0 ? `${percent((100 * own) / whole)} (${duration(own)})` : "no part"} of the path.`,
      hasRank && cutRemark("critical_path"),
      parts.some(({ inferred }) => inferred) &&
        "* The path reaches it over a dependency that was inferred from the times.",
    ),
  ];
}

/** The selected rank's time, in the order of `GPU_TIMES`. */
function gpuTimesOfRank() {
  const row = rowsOf("ranks").find(({ rank }) => rank === selection.rank);
  if (!row) return null;
  const { span_us, compute_us, exposed_comm_us, idle_us } = row;
  if (span_us === null || compute_us === null || exposed_comm_us === null || idle_us === null) return null;
  return [compute_us, exposed_comm_us, span_us - compute_us - exposed_comm_us - idle_us, idle_us];
}

function gpuBlock() {
  const rows = rowsOf("gpu_timeline");
  if (rows.length === 0) return [];
  const mean = GPU_TIMES.map(({ type }) => rows.find((row) => row.type === type)?.time_us ?? 0);
  const own = gpuTimesOfRank();
  const scale = Math.max(sum(mean), sum(own ?? []));
  const line = (/** @type {string} */ label, /** @type {number[]} */ times) => {
    const parts = GPU_TIMES.map((each, index) => ({ ...each, time: times[index] }));
    return el(
      "div",
      { class: "labelled" },
      el("span", {}, `${label}, ${duration(sum(times))}`),
      el("div", {}, stack(parts, scale)),
    );
  };
  return [
    el("h3", {}, "A GPU's time, from its first kernel to its last"),
    legend(GPU_TIMES.map(({ kind, name }) => ({ kind, text: name === "exposed communication" ? term(name) : name }))),
    line("Mean rank", mean),
    own && line(`Rank ${selection.rank}`, own),
  ];
}

/** @returns {View} */
export function pathView() {
  const name = "Where the step goes";
  const hasPath = report.path.kinds.length > 0;
  if (!hasPath && rowsOf("gpu_timeline").length === 0) {
    return emptyView(
      "path",
      name,
      `The critical path needs each operation's start and end on all ranks. ${RECORD} records them.`,
    );
  }
  const body = el("div");
  const whole = duration(sum(report.path.kinds.map(({ time }) => time)));
  const introduction = hasPath
    ? [
        "The ",
        term("critical path"),
        ` of the mean ${stepNoun()} takes ${whole}. Only what is on it makes the job slower.`,
      ]
    : ["The input has no operations with times, and so no ", term("critical path"), "."];
  const update = () => fill(body, ...pathBlock(), ...gpuBlock());
  return { id: "path", name, root: section("path", name, introduction, body), update };
}
