// Reads the heat map's cells, as src/analysis/plots/heat.rs writes them.

const HEAT_DIGITS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
const LEVELS_PER_DOUBLING = 96;

/** @type {WeakMap<HeatMap, Record<string, Float32Array>>} */
const decodedMaps = new WeakMap();

/** For each rank, a cell for each column: microseconds, or NaN if unknown. @param {HeatMap} map */
export function heatCells(map, /** @type {"delay" | "wait"} */ measure) {
  const known = decodedMaps.get(map) ?? {};
  decodedMaps.set(map, known);
  known[measure] ??= decodedCells(map[measure]);
  return known[measure];
}

/** @param {string} text */
function decodedCells(text) {
  const digits = new Uint8Array(128);
  for (const [value, digit] of [...HEAT_DIGITS].entries()) digits[digit.charCodeAt(0)] = value;
  const micros = Float32Array.from(
    { length: HEAT_DIGITS.length ** 2 },
    (_, level) => 2 ** ((level - 1) / LEVELS_PER_DOUBLING) / 1e3,
  );
  micros.set([Number.NaN, 0]);
  const cells = new Float32Array(text.length / 2);
  for (let at = 0; at < cells.length; at++) {
    cells[at] = micros[digits[text.charCodeAt(2 * at)] * HEAT_DIGITS.length + digits[text.charCodeAt(2 * at + 1)]];
  }
  return cells;
}
