//! NCCL's `WARN` lines. A failing job prints the same few for each rank, channel and retry, so they are grouped.

use super::line::without_colours;
use super::wording::{count_of, some_of};
use std::collections::BTreeSet;

/// The first warnings are the cause, and later ones mostly follow from it.
const MOST_KEPT_PER_PROCESS: usize = 32;
const MOST_REPORTED: usize = 10;
const MOST_CHARACTERS: usize = 300;
/// How the variables start that the libraries' warnings advise.
const LIBRARY_VARIABLES: [&str; 5] = ["NCCL_", "RCCL_", "CUDA_", "HSA_", "FI_"];
/// Shorter names are fields of a network error, such as `RC=5`.
const SHORTEST_VARIABLE: usize = 3;

/// The warnings of one process, in order of their first appearance.
#[derive(Default)]
pub struct NcclWarnings {
    groups: Vec<Alike>,
    /// How many fit in none of the groups.
    others: u64,
}

/// Warnings that differ only in their numbers.
struct Alike {
    pattern: String,
    first_text: String,
    first_line: u64,
    count: u64,
}

/// The text without the words that have a digit, which are addresses, ranks, hosts and the like. An error's code stays.
fn pattern(text: &str) -> String {
    let mut pattern = String::new();
    let mut previous = "";
    for word in text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()) {
        let is_code =
            ["error", "err", "status", "failure", "errno"].iter().any(|name| previous.eq_ignore_ascii_case(name));
        if is_code || !word.bytes().any(|byte| byte.is_ascii_digit()) {
            pattern.push_str(word);
        }
        previous = word;
    }
    pattern
}

/// A torn warning goes on as other output, which may be the job's environment.
fn before_foreign_variable(text: &str) -> &str {
    for (equals, _) in text.match_indices('=') {
        let before =
            text[..equals].trim_end_matches(|c: char| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_');
        let name = &text[before.len()..equals];
        let is_variable = name.len() >= SHORTEST_VARIABLE && name.contains(|c: char| c.is_ascii_uppercase());
        if is_variable && !LIBRARY_VARIABLES.iter().any(|start| name.starts_with(start)) {
            return before;
        }
    }
    text
}

impl NcclWarnings {
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    pub fn add(&mut self, message: &str, line: u64) {
        let text = without_colours(&message[..message.floor_char_boundary(MOST_CHARACTERS)]);
        let text = before_foreign_variable(&text);
        let pattern = pattern(text);
        if let Some(group) = self.groups.iter_mut().find(|group| group.pattern == pattern) {
            group.count += 1;
        } else if self.groups.len() < MOST_KEPT_PER_PROCESS {
            self.groups.push(Alike { pattern, first_text: text.trim().to_owned(), first_line: line, count: 1 });
        } else {
            self.others += 1;
        }
    }
}

/// A process's warnings, with the words by which a user knows that process.
pub struct Warner<'a> {
    pub name: String,
    pub host: &'a str,
    pub warnings: &'a NcclWarnings,
}

/// Warnings that are alike, across processes.
struct Gathered<'a> {
    first: &'a Alike,
    first_warner: &'a str,
    count: u64,
    processes: u64,
    hosts: BTreeSet<&'a str>,
}

/// A sentence for each of the first kinds of warning, and one for the rest.
pub fn sentences(warners: &[Warner]) -> Vec<String> {
    let mut all = Vec::new();
    for warner in warners {
        all.extend(warner.warnings.groups.iter().map(|group| (group, warner)));
    }
    all.sort_by_key(|(group, _)| group.first_line);

    let mut others: u64 = warners.iter().map(|warner| warner.warnings.others).sum();
    let mut reported: Vec<Gathered> = Vec::new();
    for (group, warner) in all {
        if let Some(known) = reported.iter_mut().find(|known| known.first.pattern == group.pattern) {
            known.count += group.count;
            known.processes += 1;
            known.hosts.insert(warner.host);
        } else if reported.len() < MOST_REPORTED {
            let hosts = BTreeSet::from([warner.host]);
            reported.push(Gathered {
                first: group,
                first_warner: &warner.name,
                count: group.count,
                processes: 1,
                hosts,
            });
        } else {
            others += group.count;
        }
    }
    let mut sentences = Vec::from_iter(reported.iter().map(sentence));
    if others > 0 {
        sentences.push(format!(
            "NCCL gave {} of other kinds: search the log for NCCL WARN",
            count_of(others, "more warning")
        ));
    }
    sentences
}

fn sentence(gathered: &Gathered) -> String {
    let Gathered { first, first_warner, count, processes, hosts } = gathered;
    let text = &first.first_text;
    match (count, processes) {
        (1, _) => format!("NCCL warned in {first_warner}: {text}"),
        (_, 1) => format!("NCCL warned {count} times in {first_warner}: {text}"),
        _ => format!(
            "NCCL warned {count} times in {processes} processes on {}, first in {first_warner}: {text}",
            some_of(hosts.iter().copied())
        ),
    }
}
