//! What `cclscope run` says at the end: which library the job used and what was captured, or why nothing was.

use crate::host::program;
use crate::model::{Category, Lane, LaneId, Library, Sink, Span, Timeline};
use anyhow::{Context, Result};
use cclscope_capture::EXTENSION;
use indicatif::HumanBytes;
use std::ffi::OsStr;
use std::io;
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
    fn lane(&mut self, _: LaneId, _: &Lane) {}

    fn span(&mut self, _: LaneId, span: &mut Span) {
        match span.category {
            Category::Call => self.calls += 1,
            Category::Collective => self.timed += 1,
            Category::Primitive => self.primitives += 1,
            Category::Net => self.transfers += 1,
            Category::User => self.own += 1,
            _ => {}
        }
    }

    fn checkpoint(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

/// The job's own output may be piped somewhere, so this goes to stderr.
fn say(text: &str) {
    super::print(io::stderr(), &format!("cclscope: {text}"));
}

fn files_of(folder: &Path, run: &str) -> io::Result<Vec<PathBuf>> {
    let is_its = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.ends_with(EXTENSION) && name.split('.').any(|part| part == run)
    };
    let paths = std::fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    Ok(paths.into_iter().filter(is_its).collect())
}

fn why_nothing(command: &OsStr) -> String {
    match program::ignores_preload(command) {
        Some(cause) => format!("{} {cause}, so LD_PRELOAD doesn't reach it", command.display()),
        None => "no process of the job made an NCCL or RCCL communicator that cclscope could see. If one did, it ran in a \
                 container or on a host that LD_PRELOAD and this folder don't reach, or has a library before 2.23 linked in \
                 statically. `cclscope doctor` says what is here"
            .to_owned(),
    }
}

pub fn tell(folder: &Path, run: &str, command: &OsStr) -> Result<()> {
    let files = files_of(folder, run).with_context(|| format!("can't read {}", folder.display()))?;
    if files.is_empty() {
        say(&format!("nothing was captured: {}.", why_nothing(command)));
        return Ok(());
    }
    let size = HumanBytes(files.iter().filter_map(|file| Some(file.metadata().ok()?.len())).sum());
    let crate::input::Found { streams, warnings, .. } = crate::input::find(&files)?;
    let timeline = Timeline::new(streams, None, warnings)?;
    for Library { name, path, through } in timeline.libraries() {
        say(&format!(
            "the job used {name}{}, recorded through {through}.",
            if path.is_empty() { path } else { format!(" ({path})") }
        ));
    }
    let (what, warnings) = if timeline.size() > MOST_COUNTED_BYTES {
        (counted(timeline.events(), "event", "events"), timeline.process_warnings())
    } else {
        let mut counts = Counts::default();
        let summary = timeline.replay(&mut counts, &drop)?;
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
        (parts.join(", "), summary.warnings)
    };
    // The job's processes have printed their own.
    let printed = timeline.runtime_warnings();
    warnings
        .iter()
        .filter(|warning| !printed.iter().any(|text| warning.ends_with(text)))
        .for_each(|warning| super::warn(warning));
    let (ranks, folder) = (counted(timeline.ranks().len() as u64, "rank", "ranks"), folder.display());
    say(&format!(
        "captured on {ranks}: {what} ({size}). Next: cclscope report {folder}, or cclscope trace {folder} -o trace.json"
    ));
    Ok(())
}
