//! Finds the sites that are slow time after time, and the fewest faults that explain them.

use super::faults::Fault;
use super::opened::Traced;
use super::sites::{Link, Site, Stage, TimedSite};
use crate::analysis::diagnosis::Chain;
use crate::analysis::figures::{Sample, median};
use crate::analysis::rules::Rules;
use crate::model::{CommId, Job, Nanos, Rank};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// A slow proxy is also slow to see its transfers end, and a slow kernel to see its data. So those are judged first.
const JUDGED_STAGES: [Stage; 5] = [Stage::Proxy, Stage::Copy, Stage::Network, Stage::Delivery, Stage::Signal];
/// Each takes a pass over all sites. With more faults in one stage, the largest tell enough.
const MOST_FAULTS_PER_STAGE: usize = 16;

/// A fault, with the evidence for it.
#[derive(Clone, Debug, PartialEq)]
pub struct Culprit {
    pub fault: Fault,
    /// The stage that it shows in.
    pub stage: Stage,
    pub ranks: BTreeSet<Rank>,
    pub channels: BTreeSet<u32>,
    /// All ranks of the communicators that it slows down.
    pub members: BTreeSet<Rank>,
    /// How often that stage was timed, how long it typically took, and how long it takes at the sites like these.
    pub count: usize,
    pub typical: Nanos,
    pub usual: Nanos,
    /// Its share of the critical paths of its communicators' operations.
    pub path_share: f64,
    /// Its share of all waiting.
    pub wait_share: f64,
    /// The events can't tell the fault from a slow GPU of this rank.
    pub lookalike: Option<Rank>,
    /// The longest wait that it caused.
    pub chain: Option<Chain>,
}

/// What the critical paths say.
#[derive(Default)]
pub struct PathTimes {
    /// For each site, its excess on the paths.
    pub excess: Vec<Nanos>,
    /// The paths' time from the arrival on.
    pub transfers: BTreeMap<CommId, f64>,
    /// The part of that without records.
    pub unknown: f64,
    /// The part that is typically spent at sites that no other rank has.
    pub peerless: f64,
}

pub struct Lineup {
    pub culprits: Vec<Culprit>,
    /// For each site, the index of the culprit that explains it.
    pub explanations: Vec<Option<usize>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Slow,
    Normal,
    Unsure,
}

/// What the sites of one stage say of one fault. The weights are the times that they would take if they were healthy.
#[derive(Default)]
struct Case {
    slow_sites: Vec<usize>,
    added: f64,
    slow_weight: f64,
    normal_weight: f64,
    /// That of the smallest slow site. A slow link may be as quick as any for smaller slices.
    least_magnitude: Option<u8>,
    /// The ranks that have slow sites.
    slow_ranks: BTreeSet<Rank>,
}

fn standing(job: &Job, timed: &TimedSite, rules: &Rules) -> Standing {
    let Some(usual) = timed.usual.filter(|_| timed.count >= rules.site_durations) else { return Standing::Unsure };
    let info = &job.ranks[&timed.site.rank].info;
    let ratio = rules.site_ratio.of(info);
    // The usual time may be as far off as its own.
    let least = (timed.median - 2 * timed.clock_error) as f64;
    let floor = rules.site_added.of(info) as f64;
    if least >= ratio * usual as f64 && least >= usual as f64 + floor {
        Standing::Slow
    } else if (timed.median + timed.clock_error) as f64
        <= (ratio.sqrt() * usual as f64).max(usual as f64 + floor / ratio)
    {
        Standing::Normal
    } else {
        Standing::Unsure
    }
}

fn added(timed: &TimedSite) -> f64 {
    timed.count as f64 * (timed.median - timed.usual.unwrap_or(timed.median)) as f64
}

impl Case {
    fn slow_share(&self) -> f64 {
        self.slow_weight / (self.slow_weight + self.normal_weight)
    }

    /// Whether the fault would have slowed this site down too.
    fn would_slow(&self, fault: Fault, site: &Site) -> bool {
        // Either the sender writes across a link or the receiver reads across it, so the other's copies stay quick.
        let is_other_end =
            site.shape.stage == Stage::Copy && fault.link().is_some() && !self.slow_ranks.contains(&site.rank);
        !is_other_end && self.least_magnitude <= Some(site.shape.magnitude)
    }

