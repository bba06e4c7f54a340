//! Chooses one of the runs in a tree, and says which others there are.

use anyhow::{Result, ensure};
use rustc_hash::FxHashSet;
use std::path::{Path, PathBuf};

/// The runs that one format has.
pub struct RunList {
    /// Each run's files as the user knows them, oldest run first.
    pub runs: Vec<Vec<PathBuf>>,
    /// Otherwise they are in the order of their paths.
    pub is_in_order_of_time: bool,
}

pub struct Choice {
    /// The index of the run to read.
    pub run: usize,
    pub warning: Option<String>,
    /// The folders that hold other runs and nothing of this one. Other tools' files in them are of those runs too.
    pub other_folders: Vec<PathBuf>,
}

impl RunList {
    /// Attempts count from 1. The default is the last.
    pub fn choose(&self, attempt: Option<usize>) -> Result<Choice> {
        let count = self.runs.len();
        let chosen = attempt.unwrap_or(count);
        ensure!((1..=count).contains(&chosen), "there is no attempt {chosen}: the input has {count}");
        let run = chosen - 1;
        if count == 1 {
            return Ok(Choice { run, warning: None, other_folders: Vec::new() });
        }
        Ok(Choice { run, warning: attempt.is_none().then(|| self.warning()), other_folders: self.other_folders(run) })
    }

    fn warning(&self) -> String {
        let count = self.runs.len();
        let names = Vec::from_iter(self.runs.iter().map(|files| name_by_first_file(files)));
        let list = Vec::from_iter((1..).zip(&names).map(|(number, name)| format!("{number} is {name}"))).join("; ");
        let which = if self.is_in_order_of_time { "the newest" } else { "the last by name" };
        format!(
            "the input has {count} attempts, and this is {which}: {}. Runs are never merged, so choose another with \
             --attempt, or name only its folder or files. {list}",
            names[count - 1]
        )
    }

    fn other_folders(&self, chosen: usize) -> Vec<PathBuf> {
        let own_files = Vec::from_iter(self.runs[chosen].iter().map(|file| absolute(file)));
        let own_folders = FxHashSet::from_iter(own_files.iter().flat_map(|file| file.ancestors()));
        let mut folders = FxHashSet::default();
        for file in self.runs.iter().flatten().map(|file| absolute(file)) {
            let foreign = file.ancestors().skip(1).take_while(|folder| !own_folders.contains(folder));
            folders.extend(foreign.last().map(Path::to_owned));
        }
        Vec::from_iter(folders)
    }
}

pub fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.to_owned())
}

/// The first file's path shows the folder.
pub fn name_by_first_file(files: &[PathBuf]) -> String {
    let first = files.iter().min().map(|file| file.to_string_lossy()).unwrap_or_default();
    match files.len() {
        0 | 1 => first.into_owned(),
        2 => format!("{first} with 1 more file"),
        count => format!("{first} with {} more files", count - 1),
    }
}
