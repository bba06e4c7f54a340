//! Opens the files that were found: for each format, those of one run, without copies.

use super::find::copies::{self, Duplicate};
use super::find::{InputFile, split};
use super::format::{Format, Input, Options, Runs};
use super::runs::{RunList, absolute};
use super::warnings::{Unreadable, left_out};
use anyhow::{Result, ensure};
use rustc_hash::FxHashSet;
use std::path::{Path, PathBuf};

/// Takes the formats in turn. The first that has several runs also decides for the other tools' files in their folders.
pub struct Opener<'a> {
    options: &'a Options,
    inputs: Vec<OpenedInput>,
    /// The size of the files that it has opened.
    pub file_bytes: u64,
    /// Some format so far has had the attempt that the user asks for.
    has_attempt: bool,
    /// The folders of the runs that are not read, as absolute paths.
    other_folders: FxHashSet<PathBuf>,
    /// The files that are left out for being in those folders.
    of_other_runs: Vec<PathBuf>,
    duplicates: Vec<Duplicate>,
    unreadable: Vec<String>,
    warnings: Vec<String>,
}

pub struct OpenedInput {
    pub input: Box<dyn Input>,
    /// As the user knows them.
    pub files: Vec<PathBuf>,
}

impl Opener<'_> {
    pub fn new(options: &Options) -> Opener<'_> {
        Opener {
            options,
            inputs: Vec::new(),
            file_bytes: 0,
            has_attempt: options.attempt.is_none_or(|attempt| attempt == 1),
            other_folders: FxHashSet::default(),
            of_other_runs: Vec::new(),
            duplicates: Vec::new(),
            unreadable: Vec::new(),
            warnings: Vec::new(),
        }
    }

    pub fn add(&mut self, format: &Format, mut files: Vec<InputFile>) -> Result<()> {
        let foreign = files.extract_if(.., |file| is_within(&file.shown, &self.other_folders));
        self.of_other_runs.extend(foreign.map(|file| file.shown));
        if files.is_empty() {
            return Ok(());
        }
        self.duplicates.extend(copies::remove_incomplete(&mut files));
        copies::add_digests(&mut files);
        // Two runs may have equal files in one place, such as NPKit's clock rates, and each run needs its own.
        self.duplicates.extend(copies::remove(&mut files, |file| file.place.is_none()));
        if let Runs::ByFile { origin, .. } = format.runs {
            let runs = split::into_runs(&files, origin);
            files = self.choose_run(files, &runs)?;
            self.duplicates.extend(copies::remove(&mut files, |_| true));
        }
        self.open(format, files)
    }

    fn choose_run(&mut self, files: Vec<InputFile>, runs: &[split::Run]) -> Result<Vec<InputFile>> {
        if runs.len() == 1 {
            return Ok(files);
        }
        let list = RunList {
            runs: runs.iter().map(|run| run.files.iter().map(|&file| files[file].shown.clone()).collect()).collect(),
            is_in_order_of_time: runs.iter().any(|run| run.start != runs[0].start),
        };
        let attempt = self.options.attempt.filter(|&attempt| attempt <= runs.len() || !self.has_attempt);
        let choice = list.choose(attempt)?;
        self.has_attempt = true;
        self.warnings.extend(choice.warning);
        self.other_folders.extend(choice.other_folders);
        let chosen = &runs[choice.run].files;
        Ok(files
            .into_iter()
            .enumerate()
            .filter(|(index, _)| chosen.binary_search(index).is_ok())
            .map(|(_, file)| file)
            .collect())
    }

    fn open(&mut self, format: &Format, files: Vec<InputFile>) -> Result<()> {
        self.file_bytes +=
            files.iter().filter_map(|file| file.path.metadata().ok()).map(|file| file.len()).sum::<u64>();
        let (paths, shown) = files.into_iter().map(|file| (file.path, file.shown)).unzip();
        let earlier = Vec::from_iter(self.inputs.iter().map(|opened| opened.input.describe()));
        match (format.open)(paths, self.options, &earlier) {
            Ok(input) => {
                self.has_attempt |= input.describe().attempt.is_some();
                self.other_folders.extend(input.describe().folders_of_other_runs.iter().cloned());
                self.inputs.push(OpenedInput { input, files: shown });
            }
            Err(error) => self.unreadable.extend(error.downcast::<Unreadable>()?.0),
        }
        Ok(())
    }

    /// Returns the inputs, and adds to the warnings.
    pub fn finish(mut self, warnings: &mut Vec<String>) -> Result<Vec<OpenedInput>> {
        ensure!(!self.inputs.is_empty(), Unreadable(self.unreadable));
        ensure!(self.has_attempt, "there is no such attempt: the input has only one");
        let mut inputs = Vec::new();
        for opened in self.inputs {
            // A later format may have shown that all of this input is of another run.
            if opened.files.iter().all(|file| is_within(file, &self.other_folders)) {
                self.of_other_runs.extend(opened.files);
            } else {
                inputs.push(opened);
            }
        }
        ensure!(!inputs.is_empty(), "the runs' files can't be told apart: name the folder of one run");
        warnings.append(&mut self.warnings);
        if !self.of_other_runs.is_empty() && self.options.attempt.is_none() {
            let list = Vec::from_iter(self.of_other_runs.iter().map(|file| file.to_string_lossy())).join(", ");
            warnings.push(format!("these files are left out too, since they are in the other runs' folders: {list}"));
        }
        warnings.extend(self.unreadable.iter().map(|cause| left_out(cause)));
        warnings.extend(copies::warning(self.duplicates));
        Ok(inputs)
    }
}

fn is_within(file: &Path, folders: &FxHashSet<PathBuf>) -> bool {
    !folders.is_empty() && absolute(file).ancestors().any(|folder| folders.contains(folder))
}