    fn holds(&self, fault: Fault, sites: &[TimedSite], rules: &Rules) -> bool {
        let slow = || self.slow_sites.iter().map(|&index| &sites[index]);
        let has_several = |peers: BTreeSet<Option<Rank>>| peers.len() > 1 || peers.contains(&None);
        let links = || slow().filter_map(|timed| timed.site.link());
        let is_wide_enough = match fault {
            Fault::Sender(_) => has_several(slow().map(|t| t.site.link().map(|link| link.to).or(t.site.to)).collect()),
            Fault::Receiver(_) => {
                slow().all(|timed| timed.site.shape.stage == Stage::Delivery)
                    || has_several(slow().map(|t| t.site.link().map(|link| link.from).or(t.site.from)).collect())
            }
            Fault::Adapter(rank) => links().any(|link| link.from == rank) && links().any(|link| link.to == rank),
            _ => true,
        };
        is_wide_enough
            && self.slow_share() >= rules.slow_sites_share
            && slow().map(|timed| timed.count).sum::<usize>() >= rules.link_transfers
    }
}

struct Inquiry<'a> {
    sites: &'a [TimedSite],
    standings: Vec<Standing>,
    rules: &'a Rules,
    lineup: Lineup,
    /// For each culprit, the time that it adds on one channel.
    added: Vec<f64>,
}

