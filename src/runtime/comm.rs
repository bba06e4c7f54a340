//! A communicator: its rings, and the numbering of its calls and works.

use crate::detail::{Bursts, GRAPH_TAG, Room};
use crate::device::Device;
use crate::drain::{Command, Source};
use crate::runtime::Runtime;
use crate::{Result, host_queue, os, spans};
use cclscope_capture::{
    self as capture, Call, CommId, CommRank, Detail, EventMask, HostEvent, Meta, Op, Owner, Share, Work, abi,
};
use rustc_hash::FxHashMap;
use std::sync::{Arc, Mutex};

/// The rings of all channels but the first share this much.
const CHANNEL_RINGS_BYTES: usize = 2 << 20;
/// Small collectives come fastest, and use the first channel alone.
const FIRST_CHANNEL_RING_BYTES: usize = 512 << 10;
const MIN_RING_BYTES: usize = abi::CCLSCOPE_MIN_RING_BYTES as usize;
/// A job may learn late what a communicator is for. Every segment repeats each change, so they must not go on for ever.
const MOST_ROLE_CHANGES: u32 = 8;
const GROUPS: usize = abi::CCLSCOPE_GROUPS as usize;
const GROUP_EVENTS: u32 = abi::CCLSCOPE_EVENTS_PRIMITIVE | abi::CCLSCOPE_EVENTS_PHASE;

pub struct Comm {
    pub meta: capture::Comm,
    pub device: Arc<Device>,
    events: EventMask,
    channels: u32,
    state: Mutex<State>,
    pub room: Mutex<Room>,
}

#[derive(Default)]
struct State {
    next_collective: u64,
    /// For the sends to and the receives from each peer.
    next_transfer: FxHashMap<(Op, CommRank), u64>,
    next_tag: u32,
    next_graph_tag: u32,
    bursts: Bursts,
    /// The key of its role, or 0.
    role: u32,
    role_changes: u32,
}

impl State {
    fn next_seq(&mut self, op: Op, peer: Option<CommRank>) -> &mut u64 {
        match peer.filter(|_| op.is_p2p()) {
            Some(peer) => self.next_transfer.entry((op, peer)).or_default(),
            None => &mut self.next_collective,
        }
    }
}

/// By a hash, which can't fall into step with the job's own rhythm.
fn is_sampled(seq: u64, one_in: u64) -> bool {
    let mix = |word: u64, factor: u64| (word ^ word >> 31).wrapping_mul(factor);
    one_in == 1 || mix(mix(mix(seq + 1, 0x9e37_79b9_7f4a_7c15), 0xbf58_476d_1ce4_e5b9), 1).is_multiple_of(one_in)
}

/// Of one of NCCL's types. Those that are newer than `ncclBfloat16` have a byte.
pub fn element_size(datatype: u32) -> u32 {
    [1, 1, 4, 4, 8, 8, 2, 4, 8, 2].get(datatype as usize).copied().unwrap_or(1)
}

fn floor_power_of_two(size: usize) -> usize {
    1 << size.max(1).ilog2()
}

fn rank_of(peer: i32) -> Option<CommRank> {
    u32::try_from(peer).ok().map(CommRank)
}

pub fn stored(call: &abi::cclscope_call) -> Call {
    Call {
        comm: call.comm,
        op: Op(call.op),
        datatype: call.datatype,
        seq: call.seq,
        bytes: call.bytes,
        peer: rank_of(call.peer),
    }
}

