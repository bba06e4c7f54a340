//! The virtual GPU itself: other tests rely on it to refuse what CUDA refuses.

use crate::harness::{Backend, Job, program, succeed};

/// The codes are those of CUDA's manual: 400 is an invalid handle, 600 not ready, 900 a call that a capture forbids,
/// 901 an invalidated capture, and 907 an event of a capture.
#[test]
fn events_follow_the_rules_of_cuda() {
    let ran = succeed(Job::new().command(Backend::Cuda, None).arg(program("events.cc", Backend::Cuda)));
    let expected = [
        "query before and after the work: 600 0",
        "elapsed time of timing events: 0",
        "elapsed time of plain events: 400",
        "record on another device: 400",
        "query of a captured event, end of the capture: 907 901",
        "global capture, query by a global thread: 900 901",
        "global capture, query by a relaxed thread: 0 0",
        "thread-local capture, query by a global thread: 0 0",
    ];
    assert_eq!(ran.stdout.lines().collect::<Vec<_>>(), expected);
}
