//! Finds the group that each member of a dump's `pg_status` belongs to.

use super::fields::{DumpFields, GroupStatus};
use rustc_hash::FxHashMap;

/// How far a group's watchdog has come, by the numbers of collectives or of sends and receives.
#[derive(Clone, Copy)]
pub struct Status {
    pub enqueued: u64,
    /// 0 if nothing has completed.
    pub completed: u64,
}

impl Status {
    fn of(fields: &GroupStatus) -> Option<Status> {
        let completed = fields.last_completed_collective.as_ref()?.value().unwrap_or(0);
        Some(Status { enqueued: fields.last_enqueued_collective.as_ref()?.value()?, completed })
    }
}

/// A status is left out if nothing says which group it belongs to.
pub fn by_name(dump: &DumpFields) -> FxHashMap<String, Status> {
    let mut names = FxHashMap::default();
    for record in &dump.entries {
        if let (Some(id), Some(group)) = (record.pg_id, &record.process_group) {
            names.insert(id, &*group.name.0);
        }
    }
    if let Some(paired) = paired_in_order(dump)
        && names.iter().all(|(id, name)| paired.get(id) == Some(name))
    {
        names = paired;
    }
    let mut statuses = FxHashMap::default();
    for (id, fields) in &dump.pg_status {
        if let Some(name) = id.parse().ok().and_then(|id| names.get(&id))
            && let Some(status) = Status::of(fields)
        {
            statuses.insert((*name).to_owned(), status);
        }
    }
    statuses
}

/// Names that are numbers count the job's groups, and ids count the rank's, so both are in order of creation. That
/// pairs them if `pg_config` and `pg_status` have the same groups.
fn paired_in_order<'a>(dump: &'a DumpFields) -> Option<FxHashMap<u64, &'a str>> {
    if dump.pg_config.len() != dump.pg_status.len() {
        return None;
    }
    let mut ids: Vec<u64> = dump.pg_status.keys().map(|id| id.parse().ok()).collect::<Option<_>>()?;
    let mut names: Vec<(u64, &str)> =
        dump.pg_config.keys().map(|name| Some((name.parse().ok()?, &**name))).collect::<Option<_>>()?;
    ids.sort_unstable();
    names.sort_unstable();
    Some(ids.into_iter().zip(names.into_iter().map(|(_, name)| name)).collect())
}
