//! Compares a report with what was planted.

use crate::faults::{Effect, Fault, FaultKind};
use crate::job::{Job, list_ranks};
use crate::recording::Depth;
use serde::Deserialize;
use std::fmt;
use std::process::Output;

/// The kinds of finding that blame something. Others, such as `exposed_comm`, are about the job's design.
const BLAMING_KINDS: [&str; 9] =
    ["straggler", "slow_stage", "imbalance", "jitter", "slow_link", "slow_comm", "hang", "stalled", "mismatch"];
/// The verdict `healthy` is false beside a fault that costs more than this.
const MOST_COST_OF_HEALTHY: f64 = 0.05;

/// The part of `cclscope report --json` that is scored.
#[derive(Default, Deserialize)]
pub struct Report {
    verdict: Option<String>,
    findings: Vec<Finding>,
    replay: Option<Replay>,
    /// What cclscope said in place of a report.
    #[serde(skip)]
    failure: Option<String>,
}

impl Report {
    pub fn of_failure(output: &Output) -> Report {
        let message = String::from_utf8_lossy(&output.stderr).trim().replace('\n', " ");
        Report { failure: Some(format!("{}: {message}", output.status)), ..Report::default() }
    }
}

#[derive(Deserialize)]
struct Replay {
    measured_step_us: Option<f64>,
}

#[derive(Deserialize)]
struct Finding {
    kind: String,
    ranks: Vec<usize>,
    #[serde(default)]
    hosts: Vec<String>,
    cause: Option<String>,
    gain_pct: Option<f64>,
    first_step: Option<u64>,
}

/// How well one planted fault was found. What doesn't apply to it is None.
pub struct FaultScore {
    pub kind: FaultKind,
    pub is_partial: bool,
    pub is_found: bool,
    pub has_right_cause: Option<bool>,
    pub has_right_first_step: Option<bool>,
    /// In percentage points.
    pub gain_error: Option<f64>,
}

pub struct JobScore {
    pub seed: u64,
    pub depth: Depth,
    pub has_no_report: bool,
    pub faults: Vec<FaultScore>,
    pub has_false_blame: bool,
    pub is_false_all_clear: bool,
    pub is_called_healthy: bool,
    /// The job and what was found.
    pub description: String,
}

impl JobScore {
    /// `step` is the true time of a steady step, in nanoseconds.
    pub fn new(job: &Job, report: &Report, step: f64) -> JobScore {
        let faults = job.faults();
        let is_called_healthy = report.verdict.as_deref() == Some("healthy");
        let mut blaming = report.findings.iter().filter(|finding| BLAMING_KINDS.contains(&finding.kind.as_str()));
        let mut scores = Vec::new();
        for planted in &job.planted {
            let finding = report.findings.iter().find(|finding| finding.matches(job, &planted.fault));
            scores.push(FaultScore::new(job, &planted.fault, planted.cost, finding));
        }
        JobScore {
            seed: job.seed,
            depth: job.depth,
            has_no_report: report.failure.is_some(),
            faults: scores,
            has_false_blame: blaming.any(|finding| !faults.iter().any(|fault| finding.matches(job, fault))),
            is_false_all_clear: is_called_healthy
                && job.planted.iter().any(|planted| planted.cost > MOST_COST_OF_HEALTHY),
            is_called_healthy,
            description: format!("{job} step {:.0} ms | {report}", step / 1e6),
        }
    }

    pub fn has_found_all(&self) -> bool {
        self.faults.iter().all(|fault| fault.is_found)
    }
}

impl FaultScore {
    fn new(job: &Job, fault: &Fault, cost: f64, finding: Option<&Finding>) -> FaultScore {
        let mut score = FaultScore {
            kind: fault.kind,
            is_partial: fault.steps.len() < job.program.layout.steps,
            is_found: finding.is_some(),
            has_right_cause: None,
            has_right_first_step: None,
            gain_error: None,
        };
        let Some(finding) = finding else { return score };
        score.has_right_cause = fault.cause().map(|cause| finding.cause.as_deref() == Some(cause));
        score.gain_error = finding.gain_pct.map(|gain| (gain - 100.0 * cost).abs());
        if fault.steps.start > 0 {
            // Without marks, a step's number depends on where the analysis cuts the job.
            let is_near = finding.first_step.is_some_and(|step| step.abs_diff(fault.steps.start as u64) <= 1);
            score.has_right_first_step = Some(is_near);
        }
        score
    }
}

