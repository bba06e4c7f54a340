//! The file in a capture's folder through which `cclscope start` and `cclscope stop` reach a running job.

pub const FILE_NAME: &str = "cclscope.control";
/// Set by `cclscope run`, and part of the names of its job's files.
pub const RUN_VARIABLE: &str = "CCLSCOPE_RUN";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Order {
    pub record: bool,
    /// When it was given, in nanoseconds since 1970. A job that starts later ignores it.
    pub given: i64,
}

impl Order {
    pub fn encode(self) -> String {
        format!("{} {}\n", if self.record { "start" } else { "stop" }, self.given)
    }

    pub fn decode(text: &str) -> Option<Order> {
        let (verb, given) = text.trim().split_once(' ')?;
        let record = [("start", true), ("stop", false)].into_iter().find(|(word, _)| *word == verb)?.1;
        Some(Order { record, given: given.parse().ok()? })
    }
}
