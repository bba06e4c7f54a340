//! Captures of all-reduces that are simulated slice by slice, through kernels, proxies and links, with planted faults.
//! tests/it/waits.rs uses this file too.

use cclscope_capture::{Backend, Call, ChunkWriter, ClockSample, Comm, CommId, CommRank, DataChunk, Detail, Device};
use cclscope_capture::{EventMask, HostEvent, HostNanos, Meta, Op, Owner, Process, Record, Rings, Share, Ticks};
use cclscope_capture::{Transfer, Work, abi};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

pub const COMM: CommId = CommId(0xc0);
/// A planted fault makes its stage take so many times as long.
const SLOWDOWN: i64 = 12;
pub const LATE_NANOS: i64 = 5_000_000;
const COMPUTE_NANOS: i64 = 3_000_000;
const COPY_NANOS: i64 = 20_000;
const TRANSFER_NANOS: i64 = 30_000;
const PROXY_NANOS: i64 = 12_000;
const SIGNAL_NANOS: i64 = 1000;
const POLL_NANOS: i64 = 200;
const SLICE_BYTES: u32 = 1 << 17;
const SLOTS: usize = 8;
const GROUPS: u32 = 2;
const EPOCH: i64 = 1_700_000_000_000_000_000;
const MAIN_THREAD: u32 = 1;
const PROXY_THREAD: u32 = 2;

/// The keys of names.
const SEND: u32 = 0x6;
const RECV: u32 = 0x9;
const RECV_COPY_SEND: u32 = 0xb;
const RECV_REDUCE_SEND: u32 = 0x7;
const RECV_REDUCE_COPY_SEND: u32 = 0xf;
const WAIT: u32 = 16;
const COPY: u32 = 17;

#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(dead_code, reason = "the benchmark plants only one")]
pub enum Fault {
    Link { from: u32, to: u32 },
    Sender(u32),
    Receiver(u32),
    Channel(u32),
    Proxy(u32),
    Gpu(u32),
    Late(u32),
}

#[derive(Clone)]
pub struct Simulation {
    pub ranks: u32,
    /// Ranks of different hosts talk through proxies.
    pub ranks_per_host: u32,
    pub channels: u32,
    pub is_tree: bool,
    /// With LL, a receiver copies while its sender does.
    pub is_ll: bool,
    pub operations: u32,
    /// How often each channel goes around its ring or through its tree.
    pub rounds: usize,
    pub faults: Vec<Fault>,
    /// Each host's clock is so much ahead of the one before it. With `None`, all share one clock.
    pub clock_step: Option<i64>,
    /// This rank records no detail.
    pub skipping_rank: Option<u32>,
    pub seed: u64,
}

impl Default for Simulation {
    fn default() -> Simulation {
        Simulation {
            ranks: 8,
            ranks_per_host: 8,
            channels: 2,
            is_tree: false,
            is_ll: false,
            operations: 8,
            rounds: 3,
            faults: Vec::new(),
            clock_step: None,
            skipping_rank: None,
            seed: 1,
        }
    }
}

/// What the capture must show.
#[derive(Default)]
pub struct Truth {
    /// For each rank.
    pub waited_nanos: BTreeMap<u32, i64>,
    /// For each operation, from its first start to its last end.
    pub operation_nanos: Vec<i64>,
}

struct Group {
    rank: u32,
    channel: u32,
    number: u32,
    from: Vec<u32>,
    to: Vec<u32>,
    /// The keys of its primitives, of which it has run `done`.
    primitives: Vec<u32>,
    done: usize,
    now: i64,
    records: Vec<Record>,
}

