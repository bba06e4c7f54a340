//! Flight Recorder dumps in the forms that PyTorch's versions write.

use crate::harness::{Job, cclscope, run};
use crate::report::Report;
use serde_json::{Value, json};

const SECOND: i64 = 1_000_000_000;
const START: i64 = 1_750_000_000 * SECOND;

/// One rank's dump. It numbers its entries as PyTorch 2.9 does.
#[derive(Clone)]
pub struct Dump {
    fields: Value,
    entries: Vec<Value>,
}

/// Whether a launch had ended when the dump was written.
#[derive(Clone, Copy, PartialEq)]
pub enum Launch {
    Completed,
    Pending,
}
use Launch::{Completed, Pending};

impl Dump {
    /// A group's name is its place in `groups`.
    pub fn new(groups: &[Vec<u32>]) -> Dump {
        let mut fields = json!({"version": "2.9", "pg_config": {}, "pg_status": {}});
        for (name, members) in groups.iter().enumerate() {
            fields["pg_config"][name.to_string()] = json!({"ranks": format!("{members:?}")});
        }
        Dump { fields, entries: Vec::new() }
    }

    /// `floats` is None for the entry that closes a batch.
    fn entry(&mut self, group: usize, name: &str, floats: Option<u64>, launch: Launch) -> &mut Value {
        let previous = self.entries.iter().rfind(|entry| entry["pg_id"] == group);
        let number = |key: &str| previous.map_or(json!(0), |entry| entry[key].clone());
        let sizes = Vec::from_iter(floats.map(|count| [count]));
        let types = vec!["Float"; sizes.len()];
        let entry = json!({
            "record_id": self.entries.len(), "pg_id": group, "process_group": [group.to_string(), "undefined"],
            "collective_seq_id": number("collective_seq_id"), "p2p_seq_id": number("p2p_seq_id"),
            "profiling_name": format!("nccl:{name}"), "time_created_ns": START + 1000 * self.entries.len() as i64,
            "input_sizes": sizes, "input_dtypes": types, "output_sizes": sizes, "output_dtypes": types,
            "state": if launch == Completed { "completed" } else { "scheduled" }, "retired": launch == Completed,
            "timeout_ms": 600_000,
        });
        self.entries.push(entry);
        self.entries.last_mut().unwrap()
    }

    /// Gives the last entry the next number of one kind, and tells the watchdog.
    fn count(&mut self, key: &str, launch: Launch) -> &mut Value {
        let entry = self.entries.last_mut().unwrap();
        entry[key] = json!(entry[key].as_u64().unwrap() + 1);
        let status = &mut self.fields["pg_status"][entry["pg_id"].to_string()];
        status["last_enqueued_collective"] = entry[key].clone();
        if launch == Completed {
            status["last_completed_collective"] = entry[key].clone();
        } else if status["last_completed_collective"].is_null() {
            status["last_completed_collective"] = json!(-1);
        }
        entry
    }

    pub fn collective(&mut self, group: usize, name: &str, floats: u64, launch: Launch) -> &mut Value {
        self.entry(group, name, Some(floats), launch);
        self.count("collective_seq_id", launch)
    }

    /// `name` is such as `send 0->1`.
    pub fn transfer(&mut self, group: usize, name: &str, launch: Launch) {
        self.entry(group, name, Some(64), launch);
        self.count("p2p_seq_id", launch);
    }

    /// `key` names the count that the batch raises.
    pub fn batch(&mut self, group: usize, key: &str, names: &[&str], launch: Launch) {
        self.entry(group, names[0], Some(64), Pending);
        self.count(key, launch);
        for name in &names[1..] {
            self.entry(group, name, Some(64), Pending);
        }
        self.entry(group, "coalesced", None, launch);
    }

    /// As a ring of this size keeps it.
    pub fn wrap(&mut self, size: usize) {
        self.entries.drain(..self.entries.len().saturating_sub(size));
    }

    /// As `onlyActive` writes it.
    pub fn drop_completed(&mut self) {
        self.entries.retain(|entry| entry["state"] != "completed");
    }

    fn delay(&mut self, nanos: i64) {
        for entry in &mut self.entries {
            entry["time_created_ns"] = json!(entry["time_created_ns"].as_i64().unwrap() + nanos);
        }
    }

    fn json(&self) -> Value {
        let mut dump = self.fields.clone();
        dump["entries"] = json!(self.entries);
        dump
    }

    pub fn pickle(&self) -> Vec<u8> {
        serde_pickle::to_vec(&self.json(), serde_pickle::SerOptions::new().proto_v2()).unwrap()
    }
}

fn world(size: u32) -> Vec<Dump> {
    vec![Dump::new(&[Vec::from_iter(0..size)]); size as usize]
}

fn folder(dumps: &[Dump]) -> Job {
    let job = Job::new();
    for (rank, dump) in dumps.iter().enumerate() {
        job.put(&format!("_dump_{rank}"), dump.pickle());
    }
    job
}

