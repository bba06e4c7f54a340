//! Turns one buffer's records into spans.

use super::names::{EventNames, NameIndex};
use super::record::{RECORD_BYTES, Record, Tick};
use crate::model::{Interval, LocalTime};
use rustc_hash::FxHashMap;
use std::collections::{BTreeSet, VecDeque};

/// Once a buffer has so many rows, a time that goes back is held at its row's latest time.
const MOST_ROWS: usize = 256;
const BEFORE_ALL: LocalTime = LocalTime(i64::MIN);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SpanName {
    Known(NameIndex),
    Unknown { id: u8 },
}

#[derive(Clone, Copy, Debug)]
pub struct BufferSpan {
    pub name: SpanName,
    pub interval: Interval<LocalTime>,
    pub bytes: u32,
    pub reserved: u32,
    /// Its exit is missing.
    pub is_cut: bool,
    /// Its place in time is known, and no guess.
    pub is_placed: bool,
    pub starts_with_outer: bool,
    /// A time sync may set a buffer's time back, over spans that are drawn already. Later spans then go to another row,
    /// so that those in one row nest.
    pub row: usize,
}

/// Takes a buffer's spans, each when it ends.
pub trait TakesSpans {
    fn take(&mut self, span: BufferSpan);
}

/// What is wrong with a buffer's records.
#[derive(Debug, Default, PartialEq)]
pub struct Faults {
    pub unknown_ids: BTreeSet<u8>,
    pub lone_exits: u64,
    pub lone_entries: u64,
    pub lacks_sync: bool,
}

impl Faults {
    /// For a record that begins no span and ends none that is open: returns the name of its instant, if it is one.
    fn instant(&mut self, id: u8, names: &EventNames) -> Option<SpanName> {
        let meaning = names.meaning(id);
        if meaning.ends.is_some() {
            self.lone_exits += 1;
            return None;
        }
        if meaning.marks.is_none() {
            self.unknown_ids.insert(id);
        }
        Some(meaning.marks.map_or(SpanName::Unknown { id }, SpanName::Known))
    }
}

/// A record with its time.
#[derive(Clone, Copy)]
struct Stamped {
    time: LocalTime,
    bytes: u32,
    reserved: u32,
}

impl Stamped {
    #[inline(always)]
    fn new(record: Record, time: LocalTime) -> Stamped {
        Stamped { time, bytes: record.bytes, reserved: record.reserved }
    }

    /// Stands for an exit that is missing.
    fn nothing_at(time: LocalTime) -> Stamped {
        Stamped { time, bytes: 0, reserved: 0 }
    }
}

impl BufferSpan {
    #[inline(always)]
    fn between(name: SpanName, entry: Stamped, exit: Stamped) -> BufferSpan {
        BufferSpan {
            name,
            interval: Interval::new(entry.time, exit.time.max(entry.time)),
            bytes: if exit.bytes > 0 { exit.bytes } else { entry.bytes },
            reserved: exit.reserved.max(entry.reserved),
            is_cut: false,
            is_placed: true,
            starts_with_outer: false,
            row: 0,
        }
    }
}

/// A time on the host, and the GPU's ticks at that time. Without those, the next record's ticks are taken.
#[derive(Clone, Copy, Default)]
pub struct TimeSync {
    pub host: LocalTime,
    pub gpu_ticks: Option<u64>,
}

#[derive(Clone, Copy)]
struct OpenEvent {
    name: NameIndex,
    entry: Stamped,
}

/// A GPU's buffer is written by one thread, so its events nest.
pub struct GpuReplay<'a> {
    names: &'a EventNames,
    gpu_tick: Tick,
    cpu_tick: Tick,
    sync: TimeSync,
    has_own_sync: bool,
    /// Outermost first.
    open: Vec<OpenEvent>,
    /// The latest time in each row.
    row_times: Vec<LocalTime>,
    row: usize,
    faults: Faults,
}

