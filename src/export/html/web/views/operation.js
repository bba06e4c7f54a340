// One operation: when each rank came, and how long it stayed.

import { chooser, el, fill } from "../dom.js";
import { count, duration, largest, rankWords, rate, size, smallest } from "../format.js";
import { commLabel, flaggedRanks, parsedKey, report, rowsOf } from "../job.js";
import { lanePlot } from "../lanes.js";
import { emptyNote, emptyView, figures, legend, RECORD, remarks, section } from "../section.js";
import { select, selection } from "../selection.js";
import { asker, isServed } from "../server.js";
import { term } from "../terms.js";
import { channelsBlock } from "./channels.js";

const MOST_LISTED_OPERATIONS = 100;
/** A call that is more than so many times the operation's length before it would squeeze all bars into a corner. */
const FURTHEST_CALL = 0.5;

function openedKeys() {
  return report.opened.map(({ path }) => `${path.comm}/${path.op}/${path.seq}`);
}

/** @param {Operation} operation */
function isUnfinished({ members }) {
  return members.some(({ state }) => state === "pending");
}

/** What it means that some ranks have no record of an operation. @param {Operation} operation */
function absenceRemark(operation) {
  const hang = rowsOf("hangs").find(
    ({ comm, seq, op }) => comm === operation.comm && seq === operation.seq && op === operation.op,
  );
  if (hang?.missing_ranks) return `It waits for ${rankWords(hang.missing_ranks)}, which never came.`;
  const isPartial = operation.ranks_seen < (operation.size ?? 0) && !isUnfinished(operation);
  return isPartial && "Its transfer may hold a wait for the ranks that did not record it.";
}

/** The keys of the operations to choose from. Those of the selected step and communicator come first. */
function listedOperations() {
  const { step, comm } = selection;
  const inFile = new Set(report.operations.map(({ key }) => key));
  const lanes = report.schedules.find((schedule) => schedule.step === step)?.lanes ?? [];
  const drawn = new Set(lanes.flatMap(({ launches }) => launches.map(({ key }) => key)));
  const ofTable = rowsOf("collectives")
    .filter((row) => row.step === step || row.comm === comm)
    .sort(
      (a, b) => Number(b.step === step) - Number(a.step === step) || (b.start_skew_us ?? 0) - (a.start_skew_us ?? 0),
    )
    .map((row) => `${row.comm}/${row.op}/${row.seq}`);
  const pending = report.operations.filter(isUnfinished);
  const keys = [
    ...[...inFile].filter((key) => drawn.has(key)),
    ...ofTable,
    ...pending.map(({ key }) => key),
    ...openedKeys(),
    ...inFile,
  ];
  const usable = [...new Set(keys)].filter((key) => isServed() || inFile.has(key));
  const ofComm = usable.filter((key) => parsedKey(key).comm === comm);
  return (ofComm.length > 0 ? ofComm : usable).slice(0, MOST_LISTED_OPERATIONS);
}

/** The times that an operation's bars share, since the start of the input. @param {Operation} operation */
function operationFrame({ members }) {
  const starts = members.flatMap(({ start }) => start ?? []);
  const calls = members.flatMap(({ called }) => called ?? []);
  const zero = smallest(starts.length > 0 ? starts : calls.length > 0 ? calls : [0]);
  const ends = members.map(({ start, called, duration: length }) => (start ?? called ?? zero) + (length ?? 0));
  const length = Math.max(largest(ends) - zero, 1);
  return { zero, length, lastStart: largest(starts), hasStarts: starts.length > 0, hasCalls: calls.length > 0 };
}

/** @param {Member} member @param {Operation} operation @param {ReturnType<typeof operationFrame>} frame */
function memberBars({ rank, state, called, start, duration: length, error }, { latency }, frame) {
  /** @type {import("../lanes.js").Bar[]} */
  const bars = [];
  const bound = error === null ? "" : `, polled to ±${duration(error)}`;
  const add = (
    /** @type {string} */ kind,
    /** @type {number} */ from,
    /** @type {number} */ to,
    /** @type {string} */ text,
  ) => bars.push({ kind, track: 0, start: from, end: to, describe: () => [text, `Rank ${rank}${bound}`] });
  const begin = (start ?? (length === null ? called : null) ?? frame.zero) - frame.zero;
  if (length !== null) {
    const wait =
      latency === null
        ? Math.min(Math.max(frame.lastStart - frame.zero - begin, 0), length)
        : Math.max(length - latency, 0);
    if (wait > 0) add("waiting", begin, begin + wait, `Waiting for other ranks: ${duration(wait)}`);
    add("transfer", begin + wait, begin + length, `Transfer: ${duration(length - wait)}`);
  } else if (state === "pending") {
    add("pending", begin, 1.3 * frame.length, start === null ? "Called, and not ended" : "Started, and not ended");
  } else if (start !== null) {
    add("unknown", begin, frame.length, "Started. Its end is unknown.");
  }
  if (called !== null && (frame.zero - called <= FURTHEST_CALL * frame.length || !frame.hasStarts)) {
    const lead = start === null ? "" : ` ${duration(start - called)} before its start`;
    add("ink", called - frame.zero, called - frame.zero, `The host called it${lead}`);
  }
  return bars;
}

