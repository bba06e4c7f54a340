// Matrices of ranks by ranks: who waits for whom, and the rates of the links.

import { chooser, el, fill } from "../dom.js";
import { bands, count, decimal, duration, grouped, largest, range, rate } from "../format.js";
import { grid, rampLegend } from "../grid.js";
import { flaggedRanks, membersOf, report, rowsOf, stepNoun } from "../job.js";
import { cutRemark, emptyView, RECORD, remarks, section } from "../section.js";
import { select, selection } from "../selection.js";

const MOST_MATRIX_SIDE = 32;
/** The colours reach at least to this share of the step, so that the noise of a healthy job stays pale. */
const LEAST_WAIT_SHARE = 0.1;

/**
 * @typedef {{first: number, last: number}} Band neighbouring ranks that share a row or a column
 * @typedef {{share: number | null, text: string, lines: string[], rank: number}} MatrixCell
 *
 * @typedef {object} Matrix
 * @property {string} value its name in the page's address
 * @property {string} text
 * @property {string} about
 * @property {Band[]} rows
 * @property {Band[]} columns
 * @property {string} columnTitle
 * @property {(row: number, column: number) => MatrixCell | undefined} cell
 * @property {[string, string]} scale what the ends of the colours stand for
 * @property {(string | false)[]} remarks
 */

/** @returns {Matrix | null} */
function arrivalMatrix() {
  if (!report.arrival_waits) return null;
  const { awaited, rows } = report.arrival_waits;
  const least = LEAST_WAIT_SHARE * (report.replay.measured_step_us ?? 0) || 1;
  const most = Math.max(largest(rows.flatMap(({ waits }) => waits)), least);
  const isCut = rows.some(({ first, last }) => first !== last);
  return {
    value: "arrivals",
    text: "waiting for a rank to arrive",
    about: `How long the row's rank waits for the column's to reach an operation, in the mean ${stepNoun()}. A column that stands out is a rank that comes last, maybe because it waited elsewhere.`,
    rows,
    columns: awaited.map((rank) => ({ first: rank, last: rank })),
    columnTitle: "waits for rank",
    cell(row, column) {
      const { first, last, waits } = rows[row];
      const rank = awaited[column];
      if (first === last && first === rank) return undefined;
      const who = first === last ? `Rank ${first} waits` : `Of ${range("rank", first, last)}, one waits up to`;
      const lines = [`${who} ${duration(waits[column])} for rank ${rank}`, `in the mean ${stepNoun()}`];
      return { share: waits[column] / most, text: waits[column] > 0 ? duration(waits[column]) : "0", lines, rank };
    },
    scale: ["0", duration(most)],
    remarks: [
      isCut &&
        `The columns are the ${awaited.length} most awaited of ${count(report.ranks.numbers.length)} ranks, and a cell shows the longest wait of its row's ranks.`,
      rowsOf("waits").length === 0 && "The waits inside the kernels need a library with probes: see `cclscope patch`.",
    ],
  };
}

/**
 * Places pairs of ranks in a square. Where ranks share a cell, it gets the pair with the largest share.
 * @param {(MatrixCell & {from: number, to: number})[]} pairs
 */
function square(pairs) {
  const ranks = [...new Set(pairs.flatMap(({ from, to }) => [from, to]))].sort((a, b) => a - b);
  const groups = bands(ranks, MOST_MATRIX_SIDE);
  const places = new Map(groups.flatMap((band, place) => band.map((rank) => [rank, place])));
  const worstLast = pairs.toSorted((a, b) => (a.share ?? -1) - (b.share ?? -1));
  const cells = new Map(worstLast.map((pair) => [`${places.get(pair.from)} ${places.get(pair.to)}`, pair]));
  const sides = groups.map((band) => ({ first: band[0], last: band[band.length - 1] }));
  return {
    rows: sides,
    columns: sides,
    cell: (/** @type {number} */ row, /** @type {number} */ column) => cells.get(`${row} ${column}`),
    sharing: ranks.length > MOST_MATRIX_SIDE && "Ranks share rows and columns, and a cell shows its worst pair.",
  };
}

