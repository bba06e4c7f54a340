// A canvas that fills its parent's width, and what plots share in drawing on one.

import { el, hideTip, showTip } from "./dom.js";
import { oneLine } from "./format.js";
import { colour, PLOT_FONT } from "./theme.js";

const HATCH_PIXELS = 6;
const OUT_OF_VIEW_DELAY_MS = 300;

/**
 * @param {string} id
 * @param {string} label what it shows, and its keys
 * @param {() => number} heightOf
 * @param {(context: CanvasRenderingContext2D, width: number) => void} paint
 */
export function surface(id, label, heightOf, paint) {
  const canvas = el("canvas", { id, tabindex: 0, role: "application", "aria-label": label });
  const root = el("div", { class: "surface" }, canvas);
  const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  let width = 0;
  let isInView = false;
  let postponed = 0;
  /** A plot that is out of view waits, so that a selection shows at once in those that are in view. */
  function redraw() {
    canvas.style.height = `${heightOf()}px`;
    clearTimeout(postponed);
    if (isInView) paintNow();
    else postponed = setTimeout(paintNow, OUT_OF_VIEW_DELAY_MS);
  }
  function paintNow() {
    const height = heightOf();
    if (width === 0) return;
    canvas.width = Math.round(width * devicePixelRatio);
    canvas.height = Math.round(height * devicePixelRatio);
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = PLOT_FONT;
    context.textBaseline = "middle";
    paint(context, width);
  }
  onWidth(root, (now) => {
    width = now;
    paintNow();
  });
  const visibility = new IntersectionObserver((entries) => {
    isInView = entries[entries.length - 1].isIntersecting;
    if (isInView) redraw();
  });
  visibility.observe(root);
  canvas.addEventListener("mouseleave", hideTip);
  canvas.addEventListener("blur", hideTip);
  return {
    root,
    canvas,
    redraw,
    width: () => width,
    /** @param {string[]} lines @param {number} x @param {number} y in the canvas */
    tip(lines, x, y) {
      const box = canvas.getBoundingClientRect();
      showTip(lines, box.left + x, box.top + y);
    },
  };
}

/** @param {HTMLElement} element @param {(width: number) => void} listener */
export function onWidth(element, listener) {
  let known = 0;
  new ResizeObserver(() => {
    if (element.clientWidth > 0 && element.clientWidth !== known) {
      known = element.clientWidth;
      listener(known);
    }
  }).observe(element);
}

/** Stripes, for waiting and for what is unknown. @param {CanvasRenderingContext2D} context @param {string} name */
export function hatching(context, name) {
  const tile = el("canvas", { width: HATCH_PIXELS, height: HATCH_PIXELS });
  const pen = /** @type {CanvasRenderingContext2D} */ (tile.getContext("2d"));
  pen.fillStyle = colour(name);
  pen.globalAlpha = 0.16;
  pen.fillRect(0, 0, HATCH_PIXELS, HATCH_PIXELS);
  pen.globalAlpha = 1;
  for (let place = 0; place < HATCH_PIXELS; place++) pen.fillRect(place, HATCH_PIXELS - 1 - place, 1, 1);
  return /** @type {CanvasPattern} */ (context.createPattern(tile, "repeat"));
}

/** The text, cut in its middle to a width. @param {CanvasRenderingContext2D} context @param {string} text */
export function fitted(context, text, /** @type {number} */ width) {
  const whole = oneLine(text);
  let shown = whole;
  for (let half = Math.min(whole.length >> 1, 40); half > 0 && context.measureText(shown).width > width; half--) {
    shown = `${whole.slice(0, half)}…${whole.slice(-half)}`;
  }
  return shown;
}

/**
 * The label of a row, which ends at `right`. A selected one is bold, and one with a finding has a sign.
 * @param {CanvasRenderingContext2D} context
 * @param {{label: string, isSelected?: boolean, isFlagged?: boolean}} row
 * @param {number} right
 * @param {number} y
 */
export function paintLabel(context, row, right, y) {
  context.font = row.isSelected || row.isFlagged ? `bold ${PLOT_FONT}` : PLOT_FONT;
  context.fillStyle = colour(row.isSelected ? "accent" : row.isFlagged ? "alarm" : "muted");
  context.textAlign = "right";
  context.fillText(fitted(context, `${row.isFlagged ? "▲ " : ""}${row.label}`, right), right, y);
  context.font = PLOT_FONT;
}

/** The room that rows need for their labels. @param {{label: string}[]} rows */
export function labelWidth(rows) {
  const PIXELS_PER_CHARACTER = 7.6;
  const characters = rows.reduce((most, { label }) => Math.max(most, label.length), 0);
  return Math.min(Math.round((characters + 5) * PIXELS_PER_CHARACTER), 240);
}
