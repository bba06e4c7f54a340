//! The job's ranks, and the ways to group them: by host, by GPU and by each dimension of parallelism.

use crate::graph::Graph;
use crate::model::{Job, Rank, RankInfo, Time};
use rustc_hash::FxHashMap;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

/// Each takes a number for every rank. This leaves room for the host, the GPU and all usual dimensions.
const MOST_GROUPINGS: usize = 9;

#[derive(Serialize)]
pub struct Ranks {
    /// In ascending order.
    pub numbers: Vec<Rank>,
    pub groupings: Vec<Grouping>,
}

#[derive(Serialize)]
pub struct Grouping {
    name: String,
    /// In order of their first ranks.
    labels: Vec<String>,
    /// For each of the job's ranks, an index into `labels`.
    groups: Vec<Option<usize>>,
}

impl Grouping {
    /// None if no rank has a label.
    fn new(job: &Job, name: &str, label_of: impl Fn(Rank, &RankInfo<Time>) -> Option<String>) -> Option<Grouping> {
        let mut grouping = Grouping { name: name.to_owned(), labels: Vec::new(), groups: Vec::new() };
        let mut known: FxHashMap<String, usize> = FxHashMap::default();
        for (&rank, data) in &job.ranks {
            let group = label_of(rank, &data.info).map(|label| {
                *known.entry(label).or_insert_with_key(|label| {
                    grouping.labels.push(label.clone());
                    grouping.labels.len() - 1
                })
            });
            grouping.groups.push(group);
        }
        (!grouping.labels.is_empty()).then_some(grouping)
    }
}

impl Ranks {
    pub fn new(job: &Job, graph: &Graph) -> Ranks {
        let mut groupings = Vec::new();
        groupings.extend(Grouping::new(job, "host", |_, info| info.host.clone()));
        groupings.extend(Grouping::new(job, "GPU", |_, info| info.device.clone()));
        let tags = BTreeSet::from_iter(job.ranks.values().flat_map(|data| data.info.tags.keys().map(String::as_str)));
        if !tags.contains("pp") {
            groupings.extend(Grouping::new(job, "stage", |rank, _| {
                let stage = graph.stages.get(graph.ranks[graph.index_of(rank)?].stage).copied()??;
                Some(format!("stage {stage}"))
            }));
        }
        for &tag in tags.iter().take(MOST_GROUPINGS) {
            groupings.extend(Grouping::new(job, tag, |_, info| {
                let value = info.tags.get(tag)?;
                Some(value.as_str().map_or_else(|| format!("{tag} {value}"), |text| format!("{tag} {text}")))
            }));
        }
        for (role, groups) in groups_by_role(job).iter().filter(|(role, _)| !tags.contains(*role)) {
            let name = format!("{role} group");
            let grouping = Grouping::new(job, &name, |rank, _| Some(format!("{name} of rank {}", groups.get(&rank)?)));
            groupings.extend(grouping.filter(|grouping| grouping.labels.len() > 1));
        }
        groupings.truncate(MOST_GROUPINGS);
        Ranks { numbers: job.ranks.keys().copied().collect(), groupings }
    }
}

/// For each role, the first member of each rank's communicator.
fn groups_by_role(job: &Job) -> BTreeMap<&str, FxHashMap<Rank, Rank>> {
    let mut roles: BTreeMap<&str, FxHashMap<Rank, Rank>> = BTreeMap::new();
    for comm in job.comms.iter().filter(|comm| comm.members.len() > 1) {
        if let (Some(role), Some(&first)) = (comm.role.as_deref(), comm.members.first()) {
            roles.entry(role).or_default().extend(comm.members.iter().map(|&member| (member, first)));
        }
    }
    roles
}