#[derive(Clone, Copy)]
struct Slice {
    /// When its first line and its last were there for the receiver.
    first_line: i64,
    whole: i64,
    posted: i64,
    /// When the receiver had taken it.
    taken: Option<i64>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Connection {
    from: u32,
    to: u32,
    channel: u32,
}

struct RankFile {
    out: BufWriter<File>,
    chunks: ChunkWriter,
    data: DataChunk,
    proxy_events: Vec<(HostNanos, HostEvent)>,
    /// When its kernel started, and after the kernel, when it ended.
    now: i64,
}

struct Run<'a> {
    simulation: &'a Simulation,
    files: Vec<RankFile>,
    queues: BTreeMap<Connection, Vec<Slice>>,
    seq: u32,
    random: u64,
    truth: Truth,
}

fn record(time: i64, code: u32, payload: u32) -> Record {
    Record { time: Ticks(time as u64), code, payload }
}

fn clock_sample(time: i64) -> Meta {
    let ticks = Ticks(time as u64);
    Meta::Clock(ClockSample { device: 0, ticks, before: HostNanos(time - 200), after: HostNanos(time + 200) })
}

impl Group {
    fn new(rank: u32, channel: u32, number: u32, from: Vec<u32>, to: Vec<u32>, primitives: Vec<u32>) -> Group {
        Group { rank, channel, number, from, to, primitives, done: 0, now: 0, records: Vec::new() }
    }

    fn connections(&self, key: u32) -> (Vec<Connection>, Vec<Connection>) {
        let Group { rank, channel, .. } = *self;
        let incoming = self.from.iter().filter(|_| key & abi::CCLSCOPE_NAME_RECEIVES != 0);
        let outgoing = self.to.iter().filter(|_| key & abi::CCLSCOPE_NAME_SENDS != 0);
        (
            incoming.map(|&from| Connection { from, to: rank, channel }).collect(),
            outgoing.map(|&to| Connection { from: rank, to, channel }).collect(),
        )
    }
}

impl Simulation {
    pub fn write(&self, folder: &Path) -> io::Result<Truth> {
        std::fs::create_dir_all(folder)?;
        let files = (0..self.ranks).map(|rank| self.create(folder, rank)).collect::<io::Result<_>>()?;
        let mut run = Run {
            simulation: self,
            files,
            queues: BTreeMap::new(),
            seq: 0,
            random: self.seed,
            truth: Truth::default(),
        };
        for seq in 0..self.operations {
            run.seq = seq;
            run.all_reduce()?;
        }
        for file in &mut run.files {
            file.out.write_all(&file.chunks.meta(&[clock_sample(file.now + COMPUTE_NANOS), Meta::Exit]))?;
            file.out.flush()?;
        }
        Ok(run.truth)
    }

    fn create(&self, folder: &Path, rank: u32) -> io::Result<RankFile> {
        let host = rank / self.ranks_per_host;
        let process = Process {
            host: format!("node{host}"),
            clock: self.clock_step.map_or(String::from("shared"), |_| format!("node{host}")),
            pid: rank + 2,
            started_wall: EPOCH + i64::from(host) * self.clock_step.unwrap_or(0),
            rank: Some(rank),
            ..Process::default()
        };
        let name = "synthetic".to_owned();
        let ordinal = rank % self.ranks_per_host;
        let device = Device {
            id: 0,
            backend: Backend::Cuda,
            ordinal,
            name,
            pci: String::new(),
            ticks_per_second: 1_000_000_000,
        };
        let mut meta = vec![
            Meta::Process(process),
            Meta::Device(device),
            clock_sample(1000),
            Meta::Comm(Comm { handle: 1, id: COMM, rank: CommRank(rank), size: self.ranks, ..Comm::default() }),
            Meta::Rings(Rings { first: 0, count: self.channels, device: 0, owner: Owner::Channels { comm: 1 } }),
        ];
        for channel in 0..self.channels {
            let owner = Owner::Groups { comm: 1, channel };
            meta.push(Meta::Rings(Rings { first: self.channels + channel * GROUPS, count: GROUPS, device: 0, owner }));
        }
        let names = [
            (SEND, "send"),
            (RECV, "recv"),
            (RECV_COPY_SEND, "recvCopySend"),
            (RECV_REDUCE_SEND, "recvReduceSend"),
            (RECV_REDUCE_COPY_SEND, "recvReduceCopySend"),
            (WAIT, "wait for peer"),
            (COPY, "reduce-copy"),
        ];
        meta.extend(names.map(|(key, text)| Meta::Name { key, text: text.to_owned() }));
        let chunks = ChunkWriter::new(u64::from(rank) + 2, HostNanos(0));
        let mut out = BufWriter::new(File::create(folder.join(format!("rank{rank}.ccls")))?);
        out.write_all(&chunks.meta(&meta))?;
        Ok(RankFile { out, chunks, data: DataChunk::default(), proxy_events: Vec::new(), now: 0 })
    }

