//! Operations that never ended: who waits, who never came, and who is at the root.

mod chains;
mod circles;
mod deadlocks;
mod found;
mod gpus;
mod history;
pub mod last_calls;
mod mismatches;
mod patterns;
mod roots;
mod search;
mod setup;
mod unchecked;

pub use found::{BlindSpot, Cause, Hang, HangDiagnosis, Mismatch, Numbered, Stalled};

use super::figures::micros;
use super::rules::Rules;
use super::table::{RankList, table};
use crate::model::{Job, Nanos, Rank};
use history::Lives;
use last_calls::{Comparison, Focus, LastCallRow, MOST_CULPRITS};
use mismatches::MismatchRow;
use roots::{Culprit, Inquiry, Roots};
use search::{Wait, WaitLength};
use std::collections::{BTreeMap, BTreeSet};

/// This many hangs get findings of their own. The table has all.
const MOST_FINDINGS: usize = 3;

table! {
    /// Each row is the first hung operation of a communicator, or of a pair of sender and receiver.
    #[table(key = "hangs", title = "Operations that hang")]
    pub struct HangRow {
        /// The communicator. Null if it is still being created.
        pub comm: Option<String>,
        /// The operation's sequence number.
        pub seq: Option<u64>,
        /// The kind of operation, or `comm init` for the creation of a communicator.
        pub op: &'static str,
        /// The ranks that are waiting in the operation.
        pub waiting_ranks: RankList,
        /// The ranks that never called the operation, or whose kernels never started.
        pub missing_ranks: RankList,
        /// The members of the communicator that are not in the input.
        pub absent_ranks: RankList,
        /// The longest time that any rank has waited.
        pub waited_us: Option<f64>,
        /// The primitives in which the kernels are stuck, and the peers that they wait for. This needs probes, and an
        /// operation in a [burst](settings.md#bursts).
        pub stuck_in: Option<String>,
    }
}

pub struct Hangs {
    pub rows: Vec<HangRow>,
    pub mismatch_rows: Vec<MismatchRow>,
    pub last_call_rows: Vec<LastCallRow>,
    /// The ranks at the root.
    pub stalled: BTreeSet<Rank>,
    pub diagnoses: Vec<HangDiagnosis>,
    /// Where the check could not run or decide. If this and `diagnoses` are empty, nothing hangs.
    pub unchecked: Vec<BlindSpot>,
}

/// `timeout` replaces the rules' time after which a wait is a hang.
pub fn find(job: &Job, timeout: Option<Nanos>, rules: &Rules) -> Hangs {
    let lives = &Lives::new(job, rules);
    let mut waits = search::waits(job, lives, timeout, rules);
    let mut mismatches = mismatches::find(job);
    drop_doubtful(job, &mut mismatches, &waits);
    let roots = Inquiry { job, lives, mismatches: &mismatches, timeout, rules }.roots(&mut waits);
    let findings = Findings { job, waits: &waits, mismatches: &mismatches, roots: &roots };
    let hangs = findings.hangs();

    let mut diagnoses = findings.stalled(hangs.len());
    diagnoses.extend(mismatches.iter().cloned().map(HangDiagnosis::Mismatch));
    // Once the cause is known, a further hang that all ranks came to says nothing: it shares a launch with the first.
    let has_cause = !diagnoses.is_empty();
    let further = hangs.iter().skip(1).filter(|hang| !has_cause || hang.has_reason());
    let told = hangs.first().into_iter().chain(further).take(MOST_FINDINGS);
    diagnoses.extend(told.map(|&hang| HangDiagnosis::Hang(hang.clone())));
    Hangs {
        rows: hangs.iter().map(|hang| row(job, hang)).collect(),
        mismatch_rows: mismatches::rows(job, &mismatches),
        last_call_rows: last_calls::rows(job, &findings.comparisons()),
        stalled: roots.culprits.keys().copied().collect(),
        diagnoses,
        unchecked: unchecked::find(job, &waits, &roots, rules),
    }
}

/// Calls whose numbers are guessed are known to belong together only if each is the first that its rank waits in.
fn drop_doubtful(job: &Job, mismatches: &mut Vec<Mismatch>, waits: &[Wait]) {
    let foremost = chains::Foremost::new(job, waits);
    let mut sure = BTreeSet::new();
    for (index, wait) in waits.iter().enumerate() {
        if wait.hang.waiting.iter().all(|&rank| foremost.has(rank, index)) {
            sure.insert((wait.operation.series, wait.operation.seq));
        }
    }
    mismatches.retain(|each| !each.operation.is_guessed || sure.contains(&(each.operation.series, each.operation.seq)));
}

/// What the search has found, to be put in order for the report.
struct Findings<'a> {
    job: &'a Job,
    waits: &'a [Wait<'a>],
    mismatches: &'a [Mismatch],
    roots: &'a Roots,
}

