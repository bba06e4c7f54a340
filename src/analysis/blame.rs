//! Decides which of the ranks that others waited for are at fault.

use super::diagnosis::{LatePattern, Straggler};
use super::figures::{median, micros, total};
use super::onset::{self, Delay};
use super::operations::Measured;
use super::rules::Rules;
use super::table::table;
use super::waits::Wait;
use crate::model::{CommIndex, Job, Nanos, Rank, Series, op};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

table! {
    /// A row is a rank that others waited for. The worst comes first.
    #[table(key = "stragglers", title = "Ranks that others waited for")]
    pub struct StragglerRow {
        /// The rank.
        pub rank: Rank,
        /// Its host.
        pub host: Option<String>,
        /// Its GPU.
        pub device: Option<String>,
        /// In how many collectives it started last. Some rank always does.
        pub times_last: u64,
        /// The waits that it caused, summed over the ranks that waited, and followed to the root.
        pub caused_wait_us: f64,
        /// Its own lateness, in all.
        pub own_delay_us: f64,
        /// Whether it has a finding.
        pub blamed: bool,
    }
}

pub struct Blame {
    pub rows: Vec<StragglerRow>,
    pub stragglers: Vec<Straggler>,
}

pub fn judge<'a>(job: &Job, operations: &[Measured], waits: &'a [Wait<'a>], rules: &Rules) -> Blame {
    let judge = Judge::new(job, operations, waits, rules);
    let mut worst_first = Vec::from_iter(&judge.conduct);
    worst_first.sort_by_key(|(rank, conduct)| (Reverse((conduct.caused_wait as Nanos, conduct.times_last)), **rank));
    let mut blame = Blame { rows: Vec::new(), stragglers: Vec::new() };
    for (&rank, conduct) in worst_first {
        let pattern = judge.late_pattern(rank, conduct);
        if pattern.is_some() || conduct.times_last > 0 || conduct.caused_wait >= 1.0 {
            blame.rows.push(row(job, rank, conduct, pattern.is_some()));
        }
        if let Some(pattern) = pattern {
            let caused_wait = conduct.caused_wait as Nanos;
            blame.stragglers.push(Straggler { rank, pattern, caused_wait, comms_reached: conduct.reached.len() });
        }
    }
    blame
}

fn row(job: &Job, rank: Rank, conduct: &Conduct, blamed: bool) -> StragglerRow {
    let info = &job.ranks[&rank].info;
    StragglerRow {
        rank,
        host: info.host.clone(),
        device: info.device.clone(),
        times_last: conduct.times_last,
        caused_wait_us: micros(conduct.caused_wait.round() as Nanos),
        own_delay_us: micros(conduct.own_delay),
        blamed,
    }
}

/// A rank's own lateness to one operation.
#[derive(Clone, Copy)]
struct Lapse<'a> {
    nanos: Nanos,
    operation: &'a Measured<'a>,
}

fn delay(operation: &Measured, nanos: Nanos) -> Option<Delay> {
    operation.arrivals.map(|arrivals| Delay { time: arrivals.last, nanos })
}

/// How one rank has kept the others waiting.
#[derive(Default)]
struct Conduct<'a> {
    times_last: u64,
    /// In nanoseconds.
    caused_wait: f64,
    /// The communicators on which its delays made others wait.
    reached: BTreeSet<CommIndex>,
    /// Where it was late among equals, in order of time, and the sum of those.
    lapses: Vec<Lapse<'a>>,
    own_delay: Nanos,
    longest_stall: Option<Lapse<'a>>,
}

impl<'a> Conduct<'a> {
    fn lapses_by_series(&self) -> BTreeMap<Series, Vec<Lapse<'a>>> {
        let mut by_series: BTreeMap<Series, Vec<Lapse>> = BTreeMap::new();
        for &lapse in &self.lapses {
            by_series.entry(lapse.operation.series()).or_default().push(lapse);
        }
        by_series
    }
}

/// What is usual in a series of operations.
#[derive(Default)]
struct Baseline {
    /// How many of its operations were timed, and the time that they stand for. Untimed ones may lie between them.
    timed: usize,
    covered: Nanos,
    /// How late its last ranks came: the median, and each time.
    usual_lateness: Nanos,
    delays: Vec<Delay>,
}

