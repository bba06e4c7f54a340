// The bar that shows the selected rank, step and communicator, and lets the user type them.

import { button, el } from "./dom.js";
import { commLabel, rowsOf, stepNoun, whereIs } from "./job.js";
import { select, selection } from "./selection.js";

/** A browser opens a longer list slowly. The tables lead to the other communicators. */
const MOST_LISTED_COMMS = 500;

/** @param {"rank" | "step"} key */
function numberField(key) {
  const field = el("input", { id: `chosen-${key}`, type: "number", min: 0, placeholder: "all" });
  field.addEventListener("change", () =>
    select({ [key]: /^\d+$/.test(field.value) ? Number(field.value) : undefined }),
  );
  return field;
}

export function selectionBar() {
  const rank = numberField("rank");
  const step = numberField("step");
  const names = rowsOf("communicators").map((row) => row.comm);
  const option = (/** @type {string} */ name) => el("option", { value: name }, commLabel(name));
  const listed = new Set(names.slice(0, MOST_LISTED_COMMS));
  const comm = el("select", { id: "chosen-comm" }, el("option", { value: "" }, "all"), ...[...listed].map(option));
  comm.addEventListener("change", () => select({ comm: comm.value || undefined, op: undefined }));
  const nothing = { rank: undefined, step: undefined, comm: undefined, op: undefined };
  const clear = button("Clear", () => select(nothing), { id: "clear" });
  const place = el("span", { class: "place" });
  return {
    children: [
      el("label", {}, "Rank", rank),
      el("label", {}, stepNoun() === "step" ? "Step" : "Slice", step),
      el("label", {}, "Communicator", comm),
      clear,
      place,
    ],
    update() {
      rank.value = String(selection.rank ?? "");
      step.value = String(selection.step ?? "");
      if (selection.comm !== undefined && !listed.has(selection.comm)) {
        listed.add(selection.comm);
        comm.append(option(selection.comm));
      }
      comm.value = selection.comm ?? "";
      clear.hidden = [selection.rank, selection.step, selection.comm, selection.op].every((each) => each === undefined);
      const where = selection.rank === undefined ? "" : whereIs(selection.rank);
      place.replaceChildren(el("span", {}, where && `Rank ${selection.rank}: ${where}`));
    },
  };
}
