//! The files of other tools, each told by its content.

mod flight_recorder;
mod inspector;
mod kineto;
mod merge;
pub mod npkit;
mod pickle;
pub mod text;
mod tt_metal;
pub mod words;

pub use merge::merge;

use crate::model::job::Job;
use anyhow::{Context, Result};
use std::path::{Path, PathBuf};

pub const KNOWN: &str = "a PyTorch trace, an NPKit or Flight Recorder dump, an Inspector log or a tt-metal profile";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Format {
    PyTorch,
    FlightRecorder,
    Inspector,
    TtMetal,
    Npkit,
}

/// None if it is none of them. A file that says nothing of itself at its start is read further.
pub fn detect(path: &Path) -> Result<Option<Format>> {
    if npkit::is_part(path) {
        return Ok(Some(Format::Npkit));
    }
    // It is still being written, or never was finished.
    if path.extension().is_some_and(|extension| extension == "partial") {
        return Ok(None);
    }
    let head = text::read(path, Some(4 << 20))?;
    let has = |word: &str| memchr::memmem::find(&head.bytes, word.as_bytes()).is_some();
    let first = head.bytes.trim_ascii_start().first();
    let is_dump = || has("pg_config") && (has("pg_status") || has("entries")) || has("collective_seq_id");
    Ok(match first {
        _ if npkit::is_archive(&head.bytes) => Some(Format::Npkit),
        Some(0x80) if is_dump() => Some(Format::FlightRecorder),
        // Our own timelines and reports are no input.
        _ if head.bytes.starts_with(crate::export::timeline::json::START.as_bytes()) => None,
        Some(b'{') if has("\"traceEvents\"") => Some(Format::PyTorch),
        Some(b'{' | b'[') if has("\"coll_perf\"") || has("\"p2p_perf\"") => Some(Format::Inspector),
        Some(b'{') if is_dump() => Some(Format::FlightRecorder),
        Some(b'{') if has("\"schemaVersion\"") && has("\"deviceProperties\"") => Some(Format::PyTorch),
        Some(b'[') if has("\"ph\"") => Some(Format::PyTorch),
        _ if tt_metal::header(&head.bytes).is_some() => Some(Format::TtMetal),
        _ => None,
    })
}

/// Adds what the files hold, but for an NPKit dump. The capture's ranks are in the job already. Unless it `draws`, it
/// keeps only what the analyses need.
pub fn read(
    mut files: Vec<(Format, PathBuf)>,
    npkit_header: Option<&Path>,
    draws: bool,
    job: &mut Job,
) -> Result<Option<npkit::Dump>> {
    files.sort();
    let mut take =
        |wanted| files.extract_if(.., |(format, _)| *format == wanted).map(|(_, path)| path).collect::<Vec<_>>();
    let (parts, traces, mut logs) = (take(Format::Npkit), take(Format::PyTorch), inspector::Logs::default());
    kineto::read(&traces, draws, job)?;
    for (format, path) in &files {
        let mut read = || {
            let content = text::read(path, None)?;
            match format {
                Format::FlightRecorder => flight_recorder::add(path, &content.bytes, job),
                Format::Inspector => logs.add(path, &content.bytes, job),
                Format::TtMetal => tt_metal::add(path, &content.bytes, job),
                Format::Npkit | Format::PyTorch => unreachable!("their files are read together"),
            }
        };
        read().with_context(|| format!("can't read {}", path.display()))?;
    }
    logs.finish(job);
    (!parts.is_empty()).then(|| npkit::Dump::read(&parts, npkit_header, job)).transpose()
}
