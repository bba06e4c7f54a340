//! Turns one process's chunks into spans.
//!
//! This file goes through the chunks. `threads` and `rings` hand each event to the state machine that it concerns, and
//! those draw a span once they have all its events.

mod context;
mod interleaving;
mod lanes;
mod net;
mod output;
mod polled;
mod proxy;
mod rings;
mod scopes;
mod stack;
mod steps;
mod stock;
mod stream_order;
mod stream_spans;
mod tally;
mod teams;
mod threads;
mod works;

pub use interleaving::Interleaving;
pub use output::{Output, Replayed};
pub use tally::Tally;

use super::clock::DeviceClock;
use crate::model::{Cut, Interval, LaneId, LaneKind, LocalTime};
use cclscope_capture::polled::{self as stored, Edges};
use cclscope_capture::read::{Chunk, Cursor};
use cclscope_capture::{Batch, Contents};
use context::{Context, Cutoff};
use lanes::CommLanes;
use net::Net;
use polled::Bracket;
use proxy::Proxy;
use rustc_hash::FxHashMap;
use stack::Stack;
use std::collections::BTreeMap;
use steps::Latest;
use stock::Stock;
use stream_order::StreamOrder;
use stream_spans::StreamSpans;
use teams::Teams;
use works::Works;

struct Replay<'a> {
    context: Context<'a>,
    /// The chunks that are yet to be replayed.
    chunks: &'a [Chunk],
    /// It is taken out while a chunk is replayed.
    cursor: Cursor,
    /// How many events the chunks so far account for.
    events: u64,
    /// When the last of those chunks was drained.
    drained_until: LocalTime,
    /// By the device's id.
    clocks: BTreeMap<u32, DeviceClock>,
    threads: BTreeMap<u32, Stack<'a>>,
    rings: FxHashMap<u32, Stack<'a>>,
    works: Works<'a>,
    teams: Teams<'a>,
    stock: Stock<'a>,
    proxy: Proxy<'a>,
    net: Net<'a>,
    stream_spans: StreamSpans<'a>,
    stream_order: StreamOrder<'a>,
    /// The lanes of libraries without kernels.
    host_comm_lanes: CommLanes,
    /// For each thread that works for another: the names of that one's spans, which its next call is in.
    borrowed_scopes: FxHashMap<u32, Vec<u32>>,
    latest: Latest,
    gaps_lane: Option<LaneId>,
}