impl Finding {
    fn matches(&self, job: &Job, fault: &Fault) -> bool {
        let mut ranks = self.ranks.clone();
        ranks.sort();
        if let Effect::Transfers(link) = fault.effect {
            let members = &job.program.groups[link.group].members;
            return matches!(self.kind.as_str(), "slow_link" | "slow_comm")
                && fault.ranks.iter().all(|rank| ranks.contains(rank))
                && ranks.iter().all(|rank| members.contains(rank));
        }
        match fault.kind {
            FaultKind::Jitter => self.kind == "jitter",
            FaultKind::HeavyStage => self.kind == "slow_stage" && ranks == fault.ranks,
            FaultKind::HotExpert => self.kind == "imbalance" && ranks == fault.ranks,
            _ => {
                self.kind == "straggler"
                    && (ranks == fault.ranks || ranks == all_stragglers(job))
                    && fault.host().is_none_or(|host| self.hosts.contains(&host))
            }
        }
    }
}

/// One finding may name two stragglers together.
fn all_stragglers(job: &Job) -> Vec<usize> {
    let faults = job.faults().into_iter().filter(|fault| fault.cause().is_some());
    let mut ranks = Vec::from_iter(faults.flat_map(|fault| fault.ranks));
    ranks.sort();
    ranks
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        const MOST_SHOWN: usize = 5;
        if let Some(failure) = &self.failure {
            return out.write_str(failure);
        }
        if let Some(micros) = self.replay.as_ref().and_then(|replay| replay.measured_step_us) {
            write!(out, "step {:.0} ms, ", micros / 1e3)?;
        }
        write!(out, "verdict {}:", self.verdict.as_deref().unwrap_or("missing"))?;
        for finding in self.findings.iter().take(MOST_SHOWN) {
            write!(out, " {} {}", finding.kind, list_ranks(&finding.ranks))?;
            if let Some(gain) = finding.gain_pct {
                write!(out, " {gain:.1}%")?;
            }
            if let Some(cause) = &finding.cause {
                write!(out, " {cause:?}")?;
            }
            if let Some(step) = finding.first_step {
                write!(out, " from step {step}")?;
            }
            write!(out, ";")?;
        }
        if self.findings.len() > MOST_SHOWN {
            write!(out, " and {} more", self.findings.len() - MOST_SHOWN)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::planting::{Pairing, Planted};
    use serde_json::{Value, json};

    fn score(kind: FaultKind, ranks: &[usize], verdict: &str, findings: Value) -> JobScore {
        let mut job = (0..).find_map(|seed| Job::draw(seed, 8, Pairing::Adding)).unwrap();
        let steps = 0..job.program.layout.steps;
        let fault = Fault { kind, ranks: ranks.to_vec(), steps, effect: Effect::Compute, strength: 1.0 };
        job.planted = vec![Planted { fault, cost: 0.2 }];
        JobScore::new(&job, &serde_json::from_value(json!({"verdict": verdict, "findings": findings})).unwrap(), 1e9)
    }

    #[test]
    fn the_right_finding_is_scored_with_its_cause_and_its_gain() {
        let straggler = json!({"kind": "straggler", "ranks": [3], "cause": "slow GPU or late host", "gain_pct": 18.0});
        let score =
            score(FaultKind::SlowGpu, &[3], "findings", json!([{"kind": "exposed_comm", "ranks": []}, straggler]));
        assert!(score.has_found_all() && !score.has_false_blame);
        assert_eq!(score.faults[0].has_right_cause, Some(false));
        assert_eq!(score.faults[0].gain_error, Some(2.0));
    }

    #[test]
    fn another_kind_a_further_rank_or_a_missing_host_is_a_miss_and_false_blame() {
        let straggler = json!([{"kind": "straggler", "ranks": [3, 4]}]);
        for (kind, ranks) in
            [(FaultKind::HeavyStage, &[3, 4][..]), (FaultKind::SlowGpu, &[3]), (FaultKind::SlowHost, &[3, 4])]
        {
            let score = score(kind, ranks, "findings", straggler.clone());
            assert!(!score.has_found_all() && score.has_false_blame, "{kind}");
        }
    }

    #[test]
    fn only_the_verdict_healthy_is_an_all_clear() {
        assert!(score(FaultKind::SlowGpu, &[3], "healthy", json!([])).is_false_all_clear);
        assert!(!score(FaultKind::SlowGpu, &[3], "unknown", json!([])).is_false_all_clear);
    }
}