impl Inquiry<'_> {
    fn cases(&self, stage: Stage) -> BTreeMap<Fault, Case> {
        let mut cases: BTreeMap<Fault, Case> = BTreeMap::new();
        let with = |wanted: Standing| {
            let is_open = move |&index: &usize| {
                self.standings[index] == wanted
                    && self.sites[index].site.shape.stage == stage
                    && self.lineup.explanations[index].is_none()
            };
            (0..self.sites.len()).filter(is_open).map(|index| (index, &self.sites[index]))
        };
        let weight = |timed: &TimedSite| timed.count as f64 * timed.usual.unwrap_or(0).max(1) as f64;
        for (index, timed) in with(Standing::Slow) {
            for fault in Fault::all_at(&timed.site) {
                let case = cases.entry(fault).or_default();
                case.slow_sites.push(index);
                case.slow_ranks.insert(timed.site.rank);
                case.added += added(timed);
                case.slow_weight += weight(timed);
                let magnitude = timed.site.shape.magnitude;
                case.least_magnitude = Some(case.least_magnitude.map_or(magnitude, |least| least.min(magnitude)));
            }
        }
        if cases.is_empty() {
            return cases;
        }
        for (_, timed) in with(Standing::Normal) {
            // A stage that may be hidden behind another says nothing by being short.
            let is_telling = !timed.site.shape.is_follower && timed.median > 0;
            for fault in Fault::all_at(&timed.site).into_iter().filter(|_| is_telling) {
                if let Some(case) = cases.get_mut(&fault).filter(|case| case.would_slow(fault, &timed.site)) {
                    case.normal_weight += weight(timed);
                }
            }
        }
        cases
    }

    /// The fault that explains the most, and of those the one with the least against it.
    fn best_case(&self, stage: Stage) -> Option<(Fault, Case)> {
        let cases = self.cases(stage).into_iter().filter(|(fault, case)| case.holds(*fault, self.sites, self.rules));
        cases.max_by(|(a_fault, a), (b_fault, b)| {
            a.added.total_cmp(&b.added).then(a.slow_share().total_cmp(&b.slow_share())).then(b_fault.cmp(a_fault))
        })
    }

    /// The rank whose copies across a link are slow, if none of its other copies was seen to be quick.
    fn lookalike(&self, fault: Fault, stage: Stage, case: &Case) -> Option<Rank> {
        let rank = *case.slow_ranks.first().filter(|_| stage == Stage::Copy && case.slow_ranks.len() == 1)?;
        let is_quick_copy = |(timed, &standing): (&TimedSite, &Standing)| {
            let shape = timed.site.shape;
            timed.site.rank == rank && shape.stage == Stage::Copy && !shape.is_follower && standing == Standing::Normal
        };
        let is_cleared = self.sites.iter().zip(&self.standings).any(is_quick_copy);
        (fault != Fault::Rank(rank) && !is_cleared).then_some(rank)
    }

    fn convict(&mut self, fault: Fault, stage: Stage, case: &Case) {
        let slow = Vec::from_iter(case.slow_sites.iter().map(|&index| &self.sites[index]));
        let count: usize = slow.iter().map(|timed| timed.count).sum();
        let usual = (case.slow_weight / count as f64) as Nanos;
        let typical = usual + (case.added / count as f64) as Nanos;
        let ranks = match (fault.link(), fault.rank()) {
            (Some(Link { from, to }), _) => BTreeSet::from([from, to]),
            (None, Some(rank)) => BTreeSet::from([rank]),
            (None, None) => slow.iter().map(|timed| timed.site.owner()).collect(),
        };
        let channels: BTreeSet<u32> = slow.iter().filter_map(|timed| timed.site.channel).collect();
        let senders = if fault.rank().is_some() { 1 } else { ranks.len() };
        self.added.push(case.added / (channels.len() * senders).max(1) as f64);

        let number = Some(self.lineup.culprits.len());
        let slowest = slow.iter().map(|timed| timed.median).max().unwrap_or(0);
        let most_explained = slowest.saturating_mul(self.rules.side_effect_ratio);
        for (index, timed) in self.sites.iter().enumerate() {
            let is_affected = self.standings[index] != Standing::Normal && timed.median <= most_explained;
            if is_affected && self.lineup.explanations[index].is_none() && fault.may_explain(stage, &timed.site) {
                self.lineup.explanations[index] = number;
            }
        }
        for &index in &case.slow_sites {
            self.lineup.explanations[index] = number;
        }
        let culprit = Culprit {
            fault,
            stage,
            ranks,
            channels,
            members: BTreeSet::new(),
            count,
            typical,
            usual,
            path_share: 0.0,
            wait_share: 0.0,
            lookalike: self.lookalike(fault, stage, case),
            chain: None,
        };
        self.lineup.culprits.push(culprit);
    }

    /// Keeps those that lengthen the critical paths, and those that would once the others are fixed.
    fn keep_costly(mut self, paths: &PathTimes) -> Lineup {
        let mut excess = vec![0.0; self.added.len()];
        let mut comms = vec![BTreeSet::new(); self.added.len()];
        for (index, timed) in self.sites.iter().enumerate() {
            if let Some(number) = self.lineup.explanations[index] {
                excess[number] += paths.excess[index] as f64;
                comms[number].insert(timed.site.comm);
            }
        }
        let mut hidden_shares = Vec::new();
        for (number, culprit) in self.lineup.culprits.iter_mut().enumerate() {
            let whole = comms[number].iter().filter_map(|comm| paths.transfers.get(comm)).sum::<f64>().max(1.0);
            culprit.path_share = (excess[number] / whole).min(1.0);
            let in_comms = self.sites.iter().filter(|timed| comms[number].contains(&timed.site.comm));
            culprit.members.extend(in_comms.map(|timed| timed.site.rank));
            hidden_shares.push(self.added[number] / whole);
        }
        let least = self.rules.least_path_share;
        let Lineup { culprits, explanations } = self.lineup;
        let has_costly = culprits.iter().any(|culprit| culprit.path_share >= least);
        let mut kept = Vec::new();
        let mut new_numbers = Vec::new();
        for (culprit, hidden_share) in culprits.into_iter().zip(hidden_shares) {
            let is_kept = culprit.path_share >= least || has_costly && hidden_share >= least;
            new_numbers.push(is_kept.then_some(kept.len()));
            kept.extend(is_kept.then_some(culprit));
        }
        Lineup { culprits: kept, explanations: explanations.into_iter().map(|old| new_numbers[old?]).collect() }
    }
}

