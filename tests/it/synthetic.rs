//! Captures that are made up, for what no job here would do.

use crate::harness::Job;
use cclscope_capture::*;

pub const EPOCH: i64 = 1_700_000_000_000_000_000;
/// Its monotonic clock when a process starts.
const BOOT: i64 = 5_000_000_000;
pub const WORKS: u32 = 0;
pub const BLOCK: u32 = 1;

/// A device on the host back end, with a ring for one channel of communicator 1 and a ring for one block.
pub fn device_with_rings() -> [Meta; 3] {
    let device = Device {
        id: 0,
        backend: Backend::Host,
        ordinal: 0,
        name: String::new(),
        pci: String::new(),
        ticks_per_second: 1_000_000_000,
    };
    [
        Meta::Device(device),
        Meta::Rings(Rings { first: WORKS, count: 1, device: 0, owner: Owner::Channels { comm: 1 } }),
        Meta::Rings(Rings { first: BLOCK, count: 1, device: 0, owner: Owner::Blocks { stream: 0 } }),
    ]
}

/// One process on the host back end, with a channel's ring and a block's. Times count from its start.
pub struct Writer {
    stream: u64,
    chunks: ChunkWriter,
    data: DataChunk,
    pub bytes: Vec<u8>,
}

impl Writer {
    /// `start` is in nanoseconds after `EPOCH`. `comm` is an id, a rank and a size.
    pub fn new(host: &str, start: i64, rank: Option<u32>, attempt: &str, comm: Option<(u64, u32, u32)>) -> Writer {
        static NEXT: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(1);
        let pid = NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        let (host, attempt, clock) = (host.to_owned(), attempt.to_owned(), start.to_string());
        let process = Process {
            host,
            pid,
            clock,
            started: HostNanos(BOOT),
            started_wall: EPOCH + start,
            rank,
            attempt,
            ..Process::default()
        };
        let mut meta = vec![Meta::Process(process)];
        meta.extend(device_with_rings());
        meta.extend([Meta::Name { key: 1, text: "span".to_owned() }, Meta::Exit]);
        meta.extend(comm.map(|(id, rank, size)| {
            Meta::Comm(Comm { handle: 1, id: CommId(id), rank: CommRank(rank), size, device: 0, ..Comm::default() })
        }));
        let chunks = ChunkWriter::new(pid.into(), HostNanos(BOOT));
        Writer { stream: pid.into(), bytes: chunks.meta(&meta).repeat(2), chunks, data: DataChunk::default() }
    }

    pub fn records(&mut self, ring: u32, lost: u64, records: &[(i64, u32, u32)]) -> &mut Writer {
        let records: Vec<_> = records
            .iter()
            .map(|&(time, code, payload)| Record { time: Ticks((BOOT + time) as u64), code, payload })
            .collect();
        self.data.add_records(ring, lost, &records);
        self
    }

    pub fn span(&mut self, start: i64, end: i64) -> &mut Writer {
        self.records(BLOCK, 0, &[(start, abi::CCLSCOPE_CODE_SPAN_BEGIN, 1), (end, abi::CCLSCOPE_CODE_SPAN_END, 0)])
    }

    /// A call of 4000 bytes on one channel, whose tag is its `seq`.
    pub fn plan(&mut self, op: u32, seq: u32, peer: Option<u32>) -> &mut Writer {
        self.plan_as(seq, op, seq, peer)
    }

    pub fn plan_as(&mut self, tag: u32, op: u32, seq: u32, peer: Option<u32>) -> &mut Writer {
        let call =
            Call { comm: 1, op: Op(op as u8), datatype: 7, seq: seq.into(), bytes: 4000, peer: peer.map(CommRank) };
        let shares = vec![Share { first_channel: 0, channels: 1, bytes: Some(4000) }];
        let work = Work {
            call,
            tag,
            algorithm: 1,
            protocol: 2,
            peer: None,
            registered: false,
            events: EventMask(2),
            detail: Detail::NotChosen,
            shares,
        };
        self.data.add_host_events(1, [(HostNanos(BOOT), HostEvent::Work(work))]);
        self
    }

    pub fn pid(&self) -> u32 {
        self.stream as u32
    }

    pub fn stock(&mut self, time: i64, event: stock::StockEvent) -> &mut Writer {
        self.host(1, time, HostEvent::Stock(event))
    }

    pub fn host(&mut self, thread: u32, time: i64, event: HostEvent) -> &mut Writer {
        self.data.add_host_events(thread, [(HostNanos(BOOT + time), event)]);
        self
    }

    pub fn work(&mut self, tag: u32, start: i64, end: i64) -> &mut Writer {
        self.records(WORKS, 0, &[(start, abi::CCLSCOPE_CODE_WORK_BEGIN, tag), (end, abi::CCLSCOPE_CODE_WORK_END, tag)])
    }

    pub fn all_reduce(&mut self, seq: u32, start: i64, end: i64) -> &mut Writer {
        self.plan(abi::CCLSCOPE_OP_ALL_REDUCE, seq, None).work(seq, start, end)
    }

    pub fn flush(&mut self, time: i64) -> &mut Writer {
        self.bytes.extend(self.chunks.data(&mut self.data, HostNanos(BOOT + time)));
        self
    }

    pub fn save(&self, job: &Job) {
        job.put(&format!("{}.ccls", self.stream), &self.bytes);
    }
}
