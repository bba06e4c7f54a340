//! Makes a job's communicators of the groups in its traces, and gives each operation its communicator and its peer.

use super::collectives::TracedOperation;
use super::groups::{Distributed, GroupKey, Members, TracedGroup};
use super::parameters::NamedPeer;
use crate::input::parsed::Parsed;
use crate::input::words;
use crate::model::{CommIndex, Entry, Pair, Rank, Series, rank_list};
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;

/// The name of the communicator that stands for all process groups, in a trace that doesn't name them.
const UNNAMED_GROUP: &str = "unknown";
/// The members of a larger group are not worked out from its size, which can only be damage.
const MOST_MEMBERS: u32 = 1 << 18;

/// The operations of one rank in one trace.
pub struct RankOperations {
    pub rank: Rank,
    pub distributed: Arc<Distributed>,
    pub groups: Vec<TracedGroup>,
    pub operations: Vec<TracedOperation>,
}

impl RankOperations {
    fn used_groups(&self) -> impl Iterator<Item = (usize, &TracedGroup)> {
        let used = FxHashSet::from_iter(self.operations.iter().map(|operation| operation.group));
        self.groups.iter().enumerate().filter(move |(index, _)| used.contains(index))
    }
}

struct CommMaker<'a> {
    parsed: &'a mut Parsed,
    /// The groups that `split_group` makes in one call may all have one name.
    by_group_name: FxHashMap<String, Vec<CommIndex>>,
    /// The members in their group's order, where a trace has them.
    orders: FxHashMap<CommIndex, Arc<[Rank]>>,
    /// The communicators whose size is only taken to be the job's.
    unsure_sizes: FxHashSet<CommIndex>,
}

pub fn add_operations(traces: Vec<RankOperations>, parsed: &mut Parsed) {
    let mut maker = CommMaker {
        parsed,
        by_group_name: FxHashMap::default(),
        orders: FxHashMap::default(),
        unsure_sizes: FxHashSet::default(),
    };
    let mut comms = Vec::from_iter(traces.iter().map(|trace| maker.named_groups(trace)));
    for (trace, comms) in traces.iter().zip(&mut comms) {
        maker.add_other_groups(trace, comms);
    }
    let mut listing_places = FxHashSet::default();
    for (trace, comms) in traces.iter().zip(&comms) {
        for operation in &trace.operations {
            let comm = comms[&operation.group];
            if operation.peer.listed.is_some_and(|peer| maker.must_be_place(peer, trace.rank, comm)) {
                listing_places.insert(comm);
            }
        }
    }
    for (trace, comms) in traces.into_iter().zip(comms) {
        for mut operation in trace.operations {
            let comm = comms[&operation.group];
            if listing_places.contains(&comm) {
                operation.peer = NamedPeer { listed: None, place: operation.peer.listed };
            }
            let size = trace.groups[operation.group].size.or_else(|| maker.sure_size(comm));
            let peer = operation.peer.listed.map(Rank);
            let peer = peer.or_else(|| maker.rank_at(operation.peer.place?, comm, size, &trace.distributed));
            maker.add_operation(operation, Placed { rank: trace.rank, comm, size, peer });
        }
    }
    maker.add_notes();
}

/// Where an operation belongs in the job.
struct Placed {
    rank: Rank,
    comm: CommIndex,
    /// The number of its ranks, if that is no guess.
    size: Option<u32>,
    peer: Option<Rank>,
}

/// For each of a trace's groups that has operations, its communicator.
type CommsOfGroups = FxHashMap<usize, CommIndex>;

