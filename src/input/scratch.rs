//! The temporary folder into which archives are unpacked, and the names by which users know the files in it.
//!
//! Each folder that has packed files gets a numbered mirror in the scratch folder. What is unpacked keeps the packed
//! file's name there, so `jobs/a.tgz` becomes `SCRATCH/0/a.tgz/`, and only `SCRATCH/0` has to be replaced in a message.

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use tempfile::TempDir;

/// For each mirror of any scratch folder, the folder as the user knows it.
static MIRRORED: Mutex<BTreeMap<PathBuf, PathBuf>> = Mutex::new(BTreeMap::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The path as the user knows it, such as `jobs/a.tgz/rank0.json`. A reader needs this only for a path that it puts
/// into a table: its warnings, notes and errors are translated for it.
pub fn shown(path: &Path) -> PathBuf {
    let mirrored = lock(&MIRRORED);
    for mirror in path.ancestors() {
        if let Some(folder) = mirrored.get(mirror)
            && let Ok(rest) = path.strip_prefix(mirror)
        {
            return folder.join(rest);
        }
    }
    path.to_owned()
}

/// The folder is made when it is first needed, and removed when this is dropped.
#[derive(Default)]
pub struct Scratch {
    folder: Mutex<Option<ScratchFolder>>,
}

struct ScratchFolder {
    root: TempDir,
    /// By the folder on the disk that they mirror.
    mirrors: FxHashMap<PathBuf, PathBuf>,
    /// Removes the folder if this process is killed or runs out of memory.
    cleaner: Option<Child>,
}

impl Scratch {
    /// Where to put what a file holds, as a file or as a folder.
    pub fn place_for(&self, packed: &Path) -> Result<PathBuf> {
        let mut guard = lock(&self.folder);
        let folder = match &mut *guard {
            Some(folder) => folder,
            none => none.insert(ScratchFolder::new()?),
        };
        let mirror = folder.mirror_of(packed.parent().unwrap_or(Path::new("")))?;
        Ok(mirror.join(packed.file_name().unwrap_or_default()))
    }

    /// The same text, with each path in the scratch folder as the user knows it.
    pub fn translate(&self, text: &str) -> String {
        let guard = lock(&self.folder);
        let Some(folder) = &*guard else { return text.to_owned() };
        let root = format!("{}/", folder.root.path().display());
        let mut pieces = text.split(&root);
        let mut translated = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let rest = piece.trim_start_matches(|c: char| c.is_ascii_digit());
            let number = &piece[..piece.len() - rest.len()];
            // The folder comes with a slash at its end, unless it is the current folder.
            translated += &shown(&folder.root.path().join(number)).to_string_lossy();
            translated += rest.strip_prefix('/').unwrap_or(rest);
        }
        translated
    }

    /// Removes the folder now. Its files can't be opened any more.
    pub fn remove(&self) {
        lock(&self.folder).take();
    }
}

impl ScratchFolder {
    fn new() -> Result<ScratchFolder> {
        let root = tempfile::Builder::new().prefix("cclscope-").tempdir().with_context(|| {
            format!("there is no room to unpack it in {}: set TMPDIR to another folder", std::env::temp_dir().display())
        })?;
        let cleaner = start_cleaner(root.path());
        Ok(ScratchFolder { root, mirrors: FxHashMap::default(), cleaner })
    }

    fn mirror_of(&mut self, folder: &Path) -> Result<PathBuf> {
        if let Some(mirror) = self.mirrors.get(folder) {
            return Ok(mirror.clone());
        }
        let mirror = self.root.path().join(self.mirrors.len().to_string());
        fs::create_dir(&mirror)?;
        let known_as = shown(folder);
        lock(&MIRRORED).insert(mirror.clone(), known_as);
        self.mirrors.insert(folder.to_owned(), mirror.clone());
        Ok(mirror)
    }
}

/// The cleaner waits for the end of its standard input, which comes when this process ends in any way. It has a process
/// group of its own, so that Ctrl-C doesn't reach it.
fn start_cleaner(folder: &Path) -> Option<Child> {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", r#"read -r line; command -p rm -rf -- "$0""#]).arg(folder);
    command.stdin(Stdio::piped()).stderr(Stdio::null()).process_group(0).spawn().ok()
}

impl Drop for ScratchFolder {
    fn drop(&mut self) {
        lock(&MIRRORED).retain(|mirror, _| !mirror.starts_with(self.root.path()));
        let _ = fs::remove_dir_all(self.root.path());
        if let Some(cleaner) = &mut self.cleaner {
            let _ = cleaner.kill();
            let _ = cleaner.wait();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_of_a_nested_archive_is_named_through_both_archives() {
        let scratch = Scratch::default();
        let outer = scratch.place_for(Path::new("jobs/a.tgz")).unwrap();
        let member = scratch.place_for(&outer.join("logs/b.zip")).unwrap().join("rank0.json");
        let here = scratch.place_for(Path::new("c.ccls.gz")).unwrap();
        assert_eq!(shown(&member), Path::new("jobs/a.tgz/logs/b.zip/rank0.json"));
        let message = format!("{}: it copies {}.", member.display(), here.display());
        assert_eq!(scratch.translate(&message), "jobs/a.tgz/logs/b.zip/rank0.json: it copies c.ccls.gz.");
        drop(scratch);
        assert!(!here.parent().unwrap().exists());
    }
}
