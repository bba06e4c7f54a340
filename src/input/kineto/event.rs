//! One event of a trace.

use crate::input::json::{Raw, Scanner};
use crate::model::{Interval, LocalTime, Nanos};
use serde::Deserialize;
use serde_json::value::RawValue;
use std::borrow::Cow;

/// A longer duration is damage, and could overflow a sum.
const LONGEST_NANOS: Nanos = 1 << 56;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    Kernel,
    Memory,
    OtherOnGpu,
    /// A call of CUDA or HIP.
    Launch,
    Operator,
    Other,
}

impl Class {
    /// None for the span of the whole trace.
    fn of(category: &str) -> Option<Class> {
        if is_among(category, &["cpu_op", "operator"]) {
            Some(Class::Operator)
        } else if is_among(category, &["kernel"]) {
            Some(Class::Kernel)
        } else if is_among(category, &["cuda_runtime", "cuda_driver", "runtime"]) {
            Some(Class::Launch)
        } else if is_among(category, &["gpu_memcpy", "gpu_memset", "memcpy", "memset"]) {
            Some(Class::Memory)
        } else if is_among(category, &["trace"]) {
            None
        } else if category.starts_with("gpu_") {
            Some(Class::OtherOnGpu)
        } else {
            Some(Class::Other)
        }
    }

    pub fn is_on_gpu(self) -> bool {
        matches!(self, Class::Kernel | Class::Memory | Class::OtherOnGpu)
    }

    pub fn is_kernel_or_copy(self) -> bool {
        matches!(self, Class::Kernel | Class::Memory)
    }
}

#[inline(always)]
fn is_among(category: &str, words: &[&str]) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(category))
}

/// An event that is a span.
#[derive(Debug, PartialEq)]
pub struct TraceSpan<'a> {
    pub name: Cow<'a, str>,
    pub class: Class,
    pub process: &'a str,
    pub thread: &'a str,
    pub interval: Interval<LocalTime>,
    /// Equal for a kernel and its launch.
    pub correlation: Option<u64>,
    pub arguments: Raw<'a>,
    /// Its arguments are no valid JSON, and only their members before the damage can be read.
    pub is_damaged: bool,
    /// The end in the file was impossible, so this is only the latest that it can have been.
    pub is_shortened: bool,
}

impl TraceSpan<'_> {
    /// HIP does some copies with kernels of its own.
    pub fn is_copy_between_gpu_buffers(&self) -> bool {
        match self.class {
            Class::Memory => ["PtoP", "DtoD", "DeviceToDevice"].iter().any(|word| self.name.contains(word)),
            Class::Kernel => self.name.starts_with("__amd_rocclr_copyBuffer"),
            _ => false,
        }
    }

    /// Whether it is a kernel that our runtime launched to tell the time, and so no part of the job's work.
    pub fn is_own_kernel(&self) -> bool {
        self.name.starts_with("cclscope_")
    }

    /// The name of its thread or stream, without the word that old versions put before a stream's number.
    pub fn lane_name(&self) -> &str {
        self.thread.trim_start_matches("stream ")
    }

    /// Equal for a kernel and the operator that launched it.
    pub fn external_id(&self) -> Option<u64> {
        self.arguments.members().find(|(key, _)| matches!(*key, "External id" | "external id"))?.1.whole()
    }
}

/// The event that names a process or one of its threads.
#[derive(Debug, PartialEq)]
pub struct LaneName<'a> {
    pub process: &'a str,
    pub thread: Option<&'a str>,
    pub name: Cow<'a, str>,
}

#[derive(Debug, PartialEq)]
pub enum TraceEvent<'a> {
    Span(TraceSpan<'a>),
    /// A span that lacks its time or its duration.
    Untimed,
    LaneName(LaneName<'a>),
    /// Arrows, counters, instants and other metadata.
    Ignored,
}

/// An event as it is written.
#[derive(Default)]
pub struct Fields<'a> {
    phase: Cow<'a, str>,
    category: Cow<'a, str>,
    name: Cow<'a, str>,
    process: Raw<'a>,
    thread: Raw<'a>,
    start: Raw<'a>,
    duration: Raw<'a>,
    arguments: Raw<'a>,
    correlation: Raw<'a>,
    /// Its arguments are nested more deeply than other readers of JSON follow.
    is_too_deep: bool,
}

