//! The Trace Event Format's JSON, event by event, so that a file that is cut short or damaged gives what it holds.
//!
//! To use all cores, the events are read in batches, each from a place where an event seems to start. A batch is kept
//! only if the events before it end exactly there, so a wrong guess costs time and changes no result.

use super::damage;
use super::event::{Event, Fields, LaneName, TraceEvent, TraceSpan};
use crate::input::json::{Raw, Scanner};
use crate::input::text::{self, Decoded};
use crate::model::{Interval, LocalTime};
use anyhow::{Result, bail, ensure};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde_json::Value;
use std::cmp::Reverse;
use std::ops::Range;

const BATCH_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct Trace<'a> {
    pub events: TraceEvents<'a>,
    pub about: About<'a>,
    /// About what is missing from the file. These don't name it.
    pub warnings: Vec<String>,
    is_cut: bool,
    /// More text follows its last bracket.
    has_trailer: bool,
    /// Where the text is first malformed, and how.
    first_fault: Option<String>,
}

/// The file's members beside its events.
#[derive(Default)]
pub struct About<'a>(FxHashMap<String, Raw<'a>>);

impl<'a> About<'a> {
    pub fn get(&self, key: &str) -> Option<Raw<'a>> {
        self.0.get(key).copied()
    }

    /// The time that new versions count from. Old versions have the time since 1970 in each event.
    pub fn base_time(&self) -> LocalTime {
        let base = self.get("baseTimeNanoseconds").and_then(Raw::whole).unwrap_or(0);
        LocalTime(base.min(LocalTime::LATEST.0 as u64) as i64)
    }
}

#[derive(Default)]
pub struct TraceEvents<'a> {
    batches: Vec<EventBatch<'a>>,
}

impl<'a> TraceEvents<'a> {
    /// Of events of any kind.
    fn count(&self) -> usize {
        self.batches.iter().map(|batch| batch.event_count).sum()
    }

    pub fn lane_names(&self) -> impl Iterator<Item = &LaneName<'a>> {
        self.batches.iter().flat_map(|batch| &batch.lane_names)
    }

    /// In the file's order.
    pub fn spans(&self) -> impl Iterator<Item = &TraceSpan<'a>> {
        self.batches.iter().flat_map(|batch| &batch.spans)
    }

    /// In order of their start, the longest first.
    pub fn sorted_spans(&mut self) -> Vec<&mut TraceSpan<'a>> {
        let mut spans = Vec::from_iter(self.batches.iter_mut().flat_map(|batch| &mut batch.spans));
        spans.sort_by_key(|span| (span.interval.start, Reverse(span.interval.end)));
        spans
    }

    fn count_from_1970(&mut self, base: LocalTime) {
        for TraceSpan { interval, .. } in self.batches.iter_mut().flat_map(|batch| &mut batch.spans) {
            if interval.start < base {
                *interval = Interval::new(interval.start + base.0, interval.end + base.0);
            }
        }
    }

    fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        let lost: usize = self.batches.iter().map(|batch| batch.lost_events).sum();
        if lost > 0 {
            warnings.push(format!("events that are damaged are left out ({lost} in all)"));
        }
        let damaged: usize = self.batches.iter().map(|batch| batch.damaged_spans).sum();
        if damaged > 0 {
            warnings.push(format!(
                "arguments that are damaged or nested too deeply are left out, and their events kept ({damaged} in all)"
            ));
        }
        if self.batches.iter().any(|batch| batch.has_untimed_spans) {
            warnings.push("spans without a time or a duration are left out".to_owned());
        }
        warnings
    }
}

/// Text that is no JSON.
struct Malformed {
    /// The offset of the value that has the fault. The error counts its lines from there.
    at: usize,
    error: serde_json::Error,
}

impl Malformed {
    fn describe(&self, text: &str) -> String {
        let line = text[..self.at].matches('\n').count() + self.error.line();
        format!("line {line}: {}", self.error.to_string().split(" at line ").next().unwrap_or_default())
    }
}

/// Why a parser stopped before the last bracket.
enum Stop {
    EndOfText,
    NoArray,
    /// No event follows the fault.
    Malformed(Malformed),
}

