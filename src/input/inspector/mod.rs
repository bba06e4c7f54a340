//! The logs of NCCL's Inspector: a JSON object for each operation that it has timed.

mod log;

use super::format::{Candidate, Description, Format, Input, Options, Origin, Runs};
use super::loose::{LooseLane, LooseSpan};
use super::parsed::{self, Parsed};
use super::ranks::FreeRanks;
use super::{text, words};
use crate::model::{CommIndex, CommRank, Entry, Interval, Kind, Pair, Rank, Series, Shows};
use anyhow::Result;
use log::{InspectorLog, Logged};
use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::{Value, json};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

pub const FORMAT: Format =
    Format { name: "an Inspector log", recognises, open, runs: Runs::ByFile { place: |_| None, origin } };

const KEYS: [&str; 3] = ["\"coll_perf\"", "\"p2p_perf\"", "\"dump_stats\""];
/// A header has a few numbers and two names.
const LONGEST_HEADER: usize = 2048;

fn recognises(file: &Candidate) -> Result<bool> {
    // `tail -c` and a rotation leave half a line at a log's start.
    let has_json_line = memchr::memmem::find(file.start()?, b"\n{\"header\":").is_some();
    if !matches!(file.first_byte()?, Some(b'{' | b'[')) && !has_json_line {
        return Ok(false);
    }
    for key in KEYS {
        if file.has(key)? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn open(files: Vec<PathBuf>, _: &Options, earlier: &[&Description]) -> Result<Box<dyn Input>> {
    Ok(parsed::input(Shows::LEAST, earlier, move |_| Ok(parse(&files))))
}

/// A run has its own communicators, each of whose ranks is one process.
fn origin(path: &Path) -> Result<Origin> {
    let bytes = text::map(path)?.bytes;
    let headers = BTreeSet::from_iter(objects_named("\"header\"", &bytes));
    let headers = Vec::from_iter(headers.into_iter().flat_map(serde_json::from_slice::<Value>));
    let metadata = Vec::from_iter(objects_named("\"metadata\"", &bytes));
    let parse = |object: &&[u8]| serde_json::from_slice::<Value>(object).ok();
    let ends = Vec::from_iter(metadata.iter().find_map(parse).into_iter().chain(metadata.iter().rev().find_map(parse)));
    let times = ends.iter().filter_map(log::logged_at).map(|time| Interval::new(time, time));
    Ok(Origin {
        places: headers.iter().map(|header| format!("{} {}", header["id"], header["rank"])).collect(),
        process: ends.first().map(|metadata| format!("{} {}", metadata["hostname"], metadata["pid"])),
        ids: headers.iter().map(|header| header["id"].to_string()).collect(),
        time: times.reduce(Interval::hull),
        ..Origin::default()
    })
}

/// The text of each flat object that follows a key. This is many times as fast as parsing the log.
fn objects_named<'a>(key: &'a str, log: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    memchr::memmem::find_iter(log, key).filter_map(|at| {
        let value = log[at + key.len()..].trim_ascii_start().strip_prefix(b":")?;
        let end = memchr::memchr(b'}', &value[..value.len().min(LONGEST_HEADER)])?;
        Some(&value[..=end])
    })
}

/// A log knows a rank only by its place in a communicator.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Membership {
    comm: CommIndex,
    rank: CommRank,
}

struct MemberRecord {
    member: Membership,
    logged: Logged,
}

fn parse(files: &[PathBuf]) -> Parsed {
    let mut parsed = Parsed::default();
    let mut records = Vec::new();
    let mut dropped_totals = BTreeMap::new();
    parsed.read_each(files, |parsed, path, bytes| {
        let log = InspectorLog::parse(bytes)?;
        warn_of_damage(&log, path, parsed);
        // A total counts from its communicator's start, so several files of one process repeat it.
        for (member, count) in log.dropped {
            let total = dropped_totals.entry(member).or_insert(count);
            *total = count.max(*total);
        }
        for logged in log.records {
            records.push(MemberRecord { member: add_comm(&logged, parsed), logged });
        }
        Ok(())
    });
    let dropped = dropped_totals.into_values().fold(0, u64::saturating_add);
    if dropped > 0 {
        parsed.warnings.add(format!(
            "the Inspector dropped {dropped} records, so its logs have only a sample of the operations. Raise \
             NCCL_INSPECTOR_DUMP_COLL_RING_SIZE or NCCL_INSPECTOR_DUMP_P2P_RING_SIZE, or lower \
             NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS"
        ));
    }
    let untimed = records.iter().filter(|record| record.logged.duration.is_none()).count();
    if untimed > 0 {
        parsed
            .warnings
            .add(format!("the Inspector has no kernel's time in {untimed} records, so their durations are unknown"));
    }

    records.sort_by_key(|record| (Reverse(parsed.comms[record.member.comm].size), record.member, record.logged.seq));
    let ranks = assign_ranks(&records);
    let mut seen = FxHashSet::default();
    for MemberRecord { member, logged } in records {
        if seen.insert((member, logged.op, logged.seq, logged.peer)) {
            add_record(&logged, member, &ranks, &mut parsed);
        }
    }
    parsed
}

