//! A property test: any valid capture reads back as written, however it is cut into chunks and files.

use crate::polled::{self, Edge, EdgeKind, Edges};
use crate::read::{Cursor, Reader};
use crate::stock::{Captured, ChannelEdge, Engine, Function, ProxyOp, Stamped, StepSizes, StockEvent, Task};
use crate::streams::{GpuEvent, GpuStream, StreamEvent};
use crate::*;
use fastrand::Rng;
use std::path::Path;

const CASES: u64 = 100;
/// A monotonic clock, in nanoseconds, stays far below this.
const TIME_BITS: u32 = 62;

/// A batch as its writer and its reader see it.
#[derive(Debug, PartialEq)]
enum Content {
    Ring { ring: u32, lost: u64, records: Vec<Record> },
    Host { thread: u32, events: Vec<(HostNanos, HostEvent)> },
    Polled(Edges),
}

/// All that a process wrote. Each data chunk is a list of batches.
#[derive(Debug, Default, PartialEq)]
struct Written {
    meta: Vec<Meta>,
    chunks: Vec<Vec<Content>>,
}

struct Generator(Rng);

impl Generator {
    /// Numbers of every length are equally likely, since varints differ by length.
    fn bits(&mut self, most: u32) -> u64 {
        let length = self.0.u32(1..=most);
        self.0.u64(..) >> (u64::BITS - length)
    }

    fn u64(&mut self) -> u64 {
        self.bits(u64::BITS)
    }

    fn u32(&mut self) -> u32 {
        self.bits(u32::BITS) as u32
    }

    fn u8(&mut self) -> u8 {
        self.0.u8(..)
    }

    fn bool(&mut self) -> bool {
        self.0.bool()
    }

