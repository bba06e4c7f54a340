// The JSON that a page carries, as data.rs, diff.rs and src/analysis/plots write it. Times are in microseconds.

/** Ranks in ascending order, such as `0-3,7`. */
type Runs = string;
type Cell = null | number | string | boolean | string[];

interface Column {
  name: string;
  type: "rank" | "integer" | "float" | "text" | "bool" | "ranks" | "texts";
  description: string;
}

interface Table {
  key: string;
  title: string;
  description: string;
  columns: Column[];
  /** How many rows it had before it was cut. */
  total: number;
  rows: Cell[][];
}

interface Grouping {
  name: string;
  labels: string[];
  groups: (number | null)[];
}

interface HeatMap {
  columns: { first: number; last: number }[];
  steps_per_column: number;
  set_up_steps: number;
  delay: string;
  wait: string;
}

interface Stretch {
  name?: string;
  start: number;
  end: number;
}

interface Launch {
  key: string | null;
  ready: number;
  host: number;
  start: number;
  release: number;
  end: number;
}

interface ScheduleLane {
  rank: number;
  stage: number | null;
  launches: Launch[];
  passes: Stretch[];
  path: Stretch[];
}

interface Schedule {
  step: number;
  start: number;
  lanes: ScheduleLane[];
  left_out: number;
}

interface Member {
  rank: number;
  state: "done" | "unsure" | "called" | "pending";
  called: number | null;
  start: number | null;
  duration: number | null;
  error: number | null;
}

interface Operation {
  key: string;
  comm: string;
  seq: number;
  op: string;
  bytes: number | null;
  dtype: string | null;
  algorithm: string | null;
  protocol: string | null;
  latency: number | null;
  skew: number | null;
  last_rank: number | null;
  busbw_gbps: number | null;
  ranks_seen: number;
  size: number | null;
  members: Member[];
}

/** One collective, with what happened inside its kernels. */
interface Opened {
  path: Rows["collective_paths"];
  parts: Table;
  parts_left_out: number;
  spans: Table;
  spans_left_out: number;
}

interface PathPart {
  kind: string;
  name: string;
  time: number;
  ranks: number;
  top_rank: number;
  top_time: number;
  inferred: boolean;
}

interface StepPoint {
  step: number;
  time: number;
  judged: boolean;
}

interface ReportData {
  page: "report";
  live: { version: number } | null;
  findings: { kind: string; ranks: Runs; first_step: number | null; last_step: number | null }[];
  unchecked_hangs: string[];
  stalled_ranks: Runs;
  replay: {
    measured_step_us: number | null;
    ideal_step_us: number | null;
    error_pct: number | null;
    steps_from: "marks" | "repeats" | "slices" | null;
  };
  path: { kinds: { kind: string; time: number }[]; parts: PathPart[]; other_parts: number };
  ranks: { numbers: number[]; groupings: Grouping[] };
  steps: { total: number; steps_per_run: number; points: StepPoint[] };
  heat: HeatMap | null;
  arrival_waits: { awaited: number[]; rows: { first: number; last: number; waits: number[] }[] } | null;
  schedules: Schedule[];
  operations: Operation[];
  opened: Opened[];
  last_calls: Rows["last_calls"][];
  /** In nanoseconds. */
  precision: { mean_poll_error: number | null };
  tables: Table[];
}

interface DiffData {
  page: "diff";
  paths: [Record<string, number>, Record<string, number>];
  tables: Table[];
}

/** The columns that the views read of each table. docs/tables.md has their meanings. */
interface Rows {
  hangs: {
    comm: string | null;
    seq: number | null;
    op: string;
    waiting_ranks: Runs;
    missing_ranks: Runs;
    absent_ranks: Runs;
    waited_us: number | null;
    stuck_in: string | null;
  };
  mismatches: { comm: string; seq: number; call: string; ranks: Runs };
  last_calls: {
    rank: number;
    role: string;
    comm: string | null;
    seq: number | null;
    op: string | null;
    peer: number | null;
    bytes: number | null;
    dtype: string | null;
    state: string;
    called_us: number | null;
    called_from: string | null;
    open_spans: string | null;
  };
  what_if: { change: string; ranks: Runs; step_us: number; gain_pct: number | null };
  critical_path: { kind: string; rank: number; time_us: number };
  stages: { stage: number; bubble_pct: number | null; slowest: boolean | null };
  steps: { step: number; mean_us: number | null; typical: boolean };
  ranks: {
    rank: number;
    span_us: number | null;
    compute_us: number | null;
    exposed_comm_us: number | null;
    idle_us: number | null;
  };
  gpu_timeline: { type: string; time_us: number };
  performance: {
    op: string;
    bytes: number | null;
    comm: string;
    ranks: number | null;
    timed: number;
    busbw_gbps: number | null;
    expected_busbw_gbps: number | null;
    expected_from: string | null;
  };
  links: { kind: string; from: number; to: number; gbps: number | null; usual_gbps: number | null; slow: boolean };
  collectives: { comm: string; seq: number; op: string; step: number | null; start_skew_us: number | null };
  communicators: { comm: string; name: string | null; role: string | null; ranks: Runs };
  spans: { name: string };
  waits: { rank: number; peer: number | null; wait_us: number; charged_us: number; cause: string | null };
  collective_paths: {
    comm: string;
    seq: number;
    op: string;
    time_us: number;
    late_us: number;
    wait_us: number;
    network_us: number;
    proxy_us: number;
    copy_us: number;
    other_us: number;
    unknown_us: number;
    clock_error_us: number | null;
  };
  path_parts: {
    kind: string;
    rank: number | null;
    peer: number | null;
    channel: number | null;
    primitive: string | null;
    start_us: number;
    time_us: number;
  };
  kernel_spans: {
    rank: number;
    channel: number | null;
    lane: string;
    kind: string;
    name: string;
    peer: number | null;
    bytes: number | null;
    start_us: number;
    time_us: number;
  };
  phases: { kind: string; name: string; time_a_us: number | null; time_b_us: number | null; change_us: number };
  operations: {
    op: string;
    bytes: number | null;
    ranks: number | null;
    p50_a_us: number | null;
    p50_b_us: number | null;
    change_pct: number | null;
    verdict: string;
  };
}

/** A section of the page. `update` shows the current selection in it. */
interface View {
  id: string;
  /** Its entry in the list of contents. */
  name: string;
  root: HTMLElement;
  isEmpty?: boolean;
  update?: () => void;
}

type Child = Node | string | null | undefined | false;
