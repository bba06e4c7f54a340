// Bars on lanes over an axis of time, for a step's schedule and for one operation.

import { button, el, hideTip } from "./dom.js";
import { largest, smallest, timeLabels } from "./format.js";
import { hatching, labelWidth, paintLabel, surface } from "./surface.js";
import { colour } from "./theme.js";

const LANES_AXIS_HEIGHT = 44;
const LANE_GAP = 7;
const LANES_RIGHT_MARGIN = 12;
const PIXELS_PER_TICK = 110;
/** A shorter drag is a click. */
const LEAST_DRAG_PIXELS = 6;
/** The pointer finds a bar that is this far away, so that a thin one can be hit. */
const REACH_PIXELS = 3;
const SHORTEST_ZOOM_MICROS = 0.05;
const HATCHED_KINDS = ["waiting", "bubble", "pending", "late", "unknown"];

/**
 * @typedef {object} Bar
 * @property {string} kind the name of its colour
 * @property {number} track an index into the model's tracks
 * @property {number} start
 * @property {number} end
 * @property {() => string[]} describe
 * @property {() => void} [pick] in place of its lane's
 * @property {boolean} [isSelected]
 * @property {boolean} [isFaint]
 *
 * @typedef {object} Lane
 * @property {string} label
 * @property {Bar[]} bars
 * @property {boolean} [isSelected]
 * @property {boolean} [isFlagged]
 * @property {() => void} [pick]
 *
 * @typedef {object} LanesModel
 * @property {string} subject the zoom stays for as long as this does
 * @property {Lane[]} lanes
 * @property {number[]} tracks the heights of a lane's rows of bars
 * @property {string} axisTitle
 *
 * @typedef {{start: number, end: number}} Window
 * @typedef {ReturnType<typeof lanesLayout>} LanesLayout
 */

/** @param {LanesModel} model @param {Window} shown @param {number} width */
function lanesLayout({ lanes, tracks }, shown, width) {
  const left = labelWidth(lanes);
  const right = width - LANES_RIGHT_MARGIN;
  const scale = (right - left) / (shown.end - shown.start);
  const tops = [LANE_GAP / 2];
  for (const height of tracks) tops.push(tops[tops.length - 1] + height + 1);
  const laneHeight = tops[tracks.length] + LANE_GAP / 2;
  return {
    left,
    right,
    laneHeight,
    bottom: lanes.length * laneHeight,
    xOf: (/** @type {number} */ time) => Math.min(Math.max(left + (time - shown.start) * scale, left), right),
    timeAt: (/** @type {number} */ x) => shown.start + (x - left) / scale,
    yOf: (/** @type {number} */ lane, /** @type {number} */ track) => Math.round(lane * laneHeight + tops[track]),
  };
}

/** @param {Window} shown @param {number} most */
function roundTicks({ start, end }, most) {
  const least = (end - start) / Math.max(most, 1);
  const power = 10 ** Math.floor(Math.log10(least));
  const apart = power * ([1, 2, 5].find((digit) => digit * power >= least) ?? 10);
  const first = Math.ceil(start / apart);
  return Array.from({ length: Math.floor(end / apart) - first + 1 }, (_, index) => (first + index) * apart);
}

/** @param {CanvasRenderingContext2D} context @param {string} title @param {Window} shown @param {LanesLayout} layout */
function paintTimeAxis(context, title, shown, { left, right, bottom, xOf }) {
  const ticks = roundTicks(shown, (right - left) / PIXELS_PER_TICK);
  context.textAlign = "center";
  for (const [index, label] of timeLabels(ticks).entries()) {
    const x = Math.round(xOf(ticks[index]));
    context.fillStyle = colour("line");
    context.fillRect(x, 0, 1, bottom + 4);
    context.fillStyle = colour("muted");
    context.fillText(
      label,
      Math.min(x, right + LANES_RIGHT_MARGIN - context.measureText(label).width / 2),
      bottom + 15,
    );
  }
  context.fillText(title, (left + right) / 2, bottom + 34);
}

/**
 * @param {CanvasRenderingContext2D} context
 * @param {LanesModel} model
 * @param {Window} shown
 * @param {LanesLayout} layout
 * @param {Bar | undefined} focused
 */
