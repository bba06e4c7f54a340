//! An export's kernels, copies, graphs, runtime calls and waits between streams.

use super::reading::{ProcessKey, Reading, thread_of};
use crate::input::profiled::process::{DeviceNumber, GpuWork, HostMoment, HostRange, RuntimeCall, WorkType};
use crate::input::sqlite::Field;
use crate::model::{LocalTime, StreamId, StreamWait};
use anyhow::Result;
use rustc_hash::FxHashMap;
use std::sync::Arc;

pub const KERNELS: &str = "CUPTI_ACTIVITY_KIND_KERNEL";
/// `CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_STREAM_WAIT_EVENT`.
const STREAM_WAITS_FOR_EVENT: i64 = 2;
/// A node is cloned when its graph is instantiated, and for each graph around that. More clones are a circle.
const MOST_CLONES: usize = 16;

pub fn read(reading: &mut Reading) {
    let mut nodes = GraphNodes::default();
    let outcomes = [
        nodes.read(reading),
        read_kernels(reading, &nodes),
        read_copies(reading, &nodes),
        read_fills(reading),
        read_graphs(reading),
        read_runtime_calls(reading),
        read_stream_waits(reading),
    ];
    for outcome in outcomes {
        reading.go_on_after(outcome);
    }
    if reading.untimed_work > 0 {
        let count = reading.untimed_work;
        reading.warnings.push(format!("{count} of its kernels and copies have impossible times, and are left out"));
    }
}

enum GraphNode {
    Captured(HostMoment),
    CloneOf(i64),
}

#[derive(Default)]
struct GraphNodes(FxHashMap<(ProcessKey, i64), GraphNode>);

impl GraphNodes {
    fn read(&mut self, reading: &Reading) -> Result<()> {
        let columns = ["start", "globalTid", "graphNodeId", "originalGraphNodeId"];
        reading.database.each_row("CUDA_GRAPH_NODE_EVENTS", columns, |[start, tid, id, original]| {
            let (Some(id), Some(made)) = (id.number(), reading.session.interval(start, start)) else { return };
            let key = (ProcessKey::of(tid), id);
            match original.number().filter(|&original| original != 0 && original != id) {
                Some(original) => _ = self.0.insert(key, GraphNode::CloneOf(original)),
                None => {
                    let moment = HostMoment { thread: thread_of(tid), time: made.start };
                    self.0.entry(key).or_insert(GraphNode::Captured(moment));
                }
            }
        })
    }

    fn captured(&self, process: ProcessKey, node: Field) -> Option<HostMoment> {
        let mut id = node.number()?;
        for _ in 0..MOST_CLONES {
            match *self.0.get(&(process, id))? {
                GraphNode::Captured(moment) => return Some(moment),
                GraphNode::CloneOf(original) => id = original,
            }
        }
        None
    }
}

/// The columns that every table of work on a GPU has.
struct WorkColumns<'a> {
    start: Field<'a>,
    end: Field<'a>,
    device: Field<'a>,
    stream: Field<'a>,
    correlation: Field<'a>,
}

impl WorkColumns<'_> {
    fn work(self, name: Arc<str>, work_type: WorkType, reading: &mut Reading) -> Option<GpuWork> {
        let Some(interval) = reading.session.interval(self.start, self.end) else {
            reading.untimed_work += 1;
            return None;
        };
        Some(GpuWork {
            name,
            work_type,
            interval,
            device: DeviceNumber(self.device.number().unwrap_or(0)),
            stream: self.stream.number().map(StreamId::new),
            correlation: self.correlation.number(),
            blocks: None,
            bytes: None,
            captured: None,
        })
    }
}

fn read_kernels(reading: &mut Reading, nodes: &GraphNodes) -> Result<()> {
    let columns = [
        "start",
        "end",
        "deviceId",
        "streamId",
        "correlationId",
        "globalPid",
        "demangledName",
        "shortName",
        "gridX",
        "graphNodeId",
    ];
    let unnamed = Arc::<str>::from("unnamed kernel");
    let mut without_names = 0;
    let outcome = reading.database.each_row(KERNELS, columns, |row| {
        let [start, end, device, stream, correlation, pid, long_name, short_name, blocks, node] = row;
        let long_name = reading.strings.get(long_name.number()).cloned();
        let name = long_name.or_else(|| reading.strings.get(short_name.number()).cloned());
        without_names += usize::from(name.is_none());
        let name = name.unwrap_or_else(|| unnamed.clone());
        if let Some(work) =
            (WorkColumns { start, end, device, stream, correlation }).work(name, WorkType::Kernel, reading)
        {
            let process = ProcessKey::of(pid);
            let work = GpuWork { blocks: blocks.number(), captured: nodes.captured(process, node), ..work };
            reading.process(process).add_work(work);
        }
    });
    if without_names > 0 {
        let effect = "so they count as compute even if they communicate";
        reading.warnings.push(format!("table StringIds lacks the names of {without_names} kernels, {effect}"));
    }
    outcome
}

/// By `CUDA_MEMCPY_KIND_*`, under the names that PyTorch's traces have.
fn copy_kind(number: Option<i64>) -> (&'static str, WorkType) {
    match number {
        Some(1 | 3 | 11) => ("Memcpy HtoD", WorkType::Memory),
        Some(2 | 4 | 12) => ("Memcpy DtoH", WorkType::Memory),
        Some(8) => ("Memcpy DtoD", WorkType::DeviceCopy),
        Some(10) => ("Memcpy PtoP", WorkType::DeviceCopy),
        _ => ("Memcpy", WorkType::Memory),
    }
}

