//! `xplane.pb`: a plane for each device and for the host, with lines of events. Each part is decoded by itself, so that
//! damage costs only that part, and no more than one event is held in protobuf's form.

use super::hlo::Program;
use super::profile::{Device, EventBuilder, Line, PlaneKind, Profile, StatValue};
use crate::input::parsed::Wanted;
use crate::input::text::{self, Decoded, FileBytes};
use crate::model::{Interval, LocalTime, Nanos};
use prost::Message;
use prost::bytes::Bytes;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::sync::Arc;

/// The first plane's name ends within so many bytes.
pub const START_BYTES: u64 = 256;
const PICOS_PER_NANO: i64 = 1000;
/// The key of field 1, which holds a message.
const PLANE_KEY: u8 = 0x0a;
const PROGRAMS_PLANE: &str = "/host:metadata";
const ENVIRONMENT_PLANE: &str = "Task Environment";

#[derive(Message)]
struct XSpace {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    planes: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "2")]
    errors: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "3")]
    warnings: Vec<Bytes>,
    #[prost(string, repeated, tag = "4")]
    hostnames: Vec<String>,
}

#[derive(Message)]
struct XPlane {
    #[prost(string, tag = "2")]
    name: String,
    #[prost(bytes = "bytes", repeated, tag = "3")]
    lines: Vec<Bytes>,
    #[prost(btree_map = "int64, message", tag = "4")]
    event_metadata: BTreeMap<i64, XMetadata>,
    #[prost(btree_map = "int64, message", tag = "5")]
    stat_metadata: BTreeMap<i64, XMetadata>,
    #[prost(message, repeated, tag = "6")]
    stats: Vec<XStat>,
}

/// Of an event or of a stat. Only an event's has stats.
#[derive(PartialEq, Message)]
struct XMetadata {
    #[prost(bytes = "bytes", tag = "2")]
    name: Bytes,
    #[prost(message, repeated, tag = "5")]
    stats: Vec<XStat>,
}

#[derive(Message)]
struct XLine {
    #[prost(int64, tag = "1")]
    id: i64,
    #[prost(bytes = "bytes", tag = "2")]
    name: Bytes,
    #[prost(int64, tag = "3")]
    timestamp_ns: i64,
    #[prost(bytes = "bytes", repeated, tag = "4")]
    events: Vec<Bytes>,
}

#[derive(Message)]
struct XEvent {
    #[prost(int64, tag = "1")]
    metadata_id: i64,
    #[prost(int64, tag = "2")]
    offset_ps: i64,
    #[prost(int64, tag = "3")]
    duration_ps: i64,
    #[prost(message, repeated, tag = "4")]
    stats: Vec<XStat>,
}

#[derive(PartialEq, Message)]
struct XStat {
    #[prost(int64, tag = "1")]
    metadata_id: i64,
    #[prost(uint64, optional, tag = "3")]
    unsigned: Option<u64>,
    #[prost(int64, optional, tag = "4")]
    signed: Option<i64>,
    #[prost(bytes = "bytes", optional, tag = "5")]
    text: Option<Bytes>,
    #[prost(bytes = "bytes", optional, tag = "6")]
    bytes: Option<Bytes>,
    /// The stat whose name is this one's text.
    #[prost(int64, optional, tag = "7")]
    reference: Option<i64>,
}

/// Protobuf has no signature, so a file is known by the name of its first plane.
pub fn starts(bytes: &[u8]) -> bool {
    let Some((&PLANE_KEY, mut rest)) = bytes[..bytes.len().min(START_BYTES as usize)].split_first() else {
        return false;
    };
    let Ok(length) = prost::decode_length_delimiter(&mut rest) else { return false };
    let name = decode_partly::<XPlane>(Bytes::copy_from_slice(&rest[..length.min(rest.len())]), &mut false).name;
    name.starts_with("/host:") || name.starts_with("/device:") || name == ENVIRONMENT_PLANE
}

/// The fields before any damage.
fn decode_partly<M: Message + Default>(bytes: Bytes, is_damaged: &mut bool) -> M {
    let mut message = M::default();
    *is_damaged |= message.merge(bytes).is_err();
    message
}

/// A plane, with its names ready to be shared.
struct Plane {
    fields: XPlane,
    stat_names: FxHashMap<i64, Arc<str>>,
    event_names: FxHashMap<i64, Arc<str>>,
}

