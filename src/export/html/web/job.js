// The data that the page carries, and look-ups in it.

import { byId } from "./dom.js";
import { ranksIn } from "./format.js";

/** A finding about more ranks than these singles out none. */
const MOST_FLAGGED_RANKS = 256;
/** The ranks of these findings wait for others, or take turns. */
const BLAMELESS_KINDS = ["hang", "jitter", "exposed_comm", "small_messages", "below_expected"];

/** @type {ReportData | DiffData} */
export let pageData;
/** The same, for the views of a report. @type {ReportData} */
export let report;
/** @type {Map<number, number>} */
let rankPlaces = new Map();
/** The ranks that a finding names. @type {Set<number>} */
export let flaggedRanks = new Set();
/** @type {Map<string, Rows["communicators"]>} */
let knownComms = new Map();
/** @type {WeakMap<Table, unknown[]>} */
const knownRecords = new WeakMap();

/** @param {Document} page */
export function loadData(page) {
  pageData = JSON.parse(byId("data", page).textContent ?? "");
  if (pageData.page !== "report") return;
  report = pageData;
  rankPlaces = new Map(report.ranks.numbers.map((rank, place) => [rank, place]));
  const named = report.findings
    .filter(({ kind }) => !BLAMELESS_KINDS.includes(kind))
    .map(({ ranks }) => ranksIn(ranks));
  const few = named.filter((ranks) => ranks.length <= MOST_FLAGGED_RANKS && ranks.length < rankPlaces.size);
  flaggedRanks = new Set(few.flat());
  knownComms = new Map(rowsOf("communicators").map((row) => [row.comm, row]));
}

/** @param {string} key */
export function tableOf(key) {
  return pageData.tables.find((table) => table.key === key);
}

/** A table's rows as objects. @template {keyof Rows} Key @param {Key} key @returns {Rows[Key][]} */
export function rowsOf(key, table = tableOf(key)) {
  if (!table) return [];
  if (!knownRecords.has(table)) {
    const named = table.rows.map((row) => Object.fromEntries(table.columns.map(({ name }, at) => [name, row[at]])));
    knownRecords.set(table, named);
  }
  return /** @type {Rows[Key][]} */ (knownRecords.get(table));
}

/** A rank's index among the job's. @param {number | undefined} rank */
export function placeOfRank(rank) {
  return rank === undefined ? undefined : rankPlaces.get(rank);
}

/** Such as `node-a, GPU 2: H100, tp 0`. @param {number} rank */
export function whereIs(rank) {
  const place = placeOfRank(rank);
  if (place === undefined) return "not in the input";
  const own = report.ranks.groupings.filter(({ name }) => !name.endsWith(" group"));
  return own.flatMap(({ labels, groups }) => labels[groups[place] ?? -1] ?? []).join(", ");
}

/** A communicator's name with its role. A long id keeps its two ends. @param {string} comm */
export function commLabel(comm) {
  const role = knownComms.get(comm)?.role;
  const name = /^0x[0-9a-f]{12,}$/.test(comm) ? `${comm.slice(0, 6)}…${comm.slice(-4)}` : comm;
  return role ? `${name} (${role})` : name;
}

/** The members of a communicator, as far as the page has them. @param {string | undefined} comm */
export function membersOf(comm) {
  return new Set(ranksIn(knownComms.get(comm ?? "")?.ranks ?? ""));
}

/** The parts of an operation's key. A transfer's `kind` is its two ranks. @param {string} key */
export function parsedKey(key) {
  const parts = key.split("/");
  const [kind, seq] = parts.splice(-2);
  const ends = /^([\d?]+)-([\d?]+)$/.exec(kind);
  return { comm: parts.join("/"), seq: Number(seq), name: ends ? `send from ${ends[1]} to ${ends[2]}` : kind };
}

/** What the job's steps are called. */
export function stepNoun() {
  return report.replay.steps_from === "slices" ? "slice" : "step";
}