/// The time that a timed operation stands for, given the timed one before it.
fn period(previous: &Measured, operation: &Measured) -> Nanos {
    match (previous.arrivals, operation.arrivals) {
        (Some(earlier), Some(later)) => {
            let operations = Nanos::try_from(operation.instance.seq - previous.instance.seq).unwrap_or(Nanos::MAX);
            (later.last - earlier.last) / operations.max(1)
        }
        _ => operation.entries.iter().filter_map(|entry| entry.nanos()).max().unwrap_or(0),
    }
}

fn baselines(operations: &[Measured], waits: &[Wait], rules: &Rules) -> FxHashMap<Series, Baseline> {
    let mut waits_by_series: FxHashMap<Series, Vec<&Wait>> = FxHashMap::default();
    for wait in waits {
        waits_by_series.entry(wait.operation.series()).or_default().push(wait);
    }
    let mut baselines = FxHashMap::default();
    for series in operations.chunk_by(|a, b| a.series() == b.series()) {
        let Some(waits) = waits_by_series.get(&series[0].series()) else { continue };
        let timed: Vec<_> = series.iter().filter(|each| each.latency.is_some() || each.arrivals.is_some()).collect();
        let latenesses = waits.iter().map(|wait| wait.lateness);
        let after_setup = waits.iter().filter(|wait| !wait.operation.is_first);
        let baseline = Baseline {
            timed: timed.len(),
            covered: total(timed.windows(2).map(|pair| period(pair[0], pair[1]))),
            usual_lateness: median(latenesses).filter(|_| waits.len() >= rules.least_for_usual_lateness).unwrap_or(0),
            delays: after_setup.filter_map(|wait| delay(wait.operation, wait.lateness)).collect(),
        };
        baselines.insert(series[0].series(), baseline);
    }
    baselines
}

/// The ranks that may have been held up by one that isn't in the input, where nothing shows it.
fn out_of_sight(job: &Job) -> FxHashSet<Rank> {
    let mut ranks = FxHashSet::default();
    for comm in &job.comms {
        let is_partial = comm.size.is_some_and(|size| comm.members_in_input < size as usize);
        if is_partial && (job.comms.len() > 1 || comm.is_mixed) {
            ranks.extend(&comm.members);
        }
    }
    ranks
}

struct Judge<'a, 'j> {
    job: &'j Job,
    rules: &'j Rules,
    /// For each series that has a wait.
    baselines: FxHashMap<Series, Baseline>,
    conduct: FxHashMap<Rank, Conduct<'a>>,
    /// For each communicator, the median of its members' own delays.
    usual_own_delay: Vec<Nanos>,
    out_of_sight: FxHashSet<Rank>,
}

