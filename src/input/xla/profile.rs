//! What one profile holds, whichever form it came in.

use super::hlo::Program;
use crate::input::parsed::Wanted;
use crate::model::{Interval, LocalTime};
use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;
use serde_json::{Map, Value};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

/// The only stats that a timeline shows. Others may hold anything, a job's environment included.
const SHOWN_STATS: [&str; 7] =
    ["hlo_op", "hlo_module", "program_id", "correlation_id", "kernel_details", "memcpy_details", "step_num"];

#[derive(Default)]
pub struct Profile {
    pub path: PathBuf,
    pub host: Option<String>,
    pub pid: Option<u32>,
    /// Its times count from 1970, and not from the profile's start.
    pub has_wall_clock: bool,
    /// Some of its devices may be lost.
    pub is_damaged: bool,
    pub has_tpu: bool,
    pub devices: Vec<Device>,
    pub threads: Vec<Line>,
    /// By their `program_id`.
    pub programs: FxHashMap<u64, Program>,
    /// These don't name the file.
    pub warnings: Vec<String>,
}

pub struct Device {
    /// Its number within the process.
    pub ordinal: u32,
    pub is_gpu: bool,
    pub model: Option<String>,
    pub lines: Vec<Line>,
}

/// A stream or a thread.
#[derive(Default)]
pub struct Line {
    pub id: u32,
    pub name: String,
    pub events: Vec<Event>,
}

#[derive(Clone, Default)]
pub struct Event {
    pub name: Arc<str>,
    pub interval: Interval<LocalTime>,
    /// Equal for a kernel and its launch.
    pub correlation: Option<u64>,
    /// The name of the HLO instruction that it runs.
    pub instruction: Option<Arc<str>>,
    pub program: Option<u64>,
    /// Equal for the kernels of one execution of an instruction.
    pub scope: Option<u64>,
    /// The CPU device that it runs for.
    pub ordinal: Option<u32>,
    pub step: Option<u64>,
    pub is_memory: bool,
    pub is_whole_graph: bool,
    /// A JSON object.
    pub arguments: Option<Box<str>>,
}

pub enum StatValue {
    Number(u64),
    Text(Arc<str>),
}

impl StatValue {
    pub fn number(&self) -> Option<u64> {
        match self {
            StatValue::Number(number) => Some(*number),
            StatValue::Text(text) => text.parse().ok(),
        }
    }

    pub fn into_text(self) -> Arc<str> {
        match self {
            StatValue::Number(number) => number.to_string().into(),
            StatValue::Text(text) => text,
        }
    }

    fn to_json(&self) -> Value {
        match self {
            StatValue::Number(number) => (*number).into(),
            StatValue::Text(text) => (**text).into(),
        }
    }
}

/// Makes an event of its stats.
pub struct EventBuilder {
    event: Event,
    shown: Option<Map<String, Value>>,
}

impl EventBuilder {
    pub fn new(name: Arc<str>, interval: Interval<LocalTime>, wanted: Wanted) -> EventBuilder {
        EventBuilder { event: Event { name, interval, ..Event::default() }, shown: wanted.drawn_spans.then(Map::new) }
    }

    /// `value` is called only for a stat that is needed.
    pub fn add(&mut self, stat: &str, mut value: impl FnMut() -> Option<StatValue>) {
        let event = &mut self.event;
        match stat {
            "correlation_id" => event.correlation = value().and_then(|value| value.number()),
            "hlo_op" => event.instruction = value().map(StatValue::into_text),
            "program_id" => event.program = value().and_then(|value| value.number()),
            "scope_range_id" => event.scope = value().and_then(|value| value.number()),
            "device_ordinal" => event.ordinal = value().and_then(|value| value.number()?.try_into().ok()),
            "step_num" => event.step = value().and_then(|value| value.number()),
            "memcpy_details" | "memset_details" | "memalloc_details" | "memfree_details" => event.is_memory = true,
            "cuda_graph_exec_id" => event.is_whole_graph = true,
            _ => {}
        }
        if let Some(shown) = self.shown.as_mut().filter(|_| SHOWN_STATS.contains(&stat)) {
            shown.extend(value().map(|value| (stat.to_owned(), value.to_json())));
        }
    }

