// The frame of a view, and the remarks that views share.

import { button, el, prose } from "./dom.js";
import { count } from "./format.js";
import { tableOf } from "./job.js";
import { select, selection } from "./selection.js";

export const RECORD = "`cclscope run -o capture -- CMD`";

/** @param {string} id @param {string} title @param {Child[]} introduction @param {Child[]} children */
export function section(id, title, introduction, ...children) {
  const heading = el("h2", {}, title);
  const lead = introduction.length > 0 && el("p", { class: "lead" }, ...introduction);
  return el("section", { id, class: "card", tabindex: -1 }, heading, lead, ...children);
}

/** A view without data, which says what would collect it. @returns {View} */
export function emptyView(/** @type {string} */ id, /** @type {string} */ name, /** @type {string} */ advice) {
  const root = section(id, name, [], emptyNote(advice));
  root.classList.add("without-data");
  return { id, name, root, isEmpty: true };
}

/** @param {string} text */
export function emptyNote(text) {
  return el("p", { class: "empty" }, ...prose(text));
}

/** The small print below a plot. @param {(string | false | null | undefined)[]} sentences */
export function remarks(...sentences) {
  const text = sentences.filter(Boolean).join(" ");
  return text !== "" && el("p", { class: "remarks" }, ...prose(text));
}

/** What a view must say if the table that it is drawn from was cut. @param {string} key */
export function cutRemark(key) {
  const table = tableOf(key);
  if (!table || table.rows.length === table.total) return false;
  return `This is drawn from ${count(table.rows.length)} of the ${count(table.total)} rows of \`${key}\`: the first ones, the extremes and those of the ranks with findings.`;
}

/** @param {{kind: string, text: Child, marker?: string}[]} entries */
export function legend(entries) {
  const items = entries.map(({ kind, text, marker }) =>
    el(
      "li",
      {},
      el("i", marker ? { class: "marker", style: `color: var(--${kind})` } : { class: `fill-${kind}` }, marker),
      text,
    ),
  );
  return el("ul", { class: "key" }, ...items);
}

/** @param {number} rank @param {string} id */
export function rankButton(rank, id, text = `rank ${rank}`) {
  const attributes = { id, class: "link", "aria-pressed": String(selection.rank === rank) };
  return button(text, () => select({ rank: selection.rank === rank ? undefined : rank }), attributes);
}

/** @param {{value: string, label: Child}[]} entries */
export function figures(entries) {
  const items = entries.map(({ value, label }) => el("div", {}, el("b", {}, value), el("span", {}, label)));
  return el("div", { class: "figures wide" }, ...items);
}
