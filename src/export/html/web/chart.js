// A chart of lines and points, drawn by uPlot, with the page's colours, tips and keys.

import { el, hideTip, showTip } from "./dom.js";
import { onWidth } from "./surface.js";
import { colour, PLOT_FONT } from "./theme.js";

const CHART_HEIGHT = 230;

/**
 * @typedef {import("uplot")} Plot
 * @typedef {object} ChartModel
 * @property {number[]} x
 * @property {{values: (number | null)[], style: import("uplot").Series}[]} series
 * @property {import("uplot").Axis} xAxis
 * @property {import("uplot").Axis} yAxis
 * @property {number} xMargin what the axis has beyond the first and the last point
 * @property {number} top the end of the y axis
 * @property {(index: number) => string[]} describe
 * @property {(index: number) => void} [pick]
 * @property {(plot: Plot) => void} [decorate] draws below the series
 */

/** @param {import("uplot").Axis} axis @returns {import("uplot").Axis} */
function themedAxis(axis) {
  const lines = { stroke: colour("line"), width: 1 };
  return { stroke: colour("muted"), font: PLOT_FONT, labelFont: PLOT_FONT, grid: lines, ticks: lines, ...axis };
}

/** @param {ChartModel} model @param {number} width @returns {import("uplot").Options} */
function chartOptions(model, width) {
  // uPlot would stretch the axis of a single point down to 0.
  const lone = model.x.length === 1 ? model.x[0] : undefined;
  return {
    width,
    height: CHART_HEIGHT,
    legend: { show: false },
    cursor: { y: false, points: { size: 9 }, drag: { dist: 6 } },
    scales: {
      x: { time: false, range: (_, least, most) => [(lone ?? least) - model.xMargin, (lone ?? most) + model.xMargin] },
      y: { range: [0, model.top] },
    },
    axes: [themedAxis({ size: 32, labelSize: 18, ...model.xAxis }), themedAxis({ size: 74, ...model.yAxis })],
    series: [{}, ...model.series.map(({ style }) => style)],
    hooks: {
      drawAxes: [(plot) => model.decorate?.(plot)],
      setCursor: [
        ({ cursor, over }) => {
          if (typeof cursor.idx !== "number") return;
          const box = over.getBoundingClientRect();
          showTip(model.describe(cursor.idx), box.left + (cursor.left ?? 0), box.top + (cursor.top ?? 0));
        },
      ],
    },
  };
}

/** @param {string} id @param {string} label */
export function chart(id, label) {
  const keys = "The arrow keys move from point to point, and Enter selects.";
  const root = el("div", { id, class: "chart", tabindex: 0, role: "application", "aria-label": `${label}. ${keys}` });
  root.style.height = `${CHART_HEIGHT}px`;
  /** @type {ChartModel | undefined} */
  let model;
  /** @type {Plot | undefined} */
  let plot;
  let width = 0;
  let focused = -1;

  function build() {
    plot?.destroy();
    if (!model || width === 0) return;
    plot = new uPlot(chartOptions(model, width), [model.x, ...model.series.map(({ values }) => values)], root);
    plot.over.addEventListener("click", () => typeof plot?.cursor.idx === "number" && model?.pick?.(plot.cursor.idx));
  }

  root.addEventListener("keydown", (event) => {
    if (!model || !plot) return;
    const last = model.x.length - 1;
    const moves = { ArrowLeft: focused - 1, ArrowRight: focused + 1, Home: 0, End: last };
    if (event.key === "Enter" && focused >= 0) return model.pick?.(Math.min(focused, last));
    if (!(event.key in moves)) return;
    event.preventDefault();
    focused = Math.min(Math.max(moves[/** @type {keyof typeof moves} */ (event.key)], 0), last);
    plot.setCursor({ left: plot.valToPos(model.x[focused], "x"), top: CHART_HEIGHT / 3 });
  });
  root.addEventListener("mouseleave", hideTip);
  root.addEventListener("blur", hideTip);
  root.addEventListener("discard", () => plot?.destroy());
  onWidth(root, (now) => {
    width = now;
    build();
  });
  return {
    root,
    /** @param {ChartModel} next */
    show(next) {
      const zoom = model?.x === next.x && plot ? { min: plot.scales.x.min, max: plot.scales.x.max } : null;
      model = next;
      build();
      if (zoom?.min !== undefined && zoom.max !== undefined) {
        plot?.setScale("x", { min: zoom.min + next.xMargin, max: zoom.max - next.xMargin });
      }
    },
  };
}

/**
 * Writes at a point of the data, if that is in view.
 * @param {Plot} plot
 * @param {{x: number, y: number}} point
 * @param {string} text
 * @param {string} ink
 * @param {CanvasTextAlign} align
 */
export function paintAt(plot, { x, y }, text, ink, align = "center") {
  const { ctx, scales } = plot;
  if (x < (scales.x.min ?? x) || x > (scales.x.max ?? x)) return;
  ctx.save();
  ctx.translate(plot.valToPos(x, "x", true), plot.valToPos(y, "y", true));
  ctx.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(ctx, { font: PLOT_FONT, fillStyle: ink, textAlign: align, textBaseline: "middle" });
  ctx.fillText(text, 0, 0);
  ctx.restore();
}

/** uPlot listens to the window, and so outlives its element. @param {Element} parent */
export function discardCharts(parent) {
  for (const each of parent.querySelectorAll(".chart")) each.dispatchEvent(new Event("discard"));
}
