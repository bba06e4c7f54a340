//! The Trace Event Format's JSON, for Perfetto: a process for each rank, and a thread for each lane.

use crate::model::job::Job;
use crate::model::{
    Category, Cut, Evidence, JoinKey, Lane, LaneId, LaneKind, Peer, Sink, Span, Summary, Time, TimedBy, bus_factor,
};
use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::json;
use std::io::{self, Write};

const BUFFER_BYTES: usize = 1 << 20;
/// With a rank missing, no operation ever has all its members. So many may wait before the older half is joined as it is.
const MOST_WAITING_JOINS: usize = 1 << 17;

pub struct TraceJson<W> {
    out: W,
    text: Text,
    lanes: Vec<Rows>,
    /// Each with its pid.
    tids: FxHashSet<(u32, u32)>,
    joins: FxHashMap<JoinKey, Vec<Member>>,
    next_flow: u64,
    slices: u64,
}

/// A lane as threads. Perfetto drops slices that overlap without nesting, so those go to further rows.
struct Rows {
    pid: u32,
    name: String,
    kind: LaneKind,
    /// Each one's tid, and when its last slice ended.
    rows: Vec<(u32, Time)>,
}

/// A slice that an arrow starts or ends in.
#[derive(Clone, Copy)]
struct Member {
    pid: u32,
    tid: u32,
    start: Time,
    end: Time,
    is_sender: bool,
}

/// Perfetto sorts threads by tid and by nothing else, so a tid is made of a lane's place. If it is taken, the next
/// free one will do. All are above every rank: a thread with its process's id would pass for the main one.
fn first_tid(kind: LaneKind) -> u32 {
    let of_comm = |comm: u32| 10_000_000 + comm % 2000 * 1_000_000;
    let of_channel = |comm, channel: u32| of_comm(comm) + (1 + channel % 999) * 1000;
    match kind {
        LaneKind::Gaps => 1_000_000,
        LaneKind::Thread => 1_000_100,
        LaneKind::Foreign { number } => 1_100_000 + number % 9000 * 100,
        LaneKind::Block { stream, block } => 2_000_000 + stream % 800 * 10_000 + block % 10_000,
        LaneKind::Comm { comm } => of_comm(comm),
        LaneKind::Channel { comm, channel } => of_channel(comm, channel),
        LaneKind::Group { comm, channel, group } => of_channel(comm, channel) + 100 + group % 100,
        LaneKind::Net { comm, channel, sends } => of_channel(comm, channel) + if sends { 600 } else { 200 },
        LaneKind::Proxy { comm, channel, sends } => of_channel(comm, channel) + if sends { 800 } else { 400 },
    }
}

impl<W: Write> TraceJson<W> {
    pub fn new(out: W, job: &Job) -> TraceJson<W> {
        let mut text = Text(Vec::with_capacity(2 * BUFFER_BYTES));
        text.raw("{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n");
        for (index, &rank) in job.ranks.keys().enumerate() {
            let name = job.describe(rank);
            text.raw(if index == 0 { "" } else { ",\n" });
            text.raw(&json!({"ph": "M", "name": "process_name", "pid": rank, "args": {"name": name}}).to_string());
            text.event(&json!({"ph": "M", "name": "process_sort_index", "pid": rank, "args": {"sort_index": rank}}));
        }
        TraceJson {
            out,
            text,
            lanes: Vec::new(),
            tids: FxHashSet::default(),
            joins: FxHashMap::default(),
            next_flow: 1,
            slices: 0,
        }
    }

    /// Returns the writer, and how many slices went into it.
    pub fn finish(mut self, origin: i64, job: &Job, summary: &Summary) -> io::Result<(W, u64)> {
        self.join_oldest(self.joins.len());
        let clock_errors: Vec<_> = summary
            .clock_errors
            .iter()
            .map(|(rank, nanos)| json!({"rank": rank.0, "us": nanos.map(|nanos| nanos.ceil() / 1e3)}))
            .collect();
        let about = json!({
            "cclscope": env!("CARGO_PKG_VERSION"),
            // As text, since a double would round it.
            "origin_unix_ns": origin.to_string(),
            "slices": self.slices,
            "lost_events": summary.lost_events,
            "gpu_clock_errors": clock_errors,
            "clock_errors": job.ranks.iter().map(|(rank, data)| json!({"rank": rank, "us": data.clock_error.map(|nanos| nanos as f64 / 1e3)})).collect::<Vec<_>>(),
            "notes": summary.notes,
            "warnings": summary.warnings,
        });
        self.text.raw(&format!("\n],\"metadata\":{about}}}\n"));
        self.out.write_all(&self.text.0)?;
        Ok((self.out, self.slices))
    }

