// Bus bandwidth against size, beside what could be expected.

import { barList } from "../bars.js";
import { chart, paintAt } from "../chart.js";
import { button, el, fill } from "../dom.js";
import { counted, grouped, largest, percent, rate, size, smallest, sum, workload } from "../format.js";
import { commLabel, report, rowsOf } from "../job.js";
import { cutRemark, emptyNote, emptyView, legend, RECORD, remarks, section } from "../section.js";
import { select, selection } from "../selection.js";
import { term } from "../terms.js";
import { colour } from "../theme.js";

/** The names of the curves' colours. More curves than these can't be told apart. */
const CURVE_COLOURS = ["compute", "transfer", "optimizer", "host", "forward", "path"];
/** Each curve's points have a shape of their own, so that its colour need not be told apart. */
const CURVE_MARKERS = ["●", "■", "▲", "◆", "▼", "✚"];
/** Sizes that are closer than this share a point. */
const POINTS_PER_DOUBLING = 8;
/** A communicator below this share of its curve gets a point of its own. */
const OUTLIER_SHARE = 0.8;
/** The list has so many of the costliest rows, and so many of those that are furthest below their expected rate. */
const LISTED_ROWS = { costliest: 5, furthest: 3 };
/** @type {Record<string, string>} */
const EXPECTATIONS = { baseline: "the baseline", peers: "like communicators", model: "a model of the hardware" };

/** @typedef {Rows["performance"] & {bytes: number, busbw_gbps: number}} Rated */

/** The rows that have a size and a rate. Those that took the most time come first. */
function ratedRows() {
  return /** @type {Rated[]} */ (rowsOf("performance").filter(({ bytes, busbw_gbps }) => bytes && busbw_gbps));
}

/** @param {Rated} row */
function sizePosition({ bytes }) {
  return Math.round(Math.log2(bytes) * POINTS_PER_DOUBLING) / POINTS_PER_DOUBLING;
}

/** The rate of some rows together. @param {Rated[]} rows @param {"busbw_gbps" | "expected_busbw_gbps"} column */
function jointRate(rows, column) {
  const known = rows.filter((row) => row[column]);
  const weights = known.map(({ timed }) => Math.max(timed, 1));
  return known.length === 0 ? null : sum(weights) / sum(known.map((row, at) => weights[at] / (row[column] ?? 1)));
}

/** @param {string} name @param {Rated[]} rows @param {number[]} x @param {string} kind */
function curve(name, rows, x, kind) {
  const bySize = grouped(rows, sizePosition);
  const points = x.map((position) => bySize.get(position) ?? []);
  const measured = points.map((own) => jointRate(own, "busbw_gbps"));
  const slowest = points.map((own, at) => {
    const least = smallest(own.map((row) => row.busbw_gbps));
    return least < OUTLIER_SHARE * (measured[at] ?? 0) ? least : null;
  });
  return {
    name,
    kind,
    points,
    measured,
    slowest,
    expected: points.map((own) => jointRate(own, "expected_busbw_gbps")),
  };
}

/** @param {ReturnType<typeof curve>[]} curves @param {number[]} x @returns {import("../chart.js").ChartModel} */
function bandwidthModel(curves, x) {
  const series = curves.flatMap(({ kind, measured, expected, slowest }) => {
    const stroke = colour(kind);
    const hollow = { show: true, size: 7, width: 1.5, fill: colour("card") };
    return [
      { values: expected, style: { stroke, width: 1.5, dash: [5, 5], spanGaps: true, points: hollow } },
      { values: measured, style: { stroke, width: 2, spanGaps: true, points: { show: false } } },
      {
        values: slowest,
        style: {
          stroke: colour("alarm"),
          paths: () => null,
          points: { show: true, size: 11, width: 3, fill: colour("card") },
        },
      },
    ];
  });
  const describeCurve = (/** @type {ReturnType<typeof curve>} */ each, /** @type {number} */ at) => {
    const [measured, expected, slowest] = [each.measured[at], each.expected[at], each.slowest[at]];
    if (measured === null) return [];
    return `${each.name}: ${rate(measured)}${expected ? `, expected ${rate(expected)}` : ""}${slowest ? `, slowest ${rate(slowest)}` : ""}`;
  };
  const rowsAt = (/** @type {number} */ at) => curves.flatMap(({ points }) => points[at]);
  return {
    x,
    series,
    xAxis: {
      label: "size",
      incrs: [1, 2, 4, 5, 10],
      space: 70,
      values: (_, ticks) => ticks.map((power) => size(2 ** power)),
    },
    yAxis: { size: 92, values: (_, ticks) => ticks.map(rate) },
    xMargin: 1,
    decorate(plot) {
      for (const [index, { measured, kind }] of curves.entries()) {
        for (const [at, y] of measured.entries())
          if (y !== null) paintAt(plot, { x: x[at], y }, CURVE_MARKERS[index], colour(kind));
      }
    },
    top: 1.1 * largest(series.flatMap(({ values }) => values.map((value) => value ?? 0))),
    describe: (at) => [size(rowsAt(at)[0].bytes), ...curves.flatMap((each) => describeCurve(each, at))],
    pick: (at) => select({ comm: rowsAt(at).toSorted((a, b) => a.busbw_gbps - b.busbw_gbps)[0].comm, op: undefined }),
  };
}