impl<'a> Replay<'a> {
    fn new(context: Context<'a>, chunks: &'a [Chunk]) -> Replay<'a> {
        let process = context.process;
        let mut clocks = BTreeMap::new();
        for (&id, device) in &process.devices {
            let samples = process.samples.iter().copied().filter(|sample| sample.device == id);
            clocks.insert(id, DeviceClock::new(device, samples));
        }
        // The events before the first chunk are not lost if the size cap has deleted them, or if they weren't selected.
        let starts_late =
            process.capped || process.is_trimmed || !std::ptr::eq(chunks.as_ptr(), process.chunks.as_ptr());
        let late_start = chunks.first().filter(|_| starts_late).map(|chunk| chunk.header);
        Replay {
            context,
            chunks,
            cursor: Cursor::default(),
            events: late_start.map_or(0, |header| header.events_before),
            drained_until: context.time(late_start.map_or(process.info.started, |header| header.from)),
            clocks,
            threads: BTreeMap::new(),
            rings: FxHashMap::default(),
            works: Works::new(context),
            teams: Teams::new(context),
            stock: Stock::new(context),
            proxy: Proxy::new(context),
            net: Net::new(context),
            stream_spans: StreamSpans::new(context),
            stream_order: StreamOrder::new(context),
            host_comm_lanes: CommLanes::default(),
            borrowed_scopes: FxHashMap::default(),
            latest: Latest::default(),
            gaps_lane: None,
        }
    }

    /// When the next chunk was drained.
    fn next_time(&self) -> Option<LocalTime> {
        self.chunks.first().map(|chunk| self.context.time(chunk.header.to))
    }

    /// Replays the next chunk, and returns its size.
    fn next_chunk(&mut self, output: &mut Output) -> u64 {
        let Some(chunk) = self.chunks.split_off_first() else { return 0 };
        let header = chunk.header;
        let now = self.context.time(header.to);
        self.gap(header.events_before.saturating_sub(self.events), self.context.time(header.from), output);
        let mut cursor = std::mem::take(&mut self.cursor);
        match cursor.payload(chunk) {
            Ok(payload) => self.replay_contents(chunk, Contents::decode(payload, header.events), output),
            Err(damage) => {
                output.tally.damage.push(damage);
                self.gap(header.events, now, output);
            }
        }
        self.cursor = cursor;
        self.events = header.events_before.saturating_add(header.events);
        self.drained_until = now;
        self.teams.settle(output);
        self.works.settle(now, output);
        self.stock.settle(now, output);
        self.stream_order.settle(now, output);
        header.payload_size.into()
    }

    fn replay_contents(&mut self, chunk: &Chunk, contents: Contents, output: &mut Output) {
        for batch in contents.batches {
            match batch {
                Batch::Ring { ring, lost, records } => self.ring_batch(ring, lost, records, chunk.header.to, output),
                Batch::Host { thread, events } => self.thread_batch(thread, events, output),
                Batch::Extra { kind: stored::BATCH_KIND, bytes } => match Edges::decode(bytes) {
                    Ok(edges) => self.polled_batch(&edges, output),
                    Err(_) => output.tally.damage.push(chunk.damage()),
                },
                Batch::Extra { .. } => {}
            }
        }
        output.tally.unknown_events = output.tally.unknown_events.saturating_add(contents.skipped);
        if let Some(unread) = contents.rest {
            if unread.is_damaged {
                output.tally.damage.push(chunk.damage());
            } else {
                output.tally.unknown_events = output.tally.unknown_events.saturating_add(unread.events);
            }
            self.gap(unread.events, self.context.time(chunk.header.to), output);
        }
    }

    fn polled_batch(&mut self, edges: &Edges, output: &mut Output) {
        let rank = self.context.device_rank(edges.device);
        for edge in &edges.edges {
            let earliest = self.context.time(edge.not_before);
            let bracket = Bracket { earliest, latest: self.context.time(edge.not_after) };
            self.latest.on_stream = self.latest.on_stream.max(earliest);
            if self.stream_spans.has(edge.tag) {
                self.stream_spans.polled_edge(rank, edge.tag, edge.kind, bracket, output);
            } else {
                self.stock.polled.edge(edge.tag, edge.kind, bracket);
            }
        }
    }

    /// So many events are missing before `until`, and any lane may have lost some of them.
    fn gap(&mut self, events: u64, until: LocalTime, output: &mut Output) {
        if events == 0 {
            return;
        }
        self.cut_everything(Cutoff::LOST, output);
        let rank = self.context.rank();
        let lane =
            *self.gaps_lane.get_or_insert_with(|| output.lane(rank, "missing chunks".to_owned(), LaneKind::Gaps));
        let interval = Interval::new(self.drained_until, until.max(self.drained_until));
        self.stream_order.lose(interval);
        output.loss(lane, interval, events);
    }

    fn cut_everything(&mut self, cutoff: Cutoff, output: &mut Output) {
        let mut rings = Vec::from_iter(&mut self.rings);
        rings.sort_by_key(|(id, _)| **id);
        for (_, stack) in rings.into_iter().chain(&mut self.threads) {
            stack.cut(cutoff, output);
        }
        self.stream_spans.cut(cutoff, output);
        self.works.cut_channels(cutoff, output);
        self.teams.cut(cutoff, output);
        for &thread in self.threads.keys() {
            self.stock.cut_calls(thread, cutoff.until);
        }
        self.stock.cut_stamps(cutoff);
        self.stock.cut_channels(cutoff);
        self.stock.polled.cut(cutoff);
        self.cut_network(cutoff, output);
    }

    fn cut_network(&mut self, cutoff: Cutoff, output: &mut Output) {
        self.proxy.give_up(&mut self.net, output);
        self.net.cut(cutoff, output);
    }

    fn finish(mut self, output: &mut Output) {
        let is_at_end = self.drained_until >= self.context.time(self.context.process.last_alive());
        let never_started = output.tally.never_started;
        let bypassed = output.tally.bypassed;
        if is_at_end {
            self.note_open_spans(output);
        }
        let unfinished = Cutoff { cut: Cut::Unfinished, until: self.drained_until };
        self.cut_everything(if is_at_end { unfinished } else { Cutoff::LOST }, output);
        self.works.finish(self.drained_until, output);
        self.stock.finish(output);
        self.stream_order.finish(output);
        if !is_at_end {
            // The rest of these operations is in the chunks that weren't selected.
            output.tally.never_started = never_started;
            output.tally.bypassed = bypassed;
        }
        steps::draw(self.context, &self.latest, output);
    }
}
