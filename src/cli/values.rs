//! Parsers of the values that several commands' flags take.

use crate::analysis::waits::Which;
use crate::model::Nanos;
use cclscope_capture::Numbers;

pub fn not_negative(text: &str) -> Result<f64, &'static str> {
    let number = text.trim_end_matches('%').parse().ok();
    number.filter(|number: &f64| number.is_finite() && *number >= 0.0).ok_or("it must be a number, 0 or more")
}

pub fn seconds(text: &str) -> Result<Nanos, &'static str> {
    not_negative(text).map(|seconds| (seconds * 1e9) as Nanos)
}

pub fn numbers(text: &str) -> Result<Numbers, &'static str> {
    Numbers::parse(text).ok_or("it must be a list such as 0,4-7")
}

/// The exit status for a regression, or for a finding where the user asked to fail on one. It differs from those of a
/// failure and of bad usage.
pub const WORSE: u8 = 3;

/// Such as `5` or `comm2:5`.
pub fn collective(text: &str) -> Result<Which, &'static str> {
    let (comm, seq) = text.rsplit_once(':').map_or((None, text), |(comm, seq)| (Some(comm.to_owned()), seq));
    Ok(Which { comm, seq: seq.parse().map_err(|_| "give a collective's number, as in 5 or comm2:5")? })
}
