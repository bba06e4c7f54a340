//! Decides when the capture says which stream a thread's calls are on. Saying it for each call would take a tenth
//! more disk.

use cclscope_capture::HostNanos;
use cclscope_capture::streams::{GpuStream, StreamEvent};
use rustc_hash::FxHashMap;

/// A reader may start anywhere, and lacks the streams for so long at most.
const REPEAT_NANOS: i64 = 1_000_000_000;

/// What the capture has lately said about one thread.
#[derive(Default)]
pub struct CallStreams {
    by_comm: FxHashMap<u32, Option<GpuStream>>,
    /// When `by_comm` was last emptied. None until one of the thread's calls has had a stream.
    since: Option<HostNanos>,
}

impl CallStreams {
    /// The event that must come before a call, if any.
    pub fn before_call(&mut self, time: HostNanos, comm: u32, stream: Option<GpuStream>) -> Option<StreamEvent> {
        if stream.is_none() && self.since.is_none() {
            return None;
        }
        if self.since.is_none_or(|since| time.0 - since.0 > REPEAT_NANOS) {
            self.by_comm.clear();
            self.since = Some(time);
        }
        (self.by_comm.insert(comm, stream) != Some(stream)).then_some(StreamEvent::CallsOn { comm, stream })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_is_said_when_it_changes_and_again_after_a_second() {
        let mut streams = CallStreams::default();
        let mut is_said = |millis: i64, comm, handle: Option<u64>| {
            let stream = handle.map(|handle| GpuStream { ordinal: 0, handle });
            streams.before_call(HostNanos(millis * 1_000_000), comm, stream).is_some()
        };
        assert!(!is_said(0, 1, None));
        assert!(is_said(1, 1, Some(7)));
        assert!(is_said(2, 2, Some(8)));
        assert!(!is_said(3, 1, Some(7)));
        assert!(is_said(4, 1, Some(8)));
        assert!(!is_said(1000, 1, Some(8)));
        assert!(is_said(1002, 1, Some(8)));
        assert!(is_said(3000, 1, None));
        assert!(!is_said(3001, 1, None));
    }
}