/// Events that follow each other in the file.
#[derive(Default)]
struct EventBatch<'a> {
    /// From the first event to what follows the last.
    bytes: Range<usize>,
    spans: Vec<TraceSpan<'a>>,
    lane_names: Vec<LaneName<'a>>,
    event_count: usize,
    lost_events: usize,
    damaged_spans: usize,
    has_untimed_spans: bool,
    /// The first fault that the batch went on after.
    first_fault: Option<Malformed>,
    /// Why the text at the end of `bytes` is no event, if that is what ended the batch.
    stop: Option<Stop>,
}

impl<'a> EventBatch<'a> {
    /// Reads the events that start within `bytes`, up to the end of their array.
    fn read(text: &'a str, bytes: Range<usize>) -> EventBatch<'a> {
        let mut batch = EventBatch { bytes: bytes.start..bytes.start, ..EventBatch::default() };
        let mut cursor = TraceCursor { text, at: bytes.start };
        while batch.stop.is_none() && cursor.peek().is_some_and(|byte| byte != b']') && cursor.at < bytes.end {
            match cursor.event() {
                Ok(event) => batch.add(event),
                Err(Stop::Malformed(fault)) => batch.pass_damaged_event(&mut cursor, fault),
                Err(stop) => batch.stop = Some(stop),
            }
        }
        batch.bytes.end = cursor.at;
        batch
    }

    #[inline(always)]
    fn add(&mut self, event: TraceEvent<'a>) {
        self.event_count += 1;
        match event {
            TraceEvent::Span(span) => {
                self.damaged_spans += usize::from(span.is_damaged);
                self.spans.push(span);
            }
            TraceEvent::LaneName(name) => self.lane_names.push(name),
            TraceEvent::Untimed => self.has_untimed_spans = true,
            TraceEvent::Ignored => {}
        }
    }

    #[cold]
    fn pass_damaged_event(&mut self, cursor: &mut TraceCursor<'a>, fault: Malformed) {
        let next = damage::next_event(cursor.text, cursor.at);
        match Fields::salvage(&cursor.text[cursor.at..next.unwrap_or(cursor.text.len())]) {
            Some(span) => self.add(TraceEvent::Span(span)),
            None => self.lost_events += 1,
        }
        match next {
            Some(next) => {
                cursor.at = next;
                self.first_fault.get_or_insert(fault);
            }
            None => self.stop = Some(Stop::Malformed(fault)),
        }
    }
}

/// Splits the text from `first_event` on, at objects that follow other objects.
fn guess_batches(text: &[u8], first_event: usize, batch_bytes: usize) -> Vec<Range<usize>> {
    let mut batches = Vec::new();
    let mut start = first_event;
    while start < text.len() {
        let least_end = text.len().min(start + batch_bytes);
        let mut braces = memchr::memchr_iter(b'{', &text[least_end..]).map(|offset| least_end + offset);
        let end = braces.find(|&at| damage::follows_object(text, at)).unwrap_or(text.len());
        batches.push(start..end);
        start = end;
    }
    batches
}

/// Parses a file, mending its text if that helps, and gives the trace to `take`.
pub fn with_trace<T>(file: &Decoded, take: impl FnOnce(Trace) -> Result<T>) -> Result<T> {
    let nuls = file.bytes.iter().rev().take_while(|&&byte| byte == 0).count();
    let source = text::as_str(&file.bytes[..file.bytes.len() - nuls]);
    let finite;
    let mended;
    let mut trace = parse(&source)?;
    // Kineto writes `inf` for the bandwidth of a copy that took no time. Nothing is lost by that, so it gets no warning.
    if trace.first_fault.is_some() {
        finite = text::finite(&source);
        if finite != source {
            trace = parse(&finite)?;
        }
    }
    if let Some(fault) = trace.first_fault.take() {
        mended = damage::mended(&source);
        trace = parse(&mended)?;
        ensure!(trace.events.spans().next().is_some(), "{fault}");
        trace.warnings.push(format!("it is no valid JSON ({fault}), and is read around that"));
        if source.contains("\0\0") {
            trace.warnings.push("it has a run of NUL bytes, and any events that belong there are lost".to_owned());
        }
    }
    let count = trace.events.count();
    if trace.is_cut || file.is_cut {
        let cause = if nuls > 0 { "ends in NUL bytes and is cut short" } else { "is cut short" };
        ensure!(count > 0, "it {cause} before its first event");
        trace.warnings.push(format!("it {cause}, after {count} events"));
    } else if nuls > 0 {
        trace.warnings.push(format!("it ends in {nuls} NUL bytes, which are ignored"));
    }
    if trace.has_trailer {
        trace.warnings.push("more text follows the end of its trace, and is ignored".to_owned());
    }
    trace.warnings.extend(trace.events.warnings());
    take(trace)
}

pub fn parse(text: &str) -> Result<Trace<'_>> {
    parse_in_batches(text, BATCH_BYTES)
}

