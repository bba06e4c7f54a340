// One step on a few ranks. For a pipeline, that is its schedule with its bubbles.

import { button, el, fill } from "../dom.js";
import { count, counted, duration, largest, percent, smallest } from "../format.js";
import { commLabel, flaggedRanks, parsedKey, report, rowsOf, stepNoun } from "../job.js";
import { lanePlot } from "../lanes.js";
import { emptyNote, emptyView, legend, RECORD, remarks, section } from "../section.js";
import { select, selection } from "../selection.js";
import { asker, isServed } from "../server.js";
import { term } from "../terms.js";

/** A lane's rows of bars, and their heights. */
const TRACK = { path: 0, work: 1, operations: 2 };
const TRACK_HEIGHTS = [3, 16, 9];
/** @type {Record<string, string>} */
const PASS_KINDS = { "forward-compute": "forward", "backward-compute": "backward", optimizer: "optimizer" };

/** @typedef {import("../lanes.js").Bar} Bar */

/** @param {string} kind @param {number} track @param {Stretch} stretch @param {string[]} words @returns {Bar} */
function scheduleBar(kind, track, { start, end }, [name, ...rest]) {
  return { kind, track, start, end, describe: () => [`${name}: ${duration(end - start)}`, ...rest] };
}

/** @param {Launch} launch @param {number} rank */
function workBars({ ready, host, start }, rank) {
  return [
    scheduleBar("host", TRACK.work, { start: ready, end: ready + host }, [
      "The GPU waits for its host",
      `Rank ${rank}`,
    ]),
    scheduleBar("compute", TRACK.work, { start: ready + host, end: start }, ["Own work", `Rank ${rank}`]),
  ];
}

/** @param {Launch} launch @param {number} rank @returns {Bar[]} */
function operationBars({ key, start, release, end }, rank) {
  if (key === null) return [];
  const { comm, name, seq } = parsedKey(key);
  const words = [`${name} #${seq} of ${commLabel(comm)}`, `Rank ${rank}. Click to open it.`];
  const shared = {
    pick: () => select({ op: key, rank, at: "operation" }),
    isSelected: key === selection.op,
    isFaint: selection.comm !== undefined && comm !== selection.comm,
  };
  return [
    {
      ...scheduleBar("waiting", TRACK.operations, { start, end: release }, ["Waiting for another rank", ...words]),
      ...shared,
    },
    { ...scheduleBar("transfer", TRACK.operations, { start: release, end }, ["Transfer", ...words]), ...shared },
  ];
}

/** The gaps between a lane's passes, while the pipeline runs. @param {ScheduleLane} lane @param {Stretch} pipeline */
function bubbleBars({ passes, rank }, pipeline) {
  const bubbles = [];
  let start = pipeline.start;
  for (const pass of [...passes.toSorted((a, b) => a.start - b.start), { start: pipeline.end, end: pipeline.end }]) {
    const gap = { start, end: Math.min(pass.start, pipeline.end) };
    bubbles.push(scheduleBar("bubble", TRACK.work, gap, ["Bubble", `Rank ${rank}`]));
    start = Math.max(start, pass.end);
  }
  return bubbles;
}

/** @param {ScheduleLane} lane @param {Stretch | null} pipeline @returns {Bar[]} */
function laneBars(lane, pipeline) {
  const { rank, passes, launches, path } = lane;
  const passBar = (/** @type {Stretch} */ pass) =>
    scheduleBar(PASS_KINDS[pass.name ?? ""], TRACK.work, pass, [pass.name ?? "", `Rank ${rank}`]);
  const work = hasPasses(lane)
    ? [...(pipeline ? bubbleBars(lane, pipeline) : []), ...passes.map(passBar)]
    : launches.flatMap((launch) => workBars(launch, rank));
  const onPath = path.map((part) => scheduleBar("path", TRACK.path, part, ["On the critical path", `Rank ${rank}`]));
  return [...work, ...launches.flatMap((launch) => operationBars(launch, rank)), ...onPath].filter(
    (bar) => bar.end > bar.start,
  );
}

/** @param {ScheduleLane} lane */
function hasPasses({ passes }) {
  return passes.some(({ name }) => name !== "optimizer");
}

/** @param {Schedule} schedule @returns {import("../lanes.js").LanesModel} */
function scheduleModel({ step, lanes }) {
  const passes = lanes.flatMap((lane) => lane.passes).filter(({ name }) => name !== "optimizer");
  const extent = { start: smallest(passes.map(({ start }) => start)), end: largest(passes.map(({ end }) => end)) };
  const pipeline = lanes.some(({ stage }) => stage !== null) ? extent : null;
  return {
    subject: String(step),
    tracks: TRACK_HEIGHTS,
    axisTitle: `time in ${stepNoun()} ${step}`,
    lanes: lanes.map((lane) => ({
      label: `${lane.stage === null ? "" : `stage ${lane.stage} · `}rank ${lane.rank}`,
      bars: laneBars(lane, pipeline),
      isSelected: lane.rank === selection.rank,
      isFlagged: flaggedRanks.has(lane.rank),
      pick: () => select({ rank: lane.rank === selection.rank ? undefined : lane.rank }),
    })),
  };
}