fn read_copies(reading: &mut Reading, nodes: &GraphNodes) -> Result<()> {
    let columns =
        ["start", "end", "deviceId", "streamId", "correlationId", "globalPid", "bytes", "copyKind", "graphNodeId"];
    let mut names: FxHashMap<&str, Arc<str>> = FxHashMap::default();
    reading.database.each_row("CUPTI_ACTIVITY_KIND_MEMCPY", columns, |row| {
        let [start, end, device, stream, correlation, pid, bytes, kind, node] = row;
        let (name, work_type) = copy_kind(kind.number());
        let name = names.entry(name).or_insert_with(|| name.into()).clone();
        if let Some(work) = (WorkColumns { start, end, device, stream, correlation }).work(name, work_type, reading) {
            let process = ProcessKey::of(pid);
            let work = GpuWork { bytes: bytes.number(), captured: nodes.captured(process, node), ..work };
            reading.process(process).add_work(work);
        }
    })
}

fn read_fills(reading: &mut Reading) -> Result<()> {
    read_alike(reading, "CUPTI_ACTIVITY_KIND_MEMSET", "Memset", WorkType::Memory)
}

fn read_graphs(reading: &mut Reading) -> Result<()> {
    read_alike(reading, "CUPTI_ACTIVITY_KIND_GRAPH_TRACE", "CUDA graph", WorkType::Graph)?;
    if reading.processes.values().flat_map(|process| &process.work).any(|work| work.work_type == WorkType::Graph) {
        let warning = "its CUDA graphs were traced as wholes, so the compute and the communication inside them are \
                       missing, and count as idle time. Add --cuda-graph-trace=node to nsys profile";
        reading.warnings.push(warning.to_owned());
    }
    Ok(())
}

/// For a table whose rows all get one name.
fn read_alike(reading: &mut Reading, table: &str, name: &str, work_type: WorkType) -> Result<()> {
    let columns = ["start", "end", "deviceId", "streamId", "correlationId", "globalPid", "bytes"];
    let name = Arc::<str>::from(name);
    reading.database.each_row(table, columns, |[start, end, device, stream, correlation, pid, bytes]| {
        if let Some(work) =
            (WorkColumns { start, end, device, stream, correlation }).work(name.clone(), work_type, reading)
        {
            reading.process(ProcessKey::of(pid)).add_work(GpuWork { bytes: bytes.number(), ..work });
        }
    })
}

fn read_runtime_calls(reading: &mut Reading) -> Result<()> {
    let columns = ["start", "end", "globalTid", "correlationId", "nameId"];
    reading.database.each_row("CUPTI_ACTIVITY_KIND_RUNTIME", columns, |[start, end, tid, correlation, name]| {
        let Some(place) = reading.place(start, end, tid) else { return };
        let name = if reading.wanted.drawn_spans { reading.strings.get(name.number()).cloned() } else { None };
        let process = reading.process(ProcessKey::of(tid));
        process.extend_to(place.interval);
        process.ranges.extend(name.map(|name| HostRange { name, place }));
        process.runtime_calls.extend(correlation.number().map(|correlation| RuntimeCall { correlation, place }));
    })
}

/// A call of `cudaEventRecord`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct EventRecord {
    process: ProcessKey,
    event: i64,
    time: LocalTime,
    stream: StreamId,
}

/// Returns them in order. The runtime's calls must have been read.
fn read_event_records(reading: &mut Reading) -> Result<Vec<EventRecord>> {
    for process in reading.processes.values_mut() {
        RuntimeCall::sort(&mut process.runtime_calls);
    }
    let mut records = Vec::new();
    let columns = ["globalPid", "eventId", "streamId", "correlationId"];
    reading.database.each_row("CUPTI_ACTIVITY_KIND_CUDA_EVENT", columns, |[pid, event, stream, correlation]| {
        let process = ProcessKey::of(pid);
        if let (Some(event), Some(stream)) = (event.number(), stream.number().map(StreamId::new))
            && let Some(call) = RuntimeCall::find(&reading.process(process).runtime_calls, correlation.number())
        {
            records.push(EventRecord { process, event, time: call.interval.start, stream });
        }
    })?;
    records.sort_unstable();
    Ok(records)
}

/// A stream waits for the latest record of an event.
fn read_stream_waits(reading: &mut Reading) -> Result<()> {
    let records = read_event_records(reading)?;
    if records.is_empty() {
        return Ok(());
    }
    let columns = ["start", "globalPid", "streamId", "syncType", "eventId"];
    reading.database.each_row(
        "CUPTI_ACTIVITY_KIND_SYNCHRONIZATION",
        columns,
        |[start, pid, stream, sync_type, event]| {
            let process = ProcessKey::of(pid);
            if sync_type.number() == Some(STREAM_WAITS_FOR_EVENT)
                && let (Some(event), Some(waiting)) = (event.number(), stream.number().map(StreamId::new))
                && let Some(requested) = reading.session.interval(start, start).map(|wait| wait.start)
                && let Some(record) = latest_record(&records, process, event, requested)
            {
                let wait = StreamWait { waiting, awaited: record.stream, recorded: record.time, requested };
                reading.process(process).stream_waits.push(wait);
            }
        },
    )
}

fn latest_record(records: &[EventRecord], process: ProcessKey, event: i64, before: LocalTime) -> Option<&EventRecord> {
    let count =
        records.partition_point(|record| (record.process, record.event, record.time) <= (process, event, before));
    records[..count].last().filter(|record| record.process == process && record.event == event)
}
