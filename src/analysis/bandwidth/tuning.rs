//! Chooses, from sweeps over algorithms and protocols, those that beat the library's own choice.

use super::shape::{Shape, members, middle, transfer_times};
use crate::analysis::figures::standard_deviation;
use crate::analysis::performance::{self, Group};
use crate::analysis::rules::Rules;
use crate::model::{Comm, Job, Op, op};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

/// The operations, algorithms and protocols that a tuner can choose for, by their names in its file.
const OPS: [(Op, &str); 5] = [
    (op::ALL_REDUCE, "allreduce"),
    (op::ALL_GATHER, "allgather"),
    (op::REDUCE_SCATTER, "reducescatter"),
    (op::BROADCAST, "broadcast"),
    (op::REDUCE, "reduce"),
];
/// A name comes before those that are a part of it.
const ALGORITHMS: [&str; 7] = ["nvls_tree", "collnet_direct", "collnet_chain", "nvls", "tree", "ring", "pat"];
const PROTOCOLS: [&str; 3] = ["ll128", "ll", "simple"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Choice {
    pub algorithm: &'static str,
    pub protocol: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subject {
    pub op: &'static str,
    pub ranks: u32,
    pub hosts: Option<u32>,
    is_emulated: bool,
}

/// The nanoseconds of the operations of one size.
#[derive(Default)]
struct Times {
    default: Vec<f64>,
    default_choices: BTreeSet<Choice>,
    forced: BTreeMap<Choice, Vec<f64>>,
}

#[derive(Debug, PartialEq)]
pub struct Rule {
    pub subject: Subject,
    pub bytes: RangeInclusive<u64>,
    pub choice: Choice,
    /// The least share of the time that it saves at a measured size. None if it only restates the library's choice.
    pub saving: Option<f64>,
}

#[derive(Default)]
pub struct Sweeps {
    times: BTreeMap<Subject, BTreeMap<u64, Times>>,
    /// The runs that don't say which algorithm and protocol they had.
    pub unnamed: BTreeSet<String>,
}

/// The first of `names` that is in the text as whole words, with or without its underscore.
fn named(names: &[&'static str], text: &str) -> Option<&'static str> {
    let words = text.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    let has = |name: &str| format!("_{words}_").contains(&format!("_{name}_"));
    names.iter().copied().find(|name| has(name) || has(&name.replace('_', "")))
}

impl Choice {
    fn named(algorithm: &str, protocol: &str) -> Option<Choice> {
        Some(Choice { algorithm: named(&ALGORITHMS, algorithm)?, protocol: named(&PROTOCOLS, protocol)? })
    }

    /// From the settings of the job's only run, or else from the name of a run's file.
    fn forced(job: &Job, comm: &Comm) -> Option<Choice> {
        let settings = &members(job, comm).next()?.setup.settings;
        let is_one_name = |value: &&String| job.comms.len() == 1 && value.chars().all(|c| c.is_ascii_alphanumeric());
        let set = |name: &str| settings.get(name).filter(is_one_name);
        let of_settings = set("NCCL_ALGO")
            .zip(set("NCCL_PROTO"))
            .and_then(|(algorithm, protocol)| Choice::named(algorithm, protocol));
        of_settings.or_else(|| Choice::named(run_name(comm), run_name(comm)).filter(|_| comm.is_benchmark))
    }
}

/// A run with NCCL's messages is named by its id, and its description begins with its file.
fn run_name(comm: &Comm) -> &str {
    let file = comm.description.as_ref().and_then(|text| text.split_once(": ")).filter(|_| comm.is_benchmark);
    file.map_or(&comm.name, |(file, _)| file)
}

impl Sweeps {
    /// `is_default` says that the library made its own choices in this job.
    pub fn add(&mut self, job: &Job, is_default: bool, warmup: usize) {
        performance::with_groups(job, warmup, &Rules::default(), |groups| {
            for group in groups {
                self.add_group(job, group, is_default);
            }
        });
    }

    fn add_group(&mut self, job: &Job, group: &Group, is_default: bool) {
        let first = group.first();
        let comm = job.comm(first.series().comm);
        let op = OPS.iter().find(|(op, _)| *op == first.op);
        let nanos = transfer_times(job, group);
        let (Some(&(_, op)), Some(shape), Some(bytes @ 1..), false) =
            (op, Shape::of(job, comm), first.bytes, nanos.is_empty())
        else {
            return;
        };
        let subject = Subject { op, ranks: shape.ranks, hosts: shape.hosts, is_emulated: shape.is_emulated };
        let times = self.times.entry(subject).or_default().entry(bytes).or_default();
        let recorded =
            first.algorithm.zip(first.protocol).and_then(|(algorithm, protocol)| Choice::named(algorithm, protocol));
        if is_default {
            times.default.extend(nanos);
            times.default_choices.extend(recorded);
        } else if let Some(choice) =
            recorded.or_else(|| Choice::forced(job, comm).filter(|_| first.algorithm.is_none()))
        {
            times.forced.entry(choice).or_default().extend(nanos);
        } else {
            self.unnamed.insert(run_name(comm).to_owned());
        }
    }

    /// How many sizes have both the default and another run.
    pub fn compared(&self) -> usize {
        let all = self.times.values().flat_map(BTreeMap::values);
        all.filter(|times| !times.default.is_empty() && !times.forced.is_empty()).count()
    }

    /// Empty if nothing beats the default. Otherwise the rules cover all sizes at which the default's choice is known.
    pub fn rules(&self, rules: &Rules) -> Vec<Rule> {
        let mut all = Vec::new();
        for (&subject, by_size) in &self.times {
            let measured = Vec::from_iter(by_size.iter().filter(|(_, times)| !times.default.is_empty()));
            for (place, &(&bytes, times)) in measured.iter().enumerate() {
                let smaller = place.checked_sub(1).map(|place| *measured[place].0);
                let larger = measured.get(place + 1).map(|(bytes, _)| **bytes);
                let low = smaller.map_or(bytes, |smaller| between(smaller, bytes) + 1);
                let high = larger.map_or(bytes, |larger| between(bytes, larger));
                let keep = |bytes| times.default_choice().map(|choice| Rule { subject, bytes, choice, saving: None });
                let winner = times.winner(rules).map(|(choice, saving)| Rule {
                    subject,
                    bytes: low..=high,
                    choice,
                    saving: Some(saving),
                });
                let below = keep(0..=bytes - 1).filter(|_| smaller.is_none());
                let above = keep(bytes.saturating_add(1)..=u64::MAX).filter(|_| larger.is_none());
                for rule in [below, winner.or_else(|| keep(low..=high)), above].into_iter().flatten() {
                    append(&mut all, rule);
                }
            }
        }
        if all.iter().any(|rule| rule.saving.is_some()) { all } else { Vec::new() }
    }
}

/// The geometric mean, from `smaller` up to just below `larger`.
fn between(smaller: u64, larger: u64) -> u64 {
    (u128::from(smaller) * u128::from(larger)).isqrt() as u64
}

fn append(all: &mut Vec<Rule>, rule: Rule) {
    let continues = |last: &&mut Rule| {
        (last.subject, last.choice, last.saving.is_some()) == (rule.subject, rule.choice, rule.saving.is_some())
            && last.bytes.end().checked_add(1) == Some(*rule.bytes.start())
    };
    if let Some(last) = all.last_mut().filter(continues) {
        last.bytes = *last.bytes.start()..=*rule.bytes.end();
        last.saving = last.saving.zip(rule.saving).map(|(earlier, later)| earlier.min(later));
    } else {
        all.push(rule);
    }
}

/// A median with its standard error, which a single time doesn't have.
struct Estimate {
    nanos: f64,
    error: Option<f64>,
}

impl Estimate {
    fn of(times: &[f64]) -> Option<Estimate> {
        let mut sorted = times.to_vec();
        sorted.sort_by(f64::total_cmp);
        let nanos = middle(&sorted)?;
        // The slowest tenth holds the first call, which makes connections.
        sorted.truncate(sorted.len() - sorted.len() / 10);
        Some(Estimate {
            nanos,
            error: standard_deviation(&sorted).map(|deviation| deviation / (sorted.len() as f64).sqrt()),
        })
    }
}

impl Times {
    fn default_choice(&self) -> Option<Choice> {
        self.default_choices.first().copied().filter(|_| self.default_choices.len() == 1)
    }

    /// The fastest choice that beats the default by more than the noise, with the share of the time that it saves.
    fn winner(&self, rules: &Rules) -> Option<(Choice, f64)> {
        let default = Estimate::of(&self.default)?;
        let mut least_saving = rules.least_tuning_gain;
        // Where the default's own choice was forced too, the two runs differ by noise alone.
        if let Some(again) = self.default_choice().and_then(|choice| Estimate::of(self.forced.get(&choice)?)) {
            least_saving += (1.0 - again.nanos / default.nanos).max(0.0);
        }
        let saving = |(&choice, times): (&Choice, &Vec<f64>)| {
            let own = Estimate::of(times).filter(|_| !self.default_choices.contains(&choice))?;
            let errors =
                [own.error, default.error].map(|error| error.unwrap_or(rules.single_run_error * default.nanos));
            let noise = rules.tuning_deviations * errors[0].hypot(errors[1]) / default.nanos;
            Some((choice, 1.0 - own.nanos / default.nanos)).filter(|&(_, saving)| saving > noise.max(least_saving))
        };
        self.forced.iter().filter_map(saving).max_by(|a, b| a.1.total_cmp(&b.1))
    }
}
