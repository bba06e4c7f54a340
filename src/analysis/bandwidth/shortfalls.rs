//! Finds the communicators that are slower than expected, or are connected so that they must be.

use super::expected::{Expectations, OfGroup};
use super::gains::{Gains, SpeedUp};
use super::transports::Connected;
use crate::analysis::comparison::{Comparison, Source};
use crate::analysis::performance::Group;
use crate::analysis::rules::Rules;
use crate::analysis::slowness::problems::Gain;
use crate::model::{Comm, CommIndex, Job, Rank};
use std::collections::{BTreeMap, BTreeSet};

/// Communicators that are slow in the same way.
#[derive(Clone, Debug, PartialEq)]
pub struct SlowComms {
    /// The one that loses the most time comes first, and the evidence is its own.
    pub comms: Vec<CommIndex>,
    pub ranks: BTreeSet<Rank>,
    /// None if no time shows it.
    pub worst: Option<Comparison>,
    pub connected: Connected,
    pub gain: Option<Gain>,
}

/// What one communicator's times say.
#[derive(Default)]
struct Timed<'a> {
    /// The nanoseconds in its judged groups, in those of them that are slow, and what the slow ones lose.
    judged: f64,
    slow: f64,
    lost: f64,
    /// It is the first of the slow ones, which takes the most time.
    worst: Option<Comparison>,
    /// That of the first judged group.
    costliest: Option<Comparison>,
    speed_ups: Vec<SpeedUp<'a>>,
}

impl<'a> Timed<'a> {
    fn add(&mut self, group: &'a Group<'a>, own: &OfGroup, least_share: f64) {
        let Some(comparison) = own.comparison(group) else { return };
        let nanos: f64 = own.times.iter().sum();
        self.judged += nanos;
        self.costliest.get_or_insert(comparison);
        self.speed_ups.push(SpeedUp { group, factor: comparison.share() });
        // Compute beside an operation slows it down. A fault of the set-up slows the fastest ones too.
        if comparison.expected.nanos < least_share * own.times[own.times.len() / 4] {
            self.slow += nanos;
            self.lost += nanos * (1.0 - comparison.share());
            self.worst.get_or_insert(comparison);
        }
    }

    /// One slow size among many that are well is an outlier.
    fn is_slow(&self, rules: &Rules) -> bool {
        self.slow > rules.slow_time * self.judged
    }
}

fn time_comms<'a>(
    groups: &'a [Group<'a>],
    expectations: &Expectations,
    rules: &Rules,
) -> BTreeMap<CommIndex, Timed<'a>> {
    let mut timed: BTreeMap<CommIndex, Timed> = BTreeMap::new();
    for (group, own) in groups.iter().zip(&expectations.groups) {
        let comm = group.first().series().comm;
        let least_share = match (own.absolute.map(|known| known.source), expectations.hardware[comm.0]) {
            (Some(Source::Model), Some(hardware)) => rules.below_model * hardware.least_share,
            _ if expectations.shapes[comm.0].is_some_and(|shape| shape.is_emulated) => rules.below_baseline.emulated,
            _ => rules.below_baseline.real,
        };
        timed.entry(comm).or_default().add(group, own, least_share);
    }
    timed
}

/// For each set of members, the communicator that a log has with them, if it has only one.
fn logged_by_members(job: &Job) -> BTreeMap<&BTreeSet<Rank>, Option<&Comm>> {
    let mut logged = BTreeMap::new();
    for comm in job.comms.iter().filter(|comm| comm.shows.comm_setup) {
        logged.entry(&comm.members).and_modify(|known| *known = None).or_insert(Some(comm));
    }
    logged
}

/// The times of `explained` have a finding already.
pub fn find(
    gains: &Gains,
    groups: &[Group],
    expectations: &Expectations,
    explained: &BTreeSet<CommIndex>,
    rules: &Rules,
) -> Vec<SlowComms> {
    let job = gains.job;
    let mut timed = time_comms(groups, expectations, rules);
    let logged = logged_by_members(job);
    let recorded = timed.keys().map(|&comm| job.comm(comm)).filter(|comm| !comm.shows.comm_setup);
    let recorded = BTreeSet::from_iter(recorded.map(|comm| &comm.members));
    let mut alike: BTreeMap<_, Vec<(CommIndex, Timed, Connected)>> = BTreeMap::new();
    for (index, comm) in job.comms.iter().enumerate().map(|(index, comm)| (CommIndex(index), comm)) {
        let twin = logged.get(&comm.members).copied().flatten().filter(|_| recorded.contains(&comm.members));
        if comm.shows.comm_setup && twin.is_some() {
            continue;
        }
        let connected = Connected::of(job, twin.filter(|_| comm.wiring.is_empty()).unwrap_or(comm));
        let own = timed.remove(&index).unwrap_or_default();
        let is_slow = own.is_slow(rules) && (connected.detour.is_some() || !explained.contains(&index));
        // A baseline may have had the same detour, so only the model can clear one.
        let is_cleared = own.costliest.is_some_and(|costliest| {
            costliest.expected.source == Source::Model && costliest.share() >= rules.below_baseline.real
        });
        if is_slow || connected.speaks_for_itself() && !is_cleared {
            alike.entry(connected.detour).or_default().push((index, own, connected));
        }
    }
    let mut found = Vec::from_iter(alike.into_values().map(|comms| together(gains, comms)));
    found.retain(|slow| {
        slow.connected.detour.is_some() || slow.gain.is_none_or(|gain| gain.share() >= rules.least_gain.real)
    });
    found
}

fn together(gains: &Gains, mut comms: Vec<(CommIndex, Timed, Connected)>) -> SlowComms {
    comms.sort_by(|a, b| b.1.lost.total_cmp(&a.1.lost));
    let (_, first, connected) = &comms[0];
    let worst = first.worst.or(first.costliest.filter(|costliest| costliest.expected.source == Source::Model));
    let mut slow =
        SlowComms { comms: Vec::new(), ranks: BTreeSet::new(), worst, connected: connected.clone(), gain: None };
    let mut speed_ups = Vec::new();
    for (comm, timed, connected) in comms {
        slow.comms.push(comm);
        slow.ranks.extend(if connected.ranks.is_empty() { &gains.job.comm(comm).members } else { &connected.ranks });
        speed_ups.extend(timed.speed_ups);
    }
    slow.gain = worst.and_then(|_| gains.of(&speed_ups));
    slow
}
