//! Keeps the durations of spans inside kernels and on the network, and lets the spans themselves go.

use crate::model::{
    Category, InKernels, Job, LaneKind, LinkId, LinkKind, LocalTime, Nanos, Peer, PhaseTimes, PrimitiveId, Rank, Span,
    Transferred,
};
use rustc_hash::FxHashMap;

type Durations = PhaseTimes<Vec<Nanos>>;

/// A lane, with what it takes to sum up its primitives.
pub struct KernelLane {
    pub rank: Rank,
    pub kind: LaneKind,
    /// A primitive comes after its waits and copies, so those wait here for its name.
    pending: Durations,
    /// Over all of its primitives.
    total: Option<PhaseTimes<Nanos>>,
}

impl KernelLane {
    pub fn new(rank: Rank, kind: LaneKind) -> KernelLane {
        KernelLane { rank, kind, pending: Durations::default(), total: None }
    }

    fn channel(&self) -> Option<u32> {
        match self.kind {
            LaneKind::Group { channel, .. } | LaneKind::Net { channel, .. } => Some(channel),
            _ => None,
        }
    }
}

#[derive(Default)]
pub struct KernelTimes {
    /// By the primitive's name, and then by channel.
    phases: FxHashMap<String, FxHashMap<u32, Durations>>,
    links: FxHashMap<LinkId, Vec<Transferred>>,
    user_spans: FxHashMap<String, Vec<Nanos>>,
}

/// Like `entry`, but the name is copied only when it is new.
fn named<'a, V: Default>(map: &'a mut FxHashMap<String, V>, name: &str) -> &'a mut V {
    if !map.contains_key(name) {
        map.insert(name.to_owned(), V::default());
    }
    map.get_mut(name).expect("it was just added")
}

fn add_phase(durations: &mut Durations, span: &Span) {
    let phase = if span.category == Category::Wait { &mut durations.wait } else { &mut durations.copy };
    phase.push(span.interval().nanos());
}

fn move_durations(from: &mut Durations, to: &mut Durations) {
    to.wait.append(&mut from.wait);
    to.copy.append(&mut from.copy);
}

pub fn add_phase_times(total: &mut Option<PhaseTimes<Nanos>>, more: PhaseTimes<Nanos>) {
    let total = total.get_or_insert_default();
    total.wait = total.wait.saturating_add(more.wait);
    total.copy = total.copy.saturating_add(more.copy);
}

pub fn absorb(all: &mut InKernels, more: InKernels) {
    for (id, mut durations) in more.phases {
        move_durations(&mut durations, all.phases.entry(id).or_default());
    }
    for (id, transfers) in more.links {
        all.links.entry(id).or_default().extend(transfers);
    }
    for (name, durations) in more.user_spans {
        all.user_spans.entry(name).or_default().extend(durations);
    }
}

impl KernelTimes {
    pub fn add(&mut self, lane: &mut KernelLane, span: &Span) {
        match (span.category, lane.kind) {
            (_, LaneKind::TeamBlock { .. }) if span.cut.is_some() || span.category == Category::Loss => {}
            // These overlap, so their sum is no share of any time. They are listed by name, as users' spans are.
            (_, LaneKind::TeamBlock { .. }) => named(&mut self.user_spans, span.name).push(span.interval().nanos()),
            (Category::Primitive, _) => self.end_primitive(lane, span.name),
            _ if span.cut.is_some() => {}
            // Other tools have no primitives around their phases, and a lane for each channel.
            (Category::Wait | Category::Copy, LaneKind::Foreign { number, .. }) => {
                add_phase(named(&mut self.phases, span.name).entry(number).or_default(), span);
            }
            (Category::Wait, _) => add_phase(&mut lane.pending, span),
            (Category::Copy, _) => {
                add_phase(&mut lane.pending, span);
                self.add_transfer(LinkKind::Kernel, lane, span.send_peers, span);
            }
            // A send to a peer that isn't ready says nothing about the link, so only collectives count.
            (Category::Net, LaneKind::Net { sends: true, .. })
                if !span.operation.is_some_and(|operation| operation.op.is_p2p()) =>
            {
                self.add_transfer(LinkKind::Network, lane, span.peer.as_slice(), span);
            }
            (Category::User, _) => named(&mut self.user_spans, span.name).push(span.interval().nanos()),
            _ => {}
        }
    }

    fn end_primitive(&mut self, lane: &mut KernelLane, name: &str) {
        if lane.pending.wait.is_empty() && lane.pending.copy.is_empty() {
            return;
        }
        let sum = |durations: &[Nanos]| durations.iter().copied().fold(0, Nanos::saturating_add);
        add_phase_times(&mut lane.total, PhaseTimes { wait: sum(&lane.pending.wait), copy: sum(&lane.pending.copy) });
        let durations = named(&mut self.phases, name).entry(lane.channel().unwrap_or(0)).or_default();
        move_durations(&mut lane.pending, durations);
    }

    fn add_transfer(&mut self, kind: LinkKind, lane: &KernelLane, peers: &[Peer], span: &Span) {
        let Some(bytes @ 1..) = span.bytes else { return };
        for to in peers.iter().filter_map(|peer| peer.global()) {
            let id = LinkId { kind, from: lane.rank, to, channel: lane.channel() };
            self.links.entry(id).or_default().push(Transferred { bytes, nanos: span.interval().nanos() });
        }
    }

    /// The job has none of these yet.
    pub fn add_to(self, lanes: &[KernelLane], job: &mut Job<LocalTime>) {
        for (name, channels) in self.phases {
            for (channel, durations) in channels {
                job.in_kernels.phases.insert(PrimitiveId { name: name.clone(), channel }, durations);
            }
        }
        job.in_kernels.links.extend(self.links);
        job.in_kernels.user_spans.extend(self.user_spans);
        for lane in lanes {
            if let Some(total) = lane.total {
                add_phase_times(&mut job.ranks.entry(lane.rank).or_default().phases, total);
            }
        }
    }
}
