//! The faults that can be planted, and what each does to a job.

use crate::layout::{Role, host_name, host_of};
use crate::program::{Link, Program};
use std::fmt;
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum FaultKind {
    SlowGpu,
    DataLoading,
    GarbageCollection,
    LaunchOverhead,
    SlowHost,
    HeavyStage,
    HotExpert,
    Jitter,
    SlowComm,
    SlowLink,
}

impl fmt::Display for FaultKind {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let value = clap::ValueEnum::to_possible_value(self).expect("every kind has a name");
        out.write_str(value.get_name())
    }
}

/// How a fault slows its ranks. A strength of 1 doubles a duration, or adds one step's compute as a delay.
#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    Compute,
    Loading,
    Launches,
    /// The rank's expert gets more of its group's tokens, and the others fewer.
    Tokens,
    Pauses(Vec<Pause>),
    Transfers(Link),
}

/// A rank's host stops once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pause {
    pub rank: usize,
    pub step: usize,
    /// After this share of the step's instructions.
    pub place: f64,
    /// Around 1.
    pub length: f64,
}

#[derive(Clone, Debug)]
pub struct Fault {
    pub kind: FaultKind,
    /// In order. Jitter has none.
    pub ranks: Vec<usize>,
    pub steps: Range<usize>,
    pub effect: Effect,
    pub strength: f64,
}

impl Fault {
    /// The `cause` that a finding should give, if the fault makes a straggler.
    pub fn cause(&self) -> Option<&'static str> {
        match self.kind {
            FaultKind::SlowGpu | FaultKind::SlowHost if self.effect == Effect::Compute => Some("slow GPU"),
            FaultKind::DataLoading | FaultKind::GarbageCollection | FaultKind::LaunchOverhead | FaultKind::SlowHost => {
                Some("late host")
            }
            _ => None,
        }
    }

    /// The host that a finding should name.
    pub fn host(&self) -> Option<String> {
        (self.kind == FaultKind::SlowHost).then(|| host_name(host_of(self.ranks[0])))
    }
}

/// What all faults together do to one rank in one step.
#[derive(Clone)]
pub struct Slowdown {
    pub compute: f64,
    pub launches: f64,
    /// The tokens that its expert gets, as a multiple of the even share.
    pub tokens: f64,
    pub loading_nanos: f64,
    pub pauses: Vec<Delay>,
}

#[derive(Clone, Copy)]
pub struct Delay {
    /// It comes before the instruction that is so far from the step's beginning.
    pub offset: usize,
    pub nanos: f64,
}

/// A job's faults, in the form that the simulation looks up.
pub struct Slowdowns {
    steps: usize,
    /// By rank, and then by step.
    of_ranks: Vec<Slowdown>,
    of_links: Vec<(Link, f64)>,
}

impl Slowdowns {
    pub fn new(program: &Program, faults: &[Fault]) -> Slowdowns {
        let none = Slowdown { compute: 1.0, launches: 1.0, tokens: 1.0, loading_nanos: 0.0, pauses: Vec::new() };
        let steps = program.layout.steps;
        let mut all = Slowdowns { steps, of_ranks: vec![none; program.layout.ranks() * steps], of_links: Vec::new() };
        for fault in faults {
            all.add(program, fault);
        }
        all
    }

    fn add(&mut self, program: &Program, fault: &Fault) {
        let strength = fault.strength;
        let delay = strength * program.workload.step_compute;
        match &fault.effect {
            Effect::Compute => self.change(&fault.ranks, fault, |slowdown| slowdown.compute += strength),
            Effect::Launches => self.change(&fault.ranks, fault, |slowdown| slowdown.launches += strength),
            Effect::Loading => self.change(&fault.ranks, fault, |slowdown| slowdown.loading_nanos += delay),
            Effect::Tokens => {
                let mut others = expert_group(program, fault.ranks[0]).to_vec();
                others.retain(|rank| !fault.ranks.contains(rank));
                self.change(&fault.ranks, fault, |slowdown| slowdown.tokens += strength);
                self.change(&others, fault, |slowdown| slowdown.tokens -= strength / others.len() as f64);
            }
            Effect::Pauses(pauses) => {
                for pause in pauses {
                    // Start-up and checkpoints have a few instructions too, so a place stays clear of the step's end.
                    let per_step = program.instructions[pause.rank].len() / (self.steps + 1);
                    let offset = 1 + (pause.place * per_step as f64) as usize;
                    let delay = Delay { offset, nanos: delay * pause.length };
                    self.of_ranks[pause.rank * self.steps + pause.step].pauses.push(delay);
                }
            }
            Effect::Transfers(link) => self.of_links.push((*link, 1.0 + strength)),
        }
    }

    fn change(&mut self, ranks: &[usize], fault: &Fault, apply: impl Fn(&mut Slowdown)) {
        for rank in ranks {
            for step in fault.steps.clone() {
                apply(&mut self.of_ranks[rank * self.steps + step]);
            }
        }
    }

    pub fn of_rank(&self, rank: usize, step: usize) -> &Slowdown {
        &self.of_ranks[rank * self.steps + step]
    }

    /// The factor on the link's transfers.
    pub fn of_link(&self, link: Link) -> f64 {
        self.of_links.iter().filter(|(slow, _)| *slow == link).map(|(_, factor)| factor).product()
    }
}

fn expert_group(program: &Program, rank: usize) -> &[usize] {
    let found = program.groups_of(rank).find(|(_, group)| group.role == Role::Expert);
    &found.expect("only a job with experts has a hot one").1.members
}
