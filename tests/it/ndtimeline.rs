//! ndtimeline's Parquet, as pandas and its users write it.

use crate::harness::{Job, cclscope, run, succeed, tool};
use serde_json::json;
use std::process::Command;

/// Two pipelines of two stages. Each step starts at 0, and has one microbatch for each chunk of the model. Like Megatron,
/// it times a receive before every pass and a send after it, also at the ends of the model.
const WRITER: &str = "
import sys
import pyarrow as pa, pyarrow.parquet as pq
path, chunks, style = sys.argv[1], int(sys.argv[2]), sys.argv[3]
rows = []
for step in (7, 30, 31):
    for rank in range(4):
        stage, counts = rank // 2, {}
        def add(name, start, duration, chunk=-1):
            counts[name] = counts.get(name, -1) + 1
            rows.append(dict(dp_rank=rank % 2, stage=stage, rank=rank, step=step, optype=name, start_ts=start,
                             duration=duration, seq_id=counts[name], mc=chunk // 2, mb_id=0, gmc=chunk))
        order = [('forward', chunk) for chunk in range(2 * chunks)]
        order += [('backward', chunk) for chunk in reversed(range(2 * chunks))]
        for place, (way, chunk) in enumerate(order):
            if chunk % 2 == stage:
                add(way + '-recv', place * 1.0, 0.125)
                add(way + '-compute', place + 0.125, 0.875 if way == 'backward' else 0.5, chunk)
                add(way + '-send', place + 1.0, 0.125)
        for place, name in enumerate(['embedding-grads-all-reduce', 'grads-reduce-scatter', 'optimizer']):
            add(name, len(order) + 1.0 + place, 0.25)
table = pa.Table.from_pylist(rows)
if style == 'pandas':
    narrow = dict(start_ts=pa.float32(), duration=pa.float32(), optype=pa.dictionary(pa.int8(), pa.string()))
    pq.write_table(table.cast(pa.schema([(name, narrow.get(name, pa.int16())) for name in table.column_names])), path)
elif style == 'other':
    pq.write_table(table.drop_columns('optype'), path)
else:
    table = table.take(list(reversed(range(len(rows))))).drop_columns(['seq_id', 'gmc'])
    pq.write_table(table, path, compression=style, use_dictionary=False, row_group_size=50)
";

pub fn written(chunks: u32, style: &str) -> Job {
    let job = Job::new();
    job.put("trace.parquet", "");
    let mut python = Command::new(tool("python/bin/python"));
    succeed(python.args(["-c", WRITER]).arg(&job.files()[0]).args([&chunks.to_string(), style]));
    job
}

pub fn trace() -> Job {
    written(1, "pandas")
}

#[test]
fn it_gives_stages_steps_and_operations_however_it_was_written() {
    let report = trace().report();
    assert_eq!(report["warnings"], json!([]));
    assert_eq!(report.column("ranks", "position"), json!(["pp 0 dp 0", "pp 0 dp 1", "pp 1 dp 0", "pp 1 dp 1"]));
    assert_eq!(report.column("steps", "step"), json!([7, 30, 31]));
    assert_eq!(report.column("steps", "mean_us"), json!([7.25e6, 7.25e6, 7.25e6]));
    assert_eq!(report.column("stages", "backward_us"), json!([875e3, 875e3]));
    assert_eq!(report.column("collectives", "ranks_seen"), json!([2; 12].to_vec()));
    assert_eq!(report.column("collectives", "bytes"), json!([(); 12].to_vec()));
    assert_eq!(report.column("transfers", "latency_us"), json!([125e3; 12].to_vec()));
    for compression in ["zstd", "gzip"] {
        assert_eq!(written(1, compression).report(), report);
    }
}

#[test]
fn with_virtual_stages_each_send_meets_its_own_receive() {
    let report = written(2, "none").report();
    assert_eq!(report["warnings"], json!([]));
    assert_eq!(report.column("transfers", "start_skew_us"), json!([0.0; 36].to_vec()));
}

#[test]
fn other_parquet_files_are_no_input() {
    let ran = run(cclscope(["report"]).arg(&written(1, "other").files()[0]));
    assert!(ran.code == Some(1) && ran.stderr.contains("trace.parquet is not"), "{}", ran.stderr);
}

#[cfg(feature = "reference-data")]
#[test]
fn a_real_trace_has_its_steps_and_its_slow_stage() {
    let report = crate::report::Report::of(&crate::reference::data("ndtimeline/ST/trace-ST.parquet"), &[]);
    crate::report::assert_near(report.mean("steps", "max_us"), 2.2144e6, 50.0);
    assert_eq!(report.column("stages", "slowest"), json!([false, false, false, true]));
    assert_eq!(report.column("transfers", "ranks_seen"), json!([2; 1536].to_vec()));
}