impl Comm {
    /// Makes the rings, and fills `channels` with their writing ends.
    pub fn open(
        runtime: &Runtime,
        meta: capture::Comm,
        device: Arc<Device>,
        detailed: bool,
        channels: &mut [abi::cclscope_channel],
    ) -> Result<Arc<Comm>> {
        let settings = &runtime.settings;
        let events =
            if detailed { settings.events } else { settings.events.without(GROUP_EVENTS | abi::CCLSCOPE_EVENTS_NET) };
        let count = if events.has(abi::CCLSCOPE_EVENTS_COLLECTIVE) { channels.len() } else { 0 };
        let channel_ring =
            floor_power_of_two(CHANNEL_RINGS_BYTES / count.max(1)).clamp(MIN_RING_BYTES, FIRST_CHANNEL_RING_BYTES);
        let channel_rings: Vec<usize> =
            (0..count).map(|index| if index == 0 { FIRST_CHANNEL_RING_BYTES } else { channel_ring }).collect();
        let chosen = (0..count as u32).filter(|&channel| events.has(GROUP_EVENTS) && settings.channels.has(channel));
        let chosen: Vec<u32> = chosen.take(settings.detail_bytes / (GROUPS * MIN_RING_BYTES)).collect();
        let group_ring = floor_power_of_two(settings.detail_bytes / (GROUPS * chosen.len().max(1))).min(16 << 20);

        let sizes = [channel_rings, vec![group_ring; chosen.len() * GROUPS]].concat();
        let room = Room::new(
            group_ring as u32 / abi::CCLSCOPE_RECORD_BYTES,
            (0..count as u32).map(|channel| chosen.contains(&channel)),
        );
        let handle = meta.handle;
        runtime.describe(Meta::Comm(meta.clone()));
        let comm = Arc::new(Comm {
            meta,
            device,
            events,
            channels: count as u32,
            state: Mutex::default(),
            room: Mutex::new(room),
        });
        if count > 0 {
            let replays = comm.device.replay_counters()?;
            let mut source = Source::new(comm.device.clone(), &sizes, Some(comm.clone()))?;
            for (channel, works) in
                channels.iter_mut().zip(source.add_rings(runtime, Owner::Channels { comm: handle }, count))
            {
                *channel = abi::cclscope_channel {
                    works,
                    replays,
                    events: abi::CCLSCOPE_EVENTS_COLLECTIVE,
                    ..Default::default()
                };
            }
            for channel in chosen {
                let groups = source.add_rings(runtime, Owner::Groups { comm: handle, channel }, GROUPS);
                channels[channel as usize].groups.copy_from_slice(&groups);
                channels[channel as usize].events |= GROUP_EVENTS;
            }
            runtime.command(Command::Add(source));
        }
        Ok(comm)
    }

    pub fn is_detailed(&self) -> bool {
        self.channels > 0 && self.events.has(GROUP_EVENTS)
    }

    /// As nccl-tests counts them, for `count` elements as the API takes them.
    pub fn bytes(&self, op: Op, count: u64, element_size: u32) -> u64 {
        let ranks = if op.counts_per_rank() { self.meta.size.max(1) } else { 1 };
        count.saturating_mul(element_size.into()).saturating_mul(ranks.into())
    }

    /// Gives a call its `seq`, and says which of its events to record. That depends on nothing but the calls so far,
    /// so all ranks agree, unless the recording is paused.
    #[inline(always)]
    pub fn number(
        &self,
        runtime: &Runtime,
        op: Op,
        datatype: u8,
        bytes: u64,
        peer: Option<CommRank>,
    ) -> (Call, EventMask) {
        runtime.control.saw_call(&runtime.settings.timetable);
        let mut state = os::lock(&self.state);
        let role = spans::ROLE.get();
        if role != 0 && role != state.role && state.role_changes < MOST_ROLE_CHANGES {
            state.role = role;
            state.role_changes += 1;
            runtime.describe(Meta::Role { comm: self.meta.handle, name: role });
        }
        if runtime.control.is_on() {
            spans::note_scope(runtime);
        }
        let next_seq = state.next_seq(op, peer);
        let call = Call { comm: self.meta.handle, op, datatype, seq: *next_seq, bytes, peer };
        *next_seq += 1;
        let events = if !is_sampled(call.seq, runtime.settings.sample) {
            self.events.without(!abi::CCLSCOPE_EVENTS_CALL)
        } else if state.bursts.includes(&call, &runtime.settings) {
            self.events
        } else {
            self.events.without(GROUP_EVENTS | abi::CCLSCOPE_EVENTS_NET)
        };
        (call, if runtime.control.is_on() { events } else { EventMask(0) })
    }

