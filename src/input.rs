//! Finds the captures and other tools' files among the files and folders that the user names.

use crate::import::{self, Format};
use anyhow::{Context, Result, bail, ensure};
use cclscope_capture::EXTENSION;
use cclscope_capture::read::{Reader, Stream};
use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

#[derive(Default)]
struct Search {
    reader: Reader,
    /// Links may lead to the same place twice, or in a circle.
    visited: HashSet<PathBuf>,
    foreign: Vec<(Format, PathBuf)>,
    warnings: Vec<String>,
    /// Only so much of each stream's end is needed.
    last: Option<Duration>,
}

pub struct Found {
    pub streams: Vec<Stream>,
    pub foreign: Vec<(Format, PathBuf)>,
    /// About what can't be read.
    pub warnings: Vec<String>,
}

pub fn find(inputs: &[PathBuf]) -> Result<Found> {
    find_recent(inputs, None)
}

/// With `last`, a folder's older segments of each stream are left out, as long as the others hold so much time.
pub fn find_recent(inputs: &[PathBuf], last: Option<Duration>) -> Result<Found> {
    let mut search = Search { last, ..Search::default() };
    for input in inputs {
        let metadata = fs::metadata(input).with_context(|| format!("can't read {}", input.display()))?;
        if metadata.is_file() {
            let is_foreign = !looks_like_capture(input) && search.foreign(input)?;
            ensure!(
                is_foreign || search.file(input)?,
                "{} is not a cclscope capture, nor {}{}",
                input.display(),
                import::KNOWN,
                if metadata.len() == 0 { ": it is empty" } else { "" }
            );
        } else if !metadata.is_dir() {
            bail!("{} is neither a file nor a folder", input.display());
        } else if !search.folder(input)? {
            bail!(
                "{} holds no capture, nor {}. `cclscope run -o DIR -- CMD` writes a capture, once the job makes a communicator.{}",
                input.display(),
                import::KNOWN,
                search.warnings.iter().map(|warning| format!("\n{warning}")).collect::<String>()
            );
        }
    }
    let (streams, mut damage) = search.reader.finish();
    damage.append(&mut search.warnings);
    Ok(Found { streams, foreign: search.foreign, warnings: damage })
}

impl Search {
    fn is_new(&mut self, path: &Path) -> bool {
        self.visited.insert(fs::canonicalize(path).unwrap_or_else(|_| path.to_owned()))
    }

    /// These three return whether there is any input in it.
    fn foreign(&mut self, path: &Path) -> Result<bool> {
        let format = import::detect(path).with_context(|| format!("can't read {}", path.display()))?;
        if let Some(format) = format.filter(|_| self.is_new(path)) {
            self.foreign.push((format, path.to_owned()));
        }
        Ok(format.is_some())
    }

    fn file(&mut self, path: &Path) -> Result<bool> {
        Ok(!self.is_new(path) || self.reader.add(path).with_context(|| format!("can't read {}", path.display()))?)
    }

    fn folder(&mut self, path: &Path) -> Result<bool> {
        if !self.is_new(path) {
            return Ok(true);
        }
        let entries = fs::read_dir(path)
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>, _>>());
        let mut entries = entries.with_context(|| format!("can't read {}", path.display()))?;
        entries.sort();
        let mut any = false;
        for entry in entries {
            if entry.is_dir() {
                any |= !self.visited.contains(&fs::canonicalize(&entry).unwrap_or_default()) && self.folder(&entry)?;
            } else if self.last.and_then(|last| is_older_than(&entry, last)) == Some(true) {
                any = true;
            } else if entry.is_file() && looks_like_capture(&entry) {
                match self.file(&entry) {
                    Ok(true) => any = true,
                    Ok(false) => {
                        self.warnings.push(format!("{}: left out, since it has no whole chunk", entry.display()))
                    }
                    // The size cap of a running job has deleted it.
                    Err(_) if !entry.exists() => {}
                    Err(error) => return Err(error),
                }
            } else if entry.is_file() {
                match self.foreign(&entry) {
                    Ok(is_input) => any |= is_input,
                    Err(_) if !entry.exists() => {}
                    Err(error) => self.warnings.push(format!("{error:#}, so it is left out")),
                }
            }
        }
        Ok(any)
    }
}

/// Whether the segment after the next one alone took longer than `last` to write. None if there is no such segment.
fn is_older_than(segment: &Path, last: Duration) -> Option<bool> {
    let (stem, number) = segment.file_name()?.to_str()?.strip_suffix(EXTENSION)?.strip_suffix('.')?.rsplit_once('.')?;
    let number: u32 = number.parse().ok()?;
    let last_written = |later: u64| {
        let name = format!("{stem}.{:04}.{EXTENSION}", u64::from(number) + later);
        fs::metadata(segment.with_file_name(name)).and_then(|metadata| metadata.modified()).ok()
    };
    Some(last_written(2)?.duration_since(last_written(1)?).ok()? > last)
}

/// By its name, in case its start is damaged, or by its start, in case it was renamed.
fn looks_like_capture(path: &Path) -> bool {
    let mut start = [0; cclscope_capture::Header::SIZE];
    path.extension().is_some_and(|extension| extension == EXTENSION)
        || File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && cclscope_capture::Header::decode(&start).is_some()
}