fn warn_of_damage(log: &InspectorLog, path: &Path, parsed: &mut Parsed) {
    if log.is_cut {
        parsed.warnings.add(format!("{}: it is cut short, after {} records", path.display(), log.records.len()));
    }
    if let Some((first, others)) = log.damage.split_first() {
        let more = if others.is_empty() { String::new() } else { format!(", as are {} more", others.len()) };
        parsed.warnings.add(format!("{}: {first}, and is left out{more}", path.display()));
    }
}

fn add_comm(logged: &Logged, parsed: &mut Parsed) -> Membership {
    let logger = &logged.logger;
    let comm = parsed.comms.named(&logger.comm);
    let info = &mut parsed.comms[comm];
    info.size = Some(logger.size);
    if info.description.is_none() {
        info.description = logger.comm_name.clone();
        info.role = logger.comm_name.as_deref().and_then(words::role);
    }
    Membership { comm, rank: logger.rank }
}

/// A process gets its rank in the largest communicator, unless another process has that rank. The records of the
/// largest communicators must come first.
fn assign_ranks(records: &[MemberRecord]) -> FxHashMap<Membership, Rank> {
    let largest = records.first().map(|record| record.member.comm);
    let mut free = FreeRanks::default();
    let mut by_process = FxHashMap::default();
    let mut by_member = FxHashMap::default();
    for MemberRecord { member, logged } in records {
        let process = &logged.logger.process;
        let rank = *by_member.entry(*member).or_insert_with(|| match by_process.get(process) {
            // A process that drives several GPUs has several ranks in the largest communicator.
            Some(&rank) if Some(member.comm) != largest => rank,
            _ => free.take_from(Rank(member.rank.0)),
        });
        by_process.entry(process).or_insert(rank);
    }
    by_member
}

fn add_record(record: &Logged, member: Membership, ranks: &FxHashMap<Membership, Rank>, parsed: &mut Parsed) {
    let comm = member.comm;
    let rank = ranks[&member];
    parsed.comms[comm].members.insert(rank);
    let process = &record.logger.process;
    let info = &mut parsed.rank(rank).info;
    info.pid = info.pid.or(record.logger.pid);
    if !process.host.is_empty() {
        info.host.get_or_insert_with(|| process.host.clone());
    }

    let lane = LooseLane::Gpu(format!("comm {}", parsed.comms[comm].name));
    let span = LooseSpan {
        name: record.op.name().into(),
        interval: Interval::new(record.start, record.start + record.duration.unwrap_or(0)),
        activity: None,
        launched_at: None,
        arguments: Some(json!({"seq": record.seq, "bytes": record.bytes}).to_string().into()),
    };
    parsed.rank(rank).spans.add(lane, span);

    // The Inspector numbers a rank's sends to all peers together, so they can't be paired with their receives.
    let pair = record.op.is_p2p().then_some(Pair { sender: rank.0, receiver: Pair::UNKNOWN_END });
    let kind = Kind {
        // NCCL counts each kind of operation apart.
        series: Series { comm, pair, op: Some(record.op) },
        op: record.op,
        bytes: record.bytes,
        algorithm: record.algorithm,
        protocol: record.protocol,
        peer: record.peer.and_then(|rank| ranks.get(&Membership { comm, rank }).copied()),
        links: record.channels,
        duration: record.duration,
        ..Kind::default()
    };
    parsed.entries.push(Entry::new(rank, Some(record.seq), kind));
}
