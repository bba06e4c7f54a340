//! Replays one rank's buffers, a part at a time, into its operations and into a sink.

use super::dump::{BufferId, DumpFile, RankDump};
use super::names::{Collective, EventNames, NameIndex};
use super::record::RECORD_BYTES;
use super::replay::{BufferSpan, CpuReplay, Faults, GpuReplay, SpanName, TakesSpans, TimeSync};
use crate::input::loose::row_name;
use crate::model::{Category, Content, Cut, Interval, Lane, LaneId, LaneKind, LocalTime, Nanos, Rank, Sink, Span};
use rustc_hash::FxHashMap;
use std::collections::btree_map;

/// One rank's part in a collective, over all its channels.
pub struct RankCollective {
    pub collective: Collective,
    /// As its events give it.
    pub bytes: u32,
    /// How many of its kind and size came before it.
    pub ordinal: usize,
    pub interval: Interval<LocalTime>,
    /// Each of its channels came after a time sync. Otherwise `interval` is a guess.
    pub is_placed: bool,
    pub longest_channel: Nanos,
    pub is_cut: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct NameAndSize {
    name: NameIndex,
    bytes: u32,
}

/// A collective's size is in the event of each of its channels, so the nth events of a size in all buffers are one.
#[derive(Default)]
pub struct RankCollectives {
    pub all: Vec<RankCollective>,
    /// Places in `all`.
    by_kind: FxHashMap<NameAndSize, Vec<usize>>,
    counts_in_buffer: FxHashMap<NameAndSize, usize>,
}

impl RankCollectives {
    fn add(&mut self, name: NameIndex, collective: Collective, span: &BufferSpan) {
        let kind = NameAndSize { name, bytes: span.bytes };
        let places = self.by_kind.entry(kind).or_default();
        let count = self.counts_in_buffer.entry(kind).or_default();
        if let Some(&place) = places.get(*count) {
            let known = &mut self.all[place];
            known.interval = known.interval.hull(span.interval);
            known.is_placed &= span.is_placed;
            known.longest_channel = known.longest_channel.max(span.interval.nanos());
            known.is_cut |= span.is_cut;
        } else {
            places.push(self.all.len());
            self.all.push(RankCollective {
                collective,
                bytes: span.bytes,
                ordinal: *count,
                interval: span.interval,
                is_placed: span.is_placed,
                longest_channel: span.interval.nanos(),
                is_cut: span.is_cut,
            });
        }
        *count += 1;
    }
}

/// What a rank's replay finds beside its spans.
#[derive(Default)]
pub struct Replayed<'a> {
    pub collectives: RankCollectives,
    pub first_start: Option<LocalTime>,
    pub buffers: Vec<ReplayedBuffer<'a>>,
}

pub struct ReplayedBuffer<'a> {
    pub id: BufferId,
    pub file: &'a DumpFile,
    pub faults: Faults,
}

/// Which spans go to the sink.
#[derive(Clone, Copy, PartialEq)]
pub enum WantedSpans {
    None,
    /// The waits and copies that analyses measure.
    Phases,
    All,
}

impl WantedSpans {
    pub fn by(sink: &dyn Sink) -> WantedSpans {
        if sink.wants(Content::DrawnSpans) {
            WantedSpans::All
        } else if sink.wants(Content::Primitives) {
            WantedSpans::Phases
        } else {
            WantedSpans::None
        }
    }
}

enum BufferReplay<'a> {
    Gpu(GpuReplay<'a>),
    Cpu(CpuReplay<'a>),
}

struct CurrentBuffer<'a> {
    id: BufferId,
    file: &'a DumpFile,
    unread: &'a [[u8; RECORD_BYTES]],
    replay: BufferReplay<'a>,
    /// The lanes of its rows.
    rows: Vec<LaneId>,
}

pub struct RankReplay<'a> {
    pub rank: Rank,
    pub replayed: Replayed<'a>,
    dump: &'a RankDump,
    names: &'a EventNames,
    first_sync: TimeSync,
    later_buffers: btree_map::Iter<'a, BufferId, DumpFile>,
    current: Option<CurrentBuffer<'a>>,
}

