//! The Trace Event Format's JSON, event by event, so that a file that is cut short gives what it holds.

use super::event::{Event, Fields, TraceEvent, TraceSpan};
use crate::input::json::{Raw, Scanner};
use crate::model::{Interval, LocalTime};
use anyhow::{Result, anyhow, bail, ensure};
use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde_json::Value;
use std::cmp::Reverse;

#[derive(Default)]
pub struct Trace<'a> {
    /// In order of their start, the longest first.
    pub spans: Vec<TraceSpan<'a>>,
    /// Of events of any kind.
    pub event_count: usize,
    pub has_untimed_spans: bool,
    /// The file's members beside its events.
    about: FxHashMap<String, Raw<'a>>,
    pub is_cut: bool,
}

impl<'a> Trace<'a> {
    pub fn about(&self, key: &str) -> Option<Raw<'a>> {
        self.about.get(key).copied()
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

    /// New versions count from a base time. Old versions have the time since 1970 in each event.
    fn count_from_1970(&mut self) {
        let Some(base) = self.about("baseTimeNanoseconds").and_then(Raw::whole) else { return };
        let base = base.min(LocalTime::LATEST.0 as u64) as i64;
        for TraceSpan { interval, .. } in &mut self.spans {
            if interval.start < LocalTime(base) {
                *interval = Interval::new(interval.start + base, interval.end + base);
            }
        }
    }
}

pub fn parse(text: &str) -> Result<Trace<'_>> {
    let mut parser = TraceParser { text, at: 0, trace: Trace::default() };
    let reached = match parser.peek() {
        Some(b'[') => parser.events()?,
        Some(b'{') => parser.object()?,
        _ => bail!("it is no JSON object"),
    };
    let mut trace = Trace { is_cut: reached == Reached::EndOfText, ..parser.trace };
    trace.count_from_1970();
    trace.spans.sort_by_cached_key(|span| (span.interval.start, Reverse(span.interval.end)));
    Ok(trace)
}

/// Where the reading of an array or an object stopped.
#[derive(PartialEq)]
enum Reached {
    ClosingBracket,
    EndOfText,
}

struct TraceParser<'a> {
    text: &'a str,
    at: usize,
    trace: Trace<'a>,
}

impl<'a> TraceParser<'a> {
    /// Skips white space and separators, which some writers repeat or leave out, and returns the byte after them.
    fn peek(&mut self) -> Option<u8> {
        loop {
            match *self.text.as_bytes().get(self.at)? {
                b' ' | b'\n' | b'\r' | b'\t' | b',' | b':' => self.at += 1,
                byte => return Some(byte),
            }
        }
    }

    fn object(&mut self) -> Result<Reached> {
        self.at += 1;
        while self.peek() != Some(b'}') {
            let Some(key) = self.deserialize::<String>()? else { return Ok(Reached::EndOfText) };
            if key != "traceEvents" {
                let Some(value) = self.value()? else { return Ok(Reached::EndOfText) };
                self.trace.about.insert(key, value);
            } else if self.events()? == Reached::EndOfText {
                return Ok(Reached::EndOfText);
            }
        }
        Ok(Reached::ClosingBracket)
    }

    fn events(&mut self) -> Result<Reached> {
        let Some(first) = self.peek() else { return Ok(Reached::EndOfText) };
        ensure!(first == b'[', "its traceEvents are not an array");
        self.at += 1;
        while self.peek() != Some(b']') {
            let mut scanner = Scanner::new(self.text, self.at);
            if let Some(fields) = Fields::scan(&mut scanner) {
                self.at = scanner.at;
                self.trace.add(fields.into_event());
            } else if let Some(event) = self.deserialize::<Event>()? {
                self.trace.add(Fields::from(event).into_event());
            } else {
                return Ok(Reached::EndOfText);
            }
        }
        self.at += 1;
        Ok(Reached::ClosingBracket)
    }

    /// None if the text ends in the value.
    fn value(&mut self) -> Result<Option<Raw<'a>>> {
        // An object may list the members of every process group, which would take long to build.
        if self.peek() == Some(b'{') {
            let mut scanner = Scanner::new(self.text, self.at);
            if let Some(object) = scanner.value() {
                self.at = scanner.at;
                return Ok(Some(object));
            }
        }
        let start = self.at;
        Ok(self.deserialize::<Value>()?.map(|_| Raw(&self.text[start..self.at])))
    }

    /// None if the text ends in the value.
    fn deserialize<T: Deserialize<'a>>(&mut self) -> Result<Option<T>> {
        let mut values = serde_json::Deserializer::from_str(&self.text[self.at..]).into_iter();
        match values.next() {
            Some(Ok(value)) => {
                self.at += values.byte_offset();
                Ok(Some(value))
            }
            Some(Err(error)) if !error.is_eof() => {
                let line = self.text[..self.at].matches('\n').count() + error.line();
                Err(anyhow!("line {line}: {}", error.to_string().split(" at line ").next().unwrap_or_default()))
            }
            _ => Ok(None),
        }
    }
}
