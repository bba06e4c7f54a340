//! Where the time goes, in a few sentences.

use super::performance::Group;
use super::ranks::Shares;
use super::table::{time, total};
use super::waits::Wait;
use crate::model::job::{Job, Source};
use std::collections::BTreeMap;

fn percent(part: i64, whole: i64) -> String {
    format!("{:.0}%", 100.0 * part as f64 / whole.max(1) as f64)
}

fn of_gpus(shares: &BTreeMap<u32, Shares>) -> String {
    let known = || shares.values().filter_map(|shares| shares.span.zip(shares.rest));
    let timed = || shares.values().filter_map(|shares| shares.span.zip(shares.communication));
    if known().next().is_some() {
        let span = total(known().map(|(span, _)| span));
        let share = |part: fn(super::ranks::Rest) -> i64| percent(total(known().map(|(_, rest)| part(rest))), span);
        let (compute, exposed, idle) =
            (share(|rest| rest.compute), share(|rest| rest.exposed), share(|rest| rest.idle));
        format!(
            "Of {} on the mean rank, {compute} is compute, {exposed} exposed communication and {idle} idle.",
            time(span / known().count() as i64)
        )
    } else if timed().next().is_some() {
        let span = total(timed().map(|(span, _)| span));
        format!(
            "Of {} on the mean rank, {} is in timed operations.",
            time(span / timed().count() as i64),
            percent(total(timed().map(|each| each.1)), span)
        )
    } else {
        "The input has no GPU events.".to_owned()
    }
}

/// It is no all-clear if most of a capture's operations could not be looked at.
fn without_finding(job: &Job) -> String {
    let captured = || job.entries.iter().filter(|entry| job.comms[entry.series.comm].source == Source::Capture);
    let (untimed, all) = (captured().filter(|entry| entry.gpu.is_none()).count(), captured().count());
    if 2 * untimed > all {
        format!(
            "No finding, but {untimed} of {all} calls have no GPU time, so a slow rank or link may have gone unseen."
        )
    } else {
        "No finding: no rank or link is to blame, and nothing hangs.".to_owned()
    }
}

/// The few operations that were long enough to be measured say nothing about where the time of all of them goes.
fn too_short_for_polling(groups: &[Group]) -> Option<String> {
    let all: usize = groups.iter().map(|group| group.members.len()).sum();
    let without_latency = groups.iter().filter(|group| group.latencies.counted.is_empty());
    let too_short = without_latency.flat_map(|group| &group.members).filter(|each| each.is_polled).count();
    (2 * too_short > all).then(|| {
        format!(
            "Once all ranks are there, {too_short} of {all} operations are too short for polling to measure. \
             CCLSCOPE_TIMING=stream measures them in windows."
        )
    })
}

pub fn sentences(
    job: &Job,
    groups: &[Group],
    waits: &[Wait],
    shares: &BTreeMap<u32, Shares>,
    is_healthy: bool,
) -> Vec<String> {
    let spent = total(groups.iter().map(|group| group.latencies.sample.sum()));
    let mut sentences = Vec::from_iter((is_healthy && !job.entries.is_empty()).then(|| without_finding(job)));
    sentences.extend((spent == 0 || shares.values().any(|shares| shares.span.is_some())).then(|| of_gpus(shares)));
    match groups.first() {
        None if job.entries.is_empty() => {
            sentences.push("The input has no communication through a collective library.".to_owned())
        }
        None => sentences.push("All operations are left out as warm-up.".to_owned()),
        Some(_) if let Some(sentence) = too_short_for_polling(groups) => sentences.push(sentence),
        Some(_) if spent == 0 => {}
        Some(group) => {
            let rate =
                group.bandwidths()[1].map_or(String::new(), |rate| format!(", at a bus bandwidth of {rate:.3} GB/s"));
            let (count, mean, share) = (
                group.latencies.sample.count(),
                time(group.latencies.sample.mean().unwrap_or(0)),
                percent(group.latencies.sample.sum(), spent),
            );
            sentences.push(format!(
                "Once all ranks are there, {} takes the most time ({share}): {count} of {mean} on average{rate}.",
                group.name()
            ));
        }
    }
    if !waits.is_empty() {
        let inside =
            total(job.entries.iter().filter_map(|entry| entry.gpu.map(|(start, end)| end - start).or(entry.duration)));
        let (waited, mut caused) = (total(waits.iter().map(|wait| wait.nanos)), BTreeMap::<u32, f64>::new());
        for wait in waits {
            let causes = wait.causes.iter().filter(|(cause, _)| cause.is_among_equals);
            causes.for_each(|(cause, share)| *caused.entry(cause.rank).or_default() += wait.nanos as f64 * share);
        }
        let is_most = |&(rank, nanos): &(u32, f64)| {
            is_healthy && waited > inside / 2 && nanos > waited as f64 * 0.7 && !job.ranks[&rank].on_cpu
        };
        let most = caused.into_iter().find(is_most).map(|(rank, _)| {
            format!(" Most of that is for {}, but too little speaks against it for blame.", job.describe(rank))
        });
        let at_least = if job.entries.iter().any(|entry| entry.errors.any()) { "at least " } else { "" };
        sentences.push(format!(
            "Waiting for the last rank to come is {at_least}{} of the time in operations.{}",
            percent(waited, inside),
            most.unwrap_or_default()
        ));
    }
    let [waited, copied] = [0, 1].map(|kind| total(job.ranks.values().filter_map(|data| Some(data.phases?[kind]))));
    if waited > 0 || copied > 0 {
        let all = waited.saturating_add(copied);
        sentences.push(format!(
            "Inside the kernels, {} is waiting for a peer and {} moving data.",
            percent(waited, all),
            percent(copied, all)
        ));
    }
    sentences
}
