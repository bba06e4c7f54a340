//! What a job prints with `NCCL_DEBUG`, and the results of nccl-tests. One file may have both, so they are one format.
//!
//! The files are read once, as a stream. `scan` gives each message to its process, `comms` joins the processes into
//! communicators, `runs` and `choice` pick one run, and `build` makes of it what an input streams.

mod benchmark;
mod build;
mod calls;
mod choice;
mod comms;
mod contents;
mod line;
mod message;
mod nccl_warnings;
mod numbering;
mod process;
mod ranks;
mod results;
mod runs;
mod scan;
mod setup;
mod splices;
mod transports;
mod wording;

use super::format::{Candidate, Description, Format, Input, Options, Runs};
use super::warnings::Unreadable;
use crate::model::{Content, Progress, RankInfo, Shows, Sink, Summary};
use anyhow::Result;
use build::{Builder, Built};
use comms::LoggedComms;
use contents::LogContents;
use line::PrefixFinder;
use scan::Scanned;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub const FORMAT: Format = Format { name: "a log of NCCL or nccl-tests", recognises, open, runs: Runs::ByReader };

/// A job may print much before NCCL does. These stand in the lines that a log can't be without.
const TELLTALES: [&str; 3] = ["] NCCL INFO ", " NCCL WARN ", " busbw "];
/// A shorter file is all in its head.
const LEAST_LONG_BYTES: usize = 1 << 20;

fn recognises(file: &Candidate) -> Result<bool> {
    if file.first_byte()?.is_none() {
        return Ok(false);
    }
    for bytes in [Candidate::start, Candidate::head] {
        let bytes = bytes(file)?;
        if benchmark::is_json(bytes) || has_message(bytes) || benchmark::has_header(bytes) {
            return Ok(true);
        }
    }
    Ok(file.head()?.len() >= LEAST_LONG_BYTES && file.has_anywhere(&TELLTALES)?)
}

fn has_message(bytes: &[u8]) -> bool {
    PrefixFinder::new().find(bytes, 0).is_some()
}

fn open(files: Vec<PathBuf>, options: &Options, earlier: &[&Description]) -> Result<Box<dyn Input>> {
    let mut scanned = scan::scan(&files);
    drop_repeats(&mut scanned);
    let unreadable =
        if scanned.unreadable.len() == files.len() { std::mem::take(&mut scanned.unreadable) } else { Vec::new() };
    let mut input = LogInput { description: Description::default(), contents: LogContents::default(), unreadable };
    let mut warnings = std::mem::take(&mut scanned.warnings);
    input.read(scanned, &short_names(&files), options.attempt, earlier)?;
    warnings.append(&mut input.contents.warnings);
    input.contents.warnings = warnings;
    input.description.shows = Shows { comm_setup: true, untimed_calls: true, ..Shows::LEAST };
    Ok(Box::new(input))
}

/// A run of nccl-tests with `-J` leaves its results twice.
fn drop_repeats(scanned: &mut Scanned) {
    let all = &scanned.benchmarks;
    let mut repeats =
        Vec::from_iter(all.iter().map(|own| own.is_json && all.iter().any(|other| own.repeats(other)))).into_iter();
    scanned.benchmarks.retain(|_| repeats.next() == Some(false));
}

/// The files' paths from the folder that holds them all, without the extensions of compression.
fn short_names(files: &[PathBuf]) -> Vec<String> {
    let common = files[0].ancestors().skip(1).find(|folder| files.iter().all(|file| file.starts_with(folder)));
    let short = |file: &PathBuf| {
        let name = file.strip_prefix(common.unwrap_or(Path::new(""))).unwrap_or(file).display().to_string();
        name.trim_end_matches(".gz").trim_end_matches(".zst").to_owned()
    };
    files.iter().map(short).collect()
}

struct LogInput {
    description: Description,
    contents: LogContents,
    /// If no file can be read, each one's name and the cause.
    unreadable: Vec<String>,
}

impl LogInput {
    fn read(
        &mut self,
        scanned: Scanned,
        names: &[String],
        attempt: Option<usize>,
        earlier: &[&Description],
    ) -> Result<()> {
        let mut comms = LoggedComms::identified(&scanned.processes);
        let processes_by_run = runs::split(&scanned.processes, &comms, names);
        for processes in &processes_by_run {
            comms.infer_the_rest(&scanned.processes, processes);
        }
        let tested = choice::tested_processes(&scanned);
        let runs = choice::list(&scanned, processes_by_run, &tested);
        if runs.is_empty() {
            let files = wording::some_of(names);
            self.contents.warnings.push(format!("{files}: NCCL's log has no communicator, call or warning"));
            return Ok(());
        }

        let pids = BTreeSet::from_iter(earlier.iter().flat_map(|input| &input.pids).copied());
        let chosen = if pids.is_empty() {
            let is_taken = earlier.iter().any(|input| input.attempt.is_some());
            Some(choice::by_attempt(&runs, attempt.filter(|_| !is_taken))?)
        } else {
            choice::by_pids(&runs, &scanned.processes, &pids)
        };
        let Some(chosen) = chosen.filter(|&chosen| !pids.is_empty() || earlier.is_empty() || !runs[chosen].is_tests)
        else {
            let files = wording::some_of(names);
            self.contents
                .warnings
                .push(format!("{files}: left out, as another run than the other inputs'. Report on it alone"));
            return Ok(());
        };
        let warning = choice::warning(&scanned, &runs, chosen, names).filter(|_| pids.is_empty());
        self.description.attempt = (runs.len() > 1).then(|| format!("log-{}", chosen + 1));

        let known_ranks = earlier.iter().flat_map(|input| &input.ranks).map(|(&rank, info)| (rank, info)).collect();
        let built = Builder { scanned, comms, run: &runs[chosen], tested: &tested, names, known_ranks }.build();
        self.contents = if earlier.is_empty() { with_calls(built) } else { only_setup(built, earlier) };
        self.contents.warnings.splice(..0, warning);
        Ok(())
    }
}

fn with_calls(Built { mut contents, call_warnings, .. }: Built) -> LogContents {
    contents.warnings.extend(call_warnings);
    contents
}

/// Beside an input that says more, a log adds only the setup of ranks and communicators, and NCCL's warnings. A rank that only the
/// log has would look like one that made no calls.
fn only_setup(Built { mut contents, are_ranks_guessed, .. }: Built, earlier: &[&Description]) -> LogContents {
    contents.ranks.retain(|rank, _| !are_ranks_guessed && earlier.iter().any(|input| input.ranks.contains_key(rank)));
    for info in contents.ranks.values_mut() {
        *info = RankInfo { setup: std::mem::take(&mut info.setup), ..RankInfo::default() };
    }
    contents.notes.clear();
    contents.comms.retain(|_| !are_ranks_guessed);
    for comm in &mut contents.comms {
        comm.lists.clear();
    }
    contents
}

impl Input for LogInput {
    fn describe(&self) -> &Description {
        &self.description
    }

    fn stream(&self, sinks: &mut [&mut dyn Sink], _progress: Progress) -> Result<Summary> {
        if !self.unreadable.is_empty() {
            return Err(Unreadable(self.unreadable.clone()).into());
        }
        let wants_operations = sinks[0].wants(Content::Operations);
        self.contents.stream(&mut *sinks[0], wants_operations);
        Ok(Summary {
            warnings: self.contents.warnings.clone(),
            notes: self.contents.notes.clone(),
            ..Summary::default()
        })
    }
}