impl Plane {
    fn new(fields: XPlane) -> Plane {
        let names = |all: &BTreeMap<i64, XMetadata>| {
            all.iter().map(|(&id, metadata)| (id, Arc::from(text::as_str(&metadata.name)))).collect()
        };
        Plane { stat_names: names(&fields.stat_metadata), event_names: names(&fields.event_metadata), fields }
    }

    fn value(&self, stat: &XStat) -> Option<StatValue> {
        if let Some(reference) = stat.reference {
            return self.stat_names.get(&reference).cloned().map(StatValue::Text);
        }
        let number = stat.unsigned.or_else(|| stat.signed?.try_into().ok()).map(StatValue::Number);
        number.or_else(|| Some(StatValue::Text(text::as_str(stat.text.as_ref()?).into())))
    }

    fn named<'a>(&self, stats: &'a [XStat], name: &str) -> Option<&'a XStat> {
        stats.iter().find(|stat| self.stat_names.get(&stat.metadata_id).is_some_and(|own| **own == *name))
    }

    fn stat(&self, name: &str) -> Option<StatValue> {
        self.value(self.named(&self.fields.stats, name)?)
    }

    fn time(&self, name: &str) -> Option<LocalTime> {
        Some(LocalTime(self.stat(name)?.number()?.try_into().ok()?)).filter(|&time| time < LocalTime::LATEST)
    }

    /// The programs with these ids. Each is named such as `jit_step(12)`.
    fn programs(&self, ids: &FxHashSet<u64>, is_damaged: &mut bool) -> FxHashMap<u64, Program> {
        let mut programs = FxHashMap::default();
        for metadata in self.fields.event_metadata.values() {
            let name = text::as_str(&metadata.name);
            let id = name.rsplit('(').next().and_then(|id| id.strip_suffix(')')?.parse().ok());
            let hlo = metadata.stats.iter().find_map(|stat| stat.bytes.clone());
            if let (Some(id), Some(hlo)) = (id.filter(|id| ids.contains(id)), hlo) {
                let program = Program::decode(hlo);
                *is_damaged |= program.is_none();
                programs.extend(program.map(|program| (id, program)));
            }
        }
        programs
    }
}

struct Space {
    fields: XSpace,
    planes: Vec<Plane>,
    is_damaged: bool,
}

/// Lets the messages point into a file's bytes.
struct Owner(FileBytes);

impl AsRef<[u8]> for Owner {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Space {
    fn new(file: Decoded) -> Space {
        let mut is_damaged = file.is_cut;
        let fields: XSpace = decode_partly(Bytes::from_owner(Owner(file.bytes)), &mut is_damaged);
        let planes = fields.planes.iter().map(|bytes| Plane::new(decode_partly(bytes.clone(), &mut is_damaged)));
        Space { planes: planes.collect(), fields, is_damaged }
    }

    fn plane(&self, name: &str) -> Option<&Plane> {
        self.planes.iter().find(|plane| plane.fields.name == name)
    }

    fn host(&self) -> Option<String> {
        self.fields.hostnames.first().filter(|host| !host.is_empty()).cloned()
    }

    /// From the profiler's start to its stop.
    fn time(&self) -> Option<Interval<LocalTime>> {
        let environment = self.plane(ENVIRONMENT_PLANE)?;
        let start = environment.time("profile_start_time")?;
        Some(Interval::new(start, environment.time("profile_stop_time").unwrap_or(start).max(start)))
    }

