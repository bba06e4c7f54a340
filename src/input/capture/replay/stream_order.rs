//! The stream of each call, and the waits between streams.
//!
//! One thread may record an event that another makes a stream wait for, and threads are drained one after the other. So
//! records and waits are held back until all threads have been heard, and are then matched in order of time.

use super::context::{Context, QUIET};
use super::output::Output;
use crate::model::{Interval, LocalTime, Rank, StreamId, StreamWait};
use cclscope_capture::streams::{GpuEvent, GpuStream, StreamEvent};
use rustc_hash::FxHashMap;

#[derive(PartialEq, Eq, Hash)]
struct StreamKey {
    stream: GpuStream,
    /// For the handle that stands for a different stream in each thread.
    thread: Option<u32>,
}

#[derive(Clone, Copy)]
struct NumberedStream {
    id: StreamId,
    rank: Rank,
}

#[derive(PartialEq, Eq, Hash)]
struct Caller {
    thread: u32,
    comm: u32,
}

enum Action {
    Record {
        event: GpuEvent,
        stream: NumberedStream,
    },
    Wait {
        event: GpuEvent,
        stream: NumberedStream,
    },
    /// Events were lost, and may have replaced any earlier record.
    ForgetRecords,
}

struct HeldBack {
    time: LocalTime,
    action: Action,
}

#[derive(Clone, Copy)]
struct Recorded {
    time: LocalTime,
    stream: NumberedStream,
}

pub struct StreamOrder<'a> {
    context: Context<'a>,
    /// A handle is an address, so streams are numbered in order of their first use.
    streams: FxHashMap<StreamKey, NumberedStream>,
    calls_on: FxHashMap<Caller, StreamId>,
    held_back: Vec<HeldBack>,
    /// Each event's latest record.
    records: FxHashMap<GpuEvent, Recorded>,
    last_settled: LocalTime,
}

impl<'a> StreamOrder<'a> {
    pub fn new(context: Context<'a>) -> StreamOrder<'a> {
        StreamOrder {
            context,
            streams: FxHashMap::default(),
            calls_on: FxHashMap::default(),
            held_back: Vec::new(),
            records: FxHashMap::default(),
            last_settled: context.recording.origin,
        }
    }

    pub fn event(&mut self, event: StreamEvent, thread: u32, time: LocalTime) {
        let action = match event {
            StreamEvent::CallsOn { comm, stream } => return self.set_stream(Caller { thread, comm }, stream),
            StreamEvent::Record { event, stream } => Action::Record { event, stream: self.number(stream, thread) },
            StreamEvent::Wait { event, stream } => Action::Wait { event, stream: self.number(stream, thread) },
        };
        self.held_back.push(HeldBack { time, action });
    }

    /// The stream of the call that this thread is making on this communicator, if that is known.
    pub fn stream_of_call(&self, thread: u32, comm: u32) -> Option<StreamId> {
        self.calls_on.get(&Caller { thread, comm }).copied()
    }

    /// Events from this interval are missing. No stream and no wait is better than a wrong one.
    pub fn lose(&mut self, interval: Interval<LocalTime>) {
        self.calls_on.clear();
        for time in [interval.start, interval.end] {
            self.held_back.push(HeldBack { time, action: Action::ForgetRecords });
        }
    }

    /// Matches the waits that are old enough for all threads' records to be there.
    pub fn settle(&mut self, now: LocalTime, output: &mut Output) {
        if now - self.last_settled >= QUIET {
            self.last_settled = now;
            self.match_until(now - QUIET, output);
        }
    }

    pub fn finish(&mut self, output: &mut Output) {
        self.match_until(LocalTime(i64::MAX), output);
    }

    fn set_stream(&mut self, caller: Caller, stream: Option<GpuStream>) {
        if let Some(stream) = stream {
            let id = self.number(stream, caller.thread).id;
            self.calls_on.insert(caller, id);
        } else {
            self.calls_on.remove(&caller);
        }
    }

    fn number(&mut self, stream: GpuStream, thread: u32) -> NumberedStream {
        let key = StreamKey { stream, thread: (stream.handle == GpuStream::PER_THREAD).then_some(thread) };
        let id = StreamId::new(self.streams.len() as u32);
        let context = self.context;
        *self.streams.entry(key).or_insert_with(|| {
            let owner = context.recording.ranks.of_gpu(context.index, Some(stream.ordinal));
            NumberedStream { id, rank: owner.unwrap_or_else(|| context.rank()) }
        })
    }

    fn match_until(&mut self, until: LocalTime, output: &mut Output) {
        self.held_back.sort_by_key(|held| held.time);
        let due = self.held_back.partition_point(|held| held.time <= until);
        for HeldBack { time, action } in self.held_back.drain(..due) {
            match action {
                Action::Record { event, stream } => _ = self.records.insert(event, Recorded { time, stream }),
                Action::ForgetRecords => self.records.clear(),
                Action::Wait { event, stream } => {
                    if let Some(&recorded) = self.records.get(&event) {
                        add_wait(self.context, recorded, stream, time, output);
                    }
                }
            }
        }
    }
}

fn add_wait(context: Context, recorded: Recorded, waiting: NumberedStream, requested: LocalTime, output: &mut Output) {
    let awaited = recorded.stream;
    let joins_two_streams_of_a_rank = waiting.id != awaited.id && waiting.rank == awaited.rank;
    // A helper process numbers its streams apart from the rank that it is shown under.
    let is_of_rank = !context.process.comms.is_empty();
    // The event may have been recorded again during a pause.
    let is_latest_record = !context.process.was_paused_in(Interval::new(recorded.time, requested));
    if joins_two_streams_of_a_rank
        && is_of_rank
        && is_latest_record
        && let Some(folder) = &mut output.folder
    {
        let wait = StreamWait { waiting: waiting.id, awaited: awaited.id, recorded: recorded.time, requested };
        folder.stream_wait(waiting.rank, wait);
    }
}