function paintLanes(context, { lanes, tracks }, shown, { left, right, laneHeight, xOf, yOf }, focused) {
  const patterns = new Map(HATCHED_KINDS.map((kind) => [kind, hatching(context, kind)]));
  for (const [index, lane] of lanes.entries()) {
    if (lane.isSelected) {
      context.fillStyle = colour("chosen");
      context.fillRect(0, index * laneHeight, right, laneHeight);
    }
    paintLabel(context, lane, left - 10, (index + 0.5) * laneHeight);
    const visible = lane.bars.filter((bar) => bar.end >= shown.start && bar.start <= shown.end);
    for (const bar of visible) {
      const width = xOf(bar.end) - xOf(bar.start);
      context.globalAlpha = bar.isFaint ? 0.25 : 1;
      context.fillStyle = patterns.get(bar.kind) ?? colour(bar.kind);
      // A gap parts two long bars of one colour, and the shortest still shows.
      const drawn = bar.start === bar.end ? 2 : width > 6 && bar.kind !== "path" ? width - 1 : Math.max(width, 0.6);
      context.fillRect(xOf(bar.start), yOf(index, bar.track), drawn, tracks[bar.track]);
    }
    context.globalAlpha = 1;
    context.lineWidth = 2;
    for (const bar of visible.filter((each) => each.isSelected || each === focused)) {
      context.strokeStyle = colour(bar === focused ? "ink" : "accent");
      context.strokeRect(xOf(bar.start), yOf(index, bar.track), xOf(bar.end) - xOf(bar.start), tracks[bar.track]);
    }
  }
}

/** @param {LanesModel} model @returns {Window} */
function wholeWindow({ lanes }) {
  const bars = lanes.flatMap((lane) => lane.bars);
  const start = Math.min(smallest(bars.map((bar) => bar.start)), 0);
  return { start, end: Math.max(largest(bars.map((bar) => bar.end)), start + 1) };
}

/** The lane under the pointer, and its bar there. @param {LanesModel} model @param {LanesLayout} layout */
function foundAt(model, layout, /** @type {MouseEvent} */ { offsetX: x, offsetY: y }) {
  const index = Math.floor(y / layout.laneHeight);
  /** @type {Lane | undefined} */
  const lane = model.lanes[index];
  const isOnTrack = (/** @type {Bar} */ { track }) =>
    y >= layout.yOf(index, track) - 1 && y <= layout.yOf(index, track) + model.tracks[track];
  const within = (/** @type {number} */ reach) =>
    lane?.bars.findLast(
      (bar) => bar.start <= layout.timeAt(x + reach) && bar.end >= layout.timeAt(x - reach) && isOnTrack(bar),
    );
  return { lane, bar: x < layout.left ? undefined : (within(0) ?? within(REACH_PIXELS)) };
}

/**
 * Where an arrow key leads: along a lane in order of time, or to the bar at the same time on the next lane.
 * @param {Lane[]} lanes
 * @param {{lane: number, bar?: Bar}} cursor
 * @param {string} key
 */
function movedCursor(lanes, cursor, key) {
  const down = Number(key === "ArrowDown") - Number(key === "ArrowUp");
  const lane = Math.min(Math.max(cursor.lane + down, 0), lanes.length - 1);
  const bars = lanes[lane].bars.toSorted((a, b) => a.start - b.start);
  const from = cursor.bar;
  if (!from) return { lane, bar: bars[0] };
  if (down !== 0) return { lane, bar: bars.findLast((bar) => bar.start <= from.start) ?? bars[0] };
  return { lane, bar: bars[bars.indexOf(from) + (key === "ArrowRight" ? 1 : -1)] ?? from };
}

