// Figures with their units, and names from the input as they are shown.

const THREE_DIGITS = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });
const WHOLE_NUMBER = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const SIZE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
/** A size that would be rounded to 1,024 of a unit takes the next one. */
const NEARLY_WHOLE = 1.001;
/** A longer list of ranks is cut after so many runs. */
const MOST_SHOWN_RUNS = 6;
/** @type {Record<string, string>} */
const SHORT_ESCAPES = { "\n": "\\n", "\r": "\\r", "\t": "\\t" };

/** With three significant digits. @param {number} value */
export function decimal(value) {
  return Math.abs(value) >= 100 ? count(value) : THREE_DIGITS.format(value);
}

/** @param {number} value */
export function count(value) {
  return WHOLE_NUMBER.format(value);
}

/** @param {number} value @param {string} noun */
export function counted(value, noun) {
  return `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
}

/** The unit that suits a duration, and its length in microseconds. @param {number} micros */
function timeUnit(micros) {
  if (Math.abs(micros) >= 1e6) return { name: "s", micros: 1e6 };
  return Math.abs(micros) >= 1e3 ? { name: "ms", micros: 1e3 } : { name: "µs", micros: 1 };
}

/** @param {number | null} micros */
export function duration(micros) {
  if (micros === null) return "unknown";
  const unit = timeUnit(micros);
  return `${decimal(micros / unit.micros)} ${unit.name}`;
}

/** The labels of an axis of time: in one unit, and with the digits that tell them apart. @param {number[]} ticks */
export function timeLabels(ticks) {
  const unit = timeUnit(Math.max(...ticks.map(Math.abs)));
  return ticks.map((tick) => `${Number((tick / unit.micros).toPrecision(10))} ${unit.name}`);
}

/** A point in time, with enough digits to tell it from its neighbours. @param {number} micros */
export function instant(micros) {
  return `${(micros / 1e6).toFixed(6)} s`;
}

/** @param {number} bytes */
export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1) * NEARLY_WHOLE) / 10), SIZE_UNITS.length - 1);
  return `${decimal(bytes / 1024 ** power)} ${SIZE_UNITS[power]}`;
}

/** @param {number} gbps */
export function rate(gbps) {
  if (gbps === 0 || gbps >= 0.1) return `${decimal(gbps)} GB/s`;
  return gbps >= 1e-4 ? `${decimal(gbps * 1e3)} MB/s` : `${decimal(gbps * 1e6)} kB/s`;
}

/** A change with its sign. @param {number} value in percent */
export function signedPercent(value) {
  const text = percent(Math.abs(value));
  return Number.parseFloat(text) === 0 ? "±0%" : `${value < 0 ? "−" : "+"}${text}`;
}

/** @param {number} value from 0 to 100 */
export function percent(value) {
  return `${value.toFixed(Math.abs(value) < 9.95 && value !== 0 ? 1 : 0)}%`;
}

/** Such as `all_reduce of 4 MiB`. @param {string} op @param {number | null} bytes */
export function workload(op, bytes) {
  return bytes === null ? op : `${op} of ${size(bytes)}`;
}

/** @param {Runs} runs */
export function ranksIn(runs) {
  const ranks = [];
  for (const run of runs === "" ? [] : runs.split(",")) {
    const [first, last = first] = run.split("-").map(Number);
    for (let rank = first; rank <= last; rank++) ranks.push(rank);
  }
  return ranks;
}

/** @param {Runs} runs @param {number} rank */
export function hasRank(runs, rank) {
  if (runs === "") return false;
  return runs.split(",").some((run) => {
    const [first, last = first] = run.split("-").map(Number);
    return first <= rank && rank <= last;
  });
}

/** @param {Runs} runs */
export function rankList(runs) {
  const all = runs.replaceAll("-", "–").split(",");
  if (all.length <= MOST_SHOWN_RUNS) return all.join(", ");
  return `${all.slice(0, MOST_SHOWN_RUNS).join(", ")} and more, ${count(ranksIn(runs).length)} in all`;
}

/** Such as `rank 2` or `ranks 0–3`. @param {Runs} runs */
export function rankWords(runs) {
  return `${/[-,]/.test(runs) ? "ranks" : "rank"} ${rankList(runs)}`;
}

/** @param {string} noun @param {number} first @param {number} last */
export function range(noun, first, last) {
  return first === last ? `${noun} ${first}` : `${noun}s ${first}–${last}`;
}

/**
 * Escapes what could start a line or turn the text around it backwards, as the terminal's report does.
 * @param {string} text
 */
export function oneLine(text) {
  return text.replace(
    /[\p{Cc}\u2028-\u202e\u2066-\u2069]/gu,
    (character) => SHORT_ESCAPES[character] ?? `\\u{${character.charCodeAt(0).toString(16)}}`,
  );
}

/** @param {number[]} values */
export function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}

/** Unlike `Math.max`, it takes a list of any length. @param {number[]} values */
export function largest(values) {
  return values.reduce((most, value) => Math.max(most, value), Number.NEGATIVE_INFINITY);
}

/** @param {number[]} values */
export function smallest(values) {
  return values.reduce((least, value) => Math.min(least, value), Number.POSITIVE_INFINITY);
}

/** @template T, K @param {Iterable<T>} items @param {(item: T) => K} keyOf */
export function grouped(items, keyOf) {
  /** @type {Map<K, T[]>} */
  const groups = new Map();
  for (const item of items) {
    const group = groups.get(keyOf(item));
    if (group) group.push(item);
    else groups.set(keyOf(item), [item]);
  }
  return groups;
}

/** At most so many runs of neighbours, of equal length. @template T @param {T[]} items @param {number} most */
export function bands(items, most) {
  const length = Math.ceil(items.length / most);
  return Array.from({ length: Math.ceil(items.length / length) }, (_, band) =>
    items.slice(band * length, (band + 1) * length),
  );
}
