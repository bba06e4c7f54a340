//! Numbers the calls of a communicator's ranks, so that those of one operation have one number.
//!
//! A log gives calls only an order, which one lost line shifts. So ranks disagree only where no loss explains it.

use super::message::Call;
use crate::model::{Op, op};
use rustc_hash::FxHashMap;

/// After a difference, so many calls must be found again in the other rank's for a loss to explain it.
const LOOKAHEAD: usize = 16;

/// What the ranks of one operation have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Signature {
    op: Op,
    bytes: Option<u64>,
}

fn signature(call: &Call) -> Signature {
    Signature { op: if call.op.is_p2p() { op::SEND } else { call.op }, bytes: call.bytes }
}

pub enum Numbering {
    /// Each list's nth call has number n.
    ByOrder,
    /// The lists differ, and lost lines may be why. This has the numbers for each list.
    ByKind { numbers: Vec<Vec<u64>>, difference: Difference },
}

/// The first place at which the lists differ.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Difference {
    pub place: usize,
    /// A list whose call there is the commonest, and one that has another.
    pub usual: usize,
    pub odd: usize,
}

/// `lists` has each rank's calls. `is_intact` says that the log has them from the first, and shows no damage.
pub fn number(lists: &[&[Call]], is_intact: bool) -> Numbering {
    let longest = lists.iter().copied().max_by_key(|list| list.len()).unwrap_or_default();
    let Some(place) = lists.iter().filter_map(|list| first_difference(list, longest)).min() else {
        return Numbering::ByOrder;
    };
    let mut by_call: FxHashMap<Signature, Vec<usize>> = FxHashMap::default();
    for (index, list) in lists.iter().enumerate().filter(|(_, list)| list.len() > place) {
        by_call.entry(signature(&list[place])).or_default().push(index);
    }
    let mut sides = Vec::from_iter(by_call.into_values());
    sides.sort_by_key(|side| (side.len(), lists[side[0]].len(), side[0]));
    let [.., odd, usual] = &sides[..] else { return Numbering::ByOrder };

    let usual_rest = &lists[usual[0]][place..];
    let odd_rest = &lists[odd[0]][place..];
    // Several ranks don't lose the same line.
    let may_be_loss = (odd.len() == 1 && lacks_first(odd_rest, usual_rest))
        || (usual.len() == 1 && lacks_first(usual_rest, odd_rest));
    if is_intact && (!may_be_loss || agree_again(usual_rest, odd_rest)) {
        return Numbering::ByOrder;
    }
    Numbering::ByKind {
        numbers: by_kind(lists, longest),
        difference: Difference { place, usual: usual[0], odd: odd[0] },
    }
}

fn first_difference(a: &[Call], b: &[Call]) -> Option<usize> {
    a.iter().zip(b).position(|(a, b)| signature(a) != signature(b))
}

/// Whether `lossy` goes on as `whole` does after its first call, perhaps with further gaps.
fn lacks_first(lossy: &[Call], whole: &[Call]) -> bool {
    let mut later = whole[1..].iter().take(4 * LOOKAHEAD).map(signature);
    // Either list may end early, so at most as many calls are compared as half of what `whole` has left.
    let compared = LOOKAHEAD.min(whole.len().div_ceil(2));
    lossy.iter().take(compared).all(|call| later.any(|other| other == signature(call)))
}

/// Whether two lists differ only in their first call, or in the order of their first two. No single loss does that.
fn agree_again(a: &[Call], b: &[Call]) -> bool {
    a.len() == b.len() && a.iter().zip(b).skip(2).all(|(a, b)| signature(a) == signature(b))
}

/// A list's nth call of a kind is taken for the longest list's nth of that kind, and what that lacks is numbered after its
/// last. So no operation mixes different calls, and no kind is counted more often than some rank has called it.
fn by_kind(lists: &[&[Call]], longest: &[Call]) -> Vec<Vec<u64>> {
    let mut known: FxHashMap<Signature, Vec<u64>> = FxHashMap::default();
    let mut next_number = 0;
    let mut all = Vec::new();
    for list in std::iter::once(longest).chain(lists.iter().copied()) {
        let mut counts: FxHashMap<Signature, usize> = FxHashMap::default();
        let mut numbers = Vec::with_capacity(list.len());
        for signature in list.iter().map(signature) {
            let count = counts.entry(signature).or_default();
            let of_kind = known.entry(signature).or_default();
            if *count == of_kind.len() {
                of_kind.push(next_number);
                next_number += 1;
            }
            numbers.push(of_kind[*count]);
            *count += 1;
        }
        all.push(numbers);
    }
    all.split_off(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is an all-reduce of its own size. None if the calls are numbered by their order.
    fn numbers(ranks: &[&str], is_intact: bool) -> Option<Vec<Vec<u64>>> {
        let call =
            |letter: u8| Call { op: op::ALL_REDUCE, bytes: Some(letter.into()), datatype: None, root: 0, choice: None };
        let calls = Vec::from_iter(ranks.iter().map(|letters| Vec::from_iter(letters.bytes().map(call))));
        match number(&Vec::from_iter(calls.iter().map(Vec::as_slice)), is_intact) {
            Numbering::ByOrder => None,
            Numbering::ByKind { numbers, .. } => Some(numbers),
        }
    }

    #[test]
    fn a_list_that_ends_early_keeps_its_order() {
        assert_eq!(numbers(&["abcd", "ab", ""], false), None);
    }

    #[test]
    fn a_missing_call_is_no_disagreement() {
        assert_eq!(numbers(&["abcd", "acd"], true), Some(vec![vec![0, 1, 2, 3], vec![0, 2, 3]]));
        assert_eq!(numbers(&["acdef", "abcdf"], true), Some(vec![vec![0, 2, 3, 5, 4], vec![0, 1, 2, 3, 4]]));
    }

    #[test]
    fn another_call_or_order_is_a_disagreement_only_in_an_intact_log() {
        for ranks in [&["aaxaa", "aaaaa"][..], &["aax", "aaa"], &["abbaab", "ababab"], &["aaxaaa", "aaaaa", "aaaaa"]] {
            assert_eq!(numbers(ranks, true), None, "{ranks:?}");
            assert!(numbers(ranks, false).is_some(), "{ranks:?}");
        }
    }
}
