//! A timeline for Perfetto: a process for each rank, a thread for each lane, and arrows. A `Format` gives them their bytes.

mod arguments;
pub mod json;
pub mod perfetto;

use crate::model::job::Job;
use crate::model::{JoinKey, Lane, LaneId, LaneKind, Sink, Span, Summary, Time};
use crate::output::Pipe;
use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::{Value, json};
use std::io;

const BUFFER_BYTES: usize = 256 << 10;
/// With a rank missing, no operation ever has all its members. So many may wait before the older half is joined as it is.
const MOST_WAITING: usize = 1 << 19;

/// Counts threads from 0.
type Track = usize;

pub trait Format: Default {
    fn bytes(&mut self) -> &mut Vec<u8>;
    fn process(&mut self, pid: u32, name: &str);
    fn thread(&mut self, pid: u32, tid: u32, name: &str);
    fn slice(&mut self, track: Track, span: &Span);
    /// One that an arrow may touch. Returns what of it has to wait for `join`.
    fn member(&mut self, track: Track, span: &Span) -> Box<[u8]>;
    /// A slice of a nanosecond, likewise.
    fn arrival(&mut self, track: Track, time: Time) -> Box<[u8]>;
    /// With no `arrow`, it only writes what has waited.
    fn join(&mut self, arrow: Option<u64>, members: &[Member]);
    fn finish(&mut self, about: &Value);
}

pub struct Layout<F> {
    out: Pipe,
    format: F,
    lanes: Vec<Rows>,
    /// Each with its pid.
    tids: FxHashSet<(u32, u32)>,
    joins: FxHashMap<JoinKey, Vec<Member>>,
    waiting: usize,
    next_arrow: u64,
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

/// A slice that an arrow starts or ends in.
pub struct Member {
    track: Track,
    start: Time,
    end: Time,
    is_sender: bool,
    held: Box<[u8]>,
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

impl<F: Format> Layout<F> {
    pub fn new(out: Pipe, job: &Job) -> Layout<F> {
        let (mut format, (lanes, tids, joins)) = (F::default(), Default::default());
        job.ranks.keys().for_each(|&rank| format.process(rank, &job.describe(rank)));
        Layout { out, format, lanes, tids, joins, waiting: 0, next_arrow: 1, slices: 0 }
    }

    /// Returns how many slices it has.
    pub fn finish(mut self, origin: i64, job: &Job, summary: &Summary) -> io::Result<(Pipe, u64)> {
        self.join_oldest(self.joins.len());
        let on_gpus = summary
            .clock_errors
            .iter()
            .map(|(rank, nanos)| json!({"rank": rank.0, "us": nanos.map(|nanos| nanos.ceil() / 1e3)}));
        let of_ranks = job
            .ranks
            .iter()
            .map(|(rank, data)| json!({"rank": rank, "us": data.clock_error.map(|nanos| nanos as f64 / 1e3)}));
        self.format.finish(&json!({
            "cclscope": env!("CARGO_PKG_VERSION"),
            // As text, since a double would round it.
            "origin_unix_ns": origin.to_string(),
            "slices": self.slices,
            "lost_events": summary.lost_events,
            "gpu_clock_errors": Value::from_iter(on_gpus),
            "clock_errors": Value::from_iter(of_ranks),
            "notes": summary.notes,
            "warnings": summary.warnings,
        }));
        self.out.send(self.format.bytes())?;
        Ok((self.out, self.slices))
    }

    fn row(&mut self, lane: LaneId, span: &Span) -> Track {
        let Rows { pid, name, kind, rows } = &mut self.lanes[lane.0];
        let index =
            rows.iter().position(|&(_, free_from)| kind.nests() || free_from <= span.start).unwrap_or(rows.len());
        if index == rows.len() {
            let tid = (first_tid(*kind)..)
                .find(|&tid| self.tids.insert((*pid, tid)))
                .expect("there are fewer lanes than tids");
            self.format.thread(*pid, tid, &if index == 0 { name.clone() } else { format!("{name} ({})", index + 1) });
            rows.push((self.tids.len() - 1, span.end));
        }
        rows[index].1 = span.end;
        rows[index].0
    }

    /// Arrows run forwards in time: from a send to its receive, or through a collective's ranks as they arrived.
    fn join(&mut self, mut members: Vec<Member>) {
        self.waiting -= members.len();
        members.sort_by_key(|member| (!member.is_sender, member.start));
        if let [sender @ Member { is_sender: true, .. }, receiver] = &mut members[..]
            && receiver.start <= sender.start
        {
            self.format.join(None, std::slice::from_ref(receiver));
            let start = Time(receiver.end.0 - 2);
            if start <= sender.start {
                // The clocks disagree. An arrow would say that the receiver sent.
                return self.format.join(None, std::slice::from_ref(sender));
            }
            // Perfetto points an arrow at the slice that began later, so it gets one at the receive's end.
            (receiver.start, receiver.held) = (start, self.format.arrival(receiver.track, start));
            self.slices += 1;
        }
        self.format.join((members.len() > 1).then_some(self.next_arrow), &members);
        self.next_arrow += 1;
    }

    fn join_oldest(&mut self, count: usize) {
        let mut keys: Vec<(Time, JoinKey)> = self.joins.iter().map(|(key, members)| (members[0].start, *key)).collect();
        keys.sort_unstable();
        for (_, key) in &keys[..count] {
            self.joins.remove(key).into_iter().for_each(|members| self.join(members));
        }
    }
}

impl<F: Format> Sink for Layout<F> {
    fn lane(&mut self, id: LaneId, lane: &Lane) {
        assert_eq!(id.0, self.lanes.len());
        self.lanes.push(Rows { pid: lane.rank.0, name: lane.name.clone(), kind: lane.kind, rows: Vec::new() });
    }

    fn span(&mut self, lane: LaneId, span: &mut Span) {
        let track = self.row(lane, span);
        self.slices += 1;
        let Some(join) = span.join else { return self.format.slice(track, span) };
        let (members, held) = (self.joins.entry(join.key).or_default(), self.format.member(track, span));
        members.push(Member { track, start: span.start, end: span.end, is_sender: join.is_sender, held });
        self.waiting += 1;
        if members.len() >= join.members as usize {
            self.joins.remove(&join.key).into_iter().for_each(|members| self.join(members));
        } else if self.waiting > MOST_WAITING {
            self.join_oldest(self.joins.len().div_ceil(2));
        }
    }

    fn checkpoint(&mut self) -> io::Result<()> {
        if self.format.bytes().len() >= BUFFER_BYTES { self.out.send(self.format.bytes()) } else { Ok(()) }
    }
}
