//! rocprofv3's events, which are the same in all of its formats.

use crate::input::parsed::Wanted;
use crate::input::profiled::process::{
    self, DeviceNumber, GpuWork, HostRange, LibraryCall, LibraryFunction, OnThread, ProfiledProcess, RuntimeCall,
    WorkType, is_measured_range,
};
use crate::model::{StreamId, ThreadId};
use rustc_hash::FxHashSet;
use std::path::Path;
use std::sync::Arc;

/// HIP runs many copies and fills as kernels of its own, whose names start so.
const HIPS_OWN_KERNELS: &str = "__amd_rocclr_";

/// What every event has. The times are nanoseconds since the host was booted.
#[derive(Clone, Copy)]
pub struct Stamp {
    pub start: Option<i64>,
    pub end: Option<i64>,
    pub correlation: Option<u64>,
}

/// Where a kernel or a copy ran. An agent is numbered among all of its host's CPUs and GPUs.
#[derive(Clone, Copy)]
pub struct Agent {
    pub number: Option<u32>,
    /// Before ROCm 7 only the hardware queue is known.
    pub stream: Option<u32>,
}

/// A kernel's size in its first dimension. rocprofv3 counts the grid in threads.
#[derive(Clone, Copy)]
pub struct Grid {
    pub threads: Option<u32>,
    pub threads_in_block: Option<u32>,
}

/// Builds one process.
pub struct Events {
    pub process: ProfiledProcess,
    wanted: Wanted,
    names: FxHashSet<Arc<str>>,
    untimed: usize,
}

impl Events {
    pub fn new(path: &Path, wanted: Wanted) -> Events {
        let process = ProfiledProcess { path: path.to_owned(), ..ProfiledProcess::default() };
        Events { process, wanted, names: FxHashSet::default(), untimed: 0 }
    }

    fn name(&mut self, text: &str) -> Arc<str> {
        if let Some(known) = self.names.get(text) {
            return known.clone();
        }
        let name = Arc::<str>::from(text);
        self.names.insert(name.clone());
        name
    }

    pub fn name_agent(&mut self, number: u32, gpu_index: Option<u32>, product: &str) {
        let name = gpu_index.map_or_else(|| format!("agent {number}"), |index| format!("GPU {index}"));
        let name = if product.is_empty() { name } else { format!("{name}: {product}") };
        self.process.device_names.insert(DeviceNumber(number), name);
    }

    fn work(&mut self, name: &str, work_type: WorkType, stamp: Stamp, agent: Agent) -> Option<GpuWork> {
        let interval = stamp.start.zip(stamp.end).and_then(|(start, end)| process::interval(start, end));
        self.untimed += usize::from(interval.is_none());
        Some(GpuWork {
            name: self.name(name),
            work_type,
            interval: interval?,
            device: DeviceNumber(agent.number.unwrap_or(0)),
            stream: agent.stream.map(StreamId::new),
            correlation: stamp.correlation.filter(|&correlation| correlation != 0),
            blocks: None,
            bytes: None,
            captured: None,
        })
    }

    pub fn add_kernel(&mut self, name: &str, stamp: Stamp, agent: Agent, grid: Grid) {
        let work_type = match name.strip_prefix(HIPS_OWN_KERNELS) {
            Some(own) if own.starts_with("copy") || own.starts_with("fill") => WorkType::Memory,
            _ => WorkType::Kernel,
        };
        if let Some(work) = self.work(name.trim_end_matches(".kd"), work_type, stamp, agent) {
            let blocks = grid.threads.zip(grid.threads_in_block).and_then(|(all, each)| all.checked_div(each));
            self.process.add_work(GpuWork { blocks, ..work });
        }
    }

    /// `direction` is like `MEMORY_COPY_HOST_TO_DEVICE`.
    pub fn add_copy(&mut self, direction: &str, stamp: Stamp, source: Agent, target: Option<u32>, bytes: Option<u64>) {
        let agent = if direction.contains("HOST_TO") { Agent { number: target, ..source } } else { source };
        let work_type = if direction.ends_with("DEVICE_TO_DEVICE") { WorkType::DeviceCopy } else { WorkType::Memory };
        if let Some(work) = self.work(direction, work_type, stamp, agent) {
            self.process.add_work(GpuWork { bytes, ..work });
        }
    }

    /// `domain` is like `RCCL_API`, `HIP_RUNTIME_API_EXT` or `MARKER_CORE_RANGE_API`.
    pub fn add_call(&mut self, domain: &str, name: &str, thread: Option<u32>, stamp: Stamp) {
        let Some(interval) = stamp.start.zip(stamp.end).and_then(|(start, end)| process::interval(start, end)) else {
            return;
        };
        let place = OnThread { thread: ThreadId::new(thread.unwrap_or(0)), interval };
        self.process.extend_to(interval);
        if self.wanted.drawn_spans || is_measured_range(name) {
            let name = self.name(name);
            self.process.ranges.push(HostRange { name, place });
        }
        let function =
            name.strip_prefix("nccl").and_then(LibraryFunction::named).filter(|_| domain.starts_with("RCCL"));
        self.process.library_calls.extend(function.map(|function| LibraryCall { place, function }));
        // A kernel has the number of the innermost traced call around its launch, which is RCCL's if HIP wasn't traced.
        if domain.starts_with("HIP") || domain.starts_with("HSA") || function.is_some() {
            self.process.runtime_calls.extend(stamp.correlation.map(|correlation| RuntimeCall { correlation, place }));
        }
    }

    /// `machine` tells the process's host from others, where its name is unknown.
    pub fn finish(mut self, machine: &str, warnings: &mut Vec<String>) -> Option<ProfiledProcess> {
        if self.untimed > 0 {
            warnings
                .push(format!("{} of its kernels and copies have impossible times, and are left out", self.untimed));
        }
        let process = &mut self.process;
        process.clock = format!("uptime of {}", process.host.as_deref().unwrap_or(machine));
        for &GpuWork { device, .. } in &process.work {
            process.device_names.entry(device).or_insert_with(|| format!("agent {}", device.0));
        }
        process.extent.is_some().then_some(self.process)
    }
}

/// What one file, or one set of CSV files, holds.
#[derive(Default)]
pub struct Recorded {
    pub processes: Vec<ProfiledProcess>,
    pub warnings: Vec<String>,
}

impl Recorded {
    pub fn add(&mut self, events: Events, machine: &str) {
        self.processes.extend(events.finish(machine, &mut self.warnings));
    }
}