    fn row(&mut self, lane: LaneId, span: &Span) -> (u32, u32) {
        let Rows { pid, name, kind, rows } = &mut self.lanes[lane.0];
        let index =
            rows.iter().position(|&(_, free_from)| kind.nests() || free_from <= span.start).unwrap_or(rows.len());
        if index == rows.len() {
            let tid = (first_tid(*kind)..)
                .find(|&tid| self.tids.insert((*pid, tid)))
                .expect("there are fewer lanes than tids");
            let name = if index == 0 { name.clone() } else { format!("{name} ({})", index + 1) };
            self.text.event(&json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}));
            rows.push((tid, span.end));
        }
        rows[index].1 = span.end;
        (*pid, rows[index].0)
    }

    /// Arrows run forwards in time: from a send to its receive, or through a collective's ranks as they arrived.
    fn join(&mut self, mut members: Vec<Member>) {
        members.sort_by_key(|member| (!member.is_sender, member.start));
        if let [sender @ Member { is_sender: true, .. }, receiver] = &mut members[..] {
            if receiver.end <= sender.start {
                // The clocks disagree. An arrow would say that the receiver sent.
                return;
            } else if receiver.start <= sender.start {
                // Perfetto points an arrow at the slice that began later, so it gets one at the receive's end.
                receiver.start = Time(receiver.end.0 - 1);
                self.text.raw(",\n{\"ph\":\"X\",\"cat\":\"arrival\",\"name\":\"received\"");
                self.text.place(receiver.pid, receiver.tid, receiver.start).raw(",\"dur\":0.001,\"args\":{}}");
                self.slices += 1;
            }
        }
        let last = members.len() - 1;
        for (index, member) in members.iter().enumerate().filter(|_| last > 0) {
            let phase = if index == 0 {
                "s"
            } else if index < last {
                "t"
            } else {
                "f"
            };
            self.text
                .raw(",\n{\"ph\":\"")
                .raw(phase)
                .raw("\",\"bp\":\"e\",\"cat\":\"flow\",\"name\":\"operation\",\"id\":")
                .number(self.next_flow);
            self.text.place(member.pid, member.tid, member.start).raw("}");
        }
        self.next_flow += 1;
    }

    fn join_oldest(&mut self, count: usize) {
        let mut keys: Vec<(Time, JoinKey)> = self.joins.iter().map(|(key, members)| (members[0].start, *key)).collect();
        keys.sort_unstable();
        for (_, key) in &keys[..count] {
            self.joins.remove(key).into_iter().for_each(|members| self.join(members));
        }
    }
}

impl<W: Write> Sink for TraceJson<W> {
    fn lane(&mut self, id: LaneId, lane: &Lane) {
        assert_eq!(id.0, self.lanes.len());
        self.lanes.push(Rows { pid: lane.rank.0, name: lane.name.clone(), kind: lane.kind, rows: Vec::new() });
    }

    fn span(&mut self, lane: LaneId, span: &Span) {
        let (pid, tid) = self.row(lane, span);
        self.slices += 1;
        self.text.slice(pid, tid, span);
        if let Some(join) = span.join {
            let members = self.joins.entry(join.key).or_default();
            members.push(Member { pid, tid, start: span.start, end: span.end, is_sender: join.is_sender });
            if members.len() >= join.members as usize {
                self.joins.remove(&join.key).into_iter().for_each(|members| self.join(members));
            } else if self.joins.len() > MOST_WAITING_JOINS {
                self.join_oldest(MOST_WAITING_JOINS / 2);
            }
        }
    }

    fn checkpoint(&mut self) -> io::Result<()> {
        if self.text.0.len() >= BUFFER_BYTES {
            self.out.write_all(&self.text.0)?;
            self.text.0.clear();
        }
        Ok(())
    }
}

/// JSON under construction. Slices are most of it, so they don't go through serde.
struct Text(Vec<u8>);

impl Text {
    fn raw(&mut self, text: &str) -> &mut Text {
        self.0.extend_from_slice(text.as_bytes());
        self
    }

    fn event(&mut self, event: &serde_json::Value) {
        self.raw(",\n").raw(&event.to_string());
    }

    fn number(&mut self, number: impl itoa::Integer) -> &mut Text {
        self.raw(itoa::Buffer::new().format(number))
    }

    fn string(&mut self, text: &str) -> &mut Text {
        serde_json::to_writer(&mut self.0, text).expect("a Vec has room");
        self
    }

    /// Nanoseconds as microseconds, with every digit.
    fn thousandths(&mut self, value: u64) -> &mut Text {
        self.number(value / 1000).0.extend([
            b'.',
            b'0' + (value / 100 % 10) as u8,
            b'0' + (value / 10 % 10) as u8,
            b'0' + (value % 10) as u8,
        ]);
        self
    }

    /// To three decimals, or three digits if it is small.
    fn rate(&mut self, value: f64) -> &mut Text {
        if value >= 0.1 { self.thousandths((value * 1000.0).round() as u64) } else { self.raw(&format!("{value:.2e}")) }
    }

