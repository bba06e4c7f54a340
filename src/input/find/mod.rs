//! Finds the files of each format among the files, folders and archives that the user names.

mod archive;
pub mod copies;
mod examine;
mod listing;
pub mod split;

pub use examine::InputFile;

use super::format::{Candidate, Format, Unusable};
use super::scratch::Scratch;
use super::warnings::{cant_read, cause_in};
use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use archive::ArchiveFormat;
use examine::{Examined, Examiner};
use rayon::prelude::*;
use std::fs;
use std::path::{Path, PathBuf};

/// An error names so many of the files that are no input.
const MOST_NAMED_IN_ERROR: usize = 5;

pub struct Found {
    /// For each format, its files in order of their paths.
    pub files: Vec<Vec<InputFile>>,
    /// About the files that are left out.
    pub warnings: Vec<String>,
}

/// The first of `formats` is our own capture. The order of `paths` doesn't matter. `used` is a file that the user has
/// named for another purpose, and that needs no mention.
pub fn find(paths: &[PathBuf], used: Option<&Path>, formats: &[Format], scratch: &Scratch) -> Result<Found> {
    let mut paths = Vec::from_iter(paths);
    paths.sort();
    let examiner = Examiner::new(formats, scratch);
    let mut all = Examined::default();
    let mut named_files = Vec::new();
    for path in paths {
        let metadata = fs::metadata(path).with_context(|| cant_read(path))?;
        if metadata.is_file() {
            named_files.push(path);
            continue;
        }
        ensure!(metadata.is_dir(), "{} is neither a file nor a folder", path.display());
        if let Some(examined) = examiner.folder(path)? {
            ensure!(!examined.inputs.is_empty(), holds_no_input(path, &examined, formats));
            all.append(examined);
        }
    }
    examiner.retain_new(&mut named_files);
    add_named_files(&named_files, &examiner, formats, &mut all)?;
    if all.inputs.is_empty() {
        bail!("nothing can be read: {}", all.warnings.join("; "));
    }

    all.inputs.par_sort_by(|a, b| a.shown.cmp(&b.shown));
    let mut found = Found { files: formats.iter().map(|_| Vec::new()).collect(), warnings: all.warnings };
    for file in all.inputs {
        found.files[file.format].push(file);
    }
    if let Some(used) = used.map(listing::canonical) {
        all.skipped.retain(|file| listing::canonical(file) != used);
    }
    found.warnings.extend(skipped_warning(all.skipped));
    Ok(found)
}

/// A pattern such as `capture/*` also matches damaged files and other files, so those fail only if there is no input.
fn add_named_files(paths: &[&PathBuf], examiner: &Examiner, formats: &[Format], all: &mut Examined) -> Result<()> {
    let outcomes: Vec<_> = paths.par_iter().map(|path| examiner.named_file(path)).collect();
    let has_input = !all.inputs.is_empty() || outcomes.iter().flatten().any(|examined| !examined.inputs.is_empty());
    for (path, outcome) in paths.iter().zip(outcomes) {
        match outcome {
            outcome if !has_input => return Err(why_no_input(path, outcome, formats)),
            Ok(examined) => all.append(examined),
            Err(error) => all.warnings.push(examine::warning(path, &error)),
        }
    }
    Ok(())
}

fn why_no_input(file: &Path, outcome: Result<Examined>, formats: &[Format]) -> Error {
    let cause = match outcome {
        Err(error) if !error.is::<Unusable>() => return error.context(cant_read(file)),
        Ok(archive) if !archive.warnings.is_empty() || archive.skipped.iter().any(|member| member != file) => {
            return anyhow!(holds_no_input(file, &archive, formats));
        }
        _ if fs::metadata(file).is_ok_and(|metadata| metadata.len() == 0) => ": it is empty".to_owned(),
        Err(unusable) => format!(": {unusable}"),
        Ok(_) => String::new(),
    };
    let advice =
        "`cclscope run -o DIR -- CMD` records a job, and the manual's page on inputs says how to export the others.";
    anyhow!("{} is not {}, nor {}{cause}. {advice}", file.display(), formats[0].name, other_formats(formats))
}

fn holds_no_input(folder: &Path, examined: &Examined, formats: &[Format]) -> String {
    let mut message = format!("{} holds no capture, nor {}.", folder.display(), other_formats(formats));
    for warning in examined.warnings.iter().take(MOST_NAMED_IN_ERROR) {
        message += &format!(" {}.", cause_in(warning));
    }
    let (named, others) = examined.skipped.split_at(examined.skipped.len().min(MOST_NAMED_IN_ERROR));
    if !named.is_empty() {
        let more = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
        message += &format!(" Its other files are {}{more}.", path_list(named));
    }
    if examined.warnings.is_empty() {
        message += " `cclscope run -o DIR -- CMD` writes a capture, once the job makes a communicator.";
    }
    message
}

/// The names of all formats but our own, as a list in a sentence.
fn other_formats(formats: &[Format]) -> String {
    let names = Vec::from_iter(formats.iter().skip(1).map(|format| format.name));
    match names.split_last() {
        Some((last, others)) if !others.is_empty() => format!("{} or {last}", others.join(", ")),
        _ => names.concat(),
    }
}

fn path_list(paths: &[PathBuf]) -> String {
    Vec::from_iter(paths.iter().map(|path| path.to_string_lossy())).join(", ")
}

/// It names every file. The terminal shortens it.
fn skipped_warning(mut skipped: Vec<PathBuf>) -> Option<String> {
    skipped.sort();
    let list = path_list(&skipped);
    match skipped.len() {
        0 => None,
        1 => Some(format!("1 file is skipped, since it has no format that cclscope reads: {list}")),
        count => Some(format!("{count} files are skipped, since they have no format that cclscope reads: {list}")),
    }
}

/// Whether a file has one of the formats, or is an archive that may hold one.
pub fn is_input(path: &Path, formats: &[Format]) -> bool {
    let scratch = Scratch::default();
    let candidate = Candidate::new(path, &scratch);
    // A spreadsheet is a zip archive too, and may be an earlier report.
    let is_spreadsheet = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("xlsx"));
    let is_archive = ArchiveFormat::of(&candidate).is_ok_and(|format| format.is_some()) && !is_spreadsheet;
    is_archive || formats.iter().any(|format| (format.recognises)(&candidate).unwrap_or(false))
}