impl<'a> GpuReplay<'a> {
    /// `sync` places the events that come before the buffer's own first time sync.
    pub fn new(names: &'a EventNames, gpu_tick: Tick, cpu_tick: Tick, sync: TimeSync) -> GpuReplay<'a> {
        GpuReplay {
            names,
            gpu_tick,
            cpu_tick,
            sync,
            has_own_sync: false,
            open: Vec::new(),
            row_times: vec![BEFORE_ALL],
            row: 0,
            faults: Faults::default(),
        }
    }

    pub fn advance(&mut self, records: &[[u8; RECORD_BYTES]], out: &mut impl TakesSpans) {
        for record in records.iter().map(Record::new) {
            if Some(record.id) == self.names.sync_cpu {
                self.sync = TimeSync { host: LocalTime(self.cpu_tick.times(record.ticks)), gpu_ticks: None };
                self.has_own_sync = true;
                continue;
            }
            let ticks_since_sync = record.ticks.wrapping_sub(*self.sync.gpu_ticks.get_or_insert(record.ticks));
            if Some(record.id) != self.names.sync_gpu {
                self.faults.lacks_sync |= !self.has_own_sync;
                let time = self.sync.host + self.gpu_tick.times(ticks_since_sync);
                let time = self.place_in_row(time.clamp(LocalTime(0), LocalTime::LATEST));
                self.event(record.id, Stamped::new(record, time), out);
            }
        }
    }

    pub fn finish(mut self, out: &mut impl TakesSpans) -> Faults {
        self.cut_from(0, self.row_times[self.row], out);
        self.faults
    }

    /// An outermost event goes to the first row that is free at its time. Returns the time to use in the row.
    #[inline(always)]
    fn place_in_row(&mut self, time: LocalTime) -> LocalTime {
        if self.open.is_empty() && self.row_times.len() < MOST_ROWS {
            self.row = self.row_times.iter().position(|&latest| latest <= time).unwrap_or(self.row_times.len());
            if self.row == self.row_times.len() {
                self.row_times.push(BEFORE_ALL);
            }
        }
        let latest = &mut self.row_times[self.row];
        *latest = time.max(*latest);
        *latest
    }

    #[inline(always)]
    fn event(&mut self, id: u8, stamped: Stamped, out: &mut impl TakesSpans) {
        let meaning = self.names.meaning(id);
        if let Some(depth) = meaning.ends.and_then(|name| self.depth_of(name)) {
            if self.open.len() > depth + 1 {
                self.cut_from(depth + 1, stamped.time, out);
            }
            let OpenEvent { name, entry } = self.open[depth];
            self.open.truncate(depth);
            out.take(self.span(SpanName::Known(name), entry, stamped));
        } else if let Some(name) = meaning.begins {
            // No event holds another of its own kind, so the exit of the open one is missing.
            if let Some(depth) = self.depth_of(name) {
                self.cut_from(depth, stamped.time, out);
            }
            self.open.push(OpenEvent { name, entry: stamped });
        } else if let Some(name) = self.faults.instant(id, self.names) {
            out.take(self.span(name, stamped, stamped));
        }
    }

    #[inline(always)]
    fn depth_of(&self, name: NameIndex) -> Option<usize> {
        self.open.iter().rposition(|event| event.name == name)
    }

    /// Ends the open events from `depth` inwards, whose exits are missing.
    #[cold]
    fn cut_from(&mut self, depth: usize, time: LocalTime, out: &mut impl TakesSpans) {
        while self.open.len() > depth
            && let Some(OpenEvent { name, entry }) = self.open.pop()
        {
            self.faults.lone_entries += 1;
            out.take(BufferSpan { is_cut: true, ..self.span(SpanName::Known(name), entry, Stamped::nothing_at(time)) });
        }
    }

    /// A span inside the events that are open.
    #[inline(always)]
    fn span(&self, name: SpanName, entry: Stamped, exit: Stamped) -> BufferSpan {
        let starts_with_outer = self.open.last().is_some_and(|outer| outer.entry.time == entry.time);
        BufferSpan {
            starts_with_outer,
            is_placed: self.has_own_sync,
            row: self.row,
            ..BufferSpan::between(name, entry, exit)
        }
    }
}

/// A proxy has several transfers under way at once, each in its slot.
pub struct CpuReplay<'a> {
    names: &'a EventNames,
    tick: Tick,
    /// By name and slot, oldest first.
    open: FxHashMap<(NameIndex, u32), VecDeque<Stamped>>,
    latest: LocalTime,
    faults: Faults,
}

