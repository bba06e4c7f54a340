// A hang: the chain of waits from its root outwards, and the ranks' last calls.

import { el, fill } from "../dom.js";
import { counted, duration, grouped, hasRank, instant, ranksIn, rankWords, workload } from "../format.js";
import { commLabel, report, rowsOf, whereIs } from "../job.js";
import { cutRemark, emptyNote, emptyView, rankButton, remarks, section } from "../section.js";
import { selection } from "../selection.js";
import { asker, isServed } from "../server.js";

/** The tables have the others. */
const MOST_CHAIN_LINKS = 8;
/** The ranks at fault and their peers come first. Others fill the row. */
const CALL_LISTS = { least: 3, most: 6 };
/** @type {Record<string, string>} */
const CALL_STATES = { done: "✓ done", pending: "■ not ended", called: "→ called" };

/** The hangs that wait for the root come first, then those that wait for their ranks, and so on. */
function chainOfWaits() {
  const chain = [];
  let rest = rowsOf("hangs");
  let awaited = new Set(ranksIn(report.stalled_ranks));
  while (rest.length > 0 && chain.length < MOST_CHAIN_LINKS) {
    const isNext = (/** @type {Rows["hangs"]} */ hang) => ranksIn(hang.missing_ranks).some((rank) => awaited.has(rank));
    const found = rest.filter(isNext);
    const next = new Set(found.length > 0 ? found : [rest.find((hang) => hang.missing_ranks === "") ?? rest[0]]);
    chain.push(...next);
    rest = rest.filter((hang) => !next.has(hang));
    awaited = new Set([...next].flatMap((hang) => ranksIn(hang.waiting_ranks)));
  }
  return [...chain, ...rest];
}

/** @param {Runs} runs @param {string} id @param {string} remark */
function rankBox(runs, id, remark, isRoot = false) {
  const first = Number.parseInt(runs, 10);
  const words = `${isRoot ? "▲ " : ""}${rankWords(runs)}`;
  return el("div", { class: isRoot ? "box root" : "box" }, rankButton(first, id, words), el("small", {}, remark));
}

/** Whom a hang waits for. @param {Rows["hangs"]} hang @param {string} id */
function awaitedBox({ missing_ranks, absent_ranks, stuck_in }, id) {
  if (missing_ranks !== "") {
    const isRoot = ranksIn(report.stalled_ranks).some((rank) => hasRank(missing_ranks, rank));
    const absent = absent_ranks && `; ${rankWords(absent_ranks)} not in the input`;
    return rankBox(missing_ranks, id, `never came${isRoot ? ": the root of the hang" : ""}${absent}`, isRoot);
  }
  if (absent_ranks !== "") return rankBox(absent_ranks, id, "not in the input");
  return el("div", { class: "box" }, "All ranks in the input came", el("small", {}, stuck_in));
}

/** @param {Rows["hangs"]} hang @param {number} index */
function chainLink(hang, index) {
  const operation = `${hang.op}${hang.seq === null ? "" : ` ${hang.seq}`}`;
  const arrow = el(
    "div",
    { class: "arrow" },
    el("span", {}, "in ", el("b", {}, operation), hang.comm !== null && ` of ${commLabel(hang.comm)}`),
    el("small", {}, hang.missing_ranks !== "" && hang.stuck_in),
  );
  const waited = hang.waited_us === null ? "waiting" : `waiting for ${duration(hang.waited_us)}`;
  const waiting = rankBox(hang.waiting_ranks, `waiting-${index}`, waited);
  return el(
    "li",
    { class: isChosenHang(hang) ? "selected" : null },
    waiting,
    arrow,
    awaitedBox(hang, `awaited-${index}`),
  );
}

/** @param {Rows["hangs"]} hang */
function isChosenHang({ comm, waiting_ranks, missing_ranks }) {
  const rank = selection.rank ?? -1;
  return comm === selection.comm || hasRank(waiting_ranks, rank) || hasRank(missing_ranks, rank);
}

function disagreements() {
  const items = rowsOf("mismatches")
    .slice(0, MOST_CHAIN_LINKS)
    .map(({ comm, seq, call, ranks }, index) => {
      const who = rankButton(Number.parseInt(ranks, 10), `mismatch-${index}`, rankWords(ranks));
      return el("li", {}, `As operation ${seq} of ${commLabel(comm)}, `, who, " called ", el("b", {}, call));
    });
  return items.length > 0 ? [el("h3", {}, "Ranks that disagree"), el("ul", {}, ...items)] : [];
}