/** @param {import("../lanes.js").LanesModel} model */
function scheduleLegend({ lanes }) {
  const kinds = new Set(lanes.flatMap(({ bars }) => bars.map(({ kind }) => kind)));
  const entries = [
    { kind: "forward", text: "forward" },
    { kind: "backward", text: "backward" },
    { kind: "optimizer", text: "optimizer" },
    { kind: "bubble", text: term("bubble") },
    { kind: "compute", text: "own work" },
    { kind: "host", text: term("host") },
    { kind: "waiting", text: "waiting for another rank" },
    { kind: "transfer", text: term("transfer") },
    { kind: "path", text: term("critical path") },
  ];
  return legend(entries.filter(({ kind }) => kinds.has(kind)));
}

/** @param {Schedule} schedule */
function scheduleRemarks({ lanes, left_out }) {
  const all = report.ranks.numbers.length;
  const stages = rowsOf("stages").flatMap(({ stage, bubble_pct }) =>
    bubble_pct === null ? [] : `${percent(bubble_pct)} on stage ${stage}`,
  );
  const lacksRank = selection.rank !== undefined && !lanes.some(({ rank }) => rank === selection.rank);
  const isPipeline = lanes.some(({ stage }) => stage !== null);
  return remarks(
    stages.length > 0 && `In the median step, the bubble is ${stages.join(", ")}.`,
    isPipeline && !lanes.some(hasPasses) && "This step has no timed passes, so a stage's bubble shows as its waiting.",
    lanes.length < all &&
      `These are ${lanes.length} of ${count(all)} ranks: those with findings, one of each stage, and those longest on the critical path.`,
    lanes.some((lane) => !hasPasses(lane) && lane.launches.some(({ host }) => host > 0)) &&
      "In each stretch of work, the host's share is drawn first.",
    report.path.kinds.some(({ kind }) => kind === "waiting") &&
      "A transfer may hold a wait for ranks that are not in the input.",
    lacksRank &&
      (isServed()
        ? `Rank ${selection.rank} has no timed operation.`
        : `\`cclscope view\` can add rank ${selection.rank}.`),
    left_out > 0 && `The ${counted(left_out, "shortest bar")} are left out, so a gap need not be idle time.`,
  );
}

/** The buttons for the steps before and after this one. @param {number} step */
function stepButtons(step) {
  const known = (isServed() ? report.steps.points : report.schedules).map((each) => each.step);
  const neighbours = [
    { id: "earlier-step", text: "← Earlier", target: largest(known.filter((other) => other < step)) },
    { id: "later-step", text: "Later →", target: smallest(known.filter((other) => other > step)) },
  ];
  return neighbours.map(({ id, text, target }) =>
    button(text, () => select({ step: target, op: undefined }), { id, disabled: !Number.isFinite(target) }),
  );
}

/** @returns {View} */
export function scheduleView() {
  const usual = report.schedules[0];
  if (!usual) {
    const advice = `This needs the start and end of each operation. ${RECORD} records them, and a Megatron job's passes too.`;
    return emptyView("schedule", "One step", advice);
  }
  const name = usual.lanes.some(({ stage }) => stage !== null) ? "The pipeline's schedule" : "One step";
  const [controls, small] = [el("div", { class: "controls" }), el("div")];
  const plot = lanePlot("schedule-plot", "Each rank's work and operations in one step");

  /** @param {Schedule} schedule @param {string} [lack] why it isn't the selected step */
  function show(schedule, lack) {
    const model = scheduleModel(schedule);
    const title = `${stepNoun() === "step" ? "Step" : "Slice"} ${schedule.step}${schedule.step === usual.step ? ", the median" : ""}`;
    fill(
      controls,
      el("b", { id: "shown-step" }, title),
      ...stepButtons(schedule.step),
      scheduleLegend(model),
      lack && emptyNote(lack),
    );
    plot.show(model);
    fill(small, scheduleRemarks(schedule));
  }
  const asked = asker("step", show, (reason) => show(usual, reason));
  function update() {
    const { step = usual.step, rank } = selection;
    const own = report.schedules.find((schedule) => schedule.step === step);
    const isWhole = own?.left_out === 0 && (rank === undefined || own.lanes.some((lane) => lane.rank === rank));
    asked.forget();
    if (isServed() && !isWhole) {
      if (!controls.hasChildNodes()) show(own ?? usual);
      asked.ask({ step, rank });
    } else if (own) show(own);
    else
      show(
        usual,
        `This file has ${report.schedules.length} of ${counted(report.steps.total, stepNoun())}, and not ${stepNoun()} ${step}. \`cclscope view\` opens any.`,
      );
  }
  const introduction = [
    "Each rank's work, with the critical path above it and its operations below. Click an operation to open it, and drag to zoom.",
  ];
  return { id: "schedule", name, root: section("schedule", name, introduction, controls, plot.root, small), update };
}
