//! The answer of `what-if`, as text and as JSON.

use super::units::{percent, time};
use super::worded::ReplayFigures;
use super::wording::{self, Unchecked};
use super::{json, terminal};
use crate::analysis::Table;
use crate::analysis::slowness::Answer;
use crate::analysis::slowness::what_if::{Refusal, WhatIfRow};
use crate::model::{Job, Nanos};
use serde::Serialize;
use std::io::{self, Write};

/// An error lists so many choices, each cut to so many characters.
const MOST_CHOICES: usize = 40;
const MOST_CHOICE_CHARACTERS: usize = 60;

/// What a replay says of one change.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct WhatIf {
    /// The change, such as `rank=2`.
    pub change: String,
    /// The ranks that it changes. It is empty if it changes all.
    pub ranks: Vec<u32>,
    /// The mean step as it was measured.
    pub measured_step_us: f64,
    /// The mean step with the change.
    pub step_us: f64,
    /// The share of the step's time that the change saves. It is negative if the step gets longer.
    pub gain_pct: Option<f64>,
}

pub struct WordedAnswer {
    /// The change that was asked about, or else the best that the report tries.
    pub best: Option<WhatIf>,
    was_asked: bool,
    replay: ReplayFigures,
    unjudged: Vec<Unchecked>,
    table: Table,
}

impl WordedAnswer {
    pub fn new(job: &Job, answer: Answer) -> WordedAnswer {
        let replay = ReplayFigures::new(Some(answer.replayed));
        let was_asked = answer.asked.is_some();
        let rows = answer.asked.map_or(answer.tried, |row| vec![row]);
        let what_if = |row: &WhatIfRow| WhatIf {
            change: row.change.clone(),
            ranks: row.ranks.0.clone(),
            measured_step_us: replay.measured_step_us.unwrap_or_default(),
            step_us: row.step_us,
            gain_pct: row.gain_pct,
        };
        let unjudged = answer.unjudged.iter().map(|each| wording::unjudged::slowness(job, each)).collect();
        WordedAnswer { best: rows.first().map(what_if), was_asked, replay, unjudged, table: Table::new(rows) }
    }

    pub fn text(&self) -> String {
        let of_micros = |micros: f64| time((micros * 1e3) as Nanos);
        let mut lines = vec![match &self.best {
            Some(best) if self.was_asked => {
                let share = best.gain_pct.unwrap_or(0.0) / 100.0;
                format!(
                    "With {}, the step would take {} instead of {}: {} {}.",
                    best.change,
                    of_micros(best.step_us),
                    of_micros(best.measured_step_us),
                    percent(share.abs()),
                    if share < 0.0 { "more" } else { "less" }
                )
            }
            Some(_) => terminal::table(&self.table, usize::MAX),
            None => "No rank, stage or link has peers to compare with. Ask with --scale NAME=FACTOR.".to_owned(),
        }];
        lines.push(format!(
            "That is the mean of {} steps. Without a change, the replay is off by {:.1}%.",
            self.replay.steps.unwrap_or(0),
            self.replay.error_pct.unwrap_or(0.0)
        ));
        lines.extend(self.unjudged.iter().map(|each| each.reason.clone()));
        lines.join("\n")
    }

    pub fn write_json(&self, out: &mut impl Write) -> io::Result<()> {
        write!(out, "{{\"cclscope\": \"{}\"", env!("CARGO_PKG_VERSION"))?;
        let best = self.best.as_ref();
        json::member("change", &best.map(|best| &best.change), out)?;
        json::member("ranks", &best.map(|best| &best.ranks), out)?;
        json::member("measured_step_us", &self.replay.measured_step_us, out)?;
        json::member("step_us", &best.map(|best| best.step_us), out)?;
        json::member("gain_pct", &best.and_then(|best| best.gain_pct), out)?;
        json::member("replay", &self.replay, out)?;
        json::member("unjudged", &self.unjudged, out)?;
        out.write_all(b",\n")?;
        json::table(&self.table, out)?;
        out.write_all(b"}\n")
    }
}

pub fn refusal(refusal: &Refusal) -> String {
    match refusal {
        Refusal::NoSuch { what, name, choices } if choices.is_empty() => {
            format!("there is no {what} {name:?}: the input shows none")
        }
        Refusal::NoSuch { what, name, choices } => {
            let shown = choices.iter().take(MOST_CHOICES).map(|choice| choice.chars().take(MOST_CHOICE_CHARACTERS));
            let more = choices
                .len()
                .checked_sub(MOST_CHOICES + 1)
                .map_or(String::new(), |more| format!(" and {} more", more + 1));
            format!(
                "there is no {what} {name:?}: choose from {}{more}",
                Vec::from_iter(shown.map(String::from_iter)).join(", ")
            )
        }
        Refusal::BadFix(fix) => {
            format!("can't fix {fix:?}: give rank=R, host=H, stage=S, comm=C, link=R-R or all")
        }
        Refusal::BadScale(scale) => {
            format!("can't scale {scale:?}: give NAME=FACTOR with a factor from 0 to 1000, as in all_reduce=0.5")
        }
        Refusal::NoTimes => "the input has no operations with times, so there is nothing to replay. \
                             `cclscope run -o capture -- CMD` records them"
            .to_owned(),
        Refusal::BadReplay(error) => format!(
            "the replay misses the measured step by {}, so its estimates are withheld. The ranks' clocks or operations \
             don't fit together: `cclscope report` has the warnings about them",
            percent(*error)
        ),
    }
}