pub fn find(job: &Job, sites: &[TimedSite], paths: &PathTimes, rules: &Rules) -> Lineup {
    let mut inquiry = Inquiry {
        sites,
        standings: sites.iter().map(|timed| standing(job, timed, rules)).collect(),
        rules,
        lineup: Lineup { culprits: Vec::new(), explanations: vec![None; sites.len()] },
        added: Vec::new(),
    };
    for stage in JUDGED_STAGES {
        for _ in 0..MOST_FAULTS_PER_STAGE {
            let Some((fault, case)) = inquiry.best_case(stage) else { break };
            inquiry.convict(fault, stage, &case);
        }
    }
    inquiry.keep_costly(paths)
}

/// Whether a slow rank or link could have been named.
pub fn could_judge(sites: &[TimedSite], paths: &PathTimes, rules: &Rules) -> bool {
    if paths.peerless > rules.most_peerless_share * paths.transfers.values().sum::<f64>() {
        return false;
    }
    let mut counts: BTreeMap<Rank, usize> = BTreeMap::new();
    for timed in sites.iter().filter(|timed| timed.site.shape.stage == Stage::Copy) {
        let is_judged = timed.usual.is_some() && timed.count >= rules.site_durations;
        *counts.entry(timed.site.rank).or_default() += if is_judged { timed.count } else { 0 };
    }
    !counts.is_empty() && counts.values().all(|&count| count >= rules.link_transfers)
}

/// A rank's lateness at each collective, and those collectives' times.
#[derive(Default)]
struct Lateness {
    own: Vec<Nanos>,
    whole: f64,
    clock_error: Nanos,
}

impl Lineup {
    /// Adds the ranks that come late to most collectives.
    pub fn add_late_ranks(&mut self, job: &Job, traced: &[Traced], sites: &[TimedSite], rules: &Rules) {
        let mut by_rank: BTreeMap<Rank, Lateness> = BTreeMap::new();
        for Traced { events, .. } in traced.iter().filter(|each| each.has_path()) {
            let first_end = events.stays.iter().map(|stay| stay.interval.end).min().unwrap_or_default();
            for stay in &events.stays {
                let lateness = by_rank.entry(stay.rank).or_default();
                // A rank behind a slow link leaves each collective late, and so comes late to the next.
                lateness
                    .own
                    .push(((stay.interval.start - events.interval.start) - (stay.interval.end - first_end)).max(0));
                lateness.whole += events.interval.nanos() as f64;
                lateness.clock_error = lateness.clock_error.max(events.clock_error);
            }
        }
        let typical = |lateness: &Lateness| median(lateness.own.iter().copied()).unwrap_or(0);
        let usual = Sample::from_iter(by_rank.values().map(typical)).median().unwrap_or(0);
        let mut late = Vec::new();
        for (&rank, lateness) in by_rank.iter().filter(|(_, lateness)| lateness.own.len() >= rules.site_durations) {
            let info = &job.ranks[&rank].info;
            let least = typical(lateness) - lateness.clock_error;
            let path_share = lateness.own.iter().map(|&nanos| nanos as f64).sum::<f64>() / lateness.whole.max(1.0);
            let stands_out =
                least as f64 >= rules.site_ratio.real * usual as f64 && least - usual >= rules.late_added.of(info);
            if stands_out && path_share >= rules.least_late_share {
                late.push(Culprit {
                    fault: Fault::Late(rank),
                    stage: Stage::Arrival,
                    ranks: BTreeSet::from([rank]),
                    channels: BTreeSet::new(),
                    members: BTreeSet::new(),
                    count: lateness.own.len(),
                    typical: typical(lateness),
                    usual,
                    path_share,
                    wait_share: 0.0,
                    lookalike: None,
                    chain: None,
                });
            }
        }
        late.sort_by_key(|culprit| Reverse(culprit.typical));
        for culprit in late.into_iter().take(MOST_FAULTS_PER_STAGE) {
            for (timed, explanation) in sites.iter().zip(&mut self.explanations) {
                if culprit.fault.may_explain(culprit.stage, &timed.site) {
                    *explanation = Some(self.culprits.len());
                }
            }
            self.culprits.push(culprit);
        }
    }
}
