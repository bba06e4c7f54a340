//! The Trace Event Format's JSON, event by event, so that a file that is cut short gives what it holds.
//!
//! To use all cores, the events are read in batches, each from a place where an event seems to start. A batch is kept
//! only if the events before it end exactly there, so a wrong guess costs time and changes no result.

use super::event::{Event, Fields, TraceEvent, TraceSpan};
use crate::input::json::{Raw, Scanner};
use crate::model::{Interval, LocalTime};
use anyhow::{Result, bail};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde_json::Value;
use std::cmp::Reverse;
use std::ops::Range;

const BATCH_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct Trace<'a> {
    batches: Vec<EventBatch<'a>>,
    /// The file's members beside its events.
    about: FxHashMap<String, Raw<'a>>,
    pub is_cut: bool,
}

impl<'a> Trace<'a> {
    pub fn about(&self, key: &str) -> Option<Raw<'a>> {
        self.about.get(key).copied()
    }

    /// Of events of any kind.
    pub fn event_count(&self) -> usize {
        self.batches.iter().map(|batch| batch.event_count).sum()
    }

    pub fn has_untimed_spans(&self) -> bool {
        self.batches.iter().any(|batch| batch.has_untimed_spans)
    }

    /// In order of their start, the longest first.
    pub fn sorted_spans(&self) -> Vec<&TraceSpan<'a>> {
        let mut spans = Vec::from_iter(self.batches.iter().flat_map(|batch| &batch.spans));
        spans.sort_by_key(|span| (span.interval.start, Reverse(span.interval.end)));
        spans
    }

    /// New versions count from a base time. Old versions have the time since 1970 in each event.
    fn count_from_1970(&mut self) {
        let Some(base) = self.about("baseTimeNanoseconds").and_then(Raw::whole) else { return };
        let base = base.min(LocalTime::LATEST.0 as u64) as i64;
        for TraceSpan { interval, .. } in self.batches.iter_mut().flat_map(|batch| &mut batch.spans) {
            if interval.start < LocalTime(base) {
                *interval = Interval::new(interval.start + base, interval.end + base);
            }
        }
    }
}

/// Events that follow each other in the file.
struct EventBatch<'a> {
    /// From the first event to what follows the last.
    bytes: Range<usize>,
    spans: Vec<TraceSpan<'a>>,
    event_count: usize,
    has_untimed_spans: bool,
    /// Why the text at the end of `bytes` is no event, if that is what ended the batch.
    failure: Option<serde_json::Error>,
}

impl<'a> EventBatch<'a> {
    /// Reads the events that start within `bytes`, up to the end of their array.
    fn read(text: &'a str, bytes: Range<usize>) -> EventBatch<'a> {
        let mut batch = EventBatch {
            bytes: bytes.start..bytes.start,
            spans: Vec::new(),
            event_count: 0,
            has_untimed_spans: false,
            failure: None,
        };
        let mut cursor = TraceCursor { text, at: bytes.start };
        while batch.failure.is_none() && cursor.peek().is_some_and(|byte| byte != b']') && cursor.at < bytes.end {
            match cursor.event() {
                Ok(event) => batch.add(event),
                Err(error) => batch.failure = Some(error),
            }
        }
        batch.bytes.end = cursor.at;
        batch
    }

    #[inline(always)]
    fn add(&mut self, event: TraceEvent<'a>) {
        self.event_count += 1;
        match event {
            TraceEvent::Span(span) => self.spans.push(span),
            TraceEvent::Untimed => self.has_untimed_spans = true,
            TraceEvent::Ignored => {}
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
        let end = braces.find(|&at| text[..at].trim_ascii_end().ends_with(b"},")).unwrap_or(text.len());
        batches.push(start..end);
        start = end;
    }
    batches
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
        Ok(()) => {}
        Err(Stop::EndOfText) => parser.trace.is_cut = true,
        Err(Stop::NoArray) => bail!("its traceEvents are not an array"),
        Err(Stop::Malformed(error)) => {
            let line = text[..parser.cursor.at].matches('\n').count() + error.line();
            bail!("line {line}: {}", error.to_string().split(" at line ").next().unwrap_or_default());
        }
    }
    parser.trace.count_from_1970();
    Ok(parser.trace)
}

/// Why a parser stopped before the last bracket.
enum Stop {
    EndOfText,
    NoArray,
    /// The error counts its lines from the cursor.
    Malformed(serde_json::Error),
}

impl From<serde_json::Error> for Stop {
    fn from(error: serde_json::Error) -> Stop {
        if error.is_eof() { Stop::EndOfText } else { Stop::Malformed(error) }
    }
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

    fn object(&mut self) -> Result<(), Stop> {
        self.cursor.at += 1;
        while self.peek()? != b'}' {
            let key: String = self.cursor.deserialize()?;
            if key == "traceEvents" {
                self.events()?;
            } else {
                self.trace.about.insert(key, self.cursor.value()?);
            }
        }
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
        let batch_bytes = if self.trace.batches.is_empty() { self.batch_bytes } else { text.len() };
        let guesses = guess_batches(text.as_bytes(), self.cursor.at, batch_bytes);
        let batches: Vec<_> = guesses.par_iter().map(|bytes| EventBatch::read(text, bytes.clone())).collect();
        for (guess, mut batch) in guesses.into_iter().zip(batches) {
            if batch.bytes.start != self.cursor.at {
                batch = EventBatch::read(text, self.cursor.at..guess.end);
            }
            self.cursor.at = batch.bytes.end;
            let failure = batch.failure.take();
            self.trace.batches.push(batch);
            if let Some(error) = failure {
                return Err(error.into());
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
    fn event(&mut self) -> serde_json::Result<TraceEvent<'a>> {
        let mut scanner = Scanner::new(self.text, self.at);
        if let Some(fields) = Fields::scan(&mut scanner) {
            self.at = scanner.at;
            return Ok(fields.into_event());
        }
        Ok(Fields::from(self.deserialize::<Event>()?).into_event())
    }

    fn value(&mut self) -> serde_json::Result<Raw<'a>> {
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

    #[cold]
    fn deserialize<T: Deserialize<'a>>(&mut self) -> serde_json::Result<T> {
        let rest = &self.text[self.at..];
        let mut values = serde_json::Deserializer::from_str(rest).into_iter();
        // There is no value only at the end of the text, and `from_str` gives the error for that.
        let value = values.next().unwrap_or_else(|| serde_json::from_str(rest))?;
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
        ], "b": [{}, {"ph": "X", "ts": 9, "dur": 1}], "baseTimeNanoseconds": 5000}"#;

    fn outcome(text: &str, batch_bytes: usize) -> String {
        match parse_in_batches(text, batch_bytes) {
            Ok(trace) => {
                let spans = trace.sorted_spans().into_iter().map(|span| (&span.name, span.interval.start.0));
                format!("{:?} of {}, cut: {}", Vec::from_iter(spans), trace.event_count(), trace.is_cut)
            }
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn a_trace_gives_its_spans_and_says_where_it_is_cut_or_malformed() {
        assert_eq!(outcome(TRACE, BATCH_BYTES), r#"[("first", 6000), ("second\n", 7000)] of 4, cut: false"#);
        let before_second = &TRACE[..TRACE.find("second").unwrap()];
        assert_eq!(outcome(before_second, BATCH_BYTES), r#"[("first", 1000)] of 3, cut: true"#);
        assert_eq!(outcome(&TRACE.replace("\"ts\": 2", "\"ts\" 2"), BATCH_BYTES), "line 4: expected `:`");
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
