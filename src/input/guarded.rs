//! What holds for every input, whatever its format: its messages name files as the user knows them, it fails the job
//! only if no other input can be read either, and it is left out if an earlier input is of another run.

use super::footprint::Footprint;
use super::format::{Description, Input};
use super::open::OpenedInput;
use super::runs::name_by_first_file;
use super::scratch::Scratch;
use super::warnings::{Unreadable, left_out};
use crate::model::{Progress, Sink, Summary};
use anyhow::{Error, Result, anyhow};
use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

struct GuardedInput {
    input: Box<dyn Input>,
    /// Its place among the job's inputs.
    index: usize,
    /// Its files, in words.
    name: String,
    /// The warning that leaves it out, or none. It is decided once, so that a timeline's passes agree.
    exclusion: OnceLock<Option<String>>,
    shared: Arc<SharedByInputs>,
}

struct SharedByInputs {
    scratch: Arc<Scratch>,
    input_count: usize,
    /// Why each input that has failed can't be read, by its index.
    failures: Mutex<BTreeMap<usize, Vec<String>>>,
    admitted: Mutex<Vec<AdmittedInput>>,
}

struct AdmittedInput {
    name: String,
    footprint: Footprint,
}

pub fn guard(inputs: Vec<OpenedInput>, scratch: Arc<Scratch>) -> Vec<Box<dyn Input>> {
    let input_count = inputs.len();
    let shared =
        Arc::new(SharedByInputs { scratch, input_count, failures: Mutex::default(), admitted: Mutex::default() });
    let mut guarded: Vec<Box<dyn Input>> = Vec::new();
    for (index, OpenedInput { input, files }) in inputs.into_iter().enumerate() {
        let name = name_by_first_file(&files);
        guarded.push(Box::new(GuardedInput { input, index, name, exclusion: OnceLock::new(), shared: shared.clone() }));
    }
    guarded
}

impl GuardedInput {
    fn tolerate(&self, error: Error) -> Result<Summary> {
        let Unreadable(causes) = error.downcast()?;
        let warnings = causes.iter().map(|cause| left_out(cause)).collect();
        let mut failures = self.shared.failures.lock().unwrap_or_else(PoisonError::into_inner);
        failures.insert(self.index, causes);
        if failures.len() == self.shared.input_count {
            return Err(Unreadable(failures.values().flatten().cloned().collect()).into());
        }
        Ok(Summary { warnings, ..Summary::default() })
    }

    /// Returns the warning if an earlier input keeps this one out.
    fn apply_for_admission(&self, footprint: Footprint) -> Option<String> {
        let mut admitted = self.shared.admitted.lock().unwrap_or_else(PoisonError::into_inner);
        for earlier in admitted.iter() {
            if let Some(cause) = footprint.conflict_with(&earlier.footprint) {
                return Some(format!(
                    "{}: left out, as another run than {}: {cause}. To read that run, name only its files",
                    self.name, earlier.name
                ));
            }
        }
        admitted.push(AdmittedInput { name: self.name.clone(), footprint });
        None
    }

    fn stream_if_of_run(&self, sinks: &mut [&mut dyn Sink], progress: Progress) -> Result<Summary> {
        // Beside another input, a log adds no times, and finds that input's processes itself.
        if self.shared.input_count == 1 || self.describe().shows.comm_setup {
            return self.input.stream(sinks, progress);
        }
        let admit = |footprint| self.exclusion.get_or_init(|| self.apply_for_admission(footprint)).is_none();
        let mut summary = self.input.stream_if(&admit, sinks, progress)?;
        summary.warnings.extend(self.exclusion.get().cloned().flatten());
        Ok(summary)
    }
}

impl Input for GuardedInput {
    fn describe(&self) -> &Description {
        self.input.describe()
    }

    fn stream(&self, sinks: &mut [&mut dyn Sink], progress: Progress) -> Result<Summary> {
        let scratch = &self.shared.scratch;
        let outcome = self.stream_if_of_run(sinks, progress).or_else(|error| self.tolerate(error));
        let mut summary = outcome.map_err(|error| translate_error(error, scratch))?;
        for text in summary.warnings.iter_mut().chain(&mut summary.notes) {
            *text = scratch.translate(text);
        }
        Ok(summary)
    }
}

/// A sink's failure stays the `io::Error` that it was, and so does any error that names no unpacked file.
pub fn translate_error(error: Error, scratch: &Scratch) -> Error {
    let is_of_sink = error.chain().next().is_some_and(|outermost| outermost.is::<io::Error>());
    let message = format!("{error:#}");
    let translated = scratch.translate(&message);
    if is_of_sink || translated == message { error } else { anyhow!(translated) }
}
