//! An export's NVTX ranges, and the calls of NCCL among them.
//!
//! NCCL marks each of its functions with a range of that name. With `--trace=nccl`, Nsight's profiler plugin adds a range
//! for each group of calls, one for each call, and on request one in which NCCL schedules that call.

use super::payloads::{Payload, Schemas};
use super::reading::{ProcessKey, Reading, Strings};
use crate::input::capture::method_named;
use crate::input::profiled::process::{
    CalledOperation, DeviceNumber, HostRange, LibraryCall, LibraryFunction, Membership, OnThread, ProfiledProcess,
    index_around, is_measured_range,
};
use crate::input::sqlite::{Database, Field};
use crate::model::{Interval, datatype};
use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub const EVENTS: &str = "NVTX_EVENTS";
/// `NvtxStartEndRange`, which the plugin uses. NCCL itself pushes and pops.
const START_END_RANGE: i64 = 60;
const PLUGINS_GROUP: &str = "API Group";
const PLUGINS_SCHEDULING: &str = "GroupRuntime";
/// A mark with this name tells of a communicator.
const PLUGINS_START: &str = "NCCL plugin init";
/// So many ranges take a few milliseconds to read.
const FIRST_RANGES: i64 = 2000;

pub fn read(reading: &mut Reading) {
    let mut schemas = Schemas::default();
    let outcome = schemas.read(reading.database);
    reading.go_on_after(outcome);

    let mut nccl: BTreeMap<ProcessKey, NcclRanges> = BTreeMap::new();
    let columns = ["start", "end", "eventType", "text", "textId", "domainId", "globalTid", "jsonText", "binaryData"];
    let outcome = reading.database.each_row(EVENTS, columns, |row| {
        let [start, end, event_type, text, text_id, domain, tid, json, blob] = row;
        let text = text.text();
        let registered = if text.is_none() { reading.strings.get(text_id.number()).cloned() } else { None };
        let Some(name) = text.as_deref().or(registered.as_deref()) else { return };
        let process = ProcessKey::of(tid);
        let place = reading.place(start, end, tid);
        if let Some(place) = place {
            add_range(reading, process, name, registered.as_ref(), place);
        }
        let is_plugins = event_type.number() == Some(START_END_RANGE);
        if let Some(marker) = Marker::named(name, is_plugins) {
            let payload = payload(json, blob, domain, &schemas);
            nccl.entry(process).or_default().add(marker, place, payload, &mut reading.strings);
        }
    });
    reading.go_on_after(outcome);
    for (process, ranges) in nccl {
        ranges.add_to(reading.process(process));
    }
}

/// The hashes of the communicators in the first ranges. Each run has hashes of its own.
pub fn first_comms(database: &Database) -> Result<BTreeSet<u64>> {
    let mut schemas = Schemas::default();
    schemas.read(database)?;
    let mut hashes = BTreeSet::new();
    database.first_rows(EVENTS, FIRST_RANGES, ["jsonText", "binaryData", "domainId"], |[json, blob, domain]| {
        hashes.extend(payload(json, blob, domain, &schemas).comm.filter(|&hash| hash != 0));
    })?;
    Ok(hashes)
}

fn add_range(reading: &mut Reading, process: ProcessKey, name: &str, registered: Option<&Arc<str>>, place: OnThread) {
    let is_wanted = reading.wanted.drawn_spans || is_measured_range(name);
    let process = reading.process(process);
    process.extend_to(place.interval);
    if is_wanted {
        process.ranges.push(HostRange { name: registered.cloned().unwrap_or_else(|| name.into()), place });
    }
}

fn payload(json: Field, blob: Field, domain: Field, schemas: &Schemas) -> Payload {
    match json.text().filter(|json| !json.is_empty()) {
        Some(json) => Payload::from_json(&json),
        None => schemas.decode(domain.number().unwrap_or(0), blob.bytes().unwrap_or_default()),
    }
}

/// What one of NCCL's ranges stands for.
enum Marker {
    Call(LibraryFunction),
    /// It makes or ends a communicator.
    Comm,
    PluginsGroup,
    PluginsScheduling,
    PluginsOperation(CalledOperation),
}

impl Marker {
    fn named(name: &str, is_plugins: bool) -> Option<Marker> {
        if name.starts_with("ncclComm") || name == PLUGINS_START {
            return Some(Marker::Comm);
        }
        if let Some(function) = name.strip_prefix("nccl") {
            return LibraryFunction::named(function).map(Marker::Call);
        }
        match name {
            _ if !is_plugins => None,
            PLUGINS_GROUP => Some(Marker::PluginsGroup),
            PLUGINS_SCHEDULING => Some(Marker::PluginsScheduling),
            _ => match LibraryFunction::named(name)? {
                LibraryFunction::Operation(operation) => Some(Marker::PluginsOperation(operation)),
                _ => None,
            },
        }
    }
}

