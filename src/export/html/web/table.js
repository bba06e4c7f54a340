// One table's rows as elements, with their units, and the rules that sort and filter them.

import { button, el } from "./dom.js";
import { count, decimal, duration, hasRank, instant, percent, rankList, rate, size } from "./format.js";
import { select, selection } from "./selection.js";

/** The columns that hold a point in time, and not a duration. */
const INSTANT_COLUMNS = ["start_us", "called_us"];
/** Its ranks are those of a communicator, and not the job's. */
const COMM_RANKS_COLUMN = "peers";
/** These integers name something, and count nothing. */
const NUMBERING_COLUMNS = ["seq", "step", "pid", "channel", "stage"];

/** A cell has its own unit, so the heading drops that of the column's name. @param {Column} column */
function columnHeading({ name }) {
  return name
    .replace(/_(us|pct|gbps)$/, "")
    .replace(/^gbps$/, "rate")
    .replaceAll("_", " ");
}

/** @param {number} value @param {Column} column */
function numberText(value, { name, type }) {
  if (INSTANT_COLUMNS.includes(name)) return instant(value);
  if (name.endsWith("_us")) return duration(value);
  if (name.endsWith("_pct") || name === "percent") return percent(value);
  if (name.endsWith("gbps")) return rate(value);
  if (name === "bytes") return size(value);
  if (type === "rank" || NUMBERING_COLUMNS.includes(name)) return String(value);
  return type === "integer" ? count(value) : decimal(value);
}

/** @param {Cell} cell @param {Column} column */
function cellText(cell, column) {
  if (cell === null) return "–";
  if (typeof cell === "number") return numberText(cell, column);
  if (typeof cell === "boolean") return cell ? "yes" : "no";
  if (Array.isArray(cell)) return cell.join(", ");
  return column.type === "ranks" ? rankList(cell) : cell;
}

/** The reference's Markdown as plain text. @param {string} text */
export function withoutMarkdown(text) {
  return text.replace(/\[([^\]]*)\]\([^)]*\)/g, "$1").replaceAll("`", "");
}

/** A test of whether a row belongs to the selection, or null if the table has no column for any part of it. */
export function selectionTest(/** @type {Column[]} */ columns) {
  const { rank, step, comm } = selection;
  const places = (/** @type {(column: Column) => boolean} */ is) => columns.flatMap((each, at) => (is(each) ? at : []));
  const ofRanks =
    rank === undefined
      ? []
      : places(({ type, name }) => type === "rank" || (type === "ranks" && name !== COMM_RANKS_COLUMN));
  const ofStep = step === undefined ? [] : places(({ name }) => name === "step");
  const ofComm = comm === undefined ? [] : places(({ name }) => name === "comm");
  if (ofRanks.length + ofStep.length + ofComm.length === 0) return null;
  const holdsRank = (/** @type {Cell} */ cell) =>
    typeof cell === "string" ? hasRank(cell, rank ?? -1) : cell === rank;
  return (/** @type {Cell[]} */ row) =>
    (ofRanks.length === 0 || ofRanks.some((at) => holdsRank(row[at]))) &&
    ofStep.every((at) => row[at] === step) &&
    ofComm.every((at) => row[at] === comm);
}

/** The rows that have each of the words, as they are shown. @param {Column[]} columns @param {Cell[][]} rows */
export function withWords(columns, rows, /** @type {string} */ filter) {
  const words = filter.toLowerCase().split(/\s+/).filter(Boolean);
  if (words.length === 0) return rows;
  return rows.filter((row) => {
    const text = rowText(row, columns);
    return words.every((word) => text.includes(word));
  });
}

/** @type {WeakMap<Cell[], string>} */
const knownRowTexts = new WeakMap();

/** @param {Cell[]} row @param {Column[]} columns */
function rowText(row, columns) {
  const text =
    knownRowTexts.get(row) ??
    row
      .map((cell, at) => cellText(cell, columns[at]))
      .join(" ")
      .toLowerCase();
  knownRowTexts.set(row, text);
  return text;
}

/** @typedef {{column: number, isDescending: boolean}} Order */

/** What is unknown comes last in both directions. @param {Cell[][]} rows @param {Order | undefined} order */
export function sortedRows(rows, order) {
  if (!order) return rows;
  const collator = new Intl.Collator("en", { numeric: true });
  return rows.toSorted((first, second) => {
    const a = first[order.column];
    const b = second[order.column];
    if (a === null || b === null) return Number(a === null) - Number(b === null);
    const ascending = typeof a === "number" && typeof b === "number" ? a - b : collator.compare(String(a), String(b));
    return order.isDescending ? -ascending : ascending;
  });
}

/** The key of the operation that a row is about, if it is about one. @param {Column[]} columns @param {Cell[]} row */
function operationKey(columns, row) {
  const { comm, op, seq, from, to } = Object.fromEntries(columns.map(({ name }, at) => [name, row[at]]));
  if (comm === null || comm === undefined) return undefined;
  if (from !== undefined) return `${comm}/${from ?? "?"}-${to ?? "?"}/${seq}`;
  return typeof op === "string" && !["send", "recv", "send_recv"].includes(op) ? `${comm}/${op}/${seq}` : undefined;
}

/** What a click on a cell selects. @param {Column[]} columns @param {Cell[]} row @param {number} at */
function choiceOf(columns, row, at) {
  const cell = row[at];
  const { name, type } = columns[at];
  if (cell === null) return undefined;
  if (type === "rank") return { rank: Number(cell) };
  if (name === "step") return { step: Number(cell) };
  if (name === "comm") return { comm: String(cell) };
  const op = name === "seq" ? operationKey(columns, row) : undefined;
  return op === undefined ? undefined : { op, at: "operation" };
}

/**
 * @param {Table} table
 * @param {Cell[][]} rows those to show
 * @param {Order | undefined} order
 * @param {(order: Order) => void} sortBy
 */
export function tableElement({ columns, rows: all }, rows, order, sortBy) {
  const known = [...columns.keys()].filter((at) => all.length === 0 || all.some((row) => row[at] !== null));
  const isNumber = (/** @type {number} */ at) => ["rank", "integer", "float"].includes(columns[at].type);
  const headings = known.map((at) => {
    const direction = order?.column === at ? (order.isDescending ? "descending" : "ascending") : null;
    const isDescending = direction ? direction === "ascending" : columns[at].type === "float";
    const explanation = `${columns[at].name}\n${withoutMarkdown(columns[at].description)}`;
    const attributes = { id: `sort-${columns[at].name}`, "data-tip": explanation };
    const sorter = button(columnHeading(columns[at]), () => sortBy({ column: at, isDescending }), attributes);
    return el("th", { scope: "col", class: isNumber(at) ? "number" : null, "aria-sort": direction }, sorter);
  });
  const isSelected = selectionTest(columns);
  const lines = rows.map((row, line) => {
    const cells = known.map((at) => {
      const text = cellText(row[at], columns[at]);
      const choice = choiceOf(columns, row, at);
      const content = choice ? button(text, () => select(choice), { class: "link", id: `cell-${line}-${at}` }) : text;
      return el("td", { class: isNumber(at) ? "number" : null, title: String(row[at] ?? "unknown") }, content);
    });
    return el("tr", { class: isSelected?.(row) ? "selected" : null }, ...cells);
  });
  return el("table", {}, el("thead", {}, el("tr", {}, ...headings)), el("tbody", {}, ...lines));
}
