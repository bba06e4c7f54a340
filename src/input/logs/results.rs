//! Makes a communicator of each run of nccl-tests, or adds its figures to the one that NCCL's messages describe.

use super::benchmark::{Benchmark, Measurement, TestedDevice};
use super::contents::{CallList, CommCalls};
use super::message::Call;
use super::wording::{count_of, some_of};
use crate::model::{CommInfo, Op, Pair, Rank, op};
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;

/// A file that doesn't list its devices may state at most so many.
const MOST_UNLISTED_RANKS: u32 = 1 << 14;

pub const NOTE: &str = "The figures of nccl-tests are those out of place, where it measured both. Each is the mean of its \
                        iterations and ranks, and counts here as one timed operation.";

/// A run of nccl-tests, with what follows from its rows.
pub struct TestRun<'a> {
    pub benchmark: &'a Benchmark,
    /// Its file's name, with its place there if the file has several.
    pub label: String,
    pub op: Op,
    pub size: Option<u32>,
}

impl TestRun<'_> {
    pub fn new(benchmark: &Benchmark, label: String) -> TestRun<'_> {
        let op = benchmark.op(&label);
        TestRun { benchmark, label, op, size: benchmark.ranks(op) }
    }

    /// Those that it lists, or else as many as it had, without hosts.
    pub fn devices(&self) -> Vec<TestedDevice> {
        if !self.benchmark.devices.is_empty() {
            return self.benchmark.devices.clone();
        }
        let count = self.size.unwrap_or(1).clamp(1, MOST_UNLISTED_RANKS);
        (0..count).map(|number| TestedDevice { number, ..TestedDevice::default() }).collect()
    }

    fn description(&self) -> String {
        let program = self.benchmark.program.as_deref().unwrap_or("nccl-tests");
        let hosts = BTreeSet::from_iter(self.benchmark.devices.iter().map(|device| &device.host));
        if hosts.is_empty() { program.to_owned() } else { format!("{program} on {}", some_of(hosts)) }
    }

    /// For a run without NCCL's messages.
    pub fn own_comm(&self, ranks: &[Rank]) -> CommCalls {
        let members = ranks.iter().copied().collect();
        let info = CommInfo { name: self.label.clone(), size: self.size, members, ..CommInfo::default() };
        let mut comm = CommCalls { info, lists: vec![CallList { rank: ranks[0], ..CallList::default() }] };
        self.add_figures(&mut comm);
        comm.info.description = Some(self.description());
        comm
    }

    /// For a run whose communicator NCCL's messages describe.
    pub fn join(&self, comm: &mut CommCalls) {
        self.add_figures(comm);
        comm.info.description = Some(format!("{}: {}", self.label, self.description()));
    }

    /// A row's time goes to one of the logged calls that it is the mean of, so that those keep their count.
    fn add_figures(&self, comm: &mut CommCalls) {
        comm.info.library = comm.info.library.take().or(self.benchmark.library.clone());
        comm.info.is_benchmark = true;
        let mut unlogged = Vec::new();
        let longest =
            comm.lists.iter_mut().filter(|list| list.pair.is_none()).rev().max_by_key(|list| list.calls.len());
        let Some(list) = longest else { return };
        let mut places: FxHashMap<_, Vec<usize>> = FxHashMap::default();
        for (place, call) in list.calls.iter().enumerate().filter(|(_, call)| call.op == self.op) {
            places.entry((call.bytes, call.datatype)).or_default().push(place);
        }
        for row in &self.benchmark.rows {
            // A call that is known only from NCCL's choice for it has no data type.
            let place = [row.datatype, None]
                .into_iter()
                .find_map(|datatype| places.get_mut(&(Some(row.bytes), datatype))?.pop());
            match place {
                Some(place) => list.durations.extend(row.nanos().map(|nanos| (place, nanos))),
                None => unlogged.push(row),
            }
        }
        let rank = list.rank;
        let first_number = comm.lists.iter().map(|list| list.calls.len() as u64).sum();
        comm.lists.push(self.list_of(&unlogged, rank, first_number));
    }

    fn list_of(&self, rows: &[&Measurement], rank: Rank, first_number: u64) -> CallList {
        let call = |row: &&Measurement| Call {
            op: self.op,
            bytes: Some(row.bytes),
            datatype: row.datatype,
            root: 0,
            choice: None,
        };
        CallList {
            rank,
            // All ranks send at once, so the figure is no one pair's.
            pair: self.op.is_p2p().then_some(Pair { sender: rank.0, receiver: Pair::UNKNOWN_END }),
            peer: None,
            calls: rows.iter().map(call).collect(),
            numbers: Some((first_number..).take(rows.len()).collect()),
            durations: rows.iter().enumerate().filter_map(|(place, row)| Some((place, row.nanos()?))).collect(),
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        let Benchmark { rows, damaged_rows, has_failed, is_finished, program, devices, .. } = self.benchmark;
        let mut causes = Vec::new();
        let wrong = Vec::from_iter(rows.iter().filter(|row| row.has_wrong_values).map(|row| row.bytes.to_string()));
        if !wrong.is_empty() {
            causes.push(format!("the test FAILED, with wrong values at {} bytes", some_of(wrong)));
        } else if *has_failed {
            causes.push("the test FAILED, with wrong values".to_owned());
        }
        if rows.is_empty() {
            causes.push("the test has no results: it failed or hung, or the file is cut short".to_owned());
            return causes.into_iter().map(|cause| format!("{}: {cause}", self.label)).collect();
        }
        if !is_finished {
            causes.push("the test's end is missing: it failed or hung, or the file is cut short".to_owned());
        }
        if *damaged_rows > 0 {
            causes.push(format!("{} of the table can't be read", count_of(*damaged_rows, "row")));
        }
        match (self.op, program) {
            (op::UNKNOWN, Some(program)) => causes.push(format!("{program} is no known operation, so it has no bus bandwidth")),
            (op::UNKNOWN, None) => causes.push(
                "the operation can't be told, so it has no bus bandwidth. Put it in the file's name, as in all_gather.log".to_owned(),
            ),
            _ if self.size.is_none() => causes.push("the number of ranks can't be told, so it has no bus bandwidth".to_owned()),
            _ => {}
        }
        if !rows.iter().all(Measurement::is_consistent) {
            causes.push("its bandwidths are not its sizes over its times, which are what the report gives".to_owned());
        }
        if devices.iter().any(|device| device.group != devices[0].group) {
            causes.push("its ranks ran in several groups, and the figures are the means of all groups".to_owned());
        }
        causes.into_iter().map(|cause| format!("{}: {cause}", self.label)).collect()
    }
}
