// One collective inside its kernels: its critical path, and each channel's waits, copies and transfers.

import { stack } from "../bars.js";
import { button, el, fill } from "../dom.js";
import { count, duration, grouped, size } from "../format.js";
import { flaggedRanks, report, rowsOf } from "../job.js";
import { lanePlot } from "../lanes.js";
import { emptyNote, legend, remarks } from "../section.js";
import { select, selection } from "../selection.js";
import { asker, isServed } from "../server.js";
import { term } from "../terms.js";

const MOST_CHANNEL_LANES = 40;
/** The parts of a collective's path, with the names of their colours. */
const INNER_KINDS = /** @type {const} */ ([
  { part: "late", kind: "late", name: "until a late rank came" },
  { part: "wait", kind: "waiting", name: "waiting for a peer" },
  { part: "copy", kind: "compute", name: "copying and reducing" },
  { part: "network", kind: "transfer", name: "network" },
  { part: "proxy", kind: "host", name: "proxy" },
  { part: "other", kind: "other", name: "elsewhere in the kernel" },
  { part: "unknown", kind: "unknown", name: "unknown" },
]);

/** @param {string} part */
function innerKind(part) {
  return INNER_KINDS.find((each) => each.part === part) ?? { kind: "other", name: part };
}

/**
 * @param {Rows["kernel_spans"] | Rows["path_parts"]} row
 * @param {(string | null)[]} facts
 * @returns {import("../lanes.js").Bar}
 */
function innerBar({ kind, rank, peer, channel, start_us, time_us }, facts) {
  const place = [
    rank !== null && `rank ${rank}`,
    channel !== null && `channel ${channel}`,
    peer !== null && `peer ${peer}`,
  ];
  return {
    kind: innerKind(kind).kind,
    track: 0,
    start: start_us,
    end: start_us + time_us,
    describe: () => [`${innerKind(kind).name}: ${duration(time_us)}`, [...place, ...facts].filter(Boolean).join(", ")],
    pick: () => select({ rank: rank ?? undefined }),
  };
}

/** The selected rank's lanes come first if not all have room. @param {Opened} opened */
function channelLanes(opened) {
  const all = rowsOf("kernel_spans", opened.spans);
  const inner = all.filter(({ kind }) => kind !== "collective" && kind !== "channel");
  const labelOf = (/** @type {Rows["kernel_spans"]} */ { rank, channel, lane }) =>
    `rank ${rank}${channel === null ? "" : ` · ch ${channel}`}${lane === "channel" ? "" : ` · ${lane}`}`;
  const groups = [...grouped(inner.length > 0 ? inner : all, labelOf)];
  const collator = new Intl.Collator("en", { numeric: true });
  groups.sort(([a], [b]) => collator.compare(a, b));
  const onPath = new Set(rowsOf("path_parts", opened.parts).map(({ rank }) => rank));
  const need = (/** @type {number} */ rank) =>
    4 * Number(rank === selection.rank) + 2 * Number(flaggedRanks.has(rank)) + Number(onPath.has(rank));
  const kept = new Set(
    groups.toSorted(([, a], [, b]) => need(b[0].rank) - need(a[0].rank)).slice(0, MOST_CHANNEL_LANES),
  );
  const lanes = groups
    .filter((group) => kept.has(group))
    .map(([label, spans]) => ({
      label,
      bars: spans.map((span) => innerBar(span, [span.name, span.bytes === null ? null : size(span.bytes)])),
      isSelected: spans[0].rank === selection.rank,
      pick: () => select({ rank: spans[0].rank }),
    }));
  return { lanes, total: groups.length };
}

export function channelsBlock() {
  const root = el("div", { id: "channels" });
  const heading = el("h3", {}, "Inside its kernels");
  const plot = lanePlot("channels-plot", "The waits, copies and transfers on each channel");
  /** The operation that the server was asked to open. @type {string | undefined} */
  let askedKey;

  /** @param {Opened} opened */
  function show(opened) {
    const { path, parts_left_out, spans_left_out } = opened;
    const shares = INNER_KINDS.map((each) => ({ ...each, time: path[`${each.part}_us`] }));
    const { lanes, total } = channelLanes(opened);
    const ofPath = {
      label: "critical path",
      bars: rowsOf("path_parts", opened.parts).map((part) => innerBar(part, [part.primitive])),
    };
    const drawn = new Set([ofPath, ...lanes].flatMap(({ bars }) => bars.map(({ kind }) => kind)));
    plot.show({
      subject: `${path.comm}/${path.seq}`,
      tracks: [11],
      axisTitle: "time since the first rank's start",
      lanes: [ofPath, ...lanes],
    });
    fill(
      root,
      heading,
      el(
        "p",
        { class: "lead" },
        `Its own critical path takes ${duration(path.time_us)}. Below that are the lanes of each `,
        term("channel"),
        ".",
      ),
      legend(
        shares.filter(({ kind, time }) => time > 0 || drawn.has(kind)).map(({ kind, name }) => ({ kind, text: name })),
      ),
      stack(shares),
      plot.root,
      remarks(
        lanes.length < total && `These are ${lanes.length} of ${count(total)} lanes. Select a rank to see its own.`,
        parts_left_out + spans_left_out > 0 &&
          `The ${count(parts_left_out + spans_left_out)} shortest spans are left out, so a gap need not be idle time.`,
        !!path.clock_error_us && `Each hop between two ranks may be off by ${duration(path.clock_error_us)}.`,
      ),
    );
  }
  const asked = asker("channels", show, (reason) => fill(root, heading, emptyNote(reason)));

  /** @param {Operation | null} operation */
  function update(operation) {
    asked.forget();
    if (!operation) return fill(root);
    const { comm, seq, key, op } = operation;
    const own = report.opened.find(({ path }) => path.comm === comm && path.seq === seq && path.op === op);
    const open = () => {
      askedKey = key;
      fill(root, heading, emptyNote("Reading the input…"));
      asked.ask({ comm, seq });
    };
    if (own) show(own);
    else if (rowsOf("collective_paths").length === 0) {
      fill(
        root,
        heading,
        emptyNote("This input has no channels and waits. They need a library with probes: see `cclscope patch`."),
      );
    } else if (op === "send_recv") fill(root, heading, emptyNote("Only a collective opens to its channels."));
    else if (!isServed()) {
      fill(
        root,
        heading,
        emptyNote(
          "This file has the channels of the operations marked ◆ in the list. `cclscope view` opens any that was recorded in detail.",
        ),
      );
    } else if (askedKey === key) asked.ask({ comm, seq });
    else fill(root, heading, button("Open its channels", open, { id: "open-channels" }));
  }
  return { root, update };
}