/** @param {Operation} operation @returns {import("../lanes.js").LanesModel} */
function operationModel(operation) {
  const frame = operationFrame(operation);
  const since = frame.hasStarts ? "time since the first rank's start" : "time since the first rank's call";
  return {
    subject: operation.key,
    tracks: [14],
    axisTitle: frame.hasStarts || frame.hasCalls ? since : "each rank's duration: the input has no starts to compare",
    lanes: operation.members.map((member) => ({
      label: `${member.rank === operation.last_rank && !isUnfinished(operation) ? "last: " : ""}rank ${member.rank}`,
      bars: memberBars(member, operation, frame),
      isSelected: member.rank === selection.rank,
      isFlagged: flaggedRanks.has(member.rank),
      pick: () => select({ rank: member.rank, op: operation.key }),
    })),
  };
}

/** @param {Operation} operation */
function operationFigures({ bytes, dtype, algorithm, protocol, latency, skew, busbw_gbps, ranks_seen, size: ranks }) {
  const method = [algorithm, protocol].filter(Boolean).join(" ");
  return figures([
    { value: bytes === null ? "unknown" : size(bytes), label: ["size", dtype, method].filter(Boolean).join(", ") },
    { value: `${count(ranks_seen)}${ranks === null ? "" : ` of ${count(ranks)}`}`, label: "ranks recorded it" },
    { value: duration(skew), label: term("skew") },
    { value: duration(latency), label: term("latency") },
    { value: busbw_gbps === null ? "unknown" : rate(busbw_gbps), label: term("bus bandwidth") },
  ]);
}

/** @param {import("../lanes.js").LanesModel} model */
function operationLegend({ lanes }) {
  const kinds = new Set(lanes.flatMap(({ bars }) => bars.map(({ kind }) => kind)));
  const entries = [
    { kind: "ink", text: "the host's call" },
    { kind: "waiting", text: "waiting for other ranks" },
    { kind: "transfer", text: term("transfer") },
    { kind: "pending", text: "not ended when the input did" },
    { kind: "unknown", text: "end unknown" },
  ];
  return legend(entries.filter(({ kind }) => kinds.has(kind)));
}

/** @returns {View} */
export function operationView() {
  const name = "One operation";
  if (report.operations.length === 0)
    return emptyView("operation", name, `This input has no operations. ${RECORD} records them.`);
  const [controls, head, small] = [el("div", { class: "controls" }), el("div"), el("div")];
  const plot = lanePlot("operation-plot", "Each rank's part in one operation");
  const channels = channelsBlock();

  /** @param {Operation} operation */
  function show(operation) {
    const model = operationModel(operation);
    const hasBars = model.lanes.some(({ bars }) => bars.length > 0);
    const { members, ranks_seen } = operation;
    const error = largest(members.map((member) => member.error ?? 0));
    fill(
      head,
      operationFigures(operation),
      hasBars ? operationLegend(model) : emptyNote("The input has no times for it."),
    );
    plot.root.hidden = !hasBars;
    plot.show(model);
    const cut =
      members.length < ranks_seen &&
      `These are ${members.length} of ${count(ranks_seen)} ranks: the first and the last to come, and those with findings.`;

    fill(
      small,
      remarks(
        absenceRemark(operation),
        cut,
        error > 0 && `Its times were polled, and may be off by ${duration(error)}.`,
      ),
    );
    channels.update(operation);
  }
  /** @param {string} reason */
  function refuse(reason) {
    fill(head, emptyNote(reason));
    fill(small);
    plot.root.hidden = true;
    channels.update(null);
  }
  const asked = asker("operation", show, refuse);

  function update() {
    const listed = listedOperations();
    const key = selection.op ?? listed[0];
    const choices = [...new Set([...listed, key])].map((value) => {
      const { comm, name: kind, seq } = parsedKey(value);
      return { value, text: `${kind} #${seq} of ${commLabel(comm)}${openedKeys().includes(value) ? " ◆" : ""}` };
    });
    fill(
      controls,
      chooser("operation-key", "Operation", choices, key, (op) => select({ op })),
    );
    const own = report.operations.find((operation) => operation.key === key);
    const { rank } = selection;
    const isWhole = own && (rank === undefined || own.members.length === own.ranks_seen);
    asked.forget();
    if (isServed() && !isWhole) asked.ask({ key, rank });
    else if (own) show(own);
    else
      refuse(
        `This file has ${count(report.operations.length)} operations, and not this one. \`cclscope view\` opens any.`,
      );
  }
  const introduction = [
    "When each rank came. Choose it here, in a step, or by its number in the table of collectives.",
  ];
  return {
    id: "operation",
    name,
    root: section("operation", name, introduction, controls, head, plot.root, small, channels.root),
    update,
  };
}
