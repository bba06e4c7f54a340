//! Moves a communicator's calls into numbered lists, and says where its ranks' calls differ.

use super::comms::LoggedComm;
use super::contents::CallList;
use super::message::Call;
use super::numbering::{self, Difference, Numbering};
use super::process::LoggedProcess;
use super::ranks::LogRanks;
use crate::model::{Pair, rank_list};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

pub struct TakenCalls {
    /// The lists of collectives come first, in the order of the members.
    pub lists: Vec<CallList>,
    /// Each is a sentence about a difference that a log can't tell from lost lines.
    pub doubts: Vec<String>,
}

/// `is_intact` says that the run's lines show no damage.
pub fn take(processes: &mut [LoggedProcess], comm: &LoggedComm, ranks: &LogRanks, is_intact: bool) -> TakenCalls {
    let mut by_place = FxHashMap::default();
    for &member in &comm.members {
        by_place.extend(member.of(processes).rank.map(|place| (place, ranks.of(processes, member))));
    }
    let mut lists = Vec::new();
    let mut by_pair: BTreeMap<Pair, Vec<CallList>> = BTreeMap::new();
    for &member in &comm.members {
        let rank = ranks.of(processes, member);
        let membership = &mut processes[member.process].memberships[member.membership];
        lists.push(CallList { rank, calls: std::mem::take(&mut membership.collectives), ..CallList::default() });

        let mut by_peer: BTreeMap<_, Vec<Call>> = BTreeMap::new();
        for call in std::mem::take(&mut membership.transfers) {
            by_peer.entry((call.op, call.root)).or_default().push(call);
        }
        for ((op, peer), calls) in by_peer {
            let unmatched = Pair::of(op, rank.0, Pair::UNKNOWN_END);
            let pair = membership.rank.map_or(unmatched, |place| Pair::of(op, place, peer));
            let list =
                CallList { rank, pair: Some(pair), peer: by_place.get(&peer).copied(), calls, ..CallList::default() };
            by_pair.entry(pair).or_default().push(list);
        }
    }

    // Without its `Init` lines, a communicator's first calls may be lost, and its members are a guess.
    let is_intact = is_intact && !comm.is_inferred;
    let mut doubts = Vec::from_iter(number(&mut lists, is_intact).or_else(|| early_ends(&lists)));
    for (pair, mut of_pair) in by_pair {
        if pair.sender == Pair::UNKNOWN_END || pair.receiver == Pair::UNKNOWN_END {
            number_in_turn(&mut of_pair);
        } else {
            doubts.extend(number(&mut of_pair, is_intact));
        }
        lists.extend(of_pair);
    }
    TakenCalls {
        lists,
        doubts: doubts.into_iter().map(|doubt| format!("on communicator {}, {doubt}", comm.name)).collect(),
    }
}

/// Returns a sentence if the lists differ in a way that isn't reported as a mismatch.
fn number(lists: &mut [CallList], is_intact: bool) -> Option<String> {
    let calls = Vec::from_iter(lists.iter().map(|list| list.calls.as_slice()));
    let Numbering::ByKind { numbers, difference } = numbering::number(&calls, is_intact) else { return None };
    for (list, numbers) in lists.iter_mut().zip(numbers) {
        list.numbers = Some(numbers);
    }
    let Difference { place, usual, odd } = difference;
    Some(format!(
        "call {place} of rank {} is {}, where rank {} has {}. Lines may be missing from the log, so this is not reported as a \
         mismatch, and calls are matched by their kind and size",
        lists[odd].rank,
        in_words(&lists[odd].calls[place]),
        lists[usual].rank,
        in_words(&lists[usual].calls[place]),
    ))
}

/// For calls that are matched with nothing, and so need numbers of their own.
fn number_in_turn(lists: &mut [CallList]) {
    let mut next = 0..;
    for list in lists {
        list.numbers = Some(next.by_ref().take(list.calls.len()).collect());
    }
}

fn in_words(call: &Call) -> String {
    call.bytes.map_or(call.op.name().to_owned(), |bytes| format!("{} of {bytes} bytes", call.op.name()))
}

fn early_ends(lists: &[CallList]) -> Option<String> {
    // A list that is made of NCCL's choices has no data types, and only rank 0 has one.
    let most = lists
        .iter()
        .filter(|list| list.calls.iter().any(|call| call.datatype.is_some()))
        .map(|list| list.calls.len())
        .max()?;
    let fewest = lists.iter().map(|list| list.calls.len()).min().filter(|&fewest| fewest < most)?;
    let mut ranks = Vec::from_iter(lists.iter().filter(|list| list.calls.len() == fewest).map(|list| list.rank));
    ranks.sort();
    Some(format!(
        "the log has {fewest} collectives of rank {}, and up to {most} of the others. A log can't tell whether lines are missing \
         or a rank fell behind",
        rank_list(ranks)
    ))
}
