//! The Trace Event Format's JSON, event by event, so that a file that is cut short gives what it holds.

use anyhow::{Result, anyhow, bail};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use std::borrow::Cow;

#[derive(Deserialize)]
pub struct Event<'a> {
    #[serde(default, borrow)]
    pub ph: Cow<'a, str>,
    #[serde(default)]
    pub cat: Option<String>,
    #[serde(default)]
    pub name: Option<String>,
    pub pid: Option<&'a RawValue>,
    pub tid: Option<&'a RawValue>,
    ts: Option<&'a RawValue>,
    dur: Option<&'a RawValue>,
    pub args: Option<&'a RawValue>,
}

pub struct Trace<'a> {
    pub events: Vec<Event<'a>>,
    /// The members beside the events.
    pub about: Map<String, Value>,
    pub is_cut: bool,
}

/// Microseconds as nanoseconds. A double would lose the last digits.
fn nanos(number: &RawValue) -> Option<i64> {
    let text = number.get().trim_matches('"');
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let exact = || {
        let thousandths =
            fraction.bytes().chain([b'0'; 3]).take(3).fold(0, |sum, digit| sum * 10 + i64::from(digit - b'0'));
        whole.parse::<i64>().ok()?.checked_mul(1000)?.checked_add(thousandths)
    };
    let is_plain = text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') && !fraction.contains('.');
    let value = if is_plain {
        exact()?
    } else {
        (text.parse::<f64>().ok().filter(|value| value.is_finite())? * 1000.0).round() as i64
    };
    // Up to the year 2043, which keeps sums of times from overflowing.
    (value.unsigned_abs() < 1 << 61).then_some(value)
}

impl Event<'_> {
    pub fn interval(&self) -> Option<(i64, i64)> {
        let start = nanos(self.ts?)?;
        Some((start, start + nanos(self.dur?)?.clamp(0, 1 << 56)))
    }

    pub fn arguments(&self) -> Map<String, Value> {
        self.args.and_then(|raw| serde_json::from_str(raw.get()).ok()).unwrap_or_default()
    }
}

struct Cursor<'a> {
    text: &'a str,
    at: usize,
}

impl<'a> Cursor<'a> {
    /// The next byte that is neither space nor a separator.
    fn peek(&mut self) -> Option<u8> {
        self.at = self.text.len() - self.text[self.at..].trim_start_matches([' ', '\n', '\r', '\t', ',', ':']).len();
        self.text.as_bytes().get(self.at).copied()
    }

    /// None if the text ends in it.
    fn value<T: Deserialize<'a>>(&mut self) -> Result<Option<T>> {
        self.peek();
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

    /// Returns whether the array is whole.
    fn events(&mut self, events: &mut Vec<Event<'a>>) -> Result<bool> {
        match self.peek() {
            Some(b'[') => self.at += 1,
            Some(_) => bail!("its traceEvents are not an array"),
            None => return Ok(false),
        }
        while self.peek() != Some(b']') {
            let Some(event) = self.value()? else { return Ok(false) };
            events.push(event);
        }
        self.at += 1;
        Ok(true)
    }
}

pub fn parse(text: &str) -> Result<Trace<'_>> {
    let (mut cursor, mut trace) =
        (Cursor { text, at: 0 }, Trace { events: Vec::new(), about: Map::new(), is_cut: true });
    if cursor.peek() == Some(b'[') {
        trace.is_cut = !cursor.events(&mut trace.events)?;
        return Ok(trace);
    }
    cursor.at += 1;
    while cursor.peek() != Some(b'}') {
        let Some(key) = cursor.value::<String>()? else { return Ok(trace) };
        if key == "traceEvents" {
            if !cursor.events(&mut trace.events)? {
                return Ok(trace);
            }
        } else {
            let Some(value) = cursor.value()? else { return Ok(trace) };
            trace.about.insert(key, value);
        }
    }
    Ok(Trace { is_cut: false, ..trace })
}
