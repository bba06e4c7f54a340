//! The stream of each call, and the waits between streams, as a capture stores them.

use crate::harness::{Job, repository, succeed};
use cclscope_capture::stock::{StockEvent, Task};
use cclscope_capture::streams::{GpuStream, StreamEvent};
use cclscope_capture::{Batch, Call, ChunkKind, ExtraEvent, Header, HostEvent};
use std::collections::HashMap;
use std::path::Path;

/// A file's host events in order, whatever their threads.
fn host_events(path: &Path) -> Vec<HostEvent> {
    let bytes = std::fs::read(path).unwrap();
    let mut rest = &bytes[..];
    let mut all = Vec::new();
    while let Some(header) = Header::decode(rest) {
        let (payload, later) = rest[Header::SIZE..].split_at(header.payload_size as usize);
        for batch in Batch::all(payload).take_while(|_| header.kind == ChunkKind::Data as u16) {
            if let Batch::Host { events, .. } = batch.unwrap() {
                all.extend(events.into_iter().map(|(_, event)| event));
            }
        }
        rest = later;
    }
    all
}

/// What a process has queued, in words. Streams are lettered in order of first mention, and have their GPU's number.
#[derive(Default)]
struct Story {
    lines: Vec<String>,
    streams: Vec<GpuStream>,
    of_comm: HashMap<u32, Option<GpuStream>>,
}

impl Story {
    fn name(&mut self, stream: GpuStream) -> String {
        if !self.streams.contains(&stream) {
            self.streams.push(stream);
        }
        let index = self.streams.iter().position(|known| *known == stream).unwrap();
        format!("{}{}", char::from(b'a' + index as u8), stream.ordinal)
    }

    fn add_call(&mut self, call: Call) {
        let stream = self.of_comm.get(&call.comm).copied().flatten();
        let name = stream.map_or("?".to_owned(), |stream| self.name(stream));
        self.lines.push(format!("{} on {name}", call.op.name()));
    }

    fn add_stream_event(&mut self, event: StreamEvent) {
        let line = match event {
            StreamEvent::CallsOn { comm, stream } => {
                self.of_comm.insert(comm, stream);
                return;
            }
            StreamEvent::Record { event, stream } => format!("{} records {}", self.name(stream), event.0),
            StreamEvent::Wait { stream, event } => format!("{} waits for {}", self.name(stream), event.0),
        };
        self.lines.push(line);
    }

    fn of_file(path: &Path) -> Vec<String> {
        let mut story = Story::default();
        for event in host_events(path) {
            match event {
                HostEvent::CallBegin(call)
                | HostEvent::Stock(StockEvent::Task(Task { call, stands_for_call: true, replay: None, .. })) => {
                    story.add_call(call)
                }
                HostEvent::Extra(ExtraEvent::Stream(event)) => story.add_stream_event(event),
                _ => {}
            }
        }
        story.lines
    }
}

/// For each process that made a call, sorted.
pub fn stories(job: &Job) -> Vec<Vec<String>> {
    let mut stories: Vec<_> = job.files().iter().map(|path| Story::of_file(path)).collect();
    stories.retain(|story| !story.is_empty());
    stories.sort();
    stories
}

#[test]
fn the_interposers_give_each_call_its_stream_and_gpu() {
    let job = Job::new();
    job.whole_timeline(&mut job.preloaded_case(None, "one-process", 1));
    assert_eq!(stories(&job), [["all_reduce on a0", "all_reduce on b1"]]);
}

#[test]
fn the_hooks_give_the_waits_of_a_pytorch_job() {
    let expected = [
        "all_reduce on a0",
        // The job's own `wait_stream`.
        "a0 records 1",
        "b0 waits for 1",
        // An asynchronous operation, which is called on the side stream and awaited on the main one.
        "b0 records 2",
        "c0 waits for 2",
        "all_reduce on c0",
        "c0 records 3",
        "a0 waits for 3",
        // A batch, which has one work.
        "a0 records 4",
        "c0 waits for 4",
        "send on c0",
        "c0 records 5",
        "a0 records 6",
        "c0 waits for 6",
        "recv on c0",
        "c0 records 7",
        "a0 waits for 7",
    ];
    let job = Job::new();
    let mut command = job.torch(None);
    command.args(["cclscope", "run", "-o", "capture", "--hooks", "--", "torchrun", "--nproc-per-node=2"]);
    succeed(command.env("VGPU_STRICT", "1").arg(repository("tests/programs/torch/streams.py")));
    job.timeline().assert_whole();
    let stories = stories(&job);
    assert_eq!(stories[0], expected);
    assert_eq!(stories[1], expected.map(|line| line.replace('0', "1")));
}
