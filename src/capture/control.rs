//! The file in a capture's folder through which `cclscope start` and `cclscope stop` reach a running job,
//! and what the command and the runtime must agree on about the job's variables.

pub const FILE_NAME: &str = "cclscope.control";
/// Set by `cclscope run`, and part of the names of its job's files.
pub const RUN_VARIABLE: &str = "CCLSCOPE_RUN";
/// `cclscope run` also sets each `CCLSCOPE_*` variable with this in front, for launchers that pass on only NCCL's.
pub const FORWARDED_PREFIX: &str = "NCCL_";
/// The first release of NCCL that takes a list in `NCCL_PROFILER_PLUGIN`, as `ncclGetVersion` gives it.
const FIRST_WITH_PLUGIN_LIST: i32 = 23206;

/// Whether this release of NCCL loads our profiler plugin beside the user's. It loads two at most, and "none" turns
/// them all off.
pub fn plugin_list_has_room(version: i32, theirs: &str) -> bool {
    version >= FIRST_WITH_PLUGIN_LIST && !theirs.contains(',') && !theirs.trim().eq_ignore_ascii_case("none")
}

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
