//! The comparison of two runs, as text and as JSON.

use super::units::{percent, time};
use super::{json, terminal};
use crate::analysis::diff::causes::{Culprit, PhaseRow};
use crate::analysis::diff::steps::{Incomparable, StepDiff};
use crate::analysis::diff::{Change, Diff};
use crate::analysis::{Rules, Table};
use crate::model::{Nanos, Rank, one_line, rank_list};
use serde_json::{Value, json};
use std::io::{self, Write};

/// The text has no more than these. The JSON has all.
const MOST_PHASE_ROWS: usize = 12;
const MOST_FINDINGS: usize = 5;
const MOST_NAMED_PHASES: usize = 3;

pub fn text(diff: &Diff) -> String {
    let mut paragraphs = vec![Vec::from_iter(sentences(diff).iter().map(|each| one_line(each))).join("\n")];
    if !diff.phases.is_empty() {
        let largest = diff.phases.iter().take(MOST_PHASE_ROWS).cloned().collect();
        paragraphs.push(terminal::table(&Table::new(largest), usize::MAX));
    }
    if !diff.operations.rows.is_empty() {
        paragraphs.push(terminal::table(&Table::new(diff.operations.rows.clone()), usize::MAX));
    }
    paragraphs.join("\n\n")
}

pub fn write_json(diff: &Diff, out: &mut impl Write) -> io::Result<()> {
    let Diff { has_new_hang, threshold_percent, .. } = diff;
    write!(
        out,
        "{{\"worse\": {}, \"new_hang\": {has_new_hang}, \"threshold_pct\": {threshold_percent}",
        diff.is_worse()
    )?;
    json::member("step", &step_figures(diff), out)?;
    json::member("culprit", &diff.culprit.as_ref().map(|culprit| culprit_figures(diff, culprit)), out)?;
    json::member("new_findings", &diff.new_findings, out)?;
    json::member("summary", &sentences(diff), out)?;
    for table in [Table::new(diff.phases.clone()), Table::new(diff.operations.rows.clone())] {
        out.write_all(b",\n")?;
        json::table(&table, out)?;
    }
    out.write_all(b"}\n")
}

fn thousandths(value: f64) -> f64 {
    (value * 1e3).round() / 1e3
}

fn step_figures(diff: &Diff) -> Value {
    let step = diff.step.as_ref().ok();
    json!({
        "verdict": step.map_or(Change::Unknown, |step| step.change).name(),
        "mean_a_us": step.map(|step| thousandths(step.a.mean_us)),
        "mean_b_us": step.map(|step| thousandths(step.b.mean_us)),
        "count_a": step.map(|step| step.a.count),
        "count_b": step.map(|step| step.b.count),
        "change_us": step.map(|step| thousandths(step.micros())),
        "change_pct": step.map(|step| thousandths(step.percent())),
        "noise_us": step.and_then(|step| step.noise_us).map(thousandths),
    })
}

fn culprit_figures(diff: &Diff, culprit: &Culprit) -> Value {
    json!({
        "change": culprit.change,
        "ranks": culprit.ranks,
        "time_us": thousandths(culprit.micros),
        "share_pct": diff.step.as_ref().ok().map(|step| thousandths(100.0 * culprit.micros / step.micros().abs())),
    })
}

pub fn sentences(diff: &Diff) -> Vec<String> {
    let mut sentences = Vec::from_iter(diff.has_new_hang.then(|| "B hangs, and A doesn't.".to_owned()));
    match &diff.step {
        Ok(step) => {
            sentences.push(of_step(step, diff.threshold_percent));
            sentences.extend(diff.culprit.as_ref().map(|culprit| of_culprit(culprit, step)));
            sentences.extend(step.has_changed().then(|| of_phases(&diff.phases, step)));
        }
        Err(why) => sentences.push(format!("The steps can't be compared: {}.", why_incomparable(*why))),
    }
    sentences.push(format!(
        "Kinds of operation that are more than {}% slower in B: {} of {}.",
        diff.threshold_percent, diff.operations.slower, diff.operations.compared
    ));
    sentences.extend(diff.new_findings.iter().take(MOST_FINDINGS).map(|each| format!("New in B: {}", each.text)));
    sentences
}

