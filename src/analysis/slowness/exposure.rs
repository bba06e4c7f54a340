//! What slows all ranks alike: communication that no compute runs beside, and hosts that can't keep their GPUs busy.
//! Only an input with compute kernels shows these.

use super::critical_path::{CriticalPath, PathKind};
use super::period::Period;
use super::problems::{Exposed, ExposedBecause, Problem};
use super::suspect::Suspect;
use crate::analysis::intervals::Cover;
use crate::analysis::rules::Rules;
use crate::graph::path::{PathPart, Stretch};
use crate::graph::work_tasks;
use crate::model::{Job, Nanos, Op, op};
use std::collections::BTreeMap;

/// With compute beside less than this share of an operation, none was launched to overlap it.
const HARDLY_OVERLAPPED: f64 = 0.1;

pub fn suspects(job: &Job, period: &Period, path: &CriticalPath, rules: &Rules) -> Vec<Suspect> {
    if !period.graph.has_kernels {
        return Vec::new();
    }
    [exposed(job, period, path, rules), host_bound(period, path, rules)].into_iter().flatten().collect()
}

fn host_bound(period: &Period, path: &CriticalPath, rules: &Rules) -> Option<Suspect> {
    let share = path.share(PathKind::Host);
    let mut fix = period.graph.no_change();
    for rank in &mut fix.ranks {
        rank.host_factor = 0.0;
    }
    (share >= rules.least_common_gain).then(|| Suspect {
        problem: Problem::HostBound { share },
        name: "host_bound".to_owned(),
        fix,
        steps: 0..period.steps.len(),
        least_gain: rules.least_common_gain,
    })
}

/// It speaks of the role and operation that have the most time on the critical path.
fn exposed(job: &Job, period: &Period, path: &CriticalPath, rules: &Rules) -> Option<Suspect> {
    let graph = period.graph;
    let mut transfers: BTreeMap<(u32, Op), Vec<&PathPart>> = BTreeMap::new();
    for part in path.parts.iter().filter(|part| part.stretch == Stretch::Transfer) {
        let rank = &graph.ranks[part.node.rank as usize];
        let role = graph.roles[rank.entry(part.node.node as usize, job).series.comm.0];
        transfers.entry((role, graph.operation_of(job, rank, part.node.node as usize))).or_default().push(part);
    }
    let nanos = |parts: &[&PathPart]| parts.iter().map(|part| part.interval.nanos() as f64).sum::<f64>();
    let (&(role, op), parts) = transfers.iter().max_by(|a, b| nanos(a.1).total_cmp(&nanos(b.1)))?;
    let share = nanos(parts) / path.nanos();
    if share < rules.least_common_gain {
        return None;
    }

    // No more of it can be hidden than there is compute to hide it behind.
    let mut fix = graph.no_change();
    fix.transfer_factors = vec![1.0; graph.meetings.len()];
    let factor = (1.0 - path.share(PathKind::Compute) / share).max(0.0) as f32;
    for (instance, own_factor) in job.instances.iter().zip(&mut fix.transfer_factors) {
        let own_op = job.entries_of(instance)[0].op;
        let is_that_operation = own_op == op || own_op.is_p2p() && (op.is_p2p() || op == op::ALL_TO_ALL);
        if graph.roles[instance.series.comm.0] == role && is_that_operation {
            *own_factor = factor;
        }
    }
    let longest = parts.iter().max_by_key(|part| part.interval.nanos())?;
    let comm = graph.ranks[longest.node.rank as usize].entry(longest.node.node as usize, job).series.comm;
    let problem = Problem::Exposed(Exposed { operation: op.name(), comm, share, reason: reason(job, period, longest) });
    let name = "exposed_comm".to_owned();
    Some(Suspect { problem, name, fix, steps: 0..period.steps.len(), least_gain: rules.least_common_gain })
}

/// It looks at all operations of that kind on the rank of `example`.
fn reason(job: &Job, period: &Period, example: &PathPart) -> ExposedBecause {
    let graph = period.graph;
    let rank = &graph.ranks[example.node.rank as usize];
    let entry = rank.entry(example.node.node as usize, job);
    let tasks = work_tasks(&job.ranks[&rank.rank]);
    let on_its_stream =
        tasks.iter().filter(|task| entry.stream.is_some_and(|stream| task.lane_id == Some(stream.number().into())));
    if 2 * on_its_stream.count() > tasks.len() {
        return ExposedBecause::OnComputeStream;
    }
    let is_alike =
        |&node: &usize| rank.nodes[node].is_operation() && rank.entry(node, job).series.comm == entry.series.comm;
    let operations =
        Cover::from_iter((0..rank.nodes.len()).filter(is_alike).filter_map(|node| rank.entry(node, job).gpu));
    let beside: Nanos = operations.nanos_shared_with(&Cover::from_iter(tasks.iter().map(|task| task.interval)));
    if (beside as f64) < HARDLY_OVERLAPPED * operations.nanos() as f64 {
        ExposedBecause::NothingRunsBeside
    } else {
        ExposedBecause::OutlastsCompute
    }
}
