//! Compares the transfers of each communicator and link with those of the others that do the same job.

use super::period::{Period, median, quantile};
use super::problems::{Problem, Route, SlowRoute};
use super::suspect::Suspect;
use crate::analysis::diagnosis::Workload;
use crate::analysis::rules::Rules;
use crate::graph::{Change, Meeting, NodeId, Standing, Timing};
use crate::model::{Instance, Job, Nanos, Op, Rank, op};
use std::collections::{BTreeMap, BTreeSet};

/// Only so many of the slowest routes are tried.
const MOST_ROUTES: usize = 3;
/// In a large communicator, some rank has lost its record of nearly every operation. This share of them is enough.
const LEAST_ATTENDANCE: f64 = 0.8;

/// Transfers are compared only within a class.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Class {
    role: u32,
    op: Op,
    /// The logarithm of the size, if that is known.
    magnitude: Option<u32>,
    hosts: usize,
    /// For a link: whether data goes to its higher rank, and to its lower.
    up: bool,
    down: bool,
}

/// The transfer of the rank that came last to an operation, and so waited for nobody.
#[derive(Clone, Copy)]
struct Sample {
    node: NodeId,
    nanos: f64,
    /// 1 if it is unknown.
    bytes: f64,
}

/// One route's transfers of one class.
struct Traffic {
    class: Class,
    samples: Vec<Sample>,
    /// The median nanoseconds for a byte, here and on the other routes. Without any, it is this route's lower quartile.
    cost: f64,
    usual_cost: f64,
    others: usize,
}

impl Traffic {
    fn bytes(&self) -> f64 {
        self.samples.iter().map(|sample| sample.bytes).sum()
    }

    /// The nanoseconds that it loses against the other routes.
    fn loss(&self) -> f64 {
        let is_comparable = self.others > 0 && self.class.magnitude.is_some();
        if is_comparable { (self.cost - self.usual_cost) * self.bytes() } else { 0.0 }
    }
}

pub struct Routes<'a> {
    job: &'a Job,
    period: &'a Period<'a>,
    traffic: BTreeMap<Route, Vec<Traffic>>,
}