    /// None for an event on the host that only a timeline would show, unless one is being made.
    pub fn finish(self, is_on_device: bool) -> Option<Event> {
        let EventBuilder { mut event, shown } = self;
        let is_measured = event.correlation.is_some() || event.step.is_some() || event.is_of_cpu_device();
        let is_needed = is_on_device || is_measured || shown.is_some();
        event.arguments = shown.filter(|shown| !shown.is_empty()).map(|shown| Value::Object(shown).to_string().into());
        is_needed.then_some(event)
    }
}

impl Event {
    fn is_of_cpu_device(&self) -> bool {
        self.ordinal.is_some() && self.instruction.is_some() && self.correlation.is_none()
    }
}

/// What a plane's name says, such as `/device:GPU:3`. XProf puts the host's name before it.
#[derive(Clone, Copy, PartialEq)]
pub enum PlaneKind {
    Gpu(u32),
    Tpu,
    Host,
    Other,
}

impl PlaneKind {
    pub fn of(name: &str) -> PlaneKind {
        if let Some((_, rest)) = name.split_once("/device:GPU:") {
            let digits = rest.split(|letter: char| !letter.is_ascii_digit()).next().unwrap_or_default();
            digits.parse().map_or(PlaneKind::Other, PlaneKind::Gpu)
        } else if name.contains("/device:TPU:") {
            PlaneKind::Tpu
        } else if name.contains("/host:CPU") {
            PlaneKind::Host
        } else {
            PlaneKind::Other
        }
    }
}

impl Line {
    /// A GPU's other lines, such as `XLA Ops` and `Steps`, are derived from its streams.
    pub fn is_stream(&self) -> bool {
        self.name.is_empty() || self.name.starts_with("Stream")
    }
}

impl Profile {
    /// Keeps the GPUs that did anything. Without any, the CPU's devices take their place.
    pub fn settle_devices(&mut self) -> Result<()> {
        ensure!(!self.has_tpu, "it is a profile of TPUs, and only GPUs and CPUs are supported");
        self.devices.retain(|gpu| gpu.lines.iter().any(|line| line.is_stream() && !line.events.is_empty()));
        if self.devices.is_empty() {
            self.devices = self.take_cpu_devices();
        }
        let cause = self.warnings.first().map_or("it has no events", String::as_str);
        ensure!(!self.devices.is_empty() || (!self.is_damaged && !self.threads.is_empty()), "{cause}");
        self.devices.sort_by_key(|device| device.ordinal);
        for line in self.devices.iter_mut().flat_map(|device| &mut device.lines) {
            line.events.sort_by_key(|event| event.interval);
        }
        if self
            .devices
            .iter()
            .flat_map(|gpu| &gpu.lines)
            .flat_map(|line| &line.events)
            .any(|event| event.is_whole_graph)
        {
            let warning = "it has CUDA graphs without their kernels, so any communication in those counts as compute";
            self.warnings.push(warning.to_owned());
        }
        Ok(())
    }

    /// A CPU device's instructions run on any thread of a pool. Those that hold others, such as loops, stay with their thread.
    fn take_cpu_devices(&mut self) -> Vec<Device> {
        let mut by_ordinal: BTreeMap<u32, Vec<Event>> = BTreeMap::new();
        for thread in &mut self.threads {
            let mut executed = Vec::from_iter(thread.events.extract_if(.., |event| event.is_of_cpu_device()));
            executed.sort_by_key(|event| (event.interval.start, std::cmp::Reverse(event.interval.end)));
            let mut executed = executed.into_iter().peekable();
            while let Some(event) = executed.next() {
                let holds_next = executed.peek().is_some_and(|next| next.interval.start < event.interval.end);
                match event.ordinal.filter(|_| !holds_next) {
                    Some(ordinal) => by_ordinal.entry(ordinal).or_default().push(event),
                    None => thread.events.push(event),
                }
            }
        }
        let mut devices = Vec::new();
        for (ordinal, events) in by_ordinal {
            devices.push(Device {
                ordinal,
                is_gpu: false,
                model: None,
                lines: vec![Line { events, ..Line::default() }],
            });
        }
        devices
    }

    /// From the first to the last event of its devices.
    pub fn extent(&self) -> Option<Interval<LocalTime>> {
        let lines = self.devices.iter().flat_map(|device| &device.lines);
        lines.flat_map(|line| &line.events).map(|event| event.interval).reduce(Interval::hull)
    }
}