    fn ring_group(&self, rank: u32, channel: u32) -> Group {
        let between = self.ranks as usize - 2;
        let round = [
            &[SEND][..],
            &vec![RECV_REDUCE_SEND; between],
            &[RECV_REDUCE_COPY_SEND],
            &vec![RECV_COPY_SEND; between],
            &[RECV],
        ];
        let previous = (rank + self.ranks - 1) % self.ranks;
        Group::new(rank, channel, 0, vec![previous], vec![(rank + 1) % self.ranks], round.concat().repeat(self.rounds))
    }

    /// A binary heap, with rank 0 at its top.
    fn tree_groups(&self, rank: u32, channel: u32) -> Vec<Group> {
        let children = Vec::from_iter([2 * rank + 1, 2 * rank + 2].into_iter().filter(|&child| child < self.ranks));
        let group = |number, from, to, key| Group::new(rank, channel, number, from, to, vec![key; self.rounds]);
        if rank == 0 {
            return vec![group(0, children.clone(), children, RECV_REDUCE_COPY_SEND)];
        }
        let parent = vec![(rank - 1) / 2];
        let is_leaf = children.is_empty();
        vec![
            group(0, children.clone(), parent.clone(), if is_leaf { SEND } else { RECV_REDUCE_SEND }),
            group(1, parent, children, if is_leaf { RECV } else { RECV_COPY_SEND }),
        ]
    }

    fn groups(&self) -> Vec<Group> {
        let mut groups = Vec::new();
        for rank in 0..self.ranks {
            for channel in 0..self.channels {
                groups.extend(if self.is_tree {
                    self.tree_groups(rank, channel)
                } else {
                    vec![self.ring_group(rank, channel)]
                });
            }
        }
        groups
    }

    fn is_remote(&self, connection: Connection) -> bool {
        connection.from / self.ranks_per_host != connection.to / self.ranks_per_host
    }

    fn is_slow(&self, Connection { from, to, channel }: Connection) -> bool {
        let faults = [Fault::Link { from, to }, Fault::Sender(from), Fault::Receiver(to), Fault::Channel(channel)];
        faults.iter().any(|fault| self.faults.contains(fault))
    }
}