impl<'a, 'j> Judge<'a, 'j> {
    fn new(job: &'j Job, operations: &[Measured], waits: &'a [Wait<'a>], rules: &'j Rules) -> Judge<'a, 'j> {
        let mut judge = Judge {
            job,
            rules,
            baselines: baselines(operations, waits, rules),
            conduct: FxHashMap::default(),
            usual_own_delay: Vec::new(),
            out_of_sight: out_of_sight(job),
        };
        let collectives = operations.iter().filter(|operation| !operation.op.is_p2p() && !operation.is_warmup);
        for arrivals in collectives.filter_map(Measured::known_arrivals) {
            judge.conduct.entry(arrivals.last_rank).or_default().times_last += 1;
        }
        for wait in waits.iter().filter(|wait| !wait.operation.is_warmup) {
            judge.add_causes(wait);
            judge.add_latecomers(wait);
        }
        judge.usual_own_delay = job.comms.iter().map(|comm| judge.median_own_delay(&comm.members)).collect();
        judge
    }

    fn add_causes(&mut self, wait: &Wait) {
        for share in &wait.causes {
            let conduct = self.conduct.entry(share.cause.rank).or_default();
            conduct.caused_wait += wait.nanos as f64 * share.amount;
            if share.cause.is_among_equals && share.amount > self.rules.reach_share {
                conduct.reached.insert(wait.operation.series().comm);
            }
        }
    }

    fn add_latecomers(&mut self, wait: &'a Wait<'a>) {
        for latecomer in &wait.latecomers {
            let lapse = Lapse { nanos: latecomer.own, operation: wait.operation };
            let is_stall = self.is_stall(wait, lapse.nanos);
            let ignored = self.rules.ignored_lateness.of(&self.job.ranks[&latecomer.rank].info);
            let conduct = self.conduct.entry(latecomer.rank).or_default();
            if wait.is_among_equals && !wait.operation.is_first && lapse.nanos > ignored {
                conduct.lapses.push(lapse);
                conduct.own_delay = conduct.own_delay.saturating_add(lapse.nanos);
            }
            if is_stall && conduct.longest_stall.is_none_or(|longest| lapse.nanos >= longest.nanos) {
                conduct.longest_stall = Some(lapse);
            }
        }
    }

    fn is_stall(&self, wait: &Wait, own: Nanos) -> bool {
        let series = wait.operation.series();
        let is_long = if wait.operation.is_first {
            // Where the input begins in the middle of a job, the start of its own profiler holds ranks up too.
            self.job.comm(series.comm).shows.lifetimes && own >= self.rules.first_stall
        } else {
            own >= self.rules.stall
        };
        let baseline = &self.baselines[&series];
        let stands_out = own / self.rules.stall_ratio >= baseline.usual_lateness
            && baseline.timed >= self.rules.least_for_usual_lateness;
        op::waits_for_all(wait.operation.op) && is_long && (stands_out || wait.is_among_equals)
    }

    fn median_own_delay(&self, members: &BTreeSet<Rank>) -> Nanos {
        let in_input = members.iter().filter(|rank| self.job.ranks.contains_key(rank));
        median(in_input.map(|rank| self.conduct.get(rank).map_or(0, |conduct| conduct.own_delay))).unwrap_or(0)
    }

    /// None if the rank is not to blame.
    fn late_pattern(&self, rank: Rank, conduct: &Conduct) -> Option<LatePattern> {
        if self.out_of_sight.contains(&rank) {
            return None;
        }
        let share = self.rules.straggler_share.of(&self.job.ranks[&rank].info);
        let by_series = conduct.lapses_by_series();
        self.often_late(conduct, &by_series, share)
            .or_else(|| by_series.iter().find_map(|(&series, lapses)| self.turned_slow(series, lapses, share)))
            .or_else(|| self.stalled_once(conduct, share))
    }

    fn takes_share(&self, nanos: Nanos, series: Series, share: f64) -> bool {
        nanos as f64 >= self.baselines[&series].covered as f64 * share
    }

    fn often_late(
        &self,
        conduct: &Conduct,
        by_series: &BTreeMap<Series, Vec<Lapse>>,
        share: f64,
    ) -> Option<LatePattern> {
        let rules = self.rules;
        let (&worst, _) = by_series.iter().max_by_key(|(_, lapses)| total(lapses.iter().map(|lapse| lapse.nanos)))?;
        // One long delay must not make a rank that is often a little late a straggler.
        let steady = conduct.own_delay - conduct.lapses.iter().map(|lapse| lapse.nanos).max()?;
        let times = conduct.lapses.len();
        let collectives: usize = by_series.keys().map(|series| self.baselines[series].timed).sum();
        let is_mostly_late = times >= rules.least_late_times && 100 * times >= rules.most_late_percent * collectives;
        let is_beyond_chance = times >= rules.late_times || is_mostly_late || steady >= rules.stall;
        let stands_out = conduct.own_delay / rules.straggler_ratio >= self.usual_own_delay[worst.comm.0];
        let mean = conduct.own_delay / times as Nanos;
        (is_beyond_chance && stands_out && self.takes_share(steady, worst, share)).then_some(LatePattern::Often {
            times,
            collectives,
            mean,
            mostly_on: worst.comm,
        })
    }

    fn turned_slow(&self, series: Series, lapses: &[Lapse], share: f64) -> Option<LatePattern> {
        let timed: Vec<&Lapse> = lapses.iter().filter(|lapse| lapse.operation.arrivals.is_some()).collect();
        let own: Vec<Delay> = timed.iter().filter_map(|lapse| delay(lapse.operation, lapse.nanos)).collect();
        let onset = onset::find(&own, &self.baselines[&series].delays, share, self.rules)?;
        let since = timed[onset.first].operation.id();
        Some(LatePattern::Lately { since, times: onset.count, mean: onset.nanos / onset.count as Nanos })
    }

    fn stalled_once(&self, conduct: &Conduct, share: f64) -> Option<LatePattern> {
        let stall = conduct.longest_stall?;
        self.takes_share(stall.nanos, stall.operation.series(), share)
            .then(|| LatePattern::Once { operation: stall.operation.id(), by: stall.nanos })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::synthetic::{MS, SyntheticJob};
    use crate::analysis::{operations, waits};

    /// Four ranks with a collective each second. `late_ms` gives the lateness of a rank to a collective.
    fn job(collectives: i64, late_ms: impl Fn(i64, i64) -> i64) -> Job {
        let mut synthetic = SyntheticJob::new(4);
        let comm = synthetic.comm(&[0, 1, 2, 3]);
        for seq in 0..collectives {
            synthetic.all_reduce(comm, &[0, 1, 2, 3].map(|rank| seq * 1000 + late_ms(rank, seq)));
        }
        synthetic.finish(collectives * 1000)
    }

    fn rank_2_late(collectives: i64, late_ms: impl Fn(i64) -> i64) -> Job {
        job(collectives, |rank, seq| if rank == 2 { late_ms(seq) } else { 0 })
    }

    fn blamed(job: &Job) -> Vec<(Rank, LatePattern)> {
        let rules = Rules::default();
        let operations = operations::measure(job, 0, &rules);
        let waits = waits::follow(job, &operations, &rules);
        let stragglers = judge(job, &operations, &waits, &rules).stragglers;
        stragglers.into_iter().map(|straggler| (straggler.rank, straggler.pattern)).collect()
    }

    #[test]
    fn a_rank_that_is_always_late_is_blamed_if_that_takes_its_share_of_the_time() {
        let often = LatePattern::Often { times: 9, collectives: 10, mean: 100 * MS, mostly_on: CommIndex(0) };
        assert_eq!(blamed(&rank_2_late(10, |_| 100)), [(Rank(2), often)]);
        assert_eq!(blamed(&rank_2_late(10, |_| 40)), []);
    }

    #[test]
    fn an_emulated_rank_must_be_later_than_that() {
        let mut job = rank_2_late(10, |_| 100);
        job.ranks.get_mut(&Rank(2)).unwrap().info.is_emulated = true;
        assert_eq!(blamed(&job), []);
    }

    #[test]
    fn nobody_is_blamed_if_another_rank_is_late_each_time() {
        assert_eq!(blamed(&job(100, |rank, seq| if rank == seq % 4 { 400 } else { 0 })), []);
    }

    #[test]
    fn one_long_stall_is_blamed_but_not_at_the_first_operation() {
        let stall = blamed(&rank_2_late(10, |seq| if seq == 4 { 900 } else { 0 }));
        assert!(
            matches!(stall[..], [(Rank(2), LatePattern::Once { operation, by })] if operation.seq == 4 && by == 900 * MS)
        );
        assert_eq!(blamed(&rank_2_late(10, |seq| if seq == 0 { 900 } else { 0 })), []);
    }

    #[test]
    fn a_rank_that_has_turned_slow_is_blamed_before_that_shows_in_the_whole_job() {
        let lately = blamed(&rank_2_late(200, |seq| if seq >= 185 { 100 } else { 0 }));
        assert!(matches!(lately[..], [(Rank(2), LatePattern::Lately { since, times: 15, .. })] if since.seq == 185));
    }

    #[test]
    fn a_rank_with_a_peer_outside_the_input_is_not_blamed() {
        let mut synthetic = SyntheticJob::new(2);
        let comm = synthetic.comm(&[0, 1]);
        synthetic.comm(&[1, 7]);
        for seq in 0..10 {
            synthetic.all_reduce(comm, &[seq * 1000, seq * 1000 + 500]);
        }
        assert_eq!(blamed(&synthetic.finish(10_000)), []);
    }
}
