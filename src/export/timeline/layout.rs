//! The sink that puts spans on the job's clock and into the timeline's threads.

use super::arrows::Arrows;
use super::encoder::{Encoder, Member, Share, Slice, Track};
use super::filter::Filter;
use crate::export::pipe::Pipe;
use crate::model::{Content, Correction, Depth, Interval, Job, Join, Lane, LaneId, LaneKind, Nanos, Sink, Span, Time};
use anyhow::Result;
use rustc_hash::FxHashSet;
use serde_json::Value;
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// An encoder hands its bytes to the writing thread once it has so many.
const BUFFER_BYTES: usize = 256 << 10;

/// What all layouts share. They touch it only at their checkpoints, so the same input gives the same bytes.
pub struct SharedFile(Mutex<Shared>);

struct Shared {
    pipe: Pipe,
    arrows: Arrows,
}

impl SharedFile {
    pub fn new(pipe: Pipe) -> SharedFile {
        SharedFile(Mutex::new(Shared { pipe, arrows: Arrows::default() }))
    }

    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn finish(self) -> Result<()> {
        self.0.into_inner().unwrap_or_else(PoisonError::into_inner).pipe.finish()
    }
}

/// A lane as threads. Perfetto drops slices that overlap without nesting, so those go to further rows.
struct LaneRows<'a> {
    lane: Lane,
    is_selected: bool,
    /// None if the rank's clock is the job's.
    correction: Option<&'a Correction>,
    rows: Vec<LaneRow>,
}

struct LaneRow {
    track: Track,
    /// When its last slice ended.
    free_from: Nanos,
}

#[derive(PartialEq, Eq, Hash)]
struct ThreadKey {
    pid: u32,
    tid: u32,
}

pub struct Layout<'a, E> {
    file: &'a SharedFile,
    share: Share,
    job: &'a Job,
    filter: &'a Filter,
    encoder: E,
    lanes: Vec<LaneRows<'a>>,
    threads: FxHashSet<ThreadKey>,
    /// The slices that arrows may touch, since the last checkpoint.
    members: Vec<(Join, Member)>,
    slices: u64,
}

/// Perfetto sorts threads by tid and by nothing else, so a tid is made of a lane's place. If it is taken, the next
/// free one will do. All are above every rank, since a thread with its process's id would pass for the main one.
fn first_tid(kind: LaneKind) -> u32 {
    match kind {
        LaneKind::Gaps => 1_000_000,
        LaneKind::CollectivePath => 1_000_020,
        LaneKind::CriticalPath => 1_000_049,
        LaneKind::Steps => 1_000_050,
        LaneKind::Thread => 1_000_100,
        LaneKind::Stream { number } => 1_090_000 + number % 10_000,
        LaneKind::Foreign { number, .. } => 1_100_000 + number % 9000 * 100,
        LaneKind::Block { stream, block } => 2_000_000 + stream % 800 * 10_000 + block % 10_000,
        LaneKind::Comm { comm } => tid_of_comm(comm),
        LaneKind::Channel { comm, channel } => tid_of_channel(comm, channel),
        LaneKind::TeamBlock { comm, block } => tid_of_channel(comm, block),
        LaneKind::Group { comm, channel, group } => tid_of_channel(comm, channel) + 100 + group % 100,
        LaneKind::Net { comm, channel, sends } => tid_of_channel(comm, channel) + if sends { 600 } else { 200 },
        LaneKind::Proxy { comm, channel, sends } => tid_of_channel(comm, channel) + if sends { 800 } else { 400 },
    }
}

fn tid_of_comm(comm: u32) -> u32 {
    10_000_000 + comm % 2000 * 1_000_000
}

fn tid_of_channel(comm: u32, channel: u32) -> u32 {
    tid_of_comm(comm) + (1 + channel % 999) * 1000
}

