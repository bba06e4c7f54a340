//! One collective's critical path and spans, as rows.

use super::build::method_of;
use super::events::{Events, Shifts, Stretch};
use super::rows::{CollectivePathRow, KernelSpanRow, PathPartRow};
use super::sites::{Site, Stage};
use crate::analysis::diagnosis::Identity;
use crate::analysis::figures::micros;
use crate::model::{
    DetailedOperation, Interval, Job, JoinKey, LocalTime, Nanos, Peer, Rank, Time, Track, TrackContent,
};
use serde::Serialize;
use std::cmp::Reverse;

/// How many rows an opened collective may have.
#[derive(Clone, Copy)]
pub struct Limits {
    pub parts: usize,
    pub spans: usize,
}

impl Limits {
    /// What a page can draw.
    pub const REPORT: Limits = Limits { parts: 2000, spans: 4000 };
    pub const WHOLE_PATH: Limits = Limits { parts: usize::MAX, spans: 0 };
}

#[derive(Clone, Debug, Serialize)]
pub struct OpenedCollective {
    #[serde(skip)]
    pub key: JoinKey,
    /// The first rank's start.
    #[serde(skip)]
    pub start: Time,
    #[serde(skip)]
    pub shifts: Shifts,
    pub path: CollectivePathRow,
    /// Over the limit, these and the spans are the longest.
    pub parts: Vec<PathPartRow>,
    pub parts_left_out: usize,
    pub spans: Vec<KernelSpanRow>,
    pub spans_left_out: usize,
}

/// An operation with its events.
pub struct Traced<'a> {
    pub operation: &'a DetailedOperation,
    pub events: Events,
}

fn kind(stage: Stage) -> &'static str {
    match stage {
        Stage::Arrival => "late",
        Stage::Poll | Stage::Signal | Stage::Delivery | Stage::Room | Stage::UnnamedPeer => "wait",
        Stage::Network => "network",
        Stage::Proxy => "proxy",
        Stage::Copy => "copy",
        Stage::Kernel => "other",
        Stage::Unknown => "unknown",
    }
}

/// Keeps the longest, in their order. Returns how many it has dropped.
fn keep_longest<T>(items: &mut Vec<T>, most: usize, nanos: impl Fn(&T) -> Nanos) -> usize {
    let dropped = items.len().saturating_sub(most);
    if dropped > 0 {
        let mut numbered = Vec::from_iter(items.drain(..).enumerate());
        numbered.select_nth_unstable_by_key(most, |(index, item)| (Reverse(nanos(item)), *index));
        numbered.truncate(most);
        numbered.sort_unstable_by_key(|&(index, _)| index);
        items.extend(numbered.into_iter().map(|(_, item)| item));
    }
    dropped
}

/// A span of a track, before it is chosen to be a row.
struct Piece<'a> {
    track: &'a Track,
    kind: &'static str,
    name: &'static str,
    peer: Option<Rank>,
    bytes: Option<u64>,
    interval: Interval<LocalTime>,
}

fn only(peers: &[Peer]) -> Option<Rank> {
    if let [peer] = peers { peer.global() } else { None }
}

fn add_pieces<'a>(track: &'a Track, pieces: &mut Vec<Piece<'a>>) {
    let whole = Piece { track, kind: "", name: track.op.name(), peer: None, bytes: None, interval: track.interval };
    let sized = |bytes: u32| (bytes > 0).then_some(u64::from(bytes));
    match &track.content {
        &TrackContent::Whole { bytes, .. } => pieces.push(Piece { kind: "collective", bytes, ..whole }),
        TrackContent::Channel => pieces.push(Piece { kind: "channel", ..whole }),
        TrackContent::Group(group) => {
            for turn in &group.turns {
                let from = only(&group.recv_peers).filter(|_| turn.receives);
                let to = only(&group.send_peers).filter(|_| turn.sends);
                let of_turn = Piece { name: turn.primitive, bytes: sized(turn.bytes), ..whole };
                let peer = if turn.receives { from } else { to };
                pieces.push(Piece { kind: "wait", peer, interval: Interval::new(turn.start, turn.ready), ..of_turn });
                if turn.end > turn.ready {
                    pieces.push(Piece {
                        kind: "copy",
                        peer: to,
                        interval: Interval::new(turn.ready, turn.end),
                        ..of_turn
                    });
                }
            }
        }
        TrackContent::Network(transfers) => {
            let name = if transfers.sends { "net send" } else { "net recv" };
            let peer = transfers.peer.global();
            let mut free_since = transfers.busy_until.unwrap_or_default();
            for step in &transfers.steps {
                let interval = Interval::new(step.posted.max(free_since).min(step.end), step.end);
                free_since = step.end;
                pieces.push(Piece { kind: "network", name, peer, bytes: sized(step.bytes), interval, ..whole });
            }
        }
        TrackContent::Block(phases) => pieces.extend(phases.iter().map(|phase| Piece {
            track,
            kind: if phase.kind.is_wait() { "wait" } else { "copy" },
            name: phase.name,
            peer: only(&phase.peers),
            bytes: sized(phase.bytes),
            interval: phase.interval,
        })),
    }
}

