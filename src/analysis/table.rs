//! What every output of a report is made from.

use serde_json::Value;

/// What is unknown is null. A list is one of ranks.
pub struct Table {
    /// In JSON, for `--table`, and as a sheet's name.
    pub key: &'static str,
    pub title: &'static str,
    pub columns: Vec<&'static str>,
    pub rows: Vec<Vec<Value>>,
}

impl Table {
    pub fn new(key: &'static str, title: &'static str, columns: &'static str) -> Table {
        Table { key, title, columns: columns.split_whitespace().collect(), rows: Vec::new() }
    }

    pub fn cell<'a>(&self, row: &'a [Value], column: &str) -> &'a Value {
        &row[self.columns.iter().position(|known| *known == column).expect("the table has that column")]
    }
}

/// Adds a row to a table.
macro_rules! row {
    ($table:expr, $($cell:expr),+ $(,)?) => {{
        let row = vec![$(serde_json::json!($cell)),+];
        debug_assert_eq!(row.len(), $table.columns.len());
        $table.rows.push(row)
    }};
}
pub(crate) use row;

pub fn micros(nanos: impl Into<Option<i64>>) -> Option<f64> {
    nanos.into().map(|nanos| nanos as f64 / 1e3)
}

/// To seven digits.
pub fn rounded(value: impl Into<Option<f64>>) -> Option<f64> {
    value.into().filter(|value| value.is_finite()).and_then(|value| format!("{value:.6e}").parse().ok())
}

/// For a sentence.
pub fn time(nanos: i64) -> String {
    match nanos as f64 {
        nanos @ ..1e6 => format!("{:.1} us", nanos / 1e3),
        nanos @ ..1e9 => format!("{:.1} ms", nanos / 1e6),
        nanos => format!("{:.2} s", nanos / 1e9),
    }
}

pub fn size(bytes: u64) -> String {
    indicatif::HumanBytes(bytes).to_string().replace(".00 ", " ")
}

/// Times, in order.
pub struct Sample(Vec<i64>);

impl FromIterator<i64> for Sample {
    fn from_iter<I: IntoIterator<Item = i64>>(values: I) -> Sample {
        let mut values = Vec::from_iter(values);
        values.sort_unstable();
        Sample(values)
    }
}

impl Sample {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn sum(&self) -> i64 {
        total(self.0.iter().copied())
    }

    pub fn mean(&self) -> Option<i64> {
        (!self.0.is_empty()).then(|| (self.sum() as f64 / self.0.len() as f64).round() as i64)
    }

    /// By nearest rank, so always one of the values.
    pub fn percentile(&self, percent: usize) -> Option<i64> {
        self.0.get((self.0.len() * percent).div_ceil(100).saturating_sub(1)).copied()
    }
}

/// An input may hold times whose sum is no number.
pub fn total(values: impl IntoIterator<Item = i64>) -> i64 {
    values.into_iter().fold(0, i64::saturating_add)
}

pub fn median(values: impl IntoIterator<Item = i64>) -> Option<i64> {
    Sample::from_iter(values).percentile(50)
}
