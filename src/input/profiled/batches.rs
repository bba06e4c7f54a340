//! Groups a process's calls of NCCL into batches. NCCL launches a batch's kernels before its last call returns.

use super::process::{CalledOperation, LibraryCall, LibraryFunction, OnThread};
use std::cmp::Reverse;

/// A lone operation, or those between the outermost `ncclGroupStart` and its `ncclGroupEnd`.
pub struct CallBatch {
    pub place: OnThread,
    pub operations: Vec<CalledOperation>,
}

/// Returns the batches in order of thread and time.
pub fn find(calls: &mut [LibraryCall]) -> Vec<CallBatch> {
    calls.sort_by_key(|call| (call.place.start(), Reverse(call.place.interval.end)));
    let mut batches = Vec::new();
    for of_thread in calls.chunk_by(|a, b| a.place.thread == b.place.thread) {
        add_thread(&outermost(of_thread), &mut batches);
    }
    batches
}

/// One function may call others, and NCCL's profiler plugin records a call a second time, inside its NVTX range.
fn outermost(calls: &[LibraryCall]) -> Vec<LibraryCall> {
    let mut kept: Vec<LibraryCall> = Vec::new();
    for &LibraryCall { place, function } in calls {
        let Some(outer) = kept.last_mut().filter(|outer| is_inside(place, outer.place)) else {
            kept.push(LibraryCall { place, function });
            continue;
        };
        if let (LibraryFunction::Operation(outer), LibraryFunction::Operation(inner)) = (&mut outer.function, function)
            && outer.op == inner.op
        {
            outer.complete_from(inner);
        }
    }
    kept
}

/// `inner` starts no sooner than `outer`.
fn is_inside(inner: OnThread, outer: OnThread) -> bool {
    inner.interval.start < outer.interval.end && inner.interval.end <= outer.interval.end
}

fn add_thread(calls: &[LibraryCall], batches: &mut Vec<CallBatch>) {
    let mut depth: usize = 0;
    let mut open: Option<CallBatch> = None;
    for call in calls {
        let batch = open.get_or_insert_with(|| CallBatch { place: call.place, operations: Vec::new() });
        batch.place.interval.end = call.place.interval.end;
        match call.function {
            LibraryFunction::GroupStart => depth += 1,
            // The profile may have begun inside a group.
            LibraryFunction::GroupEnd => depth = depth.saturating_sub(1),
            LibraryFunction::Operation(operation) => batch.operations.push(operation),
        }
        if depth == 0 {
            batches.extend(open.take().filter(|batch| !batch.operations.is_empty()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Interval, LocalTime, ThreadId};

    /// Each batch as its times and its operations.
    fn batches(calls: &[(&str, i64, i64)]) -> Vec<String> {
        let mut recorded = Vec::new();
        for &(name, start, end) in calls {
            let place =
                OnThread { thread: ThreadId::new(1), interval: Interval::new(LocalTime(start), LocalTime(end)) };
            recorded.push(LibraryCall { place, function: LibraryFunction::named(name).unwrap() });
        }
        let mut described = Vec::new();
        for CallBatch { place, operations } in find(&mut recorded) {
            let names = Vec::from_iter(operations.iter().map(|operation| operation.op.name()));
            described.push(format!("{}-{} {}", place.interval.start.0, place.interval.end.0, names.join(" ")));
        }
        described
    }

    #[test]
    fn nested_groups_are_one_batch() {
        let calls = [
            ("GroupEnd", 0, 1),
            ("GroupStart", 2, 3),
            ("GroupStart", 4, 5),
            ("Send", 6, 7),
            ("GroupEnd", 8, 9),
            ("Recv", 10, 11),
            ("GroupEnd", 12, 20),
            ("AllReduce", 20, 30),
        ];
        assert_eq!(batches(&calls), ["2-20 send recv", "20-30 all_reduce"]);
    }

    #[test]
    fn the_calls_inside_a_call_are_part_of_it() {
        let calls = [("GroupStart", 1, 2), ("Send", 3, 4), ("GroupEnd", 5, 9), ("AllToAll", 0, 10)];
        assert_eq!(batches(&calls), ["0-10 all_to_all"]);
    }
}
