//! AMD's rocprofv3, in its three formats. RCCL's calls come without their arguments, so operations have no sizes.

mod events;
mod results;
mod rocpd;
mod sheets;

use super::format::{Candidate, Description, Format, Input, Options, Origin, Runs, Uptime};
use super::parsed::{self, Parsed, Wanted};
use super::profiled;
use super::profiled::process::{ProfiledProcess, WorkType};
use super::ranks::rank_in_path;
use super::sqlite::Database;
use super::text;
use crate::model::{Interval, op};
use anyhow::{Result, anyhow};
use events::Recorded;
use rayon::prelude::*;
use sheets::SheetReader;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

pub const FORMAT: Format =
    Format { name: "rocprofv3's output", recognises, open, runs: Runs::ByFile { place: |_| None, origin } };

/// A file's format shows within so many bytes.
const START_BYTES: u64 = 16 << 10;

/// From the format that says most about a process to the one that says least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Encoding {
    Rocpd,
    Json,
    Csv,
}

impl Encoding {
    fn of(start: &[u8]) -> Encoding {
        match start.trim_ascii_start().first() {
            _ if Database::starts(start) => Encoding::Rocpd,
            Some(b'{') => Encoding::Json,
            _ => Encoding::Csv,
        }
    }
}

fn recognises(file: &Candidate) -> Result<bool> {
    let start = file.start()?;
    let start = &start[..start.len().min(START_BYTES as usize)];
    Ok(match Encoding::of(start) {
        Encoding::Rocpd => Database::of(file)?.is_some_and(|database| rocpd::is_rocpd(&database)),
        Encoding::Json => results::starts(start),
        Encoding::Csv => sheets::find_header(start).is_some(),
    })
}

/// The files have no wall clock, so runs are told apart by their ranks, and by their times on each host.
fn origin(path: &Path) -> Result<Origin> {
    let wanted = Wanted { operators: false, drawn_spans: false };
    let recorded = match FileGroup::of(path).encoding {
        Encoding::Rocpd => rocpd::read(path, wanted)?,
        Encoding::Json => results::read(path, wanted)?,
        Encoding::Csv => sheets::sample_of_process(path, wanted)?,
    };
    let mut origin = Origin::default();
    for process in &recorded.processes {
        let kernels = process.work.iter().filter(|work| work.work_type == WorkType::Kernel);
        let time = kernels.map(|kernel| kernel.interval).reduce(Interval::hull);
        let gpus = BTreeSet::from_iter(profiled::communicating_devices(process).iter().map(|device| device.0));
        let Some(time) = time.filter(|_| !gpus.is_empty()) else { continue };
        // This is the same in all formats, and in a sample.
        origin.process = Some(time.start.0.to_string());
        let named_rank = rank_in_path(path).map(|rank| format!("rank {rank}"));
        match process.launch.place().or(named_rank).filter(|_| recorded.processes.len() == 1) {
            Some(rank) => origin.places.push(rank),
            None => origin.uptime = Some(Uptime { host: process.clock.clone(), time, gpus }),
        }
    }
    Ok(origin)
}

fn open(files: Vec<PathBuf>, _: &Options, earlier: &[&Description]) -> Result<Box<dyn Input>> {
    Ok(parsed::input(profiled::SHOWS, earlier, move |wanted| Ok(parse_all(&files, wanted))))
}

/// The files that are read together: one database, one JSON file, or the CSV files of one process.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct FileGroup {
    encoding: Encoding,
    name: PathBuf,
}

/// What came of reading one file.
struct FileOutcome<'a> {
    path: &'a Path,
    warnings: Result<Vec<String>>,
}

struct GroupOutcome<'a> {
    processes: Vec<ProfiledProcess>,
    files: Vec<FileOutcome<'a>>,
}

impl FileGroup {
    /// A file that can't be read fails again when its group is read.
    fn of(path: &Path) -> FileGroup {
        let encoding = text::read(path, Some(START_BYTES)).map_or(Encoding::Json, |start| Encoding::of(&start.bytes));
        FileGroup {
            encoding,
            name: if encoding == Encoding::Csv { sheets::process_prefix(path) } else { path.to_owned() },
        }
    }

    /// There is at least one path.
    fn read<'a>(&self, paths: &'a [PathBuf], wanted: Wanted) -> GroupOutcome<'a> {
        let mut files = Vec::new();
        let recorded = match self.encoding {
            Encoding::Rocpd => rocpd::read(&paths[0], wanted),
            Encoding::Json => results::read(&paths[0], wanted),
            Encoding::Csv => {
                let mut reader = SheetReader::new(wanted);
                files.extend(paths.iter().map(|path| FileOutcome { path, warnings: reader.add_file(path, None) }));
                Ok(reader.finish(&self.name))
            }
        };
        let has_failed = files.iter().any(|file| file.warnings.is_err());
        let mut processes = Vec::new();
        let warnings = recorded.and_then(|Recorded { processes: found, warnings }| {
            processes = found;
            if processes.is_empty() && !has_failed { Err(no_events(&warnings)) } else { Ok(warnings) }
        });
        files.push(FileOutcome { path: &paths[0], warnings });
        GroupOutcome { processes, files }
    }
}

fn no_events(warnings: &[String]) -> anyhow::Error {
    let cause = "it has no kernels and no calls: run rocprofv3 with --kernel-trace --rccl-trace";
    anyhow!("{}", warnings.first().map_or(cause, String::as_str))
}

fn parse_all(paths: &[PathBuf], wanted: Wanted) -> Parsed {
    let mut groups: BTreeMap<FileGroup, Vec<PathBuf>> = BTreeMap::new();
    for path in paths {
        groups.entry(FileGroup::of(path)).or_default().push(path.clone());
    }
    let outcomes: Vec<GroupOutcome> = groups.par_iter().map(|(group, paths)| group.read(paths, wanted)).collect();
    let mut parsed = Parsed { has_own_clock: true, ..Parsed::default() };
    let mut processes = Vec::new();
    for mut outcome in outcomes {
        processes.append(&mut outcome.processes);
        for FileOutcome { path, warnings } in outcome.files {
            match warnings {
                Ok(warnings) => {
                    for warning in warnings {
                        parsed.warnings.add(format!("{}: {warning}", path.display()));
                    }
                }
                Err(cause) => parsed.leave_out(path, cause),
            }
        }
    }
    let has_calls = processes.iter().any(|process| !process.library_calls.is_empty());
    profiled::add_processes(processes, wanted, &mut parsed);
    if !parsed.entries.is_empty() {
        parsed.notes.push("rocprofv3 records no arguments of RCCL's calls, so sizes and peers are unknown.".to_owned());
    }
    if !has_calls && parsed.entries.iter().any(|entry| entry.op == op::UNKNOWN) {
        let note = "RCCL's kernels don't name their operations. Add --rccl-trace to rocprofv3 to get those.";
        parsed.notes.push(note.to_owned());
    }
    parsed
}