    fn place(&mut self, pid: u32, tid: u32, time: Time) -> &mut Text {
        self.raw(",\"pid\":").number(pid).raw(",\"tid\":").number(tid).raw(",\"ts\":").thousandths(time.0 as u64)
    }

    /// Begins the next of an object's members.
    fn key(&mut self, key: &str) -> &mut Text {
        self.raw(if self.0.ends_with(b"{") { "\"" } else { ",\"" }).raw(key).raw("\":")
    }

    fn peer(&mut self, peer: Peer) -> &mut Text {
        match peer {
            Peer::Global(rank) => self.number(rank.0),
            Peer::Absent(_) => self.string(&peer.to_string()),
        }
    }

    fn slice(&mut self, pid: u32, tid: u32, span: &Span) {
        let category = match span.category {
            Category::Call => "call",
            Category::Library => "library",
            Category::Collective => "collective",
            Category::Channel => "channel",
            Category::Group => "group",
            Category::Primitive => "primitive",
            Category::Wait => "wait",
            Category::Copy => "copy",
            Category::Net => "net",
            Category::Proxy => "proxy",
            Category::Kernel => "kernel",
            Category::Host => "host",
            Category::User => "user",
            Category::Loss => "loss",
        };
        let cut = span.cut.map(|cut| if cut == Cut::Lost { "incomplete" } else { "unfinished" });
        self.raw(",\n{\"ph\":\"X\",\"cat\":\"").raw(category).raw("\",\"name\":");
        match cut {
            Some(cut) => self.string(&format!("{} ({cut})", span.name)),
            None => self.string(span.name),
        };
        self.place(pid, tid, span.start)
            .raw(",\"dur\":")
            .thousandths((span.end.0 - span.start.0) as u64)
            .raw(",\"args\":");
        if let Some(arguments) = span.arguments {
            self.raw(arguments).raw("}");
            return;
        }
        self.raw("{");
        self.arguments(span);
        if let Some(cut) = cut {
            self.key("cut").string(cut);
        }
        self.raw("}}");
    }

    fn arguments(&mut self, span: &Span) {
        if let Some(operation) = span.operation {
            self.key("comm").raw("\"0x").0.extend(
                (0..16).rev().map(|digit| b"0123456789abcdef"[(operation.series.comm.0 >> (4 * digit)) as usize & 15]),
            );
            self.raw("\"").key("op").string(operation.op.name()).key("seq").number(operation.seq);
            operation.replay.into_iter().for_each(|replay| _ = self.key("replay").number(replay));
        }
        for (key, number) in
            [("bytes", span.bytes), ("lost_events", span.lost_events), ("rsvd", span.reserved.map(u64::from))]
        {
            number.into_iter().for_each(|number| _ = self.key(key).number(number));
        }
        if let Some(method) = span.method {
            self.key("ranks").number(method.ranks);
            for (key, word) in
                [("dtype", method.datatype), ("algorithm", method.algorithm), ("protocol", method.protocol)]
            {
                word.into_iter().for_each(|word| _ = self.key(key).string(word));
            }
        }
        if let Some(peer) = span.peer {
            let is_root =
                span.operation.is_some_and(|operation| !operation.op.is_p2p() && span.name == operation.op.name());
            self.key(if is_root { "root" } else { "peer" }).peer(peer);
        }
        for (key, peers) in [("recv_peers", span.recv_peers), ("send_peers", span.send_peers)] {
            if !peers.is_empty() {
                self.key(key);
                peers
                    .iter()
                    .enumerate()
                    .for_each(|(index, &peer)| _ = self.raw(if index == 0 { "[" } else { "," }).peer(peer));
                self.raw("]");
            }
        }
        let timed_by = span.evidence.timed_by.map(|source| match source {
            TimedBy::Stream => "stream",
            TimedBy::Plugin => "plugin",
            TimedBy::Proxy => "proxy",
        });
        timed_by.into_iter().for_each(|word| _ = self.key("timed_by").string(word));
        let Evidence { shared, end_is_lower_bound, bypassed_plugin, .. } = span.evidence;
        for (key, holds) in
            [("shared", shared), ("end_is_lower_bound", end_is_lower_bound), ("bypassed_plugin", bypassed_plugin)]
        {
            if holds {
                self.key(key).raw("true");
            }
        }
        span.queued.into_iter().for_each(|nanos| _ = self.key("queued_us").thousandths(nanos as u64));
        match (span.bandwidth(), span.operation.zip(span.method).filter(|_| span.category == Category::Collective)) {
            (Some(rate), Some((operation, method))) => {
                self.key("algbw_gbps").rate(rate).key("busbw_gbps").rate(rate * bus_factor(operation.op, method.ranks))
            }
            (Some(rate), None) => self.key("gbps").rate(rate),
            (None, _) => self,
        };
    }
}