impl<'a> RankReplay<'a> {
    /// `first_sync` is for buffers that have no time sync of their own.
    pub fn new(rank: Rank, dump: &'a RankDump, names: &'a EventNames, first_sync: TimeSync) -> RankReplay<'a> {
        let later_buffers = dump.buffers.iter();
        RankReplay { rank, replayed: Replayed::default(), dump, names, first_sync, later_buffers, current: None }
    }

    pub fn is_done(&self) -> bool {
        self.current.is_none() && self.later_buffers.len() == 0
    }

    /// Replays at most so many more records. Without a sink it only gathers `replayed`.
    pub fn advance(&mut self, mut most_records: usize, mut sink: Option<&mut (dyn Sink + '_)>) {
        let wanted = sink.as_deref().map_or(WantedSpans::None, WantedSpans::by);
        while most_records > 0
            && let Some(mut buffer) = self.current.take().or_else(|| self.next_buffer())
        {
            let (records, unread) = buffer.unread.split_at(most_records.min(buffer.unread.len()));
            most_records -= records.len();
            let mut out = SpanOutput {
                rank: self.rank,
                buffer: buffer.id,
                names: self.names,
                replayed: &mut self.replayed,
                rows: &mut buffer.rows,
                wanted,
                sink: sink.as_deref_mut(),
            };
            match &mut buffer.replay {
                BufferReplay::Gpu(replay) => replay.advance(records, &mut out),
                BufferReplay::Cpu(replay) => replay.advance(records, &mut out),
            }
            if unread.is_empty() {
                let faults = match buffer.replay {
                    BufferReplay::Gpu(replay) => replay.finish(&mut out),
                    BufferReplay::Cpu(replay) => replay.finish(&mut out),
                };
                self.replayed.buffers.push(ReplayedBuffer { id: buffer.id, file: buffer.file, faults });
            } else {
                self.current = Some(CurrentBuffer { unread, ..buffer });
            }
        }
    }

    fn next_buffer(&mut self) -> Option<CurrentBuffer<'a>> {
        let (&id, file) = self.later_buffers.next()?;
        self.replayed.collectives.counts_in_buffer.clear();
        let RankDump { gpu_tick, cpu_tick, .. } = *self.dump;
        let replay = match id {
            BufferId::Gpu { .. } => BufferReplay::Gpu(GpuReplay::new(self.names, gpu_tick, cpu_tick, self.first_sync)),
            BufferId::Cpu { .. } => BufferReplay::Cpu(CpuReplay::new(self.names, cpu_tick)),
        };
        Some(CurrentBuffer { id, file, unread: file.records(), replay, rows: Vec::new() })
    }
}

/// Where one buffer's spans go.
struct SpanOutput<'a, 'dump, 'sink> {
    rank: Rank,
    buffer: BufferId,
    names: &'a EventNames,
    replayed: &'a mut Replayed<'dump>,
    rows: &'a mut Vec<LaneId>,
    wanted: WantedSpans,
    sink: Option<&'a mut (dyn Sink + 'sink)>,
}

impl TakesSpans for SpanOutput<'_, '_, '_> {
    #[inline(always)]
    fn take(&mut self, span: BufferSpan) {
        if self.replayed.first_start.is_none_or(|first| span.interval.start < first) {
            self.replayed.first_start = Some(span.interval.start);
        }
        let index = match span.name {
            SpanName::Known(index) => index,
            SpanName::Unknown { id } => return self.send_unknown(id, &span),
        };
        let event = &self.names.all[usize::from(index)];
        let on_gpu = matches!(self.buffer, BufferId::Gpu { .. });
        if on_gpu && let Some(collective) = event.collective {
            self.replayed.collectives.add(index, collective, &span);
        }
        let is_wanted = match self.wanted {
            WantedSpans::None => false,
            WantedSpans::Phases => on_gpu && !span.is_cut && matches!(event.category, Category::Wait | Category::Copy),
            WantedSpans::All => true,
        };
        if is_wanted {
            self.send(&event.name, event.category, &span);
        }
    }
}

impl SpanOutput<'_, '_, '_> {
    #[cold]
    fn send_unknown(&mut self, id: u8, span: &BufferSpan) {
        if self.wanted == WantedSpans::All {
            self.send(&format!("UNKNOWN_{id:#04x}"), Category::Kernel, span);
        }
    }

    #[inline(always)]
    fn send(&mut self, name: &str, category: Category, found: &BufferSpan) {
        let Some(sink) = &mut self.sink else { return };
        while self.rows.len() <= found.row {
            self.rows.push(sink.lane(lane(self.rank, self.buffer, self.rows.len())));
        }
        let span = Span {
            name,
            category,
            start: found.interval.start,
            end: found.interval.end,
            bytes: Some(found.bytes.into()),
            reserved: (found.reserved > 0).then_some(found.reserved),
            starts_with_outer: found.starts_with_outer,
            cut: found.is_cut.then_some(Cut::Lost),
            ..Span::default()
        };
        sink.span(self.rows[found.row], &span);
    }
}

fn lane(rank: Rank, buffer: BufferId, row: usize) -> Lane {
    match buffer {
        BufferId::Gpu { number } => Lane {
            rank,
            name: row_name(&format!("GPU buffer {number}"), row),
            kind: LaneKind::Foreign { number, id: Some(number.into()) },
        },
        BufferId::Cpu { channel } => Lane {
            rank,
            name: row_name(&format!("CPU channel {channel}"), row),
            kind: LaneKind::Net { comm: 0, channel, sends: false },
        },
    }
}
