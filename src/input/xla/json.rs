//! `trace.json`: the planes as processes, their lines as threads, and all stats as strings. It has no HLO and no wall clock.

use super::profile::{Device, EventBuilder, Line, PlaneKind, Profile, StatValue};
use crate::input::kineto::parse::{self, Trace, TraceEvents};
use crate::input::parsed::Wanted;
use crate::input::text::Decoded;
use anyhow::Result;
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;
use std::sync::Arc;

/// XLA keeps only the first so many events. Later versions have the higher limit.
const EVENT_LIMITS: [usize; 2] = [1_000_000, 5_000_000];

pub fn read(file: &Decoded, wanted: Wanted) -> Result<Profile> {
    parse::with_trace(file, |Trace { events, warnings, .. }| {
        let mut profile = Profile { is_damaged: !warnings.is_empty(), warnings, ..Profile::default() };
        let planes = planes(&events, wanted);
        if events.spans().any(|span| !planes.contains_key(span.process)) {
            profile
                .warnings
                .push("events of a process without a name are left out, since its device is unknown".to_owned());
        }
        for plane in planes.into_values() {
            let lines = plane.lines.into_values();
            match plane.kind {
                PlaneKind::Gpu(ordinal) => {
                    profile.devices.push(Device { ordinal, is_gpu: true, model: None, lines: lines.collect() });
                }
                PlaneKind::Tpu => profile.has_tpu = true,
                PlaneKind::Host => profile.threads.extend(lines),
                PlaneKind::Other => {}
            }
        }
        let count = events.spans().count();
        if EVENT_LIMITS.contains(&count) {
            profile
                .warnings
                .push(format!("XLA has dropped all but its first {count} events. Its xplane.pb has them all"));
        }
        Ok(profile)
    })
}

struct JsonPlane<'a> {
    kind: PlaneKind,
    lines: BTreeMap<&'a str, Line>,
}

impl<'a> JsonPlane<'a> {
    fn line(&mut self, thread: &'a str) -> &mut Line {
        let id = || thread.parse::<i64>().unwrap_or(0) as u32;
        self.lines.entry(thread).or_insert_with(|| Line { id: id(), ..Line::default() })
    }
}

fn planes<'a>(events: &TraceEvents<'a>, wanted: Wanted) -> BTreeMap<&'a str, JsonPlane<'a>> {
    let mut planes = named_planes(events);
    let mut texts = SharedTexts::default();
    for span in events.spans() {
        let Some(plane) = planes.get_mut(span.process) else { continue };
        let mut event = EventBuilder::new(texts.get(&span.name), span.interval, wanted);
        for (stat, value) in span.arguments.members() {
            event.add(stat, || match value.unquoted().parse() {
                Ok(number) => Some(StatValue::Number(number)),
                Err(_) => Some(StatValue::Text(texts.get(&value.text()?))),
            });
        }
        let event = event.finish(plane.kind != PlaneKind::Host);
        plane.line(span.thread).events.extend(event);
    }
    planes
}

fn named_planes<'a>(events: &TraceEvents<'a>) -> BTreeMap<&'a str, JsonPlane<'a>> {
    let mut planes = BTreeMap::new();
    for name in events.lane_names().filter(|name| name.thread.is_none()) {
        planes.insert(name.process, JsonPlane { kind: PlaneKind::of(&name.name), lines: BTreeMap::new() });
    }
    for name in events.lane_names() {
        if let (Some(plane), Some(thread)) = (planes.get_mut(name.process), name.thread) {
            plane.line(thread).name = name.name.to_string();
        }
    }
    planes
}

/// Keeps one copy of each name.
#[derive(Default)]
struct SharedTexts(FxHashSet<Arc<str>>);

impl SharedTexts {
    fn get(&mut self, text: &str) -> Arc<str> {
        self.0.get(text).cloned().unwrap_or_else(|| {
            let shared = Arc::<str>::from(text);
            self.0.insert(shared.clone());
            shared
        })
    }
}
