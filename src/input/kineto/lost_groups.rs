//! Gives a group to the operations that name none, where the trace leaves only one. Kineto loses the arguments of some
//! kernels, and a kernel in a graph never has any.

use super::collectives::TracedOperation;
use super::groups::{GroupIndex, GroupKey, TracedGroups};
use crate::model::StreamId;
use rustc_hash::{FxHashMap, FxHashSet};

pub fn fill_in(groups: &mut TracedGroups, operations: &mut [TracedOperation], compute_streams: &FxHashSet<StreamId>) {
    let mut of_streams: FxHashMap<StreamId, OnlyGroup> = FxHashMap::default();
    let mut of_libraries: FxHashMap<&str, OnlyGroup> = FxHashMap::default();
    for operation in operations.iter() {
        match (&groups.all[operation.group].key, operation.entry.stream) {
            (GroupKey::Library(library, Some(_)), _) => of_libraries.entry(library).or_default().add(operation.group),
            // A process group has streams of its own, but a call that isn't asynchronous runs on its caller's.
            (GroupKey::Named(_) | GroupKey::Unnamed(Some(_)), Some(stream)) if !compute_streams.contains(&stream) => {
                of_streams.entry(stream).or_default().add(operation.group);
            }
            _ => {}
        }
    }
    let only_configured = groups.only_configured();
    for operation in operations {
        let found = match groups.all[operation.group].key {
            GroupKey::Library(library, None) => of_libraries.get(library).and_then(OnlyGroup::get),
            GroupKey::Unnamed(None) => {
                operation.entry.stream.and_then(|stream| of_streams.get(&stream)?.get()).or(only_configured)
            }
            _ => None,
        };
        operation.group = found.unwrap_or(operation.group);
    }
}

/// The group that some operations ran on, as long as that is always the same.
#[derive(Default)]
struct OnlyGroup {
    first: Option<GroupIndex>,
    has_others: bool,
}

impl OnlyGroup {
    fn add(&mut self, group: GroupIndex) {
        self.has_others |= *self.first.get_or_insert(group) != group;
    }

    fn get(&self) -> Option<GroupIndex> {
        self.first.filter(|_| !self.has_others)
    }
}
