//! A dump's records as spans.

use super::{Content, Dump, Part, RECORD_BYTES, RankDump};
use crate::model::job::Interval;
use rustc_hash::FxHashMap;
use std::collections::{BTreeSet, VecDeque};
use std::io;

/// NPKit drops what doesn't fit into a buffer of so many records.
const GPU_CAPACITY: usize = 1 << 16;
const CPU_CAPACITY: usize = 1 << 21;
const DEEPEST: usize = 256;

pub struct Found {
    pub rank: u32,
    pub(super) part: Part,
    /// An index into the names, or the id that has none.
    pub name: Result<u16, u8>,
    /// In nanoseconds since 1970.
    pub interval: Interval,
    pub bytes: u32,
    pub reserved: u32,
    pub is_cut: bool,
    pub starts_with_outer: bool,
    /// A time sync may set a buffer's time back, over spans that are drawn already. Those in one row nest.
    pub row: usize,
}

/// What is wrong with a buffer.
#[derive(Default)]
struct Faults {
    unknown_ids: BTreeSet<u8>,
    lone_exits: u64,
    lone_entries: u64,
    lacks_sync: bool,
}

#[derive(Clone, Copy)]
struct Record {
    id: u8,
    bytes: u32,
    reserved: u32,
    ticks: u64,
}

impl Record {
    fn new(bytes: &[u8; RECORD_BYTES]) -> Record {
        let word = u128::from_le_bytes(*bytes);
        Record {
            id: word as u8,
            bytes: (word >> 8) as u32,
            reserved: (word >> 40) as u32 & 0xff_ffff,
            ticks: (word >> 64) as u64,
        }
    }
}

/// Only the difference from 1:1 goes through a double, which would round a time since 1970.
fn nanos(ticks: i64, each: f64) -> i64 {
    if each == 1.0 {
        ticks
    } else if each as i64 as f64 == each {
        ticks.saturating_mul(each as i64)
    } else {
        crate::model::nearest(ticks as f64 * each)
    }
    .clamp(-1 << 61, 1 << 61)
}

type Emit<'a> = dyn FnMut(Found) -> io::Result<()> + 'a;

struct Buffer<'a, 'e> {
    dump: &'a Dump,
    rank: u32,
    clocks: &'a RankDump,
    part: Part,
    faults: Faults,
    /// That of the innermost span that is open.
    outer_start: Option<i64>,
    emit: &'a mut Emit<'e>,
}

impl Buffer<'_, '_> {
    fn span(
        &mut self,
        name: Result<u16, u8>,
        (start, entry): (i64, Record),
        (end, exit): (i64, Option<Record>),
        row: usize,
    ) -> io::Result<()> {
        self.faults.lone_entries += u64::from(exit.is_none());
        let (is_cut, exit) = (exit.is_none(), exit.unwrap_or(entry));
        let bytes = if exit.bytes > 0 { exit.bytes } else { entry.bytes };
        let reserved = if let Part::Gpu(_) = self.part { exit.reserved.max(entry.reserved) } else { 0 };
        (self.emit)(Found {
            rank: self.rank,
            part: self.part,
            name,
            interval: (start, end.max(start)),
            bytes,
            reserved,
            is_cut,
            starts_with_outer: self.outer_start == Some(start),
            row,
        })
    }

    /// A record that begins no span, and ends none that is open.
    fn other(&mut self, record: Record, time: i64, row: usize) -> io::Result<()> {
        let meaning = self.dump.names.ids[usize::from(record.id)];
        if meaning.ends.is_some() {
            self.faults.lone_exits += 1;
            return Ok(());
        }
        self.faults.unknown_ids.extend(meaning.marks.is_none().then_some(record.id));
        self.span(meaning.marks.ok_or(record.id), (time, record), (time, Some(record)), row)
    }

    /// `fallback` is the host's time and the GPU's ticks to go by before the first sync.
    fn gpu(&mut self, content: &Content, fallback: (i64, Option<u64>)) -> io::Result<()> {
        let (names, (mut base, mut base_ticks), mut is_synced) = (&self.dump.names, fallback, false);
        let (mut open, mut rows, mut row): (Vec<(u16, (i64, Record))>, _, _) = (Vec::new(), vec![i64::MIN], 0);
        for record in content.records().iter().map(Record::new) {
            if Some(record.id) == names.sync_cpu {
                (base, base_ticks, is_synced) = (nanos(record.ticks as i64, self.clocks.cpu_nanos), None, true);
                continue;
            }
            let since = record.ticks.wrapping_sub(*base_ticks.get_or_insert(record.ticks)) as i64;
            if Some(record.id) == names.sync_gpu {
                continue;
            }
            self.faults.lacks_sync |= !is_synced;
            let mut time = (base + nanos(since, self.clocks.gpu_nanos)).clamp(0, 1 << 61);
            if open.is_empty() && rows.len() < DEEPEST {
                row = rows.iter().position(|&latest| latest <= time).unwrap_or(rows.len());
                rows.resize(rows.len().max(row + 1), i64::MIN);
            }
            time = time.max(rows[row]);
            rows[row] = time;
            let meaning = names.ids[usize::from(record.id)];
            if let Some(depth) = meaning.ends.and_then(|name| open.iter().rposition(|span| span.0 == name)) {
                while let Some((name, entry)) = open.pop() {
                    self.outer_start = open.last().map(|outer| outer.1.0);
                    self.span(Ok(name), entry, (time, (open.len() == depth).then_some(record)), row)?;
                    if open.len() == depth {
                        break;
                    }
                }
            } else if let Some(name) = meaning.begins {
                // No event holds one of its own kind, so that one's exit is missing.
                let depth = open.iter().position(|span| span.0 == name).unwrap_or(open.len());
                self.cut(&mut open, depth, time, row)?;
                open.push((name, (time, record)));
            } else {
                self.outer_start = open.last().map(|outer| outer.1.0);
                self.other(record, time, row)?;
            }
        }
        self.cut(&mut open, 0, rows[row], row)
    }

