//! The first screen of a report: the verdict, the findings, and the job in a few figures.

use super::escape::{escape, prose};
use super::limits::counted;
use super::path::PathSummary;
use crate::analysis::links::LinkRow;
use crate::export::units::{percent, time};
use crate::export::worded::{Verdict, Worded};
use crate::export::wording::Finding;
use crate::model::Nanos;

/// So many findings are open, and the page has so many in all.
const OPEN_FINDINGS: usize = 3;
const MOST_FINDINGS: usize = 50;
/// The limits of the data have the others.
const MOST_UNCHECKED: usize = 4;
const HANG_KINDS: [&str; 2] = ["stalled", "hang"];

pub fn html(report: &Worded) -> String {
    format!(
        "{}<div class=\"columns\"><div>{}{}{}</div><aside class=\"card\">{}{}</aside></div>",
        verdict(report),
        findings(report),
        unchecked(report),
        summary(report),
        figures(report),
        path_shares(report),
    )
}

/// `class` chooses the colour and the sign.
pub fn banner(class: &str, headline: &str, detail: &str) -> String {
    format!("<div id=\"verdict\" class=\"{class}\"><h2>{}</h2><p>{}</p></div>", escape(headline), escape(detail))
}

pub fn of_micros(micros: f64) -> String {
    time((micros * 1e3) as Nanos)
}

fn verdict(report: &Worded) -> String {
    let count = counted(report.findings.len(), "finding");
    let best_gain = report.findings.iter().find_map(|finding| Some((finding.gain_pct?, steps_of(finding))));
    let headline = match (report.verdict(), best_gain) {
        (Verdict::Healthy, _) => "Healthy".to_owned(),
        (Verdict::Unknown, _) => "Unknown: this is no all-clear".to_owned(),
        _ if report.findings.iter().any(|finding| HANG_KINDS.contains(&finding.kind)) => "This job hangs".to_owned(),
        (_, Some((gain, steps))) => format!("One fix would save {} of {steps}", percent(gain / 100.0)),
        (_, None) => "This job needs a look".to_owned(),
    };
    let detail = match (report.verdict(), report.unjudged.is_empty()) {
        (Verdict::Healthy, _) => "Every check ran, and none found anything.".to_owned(),
        (Verdict::Unknown, _) => "Nothing was found, but not every check could run.".to_owned(),
        (_, true) => format!("{count}."),
        (_, false) => format!("{count}, and not every check could run."),
    };
    banner(report.verdict().name(), &headline, &detail)
}

/// What a finding's gain is a share of.
fn steps_of(finding: &Finding) -> &'static str {
    if finding.first_step.or(finding.last_step).is_some() { "the slow steps" } else { "the step" }
}

/// Where a finding names the root of a hang, the waits that follow from it come last.
fn findings(report: &Worded) -> String {
    let has_root = report.findings.iter().any(|finding| finding.kind == "stalled");
    let (consequences, mut all): (Vec<&Finding>, Vec<&Finding>) =
        report.findings.iter().partition(|finding| has_root && finding.kind == "hang");
    let open = all.len().min(OPEN_FINDINGS);
    all.extend(consequences);
    let card = |each: &&Finding| finding(each, section_of(report, each));
    let mut html: String = all[..open].iter().map(card).collect();
    if all.len() > open {
        html +=
            &format!("<details id=\"more-findings\"><summary>{}</summary>", counted(all.len() - open, "more finding"));
        html.extend(all.iter().take(MOST_FINDINGS).skip(open).map(card));
        if all.len() > MOST_FINDINGS {
            html += &format!("<p><code>cclscope report --json</code> has {} more.</p>", all.len() - MOST_FINDINGS);
        }
        html += "</details>";
    }
    html
}

fn finding(finding: &Finding, section: &str) -> String {
    let gain = match finding.gain_pct {
        Some(gain) => format!("<b>{}</b> of {} to gain", percent(gain / 100.0), steps_of(finding)),
        None if section == "at=hang" => String::new(),
        None => "Gain unknown".to_owned(),
    };
    let details = finding.details().map(|(label, sentences)| format!("<dt>{label}</dt><dd>{}</dd>", prose(sentences)));
    format!(
        "<article class=\"card finding\"><div class=\"gain\"><span class=\"kind\">{}</span>{gain}</div><div><h3>{}</h3>\
         <dl>{}</dl><a class=\"evidence\" href=\"#{}\">Show the evidence</a></div></article>",
        finding.kind.replace('_', " "),
        prose(&finding.text),
        String::from_iter(details),
        escape(&address_of(finding, section)),
    )
}

