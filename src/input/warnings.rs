//! A reader's warnings, without repeats, and the words for files that can't be read.

use rustc_hash::FxHashSet;
use std::fmt;
use std::path::Path;

/// An error names so many files, and counts the others.
const MOST_CAUSES: usize = 5;

pub fn cant_read(path: &Path) -> String {
    format!("can't read {}", path.display())
}

/// The warning for a file that can't be read. `cause` names the file.
pub fn left_out(cause: &str) -> String {
    format!("{cause}, so it is left out")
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
