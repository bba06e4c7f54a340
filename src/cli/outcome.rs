//! What `cclscope run` says at the end: which library the job used and what was captured, or why nothing was.

use crate::host::folder::Creations;
use crate::host::program;
use crate::input::capture::{Capture, Library};
use crate::input::{self, Input};
use crate::model::{Category, Content, Lane, LaneId, Sink, Span, one_line};
use anyhow::{Context, Result};
use cclscope_capture::{CommId, CommRank, EXTENSION};
use indicatif::HumanBytes;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

/// A larger capture isn't read, since a scheduler gives a job that it ends only seconds.
const MOST_COUNTED_BYTES: u64 = 32 << 20;

#[derive(Default)]
struct Counts {
    calls: u64,
    timed: u64,
    primitives: u64,
    transfers: u64,
    own: u64,
}

impl Sink for Counts {
    fn wants(&self, content: Content) -> bool {
        matches!(content, Content::MeasuredSpans | Content::Primitives | Content::DrawnSpans)
    }

    fn lane(&mut self, _: Lane) -> LaneId {
        LaneId(0)
    }

    fn span(&mut self, _: LaneId, span: &Span) {
        match span.category {
            Category::Call => self.calls += 1,
            Category::Collective => self.timed += 1,
            Category::Primitive => self.primitives += 1,
            Category::Net => self.transfers += 1,
            Category::User => self.own += 1,
            _ => {}
        }
    }
}

fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

/// The job's own output may be piped somewhere, so this goes to stderr.
fn say(text: &str) {
    super::print(io::stderr(), &format!("cclscope: {}", one_line(text)));
}

/// One run of a job, and what is known about its folder.
pub struct Outcome<'a> {
    folder: &'a Path,
    /// It is a part of each of its files' names.
    run: String,
    /// Why the folder couldn't be written to when the job started.
    failure: Option<io::Error>,
    creations: Option<Creations>,
}

impl Outcome<'_> {
    /// Before the job starts.
    pub fn watch(folder: &Path, run: String, failure: Option<io::Error>) -> Outcome<'_> {
        Outcome { folder, run, failure, creations: Creations::watch(folder) }
    }

    fn files(&self) -> io::Result<Vec<PathBuf>> {
        let entries = match std::fs::read_dir(self.folder) {
            Err(error) if error.kind() == ErrorKind::NotFound || self.failure.is_some() => return Ok(Vec::new()),
            entries => entries?,
        };
        let mut files = Vec::new();
        for entry in entries {
            let path = entry?.path();
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            if name.ends_with(EXTENSION) && name.split('.').any(|part| part == self.run) {
                files.push(path);
            }
        }
        files.sort();
        Ok(files)
    }

    fn why_nothing(self, command: &OsStr) -> String {
        let folder = self.folder.display();
        if let Some(error) = self.failure {
            return format!("can't write to {folder}: {error}");
        }
        if self.creations.is_some_and(|creations| creations.include(&self.run)) {
            return format!("the job wrote files to {folder}, but they were deleted or moved before it ended");
        }
        if !self.folder.exists() {
            return format!("{folder} was deleted or moved while the job ran");
        }
        if let Some(cause) = program::ignores_preload(command) {
            return format!("{} {cause}, so LD_PRELOAD doesn't reach it", command.display());
        }
        "no process of the job made an NCCL or RCCL communicator that cclscope could see. If one did, it ran in a \
         container, on a host or under a launcher (such as a running Ray cluster: see --ray) that LD_PRELOAD and this folder don't \
         reach, or has a library before 2.23 linked in statically. `cclscope doctor` says what is here"
            .to_owned()
    }

    /// After the job has ended.
    pub fn tell(self, command: &OsStr) -> Result<()> {
        let files = self.files().with_context(|| format!("can't read {}", self.folder.display()))?;
        if files.is_empty() {
            say(&format!("nothing was captured: {}.", self.why_nothing(command)));
            return Ok(());
        }
        let size = HumanBytes(files.iter().filter_map(|file| Some(file.metadata().ok()?.len())).sum());
        let capture = Capture::open(files, &input::Options::default())?;
        for Library { name, path, through } in capture.libraries() {
            let path = if path.is_empty() { path } else { format!(" ({path})") };
            say(&format!("the job used {name}{path}, recorded through {through}."));
        }
        let Contents { what, warnings } = Contents::read(&capture)?;
        // The job's processes have printed their own.
        let printed = capture.runtime_warnings();
        for warning in warnings.iter().filter(|warning| !printed.iter().any(|text| warning.ends_with(text))) {
            super::warn(warning);
        }
        tell_missing_ranks(&capture);
        let ranks = counted(capture.describe().ranks.len() as u64, "rank", "ranks");
        let folder = self.folder.display();
        say(&format!(
            "captured on {ranks}: {what} ({size}). Next: cclscope report {folder}, or cclscope trace {folder} -o trace.json"
        ));
        Ok(())
    }
}

/// What a capture holds, in words.
struct Contents {
    what: String,
    warnings: Vec<String>,
}

impl Contents {
    fn read(capture: &Capture) -> Result<Contents> {
        if capture.describe().bytes > MOST_COUNTED_BYTES {
            let what = counted(capture.events(), "event", "events");
            return Ok(Contents { what, warnings: capture.process_warnings() });
        }
        let mut counts = Counts::default();
        let summary = capture.stream(&mut [&mut counts], &drop)?;
        let further = [
            (counts.primitives, "primitive", "primitives"),
            (counts.transfers, "network step", "network steps"),
            (counts.own, "span of your own", "spans of your own"),
        ];
        let mut parts =
            vec![counted(counts.calls, "call", "calls"), counted(counts.timed, "timed operation", "timed operations")];
        parts.extend(
            further.into_iter().filter(|(count, ..)| *count > 0).map(|(count, one, many)| counted(count, one, many)),
        );
        Ok(Contents { what: parts.join(", "), warnings: summary.warnings })
    }
}

/// It speaks of the largest communicator that lacks any.
fn tell_missing_ranks(capture: &Capture) {
    let mut by_size: BTreeMap<(u32, CommId), BTreeSet<CommRank>> = BTreeMap::new();
    for comm in capture.comms() {
        by_size.entry((comm.size, comm.id)).or_default().insert(comm.rank);
    }
    if let Some(((size, _), present)) = by_size.iter().rfind(|((size, _), present)| present.len() < *size as usize) {
        say(&format!(
            "ranks are missing: this run recorded {} of a communicator's {size}. That is expected if the others have a \
             `cclscope run` of their own. If not, they ended early, their launcher doesn't pass on LD_PRELOAD and \
             CCLSCOPE_DIR, or their hosts don't share this folder (see docs/launchers.md).",
            present.len()
        ));
    }
}