fn parse_in_batches(text: &str, batch_bytes: usize) -> Result<Trace<'_>> {
    let mut parser = TraceParser { cursor: TraceCursor { text, at: 0 }, batch_bytes, trace: Trace::default() };
    let outcome = match parser.cursor.peek() {
        Some(b'[') => parser.events(),
        Some(b'{') => parser.object(),
        _ => bail!("it is no JSON object"),
    };
    match outcome {
        Ok(()) => parser.trace.has_trailer = parser.cursor.peek().is_some(),
        Err(Stop::EndOfText) => parser.trace.is_cut = true,
        Err(Stop::NoArray) => bail!("its traceEvents are not an array"),
        Err(Stop::Malformed(fault)) => parser.remember(&fault),
    }
    let mut trace = parser.trace;
    trace.events.count_from_1970(trace.about.base_time());
    Ok(trace)
}

struct TraceParser<'a> {
    cursor: TraceCursor<'a>,
    batch_bytes: usize,
    trace: Trace<'a>,
}

impl TraceParser<'_> {
    fn peek(&mut self) -> Result<u8, Stop> {
        self.cursor.peek().ok_or(Stop::EndOfText)
    }

    fn remember(&mut self, fault: &Malformed) {
        self.trace.first_fault.get_or_insert_with(|| fault.describe(self.cursor.text));
    }

    fn object(&mut self) -> Result<(), Stop> {
        self.cursor.at += 1;
        while self.peek()? != b'}' {
            match self.member() {
                Err(Stop::Malformed(fault)) => {
                    self.remember(&fault);
                    let next = damage::next_needed_member(self.cursor.text, fault.at + 1);
                    self.cursor.at = next.ok_or(Stop::Malformed(fault))?;
                }
                outcome => outcome?,
            }
        }
        self.cursor.at += 1;
        Ok(())
    }

    fn member(&mut self) -> Result<(), Stop> {
        let key: String = self.cursor.deserialize()?;
        if key == "traceEvents" {
            return self.events();
        }
        self.trace.about.0.insert(key, self.cursor.value()?);
        Ok(())
    }

    fn events(&mut self) -> Result<(), Stop> {
        if self.peek()? != b'[' {
            return Err(Stop::NoArray);
        }
        self.cursor.at += 1;
        self.peek()?;
        let text = self.cursor.text;
        // Looking ahead covers the rest of the text, so it is done only for a file's first array of events.
        let batch_bytes = if self.trace.events.batches.is_empty() { self.batch_bytes } else { text.len() };
        let guesses = guess_batches(text.as_bytes(), self.cursor.at, batch_bytes);
        let batches: Vec<_> = guesses.par_iter().map(|bytes| EventBatch::read(text, bytes.clone())).collect();
        for (guess, mut batch) in guesses.into_iter().zip(batches) {
            if batch.bytes.start != self.cursor.at {
                batch = EventBatch::read(text, self.cursor.at..guess.end);
            }
            self.cursor.at = batch.bytes.end;
            if let Some(fault) = batch.first_fault.take() {
                self.remember(&fault);
            }
            let stop = batch.stop.take();
            self.trace.events.batches.push(batch);
            if let Some(stop) = stop {
                return Err(stop);
            }
            if self.peek()? == b']' {
                break;
            }
        }
        self.cursor.at += 1;
        Ok(())
    }
}

/// A method that fails leaves the cursor at the start of its value.
struct TraceCursor<'a> {
    text: &'a str,
    at: usize,
}

impl<'a> TraceCursor<'a> {
    /// Skips white space and separators, which some writers repeat or leave out, and returns the byte after them.
    fn peek(&mut self) -> Option<u8> {
        loop {
            match *self.text.as_bytes().get(self.at)? {
                b' ' | b'\n' | b'\r' | b'\t' | b',' | b':' => self.at += 1,
                byte => return Some(byte),
            }
        }
    }