impl<'a> Findings<'a> {
    /// The first hang of each series. Those that ranks are really in and that wait for a root come first.
    fn hangs(&self) -> Vec<&'a Hang> {
        let is_culprit = |rank: Rank| self.roots.culprits.contains_key(&rank);
        let mut firsts = Vec::new();
        for of_series in self.waits.chunk_by(|a, b| a.operation.series == b.operation.series) {
            let hangs = of_series.iter().filter(|wait| wait.length == WaitLength::Hang);
            // What a rank without a GPU has left pending comes before the operation in which its peers wait.
            firsts.extend(hangs.min_by_key(|wait| wait.overtaken_by > 0 && !chains::is_foremost(wait)));
        }
        firsts.sort_by_cached_key(|wait| {
            let mut causes = chains::awaited(wait).chain(wait.hang.absent.iter().copied());
            let is_at_root = if self.roots.culprits.is_empty() {
                chains::awaited(wait).next().is_none()
            } else {
                wait.hang.follows_mismatch || causes.any(is_culprit)
            };
            (!chains::is_foremost(wait), !is_at_root, wait.operation.op.is_p2p())
        });
        self.roots.setup.iter().chain(firsts.into_iter().map(|wait| &wait.hang)).collect()
    }

    fn hang_of(&self, culprit: &Culprit) -> &'a Hang {
        let of_operation = culprit.wait.map(|index| &self.waits[index].hang);
        of_operation.or(self.roots.setup.as_ref()).expect("a culprit holds up an operation or a set-up")
    }

    /// One for each cause.
    fn stalled(&self, hangs: usize) -> Vec<HangDiagnosis> {
        let mut by_cause: BTreeMap<Cause, Stalled> = BTreeMap::new();
        for (&rank, culprit) in &self.roots.culprits {
            let stalled = by_cause.entry(culprit.cause).or_insert_with(|| Stalled {
                ranks: BTreeSet::new(),
                cause: culprit.cause,
                hangs,
                hang: self.hang_of(culprit).clone(),
                own_call: culprit.own_call.or_else(|| history::last_call(self.job, rank)),
                outlived_by: culprit.outlived_by,
                mismatch: culprit.mismatch.map(|place| self.mismatches[place].clone()),
            });
            stalled.ranks.insert(rank);
        }
        by_cause.into_values().map(Box::new).map(HangDiagnosis::Stalled).collect()
    }

    /// The first few ranks at the root, and then those that disagree without causing a hang.
    fn comparisons(&self) -> Vec<Comparison> {
        let at_root = self.roots.culprits.iter().map(|(&rank, culprit)| match culprit.mismatch {
            Some(place) => disagreement(rank, &self.mismatches[place]),
            None => {
                let hang = self.hang_of(culprit);
                let is_peer = |peer: &Rank| !self.roots.culprits.contains_key(peer);
                let members = hang.operation.into_iter().flat_map(|own| &self.job.comm(own.series.comm).members);
                let peer = hang.waiting.iter().chain(members).copied().find(is_peer);
                Comparison {
                    culprit: Focus { rank, call: culprit.own_call },
                    peer: peer.map(|rank| Focus { rank, call: hang.operation }),
                }
            }
        });
        let disagreeing = self.mismatches.iter().map(|each| disagreement(each.calls[0].ranks[0], each));
        at_root.chain(disagreeing).take(MOST_CULPRITS).collect()
    }
}

fn disagreement(rank: Rank, mismatch: &Mismatch) -> Comparison {
    let call = Some(mismatch.operation);
    let most = mismatch.calls.last().filter(|_| mismatch.has_norm);
    Comparison { culprit: Focus { rank, call }, peer: most.map(|callers| Focus { rank: callers.ranks[0], call }) }
}

fn row(job: &Job, hang: &Hang) -> HangRow {
    HangRow {
        comm: hang.operation.map(|operation| job.comm(operation.series.comm).name.clone()),
        seq: hang.operation.map(|operation| operation.seq),
        op: hang.operation.map_or("comm init", |operation| operation.op.name()),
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
    use crate::model::{Interval, Kind, State, Time};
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
        let mut job = rank_2_missing(1, 900);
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
        assert_eq!(hangs_of(&job).rows[0].comm.as_deref(), Some("1"));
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
    fn a_rank_has_lost_its_gpu_only_if_it_stays_long_after_its_peers_completed() {
        for (peers_end_ms, expected) in [(100, vec![2]), (890, vec![])] {
            let mut synthetic = SyntheticJob::new(3);
            let comm = synthetic.comm(&[0, 1, 2]);
            synthetic.all_reduce(comm, &[0, 0, 0]);
            for peer in &mut synthetic.pending(comm, &[0, 1, 2], 10, 900)[..2] {
                peer.state = State::Done;
                peer.gpu = Some(Interval::new(Time(10 * MS), Time(peers_end_ms * MS)));
            }
            assert_eq!(stalled(&synthetic.finish(900)), expected);
        }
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
