//! The public API's error.

use std::fmt;

/// Why an input can't be read or an output can't be written. It displays the message that the command would print.
#[derive(Debug)]
pub struct Error {
    message: String,
}

impl Error {
    pub(crate) fn new(cause: anyhow::Error) -> Error {
        Error { message: crate::export::errors::message(&cause) }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
