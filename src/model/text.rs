//! Text that several layers share.

use super::rank::Rank;
use rustc_hash::FxHashSet;
use std::sync::{LazyLock, Mutex, PoisonError};

/// How our own JSON timelines begin. That tells them from PyTorch's traces, so that they are not read as input.
pub const TIMELINE_START: &str = "{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n{\"args\":{\"name\":\"rank ";

/// A longer list of ranks is cut after so many runs of neighbours.
const MOST_RUNS: usize = 12;

/// Keeps one copy of a word from an input for as long as the program runs. Inputs have few such words.
pub fn intern(text: &str) -> &'static str {
    static WORDS: LazyLock<Mutex<FxHashSet<&str>>> = LazyLock::new(Mutex::default);
    let mut words = WORDS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(known) = words.get(text) {
        return known;
    }
    let word = String::leak(text.to_owned());
    words.insert(word);
    word
}

/// Such as `0-3, 7`.
pub fn rank_list(ranks: impl IntoIterator<Item = Rank>) -> String {
    let ranks = Vec::from_iter(ranks);
    let mut runs = Vec::new();
    for run in ranks.chunk_by(|a, b| a.0.wrapping_add(1) == b.0) {
        runs.push(match run {
            [first, _, .., last] => format!("{first}-{last}"),
            [first, second] => format!("{first}, {second}"),
            _ => run[0].to_string(),
        });
    }
    if runs.len() > MOST_RUNS {
        format!("{} and more, {} in all", runs[..MOST_RUNS].join(", "), ranks.len())
    } else {
        runs.join(", ")
    }
}
