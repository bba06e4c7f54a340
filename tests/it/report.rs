//! A report as the tests look at it.

use crate::harness::{Job, cclscope, succeed};
use serde_json::Value;
use std::path::Path;

#[derive(Debug, PartialEq)]
pub struct Report(pub Value);

impl std::ops::Index<&str> for Report {
    type Output = Value;

    fn index(&self, key: &str) -> &Value {
        &self.0[key]
    }
}

impl Report {
    #[track_caller]
    pub fn of(input: &Path, options: &[&str]) -> Report {
        let ran = succeed(cclscope([Path::new("report"), input]).arg("--json").args(options));
        let report = Report(serde_json::from_str(&ran.stdout).unwrap());
        assert_eq!(ran.stderr.matches("cclscope: warning: ").count(), report.rows("warnings").len());
        report
    }

    pub fn rows(&self, table: &str) -> &[Value] {
        self.0[table].as_array().unwrap()
    }

    /// A column, as an array.
    pub fn column(&self, table: &str, column: &str) -> Value {
        self.rows(table).iter().map(|row| row.get(column).unwrap().clone()).collect()
    }

    pub fn numbers(&self, table: &str, column: &str) -> Vec<f64> {
        self.rows(table).iter().map(|row| row[column].as_f64().unwrap()).collect()
    }

    pub fn mean(&self, table: &str, column: &str) -> f64 {
        self.numbers(table, column).iter().sum::<f64>() / self.rows(table).len() as f64
    }

    /// Each finding's kind and ranks are these.
    #[track_caller]
    pub fn assert_finds(&self, expected: &[(&str, &[u64])]) {
        let found: Value =
            self.rows("findings").iter().map(|each| serde_json::json!([each["kind"], each["ranks"]])).collect();
        assert_eq!(found, serde_json::json!(expected), "{}", self["findings"]);
    }

    #[track_caller]
    pub fn assert_says(&self, key: &str, words: &str) {
        assert!(self[key].to_string().contains(words), "{words:?} is not in {:#}", self[key]);
    }
}

impl Job {
    #[track_caller]
    pub fn report(&self) -> Report {
        Report::of(&self.capture(), &[])
    }
}

#[track_caller]
pub fn assert_near(found: impl Into<Value>, expected: f64, tolerance: f64) {
    let found = found.into();
    assert!(found.as_f64().is_some_and(|found| (found - expected).abs() <= tolerance), "{found} is not {expected}");
}