/** @param {"charged_us" | "wait_us"} column @returns {Matrix | null} */
function kernelMatrix(column) {
  const rows = rowsOf("waits");
  const most = largest(rows.map((row) => row[column]));
  const isOrigin = column === "charged_us";
  const pairs = rows.flatMap(({ rank, peer, cause, [column]: time }) => {
    if (peer === null || !(time > 0)) return [];
    const words = isOrigin
      ? `of the waiting of rank ${rank} began at rank ${peer}`
      : `of waiting by rank ${rank} for rank ${peer}`;
    const lines = [`${duration(time)} ${words}`, ...(isOrigin && cause ? [`Mostly: ${cause}`] : [])];
    return { from: rank, to: peer, rank: peer, share: time / most, text: duration(time), lines };
  });
  if (pairs.length === 0) return null;
  const { sharing, ...placed } = square(pairs);
  const unknown = rows.reduce((total, row) => total + (row.peer === null ? row[column] : 0), 0);
  return {
    ...placed,
    value: isOrigin ? "origins" : "neighbours",
    text: isOrigin ? "waiting inside the kernels, by its origin" : "waiting inside the kernels, by the neighbour",
    about: isOrigin
      ? "The row's waiting inside the kernels, followed along the ring or tree to the rank at which it began. A column that stands out is a slow origin."
      : "How long the row's kernels waited directly for the column's rank, which may only have passed the wait along.",
    columnTitle: isOrigin ? "began at rank" : "waits for rank",
    scale: ["0", duration(most)],
    remarks: [
      "Times are sums over the channels, in the operations that were recorded in detail.",
      unknown > 0 && `Another ${duration(unknown)} has no known peer.`,
      sharing,
      cutRemark("waits"),
    ],
  };
}

/** Rates of different kinds don't compare, so this has a slow link's kind, or else the most usual. @returns {Matrix | null} */
function linkMatrix() {
  const kinds = [
    ...grouped(
      rowsOf("links").filter(({ gbps }) => gbps),
      ({ kind }) => kind,
    ).values(),
  ];
  const links = kinds.find((all) => all.some(({ slow }) => slow)) ?? kinds.sort((a, b) => b.length - a.length)[0];
  if (!links) return null;

  const { sharing, ...placed } = square(
    links.map(({ from, to, gbps, usual_gbps, slow }) => ({
      from,
      to,
      rank: from,
      // Links of another class are slower by design, so each is held against those like it.
      share: usual_gbps === null ? null : 1 - Math.min((gbps ?? 0) / usual_gbps, 1),
      text: `${slow ? "▲ " : ""}${decimal(gbps ?? 0)}`,
      lines: [
        `Rank ${from} to rank ${to}: ${rate(gbps ?? 0)}`,
        usual_gbps ? `Links like it: ${rate(usual_gbps)}` : "No link like it was timed.",
      ],
    })),
  );
  return {
    ...placed,
    value: "links",
    text: "the rates of the links",
    about:
      "The rate in GB/s from the row's rank to the column's, on its slowest channel. The colour says how far that is below the links like it.",
    columnTitle: "to rank",
    scale: ["as fast as usual", "standing still"],
    remarks: [
      links.some(({ usual_gbps }) => usual_gbps === null) && "A striped link has none like it to compare with.",
      `These are the links of the kind \`${links[0].kind}\`.`,
      sharing,
      cutRemark("links"),
    ],
  };
}

/** @param {Matrix} matrix @returns {import("../grid.js").GridModel} */
function matrixModel({ rows, columns, columnTitle, cell }) {
  const members = [...membersOf(selection.comm)];
  const line = (/** @type {Band} */ { first, last }, /** @type {string} */ label) => {
    const has = (/** @type {number} */ rank) => first <= rank && rank <= last;
    return {
      label,
      isSelected: has(selection.rank ?? -1),
      isFlagged: [...flaggedRanks].some(has),
      isMember: members.some(has),
    };
  };
  return {
    rows: rows.map((band) => line(band, range("rank", band.first, band.last))),
    columns: columns.map((band) => line(band, String(band.first))),
    columnTitle,
    share: (row, column) => cell(row, column)?.share,
    text: (row, column) => cell(row, column)?.text ?? "",
    describe: (row, column) => cell(row, column)?.lines ?? ["Nothing was recorded between these ranks."],
    pick: (row, column) => select({ rank: cell(row, column)?.rank ?? rows[row].first }),
  };
}

/** @returns {View} */
export function matrixView() {
  const name = "Who waits for whom";
  const all = [kernelMatrix("charged_us"), kernelMatrix("wait_us"), arrivalMatrix(), linkMatrix()].filter(
    (each) => !!each,
  );
  if (all.length === 0) {
    return emptyView(
      "matrix",
      name,
      `This needs the start of each operation on two ranks or more. ${RECORD} records them.`,
    );
  }
  const [about, controls, small] = [el("span"), el("div", { class: "controls" }), el("div")];
  const plot = grid("matrix-plot", "A matrix of ranks by ranks");
  function update() {
    const shown = all.find(({ value }) => value === selection.matrix) ?? all[0];
    fill(about, shown.about);
    const choices = all.length > 1 && chooser("matrix-kind", "Show", all, shown.value, (matrix) => select({ matrix }));
    fill(controls, choices, rampLegend(...shown.scale));
    plot.show(matrixModel(shown));
    fill(small, remarks(...shown.remarks));
  }
  return { id: "matrix", name, root: section("matrix", name, [about], controls, plot.root, small), update };
}
