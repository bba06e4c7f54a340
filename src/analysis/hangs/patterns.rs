//! Predicts a rank's next call from its earlier ones. A training job repeats itself, so where ranks disagree and neither
//! side is the majority, the side that has left its pattern is at fault.

/// A prediction goes by so many earlier calls, which bounds its cost.
pub const MOST_HISTORY: usize = 512;
/// It compares so many calls before the next with earlier runs of calls.
const LONGEST_CONTEXT: usize = 16;

/// What followed each earlier time that the calls were most like the last ones. None unless that was the same call at
/// least twice.
pub fn next<T: Copy + PartialEq>(history: &[T]) -> Option<T> {
    let history = &history[history.len().saturating_sub(MOST_HISTORY)..];
    let likeness = |place: usize| {
        let pairs = history[..place].iter().rev().zip(history.iter().rev());
        pairs.take(LONGEST_CONTEXT).take_while(|(then, now)| then == now).count()
    };
    let likenesses = Vec::from_iter((0..history.len()).map(likeness));
    let mut sorted = likenesses.clone();
    sorted.sort_unstable();
    let second_best = *sorted.iter().nth_back(1).filter(|&&length| length > 0)?;
    let mut followers = history.iter().zip(likenesses).filter(|&(_, length)| length >= second_best);
    let (&first, _) = followers.next()?;
    followers.all(|(&call, _)| call == first).then_some(first)
}

#[cfg(test)]
mod tests {
    use super::next;

    #[test]
    fn a_repeating_run_is_continued_and_an_irregular_one_is_not() {
        assert_eq!(next(b"aabaabaaba"), Some(b'a'));
        assert_eq!(next(b"aabaabaabaa"), Some(b'b'));
        assert_eq!(next(b"xaxbxcx"), None);
        assert_eq!(next(b"aba"), None);
    }
}
