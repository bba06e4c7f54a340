//! Replays several processes' chunks in order of time, so that a sink needs to keep little to match ranks up.

use super::Replay;
use super::context::Context;
use super::output::{Output, Replayed};
use crate::input::capture::numbering::Numbering;
use crate::input::capture::recording::{Excerpt, Recording};
use crate::model::{LocalTime, Progress};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;

/// A replay's next chunk.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Due {
    /// When it was drained.
    time: LocalTime,
    replay: usize,
}

pub struct Interleaving<'a> {
    replays: Vec<Replay<'a>>,
    queue: BinaryHeap<Reverse<Due>>,
    output: Output<'a>,
}

impl<'a> Interleaving<'a> {
    pub fn new(
        recording: &'a Recording,
        numbering: &'a Numbering,
        excerpts: &[Excerpt<'a>],
        output: Output<'a>,
    ) -> Interleaving<'a> {
        let replays = Vec::with_capacity(excerpts.len());
        let mut interleaving = Interleaving { replays, queue: BinaryHeap::new(), output };
        for (replay, &Excerpt { process: index, chunks }) in excerpts.iter().enumerate() {
            let context = Context { recording, numbering, process: &recording.processes[index], index };
            interleaving.replays.push(Replay::new(context, chunks));
            interleaving.enqueue(replay);
        }
        interleaving
    }

    fn enqueue(&mut self, replay: usize) {
        if let Some(time) = self.replays[replay].next_time() {
            self.queue.push(Reverse(Due { time, replay }));
        }
    }

    /// When the next chunk was drained. None if no chunk is left.
    pub fn next_time(&self) -> Option<LocalTime> {
        self.queue.peek().map(|Reverse(due)| due.time)
    }

    /// Stops after the time `until`, or once it has read `enough` bytes. Returns how many it has read.
    pub fn advance(&mut self, until: LocalTime, enough: u64) -> u64 {
        let mut bytes = 0;
        while bytes < enough
            && self.next_time().is_some_and(|time| time <= until)
            && let Some(Reverse(due)) = self.queue.pop()
        {
            bytes += self.replays[due.replay].next_chunk(&mut self.output);
            self.enqueue(due.replay);
        }
        bytes
    }

    pub fn checkpoint(&mut self) -> io::Result<()> {
        self.output.sink.checkpoint()
    }

    /// Ends what is still open, after the last chunk.
    pub fn finish(mut self) -> io::Result<Replayed> {
        for replay in self.replays {
            replay.finish(&mut self.output);
            self.output.sink.checkpoint()?;
        }
        Ok(self.output.finish())
    }

    /// Replays everything, with a checkpoint after each chunk.
    pub fn run(mut self, progress: Progress) -> io::Result<Replayed> {
        while let Some(time) = self.next_time() {
            progress(self.advance(time, 1));
            self.checkpoint()?;
        }
        self.finish()
    }
}
