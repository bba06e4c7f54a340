//! Nsight Systems: its SQLite exports, and its reports by way of `nsys`.

mod cuda;
mod export;
mod nvtx;
mod payloads;
mod reading;
mod report;
mod session;

use super::format::{Candidate, Description, Format, Input, Options, Origin, Runs};
use super::parsed::{self, Parsed, Wanted};
use super::profiled;
use super::profiled::process::{self, ProfiledProcess};
use super::sqlite::Database;
use crate::model::{Interval, LocalTime};
use anyhow::Result;
use rayon::prelude::*;
use session::Session;
use std::path::{Path, PathBuf};

pub const FORMAT: Format =
    Format { name: "an Nsight Systems export", recognises, open, runs: Runs::ByFile { place: |_| None, origin } };

fn recognises(file: &Candidate) -> Result<bool> {
    if file.start()?.starts_with(report::MAGIC) {
        file.convert(|export| report::export_to(file, export))?;
        return Ok(true);
    }
    let tables = [cuda::KERNELS, nvtx::EVENTS, "TARGET_INFO_SESSION_START_TIME"];
    Ok(Database::of(file)?.is_some_and(|database| tables.iter().any(|table| database.has(table))))
}

/// The sessions of one run overlap in time, or share a communicator.
fn origin(path: &Path) -> Result<Origin> {
    let database = Database::open(path)?;
    let mut session = Session::default();
    session.read(&database)?;
    let id = session.id.clone().or(session.start.map(|start| start.to_string()));
    let comms = nvtx::first_comms(&database)?.into_iter().map(|hash| format!("{hash:x}"));
    Ok(Origin {
        places: session.launch.place().into_iter().collect(),
        ids: comms.chain(id.clone()).collect(),
        process: id,
        time: session_time(&database, &session)?,
        ..Origin::default()
    })
}

fn session_time(database: &Database, session: &Session) -> Result<Option<Interval<LocalTime>>> {
    let mut time = None;
    database.each_row("ANALYSIS_DETAILS", ["duration"], |[duration]| {
        let duration = session.start.zip(duration.number::<i64>());
        time = duration.and_then(|(start, nanos)| process::interval(start, start.checked_add(nanos)?));
    })?;
    for table in [cuda::KERNELS, nvtx::EVENTS] {
        if time.is_none() {
            database.each_row(table, ["start", "end"], |[start, end]| {
                time = time.into_iter().chain(session.interval(start, end)).reduce(Interval::hull);
            })?;
        }
    }
    Ok(time)
}

fn open(files: Vec<PathBuf>, _: &Options, earlier: &[&Description]) -> Result<Box<dyn Input>> {
    Ok(parsed::input(profiled::SHOWS, earlier, move |wanted| Ok(parse_all(&files, wanted))))
}

fn parse_all(paths: &[PathBuf], wanted: Wanted) -> Parsed {
    let exports: Vec<_> = paths.par_iter().with_max_len(1).map(|path| export::read(path, wanted)).collect();
    let mut parsed = Parsed::default();
    let mut processes = Vec::new();
    let mut first_report = None;
    for (path, export) in paths.iter().zip(exports) {
        match export {
            Ok(mut export) => {
                for warning in export.warnings {
                    parsed.warnings.add(format!("{}: {warning}", path.display()));
                }
                first_report = first_report.or(export.report);
                processes.append(&mut export.processes);
            }
            Err(cause) => parsed.leave_out(path, cause),
        }
    }
    let advice = advice_on_sizes(&processes, first_report.as_deref().unwrap_or("REPORT.nsys-rep"));
    profiled::add_processes(processes, wanted, &mut parsed);
    if !parsed.entries.is_empty() && parsed.entries.iter().all(|entry| entry.bytes.is_none()) {
        parsed.notes.extend(advice);
    }
    parsed
}

/// How to get the arguments of NCCL's calls, unless the exports have them.
fn advice_on_sizes(processes: &[ProfiledProcess], report: &str) -> Option<String> {
    if processes.iter().any(|process| process.calls_with_sizes() > 0) {
        return None;
    }
    let command = report::export_command(Path::new(report));
    Some(if processes.iter().any(|process| !process.library_calls.is_empty()) {
        format!("The export lacks NCCL's payloads, so sizes and communicators are unknown. To get them: `{command}`")
    } else {
        format!(
            "The export has no NVTX ranges of NCCL, so sizes and communicators are unknown. To get them, run nsys \
             profile with --trace=cuda,nvtx, and then: `{command}`"
        )
    })
}