/** @param {Rated[]} rows */
function rateList(rows) {
  const shareOf = (/** @type {Rated} */ row) => row.busbw_gbps / (row.expected_busbw_gbps ?? Number.NaN);
  const furthest = rows.filter((row) => shareOf(row) < OUTLIER_SHARE).sort((a, b) => shareOf(a) - shareOf(b));
  const listed = [...new Set([...rows.slice(0, LISTED_ROWS.costliest), ...furthest.slice(0, LISTED_ROWS.furthest)])];
  const scale = largest(listed.map((row) => Math.max(row.busbw_gbps, row.expected_busbw_gbps ?? 0)));
  return barList(
    listed.map((row, index) => ({
      label: workload(row.op, row.bytes),
      bars: [
        { kind: "compute", share: row.busbw_gbps / scale },
        ...(row.expected_busbw_gbps ? [{ kind: "dashed", share: row.expected_busbw_gbps / scale }] : []),
      ],
      value: `${rate(row.busbw_gbps)}${row.expected_busbw_gbps ? ` · ${percent(100 * shareOf(row))} of expected` : ""}`,
      detail: button(`comm ${commLabel(row.comm)}`, () => select({ comm: row.comm, op: undefined }), {
        class: "link",
        id: `rate-${index}`,
      }),
      isSelected: row.comm === selection.comm,
    })),
  );
}

/** @param {Rated[]} rows @param {number} hidden how many curves are left out */
function bandwidthRemarks(rows, hidden) {
  const sources = [
    ...new Set(
      rows.flatMap(({ expected_from }) => (expected_from ? (EXPECTATIONS[expected_from] ?? expected_from) : [])),
    ),
  ];
  return remarks(
    sources.length > 0
      ? `The dashed lines are the expected rates, which come from ${sources.join(" and ")}.`
      : "Nothing says what to expect here. `--baseline` takes the output of nccl-tests, or a good run's capture.",
    hidden > 0 &&
      `The plot leaves out ${counted(hidden, "curve")} that took less time. Select a communicator to see its own.`,
    cutRemark("performance"),
  );
}

/** @returns {View} */
export function bandwidthView() {
  const name = "Bandwidth";
  const all = ratedRows();
  if (all.length === 0) {
    const advice =
      report.precision.mean_poll_error === null
        ? `No operation here has both a size and a time of its own. ${RECORD} records both.`
        : "The operations are too short for polling to give them a bandwidth. `CCLSCOPE_TIMING=stream` measures them in windows.";
    return emptyView("bandwidth", name, advice);
  }
  const [key, below] = [el("div"), el("div")];
  const plot = chart("bandwidth-plot", "Bus bandwidth against size");
  /** @type {string | undefined | null} */
  let shownComm = null;

  function update() {
    if (shownComm === selection.comm) return;
    shownComm = selection.comm;
    const own = all.filter(({ comm }) => comm === shownComm);
    const rows = own.length > 0 ? own : all;
    const groups = [
      ...grouped(rows, ({ op, ranks }) => (ranks && op !== "send_recv" ? `${op} on ${counted(ranks, "rank")}` : op)),
    ];
    const drawn = groups.slice(0, CURVE_COLOURS.length);
    const x = [...new Set(drawn.flatMap(([, members]) => members.map(sizePosition)))].sort((a, b) => a - b);
    const curves = drawn.map(([label, members], index) => curve(label, members, x, CURVE_COLOURS[index]));
    /** @type {Parameters<typeof legend>[0]} */
    const entries = curves.map((each, index) => ({ kind: each.kind, text: each.name, marker: CURVE_MARKERS[index] }));
    if (curves.some(({ expected }) => expected.some(Boolean))) entries.push({ kind: "hollow", text: "expected" });
    if (curves.some(({ slowest }) => slowest.some(Boolean)))
      entries.push({ kind: "ring", text: "the slowest communicator or algorithm" });
    const scope =
      own.length > 0 ? "This shows only communicator" : "This shows all communicators, since the page has no rate of";
    fill(key, shownComm !== undefined && emptyNote(`${scope} ${commLabel(shownComm)}.`), legend(entries));
    plot.show(bandwidthModel(curves, x));
    const heading = el(
      "h3",
      {},
      "The operations that take the most time, and those furthest below their expected rate",
    );
    fill(below, heading, rateList(rows), bandwidthRemarks(rows, groups.length - drawn.length));
  }
  const introduction = [term("bus bandwidth", "Bus bandwidth"), " against size, once all ranks are there."];
  return { id: "bandwidth", name, root: section("bandwidth", name, introduction, key, plot.root, below), update };
}
