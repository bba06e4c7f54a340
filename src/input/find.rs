//! Finds the files of each format among the files and folders that the user names.

use super::format::{Candidate, Format, Unusable};
use anyhow::{Context, Result, bail};
use rayon::prelude::*;
use rustc_hash::FxHashSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

pub struct Found {
    /// For each format, its files in order of their paths.
    pub files: Vec<Vec<PathBuf>>,
    /// About the files that can't be read.
    pub warnings: Vec<String>,
}

/// A file that may be an input.
struct Listed {
    path: PathBuf,
    /// Its path without links, by which a file that is reached twice is known.
    canonical: PathBuf,
}

/// A file, and what the formats say about it.
struct Examined {
    file: Listed,
    format: Result<Option<usize>>,
}

/// The first of `formats` is our own capture. The order of `paths` doesn't matter.
pub fn find(paths: &[PathBuf], formats: &[Format]) -> Result<Found> {
    let mut paths = Vec::from_iter(paths);
    paths.sort();
    let examined: Vec<_> = paths.par_iter().map(|path| examine_argument(path, formats)).collect();
    let mut all = Vec::new();
    for files in examined {
        all.extend(files?);
    }
    all.par_sort_by(|a, b| a.file.path.cmp(&b.file.path));

    let mut found = Found { files: vec![Vec::new(); formats.len()], warnings: Vec::new() };
    let mut seen = FxHashSet::default();
    for examined in all {
        if matches!(examined.format, Ok(None)) || seen.contains(&examined.file.canonical) {
            continue;
        }
        found.warnings.extend(examined.warning());
        seen.insert(examined.file.canonical);
        if let Ok(Some(format)) = examined.format {
            found.files[format].push(examined.file.path);
        }
    }
    Ok(found)
}

/// The index of the first format that recognises the file.
pub fn format_of(path: &Path, formats: &[Format]) -> Result<Option<usize>> {
    let candidate = Candidate::new(path);
    for (index, format) in formats.iter().enumerate() {
        if (format.recognises)(&candidate).with_context(|| cant_read(path))? {
            return Ok(Some(index));
        }
    }
    Ok(None)
}

fn cant_read(path: &Path) -> String {
    format!("can't read {}", path.display())
}

fn canonical(path: &Path) -> PathBuf {
    fs::canonicalize(path).unwrap_or_else(|_| path.to_owned())
}

/// The names of all formats but our own, as a list in a sentence.
fn other_formats(formats: &[Format]) -> String {
    let names = Vec::from_iter(formats.iter().skip(1).map(|format| format.name));
    match names.split_last() {
        Some((last, others)) if !others.is_empty() => format!("{} or {last}", others.join(", ")),
        _ => names.concat(),
    }
}

/// Fails unless there is an input among the files that it returns.
fn examine_argument(path: &Path, formats: &[Format]) -> Result<Vec<Examined>> {
    let metadata = fs::metadata(path).with_context(|| cant_read(path))?;
    if metadata.is_dir() {
        return examine_folder(path, formats);
    }
    if !metadata.is_file() {
        bail!("{} is neither a file nor a folder", path.display());
    }
    match format_of(path, formats) {
        format @ Ok(Some(_)) => {
            Ok(vec![Examined { file: Listed { path: path.to_owned(), canonical: canonical(path) }, format }])
        }
        Err(error) if !error.is::<Unusable>() => Err(error),
        _ => {
            let cause = if metadata.len() == 0 { ": it is empty" } else { "" };
            bail!("{} is not {}, nor {}{cause}", path.display(), formats[0].name, other_formats(formats))
        }
    }
}

fn examine_folder(folder: &Path, formats: &[Format]) -> Result<Vec<Examined>> {
    let mut listing = Listing::default();
    listing.add_folder(folder)?;
    let examined: Vec<Examined> =
        listing.files.into_par_iter().map(|file| Examined { format: format_of(&file.path, formats), file }).collect();
    if !examined.iter().any(|file| matches!(file.format, Ok(Some(_)))) {
        let warnings = String::from_iter(examined.iter().filter_map(Examined::warning).map(|text| format!("\n{text}")));
        bail!(
            "{} holds no capture, nor {}. `cclscope run -o DIR -- CMD` writes a capture, once the job makes a communicator.{warnings}",
            folder.display(),
            other_formats(formats),
        );
    }
    Ok(examined)
}

impl Examined {
    /// Why it is left out, if it can't be read.
    fn warning(&self) -> Option<String> {
        let error = self.format.as_ref().err()?;
        // The size cap of a running job deletes files at any time.
        if !self.file.path.exists() {
            return None;
        }
        Some(match error.downcast_ref::<Unusable>() {
            Some(cause) => format!("{}: left out, since {cause}", self.file.path.display()),
            None => format!("{error:#}, so it is left out"),
        })
    }
}

/// The files in a folder and in all folders below it.
#[derive(Default)]
struct Listing {
    files: Vec<Listed>,
    /// Links may lead to the same folder twice, or in a circle.
    visited: FxHashSet<PathBuf>,
}

impl Listing {
    fn add_folder(&mut self, folder: &Path) -> Result<()> {
        let canonical_folder = canonical(folder);
        if !self.visited.insert(canonical_folder.clone()) {
            return Ok(());
        }
        let entries = fs::read_dir(folder).and_then(|entries| entries.collect::<io::Result<Vec<_>>>());
        let mut entries = entries.with_context(|| cant_read(folder))?;
        entries.sort_by_cached_key(fs::DirEntry::file_name);
        for entry in entries {
            let path = entry.path();
            // A plain file's type comes with the listing, which saves a file server two requests.
            if entry.file_type().is_ok_and(|file_type| file_type.is_file()) {
                self.files.push(Listed { path, canonical: canonical_folder.join(entry.file_name()) });
            } else if path.is_dir() {
                self.add_folder(&path)?;
            } else if path.is_file() {
                self.files.push(Listed { canonical: canonical(&path), path });
            }
        }
        Ok(())
    }
}
