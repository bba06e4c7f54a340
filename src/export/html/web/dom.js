// Makes elements. Text only ever becomes a text node, so a name from the input can't become markup.

import { oneLine } from "./format.js";

/** How far a tip stays from the pointer and from the window's edges, in pixels. */
const TIP_MARGIN = 14;

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string | number | boolean | null | undefined>} attributes
 * @param {Child[]} children
 */
export function el(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null && value !== undefined && value !== false) {
      element.setAttribute(name, value === true ? "" : String(value));
    }
  }
  fill(element, ...children);
  return element;
}

/** Replaces an element's children, and keeps the focus if a new child has the old one's id. */
export function fill(/** @type {Element} */ element, /** @type {Child[]} */ ...children) {
  const focused = element.contains(document.activeElement) ? document.activeElement?.id : undefined;
  element.replaceChildren(...children.flatMap((child) => (typeof child === "string" ? oneLine(child) : child || [])));
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}

/** An element that every page has. @param {string} id @param {Document} page */
export function byId(id, page = document) {
  return /** @type {HTMLElement} */ (page.getElementById(id));
}

/** @param {string} text @param {() => void} action @param {Parameters<typeof el>[1]} attributes */
export function button(text, action, attributes = {}) {
  const element = el("button", { type: "button", ...attributes }, text);
  element.addEventListener("click", action);
  return element;
}

/**
 * A labelled list of choices.
 * @param {string} id
 * @param {string} label
 * @param {{value: string, text: string}[]} choices
 * @param {string} chosen
 * @param {(value: string) => void} action
 */
export function chooser(id, label, choices, chosen, action) {
  const options = choices.map(({ value, text }) => el("option", { value, selected: value === chosen }, text));
  const list = el("select", { id }, ...options);
  list.addEventListener("change", () => action(list.value));
  return el("label", {}, label, list);
}

/** Sentences of ours, with their commands between backticks. @param {string} text @returns {Child[]} */
export function prose(text) {
  const parts = text.split("`");
  return parts.length % 2 === 0 ? [text] : parts.map((part, index) => (index % 2 ? el("code", {}, part) : part));
}

/** @param {string} name @param {Blob} content */
export function download(name, content) {
  const address = URL.createObjectURL(content);
  el("a", { href: address, download: name }).click();
  const LONGEST_SAVE_MS = 60_000;
  setTimeout(() => URL.revokeObjectURL(address), LONGEST_SAVE_MS);
}

const tip = el("div", { id: "tip", role: "status", hidden: true });

/** The first line is the heading. @param {string[]} lines @param {number} x @param {number} y in the window */
export function showTip(lines, x, y) {
  fill(tip, ...lines.map((line) => el("div", {}, line)));
  tip.hidden = false;
  const left = Math.min(x + TIP_MARGIN, innerWidth - tip.offsetWidth - 2 * TIP_MARGIN);
  const fitsBelow = y + tip.offsetHeight + 2 * TIP_MARGIN < innerHeight;
  tip.style.left = `${Math.max(left, 0)}px`;
  tip.style.top = `${fitsBelow ? y + TIP_MARGIN : y - tip.offsetHeight - TIP_MARGIN}px`;
}

export function hideTip() {
  tip.hidden = true;
}

/** From now on, an element with `data-tip` explains itself under the pointer and in focus. */
export function startTips() {
  document.body.append(tip);
  for (const name of ["mouseover", "focusin"]) {
    document.addEventListener(name, ({ target }) => {
      const owner = target instanceof Element ? target.closest("[data-tip]") : null;
      if (!owner) return hideTip();
      const box = owner.getBoundingClientRect();
      showTip((owner.getAttribute("data-tip") ?? "").split("\n"), box.left, box.bottom - TIP_MARGIN / 2);
    });
  }
  document.addEventListener("keydown", ({ key }) => key === "Escape" && hideTip());
  document.addEventListener("wheel", hideTip, { passive: true });
}
