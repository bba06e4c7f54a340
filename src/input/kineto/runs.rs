//! Which rank and which run a trace belongs to.

use super::file::{host_name, pid, step, with_possible_times};
use super::parse::{self, Trace};
use crate::input::format::{Candidate, Origin};
use crate::input::json::{Raw, Scanner};
use crate::input::ranks::rank_in_name;
use crate::input::text;
use crate::model::{Interval, Rank};
use anyhow::Result;
use std::ops::RangeInclusive;
use std::path::Path;

/// A number in a name that has so many digits is a time.
const TIME_DIGITS: usize = 10;
/// Frameworks put the windows of one run into folders with these names, such as torchtitan's `iteration_20`.
const WINDOW_FOLDERS: [&str; 3] = ["iteration", "iter", "step"];

/// PyTorch's handler for TensorBoard names a trace `HOST_PID.TIME.pt.trace.json`, so the last number there is no rank.
pub fn rank_in_trace_name(path: &Path) -> Option<Rank> {
    let name = path.file_name()?.to_string_lossy().to_lowercase();
    let has_time = name.split('.').skip(1).any(|part| part.len() >= TIME_DIGITS && part.parse::<u64>().is_ok());
    rank_in_name(path).filter(|_| !has_time || name.contains("rank") || name.contains("worker"))
}

pub fn place(file: &Candidate) -> Option<String> {
    let stated = file.start().ok().and_then(stated_rank);
    stated.or_else(|| rank_in_trace_name(file.path)).map(place_of_rank)
}

fn place_of_rank(rank: Rank) -> String {
    format!("rank {rank}")
}

/// The start of a file may end within `distributedInfo`, but the rank comes before its long lists.
fn stated_rank(start: &[u8]) -> Option<Rank> {
    let start = text::as_str(&start[memchr::memmem::find(start, b"\"distributedInfo\"")?..]);
    let mut scanner = Scanner::new(&start, 0);
    scanner.key()?;
    rank_in(Raw(&start[scanner.at..]))
}

fn rank_in(distributed_info: Raw) -> Option<Rank> {
    distributed_info.member("rank")?.whole()?.try_into().ok().map(Rank)
}

pub fn origin(path: &Path) -> Result<Origin> {
    parse::with_trace(&text::map(path)?, |Trace { mut events, about, .. }| {
        let spans = with_possible_times(events.sorted_spans(), &about, &mut Vec::new());
        let steps = spans.iter().filter_map(|span| step(span)).map(|step| step.number);
        let host = host_name(&about).unwrap_or_default();
        Ok(Origin {
            places: Vec::from_iter(about.get("distributedInfo").and_then(rank_in).map(place_of_rank)),
            // Without a pid, the steps alone must tell windows from runs.
            process: Some(format!("{host} {:?}", spans.iter().find_map(|span| pid(span)))),
            steps: steps
                .clone()
                .min()
                .zip(steps.max())
                .map(|(first, last)| first..=last)
                .or_else(|| step_of_folder(path)),
            time: spans.iter().map(|span| span.interval).reduce(Interval::hull),
            ..Origin::default()
        })
    })
}

fn step_of_folder(path: &Path) -> Option<RangeInclusive<u64>> {
    let folder = path.parent()?.file_name()?.to_str()?;
    let number = WINDOW_FOLDERS.iter().find_map(|word| folder.strip_prefix(word))?;
    let step = number.trim_start_matches(['_', '-']).parse().ok()?;
    Some(step..=step)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pid_before_a_time_is_no_rank() {
        let rank = |name| rank_in_trace_name(Path::new(name));
        assert_eq!(rank("box_4100.async_llm.1750000000000000001.pt.trace.json"), None);
        assert_eq!(rank("dp0_rank3.1750000000000000001.pt.trace.json"), Some(Rank(3)));
        assert_eq!(rank("trace_5.json"), Some(Rank(5)));
    }

    #[test]
    fn the_rank_is_found_in_a_header_that_is_cut() {
        assert_eq!(
            stated_rank(br#"{"distributedInfo": {"backend": "nccl", "rank": 7, "pg_config": [{"ra"#),
            Some(Rank(7))
        );
    }
}
