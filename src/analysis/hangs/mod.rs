//! Operations that never ended: who waits, who never came, and who is at the root.

mod found;
mod mismatches;
mod roots;
mod search;

pub use found::{Hang, HangDiagnosis, Mismatch, Stalled};

use super::figures::micros;
use super::rules::Rules;
use super::table::{RankList, table};
use crate::model::{Job, Nanos, Rank};
use mismatches::MismatchRow;
use std::collections::BTreeSet;

/// This many hangs get findings of their own. The table has all.
const MOST_FINDINGS: usize = 4;

table! {
    /// A row is the first hung operation of a communicator, or of a sender and a receiver.
    #[table(key = "hangs", title = "Operations that hang")]
    pub struct HangRow {
        /// The communicator.
        pub comm: String,
        /// The operation's number.
        pub seq: u64,
        /// The operation.
        pub op: &'static str,
        /// The ranks that wait in it.
        pub waiting_ranks: RankList,
        /// The ranks that never came, or whose kernels never started.
        pub missing_ranks: RankList,
        /// The members that are not in the input.
        pub absent_ranks: RankList,
        /// The longest wait.
        pub waited_us: Option<f64>,
        /// With probes and in a [burst](settings.md#bursts): the primitives that kernels stand in, and the peers that
        /// they wait for.
        pub stuck_in: Option<String>,
    }
}

pub struct Hangs {
    pub rows: Vec<HangRow>,
    pub mismatch_rows: Vec<MismatchRow>,
    /// The ranks at the root.
    pub stalled: BTreeSet<Rank>,
    pub diagnoses: Vec<HangDiagnosis>,
}

/// `timeout` replaces the rules' time after which a wait is a hang.
pub fn find(job: &Job, timeout: Option<Nanos>, rules: &Rules) -> Hangs {
    let by_series = search::first_hangs(job, timeout, rules);
    let mismatches = mismatches::first_mismatches(job);
    let mut hangs = Vec::from_iter(by_series.values());
    let mut stalled = roots::find(job, &hangs, rules);
    for (series, mismatch) in &mismatches {
        // All ranks came, so the disagreement is why it hangs.
        if by_series.get(series).is_some_and(|hang| hang.missing.is_empty()) {
            stalled.extend(&mismatch.odd_ranks);
        }
    }
    // The hangs that wait for a root come first.
    hangs.sort_by_cached_key(|hang| hang.missing.is_disjoint(&stalled));

    let mismatch_rows = mismatches::rows(job, mismatches.values());
    let mut diagnoses = Vec::new();
    if !stalled.is_empty() {
        diagnoses.push(HangDiagnosis::Stalled(Stalled { ranks: stalled.clone(), hangs: hangs.len() }));
    }
    diagnoses.extend(mismatches.into_values().map(HangDiagnosis::Mismatch));
    diagnoses.extend(hangs.iter().take(MOST_FINDINGS).map(|&hang| HangDiagnosis::Hang(hang.clone())));
    Hangs { rows: hangs.iter().map(|hang| row(job, hang)).collect(), mismatch_rows, stalled, diagnoses }
}