    /// The profiler's own messages are not repeated, since they may quote anything.
    fn warnings(&self, is_damaged: bool) -> Vec<String> {
        let mut warnings = Vec::new();
        if is_damaged {
            warnings.push("it is cut short or damaged, so some of its devices or events are lost".to_owned());
        }
        if !self.fields.errors.is_empty() {
            warnings.push("the profiler reported an error, so events may be missing: see the job's output".to_owned());
        }
        if self.fields.warnings.iter().any(|warning| text::as_str(warning).to_lowercase().contains("drop")) {
            warnings.push("the profiler dropped events, so profile fewer steps".to_owned());
        }
        warnings
    }
}

/// What tells a profile's run, without its events.
#[derive(Default)]
pub struct Outline {
    pub host: Option<String>,
    pub time: Option<Interval<LocalTime>>,
    pub busy_gpus: usize,
}

pub fn outline(file: Decoded) -> Outline {
    let space = Space::new(file);
    let with_lines = space.planes.iter().filter(|plane| !plane.fields.lines.is_empty());
    let busy_gpus = with_lines.filter(|plane| matches!(PlaneKind::of(&plane.fields.name), PlaneKind::Gpu(_))).count();
    Outline { host: space.host(), time: space.time(), busy_gpus }
}

pub fn read(file: Decoded, wanted: Wanted) -> Profile {
    let space = Space::new(file);
    let start = space.time().map(|time| time.start);
    let mut reader = LineReader { start: start.unwrap_or_default(), wanted, is_damaged: space.is_damaged };
    let mut profile = Profile { host: space.host(), has_wall_clock: start.is_some(), ..Profile::default() };
    for plane in &space.planes {
        match PlaneKind::of(&plane.fields.name) {
            PlaneKind::Gpu(ordinal) => {
                let model = plane.stat("gpu_device_name").map(|name| name.into_text().to_string());
                profile.devices.push(Device { ordinal, is_gpu: true, model, lines: reader.lines(plane, true) });
            }
            PlaneKind::Host => {
                profile.pid = plane.stat("process_id").and_then(|pid| pid.number()?.try_into().ok());
                profile.threads.extend(reader.lines(plane, false));
            }
            PlaneKind::Tpu => profile.has_tpu = true,
            PlaneKind::Other => {}
        }
    }
    profile.is_damaged = reader.is_damaged;
    if let Some(plane) = space.plane(PROGRAMS_PLANE) {
        let lines = profile.devices.iter().flat_map(|device| &device.lines).chain(&profile.threads);
        let used = lines.flat_map(|line| &line.events).filter_map(|event| event.program).collect();
        profile.programs = plane.programs(&used, &mut profile.is_damaged);
    }
    profile.warnings = space.warnings(profile.is_damaged);
    profile
}

struct LineReader {
    /// The time that new versions count from. Old versions have the time since 1970 in each line.
    start: LocalTime,
    wanted: Wanted,
    is_damaged: bool,
}

impl LineReader {
    fn lines(&mut self, plane: &Plane, is_on_device: bool) -> Vec<Line> {
        plane.fields.lines.iter().map(|bytes| self.line(bytes.clone(), plane, is_on_device)).collect()
    }

    fn line(&mut self, bytes: Bytes, plane: &Plane, is_on_device: bool) -> Line {
        let fields: XLine = decode_partly(bytes, &mut self.is_damaged);
        let mut line = Line { id: fields.id as u32, name: text::as_str(&fields.name).into_owned(), events: Vec::new() };
        let mut event = XEvent::default();
        for bytes in fields.events {
            event.clear();
            match event.merge(bytes).ok().and_then(|()| self.event(&event, fields.timestamp_ns, plane)) {
                Some(built) => line.events.extend(built.finish(is_on_device)),
                None => self.is_damaged = true,
            }
        }
        line
    }

    fn event(&self, event: &XEvent, line_start: Nanos, plane: &Plane) -> Option<EventBuilder> {
        let name = plane.event_names.get(&event.metadata_id)?.clone();
        let mut built = EventBuilder::new(name, self.interval(event, line_start)?, self.wanted);
        for stat in plane.fields.event_metadata.get(&event.metadata_id)?.stats.iter().chain(&event.stats) {
            if let Some(name) = plane.stat_names.get(&stat.metadata_id) {
                built.add(name, || plane.value(stat));
            }
        }
        Some(built)
    }

    fn interval(&self, event: &XEvent, line_start: Nanos) -> Option<Interval<LocalTime>> {
        let counts_from_1970 = line_start > self.start.0 / 2;
        let origin = if counts_from_1970 { line_start } else { line_start + self.start.0 };
        let start = origin.checked_add(event.offset_ps / PICOS_PER_NANO)?;
        let is_possible = start.unsigned_abs() < LocalTime::LATEST.0.unsigned_abs() && event.duration_ps >= 0;
        is_possible.then(|| Interval::new(LocalTime(start), LocalTime(start + event.duration_ps / PICOS_PER_NANO)))
    }
}
