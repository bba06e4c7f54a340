//! Keeps our queries of HIP events from harming the job.
//!
//! From ROCm 6.3, `hipEventQuery` looks at the stream on which the event was recorded. If that stream has since begun a
//! capture, the query invalidates the capture, and if it was destroyed, the query reads freed memory. So the runtime
//! stands in for the functions that begin a capture or destroy a stream, and they take turns with the queries.

use super::hip;
use crate::Result;
use crate::base::os;
use std::sync::{Mutex, MutexGuard};

#[derive(Default)]
pub struct HipGuard {
    /// The streams on which a capture began, and may still be going on.
    capturing: Mutex<Vec<usize>>,
}

/// No capture begins while this is held.
pub struct QueryTurn<'a> {
    _lock: MutexGuard<'a, Vec<usize>>,
}

impl HipGuard {
    /// None during a capture, which any stream may join at any moment.
    pub fn hold(&self) -> Option<QueryTurn<'_>> {
        let mut capturing = os::lock(&self.capturing);
        capturing.retain(|&stream| hip::is_capturing(stream) == Ok(true));
        capturing.is_empty().then_some(QueryTurn { _lock: capturing })
    }

    /// Runs HIP's own function, which begins a capture on the stream, between two turns of queries.
    pub fn begin_capture(&self, stream: usize, real: impl FnOnce() -> i32) -> i32 {
        let mut capturing = os::lock(&self.capturing);
        let status = real();
        if status == 0 && !capturing.contains(&stream) {
            capturing.push(stream);
        }
        status
    }
}

impl QueryTurn<'_> {
    /// Whether the stream's events may be queried now, or an error if they never may. It also covers a job whose calls
    /// don't come through our stand-ins, except for the moment between this check and the query.
    pub fn may_query(&self, stream: usize) -> Result<bool> {
        hip::is_capturing(stream).map(|is_capturing| !is_capturing)
    }
}
