//! What holds for every input, whatever its format: its messages name files as the user knows them, and it fails the
//! job only if no other input can be read either.

use super::format::{Description, Input};
use super::scratch::Scratch;
use super::warnings::{Unreadable, left_out};
use crate::model::{Progress, Sink, Summary};
use anyhow::{Error, Result, anyhow};
use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};

struct GuardedInput {
    input: Box<dyn Input>,
    /// Its place among the job's inputs.
    index: usize,
    shared: Arc<SharedByInputs>,
}

struct SharedByInputs {
    scratch: Arc<Scratch>,
    input_count: usize,
    /// Why each input that has failed can't be read, by its index.
    failures: Mutex<BTreeMap<usize, Vec<String>>>,
}

pub fn guard(inputs: Vec<Box<dyn Input>>, scratch: Arc<Scratch>) -> Vec<Box<dyn Input>> {
    let shared = Arc::new(SharedByInputs { scratch, input_count: inputs.len(), failures: Mutex::default() });
    let mut guarded: Vec<Box<dyn Input>> = Vec::new();
    for (index, input) in inputs.into_iter().enumerate() {
        guarded.push(Box::new(GuardedInput { input, index, shared: shared.clone() }));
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
}

impl Input for GuardedInput {
    fn describe(&self) -> &Description {
        self.input.describe()
    }

    fn stream(&self, sinks: &mut [&mut dyn Sink], progress: Progress) -> Result<Summary> {
        let scratch = &self.shared.scratch;
        let outcome = self.input.stream(sinks, progress).or_else(|error| self.tolerate(error));
        let mut summary = outcome.map_err(|error| translate_error(error, scratch))?;
        for text in summary.warnings.iter_mut().chain(&mut summary.notes) {
            *text = scratch.translate(text);
        }
        Ok(summary)
    }
}

/// A sink's failure stays the `io::Error` that it was.
pub fn translate_error(error: Error, scratch: &Scratch) -> Error {
    let is_of_sink = error.chain().next().is_some_and(|outermost| outermost.is::<io::Error>());
    if is_of_sink { error } else { anyhow!(scratch.translate(&format!("{error:#}"))) }
}
