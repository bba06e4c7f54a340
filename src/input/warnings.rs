//! A reader's warnings, without repeats, and the words for files that can't be read.

use rustc_hash::FxHashSet;
use std::fmt;
use std::path::Path;

/// An error names so many files, and counts the others.
const MOST_CAUSES: usize = 5;
const LEFT_OUT: &str = ", so it is left out";

pub fn cant_read(path: &Path) -> String {
    format!("can't read {}", path.display())
}

/// The warning for a file that can't be read. `cause` names the file.
pub fn left_out(cause: &str) -> String {
    format!("{cause}{LEFT_OUT}")
}

/// The inverse of `left_out`. Any other warning stays as it is.
pub fn cause_in(warning: &str) -> String {
    warning.strip_suffix(LEFT_OUT).unwrap_or(warning).to_owned()
}

/// The error of an input of which nothing can be read. Each cause names its file. It comes before the input has
/// streamed anything, and is only a warning if the job has another input.
#[derive(Debug)]
pub struct Unreadable(pub Vec<String>);

impl fmt::Display for Unreadable {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (named, others) = self.0.split_at(self.0.len().min(MOST_CAUSES));
        formatter.write_str(&named.join("; "))?;
        if !others.is_empty() {
            write!(formatter, "; and {} more files", others.len())?;
        }
        Ok(())
    }
}

impl std::error::Error for Unreadable {}

#[derive(Clone, Default)]
pub struct Warnings {
    in_order: Vec<String>,
    known: FxHashSet<String>,
}

impl Warnings {
    pub fn add(&mut self, text: impl Into<String>) {
        let text = text.into();
        if self.known.insert(text.clone()) {
            self.in_order.push(text);
        }
    }

    pub fn into_vec(self) -> Vec<String> {
        self.in_order
    }
}
