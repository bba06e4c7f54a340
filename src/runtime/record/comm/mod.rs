//! A communicator: which events each of its calls gets and, if its library has probes, its rings and works.

mod layout;
mod numbering;

use super::detail::{Bursts, Room};
use super::device::Device;
use super::scope;
use super::source::{Source, SourceChange, SourceComm, Sources};
use super::tags::WorkTags;
use crate::Result;
use crate::base::{Base, os};
use cclscope_capture::{
    self as capture, Call, CommRank, Detail, EventMask, HostEvent, Meta, Op, Owner, Share, Work, abi,
};
use layout::{GROUPS, RingLayout};
use numbering::{Sequences, is_sampled};
use std::sync::{Arc, Mutex, OnceLock};

/// A job may learn late what a communicator is for. Every segment repeats each change, so they must not go on for ever.
const MOST_ROLE_CHANGES: u32 = 8;
/// The events that go to the groups' rings.
const GROUP_EVENTS: u32 = abi::CCLSCOPE_EVENTS_PRIMITIVE | abi::CCLSCOPE_EVENTS_PHASE;
/// The events that only the calls in a burst have.
const BURST_EVENTS: u32 = GROUP_EVENTS | abi::CCLSCOPE_EVENTS_NET;

pub struct Comm {
    pub meta: capture::Comm,
    pub device: Arc<Device>,
    events: EventMask,
    /// Those that have rings.
    channels: u32,
    state: Mutex<CommState>,
    room: Arc<Mutex<Room>>,
    times_graphs: OnceLock<bool>,
}

#[derive(Default)]
struct CommState {
    sequences: Sequences,
    tags: WorkTags,
    bursts: Bursts,
    /// The key of its role, or 0.
    role: u32,
    role_changes: u32,
}

/// A call that has its number, and the events of it that are to be recorded.
#[derive(Clone, Copy)]
pub struct Numbered {
    pub call: Call,
    pub events: EventMask,
}

/// Of one of NCCL's types. Those that are newer than `ncclBfloat16` have a byte.
pub fn element_size(datatype: u32) -> u32 {
    [1, 1, 4, 4, 8, 8, 2, 4, 8, 2].get(datatype as usize).copied().unwrap_or(1)
}

/// Libraries give a negative number for no rank.
pub fn rank_of(peer: i32) -> Option<CommRank> {
    u32::try_from(peer).ok().map(CommRank)
}

/// A graph keeps what it was captured with.
pub fn warn_of_untimed_graph(base: &Base) {
    if base.wants(abi::CCLSCOPE_EVENTS_COLLECTIVE) {
        let text = "a graph was captured while operations weren't being timed, and it keeps what it was captured with: its \
                    replays are not recorded. To have them, record from the start, with CCLSCOPE_FIRST_WINDOW above 0";
        base.warn("untimed graph", text);
    }
}

impl Comm {
    /// Makes the rings, and fills `channels` with their writing ends.
    pub fn open(
        base: &Base,
        sources: &Sources,
        meta: capture::Comm,
        device: Arc<Device>,
        is_detailed: bool,
        channels: &mut [abi::cclscope_channel],
    ) -> Result<Comm> {
        let events = if is_detailed { base.settings.events } else { base.settings.events.without(BURST_EVENTS) };
        let count = if events.has(abi::CCLSCOPE_EVENTS_COLLECTIVE) { channels.len() } else { 0 };
        let layout = RingLayout::new(&base.settings, count, events.has(GROUP_EVENTS));
        base.describe(Meta::Comm(meta.clone()));
        let room = Arc::new(Mutex::new(layout.room()));
        let comm = Comm {
            meta,
            device,
            events,
            channels: count as u32,
            state: Mutex::default(),
            room,
            times_graphs: OnceLock::new(),
        };
        if count > 0 {
            comm.make_rings(base, sources, &layout, channels)?;
        }
        Ok(comm)
    }

    fn make_rings(
        &self,
        base: &Base,
        sources: &Sources,
        layout: &RingLayout,
        channels: &mut [abi::cclscope_channel],
    ) -> Result<()> {
        let comm = self.meta.handle;
        let replays = self.device.replay_counters.address(&*self.device.gpu)?;
        let owner = SourceComm { handle: comm, room: self.room.clone() };
        let mut source = Source::new(self.device.clone(), &layout.sizes(), Some(owner))?;
        let work_rings = sources.add_rings(base, &mut source, Owner::Channels { comm }, layout.channels);
        for (channel, works) in channels.iter_mut().zip(work_rings) {
            let events = abi::CCLSCOPE_EVENTS_COLLECTIVE;
            *channel = abi::cclscope_channel { works, replays, events, ..Default::default() };
        }
        for &channel in &layout.detailed_channels {
            let groups = sources.add_rings(base, &mut source, Owner::Groups { comm, channel }, GROUPS);
            channels[channel as usize].groups.copy_from_slice(&groups);
            channels[channel as usize].events |= GROUP_EVENTS;
        }
        sources.send(SourceChange::Add(source));
        Ok(())
    }