    #[inline(always)]
    fn event(&mut self) -> Result<TraceEvent<'a>, Stop> {
        let mut scanner = Scanner::new(self.text, self.at);
        if let Some(fields) = Fields::scan(&mut scanner) {
            self.at = scanner.at;
            return Ok(fields.into_event());
        }
        Ok(Fields::from(self.unusual_event()?).into_event())
    }

    /// An event whose brackets don't close must not be followed through all later events, which may be like it.
    #[cold]
    fn unusual_event(&mut self) -> Result<Event<'a>, Stop> {
        let is_whole = Scanner::new(self.text, self.at).skip().is_some();
        let next = if is_whole { None } else { damage::next_event(self.text, self.at) };
        self.deserialize_before(next.unwrap_or(self.text.len()))
    }

    fn value(&mut self) -> Result<Raw<'a>, Stop> {
        // An object may list the members of every process group, which would take long to build.
        if self.peek() == Some(b'{') {
            let mut scanner = Scanner::new(self.text, self.at);
            if let Some(object) = scanner.value() {
                self.at = scanner.at;
                return Ok(object);
            }
        }
        let start = self.at;
        self.deserialize::<Value>()?;
        Ok(Raw(&self.text[start..self.at]))
    }

    fn deserialize<T: Deserialize<'a>>(&mut self) -> Result<T, Stop> {
        self.deserialize_before(self.text.len())
    }

    #[cold]
    fn deserialize_before<T: Deserialize<'a>>(&mut self, end: usize) -> Result<T, Stop> {
        let rest = &self.text[self.at..end];
        let mut values = serde_json::Deserializer::from_str(rest).into_iter();
        // There is no value only at the end of the text, and `from_str` gives the error for that.
        let value = values.next().unwrap_or_else(|| serde_json::from_str(rest));
        let value = value.map_err(|error| {
            let is_cut = error.is_eof() && end == self.text.len();
            if is_cut { Stop::EndOfText } else { Stop::Malformed(Malformed { at: self.at, error }) }
        })?;
        self.at += values.byte_offset();
        Ok(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Some of its objects follow other objects without being events.
    const TRACE: &str = r#"{"a": [{}, {}], "traceEvents": [
        {"ph": "X", "name": "first", "ts": 1, "dur": 1, "args": {"list": [{}, {"ph": "X", "ts": 9, "dur": 1}]}},
        {"ph": "f", "name": "}, {"}, {"ph": "X", "name": "no time"},,
        {"ph": "X", "name": "second\n", "ts": 2, "dur": 1}
        ], "b": [{}, {"dur": 1, "ph": "X", "ts": 9}], "baseTimeNanoseconds": 5000}"#;

    fn outcome(text: &str, batch_bytes: usize) -> String {
        match parse_in_batches(text, batch_bytes) {
            Ok(mut trace) => {
                let spans = trace.events.sorted_spans();
                let spans = Vec::from_iter(spans.iter().map(|span| (span.name.to_string(), span.interval.start.0)));
                let end = trace.first_fault.unwrap_or_else(|| format!("cut: {}", trace.is_cut));
                format!("{spans:?} of {}, {end}", trace.events.count())
            }
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn a_trace_gives_its_spans_and_says_where_it_is_cut_or_malformed() {
        assert_eq!(outcome(TRACE, BATCH_BYTES), r#"[("first", 6000), ("second\n", 7000)] of 4, cut: false"#);
        let before_second = &TRACE[..TRACE.find("second").unwrap()];
        assert_eq!(outcome(before_second, BATCH_BYTES), r#"[("first", 1000)] of 3, cut: true"#);
        assert_eq!(
            outcome(&TRACE.replace("\"ts\": 2", "\"ts\" 2"), BATCH_BYTES),
            r#"[("first", 6000)] of 3, line 4: expected `:`"#
        );
    }

    #[test]
    fn the_size_of_batches_changes_no_result() {
        for at in 0..TRACE.len() {
            for text in [TRACE[..at].to_owned(), format!("{}?{}", &TRACE[..at], &TRACE[at + 1..])] {
                assert_eq!(outcome(&text, 1), outcome(&text, BATCH_BYTES), "{text}");
            }
        }
    }
}