/** @param {Rows["last_calls"]} call */
function callItem({ op, seq, bytes, dtype, peer, comm, state, called_us, called_from }) {
  if (op === null) return el("li", {}, "The input has no call of this rank.");
  const facts = [
    comm && commLabel(comm),
    dtype,
    peer !== null && `peer ${peer}`,
    called_us !== null && `at ${instant(called_us)}`,
  ];
  return el(
    "li",
    { class: state },
    el("span", {}, seq !== null && `#${seq} `, el("b", {}, workload(op, bytes))),
    el("span", { class: "state" }, CALL_STATES[state] ?? state),
    el("small", {}, facts.filter(Boolean).join(" · ")),
    called_from && el("small", {}, called_from),
  );
}

/** @param {Rows["last_calls"][]} calls those of one rank */
function callList(calls) {
  const { rank, role, open_spans } = calls[calls.length - 1];
  return el(
    "div",
    { class: rank === selection.rank ? "calls selected" : "calls" },
    el(
      "h4",
      {},
      rankButton(rank, `calls-${rank}`),
      role === "culprit" && el("span", { class: "badge grave" }, "▲ at fault"),
    ),
    el("small", {}, whereIs(rank)),
    el("ol", {}, ...calls.map(callItem)),
    open_spans && el("small", {}, `It was in ${open_spans} at the end.`),
  );
}

function lastCalls() {
  const root = el("div");
  const ofFindings = grouped(rowsOf("last_calls"), ({ rank }) => rank);
  const others = [...grouped(report.last_calls, ({ rank }) => rank)].filter(([rank]) => !ofFindings.has(rank));
  const known = new Map([...ofFindings, ...others]);
  const first = [...known.values()].slice(0, Math.min(Math.max(ofFindings.size, CALL_LISTS.least), CALL_LISTS.most));
  const more = report.ranks.numbers.length > first.length && "Select another rank to see its calls.";
  const show = (/** @type {Rows["last_calls"][][]} */ lists, /** @type {Child} */ note) =>
    fill(root, el("div", { class: "call-lists" }, ...lists.map(callList)), note);
  const asked = asker(
    "calls",
    (/** @type {Rows["last_calls"][]} */ calls) => show([calls, ...first], null),
    (reason) => show(first, emptyNote(reason)),
  );
  function update() {
    const { rank } = selection;
    const own = known.get(rank ?? -1);
    asked.forget();
    if (rank === undefined || (own && first.includes(own))) show(first, remarks(more));
    else if (own) show([own, ...first], null);
    else if (isServed()) asked.ask({ rank });
    else
      show(first, emptyNote(`This file lacks the calls of rank ${rank}. \`cclscope view\` has those of every rank.`));
  }
  return { root, update };
}

/** @returns {View} */
export function hangView() {
  if (rowsOf("hangs").length + rowsOf("mismatches").length + rowsOf("last_calls").length === 0) {
    const unchecked = report.unchecked_hangs.join(" ");
    const advice =
      "No operation in this input hangs. For a job that is stuck, give its capture or its Flight Recorder dumps.";
    return emptyView("hang", "Hangs", unchecked ? `Not checked: ${unchecked}` : advice);
  }
  const chain = chainOfWaits();
  const links = el("div");
  const calls = lastCalls();
  function update() {
    const chosen = chain.slice(MOST_CHAIN_LINKS).filter(isChosenHang).slice(0, MOST_CHAIN_LINKS);
    const shown = [...chain.slice(0, MOST_CHAIN_LINKS), ...chosen];
    const hidden = chain.length - shown.length;
    const rest = hidden > 0 && `The table \`hangs\` has ${counted(hidden, "more wait")}. Select a rank to see its own.`;
    fill(
      links,
      el("ol", { class: "chain" }, ...shown.map(chainLink)),
      remarks(rest, cutRemark("hangs")),
      ...disagreements(),
    );
    calls.update();
  }
  const introduction = ["Who waits in which operation, and for whom. The waits nearest to the root come first."];
  const root = section("hang", "The hang", introduction, links, el("h3", {}, "Each rank's last calls"), calls.root);
  return { id: "hang", name: "The hang", root, update };
}
