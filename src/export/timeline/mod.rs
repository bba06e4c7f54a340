//! A timeline for Perfetto: a process for each rank, a thread for each lane, and arrows. A `Format` gives them their bytes.

mod arguments;
mod arrows;
pub mod json;
pub mod perfetto;

use crate::model::job::Job;
use crate::model::{Join, Lane, LaneId, LaneKind, Sink, Span, Summary, Time};
use crate::output::Pipe;
use arrows::{Arrows, Member};
use rustc_hash::FxHashSet;
use serde_json::{Value, json};
use std::io;
use std::sync::{Mutex, PoisonError};

const BUFFER_BYTES: usize = 256 << 10;

/// A thread of the timeline.
#[derive(Clone, Copy)]
pub struct Track {
    /// From 0 in its part, and one that no other part has.
    index: u32,
    number: u32,
    pid: u32,
    tid: u32,
}

/// One of several that are made side by side, each of its own ranks.
#[derive(Clone, Copy, Default)]
pub struct Part {
    index: u64,
    count: u64,
}

impl Part {
    fn number(self, own: u64) -> u64 {
        own * self.count + self.index
    }
}

pub trait Format: Send {
    /// The first part begins the file.
    fn new(part: Part) -> Self;
    fn bytes(&mut self) -> &mut Vec<u8>;
    fn process(&mut self, pid: u32, name: &str);
    fn thread(&mut self, track: Track, name: &str);
    fn slice(&mut self, track: Track, span: &Span);
    /// One that an arrow may touch. Returns what of it has to wait for `join`.
    fn member(&mut self, track: Track, span: &Span) -> Box<[u8]>;
    /// A slice of a nanosecond, likewise. This and `join` get other parts' tracks too.
    fn arrival(&mut self, track: Track, time: Time) -> Box<[u8]>;
    /// With no `arrow`, it only writes what has waited.
    fn join(&mut self, arrow: Option<u64>, members: &[Member]);
    /// Writes what waits for a span that never came.
    fn end_part(&mut self) {}
    fn finish(&mut self, about: &Value);
}

/// What the parts share. They touch it only at their checkpoints, so the same input gives the same bytes.
pub struct File(Mutex<(Pipe, Arrows)>);

pub struct Layout<'a, F> {
    file: &'a File,
    part: Part,
    format: F,
    lanes: Vec<Rows>,
    /// Each with its pid.
    tids: FxHashSet<(u32, u32)>,
    /// Since the last checkpoint.
    members: Vec<(Join, Member)>,
    slices: u64,
}

/// A lane as threads. Perfetto drops slices that overlap without nesting, so those go to further rows.
struct Rows {
    pid: u32,
    name: String,
    kind: LaneKind,
    /// Each with when its last slice ended.
    rows: Vec<(Track, Time)>,
}

/// Perfetto sorts threads by tid and by nothing else, so a tid is made of a lane's place. If it is taken, the next
/// free one will do. All are above every rank: a thread with its process's id would pass for the main one.
fn first_tid(kind: LaneKind) -> u32 {
    let of_comm = |comm: u32| 10_000_000 + comm % 2000 * 1_000_000;
    let of_channel = |comm, channel: u32| of_comm(comm) + (1 + channel % 999) * 1000;
    match kind {
        LaneKind::Gaps => 1_000_000,
        LaneKind::Steps => 1_000_050,
        LaneKind::Thread => 1_000_100,
        LaneKind::Stream { number } => 1_090_000 + number % 10_000,
        LaneKind::Foreign { number } => 1_100_000 + number % 9000 * 100,
        LaneKind::Block { stream, block } => 2_000_000 + stream % 800 * 10_000 + block % 10_000,
        LaneKind::Comm { comm } => of_comm(comm),
        LaneKind::Channel { comm, channel } => of_channel(comm, channel),
        LaneKind::Group { comm, channel, group } => of_channel(comm, channel) + 100 + group % 100,
        LaneKind::Net { comm, channel, sends } => of_channel(comm, channel) + if sends { 600 } else { 200 },
        LaneKind::Proxy { comm, channel, sends } => of_channel(comm, channel) + if sends { 800 } else { 400 },
    }
}

impl File {
    pub fn new(out: Pipe) -> File {
        File(Mutex::new((out, Arrows::default())))
    }

