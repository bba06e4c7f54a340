//! Who waits for whom inside kernels, where those waits begin, and the critical path through a collective.
//!
//! `build` turns each operation that was recorded in detail into events. `sites` compares the times between them,
//! `culprits` names what is slow, and `charges` follows each wait back to its origin.

mod build;
mod charges;
mod culprits;
mod events;
mod faults;
mod identity;
mod opened;
pub mod rows;
mod sites;

pub use culprits::Culprit;
pub use events::Obstacle;
pub use faults::Fault;
pub use opened::{Limits, OpenedCollective};
pub use sites::{Link, Stage};

use super::diagnosis::Chain;
use super::rules::Rules;
use super::slowness::problems::{Problem, Slow};
use crate::model::{Job, Rank};
use charges::Ledger;
use culprits::PathTimes;
use events::Stretch;
use identity::Identities;
use opened::Traced;
use rows::{CollectivePathRow, OriginRow, WaitRow};
use sites::{Sites, TimedSite};
use std::cmp::Reverse;
use std::collections::BTreeMap;

const MOST_PATHS: usize = 100;
const MOST_OPENED: usize = 3;

#[derive(Default)]
pub struct Waits {
    pub matrix: Vec<WaitRow>,
    pub origins: Vec<OriginRow>,
    /// The longest first.
    pub paths: Vec<CollectivePathRow>,
    /// The first few of those.
    pub opened: Vec<OpenedCollective>,
    /// With the largest share of the waiting first.
    pub culprits: Vec<Culprit>,
    pub coverage: Coverage,
    /// For each rank, the longest wait for its arrival.
    arrival_chains: BTreeMap<Rank, Chain>,
}

/// What the results rest on.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Coverage {
    pub operations: usize,
    /// The input has more operations in detail.
    pub is_thinned: bool,
    /// Those whose ranks' clocks are too far apart to follow a wait.
    pub with_loose_clocks: usize,
    /// The share of the waiting whose origin is unknown.
    pub unknown_share: f64,
    /// The share of the critical paths that is unknown, as when they end on a channel without detail.
    pub unknown_path_share: f64,
    /// Whether each rank's copies were timed often enough, and beside others like them, to be found slow.
    pub could_judge: bool,
}

/// A user's name for a collective.
#[derive(Clone, Debug, PartialEq)]
pub struct Which {
    /// An id, a name of lanes, or a role. It may be left out if only one communicator has that number.
    pub comm: Option<String>,
    pub seq: u64,
}

/// Why a collective can't be opened.
#[derive(Debug, PartialEq)]
pub enum Refusal {
    /// These communicators have one with that number, and the user has named none of them or several.
    Choose(Vec<String>),
    Blocked(Obstacle),
}

fn path_times(traced: &[Traced], sites: &[TimedSite], rules: &Rules) -> PathTimes {
    let mut times = PathTimes { excess: vec![0; sites.len()], ..PathTimes::default() };
    for Traced { operation, events } in traced {
        let transfer = times.transfers.entry(operation.key.counter.comm).or_default();
        for Stretch { site, interval } in events.critical_path() {
            let timed = &sites[site.index()];
            let excess = &mut times.excess[site.index()];
            *excess = excess.saturating_add(timed.excess(interval.nanos(), true, rules));
            times.unknown += if timed.site.shape.stage == Stage::Unknown { interval.nanos() as f64 } else { 0.0 };
            if timed.is_peerless && timed.count >= rules.site_durations {
                times.peerless += interval.nanos().min(timed.median) as f64;
            }
            *transfer += if timed.site.shape.stage == Stage::Arrival { 0.0 } else { interval.nanos() as f64 };
        }
    }
    times
}

impl Waits {
    pub fn new(job: &Job, rules: &Rules) -> Waits {
        let detail = &job.in_kernels.detail;
        if detail.operations.is_empty() && detail.lone_waits.is_empty() {
            return Waits::default();
        }
        let mut sites = Sites::default();
        let trace = |operation| Traced { operation, events: build::events(job, operation, &mut sites, rules) };
        let traced = Vec::from_iter(detail.operations.iter().map(trace));
        let sites = sites.compare(job, rules);

        let on_paths = path_times(&traced, &sites, rules);
        let mut lineup = culprits::find(job, &sites, &on_paths, rules);
        lineup.add_late_ranks(job, &traced, &sites, rules);
        let mut ledger = Ledger::new(&sites, &lineup);
        ledger.add_lone_waits(&detail.lone_waits);
        for each in &traced {
            ledger.add_operation(each.operation, &each.events, rules);
        }
        let identities = Identities::new(job);
        let arrival_chains = ledger.settle(&mut lineup, &identities);
        lineup.culprits.sort_by(|a, b| b.wait_share.total_cmp(&a.wait_share));

        let has_loose_clocks = |each: &&Traced| matches!(each.events.obstacle, Some(Obstacle::Clocks(_)));
        let coverage = Coverage {
            operations: traced.iter().filter(|each| !each.events.waits.is_empty()).count(),
            is_thinned: detail.is_thinned,
            with_loose_clocks: traced.iter().filter(has_loose_clocks).count(),
            unknown_share: ledger.unknown_share(),
            unknown_path_share: on_paths.unknown / on_paths.transfers.values().sum::<f64>().max(1.0),
            could_judge: culprits::could_judge(&sites, &on_paths, rules),
        };
        let mut waits = Waits {
            matrix: ledger.matrix(),
            origins: ledger.origins(&identities),
            culprits: lineup.culprits,
            coverage,
            arrival_chains,
            ..Waits::default()
        };
        waits.add_paths(job, &traced, &sites, &identities);
        waits
    }