impl CommMaker<'_> {
    fn named_groups(&mut self, trace: &RankOperations) -> CommsOfGroups {
        let mut comms = CommsOfGroups::default();
        for (index, group) in trace.used_groups() {
            if let GroupKey::Named(name) = &group.key {
                let comm = self.comm_with_name(name, group, trace.rank);
                self.describe(comm, group, trace.rank);
                comms.insert(index, comm);
            }
        }
        comms
    }

    fn comm_with_name(&mut self, name: &str, group: &TracedGroup, rank: Rank) -> CommIndex {
        let namesakes = self.by_group_name.entry(name.to_owned()).or_default();
        let first_member = first_member_if_in(group, rank);
        let may_be_it = |comm: &&CommIndex| {
            let members = &self.parsed.comms[**comm].members;
            let has_room = !self.orders.contains_key(comm);
            has_room || members.contains(&rank) || first_member.is_none_or(|first| members.contains(&first))
        };
        if let Some(&comm) = namesakes.iter().find(may_be_it) {
            return comm;
        }
        let comm = match first_member.filter(|_| !namesakes.is_empty()) {
            Some(first) => self.parsed.comms.named(&format!("{name} (from rank {first})")),
            None => self.parsed.comms.named(name),
        };
        namesakes.push(comm);
        comm
    }

    fn describe(&mut self, comm: CommIndex, group: &TracedGroup, rank: Rank) {
        if !self.orders.contains_key(&comm)
            && let Some(members) = all_members(group)
        {
            self.set_members(comm, members);
        }
        let info = &mut self.parsed.comms[comm];
        info.members.insert(rank);
        info.size = info.size.or(group.size);
        if info.description.is_none() {
            info.role = group.description.as_deref().and_then(words::role);
            info.description.clone_from(&group.description);
        }
    }

    fn set_members(&mut self, comm: CommIndex, members: Arc<[Rank]>) {
        let info = &mut self.parsed.comms[comm];
        info.members.extend(members.iter());
        info.size = info.size.or(Some(members.len() as u32));
        self.orders.insert(comm, members);
    }

    fn add_other_groups(&mut self, trace: &RankOperations, comms: &mut CommsOfGroups) {
        for (index, group) in trace.used_groups() {
            let comm = match group.key {
                GroupKey::Named(_) => continue,
                GroupKey::Unnamed(size) => {
                    self.only_named_group(trace, size).unwrap_or_else(|| self.unnamed(trace, size))
                }
                GroupKey::Library(library, size) => self.of_library(library, size, trace),
            };
            self.parsed.comms[comm].members.insert(trace.rank);
            comms.insert(index, comm);
        }
    }

    /// If the traces name one group, and all ranks are in it, then the operations that name none are in it too: unless
    /// the rank is known to be in other groups.
    fn only_named_group(&self, trace: &RankOperations, size: Option<u32>) -> Option<CommIndex> {
        let mut named = self.by_group_name.values().flatten();
        let comm = *named.next().filter(|_| named.next().is_none())?;
        let world_size = trace.distributed.world_size?;
        let is_world = self.parsed.comms[comm].size == Some(world_size) && size.is_none_or(|size| size == world_size);
        (is_world && trace.distributed.groups.len() <= 1).then_some(comm)
    }

    fn unnamed(&mut self, trace: &RankOperations, size: Option<u32>) -> CommIndex {
        let world_size = trace.distributed.world_size;
        let comm = match size.filter(|&size| Some(size) != world_size) {
            Some(size) => self.parsed.comms.named(&format!("{UNNAMED_GROUP} of {size}")),
            None => self.parsed.comms.named(UNNAMED_GROUP),
        };
        let info = &mut self.parsed.comms[comm];
        info.is_mixed = true;
        info.size = info.size.or(size).or(world_size);
        if size.or(trace.distributed.only_group_size()).is_none() {
            self.unsure_sizes.insert(comm);
        }
        comm
    }

    fn of_library(&mut self, library: &str, size: Option<u32>, trace: &RankOperations) -> CommIndex {
        let distributed = &trace.distributed;
        let size = size.or(distributed.only_group_size()).filter(|size| (1..=MOST_MEMBERS).contains(size));
        let members = size.map(|size| library_members(size, trace));
        let comm = match &members {
            Some(members) if size != distributed.world_size => {
                self.parsed.comms.named(&format!("{library} (ranks {})", rank_list(members.iter().copied())))
            }
            _ => self.parsed.comms.named(library),
        };
        self.parsed.comms[comm].library = Some(library.to_owned());
        match members {
            Some(members) if !self.orders.contains_key(&comm) => self.set_members(comm, members),
            Some(_) => {}
            None => {
                let info = &mut self.parsed.comms[comm];
                info.is_mixed = true;
                // Where the rank is known to be in smaller groups, the job's size would be a poor guess.
                info.size = info.size.or(distributed.world_size.filter(|_| distributed.groups.is_empty()));
                self.unsure_sizes.insert(comm);
            }
        }
        comm
    }

    /// Whether a listed peer makes sense only as a place in its group.
    fn must_be_place(&self, peer: u32, rank: Rank, comm: CommIndex) -> bool {
        let is_place = self.orders.get(&comm).is_some_and(|members| (peer as usize) < members.len());
        is_place && (Rank(peer) == rank || !self.parsed.comms[comm].members.contains(&Rank(peer)))
    }

    fn sure_size(&self, comm: CommIndex) -> Option<u32> {
        self.parsed.comms[comm].size.filter(|_| !self.unsure_sizes.contains(&comm))
    }

    fn rank_at(&self, place: u32, comm: CommIndex, size: Option<u32>, distributed: &Distributed) -> Option<Rank> {
        if let Some(members) = self.orders.get(&comm) {
            return members.get(place as usize).copied();
        }
        if size? == distributed.world_size? {
            return Some(Rank(place));
        }
        let info = &self.parsed.comms[comm];
        let has_all_members = !info.is_mixed && size == Some(info.members.len() as u32);
        info.members.iter().nth(place as usize).copied().filter(|_| has_all_members)
    }

    fn add_operation(&mut self, operation: TracedOperation, Placed { rank, comm, size, peer }: Placed) {
        let TracedOperation { mut entry, share, .. } = operation;
        let kind = Arc::make_mut(&mut entry.kind);
        kind.peer = peer;
        let other_end = kind.peer.map_or(Pair::UNKNOWN_END, |peer| peer.0);
        kind.series = Series { comm, pair: kind.op.is_p2p().then(|| Pair::of(kind.op, rank.0, other_end)), op: None };
        if let Some(share) = share {
            kind.bytes = size.and_then(|ranks| share.checked_mul(ranks.into()));
            if size.is_none() {
                self.parsed.warnings.add(format!(
                    "the traces don't say how many ranks took part in some {} operations, so their size is unknown",
                    kind.op.name()
                ));
            }
        }
        self.parsed.entries.push(Entry { rank, ..entry });
    }

    fn add_notes(&mut self) {
        let parsed = &mut *self.parsed;
        let mixed = Vec::from_iter(parsed.comms.iter().filter(|comm| comm.is_mixed && parsed.ranks.len() > 1));
        if mixed.iter().any(|comm| comm.library.is_none()) {
            let note = "The traces don't name their process groups, so operations are matched by order, time and size as if \
                        there were one.";
            parsed.notes.push(note.to_owned());
        }
        for library in mixed.iter().filter_map(|comm| comm.library.as_ref()) {
            parsed.notes.push(format!(
                "The traces don't say which ranks run the {library} kernels together, so those are matched by order and time \
                 as if all ranks did."
            ));
        }
    }
}