impl<'a, E: Encoder> Layout<'a, E> {
    pub fn new(file: &'a SharedFile, share: Share, job: &'a Job, filter: &'a Filter) -> Layout<'a, E> {
        Layout {
            file,
            share,
            job,
            filter,
            encoder: E::new(share),
            lanes: Vec::new(),
            threads: FxHashSet::default(),
            members: Vec::new(),
            slices: 0,
        }
    }

    pub fn begin_file(&mut self) -> io::Result<()> {
        for &rank in self.job.ranks.keys() {
            self.encoder.process(rank.0, &self.job.describe(rank));
        }
        self.send()
    }

    /// Returns how many slices this share has.
    pub fn end_share(&mut self) -> io::Result<u64> {
        self.encoder.end_share();
        self.send()?;
        Ok(self.slices)
    }

    /// After all shares have ended. Returns how many slices were added for arrows to end in.
    pub fn join_waiting_arrows(&mut self) -> u64 {
        std::mem::take(&mut self.file.lock().arrows).finish(&mut self.encoder)
    }

    pub fn end_file(&mut self, metadata: &Value) -> io::Result<()> {
        self.encoder.end_file(metadata);
        self.send()
    }

    /// Draws a span at `interval`, whatever its own times are.
    #[inline(always)]
    pub fn draw(&mut self, lane: LaneId, span: &Span, interval: Interval) {
        let start = (interval.start - self.filter.origin).max(0);
        let end = (interval.end - self.filter.origin).max(0);
        if !self.lanes[lane.0].is_selected || !self.filter.shows(span, Interval { start, end }) {
            return;
        }
        let track = self.track(lane, start, end);
        let slice = Slice { track, start, end, span };
        self.slices += 1;
        match span.join {
            None => self.encoder.slice(slice),
            Some(join) => {
                let held = self.encoder.member(slice);
                self.members.push((join, Member { track, start, end, is_sender: join.is_sender, held }));
            }
        }
    }

    /// The first of the lane's rows that has room for the slice.
    #[inline(always)]
    fn track(&mut self, lane: LaneId, start: Nanos, end: Nanos) -> Track {
        let lane_rows = &mut self.lanes[lane.0];
        let nests = lane_rows.lane.kind.nests();
        match lane_rows.rows.iter_mut().find(|row| nests || row.free_from <= start) {
            Some(row) => {
                row.free_from = end;
                row.track
            }
            None => self.add_row(lane, end),
        }
    }

    #[cold]
    fn add_row(&mut self, lane: LaneId, free_from: Nanos) -> Track {
        let LaneRows { lane, rows, .. } = &mut self.lanes[lane.0];
        let index = self.threads.len() as u32;
        let pid = lane.rank.0;
        let mut tid = first_tid(lane.kind);
        while !self.threads.insert(ThreadKey { pid, tid }) {
            tid += 1;
        }
        let track = Track { index, number: self.share.unique(index.into()) as u32, pid, tid };
        rows.push(LaneRow { track, free_from });
        match rows.len() {
            1 => self.encoder.thread(track, &lane.name),
            number => self.encoder.thread(track, &format!("{} ({number})", lane.name)),
        }
        track
    }

    fn send(&mut self) -> io::Result<()> {
        let mut shared = self.file.lock();
        for (join, member) in self.members.drain(..) {
            shared.arrows.add(join, member, &mut self.encoder);
        }
        if self.encoder.bytes().is_empty() { Ok(()) } else { shared.pipe.send(self.encoder.bytes()) }
    }
}

impl<E: Encoder> Sink for Layout<'_, E> {
    fn wants(&self, content: Content) -> bool {
        match content {
            Content::MeasuredSpans | Content::DrawnSpans => true,
            Content::Primitives => self.filter.selection.depth >= Depth::Primitives,
            Content::Operations | Content::Operators => false,
        }
    }

    fn writes_in_order(&self) -> bool {
        true
    }

    fn lane(&mut self, lane: Lane) -> LaneId {
        let correction = self.job.ranks.get(&lane.rank).map(|data| &data.correction);
        self.lanes.push(LaneRows {
            is_selected: self.filter.selection.has_rank(lane.rank),
            correction: correction.filter(|correction| correction.changes_times()),
            rows: Vec::new(),
            lane,
        });
        LaneId(self.lanes.len() - 1)
    }

    fn span(&mut self, lane: LaneId, span: &Span) {
        let interval = match self.lanes[lane.0].correction {
            Some(correction) => correction.interval(span.interval()),
            None => Interval::new(Time(span.start.0), Time(span.end.0)),
        };
        self.draw(lane, span, interval);
    }

    fn checkpoint(&mut self) -> io::Result<()> {
        // Other shares' members would wait long for those of a share that has little to write.
        let holds_others_up = self.share.count > 1 && !self.members.is_empty();
        if holds_others_up || self.encoder.bytes().len() >= BUFFER_BYTES { self.send() } else { Ok(()) }
    }
}