    fn time(&mut self) -> HostNanos {
        HostNanos(self.bits(TIME_BITS) as i64)
    }

    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.0.usize(..choices.len())]
    }

    fn maybe<T>(&mut self, make: impl FnOnce(&mut Generator) -> T) -> Option<T> {
        self.bool().then(|| make(self))
    }

    fn list<T>(&mut self, least: usize, mut make: impl FnMut(&mut Generator) -> T) -> Vec<T> {
        (0..self.0.usize(least..8)).map(|_| make(self)).collect()
    }

    /// It may hold the bytes that begin a chunk.
    fn text(&mut self) -> String {
        self.list(0, |generator| generator.one_of(&["CCLS", "\0", "\"", "\\", "\n", "µ", "𝄞", "a"])).concat()
    }

    fn rank(&mut self) -> CommRank {
        CommRank(self.u32())
    }

    fn call(&mut self) -> Call {
        let peer = self.maybe(Generator::rank);
        Call { comm: self.u32(), op: Op(self.u8()), datatype: self.u8(), seq: self.u64(), bytes: self.u64(), peer }
    }

    fn share(&mut self) -> Share {
        Share { first_channel: self.u32(), channels: self.u32(), bytes: self.maybe(Generator::u64) }
    }

    fn work(&mut self) -> Work {
        use Detail::*;
        Work {
            call: self.call(),
            tag: self.u32(),
            algorithm: self.u8(),
            protocol: self.u8(),
            peer: self.maybe(Generator::rank),
            registered: self.bool(),
            events: EventMask(self.u8()),
            detail: self.one_of(&[Recorded, NotChosen, NoRoom, TooLarge, NoProbes]),
            shares: self.list(0, Generator::share),
        }
    }

    fn transfer(&mut self) -> Transfer {
        Transfer {
            comm: CommId(self.u64()),
            rank: self.rank(),
            op: Op(self.u8()),
            seq: self.u64(),
            channel: self.u32(),
            peer: self.rank(),
            step: self.u32(),
            bytes: self.u64(),
            is_send: self.bool(),
            is_end: self.bool(),
        }
    }

    fn engine(&mut self) -> Engine {
        let kernel = Engine::Kernel { algorithm: self.u8(), protocol: self.u8() };
        self.one_of(&[kernel, Engine::SymmetricKernel, Engine::CopyEngine])
    }

    fn task(&mut self) -> Task {
        Task {
            call: self.call(),
            stands_for_call: self.bool(),
            replay: self.maybe(Generator::u32),
            engine: self.engine(),
            peer: self.maybe(Generator::rank),
            launch: self.u32(),
            tag: self.u32(),
            channels: self.u8(),
        }
    }

    fn proxy_op(&mut self) -> ProxyOp {
        ProxyOp {
            id: self.u32(),
            pid: self.u32(),
            comm: self.u32(),
            op: Op(self.u8()),
            seq: self.u32(),
            channel: self.u8(),
            peer: self.rank(),
            is_send: self.bool(),
            steps: self.u32(),
            sizes: self.one_of(&[StepSizes::Own, StepSizes::Total, StepSizes::LateTotal]),
        }
    }

    fn stock_event(&mut self) -> StockEvent {
        let stamped = Stamped { call: self.call(), tag: self.u32(), shared: self.bool() };
        let ticks = self.maybe(Generator::u64).map(Ticks);
        let choices = [
            StockEvent::FunctionBegin(self.one_of(&[Function::Init, Function::Abort, Function::GroupEnd])),
            StockEvent::FunctionEnd,
            StockEvent::CallFailed,
            StockEvent::Stamped(stamped),
            StockEvent::StampDropped(self.u32()),
            StockEvent::Task(self.task()),
            StockEvent::Channel(ChannelEdge {
                comm: self.u32(),
                tag: self.u32(),
                channel: self.u8(),
                is_end: self.bool(),
                ticks,
            }),
            StockEvent::ProxyBegin(self.proxy_op()),
            StockEvent::ProxyStep { id: self.u32(), is_end: self.bool(), bytes: self.u64() },
            StockEvent::ProxyEnd { id: self.u32() },
            StockEvent::ProxyTotal { id: self.u32(), bytes: self.u64() },
            StockEvent::Polled(stamped),
        ];
        self.one_of(&choices)
    }

    fn stream_event(&mut self) -> StreamEvent {
        let stream = GpuStream { ordinal: self.u32(), handle: self.u64() };
        let event = GpuEvent(self.u64());
        let calls_on = StreamEvent::CallsOn { comm: self.u32(), stream: self.maybe(|_| stream) };
        self.one_of(&[calls_on, StreamEvent::Record { event, stream }, StreamEvent::Wait { stream, event }])
    }

    fn host_event(&mut self) -> HostEvent {
        match self.0.u32(..15) {
            0 => HostEvent::Lost(self.u32().into()),
            1 => HostEvent::CallBegin(self.call()),
            2 => HostEvent::CallEnd,
            3 => HostEvent::Work(self.work()),
            4 => HostEvent::Transfer(self.transfer()),
            5 => HostEvent::SpanBegin { name: self.u32() },
            6 => HostEvent::SpanEnd { bytes: self.u64() },
            7 => HostEvent::Mark { name: self.u32() },
            8 => HostEvent::Tags(self.text()),
            9 => HostEvent::OnStream { tag: self.u32(), stream: self.u64() },
            10 => HostEvent::Within(self.list(0, Generator::u32)),
            11 => HostEvent::Done {
                call: self.call(),
                started: self.time(),
                end: self.one_of(&[End::ByNow, End::Now, End::Unknown]),
            },
            12 => self.stream_event().into(),
            _ => HostEvent::Stock(self.stock_event()),
        }
    }

    fn record(&mut self) -> Record {
        let time = Ticks(self.bits(abi::CCLSCOPE_TIME_BITS));
        Record { time, code: self.bits(abi::CCLSCOPE_CODE_BITS) as u32, payload: self.u32() }
    }

    fn edge(&mut self) -> Edge {
        let not_before = self.time();
        let not_after = HostNanos(not_before.0 + self.time().0);
        Edge {
            tag: self.u32(),
            kind: self.one_of(&[EdgeKind::Begin, EdgeKind::End, EdgeKind::Abandoned]),
            not_before,
            not_after,
        }
    }

    fn content(&mut self) -> Content {
        match self.0.u32(..4) {
            0 => Content::Ring { ring: self.u32(), lost: self.u32().into(), records: self.list(0, Generator::record) },
            1 => Content::Polled(Edges { device: self.u32(), edges: self.list(0, Generator::edge) }),
            _ => Content::Host {
                thread: self.u32(),
                events: self.list(1, |generator| (generator.time(), generator.host_event())),
            },
        }
    }

    fn process(&mut self) -> Process {
        Process {
            host: self.text(),
            pid: self.u32(),
            started: self.time(),
            started_wall: self.u64() as i64,
            rank: self.maybe(Generator::u32),
            sample: self.u64(),
            lineage: vec![Relative { pid: self.u32(), started_tick: self.u64(), forked: self.bool() }],
            ..Process::default()
        }
    }

    fn device(&mut self) -> Device {
        Device {
            id: self.u32(),
            backend: self.one_of(&[Backend::Host, Backend::Cuda, Backend::Hip]),
            ordinal: self.u32(),
            name: self.text(),
            pci: self.text(),
            ticks_per_second: self.u64(),
        }
    }

    fn owner(&mut self) -> Owner {
        let number = self.u32();
        let groups = Owner::Groups { comm: number, channel: self.u32() };
        self.one_of(&[Owner::Channels { comm: number }, groups, Owner::Blocks { stream: number }, Owner::Stamps])
    }

    fn meta(&mut self) -> Meta {
        match self.0.u32(..16) {
            0 => Meta::Process(self.process()),
            1 => Meta::Device(self.device()),
            2 => Meta::Comm(Comm {
                id: CommId(self.u64()),
                path: self.text(),
                plugin: self.maybe(Generator::u8),
                ..Comm::default()
            }),
            3 => Meta::Rings(Rings { first: self.u32(), count: self.u32(), device: self.u32(), owner: self.owner() }),
            4 => Meta::Thread { id: self.u32(), name: self.text() },
            5 => Meta::Name { key: self.u32(), text: self.text() },
            6 => Meta::GraphWork(self.work()),
            7 => Meta::Captured(Captured {
                call: self.call(),
                stamps: self.maybe(|generator| (generator.u32(), generator.bool())),
                tasks: self.bool(),
                engine: self.maybe(Generator::engine),
            }),
            8 => Meta::Clock(ClockSample {
                device: self.u32(),
                ticks: Ticks(self.u64()),
                before: self.time(),
                after: self.time(),
            }),
            9 => Meta::Step { number: self.u64(), time: self.time() },
            10 => Meta::StepOnStream { marked: self.time(), not_before: self.time(), not_after: self.time() },
            11 => Meta::RankTags { tags: self.text() },
            12 => Meta::Role { comm: self.u32(), name: self.u32() },
            13 => Meta::Recording { time: self.time(), on: self.bool() },
            14 => Meta::Warning { text: self.text() },
            _ => [Meta::Capped, Meta::Exit][usize::from(self.bool())].clone(),
        }
    }

    fn written(&mut self) -> Written {
        Written {
            meta: self.list(1, Generator::meta),
            chunks: self.list(1, |generator| generator.list(0, Generator::content)),
        }
    }
}

