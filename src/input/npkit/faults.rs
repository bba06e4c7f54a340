//! Warnings about a dump's buffers: each kind once, with the first file that has it and how many others do.

use super::dump::BufferId;
use super::rank::ReplayedBuffer;
use super::record::RECORD_BYTES;

/// NPKit drops what doesn't fit into a buffer of so many records.
const GPU_CAPACITY: usize = 1 << 16;
const CPU_CAPACITY: usize = 1 << 21;

/// Says what is wrong with a buffer, if it has one kind of fault.
type Check = fn(&ReplayedBuffer) -> Option<String>;

const CHECKS: [Check; 6] = [cut_record, unknown_ids, missing_sync, lone_exits, lone_entries, full_buffer];

pub fn warnings(buffers: &[&ReplayedBuffer]) -> Vec<String> {
    let mut warnings = Vec::new();
    for check in CHECKS {
        let mut faulty = buffers.iter().filter_map(|buffer| Some((&buffer.file.path, check(buffer)?)));
        let Some((path, fault)) = faulty.next() else { continue };
        warnings.push(match faulty.count() {
            0 => format!("{}: {fault}", path.display()),
            others => format!("{}: {fault} (and so in {others} more files)", path.display()),
        });
    }
    warnings
}

fn cut_record(buffer: &ReplayedBuffer) -> Option<String> {
    let is_cut = !buffer.file.bytes().len().is_multiple_of(RECORD_BYTES);
    is_cut.then(|| "its last record is cut short, and is left out".to_owned())
}

fn unknown_ids(buffer: &ReplayedBuffer) -> Option<String> {
    let ids = Vec::from_iter(buffer.faults.unknown_ids.iter().map(|id| format!("{id:#04x}"))).join(", ");
    (!ids.is_empty())
        .then(|| format!("the unknown id {ids} is drawn as an instant: name its npkit_event.h with --npkit-header"))
}

fn missing_sync(buffer: &ReplayedBuffer) -> Option<String> {
    let text = "it has events before any time-sync record, so skew is unknown, a collective lasts as long as its longest \
         channel, and the place of spans in time is a guess";
    buffer.faults.lacks_sync.then(|| text.to_owned())
}

fn lone_exits(buffer: &ReplayedBuffer) -> Option<String> {
    let count = buffer.faults.lone_exits;
    (count > 0).then(|| format!("exits with no entry are left out: {count}"))
}

fn lone_entries(buffer: &ReplayedBuffer) -> Option<String> {
    let count = buffer.faults.lone_entries;
    (count > 0).then(|| format!("entries with no exit are drawn as incomplete: {count}"))
}

fn full_buffer(buffer: &ReplayedBuffer) -> Option<String> {
    let capacity = match buffer.id {
        BufferId::Gpu { .. } => GPU_CAPACITY,
        BufferId::Cpu { .. } => CPU_CAPACITY,
    };
    (buffer.file.records().len() == capacity)
        .then(|| "it is full, so NPKit has dropped the events after these".to_owned())
}
