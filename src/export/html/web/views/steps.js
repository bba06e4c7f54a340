// The step's time over the job.

import { chart, paintAt } from "../chart.js";
import { el, fill } from "../dom.js";
import { count, counted, duration, largest, timeLabels } from "../format.js";
import { heatCells } from "../heat_cells.js";
import { placeOfRank, report, rowsOf, stepNoun } from "../job.js";
import { emptyView, legend, RECORD, remarks, section } from "../section.js";
import { select, selection } from "../selection.js";
import { term } from "../terms.js";
import { colour } from "../theme.js";

/** The axis goes to so many times the longest judged step, so that start-up doesn't flatten all others. */
const MOST_HEADROOM = 2;
/** With more steps, their points would hide the line. */
const MOST_DOTTED_STEPS = 150;
const STEP_TICKS = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 1e6, 1e7, 1e9, 1e12, 1e15];
const STEP_SOURCES = {
  marks: "",
  repeats:
    "The job marks no steps, so these are the periods of its repeating operations. `cclscope.step()` marks them.",
  slices: "The job marks no steps and repeats nothing, so slices with equally many operations stand in for steps.",
};

/** A job without communication has no graph, and may still mark its steps. @returns {StepPoint[]} */
function stepPoints() {
  if (report.steps.points.length > 0) return report.steps.points;
  return rowsOf("steps").flatMap(({ step, mean_us, typical }) =>
    mean_us === null ? [] : { step, time: mean_us, judged: typical },
  );
}

/** The selected rank's own delay at each point, if the page has it for single steps. @param {StepPoint[]} points */
function delaysOfRank(points) {
  const place = placeOfRank(selection.rank);
  if (place === undefined || report.heat?.steps_per_column !== 1) return null;
  const { columns } = report.heat;
  const cells = heatCells(report.heat, "delay");
  const byStep = new Map(columns.map(({ first }, column) => [first, cells[place * columns.length + column]]));
  const delays = points.map(({ step }) => byStep.get(step) ?? Number.NaN);
  return delays.every(Number.isNaN) ? null : delays.map((delay) => (Number.isNaN(delay) ? null : delay));
}

/** Null unless making all ranks, stages and links alike would gain anything. */
function idealStep() {
  const { ideal_step_us, measured_step_us } = report.replay;
  return ideal_step_us !== null && ideal_step_us < (measured_step_us ?? 0) ? ideal_step_us : null;
}

/** Writes the true time beside the longest step that is off the scale. */
function labelLongest(
  /** @type {import("uplot")} */ plot,
  /** @type {StepPoint} */ { step, time },
  /** @type {number} */ ceiling,
) {
  const isOnLeft = plot.valToPos(step, "x") < plot.over.clientWidth / 2;
  const text = isOnLeft ? `   ↑ ${duration(time)}` : `${duration(time)} ↑   `;
  paintAt(plot, { x: step, y: ceiling }, text, colour("muted"), isOnLeft ? "left" : "right");
}

/** The findings that hold for only some of the steps. */
function episodes() {
  return report.findings.filter(({ first_step, last_step }) => first_step !== null || last_step !== null);
}

/** Shades the steps of a finding, and marks the selected one. @param {import("uplot")} plot */
function decorateSteps(plot) {
  const { ctx, bbox } = plot;
  const xOf = (/** @type {number} */ step) =>
    Math.min(Math.max(plot.valToPos(step, "x", true), bbox.left), bbox.left + bbox.width);
  const shade = (/** @type {number} */ first, /** @type {number} */ last, /** @type {string} */ name) => {
    ctx.fillStyle = colour(name);
    ctx.fillRect(xOf(first - 0.5), bbox.top, Math.max(xOf(last + 0.5) - xOf(first - 0.5), 3), bbox.height);
  };
  ctx.save();
  for (const { first_step, last_step } of episodes())
    shade(first_step ?? -1, last_step ?? Number.MAX_SAFE_INTEGER, "episode");
  if (selection.step !== undefined) shade(selection.step, selection.step, "marked");
  ctx.restore();
}

