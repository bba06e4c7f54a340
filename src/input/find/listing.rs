//! Lists the files in a folder and in all folders below it.

use crate::input::warnings::{cant_read, left_out};
use anyhow::{Context, Result};
use rustc_hash::FxHashSet;
use std::ffi::OsStr;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

/// A file that may be an input.
pub struct Listed {
    pub path: PathBuf,
    /// Its path without links, by which a file that is reached twice is known.
    pub canonical: PathBuf,
}

#[derive(Default)]
pub struct Listing {
    pub files: Vec<Listed>,
    /// About what can't be listed or is no file.
    pub warnings: Vec<String>,
    /// Links may lead to the same folder twice, or in a circle.
    visited: FxHashSet<PathBuf>,
}

pub fn canonical(path: &Path) -> PathBuf {
    fs::canonicalize(path).unwrap_or_else(|_| path.to_owned())
}

/// Our own control file, and what macOS puts beside the user's files, need no mention.
fn is_bookkeeping(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    name.starts_with("._")
        || name.starts_with(cclscope_capture::control::FILE_NAME)
        || ["__MACOSX", ".DS_Store"].contains(&&*name)
}

impl Listing {
    pub fn of(folder: &Path) -> Result<Listing> {
        let mut listing = Listing::default();
        listing.add_folder(folder)?;
        Ok(listing)
    }

    fn add_folder(&mut self, folder: &Path) -> Result<()> {
        let canonical_folder = canonical(folder);
        if !self.visited.insert(canonical_folder.clone()) {
            return Ok(());
        }
        let entries = fs::read_dir(folder).and_then(|entries| entries.collect::<io::Result<Vec<_>>>());
        let mut entries = entries.with_context(|| cant_read(folder))?;
        entries.retain(|entry| !is_bookkeeping(&entry.file_name()));
        entries.sort_by_cached_key(fs::DirEntry::file_name);
        for entry in entries {
            let path = entry.path();
            // A plain file's type comes with the listing, which saves a file server two requests.
            if entry.file_type().is_ok_and(|file_type| file_type.is_file()) {
                self.files.push(Listed { path, canonical: canonical_folder.join(entry.file_name()) });
            } else if path.is_file() {
                self.files.push(Listed { canonical: canonical(&path), path });
            } else if !path.is_dir() {
                self.warnings
                    .push(format!("{}: left out, since it is a broken link or a special file", path.display()));
            } else if let Err(error) = self.add_folder(&path) {
                self.warnings.push(left_out(&format!("{error:#}")));
            }
        }
        Ok(())
    }
}
