//! What a comparison needs of a report's JSON. The first release wrote no `replay`, `what_if` or `critical_path`.

use serde::Deserialize;
use serde::de::IgnoredAny;

#[derive(Deserialize)]
pub struct SavedReport {
    pub performance: Vec<SavedPerformance>,
    pub hangs: Vec<IgnoredAny>,
    #[serde(default)]
    pub findings: Vec<SavedFinding>,
    #[serde(default)]
    pub steps: Vec<SavedStep>,
    pub replay: Option<SavedReplay>,
    #[serde(default)]
    pub what_if: Vec<SavedWhatIf>,
    #[serde(default)]
    pub critical_path: Vec<SavedPathPart>,
    pub verdict: Option<String>,
    #[serde(default)]
    pub unjudged: Vec<SavedUnchecked>,
    #[serde(default)]
    pub lost_events: u64,
    #[serde(default)]
    pub warnings: Vec<String>,
    #[serde(default)]
    pub notes: Vec<String>,
}

#[derive(Deserialize)]
pub struct SavedUnchecked {
    pub reason: String,
}

#[derive(Deserialize)]
pub struct SavedPerformance {
    #[serde(flatten)]
    pub key: OperationKey,
    pub timed: u64,
    pub p50_us: Option<f64>,
    pub error_us: Option<f64>,
}

/// Communicators have other names in another run, and another algorithm may be the very change, so neither is in this.
#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
pub struct OperationKey {
    pub op: String,
    pub bytes: Option<u64>,
    pub dtype: Option<String>,
    pub ranks: Option<u32>,
}

#[derive(Clone, Deserialize, serde::Serialize)]
pub struct SavedFinding {
    pub kind: String,
    pub ranks: Vec<u32>,
    pub text: String,
}

#[derive(Deserialize)]
pub struct SavedStep {
    pub mean_us: Option<f64>,
    pub typical: Option<bool>,
}

#[derive(Deserialize)]
pub struct SavedReplay {
    pub measured_step_us: Option<f64>,
    pub ideal_step_us: Option<f64>,
    pub steps: Option<usize>,
    pub steps_from: Option<String>,
    pub step_stddev_us: Option<f64>,
    pub launches_per_step: Option<f64>,
}

#[derive(Deserialize)]
pub struct SavedWhatIf {
    pub change: String,
    pub ranks: Vec<u32>,
    pub step_us: f64,
}

#[derive(Deserialize)]
pub struct SavedPathPart {
    pub kind: String,
    pub name: String,
    pub time_us: f64,
}