/// The process's chunks, as the runtime frames them.
fn encode(stream: u64, written: &Written) -> Vec<Vec<u8>> {
    let mut writer = ChunkWriter::new(stream, HostNanos(0));
    let mut chunks = vec![writer.meta(&written.meta)];
    let mut data = DataChunk::default();
    for (contents, time) in written.chunks.iter().zip(1..) {
        for content in contents {
            match content {
                Content::Ring { ring, lost, records } => data.add_records(*ring, *lost, records),
                Content::Host { thread, events } => data.add_host_events(*thread, events.iter().cloned()),
                Content::Polled(edges) => data.add_edges(edges),
            }
        }
        chunks.push(writer.data(&mut data, HostNanos(time)));
    }
    chunks
}

fn decode(batch: Batch) -> Content {
    match batch {
        Batch::Ring { ring, lost, records } => Content::Ring { ring, lost, records: records.iter().collect() },
        Batch::Host { thread, events: relative } => {
            let mut time = 0;
            let mut events = Vec::new();
            for (elapsed, event) in relative {
                time += elapsed;
                events.push((HostNanos(time), event));
            }
            Content::Host { thread, events }
        }
        Batch::Extra { kind, bytes } => {
            assert_eq!(kind, polled::BATCH_KIND);
            Content::Polled(Edges::decode(bytes).unwrap())
        }
    }
}

fn read_back(paths: &[impl AsRef<Path>]) -> Vec<Written> {
    let mut reader = Reader::default();
    for path in paths {
        assert!(reader.add(path.as_ref()).unwrap());
    }
    let (streams, damage) = reader.finish();
    assert_eq!(damage, [""; 0]);
    let mut all = Vec::new();
    for stream in streams {
        let mut written = Written { meta: stream.meta, chunks: Vec::new() };
        let mut events = 0;
        for chunk in &stream.chunks {
            assert_eq!(chunk.header.events_before, events);
            events += chunk.header.events;
            let mut cursor = Cursor::default();
            let payload = cursor.payload(chunk).unwrap();
            let contents = Contents::decode(payload, chunk.header.events);
            assert!(contents.skipped == 0 && contents.rest.is_none());
            written.chunks.push(contents.batches.into_iter().map(decode).collect());
        }
        all.push(written);
    }
    all
}

#[test]
fn any_valid_capture_reads_back_as_written() {
    for seed in 0..CASES {
        let mut generator = Generator(Rng::with_seed(seed));
        let processes = generator.list(1, Generator::written);
        let mut files: Vec<Vec<u8>> = Vec::new();
        for (written, stream) in processes.iter().zip(0..) {
            for segment in encode(stream, written).chunks(generator.0.usize(1..5)) {
                files.push(segment.concat());
            }
        }
        generator.0.shuffle(&mut files);
        let folder = tempfile::tempdir().unwrap();
        let mut paths = Vec::new();
        for (index, bytes) in files.iter().enumerate() {
            let path = folder.path().join(index.to_string());
            std::fs::write(&path, bytes).unwrap();
            paths.push(path);
        }
        assert_eq!(read_back(&paths), processes, "seed {seed}");
    }
}
