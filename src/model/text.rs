//! Text that several layers share.

use super::rank::Rank;
use rustc_hash::FxHashSet;
use std::sync::{LazyLock, Mutex, PoisonError};

/// How our own JSON timelines begin. That tells them from PyTorch's traces, so that they are not read as input.
pub const TIMELINE_START: &str = "{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n{\"args\":{\"name\":\"rank ";

/// How our own JSON reports begin.
pub const REPORT_START: &str = "{\"cclscope\": ";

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

/// The same text, with escapes such as `\n` for the characters that could start a line, steer a terminal or turn the
/// text around them backwards. Names from an input may hold any of those.
pub fn one_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line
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
