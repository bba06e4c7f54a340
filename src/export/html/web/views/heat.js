// The heat map of ranks by steps.

import { chooser, el, fill } from "../dom.js";
import { bands, count, counted, duration, grouped, range } from "../format.js";
import { grid, rampLegend } from "../grid.js";
import { heatCells } from "../heat_cells.js";
import { flaggedRanks, membersOf, placeOfRank, report, stepNoun, whereIs } from "../job.js";
import { emptyView, RECORD, remarks, section } from "../section.js";
import { select, selection } from "../selection.js";
import { term } from "../terms.js";

const MOST_HEAT_ROWS = 64;
/** Where ranks share rows, a second map has so many single ranks around the selected one. */
const NEIGHBOUR_ROWS = 16;
/** The colours reach at least to this share of the step, so that the noise of a healthy job stays pale. */
const LEAST_SCALE_SHARE = 0.1;

/**
 * @typedef {object} HeatRow
 * @property {string} label
 * @property {number[]} places its ranks, as indices among the job's
 * @property {boolean} [startsGroup]
 * @property {Int32Array} worst for each column, the place of its rank with the largest value, or -1
 */

/** The ranks' places in groups, or each alone. @param {Grouping | undefined} grouping */
function rankGroups(grouping) {
  const places = [...report.ranks.numbers.keys()];
  if (!grouping) return places.map((place) => ({ label: "", places: [place] }));
  const groups = grouped(places, (place) => grouping.labels[grouping.groups[place] ?? -1] ?? `no ${grouping.name}`);
  return [...groups].map(([label, members]) => ({ label, places: members }));
}

/** A row for each rank, with its group. @param {ReturnType<typeof rankGroups>} groups */
function singleRows(groups) {
  return groups.flatMap(({ label, places }) =>
    places.map((place, index) => ({
      label: `${label && `${label} · `}rank ${report.ranks.numbers[place]}`,
      places: [place],
      startsGroup: label !== "" && index === 0,
    })),
  );
}

/** A row for each group, or for each band of groups. @param {ReturnType<typeof rankGroups>} groups */
function sharedRows(groups) {
  const { numbers } = report.ranks;
  return bands(groups, MOST_HEAT_ROWS).map((band) => {
    const places = band.flatMap((group) => group.places);
    const ofGroups = band.length > 1 ? `${band[0].label} … ${band[band.length - 1].label}` : band[0].label;
    return {
      label: band[0].label ? ofGroups : range("rank", numbers[places[0]], numbers[places[places.length - 1]]),
      places,
    };
  });
}

/** @param {Omit<HeatRow, "worst">} row @param {Float32Array} cells @param {number} columns @returns {HeatRow} */
function withWorst(row, cells, columns) {
  const worst = new Int32Array(columns).fill(-1);
  const most = new Float32Array(columns).fill(-1);
  for (const place of row.places) {
    for (let column = 0; column < columns; column++) {
      if (cells[place * columns + column] > most[column]) {
        most[column] = cells[place * columns + column];
        worst[column] = place;
      }
    }
  }
  return { ...row, worst };
}

/** All that doesn't depend on the selected rank or step. @param {HeatMap} map @param {"delay" | "wait"} measure */
function heatLayout(map, measure, /** @type {Grouping | undefined} */ grouping) {
  const cells = heatCells(map, measure);
  const groups = rankGroups(grouping);
  const singles = singleRows(groups);
  const isShared = singles.length > MOST_HEAT_ROWS;
  const rows = (isShared ? sharedRows(groups) : singles).map((row) => withWorst(row, cells, map.columns.length));
  let scale = LEAST_SCALE_SHARE * (report.replay.measured_step_us ?? 0) || 1;
  for (const value of cells) if (value > scale) scale = value;
  return {
    measure,
    grouping,
    cells,
    singles,
    isShared,
    rows,
    scale,
    hasUnknown: rows.some(({ worst }) => worst.includes(-1)),
  };
}

/** A cell is stored to within 0.4%, which is good for two digits. @param {number | null} micros */
function heatText(micros) {
  return micros === 0 ? "0" : duration(micros && Number(micros.toPrecision(2)));
}

/**
 * @param {HeatMap} map
 * @param {ReturnType<typeof heatLayout>} layout
 * @param {HeatRow[]} rows
 * @returns {import("../grid.js").GridModel}
 */
