//! What can make a job slow, with the evidence. `export::wording` puts each into sentences.

use crate::analysis::diagnosis::{Chain, Workload};
use crate::graph::Level;
use crate::model::{CommIndex, Job, Nanos, Rank};
use std::collections::BTreeSet;

/// A problem, and what the replay says of fixing it.
#[derive(Clone, Debug, PartialEq)]
pub struct Slow {
    pub problem: Problem,
    /// None if the replay can't tell.
    pub gain: Option<Gain>,
    /// The gain of fixing all findings, if the others hide most of this one's.
    pub with_others: Option<Gain>,
    pub extent: Extent,
    /// A wait inside a kernel that shows it.
    pub chain: Option<Chain>,
}

impl Slow {
    pub fn without_gain(problem: Problem) -> Slow {
        Slow { problem, gain: None, with_others: None, extent: Extent::default(), chain: None }
    }
}

/// The mean step before and after a change, in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gain {
    pub before: f64,
    pub after: f64,
}

impl Gain {
    pub fn share(self) -> f64 {
        if self.before > 0.0 { 1.0 - self.after / self.before } else { 0.0 }
    }

    /// Rounded to three decimals, and never a negative zero.
    pub fn percent(self) -> f64 {
        (1e5 * self.share()).round() / 1e3 + 0.0
    }
}

/// The numbers of the steps in which a problem begins and ends, where those are in the middle of the input.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Extent {
    pub first_step: Option<u64>,
    pub last_step: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Problem {
    Late(Late),
    SlowStage(SlowStage),
    Spread(Spread),
    SlowRoute(SlowRoute),
    SlowChannels(SlowChannels),
    Exposed(Exposed),
    /// The GPUs wait for their hosts during this share of the critical path.
    HostBound {
        share: f64,
    },
    /// In an input without starts that can be compared, a rank is the briefest in most operations.
    Briefest {
        rank: Rank,
        times: usize,
        operations: usize,
        mean: Nanos,
    },
}

impl Problem {
    /// The ranks to look at. There are none if it is nobody's in particular.
    pub fn ranks(&self, job: &Job) -> BTreeSet<Rank> {
        match self {
            Problem::Late(late) => late.ranks.clone(),
            Problem::SlowStage(stage) => stage.ranks.clone(),
            Problem::SlowRoute(slow) => match slow.route {
                Route::Comm(comm) => job.comm(comm).members.clone(),
                Route::Link(low, high) => BTreeSet::from([low, high]),
            },
            Problem::SlowChannels(link) => BTreeSet::from([link.from, link.to]),
            Problem::Briefest { rank, .. } => BTreeSet::from([*rank]),
            Problem::Spread(_) | Problem::Exposed(_) | Problem::HostBound { .. } => BTreeSet::new(),
        }
    }

    /// Whether its extra time is no work that other ranks could share.
    pub fn is_lost_time(&self) -> bool {
        match self {
            Problem::Late(late) => !matches!(late.cause, LateCause::MoreWork { .. }),
            Problem::Spread(spread) => !matches!(spread.cause, SpreadCause::Sizes(_) | SpreadCause::Passes(_)),
            _ => false,
        }
    }
}

/// Ranks whose own work takes longer than their peers'.
#[derive(Clone, Debug, PartialEq)]
pub struct Late {
    pub ranks: BTreeSet<Rank>,
    /// They are all the ranks of their host.
    pub is_host: bool,
    pub cause: LateCause,
    /// Their experts may be sent more tokens instead: the input doesn't have the counts.
    pub may_be_sent_more: bool,
    /// By how much the work of one of them takes longer in a late step, and the work of a healthy peer in a step.
    pub excess: Nanos,
    pub usual: Nanos,
    pub late_steps: usize,
    pub steps: usize,
    /// The operation that most of the delay comes before.
    pub before: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LateCause {
    SlowGpu,
    LateHost,
    /// The input has neither calls nor kernels.
    GpuOrHost,
    /// Its operations around the delay are so many times as large as its peers'.
    MoreWork {
        ratio: f64,
    },
}

impl LateCause {
    /// Work that a rank is given doesn't vanish with the fix: its peers take their share of it.
    pub fn level_once_fixed(self) -> Level {
        if matches!(self, LateCause::MoreWork { .. }) { Level::Mean } else { Level::Usual }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct SlowStage {
    pub number: u64,
    pub ranks: BTreeSet<Rank>,
    /// Its work in a step, and that of the median other stage.
    pub work: Nanos,
    pub usual: Nanos,
    /// The gain of moving its extra work to the other stages.
    pub rebalanced: Option<Gain>,
}

/// Another rank is late each time.
#[derive(Clone, Debug, PartialEq)]
pub struct Spread {
    /// By how much the latest rank's work is longer than its peers', in the mean step.
    pub worst_excess: Nanos,
    /// How many ranks were the latest in some step.
    pub latest_ranks: usize,
    pub steps: usize,
    pub cause: SpreadCause,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SpreadCause {
    Hosts,
    Gpus,
    Unknown,
    /// The ranks' work goes with the sizes of their operations, by this correlation.
    Sizes(f64),
    /// The time of a rank's forward passes goes with that of its backward passes, by this correlation.
    Passes(f64),
}

/// The ranks between which data moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Route {
    Comm(CommIndex),
    /// The lower rank comes first.
    Link(Rank, Rank),
}

#[derive(Clone, Debug, PartialEq)]
pub struct SlowRoute {
    pub route: Route,
    /// The operations that lose the most time, with their median time here and on the other routes like it.
    pub workload: Workload,
    pub transfer: Nanos,
    pub usual: Nanos,
    pub others: usize,
}

/// The channels from one rank to another on which kernels or proxies move data slowly.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SlowChannels {
    pub from: Rank,
    pub to: Rank,
    pub channels: BTreeSet<u32>,
    pub bytes: f64,
    /// The nanoseconds that those bytes took, and that they would have taken on the links like it.
    pub nanos: f64,
    pub usual_nanos: f64,
}

/// Communication that no compute runs beside.
#[derive(Clone, Debug, PartialEq)]
pub struct Exposed {
    pub operation: &'static str,
    /// One of the communicators of its role.
    pub comm: CommIndex,
    /// Its share of the critical path.
    pub share: f64,
    pub reason: ExposedBecause,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExposedBecause {
    OnComputeStream,
    NothingRunsBeside,
    OutlastsCompute,
}
