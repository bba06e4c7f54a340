//! Which of the ranks that others waited for are at fault.

use super::Finding;
use super::onset::{self, Delay};
use super::operations::Measured;
use super::table::{Table, median, micros, row, time, total};
use super::waits::Wait;
use crate::model::job::{Job, Series, Source, waits_for_all};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// A straggler's own lateness is at least this share of the time, and so many times the usual among its peers.
const LEAST_SHARE: f64 = 0.05;
const LEAST_RATIO: i64 = 4;
/// It is late so often, or once by this much.
const LEAST_TIMES: usize = 3;
const STALL_NANOS: i64 = 200_000_000;
/// Before the first operation, ranks are still setting up.
const FIRST_STALL_NANOS: i64 = 1_000_000_000;
/// Ranks on CPU threads are held up by the scheduler, for up to so long and up to this share of the time.
const TIME_SLICE_NANOS: i64 = 12_000_000;
const LEAST_SHARE_ON_CPU: f64 = 0.2;

#[derive(Default)]
struct Record<'a> {
    times_last: u64,
    caused: f64,
    /// The communicators on which its delays made others wait.
    reached: BTreeSet<usize>,
    /// Where it was late by its own doing among equals, and where it stalled.
    late: Vec<(i64, &'a Wait)>,
    stalls: Vec<(i64, &'a Wait)>,
}

/// For each series, the time that its timed operations stand for, and how many they are. Others may lie between them.
fn covered(job: &Job, operations: &[Measured]) -> BTreeMap<Series, (i64, usize)> {
    let of_series = |series: &[Measured]| {
        let timed: Vec<_> = series.iter().filter(|each| each.latency.is_some() || each.arrivals.is_some()).collect();
        let period = |pair: &[&Measured]| {
            let elapsed = pair[1].arrivals.zip(pair[0].arrivals).map(|(later, earlier)| later.1 - earlier.1);
            let longest = || pair[1].entries(job).filter_map(|entry| entry.nanos()).max().unwrap_or(0);
            elapsed.map_or_else(longest, |elapsed| {
                elapsed / (pair[1].instance.seq - pair[0].instance.seq).clamp(1, 1 << 40) as i64
            })
        };
        (series[0].instance.series, (total(timed.windows(2).map(period)), timed.len()))
    };
    operations.chunk_by(|a, b| a.instance.series == b.instance.series).map(of_series).collect()
}

/// The ranks that may have been held up by one that isn't in the input, where nothing shows it.
fn out_of_sight(job: &Job) -> BTreeSet<u32> {
    let is_partial =
        |comm: &&crate::model::job::Comm| comm.size.is_some_and(|size| job.members_in_input(comm) < size as usize);
    let partial = job.comms.iter().filter(is_partial).filter(|comm| job.comms.len() > 1 || comm.is_mixed);
    partial.flat_map(|comm| &comm.members).copied().collect()
}

fn delay(operations: &[Measured], wait: &Wait, nanos: i64) -> Option<Delay> {
    operations[wait.operation].arrivals.map(|(_, time, _)| Delay { time, nanos })
}

/// For each series, how late its last ranks came, in order of time.
fn all_delays(operations: &[Measured], waits: &[Wait]) -> BTreeMap<Series, Vec<Delay>> {
    let mut delays: BTreeMap<Series, Vec<Delay>> = BTreeMap::new();
    for wait in waits.iter().filter(|wait| !operations[wait.operation].is_first) {
        delays.entry(operations[wait.operation].instance.series).or_default().extend(delay(
            operations,
            wait,
            wait.lateness,
        ));
    }
    delays
}

/// The evidence that a rank has turned slow, on any of its communicators.
fn turned_slow(
    job: &Job,
    operations: &[Measured],
    record: &Record,
    delays: &BTreeMap<Series, Vec<Delay>>,
    share: f64,
) -> Option<String> {
    let mut by_series: BTreeMap<Series, Vec<(Delay, &Measured)>> = BTreeMap::new();
    for &(own, wait) in &record.late {
        let operation = &operations[wait.operation];
        by_series
            .entry(operation.instance.series)
            .or_default()
            .extend(delay(operations, wait, own).zip(Some(operation)));
    }
    by_series.into_iter().find_map(|(series, late)| {
        let own: Vec<Delay> = late.iter().map(|&(delay, _)| delay).collect();
        let onset = onset::find(&own, delays.get(&series)?, share)?;
        let first = late[onset.first].1;
        Some(format!(
            "Since {} {} of communicator {} it has come late {} times by its own doing, by {} on average.",
            first.name(),
            first.instance.seq,
            job.comms[series.comm].name,
            onset.count,
            time(onset.nanos / onset.count as i64)
        ))
    })
}

pub fn judge(job: &Job, operations: &[Measured], waits: &[Wait]) -> (Table, Vec<Finding>) {
    let mut records: BTreeMap<u32, Record> = BTreeMap::new();
    for (.., rank) in
        operations.iter().filter(|each| !each.op.is_p2p() && !each.is_warmup).filter_map(Measured::known_arrivals)
    {
        records.entry(rank).or_default().times_last += 1;
    }
    let (covered, series_of) = (covered(job, operations), |wait: &Wait| operations[wait.operation].instance.series);
    let mut latenesses: BTreeMap<Series, Vec<i64>> = BTreeMap::new();
    waits.iter().for_each(|wait| latenesses.entry(series_of(wait)).or_default().push(wait.lateness));
    let usual: BTreeMap<_, _> = latenesses
        .into_iter()
        .map(|(series, all)| (series, median(all.iter().copied()).filter(|_| all.len() > 2).unwrap_or(0)))
        .collect();
    for wait in waits.iter().filter(|wait| !operations[wait.operation].is_warmup) {
        let (operation, series) = (&operations[wait.operation], series_of(wait));
        for &(cause, share) in &wait.causes {
            let record = records.entry(cause.rank).or_default();
            record.caused += wait.nanos as f64 * share;
            record.reached.extend((share > 0.2 && cause.is_among_equals).then_some(series.comm));
        }
        // Another profiler's own start holds ranks up too.
        let least = if !operation.is_first {
            STALL_NANOS
        } else if job.comms[series.comm].source == Source::Capture {
            FIRST_STALL_NANOS
        } else {
            i64::MAX
        };
        for &(rank, own) in &wait.late {
            let record = records.entry(rank).or_default();
            if wait.is_among_equals
                && !operation.is_first
                && own > if job.ranks[&rank].on_cpu { TIME_SLICE_NANOS } else { 0 }
            {
                record.late.push((own, wait));
            }
            let stands_out = own / 10 >= usual[&series] && covered[&series].1 > 2;
            if waits_for_all(operation.op) && own >= least && (stands_out || wait.is_among_equals) {
                record.stalls.push((own, wait));
            }
        }
    }

    let own = |rank: &u32| records.get(rank).map_or(0, |record| total(record.late.iter().map(|late| late.0)));
    let (hidden, mut findings, mut usual_own) = (out_of_sight(job), Vec::new(), BTreeMap::new());
    let delays = all_delays(operations, waits);
    let mut worst_first: Vec<_> = records.iter().collect();
    worst_first.sort_by_key(|(_, record)| Reverse((record.caused as i64, record.times_last)));
    let mut table = Table::new(
        "stragglers",
        "Ranks that others waited for",
        "rank host device times_last caused_wait_us own_delay_us blamed",
    );
    for (&rank, record) in worst_first {
        let (data, who) = (&job.ranks[&rank], job.describe(rank));
        let share = if data.on_cpu { LEAST_SHARE_ON_CPU } else { LEAST_SHARE };
        let is_much = |nanos: i64, series| nanos as f64 >= covered[&series].0 as f64 * share;
        let spread = match record.reached.len() {
            0 | 1 => String::new(),
            count => format!(", on {count} communicators"),
        };
        let harm = format!("Other ranks waited {} in all for it{spread}.", time(record.caused as i64));
        let mut often = || {
            let mut by_series: BTreeMap<Series, i64> = BTreeMap::new();
            record.late.iter().for_each(|(own, wait)| *by_series.entry(series_of(wait)).or_default() += own / 1024);
            let (series, _) =
                by_series.iter().max_by_key(|(_, nanos)| **nanos).map(|(series, nanos)| (*series, *nanos))?;
            let comm = &job.comms[series.comm];
            let peers = *usual_own.entry(series.comm).or_insert_with(|| {
                median(comm.members.iter().filter(|rank| job.ranks.contains_key(rank)).map(own)).unwrap_or(0)
            });
            let steady = own(&rank) - record.late.iter().map(|late| late.0).max()?;
            // By chance each rank is the last now and then, and in a few operations one may be so most of the time.
            let (count, all) = (record.late.len(), by_series.keys().map(|series| covered[series].1).sum::<usize>());
            let is_beyond_chance = count >= 20 || (count >= LEAST_TIMES && 2 * count >= all) || steady >= STALL_NANOS;
            (is_beyond_chance && is_much(steady, series) && own(&rank) / LEAST_RATIO >= peers).then(|| {
                let mean = time(own(&rank) / count as i64);
                format!("The job is held up by {who}. By its own doing it came late to {count} of {all} collectives, by {mean} on average, mostly on communicator {}. {harm}", comm.name)
            })
        };
        let once = || {
            let &(own, wait) = record
                .stalls
                .iter()
                .max_by_key(|stall| stall.0)
                .filter(|(own, wait)| is_much(*own, series_of(wait)))?;
            let operation = &operations[wait.operation];
            let (name, seq, comm) = (operation.name(), operation.instance.seq, &job.comms[series_of(wait).comm].name);
            Some(format!(
                "The job was held up by {who}. By its own doing it came {} late to {name} {seq} of communicator {comm}. {harm}",
                time(own)
            ))
        };
        let lately = || {
            let evidence = turned_slow(job, operations, record, &delays, share)?;
            Some(format!("The job is held up by {who}, which has turned slow. {evidence} {harm}"))
        };
        let text = often().or_else(lately).or_else(once).filter(|_| !hidden.contains(&rank));
        if text.is_some() || record.times_last > 0 || record.caused >= 1.0 {
            row!(
                table,
                rank,
                data.host,
                data.device,
                record.times_last,
                micros(record.caused.round() as i64),
                micros(own(&rank)),
                text.is_some()
            );
        }
        findings.extend(text.map(|text| Finding { kind: "straggler", ranks: vec![rank], text }));
    }
    (table, findings)
}