function heatModel({ columns }, { cells, scale, measure }, rows) {
  const { numbers } = report.ranks;
  const members = membersOf(selection.comm);
  const step = selection.step ?? -1;
  const valueAt = (/** @type {number} */ row, /** @type {number} */ column) =>
    rows[row].worst[column] < 0 ? null : cells[rows[row].worst[column] * columns.length + column];
  const rankAt = (/** @type {number} */ row, /** @type {number} */ column) =>
    numbers[rows[row].worst[column]] ?? numbers[rows[row].places[0]];
  return {
    rows: rows.map(({ label, places, startsGroup }) => ({
      label,
      startsGroup,
      isSelected: places.some((place) => numbers[place] === selection.rank),
      isFlagged: places.some((place) => flaggedRanks.has(numbers[place])),
      isMember: places.some((place) => members.has(numbers[place])),
    })),
    columns: columns.map(({ first, last }) => ({ label: String(first), isSelected: first <= step && step <= last })),
    columnTitle: stepNoun(),
    share(row, column) {
      const value = valueAt(row, column);
      return value === null ? null : value / scale;
    },
    text: (row, column) => (valueAt(row, column) === null ? "" : heatText(valueAt(row, column))),
    describe: (row, column) => [
      `${measure === "delay" ? "Own delay" : "Waiting"}: ${heatText(valueAt(row, column))}`,
      `Rank ${rankAt(row, column)}, ${range(stepNoun(), columns[column].first, columns[column].last)}`,
      whereIs(rankAt(row, column)),
      ...(rows[row].places.length > 1 ? [`The largest of ${count(rows[row].places.length)} ranks`] : []),
    ],
    pick: (row, column) => select({ rank: rankAt(row, column), step: columns[column].first, op: undefined }),
  };
}

/** @param {HeatMap} map @param {ReturnType<typeof heatLayout>} layout */
function heatRemarks(map, { isShared, measure, hasUnknown }) {
  const pollError = report.precision.mean_poll_error;
  return remarks(
    isShared &&
      "Ranks share rows, and a cell shows the largest of its ranks, so that a single one still shows. Click it to select that rank.",
    map.steps_per_column > 1 &&
      `A column shows the largest of ${count(map.steps_per_column)} steps, and a click selects the first of them.`,
    map.set_up_steps > 0 &&
      `This leaves out ${counted(map.set_up_steps, stepNoun())} with start-up or a profiler's start.`,
    measure === "delay" &&
      hasUnknown &&
      "A rank has no own delay where it has no peer with the same work, or no times.",
    pollError !== null && `Each polled time may be off by about ${duration(pollError / 1e3)}.`,
    flaggedRanks.size > 0 && "▲ marks the ranks that a finding names.",
  );
}

/** @returns {View} */
export function heatView() {
  const name = "Ranks by steps";
  const map = report.heat;
  if (!map)
    return emptyView("heat", name, `This needs the times of operations on two ranks or more. ${RECORD} records them.`);
  const isUseful = (/** @type {Grouping} */ { labels }) =>
    labels.length > 1 && labels.length < report.ranks.numbers.length;
  const groupings = report.ranks.groupings.filter(isUseful);
  const hasDelays = heatCells(map, "delay").some((value) => !Number.isNaN(value));
  const [controls, small, neighbours] = [el("div", { class: "controls" }), el("div"), el("div")];
  const plot = grid("heat-plot", "Each rank's delay or waiting in each step");
  const closeUp = grid("heat-close-up", "The same for the ranks around the selected one");
  /** @type {ReturnType<typeof heatLayout> | undefined} */
  let layout;

  const update = () => {
    const measure = selection.heat === "wait" || (selection.heat !== "delay" && !hasDelays) ? "wait" : "delay";
    const grouping = groupings.find((each) => each.name === (selection.group ?? "host"));
    if (layout?.measure !== measure || layout.grouping !== grouping) layout = heatLayout(map, measure, grouping);
    const measures = [
      { value: "delay", text: "own delay" },
      { value: "wait", text: "waiting for others" },
    ];
    const groups = ["rank", ...groupings.map((each) => each.name)].map((value) => ({ value, text: value }));
    fill(
      controls,
      chooser("heat-measure", "Show", measures, measure, (heat) => select({ heat })),
      groupings.length > 0 &&
        chooser("heat-group", "Group by", groups, grouping?.name ?? "rank", (group) => select({ group })),
      rampLegend("0", duration(layout.scale), layout.hasUnknown),
    );
    plot.show(heatModel(map, layout, layout.rows));
    fill(small, heatRemarks(map, layout));

    const { singles, cells, isShared } = layout;
    const place = placeOfRank(selection.rank);
    if (!isShared || place === undefined) return fill(neighbours);
    const first = Math.floor(singles.findIndex(({ places }) => places[0] === place) / NEIGHBOUR_ROWS) * NEIGHBOUR_ROWS;
    const rows = singles.slice(first, first + NEIGHBOUR_ROWS).map((row) => withWorst(row, cells, map.columns.length));
    closeUp.show(heatModel(map, layout, rows));
    fill(neighbours, el("h3", {}, `Around rank ${selection.rank}`), closeUp.root);
  };
  const introduction = ["A row that stands out in ", term("own delay"), " is a slow rank, and the others wait for it."];
  return {
    id: "heat",
    name,
    root: section("heat", name, introduction, controls, plot.root, small, neighbours),
    update,
  };
}
