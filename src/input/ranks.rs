//! Ranks as other tools give them: in a file's name, in lists, or not at all.

use crate::model::Rank;
use rustc_hash::FxHashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

/// The test suite's GPU has this in its name. It runs kernels on CPU threads.
pub const VIRTUAL_GPU: &str = "virtual GPU";

/// A longer number at the end of a name is a pid or a time.
const MOST_RANK_DIGITS: usize = 5;

/// The number after `rank` or `worker` in a file's name, or else the number that the name ends in.
pub fn rank_in_name(path: &Path) -> Option<Rank> {
    let name = path.file_name()?.to_string_lossy().to_lowercase();
    number_after(&name, "rank").or_else(|| number_after(&name, "worker")).or_else(|| final_number(&name)).map(Rank)
}

/// The number after `rank` in the name of a file or of the two folders above it. A profiler's bare number may be a pid or
/// a count of reports.
pub fn rank_in_path(path: &Path) -> Option<Rank> {
    let mut names = path.iter().rev().take(3);
    names.find_map(|name| number_after(&name.to_string_lossy().to_lowercase(), "rank")).map(Rank)
}

fn number_after(name: &str, word: &str) -> Option<u32> {
    name.match_indices(word).find_map(|(at, _)| {
        let rest = name[at + word.len()..].trim_start_matches(['-', '_', ' ', '=', '.']);
        rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
    })
}

fn final_number(name: &str) -> Option<u32> {
    let stem = name.split('.').next()?;
    let digits = stem.rsplit(|c: char| !c.is_ascii_digit()).next()?;
    if digits.len() <= MOST_RANK_DIGITS { digits.parse().ok() } else { None }
}

/// The members of a process group, in the group's order.
#[derive(Clone)]
pub struct RankList {
    pub ranks: Arc<[Rank]>,
}

/// Parses each list of ranks once, however many files and operations repeat it.
#[derive(Default)]
pub struct RankLists {
    by_text: Mutex<FxHashMap<Box<str>, RankList>>,
}

impl RankLists {
    /// A list as PyTorch writes it, such as `[0, 1]`. None if it is empty, or if PyTorch has cut it short.
    pub fn parse(&self, text: &str) -> Option<RankList> {
        let mut by_text = self.by_text.lock().unwrap_or_else(PoisonError::into_inner);
        let list = by_text.get(text).cloned().unwrap_or_else(|| {
            let ranks: Vec<Rank> = serde_json::from_str(text).unwrap_or_default();
            let list = RankList { ranks: ranks.into() };
            by_text.insert(text.into(), list.clone());
            list
        });
        (!list.ranks.is_empty()).then_some(list)
    }
}

/// The job's rank for a rank in a process group. If the group's members are unknown, the two are taken as equal.
pub fn global_rank(in_group: u64, members: Option<&RankList>) -> Option<Rank> {
    match members {
        Some(list) => list.ranks.get(in_group as usize).copied(),
        None => Some(Rank(in_group as u32)),
    }
}

/// Gives out ranks, each once, to processes that don't say theirs.
#[derive(Default)]
pub struct FreeRanks {
    /// For each rank that is taken, a later one with no free rank in between.
    next_to_try: FxHashMap<u32, u32>,
}

impl FreeRanks {
    pub fn take(&mut self, rank: Rank) {
        self.next_to_try.entry(rank.0).or_insert(rank.0.wrapping_add(1));
    }

    /// Takes the first free rank from `wish` on.
    pub fn take_from(&mut self, wish: Rank) -> Rank {
        let mut passed = Vec::new();
        let mut free = wish.0;
        while let Some(&next) = self.next_to_try.get(&free) {
            passed.push(free);
            free = next;
        }
        for rank in passed {
            self.next_to_try.insert(rank, free);
        }
        self.take(Rank(free));
        Rank(free)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_is_found_in_the_usual_names() {
        for (name, rank) in [
            ("sampled_rank-1.json.gz", Some(1)),
            ("worker7_step_12.1694.pt.trace.json", Some(7)),
            ("ranks_Rank_12.json", Some(12)),
            ("_dump_14", Some(14)),
            ("trace3.json", Some(3)),
            ("node_1234567.17.json", None),
            ("trace.json", None),
        ] {
            assert_eq!(rank_in_name(Path::new(name)), rank.map(Rank), "{name}");
        }
    }

    #[test]
    fn each_rank_is_given_out_once() {
        let mut free = FreeRanks::default();
        free.take(Rank(1));
        let wishes = [0, 0, 0, 7, 2, u32::MAX, u32::MAX];
        assert_eq!(wishes.map(|wish| free.take_from(Rank(wish)).0), [0, 2, 3, 7, 4, u32::MAX, 5]);
    }
}
