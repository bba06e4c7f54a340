//! What limits a report: losses, emulated times, error bounds, checks that could not run, warnings and notes.
//!
//! Each kind has a badge that stays in view, and its sentences further down.

use super::escape::{escape, prose};
use crate::analysis::plots::precision::Precision;
use crate::export::units::time;
use crate::export::worded::Worded;

/// These keep the page small for a job of any size.
const MOST_SENTENCES: usize = 50;
const MOST_CHARACTERS: usize = 2000;

pub struct Limits<'a> {
    pub lost_events: u64,
    /// None for a report that was saved as JSON.
    pub precision: Option<Precision>,
    pub unchecked: Vec<&'a str>,
    pub warnings: &'a [String],
    pub notes: &'a [String],
}

struct Limit {
    badge: String,
    /// It may change what a reader should conclude.
    is_grave: bool,
    sentences: Vec<String>,
}

impl Limit {
    fn new(badge: String, is_grave: bool, sentence: String) -> Limit {
        Limit { badge, is_grave, sentences: vec![sentence] }
    }

    fn of_list(badge: String, is_grave: bool, texts: &[impl AsRef<str>]) -> Option<Limit> {
        let mut sentences = Vec::from_iter(texts.iter().take(MOST_SENTENCES).map(|text| shortened(text.as_ref())));
        if texts.len() > MOST_SENTENCES {
            sentences.push(format!("`cclscope report --json` has {} more.", texts.len() - MOST_SENTENCES));
        }
        (!texts.is_empty()).then_some(Limit { badge, is_grave, sentences })
    }

    fn class(&self) -> &'static str {
        if self.is_grave { "badge grave" } else { "badge" }
    }
}

fn shortened(text: &str) -> String {
    match text.char_indices().nth(MOST_CHARACTERS) {
        Some((end, _)) => format!("{}... (`cclscope report --json` has the rest)", &text[..end]),
        None => text.to_owned(),
    }
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

impl Limits<'_> {
    pub fn of(report: &Worded) -> Limits<'_> {
        Limits {
            lost_events: report.lost_events,
            precision: Some(report.plots.precision),
            unchecked: report.unjudged.iter().map(|each| each.reason.as_str()).collect(),
            warnings: &report.warnings,
            notes: &report.notes,
        }
    }

    fn list(&self) -> Vec<Limit> {
        let mut list = Vec::new();
        let unchecked = format!("{} could not run", counted(self.unchecked.len(), "check"));
        list.extend(Limit::of_list(unchecked, true, &self.unchecked));
        if self.lost_events > 0 {
            let lost = counted(self.lost_events as usize, "event");
            let sentence = format!("The recording lost {lost}, so operations may be missing or incomplete.");
            list.push(Limit::new(format!("{lost} lost"), true, sentence));
        }
        match self.precision {
            Some(precision) => list.extend(of_precision(precision)),
            None => list.push(Limit::new(
                "Saved report".to_owned(),
                false,
                "A saved report doesn't say whether its times were emulated. Give the run's input to see that."
                    .to_owned(),
            )),
        }
        list.extend(Limit::of_list(counted(self.warnings.len(), "warning"), true, self.warnings));
        list.extend(Limit::of_list(counted(self.notes.len(), "note"), false, self.notes));
        list
    }

    /// `prefix` tells the two runs of a comparison apart.
    pub fn badges(&self, prefix: &str) -> String {
        let badge = |limit: &Limit| {
            format!("<a class=\"{}\" href=\"#limits\">{prefix}{}</a>", limit.class(), escape(&limit.badge))
        };
        self.list().iter().map(badge).collect()
    }

    pub fn html(&self) -> String {
        let mut html = String::new();
        for limit in self.list() {
            html += &format!("<dt><span class=\"{}\">{}</span></dt><dd>", limit.class(), escape(&limit.badge));
            html.extend(limit.sentences.iter().map(|sentence| format!("<p>{}</p>", prose(sentence))));
            html += "</dd>";
        }
        if html.is_empty() {
            return "<p>The input reports no loss, and every check could run.</p>".to_owned();
        }
        format!("<dl class=\"limits\">{html}</dl>")
    }
}

fn of_precision(precision: Precision) -> Vec<Limit> {
    let mut list = Vec::new();
    if precision.emulated_ranks > 0 {
        let sentence = format!(
            "The work of {} ran on CPU threads or on a virtual GPU. Those times say nothing about real GPUs or links.",
            counted(precision.emulated_ranks, "rank")
        );
        list.push(Limit::new("Emulated times".to_owned(), true, sentence));
    }
    if let (Some(mean), Some(worst)) = (precision.mean_poll_error, precision.worst_poll_error) {
        let sentence = format!(
            "Polled times may be off by {} on average, and by {} at worst. `CCLSCOPE_TIMING=stream` measures them to \
             microseconds, in windows.",
            time(mean),
            time(worst)
        );
        list.push(Limit::new(format!("Polled ±{}", time(mean)), false, sentence));
    }
    if precision.unbounded_clocks > 0 {
        let sentence = format!(
            "Nothing bounds the clock of {} against the others, so the order of their events across ranks may be wrong.",
            counted(precision.unbounded_clocks, "rank")
        );
        list.push(Limit::new("Clocks not aligned".to_owned(), true, sentence));
    }
    if let Some(worst) = precision.worst_clock_error.filter(|&worst| worst > 0) {
        let sentence = format!(
            "A rank's clock may be off by {} against the job's. The table `ranks` has each rank's bound.",
            time(worst)
        );
        list.push(Limit::new(format!("Clocks ±{}", time(worst)), false, sentence));
    }
    list
}
