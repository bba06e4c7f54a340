// What a change would gain: those that the report has tried, and with a server the user's own.

import { barList } from "../bars.js";
import { el, fill, prose } from "../dom.js";
import { duration, hasRank, percent, rankWords, signedPercent } from "../format.js";
import { report, rowsOf, stepNoun } from "../job.js";
import { emptyView, RECORD, rankButton, remarks, section } from "../section.js";
import { selection } from "../selection.js";
import { ask, isServed, reasonOf } from "../server.js";
import { term } from "../terms.js";

/** The table has the others. */
const MOST_SHOWN_CHANGES = 8;
const MOST_SUGGESTIONS = 30;

/** The form outlives its view, so that a running job doesn't take the user's question away. */
let ownQuestion = /** @type {ReturnType<typeof questionForm> | undefined} */ (undefined);

/** @param {number} measured */
function triedChanges(measured) {
  const tried = rowsOf("what_if").slice(0, MOST_SHOWN_CHANGES);
  const rows = tried.map(({ change, ranks, step_us, gain_pct }, index) => ({
    label: change.includes("=") ? `Fix ${change.replace("=", " ")}` : `Fix: ${change.replaceAll("_", " ")}`,
    bars: [{ kind: "compute", share: step_us / measured }],
    value: `${duration(step_us)}${gain_pct === null ? "" : ` · ${signedPercent(-gain_pct)}`}`,
    detail: ranks === "" ? "all ranks" : rankButton(Number.parseInt(ranks, 10), `change-${index}`, rankWords(ranks)),
    isSelected: hasRank(ranks, selection.rank ?? -1),
  }));
  return barList([{ label: "As measured", bars: [{ kind: "other", share: 1 }], value: duration(measured) }, ...rows]);
}

function suggestions() {
  const { rank, comm } = selection;
  const fixes = [rank !== undefined && `rank=${rank}`, comm !== undefined && `comm=${comm}`, "all"];
  const tried = rowsOf("what_if").flatMap(({ change }) => (change.includes("=") ? change : []));
  const names = [
    "compute",
    "host",
    "transfer",
    ...rowsOf("performance").map(({ op }) => op),
    ...rowsOf("spans").map(({ name }) => name),
  ];
  const options = (/** @type {(string | false)[]} */ values) =>
    [...new Set(values)].slice(0, MOST_SUGGESTIONS).map((value) => value && el("option", { value }));
  return [
    el("datalist", { id: "fixes" }, ...options([...fixes, ...tried])),
    el("datalist", { id: "scales" }, ...options(names.map((name) => `${name}=0.5`))),
  ];
}

function questionForm() {
  const fix = el("input", { id: "fix", list: "fixes", placeholder: "rank=2; host=H; stage=3; comm=C" });
  const scale = el("input", { id: "scale", list: "scales", placeholder: "all_reduce=0.5; compute=0.9" });
  const answer = el("p", { id: "answer", role: "status" });
  const submit = el("button", { class: "primary" }, "Replay");
  const fields = [el("label", {}, "Fix", fix), el("label", {}, "Scale", scale), submit];
  const form = el("form", { class: "controls question" }, ...fields);
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const [fixes, scales] = [fix, scale].map(({ value }) =>
      value
        .split(";")
        .map((each) => each.trim())
        .filter(Boolean),
    );
    answer.className = "";
    if (fixes.length + scales.length === 0) return fill(answer, "Give something to fix or to scale.");
    fill(answer, "Replaying…");
    try {
      const [first, ...rest] = (await ask("what-if", { fixes, scales })).text.split("\n");
      fill(answer, el("b", {}, first), " ", ...prose(rest.join(" ")));
    } catch (error) {
      answer.className = "refusal";
      fill(answer, reasonOf(error));
    }
  });
  return el("div", {}, el("h3", {}, "Your own change"), form, answer);
}

/** @returns {View} */
export function whatIfView() {
  const name = "What a fix would gain";
  const { measured_step_us, ideal_step_us, error_pct } = report.replay;
  if (measured_step_us === null) {
    return emptyView(
      "gains",
      name,
      `A replay needs each operation's start and end on all ranks. ${RECORD} records them.`,
    );
  }
  const error = percent(error_pct ?? 0);
  if (ideal_step_us === null) {
    const advice = `The replay misses the measured step by ${error}, so its estimates are withheld. ${RECORD} records all ranks with aligned clocks.`;
    return emptyView("gains", name, advice);
  }
  if (isServed()) ownQuestion ??= questionForm();
  const body = el("div");
  const small = remarks(
    `Without a change, the replay is off by ${error}. A gain is a finding only if it is well above the noise between steps.`,
    !isServed() && "To try a change of your own, use `cclscope view` or `cclscope what-if`.",
  );
  const introduction = [
    `The mean ${stepNoun()} in a `,
    term("replay"),
    " that gives one thing the durations of its ",
    term("peers"),
    ".",
  ];
  const update = () => fill(body, triedChanges(measured_step_us), ...(isServed() ? suggestions() : []));
  return { id: "gains", name, root: section("gains", name, introduction, body, small, ownQuestion), update };
}
