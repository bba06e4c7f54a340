// The report's tables, to sort, filter and download.

import { csvOf } from "../csv.js";
import { button, download, el, fill } from "../dom.js";
import { count, counted } from "../format.js";
import { pageData } from "../job.js";
import { emptyNote, remarks, section } from "../section.js";
import { select, selection } from "../selection.js";
import { asker, askForFile, isServed, reasonOf } from "../server.js";
import { selectionTest, sortedRows, tableElement, withoutMarkdown, withWords } from "../table.js";

const ROWS_PER_PAGE = 20;

/**
 * @typedef {object} TableState
 * @property {import("../table.js").Order} [order]
 * @property {string} filter
 * @property {number} page
 * @property {boolean} [isNarrowed] whether it has only the selection's rows, if the user has said so
 */

/** They outlive the view, so that a running job doesn't undo the user's sorting. @type {Map<string, TableState>} */
const tableStates = new Map();

/** @param {string} key */
function stateOf(key) {
  const state = tableStates.get(key) ?? { filter: "", page: 0 };
  tableStates.set(key, state);
  return state;
}

/** @param {Table} table */
function cutTableRemark({ key, rows, total }) {
  if (rows.length === total) return false;
  const whole = isServed()
    ? "A selection looks through all rows."
    : `\`cclscope report INPUT --table ${key} -o ${key}.csv\` writes all.`;
  return `The page has ${count(rows.length)} of ${count(total)} rows: the first ones, the extremes of each measure and those of the ranks with findings. Sorting and filtering see only these. ${whole}`;
}

/** @param {TableState} state @param {number} rows @param {() => void} redraw */
function pager(state, rows, redraw) {
  const first = state.page * ROWS_PER_PAGE;
  const last = Math.min(first + ROWS_PER_PAGE, rows);
  const turn = (/** @type {number} */ by) => () => {
    state.page += by;
    redraw();
  };
  if (rows <= ROWS_PER_PAGE) return [el("span", { id: "row-count" }, counted(rows, "row"))];
  return [
    button("← Previous", turn(-1), { id: "previous-rows", disabled: first === 0 }),
    button("Next →", turn(1), { id: "next-rows", disabled: last === rows }),
    el("span", { id: "row-count" }, `Rows ${count(first + 1)}–${count(last)} of ${count(rows)}`),
  ];
}

/** @param {Table} table @param {Cell[][]} rows @param {HTMLElement} complaints */
function downloadButtons({ key, columns, total }, rows, complaints) {
  const whole = pageData.tables.find((table) => table.key === key)?.total ?? total;
  const fetchAll = () =>
    askForFile("csv", { key }).then(
      (file) => download(`${key}.csv`, file),
      (error) => fill(complaints, emptyNote(reasonOf(error))),
    );
  const name = rows.length < whole ? `${key}-part.csv` : `${key}.csv`;
  return [
    button(`Download ${counted(rows.length, "row")} as CSV`, () => download(name, csvOf(columns, rows)), {
      id: "download",
    }),
    isServed() && rows.length < whole && button(`Download all ${count(whole)}`, fetchAll, { id: "download-all" }),
  ];
}

/** @returns {View} */
export function tablesView() {
  const tables = pageData.tables.filter(({ total }) => total > 0);
  const lacking = pageData.tables.filter(({ total }) => total === 0).map(({ key }) => `\`${key}\``);
  const emptyTables = remarks(lacking.length > 0 && `This input gives no rows for ${lacking.join(", ")}.`);
  if (tables.length === 0)
    return { id: "tables", name: "Tables", root: section("tables", "Tables", [], emptyTables), isEmpty: true };
  const [tabs, about, body, small] = [el("div", { class: "tabs" }), el("p"), el("div", { class: "scroll" }), el("div")];
  const [actions, pages] = [el("span", { class: "controls" }), el("div", { class: "controls" })];
  const filter = el("input", { id: "filter", type: "search", placeholder: "words that a row must have" });
  const narrowing = el("input", { id: "narrow", type: "checkbox" });
  const narrowingLabel = el("label", {}, narrowing, "Only the selection's rows");
  const current = () =>
    tables.find(({ key }) => key === selection.table) ?? tables.find(({ key }) => key === "performance") ?? tables[0];

  /** @param {Table} table */
  function show(table) {
    const state = stateOf(table.key);
    const isSelected = narrowing.checked ? selectionTest(table.columns) : null;
    const rows = sortedRows(
      withWords(table.columns, isSelected ? table.rows.filter(isSelected) : table.rows, state.filter),
      state.order,
    );
    state.page = Math.min(state.page, Math.max(Math.ceil(rows.length / ROWS_PER_PAGE) - 1, 0));
    const onPage = rows.slice(state.page * ROWS_PER_PAGE, (state.page + 1) * ROWS_PER_PAGE);
    const sortBy = (/** @type {import("../table.js").Order} */ order) => change({ order });
    fill(body, tableElement(table, onPage, state.order, sortBy));
    fill(pages, ...pager(state, rows.length, update));
    fill(actions, ...downloadButtons(table, rows, small));
    fill(small, remarks(cutTableRemark(table)));
  }
  const asked = asker("rows", show, (reason) => fill(small, emptyNote(reason)));

  /** @param {Partial<TableState>} changes */
  function change(changes) {
    Object.assign(stateOf(current().key), { page: 0, ...changes });
    update();
  }
  function update() {
    const table = current();
    const state = stateOf(table.key);
    const tab = (/** @type {Table} */ { key, title, total }) => {
      const attributes = {
        id: `table-${key}`,
        "aria-pressed": String(key === table.key),
        "data-tip": `${title}\n${counted(total, "row")}`,
      };
      return button(key.replaceAll("_", " "), () => select({ table: key }), attributes);
    };
    fill(tabs, ...tables.map(tab));
    fill(about, el("b", {}, `${table.title}. `), withoutMarkdown(table.description));
    filter.value = state.filter;
    narrowingLabel.hidden = selectionTest(table.columns) === null;
    narrowing.checked = !narrowingLabel.hidden && (state.isNarrowed ?? table.total > ROWS_PER_PAGE);
    asked.forget();
    const { rank, step, comm } = selection;
    if (isServed() && narrowing.checked && table.rows.length < table.total)
      asked.ask({ key: table.key, filter: { rank, step, comm } });
    else show(table);
  }
  filter.addEventListener("input", () => change({ filter: filter.value }));
  narrowing.addEventListener("change", () => change({ isNarrowed: narrowing.checked }));
  const controls = el("div", { class: "controls" }, el("label", {}, "Filter", filter), narrowingLabel, actions);
  const introduction = ["A heading explains its column, and sorts by it. A dash is unknown."];
  const root = section("tables", "Tables", introduction, tabs, about, controls, body, pages, small, emptyTables);
  return { id: "tables", name: "Tables", root, update };
}