    /// Which of primitives and phases it records.
    pub fn group_events(&self) -> u32 {
        u32::from(self.events.0) & GROUP_EVENTS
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
    pub fn number(&self, base: &Base, op: Op, datatype: u8, bytes: u64, peer: Option<CommRank>) -> Numbered {
        base.control.saw_call();
        let mut state = os::lock(&self.state);
        let role = scope::ROLE.get();
        if role != 0 && role != state.role && state.role_changes < MOST_ROLE_CHANGES {
            state.role = role;
            state.role_changes += 1;
            base.describe(Meta::Role { comm: self.meta.handle, name: role });
        }
        if base.control.is_on() {
            scope::record_borrowed_spans(base);
        }
        let call = Call { comm: self.meta.handle, op, datatype, seq: state.sequences.take(op, peer), bytes, peer };
        let events = if !is_sampled(call.seq, base.settings.sample) {
            self.events.without(!abi::CCLSCOPE_EVENTS_CALL)
        } else if state.bursts.includes(&call, &base.settings) {
            self.events
        } else {
            self.events.without(BURST_EVENTS)
        };
        Numbered { call, events: if base.control.is_on() { events } else { EventMask(0) } }
    }

    /// Whether the settings want the call's time on the GPU.
    pub fn is_timed(&self, base: &Base, call: &Call) -> bool {
        self.events.has(abi::CCLSCOPE_EVENTS_COLLECTIVE)
            && base.control.is_on()
            && is_sampled(call.seq, base.settings.sample)
    }

    /// Whether stamps go around the calls that a graph captures. A job may update one graph from another, which fails
    /// unless they have the same nodes: so the communicator's first graph decides for all, and no call is sampled.
    pub fn times_graphs(&self, base: &Base) -> bool {
        *self.times_graphs.get_or_init(|| self.decide_on_graphs(base))
    }

    fn decide_on_graphs(&self, base: &Base) -> bool {
        base.control.saw_graph();
        // A graph is captured once and runs for the rest of the job, so it is timed whenever that happens.
        let is_wanted =
            base.control.is_window_open() || (base.control.is_on() && base.settings.timetable.first_window > 0);
        if !is_wanted {
            warn_of_untimed_graph(base);
        } else if !base.settings.timing.is_chosen() && !self.device.kernels.stamps {
            let text = "the replays of graphs are not recorded: that takes a kernel of ours, which could hold up the \
                        job's only hardware queue. CCLSCOPE_TIMING=stream records them all the same";
            base.warn("one queue", text);
        }
        is_wanted && base.wants(abi::CCLSCOPE_EVENTS_COLLECTIVE)
    }

    /// The library has refused the call that was numbered last.
    pub fn give_back(&self, call: &Call) {
        os::lock(&self.state).sequences.give_back(call);
    }

    /// Records what a kernel is told to do for a call. Returns the word for the work's descriptor, or None if the
    /// work is not recorded.
    pub fn plan_work(
        &self,
        base: &Base,
        numbered: Numbered,
        info: &abi::cclscope_work_info,
        parts: &[abi::cclscope_part],
    ) -> Option<u64> {
        let in_graph = info.in_graph != 0;
        if in_graph && !base.control.is_on() {
            warn_of_untimed_graph(base);
        }
        let mut events = numbered.events.without(!(abi::CCLSCOPE_EVENTS_COLLECTIVE | GROUP_EVENTS));
        if events.0 == 0 {
            return None;
        }
        let recorded_parts = parts.iter().filter(|part| part.channel < self.channels);
        let first = recorded_parts.clone().map(|part| part.channel).min()?;
        let last = recorded_parts.clone().map(|part| part.channel).max()?;
        let replays = if in_graph { self.device.replay_counters.claim(base, first, last)? } else { 0 };
        let tag = os::lock(&self.state).tags.take(in_graph);
        let detail = if events.has(GROUP_EVENTS) { os::lock(&self.room).book(tag, parts) } else { Detail::NotChosen };
        if detail != Detail::Recorded {
            events = events.without(GROUP_EVENTS);
        }
        let work = Work {
            call: numbered.call,
            tag,
            algorithm: info.algorithm as u8,
            protocol: info.protocol as u8,
            peer: rank_of(info.peer),
            registered: info.registered != 0,
            events,
            detail,
            shares: shares(recorded_parts),
        };
        if in_graph {
            base.describe(Meta::GraphWork(work));
        } else {
            base.record(HostEvent::Work(work));
        }
        let events = u64::from(events.0) << abi::CCLSCOPE_WORK_EVENTS_SHIFT;
        Some(u64::from(tag) | events | u64::from(replays) << abi::CCLSCOPE_WORK_REPLAYS_SHIFT)
    }
}

/// Joins neighbouring channels that have as many bytes.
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
