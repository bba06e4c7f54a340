//! Says whether something recurs at even distances in a sequence.

/// With fewer occurrences, an operation's rhythm may be chance.
const LEAST_REPEATS: usize = 3;

/// The occurrences before each of the longest gaps, if those come at even distances through most of the sequence.
pub fn period_ends(occurrences: &[usize], length: usize) -> Option<Vec<usize>> {
    let gaps = || occurrences.windows(2).map(|pair| pair[1] - pair[0]);
    let mut sorted = Vec::from_iter(gaps());
    sorted.sort_unstable();
    // The very longest may be start-up's, or a lost event's.
    let long_gap = *sorted.get(sorted.len().checked_sub(LEAST_REPEATS - 1)?)?;
    let mut candidates = vec![long_gap, sorted[sorted.len() / 2]];
    candidates.dedup();
    candidates.into_iter().find_map(|least_gap| {
        let before_gap = occurrences.iter().zip(gaps()).filter(|&(_, gap)| gap >= least_gap);
        let ends = Vec::from_iter(before_gap.map(|(&index, _)| index).chain(occurrences.last().copied()));
        is_even(&ends, length).then_some(ends)
    })
}

pub fn is_even(ends: &[usize], length: usize) -> bool {
    let mut periods = Vec::from_iter(ends.windows(2).map(|pair| pair[1] - pair[0]));
    periods.sort_unstable();
    let usual = periods[periods.len() / 2];
    // A few operations may be lost or added in each step.
    let even = periods.iter().filter(|period| period.abs_diff(usual) <= usual / 16).count();
    ends.len() >= LEAST_REPEATS && 3 * even >= 2 * periods.len() && 2 * (even + 1) * usual >= length
}
