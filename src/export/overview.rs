//! The first screen of a report in the terminal: the verdict, the findings, where the step goes, and what to run next.

use super::units::{percent, time};
use super::wording::Finding;
use super::{Verdict, Worded};
use crate::analysis::slowness::critical_path::PathRow;
use crate::model::{Nanos, Rank, one_line};

/// A screen has room for so many findings. Text that goes to a file or a pipe has more.
const MOST_FINDINGS_ON_SCREEN: usize = 3;
const MOST_FINDINGS: usize = 10;
const MOST_PARTS: usize = 4;
/// A part of the step is listed from this share, and is put down to one rank if that has this share of the part.
const LEAST_PART: f64 = 0.01;
const ONE_RANKS_SHARE: f64 = 0.8;
const BAR_WIDTH: f64 = 20.0;
/// Kernels' names may have thousands of characters.
const MOST_NAME_CHARACTERS: usize = 48;
const INDENT: &str = "  ";
/// That of the longest label below a finding.
const LABEL_WIDTH: usize = "Evidence".len();

/// Where the text goes.
#[derive(Clone, Copy, PartialEq)]
pub enum Medium {
    /// A terminal with so many columns. Sentences are wrapped.
    Screen(usize),
    /// A file or a pipe. Each sentence stays on one line, for grep.
    Stream,
}

impl Medium {
    /// `prefix` begins the first line, and the others are indented as far. Names in a sentence come from the input, and
    /// must not start a line of their own.
    pub fn fit(self, prefix: &str, sentences: &str) -> String {
        let text = one_line(sentences);
        let Medium::Screen(width) = self else { return format!("{prefix}{text}") };
        let indent = " ".repeat(prefix.len());
        let options = textwrap::Options::new(width).initial_indent(prefix).subsequent_indent(&indent);
        textwrap::fill(&text, options.break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation))
    }

    pub fn lines(self, sentences: impl IntoIterator<Item = impl AsRef<str>>) -> String {
        Vec::from_iter(sentences.into_iter().map(|sentence| self.fit("", sentence.as_ref()))).join("\n")
    }

    fn most_findings(self) -> usize {
        if self == Medium::Stream { MOST_FINDINGS } else { MOST_FINDINGS_ON_SCREEN }
    }
}

/// Joins the paragraphs that aren't empty.
pub fn joined(paragraphs: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(paragraphs.into_iter().filter(|paragraph| !paragraph.is_empty())).join("\n\n")
}

pub fn shortened(text: String, most_characters: usize) -> String {
    const ELLIPSIS: &str = "...";
    if text.chars().count() <= most_characters {
        return text;
    }
    text.chars().take(most_characters - ELLIPSIS.len()).chain(ELLIPSIS.chars()).collect()
}

/// `inputs` are the arguments that name the job, as a shell needs them.
pub fn first_screen(report: &Worded, inputs: &str, medium: Medium) -> String {
    joined([
        verdict(report),
        findings(report, medium),
        medium.lines(&report.summary),
        where_the_step_goes(report),
        gaps(report, medium),
        medium.lines(&report.notes),
        next_commands(report, inputs, medium),
    ])
}

/// The findings and the summary.
pub fn headline(report: &Worded, medium: Medium) -> String {
    joined([findings(report, medium), medium.lines(&report.summary), gaps(report, medium)])
}

fn verdict(report: &Worded) -> String {
    match (report.verdict(), report.findings.len()) {
        (Verdict::Findings, 1) => "Verdict: 1 finding".to_owned(),
        (Verdict::Findings, count) => format!("Verdict: {count} findings"),
        (verdict, _) => format!("Verdict: {}", verdict.name()),
    }
}

pub fn findings(report: &Worded, medium: Medium) -> String {
    let most = medium.most_findings();
    let mut paragraphs = Vec::from_iter(report.findings.iter().take(most).map(|each| finding(each, medium)));
    if report.findings.len() > most {
        paragraphs.push(format!("These are the first {most} of {} findings. --json has all.", report.findings.len()));
    }
    joined(paragraphs)
}