impl<'a> CpuReplay<'a> {
    pub fn new(names: &'a EventNames, tick: Tick) -> CpuReplay<'a> {
        CpuReplay { names, tick, open: FxHashMap::default(), latest: LocalTime(0), faults: Faults::default() }
    }

    pub fn advance(&mut self, records: &[[u8; RECORD_BYTES]], out: &mut impl TakesSpans) {
        for record in records.iter().map(Record::new) {
            let slot = record.reserved;
            let stamped =
                Stamped { time: LocalTime(self.tick.times(record.ticks).max(0)), bytes: record.bytes, reserved: 0 };
            self.latest = self.latest.max(stamped.time);
            let meaning = self.names.meaning(record.id);
            if let Some(name) = meaning.ends
                && let Some(entry) = self.open.get_mut(&(name, slot)).and_then(VecDeque::pop_front)
            {
                out.take(BufferSpan::between(SpanName::Known(name), entry, stamped));
            } else if let Some(name) = meaning.begins {
                self.open.entry((name, slot)).or_default().push_back(stamped);
            } else if let Some(name) = self.faults.instant(record.id, self.names) {
                out.take(BufferSpan::between(name, stamped, stamped));
            }
        }
    }

    pub fn finish(mut self, out: &mut impl TakesSpans) -> Faults {
        let mut unfinished = Vec::new();
        for ((name, _), entries) in self.open {
            unfinished.extend(entries.into_iter().map(|entry| OpenEvent { name, entry }));
        }
        unfinished.sort_by_key(|event| (event.entry.time, event.name));
        self.faults.lone_entries += unfinished.len() as u64;
        for OpenEvent { name, entry } in unfinished {
            let span = BufferSpan::between(SpanName::Known(name), entry, Stamped::nothing_at(self.latest));
            out.take(BufferSpan { is_cut: true, ..span });
        }
        self.faults
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SYNC_GPU: u8 = 1;
    const SYNC_CPU: u8 = 2;
    const OUTER: u8 = 3;
    const INNER: u8 = 5;
    /// An exit's id is so much more than its entry's.
    const EXIT: u8 = 1;

    fn names() -> EventNames {
        let events = ["TIME_SYNC_GPU", "TIME_SYNC_CPU", "OUTER_ENTRY", "OUTER_EXIT", "INNER_ENTRY", "INNER_EXIT"];
        let lines = events.iter().zip(1..).map(|(event, id)| format!("#define NPKIT_EVENT_{event} {id}\n"));
        EventNames::parse(&String::from_iter(lines)).unwrap()
    }

    fn record(id: u8, slot: u32, ticks: u64) -> [u8; RECORD_BYTES] {
        (u128::from(id) | u128::from(slot) << 40 | u128::from(ticks) << 64).to_le_bytes()
    }

    /// Each span in words.
    impl TakesSpans for Vec<String> {
        fn take(&mut self, span: BufferSpan) {
            let name = match span.name {
                SpanName::Known(index) => names().all[usize::from(index)].name.clone(),
                SpanName::Unknown { id } => format!("id {id}"),
            };
            let cut = if span.is_cut { " cut" } else { "" };
            self.push(format!("{name} {}-{} row {}{cut}", span.interval.start.0, span.interval.end.0, span.row));
        }
    }

    /// A GPU's tick is half a nanosecond. The records are given one at a time, since a replay must be able to pause.
    fn replay_gpu(records: &[(u8, u64)]) -> (Vec<String>, Faults) {
        let names = names();
        let mut replay = GpuReplay::new(&names, Tick::from_nanos(0.5), Tick::from_nanos(1.0), TimeSync::default());
        let mut spans = Vec::new();
        for &(id, ticks) in records {
            replay.advance(&[record(id, 0, ticks)], &mut spans);
        }
        let faults = replay.finish(&mut spans);
        (spans, faults)
    }

    #[test]
    fn times_count_from_the_latest_sync_and_go_to_another_row_when_it_sets_them_back() {
        let (spans, faults) = replay_gpu(&[
            (SYNC_CPU, 1000),
            (SYNC_GPU, 40),
            (OUTER, 60),
            (INNER, 80),
            (INNER + EXIT, 100),
            (OUTER + EXIT, 240),
            (SYNC_CPU, 1050),
            (SYNC_GPU, 300),
            (OUTER, 300),
            (OUTER + EXIT, 320),
            (OUTER, 400),
            (OUTER + EXIT, 420),
        ]);
        let expected =
            ["INNER 1020-1030 row 0", "OUTER 1010-1100 row 0", "OUTER 1050-1060 row 1", "OUTER 1100-1110 row 0"];
        assert_eq!(spans, expected);
        assert_eq!(faults, Faults::default());
    }

    #[test]
    fn missing_and_unknown_records_are_counted() {
        let (spans, faults) = replay_gpu(&[
            (INNER + EXIT, 0),
            (OUTER, 20),
            (INNER, 40),
            (INNER, 60),
            (OUTER + EXIT, 80),
            (OUTER, 100),
            (99, 120),
        ]);
        let expected = [
            "INNER 20-30 row 0 cut",
            "INNER 30-40 row 0 cut",
            "OUTER 10-40 row 0",
            "id 99 60-60 row 0",
            "OUTER 50-60 row 0 cut",
        ];
        assert_eq!(spans, expected);
        assert_eq!(faults, Faults { unknown_ids: [99].into(), lone_exits: 1, lone_entries: 3, lacks_sync: true });
    }

    #[test]
    fn a_proxys_exit_ends_the_transfer_in_its_slot() {
        let names = names();
        let mut replay = CpuReplay::new(&names, Tick::from_nanos(1.0));
        let mut spans = Vec::new();
        replay.advance(&[record(OUTER, 0, 10), record(OUTER, 1, 20), record(OUTER + EXIT, 1, 30)], &mut spans);
        assert_eq!(replay.finish(&mut spans).lone_entries, 1);
        assert_eq!(spans, ["OUTER 20-30 row 0", "OUTER 10-30 row 0 cut"]);
    }
}
