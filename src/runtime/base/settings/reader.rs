//! Parses variables. A bad value gets its default, and a complaint.

use super::catalog::Setting;
use cclscope_capture::Numbers;
use std::ops::RangeInclusive;

/// A time in nanoseconds that has no end.
pub const FOR_EVER: i64 = i64::MAX;

/// Seconds as nanoseconds. `endless` is the word for no end.
fn seconds(text: &str, endless: Option<&str>) -> Option<i64> {
    if endless.is_some_and(|word| text.eq_ignore_ascii_case(word)) {
        return Some(FOR_EVER);
    }
    text.parse().ok().filter(|seconds| (0.0..=1e9).contains(seconds)).map(|seconds: f64| (seconds * 1e9) as i64)
}

/// Reads variables, and notes the bad ones.
pub struct Reader<F> {
    pub variable: F,
    pub complaints: Vec<String>,
}

impl<F: Fn(&str) -> Option<String>> Reader<F> {
    pub fn get<T>(&mut self, setting: Setting, expected: &str, parse: impl Fn(&str) -> Option<T>) -> T {
        let Setting { name, default } = setting;
        let given = (self.variable)(name).filter(|text| !text.trim().is_empty());
        let parsed = given.and_then(|text| {
            let value = parse(text.trim());
            if value.is_none() {
                self.complaints.push(format!("{name}={text:?} is not {expected}; using {default}"));
            }
            value
        });
        parsed.or_else(|| parse(default)).expect("defaults are valid")
    }

    /// For a variable whose default depends on the job. It is None for the default's word.
    pub fn optional<T>(&mut self, setting: Setting, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
        self.get(setting, expected, |text| {
            if text.eq_ignore_ascii_case(setting.default) { Some(None) } else { parse(text).map(Some) }
        })
    }

    pub fn number(&mut self, setting: Setting, range: RangeInclusive<u64>) -> u64 {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.get(setting, &expected, |text| text.parse().ok().filter(|number| range.contains(number)))
    }

    pub fn seconds(&mut self, setting: Setting, endless: Option<&str>) -> i64 {
        let expected = format!("a number of seconds{}", endless.map_or(String::new(), |word| format!(" or {word}")));
        self.get(setting, &expected, |text| seconds(text, endless))
    }

    pub fn selection(&mut self, setting: Setting) -> Numbers {
        self.get(setting, "a list such as 0,4-7", Numbers::parse)
    }
}