impl<'a> Routes<'a> {
    pub fn new(job: &'a Job, period: &'a Period) -> Routes<'a> {
        let mut routes = Routes { job, period, traffic: BTreeMap::new() };
        for (class, by_route) in routes.samples() {
            let costs = |samples: &[Sample]| Vec::from_iter(samples.iter().map(|sample| sample.nanos / sample.bytes));
            let usual = median(by_route.values().map(|samples| median(costs(samples))));
            let others = by_route.len() - 1;
            for (route, samples) in by_route {
                let usual_cost = if others > 0 { usual } else { quantile(costs(&samples), 0.25) };
                let traffic = Traffic { class, cost: median(costs(&samples)), usual_cost, others, samples };
                routes.traffic.entry(route).or_default().push(traffic);
            }
        }
        routes
    }

    fn hosts(&self, ranks: impl IntoIterator<Item = Rank>) -> usize {
        BTreeSet::from_iter(ranks.into_iter().filter_map(|rank| Some(&self.job.ranks.get(&rank)?.info.host))).len()
    }

    /// Whether an operation's transfer is likely to hold no wait for a rank that is out of sight.
    fn is_attended(&self, meeting: &Meeting, instance: &Instance) -> bool {
        let comm = self.job.comm(instance.series.comm);
        let has_all_ranks = instance.series.pair.is_none() && comm.size == Some(comm.members_in_input as u32);
        let has_most = has_all_ranks && f64::from(meeting.size) >= LEAST_ATTENDANCE * comm.members_in_input as f64;
        meeting.size > 0 && (meeting.is_whole || has_most)
    }

    fn samples(&self) -> BTreeMap<Class, BTreeMap<Route, Vec<Sample>>> {
        let graph = self.period.graph;
        let hosts = Vec::from_iter(self.job.comms.iter().map(|comm| self.hosts(comm.members.iter().copied())));
        let mut samples: BTreeMap<Class, BTreeMap<Route, Vec<Sample>>> = BTreeMap::new();
        for (index, (meeting, instance)) in graph.meetings.iter().zip(&self.job.instances).enumerate() {
            if !self.is_attended(meeting, instance) {
                continue;
            }
            let id = meeting.last;
            let node = graph.node(id);
            let first = graph.ranks[id.rank as usize].attendances_of(id.node as usize)[0];
            let entry = &self.job.entries[first.entry as usize];
            let counts = first.instance as usize == index
                && (first.waits || entry.sends())
                && node.timing != Timing::Calls
                && node.standing != Standing::Opaque
                && self.period.position_of(node).is_some()
                && graph.last_to_arrive(id) == id;
            if counts && let Some((class, route, sample)) = self.classify(id, &hosts) {
                samples.entry(class).or_default().entry(route).or_default().push(sample);
            }
        }
        samples
    }

    /// None for a launch whose time can't be put down to one route.
    fn classify(&self, id: NodeId, hosts_of_comms: &[usize]) -> Option<(Class, Route, Sample)> {
        let job = self.job;
        let graph = self.period.graph;
        let rank = &graph.ranks[id.rank as usize];
        let attendances = rank.attendances_of(id.node as usize);
        let own = || attendances.iter().map(|attendance| &job.entries[attendance.entry as usize]);
        let first = rank.entry(id.node as usize, job);
        let comm = first.series.comm;
        let op = graph.operation_of(job, rank, id.node as usize);
        // An uneven all-to-all takes as long as its largest part.
        let all =
            attendances.iter().flat_map(|attendance| job.entries_of(&job.instances[attendance.instance as usize]));
        let bytes = all.filter_map(|entry| entry.bytes).max().filter(|&bytes| bytes > 0);
        let magnitude = bytes.map(u64::ilog2);
        let mut class =
            Class { role: graph.roles[comm.0], op, magnitude, hosts: hosts_of_comms[comm.0], up: false, down: false };
        let mut route = Route::Comm(comm);
        if op.is_p2p() {
            let peer = first.peer.filter(|_| own().all(|entry| entry.peer == first.peer))?;
            route = Route::Link(peer.min(rank.rank), peer.max(rank.rank));
            class.op = op::SEND;
            class.hosts = self.hosts([peer, rank.rank]);
            class.up = own().any(|entry| entry.sends() == (peer > rank.rank));
            class.down = own().any(|entry| entry.sends() != (peer > rank.rank));
        } else if job.comm(comm).shows.mesh_axes || own().any(|entry| entry.series.comm != comm) {
            return None;
        }
        let nanos = f64::from(graph.node(id).transfer);
        Some((class, route, Sample { node: id, nanos, bytes: bytes.unwrap_or(1) as f64 }))
    }

    /// Gives a route's transfers the times of its peers.
    pub fn fix(&self, route: Route, change: &mut Change) {
        for traffic in self.traffic.get(&route).into_iter().flatten() {
            self.set_cost(traffic, traffic.usual_cost, change);
        }
    }

    /// Gives all transfers the median time of their class.
    pub fn even_out(&self, change: &mut Change) {
        for traffic in self.traffic.values().flatten() {
            self.set_cost(traffic, if traffic.others > 0 { traffic.usual_cost } else { traffic.cost }, change);
        }
    }

    fn set_cost(&self, traffic: &Traffic, cost: f64, change: &mut Change) {
        let graph = self.period.graph;
        change.transfer_factors.resize(graph.meetings.len(), 1.0);
        for sample in traffic.samples.iter().filter(|sample| sample.nanos > 0.0) {
            for attendance in graph.ranks[sample.node.rank as usize].attendances_of(sample.node.node as usize) {
                // Other members' transfers are scaled alike, so a short one must not grow.
                let factor = (cost * sample.bytes / sample.nanos).clamp(0.0, 1.0);
                change.transfer_factors[attendance.instance as usize] = factor as f32;
            }
        }
    }

    pub fn all(&self) -> impl Iterator<Item = Route> {
        self.traffic.keys().copied()
    }

    /// The routes that lose any time against their peers, with the worst first.
    pub fn slowest_first(&self) -> Vec<Route> {
        let losses =
            self.traffic.iter().map(|(&route, traffic)| (route, traffic.iter().map(Traffic::loss).sum::<f64>()));
        let mut losses = Vec::from_iter(losses.filter(|&(_, loss)| loss > 0.0));
        losses.sort_by(|a, b| b.1.total_cmp(&a.1));
        losses.into_iter().map(|(route, _)| route).collect()
    }

    pub fn ranks(&self, route: Route) -> BTreeSet<Rank> {
        match route {
            Route::Comm(comm) => self.job.comm(comm).members.clone(),
            Route::Link(low, high) => BTreeSet::from([low, high]),
        }
    }

    /// How `what-if` names it.
    pub fn name(&self, route: Route) -> String {
        match route {
            Route::Comm(comm) => format!("comm={}", self.job.comm(comm).name),
            Route::Link(low, high) => format!("link={low}-{high}"),
        }
    }

    pub fn suspects(&self, late_ranks: &BTreeSet<Rank>, rules: &Rules) -> Vec<Suspect> {
        self.slowest_first()
            .into_iter()
            .filter_map(|route| self.suspect(route, late_ranks, rules))
            .take(MOST_ROUTES)
            .collect()
    }

    fn suspect(&self, route: Route, late_ranks: &BTreeSet<Rank>, rules: &Rules) -> Option<Suspect> {
        let graph = self.period.graph;
        let all = &self.traffic[&route];
        let info = &self.job.ranks[&graph.ranks[all[0].samples[0].node.rank as usize].rank].info;
        // Where ranks start together, the last polled start is one that was seen late, so their transfers seem shorter.
        let bias = if self.ranks(route).is_disjoint(late_ranks) { 0.0 } else { graph.poll_error as f64 };
        let is_slow = |traffic: &&Traffic, ratio: f64| {
            let count = traffic.samples.len() as f64;
            let polling = rules.steady_deviations * graph.poll_error as f64 * count.sqrt() / 2.0 + bias * count;
            traffic.cost >= ratio * traffic.usual_cost && traffic.loss() > polling.max(rules.link_added as f64 * count)
        };
        let slow_by = |ratio: f64| {
            let slow = Vec::from_iter(all.iter().filter(|traffic| is_slow(traffic, ratio)));
            (slow.iter().map(|traffic| traffic.samples.len()).sum::<usize>() >= rules.route_transfers).then_some(slow)
        };
        let clearly_slow = slow_by(rules.route_ratio.of(info));
        let least_gain = if clearly_slow.is_some() { 0.0 } else { rules.costly }.max(rules.least_gain.of(info));
        let slow = clearly_slow.or_else(|| slow_by(rules.costly_route_ratio.of(info)))?;
        let worst = slow.into_iter().max_by(|a, b| a.loss().total_cmp(&b.loss()))?;
        let bytes = median(worst.samples.iter().map(|sample| sample.bytes));
        let name = if worst.class.op.is_p2p() { "send_recv" } else { worst.class.op.name() };
        let problem = Problem::SlowRoute(SlowRoute {
            route,
            workload: Workload { name, bytes: Some(bytes as u64) },
            transfer: (worst.cost * bytes) as Nanos,
            usual: (worst.usual_cost * bytes) as Nanos,
            others: worst.others,
        });
        let mut fix = graph.no_change();
        self.fix(route, &mut fix);
        let steps = 0..self.period.steps.len();
        Some(Suspect { problem, name: self.name(route), fix, steps, least_gain })
    }
}