/** @param {string} id @param {string} label */
export function lanePlot(id, label) {
  /** @type {LanesModel} */
  let model = { subject: "", lanes: [], tracks: [], axisTitle: "" };
  let shown = wholeWindow(model);
  /** @type {{lane: number, bar?: Bar}} */
  let cursor = { lane: 0 };
  /** In pixels. @type {{from: number, to: number} | undefined} */
  let drag;
  const layoutNow = () => lanesLayout(model, shown, plane.width());
  const keys = "The arrow keys move from bar to bar, Enter selects, + and - zoom.";
  /** @type {ReturnType<typeof surface>} */
  const plane = surface(
    id,
    `${label}. ${keys}`,
    () => layoutNow().bottom + LANES_AXIS_HEIGHT,
    (context) => {
      const layout = layoutNow();
      paintTimeAxis(context, model.axisTitle, shown, layout);
      paintLanes(context, model, shown, layout, cursor.bar);
      context.fillStyle = colour("accent");
      context.globalAlpha = 0.2;
      if (drag) context.fillRect(drag.from, 0, drag.to - drag.from, layout.bottom);
    },
  );
  const reset = button("Zoom out", () => zoom(wholeWindow(model)), { class: "reset", hidden: true });

  /** @param {Window} wanted */
  function zoom(wanted) {
    const whole = wholeWindow(model);
    const start = Math.min(Math.max(wanted.start, whole.start), whole.end - SHORTEST_ZOOM_MICROS);
    shown = { start, end: Math.max(Math.min(wanted.end, whole.end), start + SHORTEST_ZOOM_MICROS) };
    reset.hidden = shown.start === whole.start && shown.end === whole.end;
    plane.redraw();
  }

  /** @param {number} factor by which the window grows */
  function zoomAroundCursor(factor) {
    const around = cursor.bar ?? shown;
    const middle = (around.start + around.end) / 2;
    const half = (factor * (shown.end - shown.start)) / 2;
    zoom({ start: middle - half, end: middle + half });
  }

  plane.canvas.addEventListener("pointerdown", ({ offsetX, pointerId, button: pressed }) => {
    if (pressed !== 0) return;
    drag = { from: offsetX, to: offsetX };
    plane.canvas.setPointerCapture(pointerId);
  });
  plane.canvas.addEventListener("pointermove", (event) => {
    const { bar } = foundAt(model, layoutNow(), event);
    if (bar && !drag) return plane.tip(bar.describe(), event.offsetX, event.offsetY);
    hideTip();
    if (!drag) return;
    drag.to = event.offsetX;
    plane.redraw();
  });
  plane.canvas.addEventListener("pointercancel", () => {
    drag = undefined;
  });
  plane.canvas.addEventListener("pointerup", (event) => {
    if (!drag) return;
    const { from, to } = drag;
    const layout = layoutNow();
    drag = undefined;
    if (Math.abs(to - from) >= LEAST_DRAG_PIXELS) {
      return zoom({ start: layout.timeAt(Math.min(from, to)), end: layout.timeAt(Math.max(from, to)) });
    }
    const { lane, bar } = foundAt(model, layout, event);
    (bar?.pick ?? lane?.pick)?.();
  });
  plane.canvas.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey) return;
    if (event.key === "Enter") return (cursor.bar?.pick ?? model.lanes[cursor.lane].pick)?.();
    if (["+", "=", "-"].includes(event.key)) return zoomAroundCursor(event.key === "-" ? 2 : 0.5);
    if (!event.key.startsWith("Arrow")) return;
    event.preventDefault();
    cursor = movedCursor(model.lanes, cursor, event.key);
    const { bar, lane } = cursor;
    if (bar && (bar.end < shown.start || bar.start > shown.end)) zoomAroundCursor(1);
    plane.redraw();
    if (bar) plane.tip(bar.describe(), layoutNow().xOf(bar.start), (lane + 1) * layoutNow().laneHeight);
  });
  return {
    root: el("div", { class: "lanes" }, plane.root, reset),
    /** @param {LanesModel} next */
    show(next) {
      const isSame = next.subject === model.subject;
      const lane = Math.min(cursor.lane, next.lanes.length - 1);
      const isCursor = (/** @type {Bar} */ bar) => bar.start === cursor.bar?.start && bar.kind === cursor.bar.kind;
      cursor = isSame ? { lane, bar: next.lanes[lane]?.bars.find(isCursor) } : { lane: 0 };
      model = next;
      zoom(isSame && !reset.hidden ? shown : wholeWindow(model));
    },
  };
}
