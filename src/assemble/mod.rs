//! Builds a [`Job`] from inputs: gathers what they stream, matches operations across ranks, and aligns the clocks.

mod assembler;
pub mod clocks;
mod detail;
mod gaps;
mod in_kernels;
mod matching;
mod merge;

pub use clocks::align;
pub use detail::DetailChoice;
pub use matching::match_entries;

use crate::input::Input;
use crate::model::{Content, Job, LocalTime, Progress, Selection, Sink, Summary};
use anyhow::{Result, ensure};
use assembler::{Assembler, Wanted};
use detail::Store;
use merge::Gathered;
use std::collections::BTreeSet;

/// Aligning the clocks takes no more entries than this.
const ENOUGH_FOR_CLOCKS: usize = 1 << 19;
/// An input's parts differ in size, so each core gets several.
const SINKS_PER_CORE: usize = 8;

/// All that the analyses need, with each rank's times on its own clock. `warnings` are those from finding the inputs.
pub fn gather(
    inputs: &[Box<dyn Input>],
    warnings: Vec<String>,
    selection: &Selection,
    progress: Progress,
) -> Result<Job<LocalTime>> {
    let content = &[Content::Operations, Content::Operators, Content::MeasuredSpans, Content::Primitives];
    let wanted = Wanted { content, most_entries: None };
    let mut job = finish(read(inputs, warnings, wanted, DetailChoice::Sample, progress)?, selection)?;
    gaps::warn(&mut job, selection);
    Ok(job)
}

/// A job with the chosen detail, and with only the operations that it takes to align the clocks. So its memory doesn't
/// grow with a capture.
pub fn detail(
    inputs: &[Box<dyn Input>],
    warnings: Vec<String>,
    choice: DetailChoice,
    progress: Progress,
) -> Result<Job<LocalTime>> {
    let selection = &Selection::default();
    let mut wanted = wanted_for_timeline(inputs, selection);
    wanted.content =
        if wanted.content.is_empty() { &[Content::Primitives] } else { &[Content::Operations, Content::Primitives] };
    finish(read(inputs, warnings, wanted, choice, progress)?, selection)
}

fn read(
    inputs: &[Box<dyn Input>],
    warnings: Vec<String>,
    wanted: Wanted,
    choice: DetailChoice,
    progress: Progress,
) -> Result<Gathered> {
    let store = Store::new(choice);
    let mut gathered = Gathered::default();
    gathered.job.warnings = warnings;
    for input in inputs {
        let summary = add(input.as_ref(), wanted, Some(&store), &mut gathered, progress)?;
        gathered.job.warnings.extend(summary.warnings);
        gathered.job.notes.extend(summary.notes);
    }
    gathered.job.in_kernels.detail = store.finish();
    Ok(gathered)
}

/// What a timeline must know before it streams the spans: the ranks, and the operations that it takes to align their
/// clocks or to draw. It lacks the inputs' own warnings and notes, since that stream will see more.
pub fn outline(inputs: &[Box<dyn Input>], selection: &Selection, progress: Progress) -> Result<Job<LocalTime>> {
    let wanted = wanted_for_timeline(inputs, selection);
    let mut gathered = Gathered::default();
    for input in inputs {
        add(input.as_ref(), wanted, None, &mut gathered, progress)?;
    }
    let mut job = finish(gathered, selection)?;
    if !wanted.content.is_empty() {
        gaps::warn(&mut job, selection);
    }
    Ok(job)
}

/// A lone input that knows its ranks and draws its own operations needs them only to align its clocks.
fn wanted_for_timeline(inputs: &[Box<dyn Input>], selection: &Selection) -> Wanted {
    let operations = Wanted { content: &[Content::Operations], most_entries: None };
    let [input] = inputs else { return operations };
    let description = input.describe();
    if description.ranks.is_empty() || !description.shows.operation_spans {
        return operations;
    }
    let selected = description.ranks.iter().filter(|&(&rank, _)| selection.has_rank(rank));
    let clocks: BTreeSet<_> = selected.map(|(_, info)| &info.clock).collect();
    if clocks.len() > 1 {
        Wanted { most_entries: Some(ENOUGH_FOR_CLOCKS), ..operations }
    } else {
        Wanted { content: &[], most_entries: None }
    }
}

fn add(
    input: &dyn Input,
    wanted: Wanted,
    detail: Option<&Store>,
    gathered: &mut Gathered,
    progress: Progress,
) -> Result<Summary> {
    let description = input.describe();
    let mut assemblers = Vec::new();
    assemblers.resize_with(SINKS_PER_CORE * rayon::current_num_threads(), || {
        Assembler::new(wanted, gathered.job.comms.len(), detail)
    });
    for (&rank, info) in &description.ranks {
        assemblers[0].rank(rank, info.clone());
    }
    let mut sinks = Vec::from_iter(assemblers.iter_mut().map(|assembler| assembler as &mut dyn Sink));
    let summary = input.stream(&mut sinks, progress)?;
    gathered.add_input(assemblers.into_iter().map(Assembler::finish), description.shows, &summary);
    Ok(summary)
}

fn finish(gathered: Gathered, selection: &Selection) -> Result<Job<LocalTime>> {
    let mut job = gathered.without_duplicates();
    if selection.ranks.is_some() {
        job.entries.retain(|entry| selection.has_rank(entry.rank));
        job.ranks.retain(|&rank, _| selection.has_rank(rank));
        ensure!(!job.ranks.is_empty(), "the input has none of these ranks");
    }
    for comm in &mut job.comms {
        comm.members_in_input = comm.members.iter().filter(|rank| job.ranks.contains_key(rank)).count();
    }
    job.instances = matching::match_entries(&mut job.entries);
    Ok(job)
}
