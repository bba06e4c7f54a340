// A table as CSV, by the rules of `cclscope report -o FILE.csv`.

import { oneLine, ranksIn } from "./format.js";

/** A spreadsheet would run text that starts like this as a formula. */
const FORMULA_START = /^\s*[=+\-@]/;

/** @param {Cell} cell @param {Column} column */
function csvField(cell, column) {
  if (cell === null) return "";
  if (column.type === "ranks") return ranksIn(String(cell)).join(" ");
  if (typeof cell === "number" || typeof cell === "boolean") return String(cell);
  const text = Array.isArray(cell) ? cell.join(" ") : cell;
  const guarded = `${FORMULA_START.test(text) ? "'" : ""}${oneLine(text)}`;
  return /[",]/.test(guarded) ? `"${guarded.replaceAll('"', '""')}"` : guarded;
}

/** @param {Column[]} columns @param {Cell[][]} rows */
export function csvOf(columns, rows) {
  const lines = [
    columns.map(({ name }) => name),
    ...rows.map((row) => row.map((cell, at) => csvField(cell, columns[at]))),
  ];
  return new Blob([lines.map((fields) => `${fields.join(",")}\n`).join("")], { type: "text/csv" });
}
