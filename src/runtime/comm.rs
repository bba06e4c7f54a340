//! A communicator: its rings, and the numbering of its calls and works.

use crate::detail::{Bursts, GRAPH_TAG, Room};
use crate::device::Device;
use crate::drain::{Command, Source};
use crate::runtime::Runtime;
use crate::{Result, host_queue, os};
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
const GROUPS: usize = abi::CCLSCOPE_GROUPS as usize;
const GROUP_EVENTS: u32 = abi::CCLSCOPE_EVENTS_PRIMITIVE | abi::CCLSCOPE_EVENTS_PHASE;
/// Beyond so many at once, further communicators get no rings for detail.
pub const MOST_DETAILED_COMMS: usize = 32;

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
    /// The next `seq` of collectives (under None), and of the sends to and receives from each peer.
    next_seq: FxHashMap<Option<(Op, CommRank)>, u64>,
    next_tag: u32,
    next_graph_tag: u32,
    bursts: Bursts,
}

fn floor_power_of_two(size: usize) -> usize {
    1 << size.max(1).ilog2()
}

fn rank_of(peer: i32) -> Option<CommRank> {
    u32::try_from(peer).ok().map(CommRank)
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
        self.events.has(GROUP_EVENTS)
    }

    pub fn begin_call(&self, runtime: &Runtime, info: &abi::cclscope_call_info) -> abi::cclscope_call {
        let (op, peer) = (Op(info.op as u8), rank_of(info.peer));
        let ranks = if op.counts_per_rank() { self.meta.size } else { 1 };
        let bytes = info.count.saturating_mul(info.element_size.into()).saturating_mul(ranks.into());
        let mut state = os::lock(&self.state);
        let next_seq = state.next_seq.entry(peer.filter(|_| op.is_p2p()).map(|peer| (op, peer))).or_default();
        let call = Call { comm: self.meta.handle, op, datatype: info.datatype as u8, seq: *next_seq, bytes, peer };
        *next_seq += 1;
        let in_burst = state.bursts.includes(&call, &runtime.settings);
        drop(state);
        let events = if in_burst { self.events } else { self.events.without(GROUP_EVENTS | abi::CCLSCOPE_EVENTS_NET) };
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
        let mut events = EventMask(call.events & (abi::CCLSCOPE_EVENTS_COLLECTIVE | GROUP_EVENTS) as u8);
        let channels = || parts.iter().map(|part| part.channel).filter(|&channel| channel < self.channels);
        let (Some(first), Some(last), true) = (channels().min(), channels().max(), events.0 != 0) else { return 0 };
        let in_graph = info.in_graph != 0;
        let Some(replays) = (if in_graph { self.device.claim_replay_counters(first, last) } else { Some(0) }) else {
            runtime.warn(
                "graphs",
                "graphs hold too many collectives: those captured from now on have no GPU times".to_owned(),
            );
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
            call: Call {
                comm: call.comm,
                op: Op(call.op),
                datatype: call.datatype,
                seq: call.seq,
                bytes: call.bytes,
                peer: rank_of(call.peer),
            },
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