/// Without its sign.
fn duration(micros: f64) -> String {
    time((micros.abs() * 1e3) as Nanos)
}

fn direction(step: &StepDiff) -> &'static str {
    if step.micros() < 0.0 { "shorter" } else { "longer" }
}

fn of_step(step: &StepDiff, threshold_percent: f64) -> String {
    let figures = format!(
        "The step is {} {} in B ({}): {} against {}",
        duration(step.micros()),
        direction(step),
        percent(step.percent().abs() / 100.0),
        duration(step.b.mean_us),
        duration(step.a.mean_us)
    );
    let Some(noise) = step.noise_us else {
        return format!("{figures}. A single step can't tell that from noise: record 10 steps or more.");
    };
    let judgement = match step.change {
        Change::Same => format!(" That is within the threshold of {threshold_percent}%."),
        Change::Unknown => " The steps vary too much to tell whether it has changed: record more of them.".to_owned(),
        _ => String::new(),
    };
    format!(
        "{figures}, as means of {} and {} steps. The noise is {}.{judgement}",
        step.b.count,
        step.a.count,
        duration(noise)
    )
}

fn of_culprit(culprit: &Culprit, step: &StepDiff) -> String {
    let ranks = rank_list(culprit.ranks.iter().copied().map(Rank));
    let subject = match culprit.change.split_once('=') {
        Some(("rank", _)) => format!("Rank {ranks}"),
        Some(("host", name)) => format!("Host {name} (rank {ranks})"),
        Some(("stage", number)) => format!("Stage {number} (rank {ranks})"),
        Some(("comm", name)) => format!("Communicator {name} (rank {ranks})"),
        Some(("link", ends)) => format!("The link {ends}"),
        _ => format!("The finding {}", culprit.change),
    };
    format!(
        "{subject} accounts for {} of the difference ({}): it holds {} up by that much more.",
        duration(culprit.micros),
        percent(culprit.micros / step.micros().abs()),
        if step.micros() < 0.0 { "A" } else { "B" }
    )
}

fn of_phases(phases: &[PhaseRow], step: &StepDiff) -> String {
    if phases.is_empty() {
        return "Its phases can't be compared, since a run has no critical path. Give that run's input, or save its \
                report again."
            .to_owned();
    }
    let least = Rules::default().explained_share * step.micros().abs();
    let is_large = |micros: f64| micros * step.micros().signum() >= least;
    let mut named = Vec::new();
    for row in phases.iter().filter(|row| is_large(row.change_us)).take(MOST_NAMED_PHASES) {
        named.push(format!("{} ({}) is {} {}", row.kind, row.name, duration(row.change_us), direction(step)));
    }
    // A slower GPU makes each of many kernels a little longer.
    for kind in ["compute", "host", "transfer", "waiting"] {
        let rows = || phases.iter().filter(|row| row.kind == kind);
        let sum: f64 = rows().map(|row| row.change_us).sum();
        if is_large(sum) && !rows().any(|row| is_large(row.change_us)) {
            named.push(format!("{kind} in all is {} {}", duration(sum), direction(step)));
        }
    }
    if named.is_empty() {
        return "No phase of the critical path accounts for much of it.".to_owned();
    }
    format!("On the critical path, {}.", named.join(", and "))
}

fn why_incomparable(why: Incomparable) -> String {
    match why {
        Incomparable::NoSteps(run) => {
            format!("{run:?} has no steps with times. Record 10 steps or more, with `cclscope run -o capture -- CMD`")
        }
        Incomparable::OldReport(run) => {
            format!("{run:?} is a report of an older release, which has only marked steps. Give that run's input")
        }
        Incomparable::OtherPeriods => {
            "the runs repeat different operations. Mark their steps with `cclscope.step()`".to_owned()
        }
    }
}
