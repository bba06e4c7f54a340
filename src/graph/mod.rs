//! The dependency graph of a job: what waits for what, on each rank and across ranks.
//!
//! Each rank is a list of [`Node`]s: some work of its own, and then an operation in which it meets other ranks. A replay
//! runs that graph again with a [`Change`] to the durations, and the critical path is its longest chain.

mod barriers;
mod blockers;
mod buckets;
mod change;
mod hidden;
mod launches;
mod node;
mod order;
pub mod path;
mod peers;
mod periods;
mod places;
mod replay;
mod run_ahead;
mod stages;
mod steps;
mod stream_waits;
mod traced;
mod untraced;

pub use change::{Change, Level};
pub use launches::Meeting;
pub use node::{Length, Node, NodeId, RankGraph, Standing, Timing};
pub use places::Place;
pub use steps::{GraphStep, StepSource};
pub use traced::work_tasks;

use crate::model::{Job, Nanos, Op, Rank};
use order::Run;
use rayon::prelude::*;
use replay::{Ring, StepEnd};
use std::collections::BTreeMap;

pub struct Graph {
    /// The ranks that have a timed or called operation, in order.
    pub ranks: Vec<RankGraph>,
    /// The number of each pipeline stage. A job without a pipeline has one stage, without a number.
    pub stages: Vec<Option<u64>>,
    /// One for each of the job's instances, and then one for each barrier that was inferred.
    pub meetings: Vec<Meeting>,
    /// For each of the job's communicators, a number that it shares with those that do the same job for other ranks.
    pub roles: Vec<u32>,
    pub places: Vec<Place>,
    pub steps: Vec<GraphStep>,
    pub step_source: StepSource,
    /// Its work consists of traced kernels.
    pub has_kernels: bool,
    /// The median error of a polled time. It is 0 if most times weren't polled.
    pub poll_error: Nanos,
    order: Vec<Run>,
    rings: Vec<Ring>,
    /// For each rank, in order of the steps.
    step_ends: Vec<Vec<StepEnd>>,
}

impl Graph {
    /// `is_set_up` says of each of the job's instances whether its time is that of a first call or of warm-up.
    pub fn new(job: &Job, is_set_up: &[bool]) -> Graph {
        let poll_errors = launches::PollErrors::new(job);
        let poll_error = poll_errors.of_most();
        let (mut ranks, mut meetings) = launches::find(job, is_set_up, poll_errors.usual);
        let stages = assign_stages(job, &mut ranks);
        let roles = places::roles(job);
        let mut places = places::assign(job, &mut ranks, &roles, stages.len() > 1);
        places::find_previous(&ranks, &mut places);
        let (mut steps, step_source) = steps::assign(job, &ranks, &mut places);
        steps::describe(&ranks, &places, &mut steps);

        let has_kernels = !ranks.is_empty() && ranks.iter().all(|rank| traced::has_kernels(job, rank));
        if has_kernels {
            ranks.par_iter_mut().for_each(|rank| traced::connect(job, rank));
            launches::add_arrivals(job, &ranks, &mut meetings);
        } else {
            let positions = places::Positions::new(&ranks, &places);
            untraced::connect(job, &mut ranks, &positions, poll_errors.usual);
            let barriers = barriers::find(&ranks, &positions, &steps, poll_error);
            if !barriers.is_empty() {
                barriers::insert(&barriers, &mut ranks, &mut meetings);
                launches::add_arrivals(job, &ranks, &mut meetings);
            }
        }
        peers::compare(job, &mut ranks, &mut places, poll_error);
        hidden::estimate(job, &mut ranks, &mut places);
        run_ahead::restore_hidden_work(&mut ranks, &mut places, poll_error);
        let step_ends = ranks.par_iter_mut().map(|rank| mark_step_ends(rank, &places)).collect();
        let order = order::find(&ranks, &meetings);
        let rings = Ring::for_all(&ranks);
        Graph {
            ranks,
            stages,
            meetings,
            roles,
            places,
            steps,
            step_source,
            has_kernels,
            poll_error,
            order,
            rings,
            step_ends,
        }
    }

    pub fn node(&self, id: NodeId) -> &Node {
        &self.ranks[id.rank as usize].nodes[id.node as usize]
    }

    pub fn place_of(&self, node: &Node) -> &Place {
        &self.places[node.place as usize]
    }

    /// By how much a node's work took longer than its median peer's, as far as that is certain.
    pub fn excess(&self, node: &Node) -> Length {
        let place = self.place_of(node);
        let of_work = node.work - node.share * place.median;
        let of_host = node.host - node.share * place.median_host;
        match node.standing {
            Standing::Comparable if node.follows_overlap => place.fresh_share * of_host.min(of_work.max(0.0)),
            Standing::Comparable => place.fresh_share * of_work,
            Standing::OutOfLine | Standing::Queued | Standing::Opaque => 0.0,
        }
    }

    /// A rank's index among the graph's ranks.
    pub fn index_of(&self, rank: Rank) -> Option<usize> {
        self.ranks.binary_search_by_key(&rank, |each| each.rank).ok()
    }

    /// The node that a node waited for. That is the node itself if it waited for none.
    pub fn last_to_arrive(&self, id: NodeId) -> NodeId {
        let attendances = self.ranks[id.rank as usize].attendances_of(id.node as usize);
        let awaited = attendances.iter().filter(|each| each.waits).map(|each| &self.meetings[each.instance as usize]);
        let latest = awaited.max_by_key(|meeting| meeting.last_start).filter(|_| self.node(id).wait() > 0.0);
        latest.map_or(id, |meeting| meeting.last)
    }

    /// The operation of a node that is one. A launch of sends and receives with many peers is an all-to-all.
    pub fn operation_of(&self, job: &Job, rank: &RankGraph, node: usize) -> Op {
        places::operation(job, rank, node, self.stages.len() > 1)
    }

    pub fn no_change(&self) -> Change {
        Change::new(self.ranks.len())
    }

    /// The duration of each step with a change, in nanoseconds.
    pub fn replay(&self, change: &Change) -> Vec<f64> {
        replay::steps(self, change)
    }
}

fn assign_stages(job: &Job, ranks: &mut [RankGraph]) -> Vec<Option<u64>> {
    let numbers = stages::find(job);
    let mut stages = Vec::from_iter(ranks.iter().map(|rank| numbers.get(&rank.rank).copied()));
    stages.sort_unstable();
    stages.dedup();
    for rank in ranks {
        rank.stage = stages.partition_point(|&stage| stage < numbers.get(&rank.rank).copied());
    }
    if stages.len() > 1 { stages } else { vec![None] }
}

fn mark_step_ends(rank: &mut RankGraph, places: &[Place]) -> Vec<StepEnd> {
    let mut last_nodes: BTreeMap<u32, usize> = BTreeMap::new();
    for (index, node) in rank.nodes.iter().enumerate() {
        if let Some(step) = places[node.place as usize].step {
            let last = last_nodes.entry(step).or_insert(index);
            if node.end >= rank.nodes[*last].end {
                *last = index;
            }
        }
    }
    for &node in last_nodes.values() {
        rank.nodes[node].ends_step = true;
    }
    last_nodes.into_iter().map(|(step, node)| StepEnd { step, node: node as u32 }).collect()
}