/// It is the same for pickles and for JSON.
#[track_caller]
fn report(dumps: &[Dump]) -> Report {
    let job = folder(dumps);
    let of_pickles = job.report();
    for (rank, dump) in dumps.iter().enumerate() {
        job.put(&format!("_dump_{rank}"), dump.json().to_string());
    }
    assert_eq!(job.report(), of_pickles);
    of_pickles
}

/// All ranks complete so many all-reduces, and then wait in one more.
fn all_waiting(size: u32, completed: usize) -> Vec<Dump> {
    let mut dumps = world(size);
    for dump in &mut dumps {
        for _ in 0..completed {
            dump.collective(0, "all_reduce", 8, Completed);
        }
        dump.collective(0, "all_reduce", 8, Pending);
    }
    dumps
}

#[test]
fn a_batch_has_the_state_of_its_closing_entry() {
    let mut dumps = world(2);
    for (dump, names) in dumps.iter_mut().zip([["send 0->1", "recv 0<-1"], ["send 1->0", "recv 1<-0"]]) {
        dump.batch(0, "p2p_seq_id", &names, Completed);
        dump.batch(0, "collective_seq_id", &["_all_gather_base", "_all_gather_base"], Completed);
    }
    let healthy = report(&dumps);
    healthy.assert_finds(&[]);
    assert_eq!(healthy.column("collectives", "ranks_seen"), json!([2, 2]));
    assert_eq!(healthy.column("transfers", "bytes"), json!([256, 256]));

    dumps[0].batch(0, "p2p_seq_id", &["send 0->1", "recv 0<-1"], Pending);
    assert_eq!(report(&dumps)["stalled_ranks"], json!([1]));
}

/// The middle rank makes twice as many batches, so the ranks' counts of collectives drift apart.
#[test]
fn collectives_match_in_versions_that_count_a_batch_of_sends_among_them() {
    for raises_both_counts in [false, true] {
        let mut dumps = world(3);
        for _ in 0..3 {
            for (rank, name) in [(0, "send 0->1"), (1, "recv 1<-0"), (1, "send 1->2"), (2, "recv 2<-1")] {
                let dump = &mut dumps[rank];
                dump.batch(0, "collective_seq_id", &[name], Completed);
                for entry in dump.entries.iter_mut().rev().take(2).filter(|_| raises_both_counts) {
                    entry["p2p_seq_id"] = json!(entry["p2p_seq_id"].as_u64().unwrap() + 1);
                }
            }
            for dump in &mut dumps {
                dump.collective(0, "all_reduce", 8, Completed);
            }
        }
        let found = report(&dumps);
        found.assert_finds(&[]);
        assert_eq!(found.column("collectives", "ranks_seen"), json!([3, 3, 3]));
    }
}

#[test]
fn an_entry_that_is_retired_without_completing_has_timed_out() {
    let mut dumps = all_waiting(3, 2);
    dumps[0].entries[2]["retired"] = json!(true);
    dumps[1].entries[2]["retired"] = json!(true);
    dumps[2].entries.pop();
    dumps[2].fields["pg_status"] = json!({});
    report(&dumps).assert_finds(&[("stalled", &[2]), ("hang", &[2])]);
}

#[test]
fn an_entry_that_the_watchdogs_abort_completed_has_no_latency() {
    let mut dumps = world(3);
    for (rank, dump) in dumps.iter_mut().enumerate() {
        dump.collective(0, "all_reduce", 8, Completed)["duration_ms"] = json!(0.5);
        if rank != 1 {
            let aborted = dump.collective(0, "all_reduce", 8, Completed);
            aborted["duration_ms"] = json!(660_000.0);
            aborted["time_discovered_completed_ns"] = json!(START + 660 * SECOND);
        }
    }
    let found = report(&dumps);
    found.assert_finds(&[("stalled", &[1]), ("hang", &[1])]);
    assert_eq!(found.column("collectives", "latency_us"), json!([500.0, null]));
}

#[test]
fn a_scatter_has_its_size_whichever_side_holds_the_shares() {
    // Gloo stacks the root's shares, and NCCL lists them as its outputs.
    for (side, shares) in [("input", vec![vec![3, 10]]), ("output", vec![vec![10]; 3])] {
        let mut dumps = world(3);
        for (rank, dump) in dumps.iter_mut().enumerate() {
            let entry = dump.collective(0, "scatter", 10, Completed);
            entry[format!("{side}_sizes")] = if rank == 0 { json!(shares) } else { json!([[0]]) };
            entry[format!("{side}_dtypes")] =
                json!(if rank == 0 { vec!["Float"; shares.len()] } else { vec!["Undefined"] });
        }
        let found = report(&dumps);
        found.assert_finds(&[]);
        assert_eq!(found.column("collectives", "bytes"), json!([120]));
    }
}