fn lane_name(track: &Track) -> String {
    match &track.content {
        TrackContent::Whole { .. } => "collective".to_owned(),
        TrackContent::Channel => "channel".to_owned(),
        TrackContent::Group(group) => format!("group {}", group.number),
        TrackContent::Network(transfers) => {
            let peer = transfers.peer.global().map_or(transfers.peer.to_string(), |rank| rank.to_string());
            format!("{} {peer}", if transfers.sends { "to" } else { "from" })
        }
        TrackContent::Block(_) => "block".to_owned(),
    }
}

impl Traced<'_> {
    /// Whether it is a collective whose critical path is known.
    pub fn has_path(&self) -> bool {
        self.operation.key.counter.pair.is_none() && self.events.obstacle.is_none()
    }

    /// `site_of` gives a stretch's site, and `origin` is the job's.
    pub fn path_row(&self, identity: Identity, origin: Time, site_of: impl Fn(&Stretch) -> Site) -> CollectivePathRow {
        let path = self.events.critical_path();
        let time_of = |wanted: &str| {
            let of_kind = path.iter().filter(|stretch| kind(site_of(stretch).shape.stage) == wanted);
            micros(of_kind.map(|stretch| stretch.interval.nanos()).sum())
        };
        let method = method_of(self.operation);
        let bytes = self.operation.tracks.iter().filter_map(|track| match track.content {
            TrackContent::Whole { bytes, .. } => bytes,
            _ => None,
        });
        CollectivePathRow {
            comm: identity.comm,
            seq: identity.seq,
            op: identity.name,
            bytes: bytes.max(),
            algorithm: method.and_then(|method| method.algorithm),
            protocol: method.and_then(|method| method.protocol),
            step: identity.step,
            start_us: micros((self.events.interval.start - origin).max(0)),
            time_us: micros(self.events.interval.nanos()),
            late_us: time_of("late"),
            wait_us: time_of("wait"),
            network_us: time_of("network"),
            proxy_us: time_of("proxy"),
            copy_us: time_of("copy"),
            other_us: time_of("other"),
            unknown_us: time_of("unknown"),
            clock_error_us: micros(self.events.clock_error),
        }
    }

    pub fn open(
        &self,
        job: &Job,
        path: CollectivePathRow,
        limits: Limits,
        site_of: impl Fn(&Stretch) -> Site,
    ) -> OpenedCollective {
        let start = self.events.interval.start;
        let mut stretches = self.events.critical_path();
        let parts_left_out = keep_longest(&mut stretches, limits.parts, |stretch| stretch.interval.nanos());
        let parts = stretches.iter().map(|stretch| part_row(&site_of(stretch), stretch.interval, start)).collect();

        let mut pieces = Vec::new();
        for track in
            self.operation.tracks.iter().filter(|track| limits.spans > 0 && job.ranks.contains_key(&track.rank))
        {
            add_pieces(track, &mut pieces);
        }
        let spans_left_out = keep_longest(&mut pieces, limits.spans, |piece| piece.interval.nanos());
        let spans = pieces.iter().map(|piece| span_row(job, piece, &self.events)).collect();
        OpenedCollective {
            key: self.operation.key,
            start,
            shifts: self.events.shifts.clone(),
            path,
            parts,
            parts_left_out,
            spans,
            spans_left_out,
        }
    }
}

fn part_row(site: &Site, interval: Interval, start: Time) -> PathPartRow {
    let stage = site.shape.stage;
    PathPartRow {
        kind: kind(stage),
        rank: site.rank,
        peer: if stage == Stage::Copy { site.to } else { site.from.or(site.to) },
        channel: site.channel,
        primitive: site.shape.primitive,
        start_us: micros(interval.start - start),
        time_us: micros(interval.nanos()),
    }
}

fn span_row(job: &Job, piece: &Piece, events: &Events) -> KernelSpanRow {
    let rank = piece.track.rank;
    let start = events.interval.start;
    let interval = events.shifts.apply(rank, job.ranks[&rank].correction.interval(piece.interval));
    // A proxy may post a receive before any kernel starts.
    let first = interval.start.max(start);
    KernelSpanRow {
        rank,
        channel: piece.track.channel,
        lane: lane_name(piece.track),
        kind: piece.kind,
        name: piece.name,
        peer: piece.peer,
        bytes: piece.bytes,
        start_us: micros(first - start),
        time_us: micros((interval.end - first).max(0)),
    }
}