impl<'a> Fields<'a> {
    /// Reads an ordinary event quickly. None for any other, which is then left to [`Event`].
    #[inline(always)]
    pub fn scan(scanner: &mut Scanner<'a>) -> Option<Fields<'a>> {
        let mut fields = Fields::default();
        let mut phase = Raw::default();
        let mut category = Raw::default();
        let mut name = Raw::default();
        let mut has_more = scanner.open(b'{', b'}')?;
        while has_more {
            match scanner.key()? {
                "ph" => set_once(&mut phase, scanner.value()?)?,
                "cat" => set_once(&mut category, scanner.value()?)?,
                "name" => set_once(&mut name, scanner.value()?)?,
                "pid" => set_once(&mut fields.process, scanner.value()?)?,
                "tid" => set_once(&mut fields.thread, scanner.value()?)?,
                "ts" => set_once(&mut fields.start, scanner.value()?)?,
                "dur" => set_once(&mut fields.duration, scanner.value()?)?,
                "args" => set_once(&mut fields.arguments, scan_arguments(scanner, &mut fields.correlation)?)?,
                _ => scanner.skip()?,
            }
            has_more = scanner.goes_on(b'}')?;
        }
        if scanner.has_met_escape || fields.process.0 == "null" || fields.thread.0 == "null" {
            return None;
        }
        fields.phase = string_or_missing(phase)?.into();
        fields.category = string_or_missing(category)?.into();
        fields.name = string_or_missing(name)?.into();
        Some(fields)
    }

    /// The span in a damaged event, if its own fields are whole. Kineto writes them before the arguments.
    #[cold]
    pub fn salvage(event: &'a str) -> Option<TraceSpan<'a>> {
        let mut fields = Fields::default();
        for (key, value) in Raw(event).members() {
            match key {
                "ph" => fields.phase = value.text()?,
                "cat" => fields.category = value.text()?,
                "name" => fields.name = value.text()?,
                "pid" => fields.process = value,
                "tid" => fields.thread = value,
                "ts" => fields.start = value,
                "dur" => fields.duration = value,
                _ => {}
            }
        }
        let (_, arguments) = event.split_once("\"args\"")?;
        fields.arguments = Raw(arguments.trim_start().strip_prefix(':')?);
        fields.correlation = fields.arguments.member("correlation").unwrap_or_default();
        match fields.into_event() {
            TraceEvent::Span(span) if !span.name.is_empty() => Some(TraceSpan { is_damaged: true, ..span }),
            _ => None,
        }
    }

    #[cold]
    fn lane_name(self) -> Option<LaneName<'a>> {
        let thread = match &*self.name {
            "process_name" => None,
            "thread_name" => Some(self.thread.unquoted()),
            _ => return None,
        };
        Some(LaneName { process: self.process.unquoted(), thread, name: self.arguments.member("name")?.text()? })
    }

    #[inline(always)]
    pub fn into_event(self) -> TraceEvent<'a> {
        if self.phase == "M" {
            return self.lane_name().map_or(TraceEvent::Ignored, TraceEvent::LaneName);
        }
        if self.phase != "X" {
            return TraceEvent::Ignored;
        }
        let Some(class) = Class::of(&self.category) else { return TraceEvent::Ignored };
        let Some(start) = micros_as_nanos(self.start).map(LocalTime) else { return TraceEvent::Untimed };
        let Some(duration) = micros_as_nanos(self.duration) else { return TraceEvent::Untimed };
        TraceEvent::Span(TraceSpan {
            name: self.name,
            class,
            process: self.process.unquoted(),
            thread: self.thread.unquoted(),
            interval: Interval::new(start, start + duration.clamp(0, LONGEST_NANOS)),
            correlation: if self.correlation.0.is_empty() { None } else { self.correlation.whole() },
            arguments: self.arguments,
            is_damaged: self.is_too_deep,
            is_shortened: false,
        })
    }
}

#[inline(always)]
fn set_once<'a>(field: &mut Raw<'a>, value: Raw<'a>) -> Option<()> {
    field.0.is_empty().then(|| *field = value)
}

#[inline(always)]
fn string_or_missing<'a>(value: Raw<'a>) -> Option<&'a str> {
    (value.0.is_empty() || value.0.starts_with('"')).then(|| value.unquoted())
}

/// Most events' arguments are needed only for the correlation, so that is picked up on the way.
#[inline(always)]
fn scan_arguments<'a>(scanner: &mut Scanner<'a>, correlation: &mut Raw<'a>) -> Option<Raw<'a>> {
    scanner.peek()?;
    let start = scanner.at;
    let mut has_more = scanner.open(b'{', b'}')?;
    while has_more {
        match scanner.key()? {
            "correlation" => set_once(correlation, scanner.value()?)?,
            _ => scanner.skip()?,
        }
        has_more = scanner.goes_on(b'}')?;
    }
    scanner.since(start)
}

