//! The questions that a served page may ask, and their answers. They are private to web/server.js.

use super::follow::{Followed, Reading};
use crate::analysis::hangs::last_calls;
use crate::analysis::plots::{operation, schedule};
use crate::analysis::slowness::Question;
use crate::analysis::waits::{Limits, Which};
use crate::analysis::{Rules, Table};
use crate::assemble::DetailChoice;
use crate::cli::values;
use crate::export::csv;
use crate::export::html::channels::PageCollective;
use crate::export::html::tables::{self, RowFilter};
use crate::export::what_if::{self, WordedAnswer};
use crate::model::{Rank, Selection};
use crate::profile::{PathChoice, open_collective};
use anyhow::{Context, Result, anyhow};
use cclscope_capture::Numbers;
use oxhttp::model::Body;
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::fs::File;
use std::io::Read;

pub struct Answer {
    pub content_type: &'static str,
    pub body: Body,
}

/// Each question reads the fields that it needs.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    rank: Option<Rank>,
    step: u64,
    /// That of an operation or of a table.
    key: String,
    comm: Option<String>,
    seq: u64,
    filter: RowFilter,
    fixes: Vec<String>,
    scales: Vec<String>,
    /// Lists such as `0,4-7`. An empty one stands for all.
    steps: String,
    ranks: String,
}

pub fn page(followed: &Followed) -> Answer {
    Answer { content_type: "text/html; charset=utf-8", body: followed.latest().page.clone().into() }
}

/// None if there is no question of that name.
pub fn to_question(followed: &Followed, name: &str, body: impl Read) -> Option<Result<Answer>> {
    let answer: fn(&Followed, &Reading, Fields) -> Result<Answer> = match name {
        "status" => |followed, _, _| as_json(&followed.status()),
        "step" => |_, reading, fields| step(reading, &fields),
        "operation" => |_, reading, fields| one_operation(reading, &fields),
        "channels" => |followed, _, fields| channels(followed, fields),
        "calls" => |_, reading, fields| calls(reading, &fields),
        "rows" => |_, reading, fields| rows(reading, &fields),
        "csv" => |_, reading, fields| whole_table(reading, &fields),
        "what-if" => |_, reading, fields| replay(reading, fields),
        "cut" => |followed, reading, fields| cut(followed, reading, &fields),
        _ => return None,
    };
    let fields = serde_json::from_reader(body).context("the question is not understood");
    // A user's mistake is an answer like any other, and no error in the browser's console.
    let or_reason = |error: anyhow::Error| as_json(&json!({ "refusal": format!("{error:#}") }));
    Some(fields.and_then(|fields| answer(followed, &followed.latest(), fields).or_else(or_reason)))
}

fn as_json(value: &impl Serialize) -> Result<Answer> {
    Ok(Answer { content_type: "application/json", body: serde_json::to_vec(value)?.into() })
}

fn step(reading: &Reading, fields: &Fields) -> Result<Answer> {
    let found = schedule::of_step(&reading.job, &reading.model().graph, fields.step, fields.rank.as_slice());
    as_json(&found.with_context(|| format!("the input has no operation in step {}", fields.step))?)
}

fn one_operation(reading: &Reading, fields: &Fields) -> Result<Answer> {
    let found = operation::with_key(&reading.job, &fields.key, fields.rank.as_slice());
    as_json(&found.with_context(|| format!("the input has no operation {}", fields.key))?)
}

/// The spans inside kernels are not kept in memory, so this reads the input again.
fn channels(followed: &Followed, Fields { comm, seq, .. }: Fields) -> Result<Answer> {
    let job = followed.inputs.open_quietly()?.detail(DetailChoice::Numbered(seq))?;
    as_json(&PageCollective::new(&open_collective(&job, &Which { comm, seq }, Limits::REPORT)?))
}

fn calls(reading: &Reading, fields: &Fields) -> Result<Answer> {
    as_json(&last_calls::of_ranks(&reading.job, fields.rank))
}

fn table<'a>(reading: &'a Reading, key: &str) -> Result<&'a Table> {
    reading.report.tables.iter().find(|table| table.key() == key).with_context(|| format!("there is no table {key}"))
}

fn rows(reading: &Reading, fields: &Fields) -> Result<Answer> {
    as_json(&tables::selected(table(reading, &fields.key)?, &fields.filter, &tables::suspects(&reading.report)))
}

fn whole_table(reading: &Reading, fields: &Fields) -> Result<Answer> {
    let mut text = Vec::new();
    csv::write(table(reading, &fields.key)?, &mut text)?;
    Ok(Answer { content_type: "text/csv; charset=utf-8", body: text.into() })
}

fn replay(reading: &Reading, Fields { fixes, scales, .. }: Fields) -> Result<Answer> {
    let answer = reading.model().what_if(&reading.job, &Question { fixes, scales }, &Rules::default());
    let answer = WordedAnswer::new(&reading.job, answer.map_err(|refusal| anyhow!(what_if::refusal(&refusal)))?);
    as_json(&json!({ "best": answer.best, "text": answer.text() }))
}

fn list(text: &str, what: &str) -> Result<Option<Numbers>> {
    let parsed = (!text.trim().is_empty()).then(|| values::numbers(text.trim()));
    parsed.transpose().map_err(|cause| anyhow!("the {what} {text:?} are not understood: {cause}"))
}

/// The timeline of some steps and ranks, in Perfetto's own format.
fn cut(followed: &Followed, reading: &Reading, fields: &Fields) -> Result<Answer> {
    let mut selection = Selection {
        steps: list(&fields.steps, "steps")?,
        ranks: list(&fields.ranks, "ranks")?,
        ..Selection::default()
    };
    anyhow::ensure!(
        reading.job.ranks.keys().any(|&rank| selection.has_rank(rank)),
        "the input has none of these ranks"
    );
    if selection.steps.is_some()
        && let Some(time) =
            schedule::unmarked_time(&reading.job, &reading.model().graph, |step| selection.has_step(step))
    {
        selection = Selection { steps: None, from: Some(time.start.max(0)), to: Some(time.end), ..selection };
    }
    let folder = tempfile::tempdir().context("can't make a temporary folder")?;
    let path = folder.path().join("cut.pftrace");
    followed.inputs.open_part(selection)?.write_timeline(&path, &PathChoice::LeftOut)?;
    Ok(Answer { content_type: "application/octet-stream", body: Body::from_read(File::open(&path)?) })
}
