//! The logs of NCCL's Inspector: a JSON object for each operation that it has timed.

use super::format::{Candidate, Description, Format, Input, Options, Runs};
use super::loose::{LooseLane, LooseSpan};
use super::parsed::{self, Comms, Parsed};
use super::ranks::FreeRanks;
use super::text;
use super::words::{self, whole};
use crate::model::{CommIndex, CommRank, Entry, Interval, Kind, LocalTime, Nanos, Op, Pair, Rank, Series, Shows};
use anyhow::{Context, Result, ensure};
use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::{Value, json};
use std::cmp::Reverse;
use std::path::{Path, PathBuf};

pub const FORMAT: Format = Format { name: "an Inspector log", recognises, open, runs: Runs::ByReader };

/// A larger time or duration is damage, and could overflow a sum.
const MOST_MICROS: i64 = 1 << 51;

fn recognises(file: &Candidate) -> Result<bool> {
    Ok(matches!(file.first_byte()?, Some(b'{' | b'[')) && (file.has("\"coll_perf\"")? || file.has("\"p2p_perf\"")?))
}

fn open(files: Vec<PathBuf>, _: &Options, earlier: &[&Description]) -> Result<Box<dyn Input>> {
    Ok(parsed::input(Shows::LEAST, earlier, move |_| parse(&files)))
}

#[derive(PartialEq, Eq, Hash)]
struct LoggingProcess {
    host: String,
    pid: u64,
}

/// A log knows a rank only by its place in a communicator.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Membership {
    comm: CommIndex,
    rank: CommRank,
}

/// One operation on one rank.
struct Logged {
    process: LoggingProcess,
    member: Membership,
    op: Op,
    seq: u64,
    bytes: Option<u64>,
    peer: Option<CommRank>,
    channels: Option<u32>,
    /// When the host noticed or logged the operation, which is good only for drawing it.
    start: LocalTime,
    duration: Nanos,
}

fn parse(files: &[PathBuf]) -> Result<Parsed> {
    let mut parsed = Parsed::default();
    let mut records = Vec::new();
    parsed.read_each(files, |parsed, path, bytes| {
        records.extend(parse_log(path, bytes, parsed)?);
        Ok(())
    });
    records.sort_by_key(|record| (Reverse(parsed.comms[record.member.comm].size), record.member, record.seq));
    let ranks = assign_ranks(&records);
    let mut seen = FxHashSet::default();
    for record in records {
        let is_new = seen.insert((record.member, record.op, record.seq, record.peer));
        if is_new {
            add_record(record, &ranks, &mut parsed);
        }
    }
    Ok(parsed)
}

fn parse_log(path: &Path, bytes: &[u8], parsed: &mut Parsed) -> Result<Vec<Logged>> {
    let text = text::finite(&text::as_str(bytes));
    let mut records = Vec::new();
    for value in serde_json::Deserializer::from_str(&text).into_iter::<Value>() {
        if value.as_ref().is_err_and(serde_json::Error::is_eof) {
            parsed.warnings.add(format!("{}: it is cut short, after {} records", path.display(), records.len()));
            break;
        }
        let value = value?;
        for fields in value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice) {
            let record = parse_record(fields, &mut parsed.comms).with_context(|| {
                format!("record {} lacks its communicator, operation, number, size or time", records.len() + 1)
            })?;
            records.push(record);
        }
    }
    ensure!(!records.is_empty(), "it has no whole record");
    Ok(records)
}

fn parse_record(fields: &Value, comms: &mut Comms) -> Option<Logged> {
    let header = &fields["header"];
    let metadata = &fields["metadata"];
    let prefix = if fields.get("p2p_perf").is_some() { "p2p" } else { "coll" };
    let perf = &fields[format!("{prefix}_perf")];

    let rank = whole(&header["rank"])? as u32;
    let size = whole(&header["n_ranks"])? as u32;
    let comm = comms.named(header["id"].as_str()?);
    comms[comm].size = Some(size);

    let op = words::op(perf[prefix].as_str()?);
    let shares = if op.counts_per_rank() { size } else { 1 };
    let duration = micros_as_nanos(&perf[format!("{prefix}_exec_time_us")])?;
    let channels = perf["event_trace_ts"]["kernel_events"].as_array();
    let channel_starts =
        channels.into_iter().flatten().filter_map(|channel| micros_as_nanos(&channel["kernel_start_ts"]));
    let start_by_log = micros_as_nanos(&metadata["dump_timestamp_us"]).map(|logged| logged - duration);
    Some(Logged {
        process: LoggingProcess {
            host: metadata["hostname"].as_str().unwrap_or_default().to_owned(),
            pid: whole(&metadata["pid"]).unwrap_or(rank.into()),
        },
        member: Membership { comm, rank: CommRank(rank) },
        op,
        seq: whole(&perf[format!("{prefix}_sn")])?,
        bytes: whole(&perf[format!("{prefix}_msg_size_bytes")])?.checked_mul(shares.into()),
        peer: whole(&perf[format!("{prefix}_peer")]).map(|peer| CommRank(peer as u32)),
        channels: channels.map(|channels| channels.len() as u32),
        start: LocalTime(channel_starts.min().or(start_by_log).unwrap_or(0)),
        duration,
    })
}

fn micros_as_nanos(value: &Value) -> Option<Nanos> {
    let micros = value.as_i64().or(value.as_f64().map(|micros| micros as i64))?;
    (0..MOST_MICROS).contains(&micros).then(|| micros * 1000)
}

/// A process gets its rank in the largest communicator, unless another process has that rank. The records of the
/// largest communicators must come first.
fn assign_ranks(records: &[Logged]) -> FxHashMap<Membership, Rank> {
    let largest = records.first().map(|record| record.member.comm);
    let mut free = FreeRanks::default();
    let mut by_process = FxHashMap::default();
    let mut by_member = FxHashMap::default();
    for Logged { process, member, .. } in records {
        let rank = *by_member.entry(*member).or_insert_with(|| match by_process.get(process) {
            // A process that drives several GPUs has several ranks in the largest communicator.
            Some(&rank) if Some(member.comm) != largest => rank,
            _ => free.take_from(Rank(member.rank.0)),
        });
        by_process.entry(process).or_insert(rank);
    }
    by_member
}

fn add_record(record: Logged, ranks: &FxHashMap<Membership, Rank>, parsed: &mut Parsed) {
    let comm = record.member.comm;
    let rank = ranks[&record.member];
    parsed.comms[comm].members.insert(rank);
    if !record.process.host.is_empty() {
        parsed.rank(rank).info.host.get_or_insert(record.process.host);
    }

    let lane = LooseLane::Gpu(format!("comm {}", parsed.comms[comm].name));
    let span = LooseSpan {
        name: record.op.name().into(),
        interval: Interval::new(record.start, record.start + record.duration),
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
        peer: record.peer.and_then(|rank| ranks.get(&Membership { comm, rank }).copied()),
        links: record.channels,
        duration: Some(record.duration),
        ..Kind::default()
    };
    parsed.entries.push(Entry::new(rank, Some(record.seq), kind));
}
