//! The Trace Event Format's JSON, event by event, so that a file that is cut short gives what it holds.

use anyhow::{Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use std::borrow::Cow;

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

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
    pub args: Option<&'a RawValue>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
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
    pub fn is_on_gpu(self) -> bool {
        matches!(self, Class::Kernel | Class::Memory | Class::OtherOnGpu)
    }
}

pub struct Timed<'a> {
    pub event: &'a Event<'a>,
    pub class: Class,
    pub interval: (i64, i64),
}

/// All that is needed of most events' arguments.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Ids {
    #[serde(deserialize_with = "id")]
    pub correlation: Option<i64>,
    #[serde(rename = "External id", alias = "external id", deserialize_with = "id")]
    pub external: Option<i64>,
    #[serde(deserialize_with = "id")]
    pub device: Option<i64>,
}

fn id<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<i64>, D::Error> {
    Value::deserialize(deserializer).map(|value| crate::import::words::whole(Some(&value)).map(|id| id as i64))
}

pub struct Trace<'a> {
    /// The spans.
    pub events: Vec<Event<'a>>,
    /// Those and the others.
    pub count: usize,
    /// The members beside the events.
    pub about: Map<String, Value>,
    pub is_cut: bool,
}

fn plain(raw: Option<&RawValue>) -> &str {
    let text = raw.map_or("", RawValue::get);
    text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(text)
}

/// Microseconds as nanoseconds. A double would lose the last digits.
fn nanos(number: &RawValue) -> Option<i64> {
    let text = plain(Some(number));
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

impl<'a> Event<'a> {
    pub fn name(&self) -> &str {
        self.name.as_ref().map_or("", |name| &name.0)
    }

    /// Whether it is a kernel that our runtime launched to tell the time, and so no part of the job's work.
    pub fn is_own_kernel(&self) -> bool {
        self.name().starts_with("cclscope_")
    }

    pub fn process(&self) -> &'a str {
        plain(self.pid)
    }

    pub fn thread(&self) -> &'a str {
        plain(self.tid)
    }

    /// None for the span of the whole trace.
    pub fn class(&self) -> Option<Class> {
        let category = self.cat.as_ref().map_or("", |category| &category.0);
        let is = |words: &[&str]| words.iter().any(|word| word.eq_ignore_ascii_case(category));
        Some(match () {
            () if is(&["cpu_op", "operator"]) => Class::Operator,
            () if is(&["kernel"]) => Class::Kernel,
            () if is(&["cuda_runtime", "cuda_driver", "runtime"]) => Class::Launch,
            () if is(&["gpu_memcpy", "gpu_memset", "memcpy", "memset"]) => Class::Memory,
            () if is(&["trace"]) => return None,
            () if category.starts_with("gpu_") => Class::OtherOnGpu,
            () => Class::Other,
        })
    }

    /// Some of its arguments.
    pub fn some<T: Default + Deserialize<'a>>(&self) -> T {
        self.args.and_then(|raw| serde_json::from_str(raw.get()).ok()).unwrap_or_default()
    }

    pub fn ids(&self) -> Ids {
        self.some()
    }

    pub fn interval(&self) -> Option<(i64, i64)> {
        let start = nanos(self.ts?)?;
        Some((start, start + nanos(self.dur?)?.clamp(0, 1 << 56)))
    }

    pub fn arguments(&self) -> Map<String, Value> {
        self.some()
    }
}

struct Cursor<'a> {
    text: &'a str,
    at: usize,
}

impl<'a> Cursor<'a> {
    /// The next byte that is neither space nor a separator.
    fn peek(&mut self) -> Option<u8> {
        self.at += self.text.as_bytes()[self.at..].iter().take_while(|byte| b" \n\r\t,:".contains(byte)).count();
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
    fn events(&mut self, trace: &mut Trace<'a>) -> Result<bool> {
        match self.peek() {
            Some(b'[') => self.at += 1,
            Some(_) => bail!("its traceEvents are not an array"),
            None => return Ok(false),
        }
        while self.peek() != Some(b']') {
            let Some(event) = self.value::<Event>()? else { return Ok(false) };
            trace.count += 1;
            trace.events.extend((event.ph == "X").then_some(event));
        }
        self.at += 1;
        Ok(true)
    }
}

pub fn parse(text: &str) -> Result<Trace<'_>> {
    let (mut cursor, mut trace) =
        (Cursor { text, at: 0 }, Trace { events: Vec::new(), count: 0, about: Map::new(), is_cut: true });
    if cursor.peek() == Some(b'[') {
        trace.is_cut = !cursor.events(&mut trace)?;
        return Ok(trace);
    }
    ensure!(cursor.peek() == Some(b'{'), "it is no JSON object");
    cursor.at += 1;
    while cursor.peek() != Some(b'}') {
        let Some(key) = cursor.value::<String>()? else { return Ok(trace) };
        if key == "traceEvents" {
            if !cursor.events(&mut trace)? {
                return Ok(trace);
            }
        } else {
            let Some(value) = cursor.value()? else { return Ok(trace) };
            trace.about.insert(key, value);
        }
    }
    Ok(Trace { is_cut: false, ..trace })
}
