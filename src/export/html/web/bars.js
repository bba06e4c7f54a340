// Bars that are made of elements: one that is split into parts, and a list of them.

import { el } from "./dom.js";
import { duration, percent, sum } from "./format.js";

/** A narrower part has no room for its share. */
const LEAST_LABELLED_PERCENT = 7;

/**
 * @param {{kind: string, name: string, time: number}[]} parts
 * @param {number} [scale] the time that fills the width
 */
export function stack(parts, scale) {
  const whole = sum(parts.map(({ time }) => time));
  const pieces = parts
    .filter(({ time }) => time > 0)
    .map(({ kind, name, time }) => {
      const share = (100 * time) / whole;
      const explanation = `${name}\n${duration(time)}, ${percent(share)}`;
      const label = (100 * time) / (scale ?? whole) >= LEAST_LABELLED_PERCENT && el("span", {}, percent(share));
      return el("i", { class: `fill-${kind}`, style: `flex:${share}`, "data-tip": explanation }, label);
    });
  return el("div", { class: "stack tall", style: `width:${(100 * whole) / (scale ?? whole)}%` }, ...pieces);
}

/**
 * @typedef {object} BarRow
 * @property {Child} label
 * @property {{kind: string, share: number}[]} bars each with its share of the width, from 0 to 1
 * @property {string} value
 * @property {Child} [detail]
 * @property {boolean} [isSelected]
 */

/** @param {BarRow[]} rows */
export function barList(rows) {
  const lines = rows.map(({ label, bars, value, detail, isSelected }) => {
    const drawn = bars.map(({ kind, share }) =>
      el("i", { class: `fill-${kind}`, style: `width:${100 * Math.min(Math.max(share, 0), 1)}%` }),
    );
    return el(
      "li",
      { class: isSelected ? "selected" : null },
      el("span", { class: "name", title: typeof label === "string" ? label : null }, label),
      el("span", { class: "track" }, ...drawn),
      el("span", { class: "value" }, value),
      el("span", { class: "detail" }, detail),
    );
  });
  return el("ul", { class: "bars" }, ...lines);
}
