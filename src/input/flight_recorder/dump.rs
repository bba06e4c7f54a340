//! One rank's dump, with its calls in their process groups.

use super::calls::{self, GroupCalls, GroupFacts, Outcome, Placed};
use super::fields::{self, DumpFields, Record};
use super::status::{self, Status};
use crate::input::loose::{LooseLane, LooseSpan, LooseSpans};
use crate::input::parsed::Wanted;
use crate::input::ranks::{RankList, RankLists, rank_in_name};
use crate::input::{text, words};
use crate::model::{Interval, LocalTime, Nanos, Rank, ThreadId, intern};
use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;
use serde_json::json;
use std::path::{Path, PathBuf};

const NANOS_PER_MILLI: Nanos = 1_000_000;
/// PyTorch's default for NCCL, which stands in for the timeout of a dump that has none.
const DEFAULT_TIMEOUT: Nanos = 600_000 * NANOS_PER_MILLI;
/// A longer number at the end of a name is a pid or a time.
const MOST_RANK_DIGITS: usize = 5;

pub struct Dump {
    pub path: PathBuf,
    pub rank: Rank,
    /// Those that it has entries of, in order of their first.
    pub groups: Vec<Group>,
    /// By the groups' names. It may have more groups than the entries do.
    pub statuses: FxHashMap<String, Status>,
    /// It has every entry that the process has made.
    pub is_whole: bool,
    /// From its first call to its last.
    pub time: Option<Interval<LocalTime>>,
    /// The longest of its groups' timeouts.
    pub timeout: Nanos,
    pub spans: LooseSpans,
}

/// A process group in one rank's dump.
pub struct Group {
    pub name: String,
    pub description: Option<String>,
    pub members: Option<RankList>,
    pub is_gloo: bool,
    /// The library's name and version.
    pub library: Option<String>,
    pub calls: GroupCalls,
}

/// A dump doesn't say its rank. PyTorch appends that to a prefix of the user's choice, and a script may put it into the
/// name of the file or of its folder.
pub fn rank_of(path: &Path) -> Option<Rank> {
    let name = path.file_name()?.to_string_lossy().to_lowercase();
    let digits = name.rsplit(|c: char| !c.is_ascii_digit()).next().unwrap_or("");
    let is_appended = digits.len() <= MOST_RANK_DIGITS && !name.contains("rank");
    let appended = digits.parse().ok().filter(|_| is_appended).map(Rank);
    let folder = path.parent().filter(|folder| folder.file_name().is_some_and(is_named_for_rank));
    appended.or_else(|| rank_in_name(path)).or_else(|| rank_in_name(folder?))
}

fn is_named_for_rank(name: &std::ffi::OsStr) -> bool {
    name.to_string_lossy().to_lowercase().contains("rank")
}

impl Dump {
    /// What a hang left behind is at the end of a dump, so one that is cut short is an error.
    pub fn read(path: &Path, wanted: Wanted, lists: &RankLists) -> Result<Dump> {
        fields::parse(&text::read(path, None)?.bytes, |fields| {
            let rank = rank_of(path).context("a dump doesn't say its rank, so its name must, as in _dump_3")?;
            let records = &fields.entries;
            let statuses = status::by_name(fields);
            let mut groups = Vec::new();
            for entries in by_group(records)? {
                groups.push(group(&entries, fields, &statuses, lists));
            }
            let timeout = records.iter().filter_map(timeout).max().unwrap_or(DEFAULT_TIMEOUT);
            let spans = if wanted.drawn_spans { spans(records) } else { LooseSpans::default() };
            let time = time_of(records);
            Ok(Dump {
                path: path.to_owned(),
                rank,
                groups,
                statuses,
                is_whole: is_whole(records),
                time,
                timeout,
                spans,
            })
        })
    }
}

/// From the first call of a dump to its last.
pub fn time_of(records: &[Record]) -> Option<Interval<LocalTime>> {
    records.iter().filter_map(created).map(|time| Interval::new(time, time)).reduce(Interval::hull)
}

fn created(record: &Record) -> Option<LocalTime> {
    record.time_created_ns.map(local_time)
}

fn local_time(nanos: i64) -> LocalTime {
    LocalTime(nanos.clamp(0, LocalTime::LATEST.0))
}

fn timeout(record: &Record) -> Option<Nanos> {
    let millis = record.timeout_ms.filter(|&millis| millis > 0)?;
    Some(millis.saturating_mul(NANOS_PER_MILLI).min(LocalTime::LATEST.0))
}

fn is_gloo(record: &Record) -> bool {
    record.name().starts_with("gloo")
}

fn has_ended(record: &Record) -> bool {
    record.is_completed() || record.retired
}

fn is_whole(records: &[Record]) -> bool {
    records.iter().any(has_ended) && records.iter().zip(0..).all(|(record, id)| record.record_id.unwrap_or(id) == id)
}