/// A group's first member, if its members are known and the rank is among them.
fn first_member_if_in(group: &TracedGroup, rank: Rank) -> Option<Rank> {
    match *group.members.as_ref()? {
        Members::Listed(ref list) => list.ranks.contains(&rank).then(|| list.ranks[0]),
        Members::Spaced { first, stride } => {
            (rank.0.checked_sub(first)?.checked_rem(stride)? == 0).then_some(Rank(first))
        }
    }
}

fn all_members(group: &TracedGroup) -> Option<Arc<[Rank]>> {
    match *group.members.as_ref()? {
        Members::Listed(ref list) => Some(list.ranks.clone()),
        Members::Spaced { first, stride } => {
            let size = group.size.filter(|&size| size <= MOST_MEMBERS)?;
            (0..size).map(|place| first.checked_add(place.checked_mul(stride)?).map(Rank)).collect()
        }
    }
}

/// The rank's process group of that size, if it has just one. Otherwise the rank's neighbours, which is how frameworks lay
/// out tensor and expert parallelism.
fn library_members(size: u32, trace: &RankOperations) -> Arc<[Rank]> {
    let lists = trace.distributed.groups.values().filter_map(|group| group.members.as_ref());
    let mut fitting = lists.filter(|list| list.ranks.len() == size as usize && list.ranks.contains(&trace.rank));
    match fitting.next() {
        Some(first) if fitting.all(|other| other.ranks == first.ranks) => first.ranks.clone(),
        _ => {
            let first = trace.rank.0 - trace.rank.0 % size;
            (first..first.saturating_add(size)).map(Rank).collect()
        }
    }
}