    fn add_paths(&mut self, job: &Job, traced: &[Traced], sites: &[TimedSite], identities: &Identities) {
        let mut longest = Vec::from_iter(traced.iter().filter(|each| each.has_path()));
        longest.sort_by_key(|each| Reverse(each.events.interval.nanos()));
        let site_of = |stretch: &Stretch| sites[stretch.site.index()].site;
        let origin = job.origin();
        for each in longest.into_iter().take(MOST_PATHS) {
            let path = each.path_row(identities.of(each.operation), origin, site_of);
            if self.opened.len() < MOST_OPENED {
                self.opened.push(each.open(job, path.clone(), Limits::REPORT, site_of));
            }
            self.paths.push(path);
        }
    }

    /// The culprits that are findings by themselves. Whether a late rank holds the job up is for the replay to say.
    pub fn findings(&self) -> impl Iterator<Item = &Culprit> {
        self.culprits.iter().filter(|culprit| culprit.stage != Stage::Arrival)
    }

    /// Whether a finding is about a communicator that has both ranks.
    pub fn has_finding_among(&self, a: Rank, b: Rank) -> bool {
        self.findings().any(|culprit| culprit.members.contains(&a) && culprit.members.contains(&b))
    }

    pub fn blames_link(&self, from: Rank, to: Rank, channel: Option<u32>) -> bool {
        self.findings().any(|culprit| {
            let has_link = match culprit.fault {
                Fault::Link(link) | Fault::ChannelOfLink(link, _) => link == Link { from, to },
                Fault::Sender(rank) => rank == from,
                Fault::Receiver(rank) => rank == to,
                _ => culprit.ranks.contains(&from) || culprit.ranks.contains(&to),
            };
            has_link && channel.is_none_or(|channel| culprit.channels.contains(&channel))
        })
    }

    /// The longest wait that shows a finding of the replay, if one was recorded in the steps that it is about.
    pub fn chain_for(&self, job: &Job, slow: &Slow) -> Option<Chain> {
        let ranks = slow.problem.ranks(job);
        let chains = match slow.problem {
            Problem::Late(_) | Problem::SlowStage(_) | Problem::Briefest { .. } => {
                Vec::from_iter(ranks.iter().filter_map(|rank| self.arrival_chains.get(rank)))
            }
            Problem::SlowRoute(_) => {
                let inside = self.findings().filter(|culprit| culprit.ranks.is_subset(&ranks));
                inside.filter_map(|culprit| culprit.chain.as_ref()).collect()
            }
            _ => return None,
        };
        let is_in_extent = |chain: &&Chain| {
            let step = chain.operation.step;
            slow.extent.first_step.is_none_or(|first| step.is_some_and(|step| step >= first))
                && slow.extent.last_step.is_none_or(|last| step.is_some_and(|step| step <= last))
        };
        chains.into_iter().filter(is_in_extent).max_by_key(|chain| chain.nanos).cloned()
    }
}

/// The job's detail must have the collectives with that number.
pub fn open(job: &Job, which: &Which, limits: Limits, rules: &Rules) -> Result<OpenedCollective, Refusal> {
    let identities = Identities::new(job);
    let numbered = job.in_kernels.detail.operations.iter().filter(|operation| operation.key.seq == which.seq);
    let named = Vec::from_iter(numbered.clone().filter(|operation| {
        which.comm.as_ref().is_none_or(|word| identities.is_called(operation.key.counter.comm, word))
    }));
    let [operation] = named[..] else {
        let choices = if named.is_empty() { numbered.collect() } else { named };
        return Err(Refusal::Choose(choices.iter().map(|each| each.key.counter.comm.to_string()).collect()));
    };
    let mut sites = Sites::default();
    let traced = Traced { operation, events: build::events(job, operation, &mut sites, rules) };
    if let Some(obstacle) = traced.events.obstacle {
        return Err(Refusal::Blocked(obstacle));
    }
    let site_of = |stretch: &Stretch| *sites.get(stretch.site);
    Ok(traced.open(job, traced.path_row(identities.of(operation), job.origin(), site_of), limits, site_of))
}