/// When the watchdog gave up, if it did. Its abort lets the kernels end, so the entries that it ended look completed.
fn time_of_abort(records: &[Record]) -> Option<LocalTime> {
    let last_call = time_of(records)?.end;
    let mut deadlines = Vec::new();
    for record in records.iter().filter(|record| record.retired) {
        if let (Some(created), Some(timeout)) = (created(record), timeout(record))
            && record.time_discovered_completed_ns.map(local_time) > Some(last_call.max(created + timeout))
        {
            deadlines.push(created + timeout);
        }
    }
    deadlines.into_iter().min()
}

fn outcome(record: &Record, abort: Option<LocalTime>) -> Outcome {
    if record.is_completed() {
        let is_after_abort = abort.is_some() && record.time_discovered_completed_ns.map(local_time) > abort;
        if is_after_abort { Outcome::Failed } else { Outcome::Completed }
    } else if record.retired {
        // Gloo has no events, so none of its entries is ever `completed`.
        if is_gloo(record) { Outcome::Retired } else { Outcome::Failed }
    } else if record.state() == "started" {
        Outcome::Started
    } else {
        Outcome::Scheduled
    }
}

/// Each group's entries. Their times rise strictly, so that they give the order of a rank's calls across its groups.
fn by_group<'a>(records: &'a [Record<'a>]) -> Result<Vec<Vec<Placed<'a>>>> {
    let abort = time_of_abort(records);
    let mut groups: Vec<Vec<Placed>> = Vec::new();
    let mut places = FxHashMap::default();
    let mut ops = FxHashMap::default();
    let mut threads = FxHashMap::default();
    let mut callers = FxHashMap::default();
    let mut last_time = None;
    for record in records {
        let group = record.process_group.as_ref().context("an entry has no process_group")?;
        ensure!(record.profiling_name.is_some(), "an entry has no profiling_name");
        ensure!(record.collective_number().or(record.p2p_seq_id).is_some(), "an entry has no sequence number");
        let time = created(record).map(|time| last_time.map_or(time, |last: LocalTime| time.max(last + 1)));
        last_time = time.or(last_time);
        let next_thread = ThreadId::new(threads.len() as u32);
        let thread = record.thread_id.as_ref().map(|id| *threads.entry(id).or_insert(next_thread));
        let op = *ops.entry(record.name()).or_insert_with(|| words::op(record.name()));
        let caller = record.caller.as_ref();
        let called_from = caller.map(|frame| *callers.entry(frame).or_insert_with(|| intern(&frame.to_string())));
        let place = *places.entry(&group.name).or_insert(groups.len());
        if place == groups.len() {
            groups.push(Vec::new());
        }
        groups[place].push(Placed { record, op, time, thread, called_from, outcome: outcome(record, abort) });
    }
    Ok(groups)
}

fn group(entries: &[Placed], dump: &DumpFields, statuses: &FxHashMap<String, Status>, lists: &RankLists) -> Group {
    let first = entries[0].record;
    let group = first.process_group.as_ref().expect("the entries were sorted by their group");
    let name = &*group.name.0;
    let members = dump.pg_config.get(name).and_then(|config| lists.parse(&config.members()?));
    let facts = GroupFacts {
        size: members.as_ref().map(|list| list.ranks.len()),
        // Gloo's status counts sends and receives too, which have no entries.
        status: statuses.get(name).copied().filter(|_| !is_gloo(first)),
        may_be_only_active: !entries.iter().any(|entry| has_ended(entry.record)) && !has_ended(&dump.entries[0]),
        is_wrapped: dump.entries[0].record_id.is_some_and(|id| id > 0) && std::ptr::eq(first, &dump.entries[0]),
    };
    let version = dump.comm_lib_version.as_ref().filter(|version| !version.is_empty());
    Group {
        name: name.to_owned(),
        description: group.description.as_ref().map(|description| description.0.to_string()),
        members,
        is_gloo: is_gloo(first),
        library: version.filter(|_| first.name().starts_with("nccl")).map(|version| format!("NCCL {version}")),
        calls: calls::read(entries, &facts),
    }
}

/// A dump has only the time at which a call was made, so the call is drawn as an instant.
fn spans(records: &[Record]) -> LooseSpans {
    let mut spans = LooseSpans::default();
    for record in records {
        let (Some(time), Some(group)) = (created(record), &record.process_group) else { continue };
        let is_p2p = record.is_p2p || record.peer().is_some();
        let seq = record.p2p_seq_id.filter(|_| is_p2p).or(record.collective_number());
        let arguments = json!({"seq": seq, "state": record.state(), "input_sizes": record.input_sizes});
        let span = LooseSpan {
            name: record.name().into(),
            interval: Interval::new(time, time),
            activity: None,
            launched_at: None,
            arguments: Some(arguments.to_string().into()),
        };
        spans.add(LooseLane::Host(format!("calls of group {}", group.name.0)), span);
    }
    spans
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_is_found_after_any_prefix_and_in_a_folders_name() {
        for (path, rank) in [
            ("node1.cluster_dump_5", Some(5)),
            ("worker0_dump_12", Some(12)),
            ("nccl_trace_rank_3.1", Some(3)),
            ("_dump_7.gz", Some(7)),
            ("rank_4/trace.pkl", Some(4)),
            ("run_4/trace.pkl", None),
        ] {
            assert_eq!(rank_of(Path::new(path)), rank.map(Rank), "{path}");
        }
    }
}
