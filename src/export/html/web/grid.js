// A grid of coloured cells, for the heat map and the matrices.

import { el, hideTip } from "./dom.js";
import { hatching, labelWidth, paintLabel, surface } from "./surface.js";
import { colour, inkOnRamp, ramp, rampStops } from "./theme.js";

const GRID_AXIS_HEIGHT = 42;
/** The rows share this height, within the limits for one row. */
const GRID_HEIGHT = 480;
const ROW_PIXELS = { least: 7, most: 26, withText: 15 };
const CELL_PIXELS = { most: 150, withText: 50, withGap: 7 };
/** In a larger grid, only the cells that stand out have their figures. */
const MOST_FULLY_LABELLED_CELLS = 64;
const LEAST_NOTABLE_SHARE = 0.15;

/**
 * @typedef {object} GridLine a row or a column
 * @property {string} label
 * @property {boolean} [isSelected]
 * @property {boolean} [isFlagged] a finding names it
 * @property {boolean} [isMember] it belongs to the selected communicator
 * @property {boolean} [startsGroup]
 *
 * @typedef {object} GridModel
 * @property {GridLine[]} rows
 * @property {GridLine[]} columns
 * @property {string} columnTitle
 * @property {(row: number, column: number) => number | null | undefined} share from 0 to 1; null if unknown, and
 *   undefined if there is no such cell
 * @property {(row: number, column: number) => string} text
 * @property {(row: number, column: number) => string[]} describe
 * @property {(row: number, column: number) => void} pick
 *
 * @typedef {{left: number, cellWidth: number, cellHeight: number}} GridLayout
 */

/** @param {GridModel} model @param {number} width @returns {GridLayout} */
function gridLayout({ rows, columns }, width) {
  const left = labelWidth(rows);
  return {
    left,
    cellWidth: Math.min((width - left - 2) / columns.length, CELL_PIXELS.most),
    cellHeight: Math.min(Math.max(Math.floor(GRID_HEIGHT / rows.length), ROW_PIXELS.least), ROW_PIXELS.most),
  };
}

/** @param {CanvasRenderingContext2D} context @param {GridModel} model @param {GridLayout} layout */
function paintCells(context, model, { left, cellWidth, cellHeight }) {
  const unknown = hatching(context, "line");
  const shade = ramp();
  const gapX = cellWidth >= CELL_PIXELS.withGap ? 1 : 0;
  const hasText = cellWidth >= CELL_PIXELS.withText && cellHeight >= ROW_PIXELS.withText;
  const isSmall = model.rows.length * model.columns.length <= MOST_FULLY_LABELLED_CELLS;
  context.textAlign = "center";
  for (let row = 0; row < model.rows.length; row++) {
    for (let column = 0; column < model.columns.length; column++) {
      const share = model.share(row, column);
      if (share === undefined) continue;
      const x = Math.round(left + column * cellWidth);
      context.fillStyle = share === null ? unknown : shade(share);
      context.fillRect(x, row * cellHeight + 1, Math.round(left + (column + 1) * cellWidth) - x - gapX, cellHeight - 1);
      const standsOut = share === null || share >= LEAST_NOTABLE_SHARE;
      if (hasText && (standsOut || isSmall)) {
        context.fillStyle = standsOut && share !== null ? inkOnRamp(share) : colour("muted");
        context.fillText(model.text(row, column), x + cellWidth / 2, (row + 0.5) * cellHeight + 1, cellWidth - 4);
      }
    }
  }
}

/**
 * The lines whose labels have room: the selected and the flagged ones first.
 * @param {GridLine[]} lines
 * @param {number} apart how many lines a label takes
 */
function labelledLines(lines, apart) {
  const all = lines.map((_, index) => index);
  const notable = [...all.filter((at) => lines[at].isSelected), ...all.filter((at) => lines[at].isFlagged)];
  /** @type {number[]} */
  const chosen = [];
  for (const index of [...notable, ...all.filter((at) => at % apart === 0)]) {
    if (chosen.every((other) => Math.abs(other - index) >= apart)) chosen.push(index);
  }
  return chosen;
}

/** @param {CanvasRenderingContext2D} context @param {GridModel} model @param {GridLayout} layout */
function paintGridLabels(context, { rows, columns, columnTitle }, { left, cellWidth, cellHeight }) {
  for (const index of labelledLines(rows, Math.ceil(14 / cellHeight))) {
    paintLabel(context, rows[index], left - 10, Math.max((index + 0.5) * cellHeight + 1, 7));
  }
  const bottom = rows.length * cellHeight;
  const widest = Math.max(...columns.map(({ label }) => context.measureText(label).width)) + 12;
  context.textAlign = "center";
  for (const index of labelledLines(columns, Math.ceil(widest / cellWidth))) {
    const { label, isSelected, isFlagged } = columns[index];
    context.fillStyle = colour(isSelected ? "accent" : isFlagged ? "alarm" : "muted");
    const x = Math.min(left + (index + 0.5) * cellWidth, left + columns.length * cellWidth - widest / 2 + 6);
    context.fillText(`${isFlagged ? "▲" : ""}${label}`, x, bottom + 13);
  }
  context.fillStyle = colour("muted");
  context.fillText(columnTitle, left + (columns.length * cellWidth) / 2, bottom + 32);
}

