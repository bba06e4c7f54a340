//! Before version 5 of the ABI, a task has no link to its call. So the calls that the interposers have made wait here,
//! and each task is matched with one of them.

use super::handle::Wish;
use cclscope_capture::{Call, CommRank, Op};
use std::collections::VecDeque;

/// Calls that the library never reports would pile up.
const MOST_WAITING: usize = 1 << 14;

/// A call that the interposers are making.
#[derive(Clone, Copy)]
pub struct Expected {
    pub call: Call,
    pub wish: Wish,
    /// What it reads, and what it writes.
    pub buffers: [usize; 2],
}

/// What a task and its call have in common.
#[derive(Clone, Copy, PartialEq)]
pub struct Signature {
    pub op: Op,
    pub bytes: u64,
    pub peer: Option<CommRank>,
    pub buffers: [usize; 2],
}

struct Waiting {
    expected: Expected,
    launch: u32,
}

impl Waiting {
    fn signature(&self) -> Signature {
        let Expected { call, buffers, .. } = self.expected;
        Signature { op: call.op, bytes: call.bytes, peer: call.peer, buffers }
    }
}

#[derive(Default)]
pub struct Expectations {
    waiting: VecDeque<Waiting>,
    latest_launch: u32,
    /// The key of the thread that makes the latest launch.
    launcher: usize,
}

impl Expectations {
    pub fn add(&mut self, expected: Expected, launch: u32, thread: usize) {
        self.latest_launch = launch;
        self.launcher = thread;
        let Expected { call, wish, .. } = expected;
        // A task tells nothing more about a send or a receive, and a group may have thousands.
        if wish.recorded && (!call.op.is_p2p() || wish.channels || wish.net) {
            if self.waiting.len() >= MOST_WAITING {
                self.waiting.pop_front();
            }
            self.waiting.push_back(Waiting { expected, launch });
        }
    }

    /// The library has refused the latest call.
    pub fn withdraw(&mut self, call: &Call) {
        self.waiting.pop_back_if(|last| last.expected.call == *call);
    }

    /// The call of a task that `thread` reports. Tasks come in order of their launches, but sorted within a launch.
    pub fn take(&mut self, task: Signature, thread: usize) -> Option<Expected> {
        // On the launching thread the task is of the latest launch. On another it may also be a graph's replay.
        let launch = (thread == self.launcher).then_some(self.latest_launch);
        let fits =
            |waiting: &Waiting| waiting.signature() == task && launch.is_none_or(|launch| launch == waiting.launch);
        let plain = self.waiting.iter().position(|waiting| fits(waiting) && !waiting.expected.wish.captured);
        let found = self.waiting.remove(plain.or_else(|| self.waiting.iter().position(fits))?)?;
        // A graph runs at any time. Otherwise earlier launches are over.
        if plain.is_some() {
            while self.waiting.pop_front_if(|earlier| earlier.launch != found.launch).is_some() {}
        }
        Some(found.expected)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAUNCHER: usize = 1;
    const OTHER_THREAD: usize = 2;

    fn add(expectations: &mut Expectations, seq: u64, bytes: u64, launch: u32, captured: bool) {
        let call = Call { comm: 1, op: Op(0), datatype: 0, seq, bytes, peer: None };
        let wish = Wish { recorded: true, captured, ..Wish::default() };
        expectations.add(Expected { call, wish, buffers: [0, 0] }, launch, LAUNCHER);
    }

    fn take(expectations: &mut Expectations, bytes: u64, thread: usize) -> Option<u64> {
        expectations
            .take(Signature { op: Op(0), bytes, peer: None, buffers: [0, 0] }, thread)
            .map(|found| found.call.seq)
    }

    #[test]
    fn the_launchers_tasks_are_of_the_latest_launch_in_any_order() {
        let mut expectations = Expectations::default();
        add(&mut expectations, 0, 8, 0, false);
        add(&mut expectations, 1, 8, 1, false);
        add(&mut expectations, 2, 16, 1, false);
        assert_eq!([16, 8].map(|bytes| take(&mut expectations, bytes, LAUNCHER)), [Some(2), Some(1)]);
        assert_eq!(take(&mut expectations, 8, OTHER_THREAD), None);
    }

    #[test]
    fn a_replay_leaves_earlier_launches_waiting() {
        let mut expectations = Expectations::default();
        add(&mut expectations, 0, 8, 0, false);
        add(&mut expectations, 1, 16, 1, true);
        assert_eq!([16, 8].map(|bytes| take(&mut expectations, bytes, OTHER_THREAD)), [Some(1), Some(0)]);
    }
}