/// The part of the page's address that leads to the evidence for a finding.
fn section_of(report: &Worded, finding: &Finding) -> &'static str {
    let has_inner_waits = !report.table("waits").is_empty();
    match finding.kind {
        "stalled" | "mismatch" | "hang" => "at=hang",
        "straggler" | "jitter" | "imbalance" => "at=heat",
        "slow_link" | "slow_channel" | "slow_proxy" | "slow_rank" if has_inner_waits => "at=matrix",
        "slow_link" if report.rows::<LinkRow>().iter().any(|link| link.slow) => "at=matrix&matrix=links",
        "slow_stage" | "slow_link" => "at=schedule",
        "slow_comm" | "below_expected" | "small_messages" => "at=bandwidth",
        "slow_transport" => "at=tables&table=communicators",
        "setup_differs" => "at=tables&table=setup",
        "gpu_health" => "at=tables&table=health",
        _ => "at=path",
    }
}

fn address_of(finding: &Finding, section: &str) -> String {
    let mut address = section.to_owned();
    // The ranks of these are those that wait, or that take turns.
    let singles_out = !["hang", "jitter"].contains(&finding.kind);
    if let Some(rank) = finding.ranks.first().filter(|_| singles_out) {
        address += &format!("&rank={rank}");
    }
    if let Some(step) = finding.first_step {
        address += &format!("&step={step}");
    }
    address
}

fn unchecked(report: &Worded) -> String {
    let mut html = String::new();
    for each in report.unjudged.iter().take(MOST_UNCHECKED) {
        html += &format!("<p><b>Not checked ({}).</b> {}</p>", each.check, prose(&each.reason));
    }
    if report.unjudged.len() > MOST_UNCHECKED {
        let more = counted(report.unjudged.len() - MOST_UNCHECKED, "more check");
        html += &format!("<p><a href=\"#limits\">{more} could not run.</a></p>");
    }
    if html.is_empty() { html } else { format!("<div class=\"unchecked\">{html}</div>") }
}

/// Beside findings it is closed, which leaves the first screen to them.
fn summary(report: &Worded) -> String {
    if report.summary.is_empty() {
        return String::new();
    }
    let items: String = report.summary.iter().map(|sentence| format!("<li>{}</li>", prose(sentence))).collect();
    let open = if report.findings.is_empty() { " open" } else { "" };
    format!("<details id=\"summary\" class=\"card summary\"{open}><summary>Summary</summary><ul>{items}</ul></details>")
}

pub fn figure(value: &str, label: &str) -> String {
    format!("<div><b>{}</b><span>{}</span></div>", escape(value), escape(label))
}

fn figures(report: &Worded) -> String {
    let replay = &report.replay;
    let mut html = figure(&report.plots.ranks.numbers.len().to_string(), "ranks");
    if let (Some(steps), Some(measured)) = (replay.whole_steps(), replay.measured_step_us) {
        html += &figure(&steps.to_string(), "steps judged");
        html += &figure(&of_micros(measured), "mean step");
        let ideal = replay.ideal_step_us.filter(|&ideal| ideal < measured);
        html.extend(ideal.map(|ideal| figure(&of_micros(ideal), "if all ranks, stages and links were alike")));
    } else {
        html += &figure(&report.table("collectives").len().to_string(), "collectives");
    }
    format!("<div class=\"figures\">{html}</div>")
}

fn path_shares(report: &Worded) -> String {
    let kinds = PathSummary::new(report.rows()).kinds;
    let whole: f64 = kinds.iter().map(|each| each.time).sum();
    let mut bar = String::new();
    let mut key = String::new();
    for each in &kinds {
        bar += &format!("<i class=\"fill-{}\" style=\"flex:{:.4}\"></i>", each.kind, each.time / whole * 100.0);
        key += &format!("<li><i class=\"fill-{0}\"></i>{0} <b>{1}</b></li>", each.kind, percent(each.time / whole));
    }
    if kinds.is_empty() {
        return String::new();
    }
    format!("<h3>The critical path</h3><div class=\"stack\">{bar}</div><ul class=\"key\">{key}</ul>")
}
