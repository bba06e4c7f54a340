// What the user has chosen. All views share it, and the page's address keeps it.

/**
 * @typedef {object} Chosen
 * @property {number} [rank]
 * @property {number} [step]
 * @property {string} [comm]
 * @property {string} [op] an operation's key
 * @property {string} [at] the section to show
 * @property {string} [table]
 * @property {string} [heat] what the heat map shows
 * @property {string} [group] how it groups the ranks
 * @property {string} [matrix] what the matrix shows
 */

const NUMBER_KEYS = /** @type {const} */ (["rank", "step"]);
const TEXT_KEYS = /** @type {const} */ (["comm", "op", "at", "table", "heat", "group", "matrix"]);

/** @type {Chosen} */
export let selection = parsedAddress(location.hash);
let announceSelection = () => {};

/** A bare word, as in `#limits`, names a section. @param {string} hash */
function parsedAddress(hash) {
  const fields = new URLSearchParams(/^#\w+$/.test(hash) ? `at=${hash.slice(1)}` : hash.slice(1));
  /** @type {Chosen} */
  const chosen = {};
  for (const key of NUMBER_KEYS) {
    if (/^\d+$/.test(fields.get(key) ?? "")) chosen[key] = Number(fields.get(key));
  }
  for (const key of TEXT_KEYS) {
    if (fields.get(key)) chosen[key] = fields.get(key) ?? undefined;
  }
  return chosen;
}

/** Scrolls to the section that the address names. */
export function showSection() {
  const section = document.getElementById(selection.at ?? "");
  section?.scrollIntoView();
  section?.focus({ preventScroll: true });
}

/** An undefined value clears its part. With `at`, the page scrolls there. @param {Chosen} changes */
export function select(changes) {
  const inFocus = document.activeElement?.closest("section")?.id;
  selection = { ...selection, at: inFocus ?? selection.at, ...changes };
  const known = Object.entries(selection).filter(([, value]) => value !== undefined);
  const hash = `#${new URLSearchParams(known.map(([key, value]) => [key, String(value)]))}`;
  if (hash !== location.hash) history.pushState(null, "", hash);
  announceSelection();
  if (changes.at) showSection();
}

/** Follows the page's own links, and the browser's history. @param {() => void} listener */
export function followSelection(listener) {
  announceSelection = listener;
  addEventListener("popstate", () => {
    selection = parsedAddress(location.hash);
    listener();
  });
  document.addEventListener("click", (event) => {
    const link = event.target instanceof Element ? event.target.closest("a[href^='#']") : null;
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    // An earlier choice must not hide a finding's evidence.
    if (link.classList.contains("evidence")) selection = {};
    select(parsedAddress(link.getAttribute("href") ?? ""));
  });
}
