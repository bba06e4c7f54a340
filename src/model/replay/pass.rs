//! Several processes' chunks in order of time, so that a sink need keep little to match ranks up.

use super::{Output, Replay, Tally};
use crate::model::{Progress, Sink, Time};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;

pub struct Pass<'a> {
    replays: Vec<Replay<'a>>,
    /// When each one's next chunk ends.
    queue: BinaryHeap<Reverse<(Time, usize)>>,
    output: Output<'a>,
}

impl<'a> Pass<'a> {
    pub fn new(replays: Vec<Replay<'a>>, sink: &'a mut dyn Sink) -> Pass<'a> {
        let queue = replays.iter().zip(0..).filter_map(|(replay, index)| Some(Reverse((replay.next_time()?, index))));
        Pass { queue: queue.collect(), replays, output: Output::new(sink) }
    }

    pub fn next_time(&self) -> Option<Time> {
        self.queue.peek().map(|Reverse((time, _))| *time)
    }

    /// Stops at that time, or once it has read so many bytes. Returns how many it has.
    pub fn advance(&mut self, until: Time, enough: u64) -> u64 {
        let mut bytes = 0;
        while bytes < enough
            && self.next_time().is_some_and(|time| time <= until)
            && let Some(Reverse((_, index))) = self.queue.pop()
        {
            bytes += self.replays[index].step(&mut self.output);
            self.queue.extend(self.replays[index].next_time().map(|time| Reverse((time, index))));
        }
        bytes
    }

    pub fn checkpoint(&mut self) -> io::Result<()> {
        self.output.sink.checkpoint()
    }

    pub fn finish(mut self) -> io::Result<Tally> {
        for replay in self.replays {
            replay.finish(&mut self.output);
            self.output.sink.checkpoint()?;
        }
        Ok(self.output.tally)
    }

    pub fn run(mut self, progress: Progress) -> io::Result<Tally> {
        while let Some(time) = self.next_time() {
            progress(self.advance(time, 1));
            self.checkpoint()?;
        }
        self.finish()
    }
}
