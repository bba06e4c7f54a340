//! What one trace says about the groups of ranks that its operations ran on.

use super::parameters::Parameters;
use super::parse::About;
use crate::input::json::Raw;
use crate::input::kernels::CommunicationKernel;
use crate::input::ranks::{RankList, RankLists};
use crate::model::Rank;
use rustc_hash::FxHashMap;

/// What a trace's `distributedInfo` says.
#[derive(Clone, Default)]
pub struct Distributed {
    pub rank: Option<Rank>,
    pub world_size: Option<u32>,
    /// The process groups that the rank is in, by their names.
    pub groups: FxHashMap<String, ConfiguredGroup>,
}

#[derive(Clone)]
pub struct ConfiguredGroup {
    pub size: Option<u32>,
    pub members: Option<RankList>,
}

impl Distributed {
    pub fn new(about: &About, lists: &RankLists) -> Distributed {
        let mut distributed = Distributed::default();
        for (key, value) in about.get("distributedInfo").unwrap_or_default().members() {
            match key {
                "rank" => distributed.rank = small_number(value).map(Rank),
                "world_size" => distributed.world_size = small_number(value),
                "pg_config" => distributed.groups.extend(value.items().filter_map(|config| configured(config, lists))),
                _ => {}
            }
        }
        distributed
    }

    /// The size of the job, if a rank can't communicate in any smaller group.
    pub fn only_group_size(&self) -> Option<u32> {
        let world_size = self.world_size?;
        let is_world_or_alone = |group: &ConfiguredGroup| group.size == Some(world_size) || group.size == Some(1);
        let has_no_other = !self.groups.is_empty() && self.groups.values().all(is_world_or_alone);
        (world_size == 2 || has_no_other).then_some(world_size)
    }
}

fn small_number(value: Raw) -> Option<u32> {
    value.whole()?.try_into().ok()
}

fn configured(config: Raw, lists: &RankLists) -> Option<(String, ConfiguredGroup)> {
    let name = config.member("pg_name")?.text()?.into_owned();
    // PyTorch writes a list as JSON, or as a string that holds the JSON.
    let members = config.member("ranks").and_then(|list| lists.parse(list.unquoted()));
    let size = config.member("pg_size").and_then(small_number);
    Some((name, ConfiguredGroup { size: size.or(members.as_ref().map(|list| list.ranks.len() as u32)), members }))
}

/// A group's place among a trace's.
pub type GroupIndex = usize;

/// What tells one trace's groups apart.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum GroupKey {
    Named(String),
    /// The process groups of one size that the trace doesn't name.
    Unnamed(Option<u32>),
    /// A library that keeps its ranks to itself, with their number if its kernels give that away.
    Library(&'static str, Option<u32>),
}

pub struct TracedGroup {
    pub key: GroupKey,
    pub description: Option<String>,
    pub size: Option<u32>,
    pub members: Option<Members>,
}

pub enum Members {
    Listed(RankList),
    /// PyTorch cuts a list after 30 ranks, but lists only ranks that are evenly spaced.
    Spaced {
        first: u32,
        stride: u32,
    },
}

/// The groups of one GPU's operations.
pub struct TracedGroups<'a> {
    pub all: Vec<TracedGroup>,
    indices: FxHashMap<GroupKey, GroupIndex>,
    distributed: &'a Distributed,
    lists: &'a RankLists,
}

impl<'a> TracedGroups<'a> {
    pub fn new(distributed: &'a Distributed, lists: &'a RankLists) -> TracedGroups<'a> {
        TracedGroups { all: Vec::new(), indices: FxHashMap::default(), distributed, lists }
    }

    fn index_of(&mut self, key: GroupKey) -> GroupIndex {
        if let Some(&index) = self.indices.get(&key) {
            return index;
        }
        let mut group = TracedGroup { key: key.clone(), description: None, size: None, members: None };
        match &key {
            GroupKey::Unnamed(size) | GroupKey::Library(_, size) => group.size = *size,
            GroupKey::Named(name) => {
                if let Some(configured) = self.distributed.groups.get(name) {
                    group.size = configured.size;
                    group.members = configured.members.clone().map(Members::Listed);
                }
            }
        }
        self.indices.insert(key, self.all.len());
        self.all.push(group);
        self.all.len() - 1
    }

    pub fn of_call(&mut self, call: &Parameters) -> GroupIndex {
        let size = call.group_size();
        let name = call.text("Process Group Name");
        let index = self.index_of(name.map_or(GroupKey::Unnamed(size), |name| GroupKey::Named(name.into_owned())));
        let group = &mut self.all[index];
        group.size = size.or(group.size);
        if group.description.is_none() {
            group.description = call.text("Process Group Description").map(|text| text.into_owned());
        }
        if group.members.is_none()
            && let Some(list) = call.argument("Process Group Ranks").map(Raw::unquoted)
        {
            group.members = self.lists.parse(list).map(Members::Listed).or_else(|| spaced(list, size?));
        }
        index
    }

    pub fn of_library(&mut self, kernel: CommunicationKernel) -> GroupIndex {
        let ranks =
            kernel.ranks.filter(|&ranks| ranks > 1 && self.distributed.world_size.is_none_or(|size| ranks <= size));
        self.index_of(GroupKey::Library(kernel.library, ranks))
    }

    /// The rank's process group, if it is in just one.
    pub fn only_configured(&mut self) -> Option<GroupIndex> {
        let mut names = self.distributed.groups.keys();
        let name = names.next().filter(|_| names.next().is_none())?;
        Some(self.index_of(GroupKey::Named(name.clone())))
    }
}

/// From a list such as `[0, 2, 4, ..., 126]`. Old versions leave out the last rank.
fn spaced(list: &str, size: u32) -> Option<Members> {
    let (head, tail) = list.trim_matches(['[', ']']).split_once(", ...")?;
    let listed: Vec<u32> = head.split(", ").map(|rank| rank.parse().ok()).collect::<Option<_>>()?;
    let first = *listed.first()?;
    let stride = listed.get(1)?.checked_sub(first)?;
    let last = stride.checked_mul(size.checked_sub(1)?)?.checked_add(first)?;
    let is_even = listed.windows(2).all(|pair| pair[1].checked_sub(pair[0]) == Some(stride));
    let ends_right = tail.is_empty() || tail.strip_prefix(", ")?.parse() == Ok(last);
    (is_even && ends_right).then_some(Members::Spaced { first, stride })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_list_counts_only_if_it_is_evenly_spaced() {
        assert!(matches!(spaced("[1, 3, 5, ..., 127]", 64), Some(Members::Spaced { first: 1, stride: 2 })));
        assert!(matches!(spaced("[8, 9, ...]", 64), Some(Members::Spaced { first: 8, stride: 1 })));
        for list in ["[1, 3, 5, ..., 128]", "[1, 3, 6, ..., 127]", "[3, 1, ...]", "[]"] {
            assert!(spaced(list, 64).is_none(), "{list}");
        }
    }
}