    pub fn parts<F: Format>(&self, count: usize, job: &Job) -> io::Result<Vec<Layout<'_, F>>> {
        let layout = |part: Part| {
            let (lanes, tids, members) = Default::default();
            Layout { file: self, part, format: F::new(part), lanes, tids, members, slices: 0 }
        };
        let mut parts = Vec::from_iter((0..count as u64).map(|index| layout(Part { index, count: count as u64 })));
        job.ranks.keys().for_each(|&rank| parts[0].format.process(rank, &job.describe(rank)));
        parts[0].send().map(|()| parts)
    }

    /// Returns how many slices it has.
    pub fn finish<F: Format>(
        &self,
        mut parts: Vec<Layout<F>>,
        origin: i64,
        job: &Job,
        summary: &Summary,
    ) -> io::Result<u64> {
        for part in &mut parts {
            part.format.end_part();
            part.send()?;
        }
        let arrows = std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner).1);
        let slices = arrows.finish(&mut parts[0].format) + parts.iter().map(|part| part.slices).sum::<u64>();
        let format = &mut parts[0].format;
        let on_gpus = summary
            .clock_errors
            .iter()
            .map(|(rank, nanos)| json!({"rank": rank.0, "us": nanos.map(|nanos| nanos.ceil() / 1e3)}));
        let of_ranks = job
            .ranks
            .iter()
            .map(|(rank, data)| json!({"rank": rank, "us": data.clock_error.map(|nanos| nanos as f64 / 1e3)}));
        format.finish(&json!({
            "cclscope": env!("CARGO_PKG_VERSION"),
            // As text, since a double would round it.
            "origin_unix_ns": origin.to_string(),
            "slices": slices,
            "lost_events": summary.lost_events,
            "gpu_clock_errors": Value::from_iter(on_gpus),
            "clock_errors": Value::from_iter(of_ranks),
            "notes": summary.notes,
            "warnings": summary.warnings,
        }));
        parts[0].send().map(|()| slices)
    }

    pub fn into_pipe(self) -> Pipe {
        self.0.into_inner().unwrap_or_else(PoisonError::into_inner).0
    }
}

impl<F: Format> Layout<'_, F> {
    fn send(&mut self) -> io::Result<()> {
        let (out, arrows) = &mut *self.file.0.lock().unwrap_or_else(PoisonError::into_inner);
        self.members.drain(..).for_each(|(join, member)| arrows.add(join, member, &mut self.format));
        if self.format.bytes().is_empty() { Ok(()) } else { out.send(self.format.bytes()) }
    }

    fn row(&mut self, lane: LaneId, span: &Span) -> Track {
        let Rows { pid, name, kind, rows } = &mut self.lanes[lane.0];
        let index =
            rows.iter().position(|&(_, free_from)| kind.nests() || free_from <= span.start).unwrap_or(rows.len());
        if index == rows.len() {
            let tid = (first_tid(*kind)..)
                .find(|&tid| self.tids.insert((*pid, tid)))
                .expect("there are fewer lanes than tids");
            let (own, pid) = (self.tids.len() as u32 - 1, *pid);
            let track = Track { index: own, number: self.part.number(own.into()) as u32, pid, tid };
            self.format.thread(track, &if index == 0 { name.clone() } else { format!("{name} ({})", index + 1) });
            rows.push((track, span.end));
        }
        rows[index].1 = span.end;
        rows[index].0
    }
}

impl<F: Format> Sink for Layout<'_, F> {
    fn lane(&mut self, id: LaneId, lane: &Lane) {
        assert_eq!(id.0, self.lanes.len());
        self.lanes.push(Rows { pid: lane.rank.0, name: lane.name.clone(), kind: lane.kind, rows: Vec::new() });
    }

    fn span(&mut self, lane: LaneId, span: &mut Span) {
        let track = self.row(lane, span);
        self.slices += 1;
        let Some(join) = span.join else { return self.format.slice(track, span) };
        let held = self.format.member(track, span);
        self.members.push((join, Member { track, start: span.start, end: span.end, is_sender: join.is_sender, held }));
    }

    fn checkpoint(&mut self) -> io::Result<()> {
        // Other parts' members would wait long for those of one that has little to write.
        if self.format.bytes().len() >= BUFFER_BYTES || self.part.count > 1 && !self.members.is_empty() {
            self.send()
        } else {
            Ok(())
        }
    }
}
