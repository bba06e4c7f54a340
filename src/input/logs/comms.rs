//! Joins the processes' memberships into communicators.

use super::process::{LoggedProcess, Membership};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;

/// A membership, by its process's index and its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Member {
    pub process: usize,
    pub membership: usize,
}

impl Member {
    pub fn of(self, processes: &[LoggedProcess]) -> &Membership {
        &processes[self.process].memberships[self.membership]
    }
}

pub struct LoggedComm {
    pub name: String,
    pub size: u32,
    /// There is at least one.
    pub members: Vec<Member>,
    /// The log gives no id for it.
    pub is_inferred: bool,
}

#[derive(Default)]
pub struct LoggedComms {
    pub all: Vec<LoggedComm>,
    pub by_member: FxHashMap<Member, usize>,
}

/// What all members of a communicator print alike.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Birth {
    Id(u64),
    Split { parent: usize, number: Option<u32>, color: i64 },
}

/// A birth isn't unique: `NCCL_COMM_ID` gives every run the same id, and before NCCL 2.24 splits of one color are alike.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Lineage {
    birth: Birth,
    size: u32,
}

impl LoggedComms {
    /// The communicators that the `Init` lines identify.
    pub fn identified(processes: &[LoggedProcess]) -> LoggedComms {
        let mut comms = LoggedComms::default();
        let mut by_lineage: FxHashMap<Lineage, Vec<usize>> = FxHashMap::default();
        let mut counts_by_rank: FxHashMap<(Lineage, Option<u32>), usize> = FxHashMap::default();
        for member in members(processes, 0..processes.len()) {
            let membership = member.of(processes);
            let Some(birth) = comms.birth_of(member, membership) else { continue };
            let lineage = Lineage { birth, size: membership.size };
            // A rank's nth membership of a lineage is in the nth communicator of it.
            let count = counts_by_rank.entry((lineage, membership.rank)).or_default();
            let of_lineage = by_lineage.entry(lineage).or_default();
            if *count == of_lineage.len() {
                of_lineage.push(comms.all.len());
                let name = comms.name_of(birth);
                comms.all.push(LoggedComm { name, size: membership.size, members: Vec::new(), is_inferred: false });
            }
            comms.add_member(of_lineage[*count], member);
            *count += 1;
        }
        comms
    }

    fn birth_of(&self, member: Member, membership: &Membership) -> Option<Birth> {
        let init = membership.init?;
        if let Some(id) = init.id {
            return Some(Birth::Id(id));
        }
        let split = init.split?;
        let parent = *self.by_member.get(&Member { membership: membership.parent?, ..member })?;
        Some(Birth::Split { parent, number: split.number, color: split.color })
    }

    fn name_of(&self, birth: Birth) -> String {
        match birth {
            Birth::Id(id) => format!("{id:#x}"),
            Birth::Split { parent, number: Some(number), color } => {
                format!("{}/{number}:{color}", self.all[parent].name)
            }
            Birth::Split { parent, number: None, color } => format!("{}/{color}", self.all[parent].name),
        }
    }

    fn add_member(&mut self, comm: usize, member: Member) {
        self.all[comm].members.push(member);
        self.by_member.insert(member, comm);
    }

    /// Gives a communicator to each membership of one run's processes that has none. Those of one size are joined only if
    /// exactly so many devices have them, and equally many each. Then each device's nth is taken for the same.
    pub fn infer_the_rest(&mut self, processes: &[LoggedProcess], run: &[usize]) {
        let mut by_size_and_device: BTreeMap<u32, BTreeMap<(usize, u32), Vec<Member>>> = BTreeMap::new();
        for member in members(processes, run.iter().copied()).filter(|member| !self.by_member.contains_key(member)) {
            let membership = member.of(processes);
            let by_device = by_size_and_device.entry(membership.size).or_default();
            by_device.entry((member.process, membership.device)).or_default().push(member);
        }
        for (size, by_device) in by_size_and_device {
            let lists = Vec::from_iter(by_device.into_values());
            let count = lists[0].len();
            let is_even = lists.len() == size as usize && lists.iter().all(|list| list.len() == count);
            let joined = Vec::from_iter(
                (0..count).filter(|_| is_even).map(|nth| Vec::from_iter(lists.iter().map(|list| list[nth]))),
            );
            let groups = if is_even && joined.iter().all(|group| has_each_rank_once(processes, group)) {
                joined
            } else {
                lists.into_iter().flatten().map(|member| vec![member]).collect()
            };
            for group in groups {
                self.add_inferred(processes, size, group);
            }
        }
    }

    fn add_inferred(&mut self, processes: &[LoggedProcess], size: u32, group: Vec<Member>) {
        let process = &processes[group[0].process];
        let name = format!("{}:{} {:#x}", process.host, process.pid, group[0].of(processes).pointer);
        self.all.push(LoggedComm { name, size, members: Vec::new(), is_inferred: true });
        for member in group {
            self.add_member(self.all.len() - 1, member);
        }
    }
}

pub fn members(processes: &[LoggedProcess], chosen: impl Iterator<Item = usize>) -> impl Iterator<Item = Member> {
    chosen.flat_map(|process| {
        (0..processes[process].memberships.len()).map(move |membership| Member { process, membership })
    })
}

fn has_each_rank_once(processes: &[LoggedProcess], group: &[Member]) -> bool {
    let mut seen = FxHashSet::default();
    group.iter().filter_map(|member| member.of(processes).rank).all(|rank| seen.insert(rank))
}