#[test]
fn the_last_calls_have_the_jobs_own_line() {
    let mut dumps = world(3);
    for (dump, (name, line)) in dumps.iter_mut().zip([("all_reduce", 20), ("broadcast", 31), ("all_reduce", 20)]) {
        dump.collective(0, name, 8, Pending)["frames"] = json!([
            {"name": "record", "filename": "??", "line": 0},
            {"name": name, "filename": "/env/site-packages/torch/distributed/distributed_c10d.py", "line": 2696},
            {"name": "step", "filename": "/home/me/model/train.py", "line": line},
            {"name": "<module>", "filename": "/home/me/main.py", "line": 3},
        ]);
    }
    let found = report(&dumps);
    assert_eq!(found.column("last_calls", "role"), json!(["culprit", "peer"]));
    assert_eq!(found.column("last_calls", "called_from"), json!(["model/train.py:31", "model/train.py:20"]));
}

#[test]
fn a_cut_dump_is_named_and_its_rank_is_not_blamed() {
    let dumps = all_waiting(16, 3);
    let whole = dumps[5].pickle();
    for length in [0, 10, whole.len() - 1] {
        let job = folder(&dumps);
        job.put("_dump_5", &whole[..length]);
        let found = job.report();
        found.assert_finds(&[("hang", &[])]);
        found.assert_says("warnings", "_dump_5");
        assert_eq!(found["hangs"][0]["absent_ranks"], json!([5]));
    }
}

#[test]
fn a_few_dumps_of_a_large_job_blame_nobody() {
    let job = folder(&all_waiting(16, 3)[..4]);
    job.report().assert_finds(&[("hang", &[])]);
}

/// The culprit of the second crash wrote no dump, so its file is still that of the first.
#[test]
fn a_dump_of_an_earlier_crash_is_left_out() {
    for completed_in_the_first in [3, 400] {
        let mut dumps = all_waiting(4, 200);
        for dump in &mut dumps {
            dump.delay(3600 * SECOND);
        }
        dumps[2] = all_waiting(4, completed_in_the_first).remove(2);
        let found = folder(&dumps).report();
        found.assert_says("warnings", "_dump_2: left out, since an earlier run or crash wrote it");
        assert_eq!(found["findings"][0]["cause"], "wrote no dump");
        assert_eq!(found["stalled_ranks"], json!([2]));
    }
}

#[test]
fn a_dump_whose_name_has_no_rank_is_refused_with_the_fix() {
    let job = Job::new();
    job.put("trace.pkl", all_waiting(2, 1)[0].pickle());
    let ran = run(cclscope(["report"]).arg(job.capture()));
    assert!(
        ran.code == Some(1) && ran.stderr.contains("trace.pkl") && ran.stderr.contains("_dump_3"),
        "{}",
        ran.stderr
    );
}

#[test]
fn of_two_ranks_that_disagree_the_one_that_left_the_pattern_is_stalled() {
    for (completed, stalled) in [(0, json!([0, 1])), (5, json!([0]))] {
        let mut dumps = all_waiting(2, completed);
        dumps[0].entries[completed]["input_sizes"] = json!([[9]]);
        assert_eq!(report(&dumps)["stalled_ranks"], stalled);
    }
}

#[test]
fn a_circle_without_a_clue_names_its_ranks_and_accuses_none() {
    let mut dumps = vec![Dump::new(&[vec![0, 1], vec![0, 1]]); 2];
    dumps[0].collective(0, "all_reduce", 8, Pending);
    dumps[1].collective(1, "all_reduce", 8, Pending);
    let found = report(&dumps);
    assert_eq!(found["stalled_ranks"], json!([0, 1]));
    assert_eq!(found["findings"][0]["cause"], "waits in a circle");
}

#[test]
fn dumps_of_some_ranks_are_no_all_clear() {
    let mut dumps = world(4);
    for dump in &mut dumps {
        dump.collective(0, "all_reduce", 8, Completed);
    }
    let is_judged = |dumps: &[Dump]| report(dumps).rows("unjudged").iter().all(|each| each["check"] != "hangs");
    assert!(is_judged(&dumps));
    assert!(!is_judged(&dumps[..3]));
}

#[test]
fn a_receive_without_a_peer_is_left_out_with_a_warning() {
    let mut dumps = world(2);
    dumps[1].transfer(0, "recv", Pending);
    dumps[1].entries[0]["is_p2p"] = json!(true);
    report(&dumps).assert_says("warnings", "the dump of rank 1 has sends or receives that name no peer");
}

/// A rank may have spent the time between two calls waiting inside the first.
#[test]
fn the_moments_of_calls_make_no_straggler() {
    let mut dumps = world(4);
    for (rank, dump) in dumps.iter_mut().enumerate() {
        for step in 0..40 {
            let lag = if rank == 2 { SECOND / 2 } else { 0 };
            dump.collective(0, "broadcast", 8, Completed)["time_created_ns"] = json!(START + step * SECOND);
            dump.collective(0, "all_reduce", 8, Completed)["time_created_ns"] =
                json!(START + step * SECOND + lag + 9000);
        }
    }
    let found = report(&dumps);
    found.assert_finds(&[]);
    assert_eq!(found["verdict"], "unknown");
}