/** @param {StepPoint[]} points @param {(number | null)[] | null} delays @param {number} ceiling */
function stepSeries(points, delays, ceiling) {
  const dots = (/** @type {string} */ name) => ({
    show: points.length <= MOST_DOTTED_STEPS,
    size: 6,
    fill: colour(name),
  });
  const hollow = { show: true, size: 8, width: 1.5, fill: colour("card") };
  /** @type {import("../chart.js").ChartModel["series"]} */
  const series = [
    {
      values: points.map(idealStep),
      style: { stroke: colour("muted"), dash: [5, 5], width: 1.5, points: { show: false } },
    },
    {
      values: points.map(({ time, judged }) => (judged ? time : null)),
      style: { stroke: colour("compute"), width: 2, spanGaps: true, points: dots("compute") },
    },
    {
      values: points.map(({ time, judged }) => (judged ? null : Math.min(time, ceiling))),
      style: { stroke: colour("muted"), paths: () => null, points: hollow },
    },
  ];
  if (delays)
    series.push({ values: delays, style: { stroke: colour("transfer"), width: 2, points: dots("transfer") } });
  return series;
}

/** @returns {View} */
export function stepsView() {
  const points = stepPoints();
  if (points.length === 0) {
    return emptyView("steps", "Step times", `This input has no steps with times. ${RECORD} records them.`);
  }
  const noun = stepNoun();
  const longest = largest(points.map(({ time }) => time));
  const longestJudged = largest(points.filter(({ judged }) => judged).map(({ time }) => time));
  const ceiling = longestJudged > 0 ? Math.min(longest, MOST_HEADROOM * longestJudged) : longest;
  const x = points.map(({ step }) => step);
  const plot = chart("steps-plot", "The time of each step");
  const key = el("div");

  function update() {
    const delays = delaysOfRank(points);
    plot.show({
      x,
      series: stepSeries(points, delays, ceiling),
      xAxis: { label: noun, incrs: STEP_TICKS, values: (_, ticks) => ticks.map(String), grid: { show: false } },
      yAxis: { values: (_, ticks) => timeLabels(ticks) },
      xMargin: 0.5,
      top: 1.08 * ceiling || 1,
      decorate(drawn) {
        decorateSteps(drawn);
        const top = points.find(({ time }) => time === longest && time > ceiling);
        if (top) labelLongest(drawn, top, ceiling);
      },
      describe: (index) => [
        `${noun} ${x[index]}: ${duration(points[index].time)}`,
        ...(points[index].judged ? [] : ["Not judged"]),
        ...(delays ? [`Own delay of rank ${selection.rank}: ${duration(delays[index])}`] : []),
      ],
      pick: (index) => select({ step: selection.step === x[index] ? undefined : x[index], op: undefined }),
    });
    const entries = [
      { kind: "compute", text: term("judged", `judged ${noun}`) },
      points.some(({ judged }) => !judged) && { kind: "hollow", text: "not judged" },
      idealStep() !== null && { kind: "dashed", text: "if all ranks, stages and links were alike" },
      episodes().length > 0 && { kind: "episode", text: "steps with a finding" },
      delays && { kind: "transfer", text: term("own delay", `own delay of rank ${selection.rank}`) },
    ];
    fill(key, legend(entries.filter((entry) => !!entry)));
  }

  const { total, steps_per_run } = report.steps;
  const above = points.filter(({ time }) => time > ceiling).length;
  const small = remarks(
    STEP_SOURCES[report.replay.steps_from ?? "marks"],
    above > 0 && `Off the scale, and drawn at its top: ${counted(above, noun)} of up to ${duration(longest)}.`,
    steps_per_run > 1 &&
      `Of ${count(total)} steps, this shows the shortest and the longest of every ${count(steps_per_run)}.`,
  );
  const introduction = [`Click a ${noun} to select it. Drag to zoom, and double-click to zoom out.`];
  return {
    id: "steps",
    name: "Step times",
    root: section("steps", "Step times", introduction, key, plot.root, small),
    update,
  };
}