    /// Ends the open spans from `depth` inwards, whose exits are missing.
    fn cut(&mut self, open: &mut Vec<(u16, (i64, Record))>, depth: usize, time: i64, row: usize) -> io::Result<()> {
        while let Some((name, entry)) = (open.len() > depth).then(|| open.pop()).flatten() {
            self.outer_start = open.last().map(|outer| outer.1.0);
            self.span(Ok(name), entry, (time, None), row)?;
        }
        Ok(())
    }

    /// Several transfers are under way at once, each with its slot.
    fn cpu(&mut self, content: &Content) -> io::Result<()> {
        let (mut open, mut latest): (FxHashMap<(u16, u32), VecDeque<_>>, _) = (FxHashMap::default(), 0);
        for record in content.records().iter().map(Record::new) {
            let (time, meaning) =
                (nanos(record.ticks as i64, self.clocks.cpu_nanos).max(0), self.dump.names.ids[usize::from(record.id)]);
            latest = time.max(latest);
            match (
                meaning.ends.and_then(|name| Some((name, open.get_mut(&(name, record.reserved))?.pop_front()?))),
                meaning.begins,
            ) {
                (Some((name, entry)), _) => self.span(Ok(name), entry, (time, Some(record)), 0)?,
                (None, Some(name)) => open.entry((name, record.reserved)).or_default().push_back((time, record)),
                (None, None) => self.other(record, time, 0)?,
            }
        }
        let mut left: Vec<_> = open
            .into_iter()
            .flat_map(|((name, _), entries)| entries.into_iter().map(move |entry| (name, entry)))
            .collect();
        left.sort_by_key(|(name, (time, _))| (*time, *name));
        left.into_iter().try_for_each(|(name, entry)| self.span(Ok(name), entry, (latest, None), 0))
    }
}

impl Dump {
    /// The first time sync of a rank, or else its first time on the host.
    fn anchor(&self, clocks: &RankDump) -> Option<(i64, Option<u64>)> {
        let host = |record: Record| nanos(record.ticks as i64, clocks.cpu_nanos);
        let first = |(part, content): (Part, &Content)| match (part, content.records()) {
            (Part::Gpu(_), [sync, next, ..]) if Some(sync[0]) == self.names.sync_cpu => {
                Some((host(Record::new(sync)), Some(Record::new(next).ticks)))
            }
            (Part::Cpu(_), [first, ..]) => Some((host(Record::new(first)), None)),
            _ => None,
        };
        clocks.buffers().find_map(first)
    }

    /// Buffer by buffer. Returns warnings.
    pub fn replay(&self, emit: &mut Emit) -> io::Result<Vec<String>> {
        let any = self.ranks.values().find_map(|clocks| self.anchor(clocks)).map_or(0, |(time, _)| time);
        // Each kind once, with the first file that has it and how many do.
        let mut kinds: [Option<(String, usize)>; 6] = Default::default();
        for (&rank, clocks) in &self.ranks {
            let fallback = self.anchor(clocks).unwrap_or((any, None));
            for (part, content) in clocks.buffers() {
                let mut buffer =
                    Buffer { dump: self, rank, clocks, part, faults: Faults::default(), outer_start: None, emit };
                let capacity = if let Part::Gpu(_) = part {
                    buffer.gpu(content, fallback).map(|()| GPU_CAPACITY)
                } else {
                    buffer.cpu(content).map(|()| CPU_CAPACITY)
                }?;
                let Faults { unknown_ids, lone_exits, lone_entries, lacks_sync } = buffer.faults;
                let ids = || unknown_ids.iter().map(|id| format!("{id:#04x}")).collect::<Vec<_>>().join(", ");
                let faults = [
                    (content.bytes().len() % RECORD_BYTES != 0).then(|| "its last record is cut short, and is left out".to_owned()),
                    (!unknown_ids.is_empty()).then(|| format!("the unknown id {} is drawn as an instant: name its npkit_event.h with --npkit-header", ids())),
                    lacks_sync.then(|| "it has events before any time-sync record, so their durations are right and their place in time is a guess".to_owned()),
                    (lone_exits > 0).then(|| format!("exits with no entry are left out: {lone_exits}")),
                    (lone_entries > 0).then(|| format!("entries with no exit are drawn as incomplete: {lone_entries}")),
                    (content.records().len() == capacity).then(|| "it is full, so NPKit has dropped the events after these".to_owned()),
                ];
                for (kind, fault) in kinds.iter_mut().zip(faults).filter_map(|(kind, fault)| Some((kind, fault?))) {
                    kind.get_or_insert_with(|| (format!("{}: {fault}", content.path.display()), 0)).1 += 1;
                }
            }
        }
        Ok(kinds
            .into_iter()
            .flatten()
            .map(|(text, count)| if count > 1 { format!("{text} (and so in {} more files)", count - 1) } else { text })
            .collect())
    }
}