    /// Whether the settings want the call's time on the GPU.
    pub fn is_timed(&self, runtime: &Runtime, call: &Call) -> bool {
        self.events.has(abi::CCLSCOPE_EVENTS_COLLECTIVE)
            && runtime.control.is_on()
            && is_sampled(call.seq, runtime.settings.sample)
    }

    /// The library has refused the call that was numbered last.
    pub fn give_back(&self, call: &Call) {
        *os::lock(&self.state).next_seq(call.op, call.peer) = call.seq;
    }

    pub fn begin_call(&self, runtime: &Runtime, info: &abi::cclscope_call_info) -> abi::cclscope_call {
        let op = Op(info.op as u8);
        let bytes = self.bytes(op, info.count, info.element_size);
        let (call, events) = self.number(runtime, op, info.datatype as u8, bytes, rank_of(info.peer));
        if events.has(abi::CCLSCOPE_EVENTS_CALL) {
            host_queue::record(runtime, HostEvent::CallBegin(call));
        }
        let capture::Comm { id: CommId(comm_id), rank: CommRank(rank), handle: comm, .. } = self.meta;
        abi::cclscope_call {
            comm_id,
            seq: call.seq,
            bytes,
            comm,
            rank,
            peer: info.peer,
            op: op.0,
            datatype: call.datatype,
            events: events.0,
            reserved: 0,
        }
    }

    /// Returns the word for the work's descriptor.
    pub fn plan_work(
        &self,
        runtime: &Runtime,
        call: &abi::cclscope_call,
        info: &abi::cclscope_work_info,
        parts: &[abi::cclscope_part],
    ) -> u64 {
        if info.in_graph != 0 && !runtime.control.is_on() {
            runtime.warn_of_untimed_graph();
        }
        let mut events = EventMask(call.events & (abi::CCLSCOPE_EVENTS_COLLECTIVE | GROUP_EVENTS) as u8);
        let channels = || parts.iter().map(|part| part.channel).filter(|&channel| channel < self.channels);
        let (Some(first), Some(last), true) = (channels().min(), channels().max(), events.0 != 0) else { return 0 };
        let in_graph = info.in_graph != 0;
        let Some(replays) = (if in_graph { self.device.claim_replay_counters(runtime, first, last) } else { Some(0) })
        else {
            return 0;
        };
        let tag = {
            let mut state = os::lock(&self.state);
            let next = if in_graph { &mut state.next_graph_tag } else { &mut state.next_tag };
            std::mem::replace(next, (*next + 1) % GRAPH_TAG) | if in_graph { GRAPH_TAG } else { 0 }
        };
        let detail = if events.has(GROUP_EVENTS) { os::lock(&self.room).book(tag, parts) } else { Detail::NotChosen };
        if detail != Detail::Recorded {
            events = events.without(GROUP_EVENTS);
        }
        let work = Work {
            call: stored(call),
            tag,
            algorithm: info.algorithm as u8,
            protocol: info.protocol as u8,
            peer: rank_of(info.peer),
            registered: info.registered != 0,
            events,
            detail,
            shares: shares(parts.iter().filter(|part| part.channel < self.channels)),
        };
        match in_graph {
            true => runtime.describe(Meta::GraphWork(work)),
            false => host_queue::record(runtime, HostEvent::Work(work)),
        }
        u64::from(tag)
            | u64::from(events.0) << abi::CCLSCOPE_WORK_EVENTS_SHIFT
            | u64::from(replays) << abi::CCLSCOPE_WORK_REPLAYS_SHIFT
    }
}

fn shares<'a>(parts: impl Iterator<Item = &'a abi::cclscope_part>) -> Vec<Share> {
    let mut shares: Vec<Share> = Vec::new();
    for part in parts {
        let bytes = (part.bytes != u64::MAX).then_some(part.bytes);
        match shares.last_mut() {
            Some(last) if last.bytes == bytes && last.first_channel + last.channels == part.channel => {
                last.channels += 1
            }
            _ => shares.push(Share { first_channel: part.channel, channels: 1, bytes }),
        }
    }
    shares
}
