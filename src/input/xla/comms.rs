//! Makes a communicator of each set of devices that run collectives together.

use super::groups::{Grouping, IdLists};
use crate::input::parsed::Comms;
use crate::model::{CommIndex, Rank};
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

/// A rank's place in a collective.
#[derive(Clone, Copy)]
pub struct Role {
    pub comm: CommIndex,
    pub size: u32,
    /// For a collective-permute.
    pub target: Option<Rank>,
    pub source: Option<Rank>,
}

type Roles = FxHashMap<Rank, Role>;

pub struct DeviceComms {
    /// Those of the input, in ascending order.
    ranks: Vec<Rank>,
    /// Every host's file repeats the groups of the whole job.
    by_value: FxHashMap<Arc<Grouping>, Rc<Roles>>,
    /// Saves comparing the groups for each rank. The `Arc` keeps the address from being reused.
    by_address: FxHashMap<*const Grouping, (Arc<Grouping>, Rc<Roles>)>,
}

impl DeviceComms {
    pub fn new(ranks: impl Iterator<Item = Rank>) -> DeviceComms {
        let ranks = Vec::from_iter(BTreeSet::from_iter(ranks));
        DeviceComms { ranks, by_value: FxHashMap::default(), by_address: FxHashMap::default() }
    }

    /// None if the rank is in none of the groups.
    pub fn role(&mut self, grouping: &Arc<Grouping>, rank: Rank, comms: &mut Comms) -> Option<Role> {
        let (_, roles) = self.by_address.entry(Arc::as_ptr(grouping)).or_insert_with(|| {
            let known = self.by_value.entry(grouping.clone());
            (grouping.clone(), known.or_insert_with(|| Rc::new(roles(grouping, &self.ranks, comms))).clone())
        });
        roles.get(&rank).copied()
    }
}

/// A device's id is its rank. But the ids of CPUs have gaps, so a program that runs on as many devices as the input has
/// is taken to run on those, in their order.
fn groups_of_ranks(grouping: &Grouping, ranks: &[Rank]) -> Vec<Vec<Rank>> {
    let all = grouping.all_devices().filter(|all| all.len() == ranks.len()).unwrap_or_default();
    let rank = |device: u32| all.binary_search(&device).map_or(Rank(device), |index| ranks[index]);
    grouping.devices().unwrap_or_default().into_iter().map(|group| group.into_iter().map(rank).collect()).collect()
}

fn roles(grouping: &Grouping, ranks: &[Rank], comms: &mut Comms) -> Roles {
    let groups = groups_of_ranks(grouping, ranks);
    let mut roles = Roles::default();
    if !matches!(grouping.ids, IdLists::Pairs(_)) {
        for group in groups {
            add_comm(group.into_iter().collect(), ranks, &mut roles, comms);
        }
        return roles;
    }
    add_comm(groups.iter().flatten().copied().collect(), ranks, &mut roles, comms);
    for pair in groups {
        if let [source, target] = pair[..]
            && source != target
        {
            roles.entry(source).and_modify(|role| role.target = Some(target));
            roles.entry(target).and_modify(|role| role.source = Some(source));
        }
    }
    roles
}

/// Leaves out a group that has none of the input's `ranks`.
fn add_comm(members: BTreeSet<Rank>, ranks: &[Rank], roles: &mut Roles, comms: &mut Comms) {
    let present = Vec::from_iter(members.iter().copied().filter(|member| ranks.binary_search(member).is_ok()));
    if present.is_empty() {
        return;
    }
    let size = members.len() as u32;
    let comm = comms.named(&name(&Vec::from_iter(members.iter().map(|member| member.0))));
    comms[comm].size = Some(size);
    comms[comm].members = members;
    roles.extend(present.into_iter().map(|rank| (rank, Role { comm, size, target: None, source: None })));
}

/// Such as `devices 0-7`, `devices 0-56 by 8` or `devices 0,4`. The ids ascend.
fn name(ids: &[u32]) -> String {
    if let [first, second, .., last] = *ids {
        let stride = second - first;
        if ids.windows(2).all(|pair| pair[1] - pair[0] == stride) {
            let by = if stride > 1 { format!(" by {stride}") } else { String::new() };
            return format!("devices {first}-{last}{by}");
        }
    }
    format!("devices {}", Vec::from_iter(ids.iter().map(u32::to_string)).join(","))
}
