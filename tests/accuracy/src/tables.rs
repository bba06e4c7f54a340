//! Prints the scores, as Markdown.

use crate::faults::FaultKind;
use crate::score::{FaultScore, JobScore};
use clap::ValueEnum;
use std::collections::BTreeMap;

pub fn print(scores: &[JobScore], is_verbose: bool) {
    for score in scores {
        print_job(score, is_verbose);
    }
    print_by_fault(scores);
    print_by_depth(scores);
    print_totals(scores);
}

fn print_job(score: &JobScore, is_verbose: bool) {
    let failures = [
        (score.has_no_report, "NO-REPORT"),
        (!score.has_found_all(), "MISSED"),
        (score.has_false_blame, "FALSE-BLAME"),
        (score.is_false_all_clear, "FALSE-ALL-CLEAR"),
    ];
    let names = Vec::from_iter(failures.iter().filter(|(has_failed, _)| *has_failed).map(|(_, name)| *name));
    if !names.is_empty() {
        println!("{} {}", names.join(" "), score.description);
    } else if is_verbose {
        println!("right {}", score.description);
    }
}

fn print_by_fault(scores: &[JobScore]) {
    println!("\n| Fault | Planted | Found | Cause right | First step right | Median error of the gain |");
    println!("|---|---|---|---|---|---|");
    let faults = scores.iter().flat_map(|score| &score.faults);
    for &kind in FaultKind::value_variants() {
        print_fault_row(&kind.to_string(), &Vec::from_iter(faults.clone().filter(|fault| fault.kind == kind)));
    }
    print_fault_row("Those for a part of the job", &Vec::from_iter(faults.filter(|fault| fault.is_partial)));
    let pairs = scores.iter().filter(|score| score.faults.len() > 1);
    print_fault_row("Those beside another fault", &Vec::from_iter(pairs.flat_map(|score| &score.faults)));
}

fn print_fault_row(name: &str, faults: &[&FaultScore]) {
    if faults.is_empty() {
        return;
    }
    let mut errors = Vec::from_iter(faults.iter().filter_map(|fault| fault.gain_error));
    errors.sort_by(f64::total_cmp);
    println!(
        "| {name} | {} | {} | {} | {} | {} |",
        faults.len(),
        share(faults.iter().map(|fault| fault.is_found)),
        share(faults.iter().filter_map(|fault| fault.has_right_cause)),
        share(faults.iter().filter_map(|fault| fault.has_right_first_step)),
        errors.get(errors.len() / 2).map(|median| format!("{median:.1} points")).unwrap_or_default(),
    );
}

fn print_by_depth(scores: &[JobScore]) {
    let mut rows: BTreeMap<String, Vec<&JobScore>> = BTreeMap::new();
    for score in scores {
        rows.entry(format!("{}, {}", score.depth.method, score.depth.marks)).or_default().push(score);
        if score.depth.loses_events {
            rows.entry("those with lost events".to_owned()).or_default().push(score);
        }
    }
    println!("\n| Input | Faulty jobs right | False blame | Healthy jobs called healthy |\n|---|---|---|---|");
    for (name, jobs) in rows {
        let totals = Totals::of(&jobs);
        println!("| {name} | {} | {} | {} |", totals.right, totals.false_blame, totals.called_healthy);
    }
}

fn print_totals(scores: &[JobScore]) {
    let totals = Totals::of(&Vec::from_iter(scores));
    println!("\nFaulty jobs with every fault found: {}", totals.right);
    println!("Jobs with false blame: {}", totals.false_blame);
    println!("False all-clears: {}", scores.iter().filter(|score| score.is_false_all_clear).count());
    println!("Healthy jobs called healthy: {}", totals.called_healthy);
    println!("Jobs without a report: {}", scores.iter().filter(|score| score.has_no_report).count());
}

struct Totals {
    right: String,
    false_blame: String,
    called_healthy: String,
}

impl Totals {
    fn of(jobs: &[&JobScore]) -> Totals {
        Totals {
            right: share(jobs.iter().filter(|job| !job.faults.is_empty()).map(|job| job.has_found_all())),
            false_blame: share(jobs.iter().map(|job| job.has_false_blame)),
            called_healthy: share(jobs.iter().filter(|job| job.faults.is_empty()).map(|job| job.is_called_healthy)),
        }
    }
}

/// How many are true, or nothing if there are none at all.
fn share(answers: impl Iterator<Item = bool>) -> String {
    let answers = Vec::from_iter(answers);
    if answers.is_empty() {
        return String::new();
    }
    let count = answers.iter().filter(|&&answer| answer).count();
    format!("{count} of {} ({:.1}%)", answers.len(), 100.0 * count as f64 / answers.len() as f64)
}