/// Any event, for `serde_json`. The names of these two types appear in its messages.
#[derive(Deserialize)]
pub struct Event<'a> {
    #[serde(default, borrow)]
    ph: Cow<'a, str>,
    #[serde(default, borrow)]
    cat: Option<Text<'a>>,
    #[serde(default, borrow)]
    name: Option<Text<'a>>,
    pid: Option<&'a RawValue>,
    tid: Option<&'a RawValue>,
    ts: Option<&'a RawValue>,
    dur: Option<&'a RawValue>,
    args: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> From<Event<'a>> for Fields<'a> {
    fn from(event: Event<'a>) -> Fields<'a> {
        let arguments = raw(event.args);
        Fields {
            phase: event.ph,
            category: event.cat.unwrap_or_default().0,
            name: event.name.unwrap_or_default().0,
            process: raw(event.pid),
            thread: raw(event.tid),
            start: raw(event.ts),
            duration: raw(event.dur),
            arguments,
            correlation: arguments.member("correlation").unwrap_or_default(),
            is_too_deep: !arguments.0.is_empty() && Scanner::new(arguments.0, 0).value().is_none(),
        }
    }
}

fn raw(value: Option<&RawValue>) -> Raw<'_> {
    Raw(value.map_or("", RawValue::get))
}

#[inline(always)]
fn micros_as_nanos(number: Raw) -> Option<Nanos> {
    let text = number.unquoted();
    if !text.starts_with(|first: char| first.is_ascii_digit() || first == '-' || first == '+') {
        return None;
    }
    let nanos = exact_nanos(text.as_bytes()).or_else(|| rounded_nanos(text))?;
    (nanos.unsigned_abs() < LocalTime::LATEST.0.unsigned_abs()).then_some(nanos)
}

/// For digits with or without a fraction. A double would lose the last digits of a time since 1970.
#[inline(always)]
fn exact_nanos(mut micros: &[u8]) -> Option<Nanos> {
    let mut nanos: Nanos = 0;
    while let [digit @ b'0'..=b'9', rest @ ..] = micros {
        nanos = nanos.checked_mul(10)?.checked_add(Nanos::from(digit - b'0') * 1000)?;
        micros = rest;
    }
    let fraction = match micros {
        [] => micros,
        [b'.', digits @ ..] if digits.iter().all(u8::is_ascii_digit) => digits,
        _ => return None,
    };
    for (digit, unit) in fraction.iter().zip([100, 10, 1]) {
        nanos = nanos.checked_add(Nanos::from(digit - b'0') * unit)?;
    }
    Some(nanos)
}

#[cold]
fn rounded_nanos(micros: &str) -> Option<Nanos> {
    let micros = micros.parse::<f64>().ok().filter(|micros| micros.is_finite())?;
    Some((micros * 1000.0).round() as Nanos)
}

#[cfg(test)]
mod tests {
    use super::*;

    const KERNEL: &str = r#"{"ph": "X", "cat": "kernel", "name": "gemm", "pid": 0, "tid": "stream 7", "id": 1,
        "ts": 1712345678901234.567, "dur": 2e3, "args": {"grid": [1, 2], "correlation": 12}}"#;

    fn scanned(text: &str) -> Option<TraceEvent<'_>> {
        Fields::scan(&mut Scanner::new(text, 0)).map(Fields::into_event)
    }

    fn deserialized(text: &str) -> Option<TraceEvent<'_>> {
        let event: Event = serde_json::Deserializer::from_str(text).into_iter().next()?.ok()?;
        Some(Fields::from(event).into_event())
    }

    #[test]
    fn a_span_keeps_its_nanoseconds() {
        let Some(TraceEvent::Span(span)) = scanned(KERNEL) else { panic!("the kernel is no span") };
        assert_eq!(span.interval.start, LocalTime(1_712_345_678_901_234_567));
        assert_eq!(span.interval.nanos(), 2_000_000);
        assert_eq!(span.correlation, Some(12));
        assert_eq!(span.lane_name(), "7");
    }

    #[test]
    fn the_scanner_reads_an_event_as_serde_does_or_leaves_it_to_serde() {
        let changes = ["", "null", "7", "[]", r#""""#, r#""ts""#, r#""\u0074id""#, r#""a\n""#, r#""correlation""#];
        for token in KERNEL.split(['{', '}', ':', ',']).map(str::trim).filter(|token| !token.is_empty()) {
            for change in changes {
                let text = KERNEL.replacen(token, change, 1);
                assert!(scanned(&text).is_none() || scanned(&text) == deserialized(&text), "{text}");
            }
        }
    }
}