impl Run<'_> {
    /// Up to a quarter longer, and much longer if it `is_slow`.
    fn vary(&mut self, nanos: i64, is_slow: bool) -> i64 {
        self.random = self.random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (nanos + (self.random >> 33) as i64 % (nanos / 4)) * if is_slow { SLOWDOWN } else { 1 }
    }

    fn has(&self, fault: Fault) -> bool {
        self.simulation.faults.contains(&fault)
    }

    fn call(&self) -> Call {
        let Simulation { ranks, channels, rounds, is_tree, .. } = *self.simulation;
        let slices = u64::from(channels) * rounds as u64 * if is_tree { 1 } else { u64::from(ranks) };
        let op = Op(abi::CCLSCOPE_OP_ALL_REDUCE as u8);
        Call { comm: 1, op, datatype: 7, seq: self.seq.into(), bytes: slices * u64::from(SLICE_BYTES), peer: None }
    }

    fn all_reduce(&mut self) -> io::Result<()> {
        for rank in 0..self.simulation.ranks {
            let lateness = if self.has(Fault::Late(rank)) { LATE_NANOS } else { 0 };
            self.files[rank as usize].now += COMPUTE_NANOS + self.vary(COPY_NANOS, false) + lateness;
        }
        let first_start = self.files.iter().map(|file| file.now).min().unwrap_or(0);
        self.queues.clear();
        let mut groups = self.simulation.groups();
        for group in &mut groups {
            group.now = self.files[group.rank as usize].now + SIGNAL_NANOS;
            group.records.push(record(group.now, abi::CCLSCOPE_CODE_GROUP_BEGIN, self.seq));
            group.records.extend(group.from.iter().map(|&peer| record(group.now, abi::CCLSCOPE_CODE_RECV_PEER, peer)));
            group.records.extend(group.to.iter().map(|&peer| record(group.now, abi::CCLSCOPE_CODE_SEND_PEER, peer)));
        }
        while groups.iter().any(|group| group.done < group.primitives.len()) {
            for group in &mut groups {
                while self.take_turn(group).is_some() {}
            }
        }
        for of_rank in groups.chunk_by(|a, b| a.rank == b.rank) {
            self.write_rank(of_rank)?;
        }
        let last_end = self.files.iter().map(|file| file.now).max().unwrap_or(0);
        self.truth.operation_nanos.push(last_end - first_start);
        Ok(())
    }

    /// None if the group is done, or needs what another has yet to do.
    fn take_turn(&mut self, group: &mut Group) -> Option<()> {
        let key = *group.primitives.get(group.done)?;
        let (incoming, outgoing) = group.connections(key);
        let mut ready = group.now + POLL_NANOS;
        let mut last_line = 0;
        for connection in &incoming {
            let slice = self.queues.get(connection)?.iter().find(|slice| slice.taken.is_none())?;
            ready = ready.max(slice.first_line + SIGNAL_NANOS);
            last_line = last_line.max(slice.whole + SIGNAL_NANOS);
        }
        for &connection in &outgoing {
            let queue = self.queues.entry(connection).or_default();
            if let Some(earlier) = queue.len().checked_sub(SLOTS).map(|index| queue[index]) {
                let taken = earlier.taken?;
                ready =
                    ready.max(SIGNAL_NANOS + if self.simulation.is_remote(connection) { earlier.whole } else { taken });
            }
        }
        let is_slow_write =
            |&connection: &Connection| !self.simulation.is_remote(connection) && self.simulation.is_slow(connection);
        let is_slow = self.has(Fault::Gpu(group.rank)) || outgoing.iter().any(is_slow_write);
        let end = last_line.max(ready + self.vary(COPY_NANOS, is_slow));
        for connection in &incoming {
            self.queues.get_mut(connection)?.iter_mut().find(|slice| slice.taken.is_none())?.taken = Some(end);
        }
        for connection in outgoing {
            let first_line = if self.simulation.is_ll { ready } else { end };
            let direct = Slice { first_line, whole: end, posted: end, taken: None };
            let slice = if self.simulation.is_remote(connection) { self.transfer(connection, end) } else { direct };
            self.queues.get_mut(&connection)?.push(slice);
        }
        group.records.extend([
            record(group.now, abi::CCLSCOPE_CODE_WAITING_PRIMITIVE | key, SLICE_BYTES),
            record(ready, abi::CCLSCOPE_CODE_PHASE | COPY, SLICE_BYTES),
        ]);
        if self.simulation.skipping_rank != Some(group.rank) {
            *self.truth.waited_nanos.entry(group.rank).or_default() += ready - group.now;
        }
        group.now = end;
        group.done += 1;
        Some(())
    }

    fn transfer(&mut self, connection: Connection, written: i64) -> Slice {
        let Connection { from, to, channel } = connection;
        let queue = &self.queues[&connection];
        let step = queue.len();
        let previous = queue.last().copied();
        let freed = step.checked_sub(SLOTS).and_then(|earlier| queue[earlier].taken);
        let recv_posted = match freed {
            Some(freed) => freed + self.vary(PROXY_NANOS, self.has(Fault::Proxy(to))),
            None => self.files[to as usize].now - SIGNAL_NANOS,
        };
        let postable = written.max(recv_posted).max(previous.map_or(0, |slice| slice.posted));
        let posted = postable + self.vary(PROXY_NANOS, self.has(Fault::Proxy(from)));
        let begun = posted.max(previous.map_or(0, |slice| slice.whole));
        let whole = begun + self.vary(TRANSFER_NANOS, self.simulation.is_slow(connection));
        for (rank, peer, time) in [(from, to, posted), (to, from, recv_posted)] {
            let begin = Transfer {
                comm: COMM,
                rank: CommRank(rank),
                op: self.call().op,
                seq: self.seq.into(),
                channel,
                peer: CommRank(peer),
                step: step as u32,
                bytes: SLICE_BYTES.into(),
                is_send: rank == from,
                is_end: false,
            };
            let end = Transfer { is_end: true, ..begin };
            let events = [(HostNanos(time), HostEvent::Transfer(begin)), (HostNanos(whole), HostEvent::Transfer(end))];
            self.files[rank as usize].proxy_events.extend(events);
        }
        Slice { first_line: whole, whole, posted, taken: None }
    }

    fn write_rank(&mut self, groups: &[Group]) -> io::Result<()> {
        let Simulation { channels, is_tree, is_ll, skipping_rank, .. } = *self.simulation;
        let has_detail = skipping_rank != Some(groups[0].rank);
        let call = self.call();
        let work = Work {
            call,
            tag: self.seq,
            algorithm: if is_tree { 0 } else { 1 },
            protocol: if is_ll { 0 } else { 2 },
            peer: None,
            registered: false,
            events: EventMask(if has_detail { 30 } else { 2 }),
            detail: if has_detail { Detail::Recorded } else { Detail::NoRoom },
            shares: vec![Share { first_channel: 0, channels, bytes: Some(call.bytes / u64::from(channels)) }],
        };
        let file = &mut self.files[groups[0].rank as usize];
        let start = file.now;
        let called = HostNanos(start - 10 * SIGNAL_NANOS);
        let step = Meta::Step { number: self.seq.into(), time: HostNanos(start - COMPUTE_NANOS / 2) };
        file.out.write_all(&file.chunks.meta(&[step]))?;
        let host_events = [HostEvent::CallBegin(call), HostEvent::Work(work), HostEvent::CallEnd];
        file.data.add_host_events(MAIN_THREAD, host_events.map(|event| (called, event)));
        file.proxy_events.sort_by_key(|(time, _)| *time);
        file.data.add_host_events(PROXY_THREAD, file.proxy_events.drain(..).filter(|_| has_detail));
        for on_channel in groups.chunk_by(|a, b| a.channel == b.channel) {
            let channel = on_channel[0].channel;
            let end = on_channel.iter().map(|group| group.now).max().unwrap_or(start) + POLL_NANOS;
            let edges = [(start, abi::CCLSCOPE_CODE_WORK_BEGIN), (end, abi::CCLSCOPE_CODE_WORK_END)];
            file.data.add_records(channel, 0, &edges.map(|(time, code)| record(time, code, self.seq)));
            file.now = file.now.max(end);
            for group in on_channel.iter().filter(|_| has_detail) {
                let records = [&group.records[..], &[record(group.now, abi::CCLSCOPE_CODE_GROUP_END, 0)]].concat();
                file.data.add_records(channels + channel * GROUPS + group.number, 0, &records);
            }
        }
        file.out.write_all(&file.chunks.data(&mut file.data, HostNanos(file.now + SIGNAL_NANOS)))?;
        file.out.write_all(&file.chunks.meta(&[clock_sample(file.now + 2 * SIGNAL_NANOS)]))
    }
}
