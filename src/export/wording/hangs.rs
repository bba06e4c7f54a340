//! The words of the findings on hangs and mismatches.

use super::{Finding, described, listed};
use crate::analysis::hangs::{Hang, HangDiagnosis, Mismatch, Stalled};
use crate::export::units::time;
use crate::model::Job;

/// A mismatch's sentence has so many calls. The table has all.
const MOST_CALLS: usize = 4;

pub fn finding(job: &Job, diagnosis: &HangDiagnosis) -> Finding {
    match diagnosis {
        HangDiagnosis::Stalled(found) => Finding::new(job, "stalled", &found.ranks, stalled(job, found)),
        HangDiagnosis::Mismatch(found) => Finding::new(job, "mismatch", &found.odd_ranks, mismatch(job, found)),
        HangDiagnosis::Hang(found) => Finding::new(job, "hang", &found.missing, hang(job, found)),
    }
}

fn stalled(job: &Job, stalled: &Stalled) -> String {
    let count = if stalled.hangs > 1 { format!(" in {} operations", stalled.hangs) } else { String::new() };
    format!("The job hangs{count} because of {}.", described(job, &stalled.ranks))
}

fn mismatch(job: &Job, mismatch: &Mismatch) -> String {
    let mut calls = Vec::new();
    for callers in mismatch.calls.iter().take(MOST_CALLS) {
        calls.push(format!("rank {} called {}", listed(&callers.ranks), callers.call));
    }
    format!(
        "Ranks disagree about operation {} of communicator {}: {}. Look at {}.",
        mismatch.seq,
        job.comm(mismatch.comm).name,
        calls.join("; "),
        described(job, &mismatch.odd_ranks)
    )
}

fn hang(job: &Job, hang: &Hang) -> String {
    let how_long = hang.waited.map_or(String::new(), |nanos| format!(" for {}", time(nanos)));
    let others = if !hang.missing.is_empty() {
        format!("rank {} never came", listed(&hang.missing))
    } else if !hang.absent.is_empty() {
        format!("rank {} is not in the input", listed(&hang.absent))
    } else {
        "all ranks in the input came".to_owned()
    };
    let in_kernel = hang.stuck_in.as_ref().map_or(String::new(), |places| format!(" In the kernel, {places}."));
    format!(
        "A hang in {} {} of communicator {}: rank {} waited{how_long}, and {others}.{in_kernel}",
        hang.op.name(),
        hang.seq,
        job.comm(hang.comm).name,
        listed(&hang.waiting)
    )
}