struct PluginsOperation {
    place: OnThread,
    call_id: Option<u64>,
    operation: CalledOperation,
}

/// NCCL's ranges in one process.
#[derive(Default)]
struct NcclRanges {
    calls: Vec<LibraryCall>,
    /// In the order in which the export first names them.
    memberships: Vec<Membership>,
    known_memberships: FxHashSet<Membership>,
    groups: Vec<OnThread>,
    schedulings: Vec<OnThread>,
    plugins_operations: Vec<PluginsOperation>,
}

impl NcclRanges {
    /// A mark has no place, and neither has a range that never ended.
    fn add(&mut self, marker: Marker, place: Option<OnThread>, payload: Payload, strings: &mut Strings) {
        if let Some(membership) = membership(payload).filter(|&membership| self.known_memberships.insert(membership)) {
            self.memberships.push(membership);
        }
        let Some(place) = place else { return };
        match marker {
            Marker::Call(LibraryFunction::Operation(operation)) => {
                let function = LibraryFunction::Operation(with_arguments(operation, payload, strings));
                self.calls.push(LibraryCall { place, function });
            }
            Marker::Call(function) => self.calls.push(LibraryCall { place, function }),
            Marker::Comm => {}
            Marker::PluginsGroup => self.groups.push(place),
            Marker::PluginsScheduling => self.schedulings.push(place),
            Marker::PluginsOperation(operation) => {
                let operation = with_arguments(operation, payload, strings);
                self.plugins_operations.push(PluginsOperation { place, call_id: payload.call_id, operation });
            }
        }
    }

    fn add_to(mut self, process: &mut ProfiledProcess) {
        self.groups.sort_unstable();
        self.schedulings.sort_unstable();
        let (called, scheduled): (Vec<_>, Vec<_>) =
            self.plugins_operations.iter().partition(|range| self.is_call(range));
        let scheduled =
            FxHashMap::from_iter(scheduled.iter().filter_map(|range| Some((range.call_id?, range.operation))));
        for &PluginsOperation { place, call_id, mut operation } in called {
            if let Some(&scheduled) = call_id.and_then(|id| scheduled.get(&id)) {
                operation.complete_from(scheduled);
            }
            process.library_calls.push(LibraryCall { place, function: LibraryFunction::Operation(operation) });
        }
        for &OnThread { thread, interval } in &self.groups {
            for (time, function) in
                [(interval.start, LibraryFunction::GroupStart), (interval.end, LibraryFunction::GroupEnd)]
            {
                let place = OnThread { thread, interval: Interval::new(time, time) };
                process.library_calls.push(LibraryCall { place, function });
            }
        }
        process.library_calls.append(&mut self.calls);
        process.memberships = self.memberships;
    }

    /// A call and its scheduling have the same name.
    fn is_call(&self, range: &PluginsOperation) -> bool {
        let start = range.place.start();
        index_around(&self.groups, start, |&group| group).is_some()
            && index_around(&self.schedulings, start, |&scheduling| scheduling).is_none()
    }
}

fn narrow(number: Option<u64>) -> Option<u32> {
    // NCCL's ranks are signed, and -1 stands for none.
    number.and_then(|number| i32::try_from(number).ok()).map(i32::cast_unsigned)
}

fn membership(payload: Payload) -> Option<Membership> {
    Some(Membership {
        comm: payload.comm.filter(|&hash| hash != 0)?,
        size: narrow(payload.comm_size).filter(|&size| size > 0)?,
        position: narrow(payload.rank),
        device: narrow(payload.device).map(DeviceNumber),
    })
}

fn string(id: Option<u64>, strings: &mut Strings) -> Option<Arc<str>> {
    strings.get(id.map(u64::cast_signed)).cloned()
}

fn with_arguments(operation: CalledOperation, payload: Payload, strings: &mut Strings) -> CalledOperation {
    let datatype = string(payload.datatype, strings).and_then(|name| datatype::named(name.strip_prefix("nccl")?));
    let counted_bytes = payload.count.zip(datatype).and_then(|(count, datatype)| count.checked_mul(datatype.bytes));
    CalledOperation {
        op: operation.op,
        comm: payload.comm.filter(|&hash| hash != 0),
        message_bytes: payload.message_bytes.or(counted_bytes),
        datatype: datatype.map(|datatype| datatype.name),
        peer: narrow(payload.peer),
        seq: payload.seq,
        algorithm: string(payload.algorithm, strings).and_then(|name| method_named(&name)),
        protocol: string(payload.protocol, strings).and_then(|name| method_named(&name)),
    }
}