fn row(job: &Job, hang: &Hang) -> HangRow {
    HangRow {
        comm: job.comm(hang.comm).name.clone(),
        seq: hang.seq,
        op: hang.op.name(),
        waiting_ranks: RankList::of(&hang.waiting),
        missing_ranks: RankList::of(&hang.missing),
        absent_ranks: RankList::of(&hang.absent),
        waited_us: hang.waited.map(micros),
        stuck_in: hang.stuck_in.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::synthetic::{MS, SyntheticJob};
    use crate::model::{Kind, Time};
    use std::sync::Arc;

    fn hangs_of(job: &Job) -> Hangs {
        find(job, None, &Rules::default())
    }

    fn stalled(job: &Job) -> Vec<u32> {
        RankList::of(&hangs_of(job).stalled).0
    }

    /// After `earlier` operations of a second each, rank 2 doesn't come to one in which the others wait so long.
    fn rank_2_missing(earlier: i64, waited_ms: i64) -> Job {
        let mut synthetic = SyntheticJob::new(3);
        let comm = synthetic.comm(&[0, 1, 2]);
        for second in 0..earlier {
            synthetic.all_reduce(comm, &[second * 1000, second * 1000, second * 1000 + 999]);
        }
        synthetic.pending(comm, &[0, 1], earlier * 1000, earlier * 1000 + waited_ms);
        synthetic.finish(earlier * 1000 + waited_ms)
    }

    #[test]
    fn a_wait_is_a_hang_once_it_is_long_for_the_job() {
        assert_eq!(stalled(&rank_2_missing(0, 499)), [0; 0]);
        assert_eq!(stalled(&rank_2_missing(0, 500)), [2]);
        assert_eq!(stalled(&rank_2_missing(10, 1999)), [0; 0]);
        assert_eq!(stalled(&rank_2_missing(10, 2000)), [2]);
        assert_eq!(find(&rank_2_missing(10, 100), Some(100 * MS), &Rules::default()).rows.len(), 1);
    }

    #[test]
    fn an_input_that_cannot_show_the_wait_or_the_absence_blames_nobody() {
        let mut job = rank_2_missing(0, 900);
        job.ranks.get_mut(&Rank(2)).unwrap().info.last_alive = None;
        assert_eq!(hangs_of(&job).rows[0].missing_ranks, RankList(vec![]));
        job.comms[0].shows.pending_operations = false;
        assert_eq!(hangs_of(&job).rows, []);
    }

    #[test]
    fn a_rank_that_waits_elsewhere_is_not_the_root_and_the_hang_at_the_root_comes_first() {
        let mut synthetic = SyntheticJob::new(3);
        let first = synthetic.comm(&[0, 1]);
        let second = synthetic.comm(&[1, 2]);
        synthetic.pending(first, &[0], 0, 900);
        synthetic.pending(second, &[1], 0, 900);
        let job = synthetic.finish(900);
        assert_eq!(stalled(&job), [2]);
        assert_eq!(hangs_of(&job).rows[0].comm, "1");
    }

    #[test]
    fn of_ranks_that_wait_for_each_other_the_fewest_are_the_root() {
        let mut synthetic = SyntheticJob::new(4);
        let first = synthetic.comm(&[0, 1, 2]);
        let second = synthetic.comm(&[0, 1, 2]);
        let outside_the_circle = synthetic.comm(&[0, 3]);
        synthetic.pending(first, &[0, 1], 0, 900);
        synthetic.pending(second, &[2], 0, 900);
        synthetic.pending(outside_the_circle, &[3], 0, 900);
        assert_eq!(stalled(&synthetic.finish(900)), [2]);
    }

    #[test]
    fn if_all_ranks_came_the_root_is_the_one_that_died_first() {
        let mut synthetic = SyntheticJob::new(3);
        let comm = synthetic.comm(&[0, 1, 2]);
        synthetic.pending(comm, &[0, 1, 2], 0, 900);
        let mut job = synthetic.finish(900);
        assert_eq!(stalled(&job), [0; 0]);
        job.ranks.get_mut(&Rank(1)).unwrap().info.last_alive = Some(Time(100 * MS));
        assert_eq!(stalled(&job), [1]);
    }

    #[test]
    fn if_all_ranks_came_the_root_is_the_one_that_disagrees() {
        let mut synthetic = SyntheticJob::new(3);
        let comm = synthetic.comm(&[0, 1, 2]);
        let odd = &mut synthetic.pending(comm, &[0, 1, 2], 0, 900)[1];
        odd.kind = Arc::new(Kind { bytes: Some(8), ..Kind::clone(&odd.kind) });
        let job = synthetic.finish(900);
        assert_eq!(stalled(&job), [1]);
        let calls = Vec::from_iter(hangs_of(&job).mismatch_rows.into_iter().map(|row| row.call));
        assert_eq!(calls, ["all_reduce of 8 bytes", "all_reduce of 1024 bytes"]);
    }
}