/// A finding's text, with its evidence and its advice below it.
pub fn finding(finding: &Finding, medium: Medium) -> String {
    let mut lines = vec![medium.fit("", &finding.text)];
    for (label, sentences) in finding.details() {
        lines.push(medium.fit(&format!("{INDENT}{label:LABEL_WIDTH$}{INDENT}"), sentences));
    }
    lines.join("\n")
}

/// The checks that couldn't run, and the events that were lost.
fn gaps(report: &Worded, medium: Medium) -> String {
    medium.lines(report.unchecked().chain(report.losses()))
}

/// All ranks' rows of the critical path that have one kind and name.
struct StepPart<'a> {
    /// The longest of those rows.
    longest: &'a PathRow,
    micros: f64,
}

impl StepPart<'_> {
    fn rank(&self) -> Option<Rank> {
        (self.longest.time_us >= ONE_RANKS_SHARE * self.micros).then_some(self.longest.rank)
    }

    fn line(&self, whole_micros: f64) -> String {
        let share = self.micros / whole_micros;
        let bar = "#".repeat((BAR_WIDTH * share).round() as usize);
        let name = shortened(one_line(&self.longest.name), MOST_NAME_CHARACTERS);
        let place = self.rank().map_or(String::new(), |rank| format!(", on rank {rank}"));
        format!(
            "{INDENT}{:>4}  {bar:width$}  {:>8}  {}: {name}{place}",
            percent(share),
            time((self.micros * 1e3) as Nanos),
            self.longest.kind,
            width = BAR_WIDTH as usize
        )
    }
}

fn step_parts(rows: &[PathRow]) -> Vec<StepPart<'_>> {
    let mut parts = std::collections::BTreeMap::new();
    // The rows come with the longest first.
    for row in rows {
        parts.entry((row.kind, &row.name)).or_insert(StepPart { longest: row, micros: 0.0 }).micros += row.time_us;
    }
    let mut parts = Vec::from_iter(parts.into_values());
    parts.sort_by(|a, b| b.micros.total_cmp(&a.micros));
    parts
}

fn where_the_step_goes(report: &Worded) -> String {
    let parts = step_parts(report.rows());
    let whole: f64 = parts.iter().map(|part| part.micros).sum();
    let Some(measured) = report.replay.measured_step_us.filter(|_| whole > 0.0) else { return String::new() };
    let length = time((measured * 1e3) as Nanos);
    let mut lines = vec![match report.replay.whole_steps() {
        Some(1) => format!("Where the step goes ({length}, one step)"),
        Some(steps) => format!("Where the step goes ({length}, the mean of {steps} steps)"),
        None => format!("Where the time goes (the job repeats no step, so this is the mean slice of {length})"),
    }];
    let listed = parts.iter().take(MOST_PARTS).filter(|part| part.micros >= LEAST_PART * whole);
    lines.extend(listed.map(|part| part.line(whole)));
    lines.join("\n")
}

struct Suggestion {
    command: String,
    purpose: &'static str,
}

fn next_commands(report: &Worded, inputs: &str, medium: Medium) -> String {
    let mut suggestions = Vec::new();
    let mut suggest = |command: String, purpose| suggestions.push(Suggestion { command, purpose });
    if !report.table("last_calls").is_empty() {
        suggest(format!("report {inputs} --table last_calls"), "the culprit's last calls, beside a peer's");
    } else if report.replay.ideal_step_us.is_some() {
        suggest(format!("what-if {inputs} --scale transfer=0.5"), "what a change of your choice would gain");
    }
    suggest(format!("view {inputs}"), "plots and tables in a browser");
    if medium != Medium::Stream {
        suggest(format!("report {inputs} --tables"), "the tables, here");
    }
    let width = suggestions.iter().map(|each| each.command.chars().count()).max().unwrap_or(0);
    let line = |each: &Suggestion| one_line(&format!("{INDENT}cclscope {:width$}  # {}", each.command, each.purpose));
    format!("Next\n{}", Vec::from_iter(suggestions.iter().map(line)).join("\n"))
}