/** @param {CanvasRenderingContext2D} context @param {GridModel} model @param {GridLayout} layout */
function paintGridMarks(context, { rows, columns }, { left, cellWidth, cellHeight }) {
  const width = columns.length * cellWidth;
  context.strokeStyle = colour("accent");
  context.lineWidth = 2;
  for (const [index, row] of rows.entries()) {
    const y = index * cellHeight;
    context.fillStyle = colour("muted");
    if (row.startsGroup && index > 0) context.fillRect(left - 8, y, width + 7, 1);
    context.fillStyle = colour("accent");
    if (row.isMember) context.fillRect(left - 6, y + 1, 3, cellHeight - 1);
    if (row.isSelected) context.strokeRect(left, y + 1, width, cellHeight - 1);
  }
  for (const [index, column] of columns.entries()) {
    if (column.isSelected) context.strokeRect(left + index * cellWidth, 1, cellWidth, rows.length * cellHeight);
  }
}

/** @param {string} id @param {string} label */
export function grid(id, label) {
  /** @type {GridModel | undefined} */
  let model;
  /** The cell that the keys have reached. @type {{row: number, column: number} | undefined} */
  let cursor;
  const heightOf = () => (model ? model.rows.length * gridLayout(model, 0).cellHeight + GRID_AXIS_HEIGHT : 0);
  const keys = "The arrow keys move from cell to cell, and Enter selects.";
  const plane = surface(id, `${label}. ${keys}`, heightOf, (context, width) => {
    if (!model) return;
    const layout = gridLayout(model, width);
    paintCells(context, model, layout);
    paintGridLabels(context, model, layout);
    paintGridMarks(context, model, layout);
    if (cursor) {
      const { left, cellWidth, cellHeight } = layout;
      context.strokeStyle = colour("ink");
      context.strokeRect(left + cursor.column * cellWidth, cursor.row * cellHeight + 1, cellWidth, cellHeight - 1);
    }
  });

  /** @param {MouseEvent} event */
  function cellAt({ offsetX, offsetY }) {
    if (!model) return;
    const { left, cellWidth, cellHeight } = gridLayout(model, plane.width());
    const cell = { row: Math.floor(offsetY / cellHeight), column: Math.floor((offsetX - left) / cellWidth) };
    return cell.row in model.rows && cell.column in model.columns ? cell : undefined;
  }

  plane.canvas.addEventListener("mousemove", (event) => {
    const cell = cellAt(event);
    if (model && cell) plane.tip(model.describe(cell.row, cell.column), event.offsetX, event.offsetY);
    else hideTip();
  });
  plane.canvas.addEventListener("click", (event) => {
    const cell = cellAt(event);
    if (cell) model?.pick(cell.row, cell.column);
  });
  plane.canvas.addEventListener("keydown", (event) => {
    if (!model) return;
    if (event.key === "Enter" && cursor) return model.pick(cursor.row, cursor.column);
    if (!event.key.startsWith("Arrow")) return;
    event.preventDefault();
    const moved = (/** @type {number} */ place, /** @type {string} */ back, /** @type {string} */ on) =>
      Math.max(place + Number(event.key === on) - Number(event.key === back), 0);
    cursor = {
      row: cursor ? Math.min(moved(cursor.row, "ArrowUp", "ArrowDown"), model.rows.length - 1) : 0,
      column: cursor ? Math.min(moved(cursor.column, "ArrowLeft", "ArrowRight"), model.columns.length - 1) : 0,
    };
    plane.redraw();
    const { left, cellWidth, cellHeight } = gridLayout(model, plane.width());
    const x = left + (cursor.column + 1) * cellWidth;
    plane.tip(model.describe(cursor.row, cursor.column), x, (cursor.row + 1) * cellHeight);
  });
  return {
    root: plane.root,
    /** @param {GridModel} next */
    show(next) {
      if (cursor && !(cursor.row in next.rows && cursor.column in next.columns)) cursor = undefined;
      model = next;
      plane.redraw();
    },
  };
}

/** What the colours stand for. @param {string} least @param {string} most @param {boolean} hasUnknown */
export function rampLegend(least, most, hasUnknown = false) {
  const colours = el("i", { class: "ramp", style: `background: linear-gradient(to right, ${rampStops().join(", ")})` });
  const unknown = hasUnknown && el("li", {}, el("i", { class: "fill-unknown" }), "unknown");
  return el("ul", { class: "key" }, el("li", {}, least, colours, most), unknown);
}
