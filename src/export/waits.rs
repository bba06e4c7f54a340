//! The answers of `waits`, as text and as JSON.

use super::overview::{self, Medium};
use super::units::{percent, time};
use super::wording::{self, Finding};
use super::{Verdict, json, terminal};
use crate::analysis::Table;
use crate::analysis::table::TypedRow;
use crate::analysis::waits::rows::{CollectivePathRow, OriginRow, PathPartRow, WaitRow};
use crate::analysis::waits::{Coverage, Obstacle, OpenedCollective, Refusal, Waits, Which};
use crate::model::{Job, Nanos, Rank};
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

/// A matrix of more ranks is wider than a terminal.
const MOST_GRID_RANKS: usize = 16;
const MOST_ORIGINS: usize = 8;
const MOST_PATHS: usize = 5;
const MOST_PARTS: usize = 12;
const MOST_CHOICES: usize = 16;
/// With more of the origins or of the paths unknown, a culprit may hide among them.
const MOST_UNKNOWN_SHARE: f64 = 0.2;

const HOW_TO_RECORD: &str = "Waits are recorded by a library that `cclscope patch` has given probes, in bursts of \
                             operations. CCLSCOPE_BURST_EVERY=1 asks for all, on the channels of CCLSCOPE_CHANNELS.";

pub struct WordedWaits {
    findings: Vec<Finding>,
    coverage: Coverage,
    notes: Vec<String>,
    warnings: Vec<String>,
    lost_events: u64,
    matrix: Table,
    origins: Table,
    paths: Table,
}

fn of_micros(micros: f64) -> String {
    time((micros * 1e3).round() as Nanos)
}

impl WordedWaits {
    pub fn new(job: &Job, waits: Waits) -> WordedWaits {
        WordedWaits {
            findings: waits.culprits.iter().map(|culprit| wording::waits::finding(job, culprit)).collect(),
            coverage: waits.coverage,
            notes: wording::waits::notes(waits.coverage),
            warnings: job.warnings.clone(),
            lost_events: job.lost_events,
            matrix: Table::new(waits.matrix),
            origins: Table::new(waits.origins),
            paths: Table::new(waits.paths),
        }
    }

    fn verdict(&self) -> Verdict {
        if !self.findings.is_empty() {
            Verdict::Findings
        } else if self.coverage.could_judge
            && self.coverage.unknown_share.max(self.coverage.unknown_path_share) <= MOST_UNKNOWN_SHARE
        {
            Verdict::Healthy
        } else {
            Verdict::Unknown
        }
    }

    fn headline(&self, medium: Medium) -> String {
        let operations = self.coverage.operations;
        let sentences = match self.verdict() {
            Verdict::Findings => {
                return overview::joined(self.findings.iter().map(|each| overview::finding(each, medium)));
            }
            Verdict::Healthy => format!(
                "No link, channel, proxy or rank stands out, in the {operations} operations that were recorded in detail."
            ),
            Verdict::Unknown if self.matrix.is_empty() => {
                format!("The input has no waits with their peers. {HOW_TO_RECORD}")
            }
            Verdict::Unknown => format!(
                "Whether a link, channel, proxy or rank is slow is unknown: too few waits could be followed and compared. \
                 Operations in detail: {operations}."
            ),
        };
        medium.fit("", &sentences)
    }

    pub fn text(&self, medium: Medium) -> String {
        let mut paragraphs = vec![self.headline(medium)];
        let cells: &[WaitRow] = self.matrix.typed().unwrap_or_default();
        if BTreeSet::from_iter(cells.iter().map(|cell| cell.rank)).len() > MOST_GRID_RANKS {
            paragraphs.push("The matrix has too many ranks to print. --json has it.".to_owned());
        } else if !cells.is_empty() {
            paragraphs.push(grid("Each row's rank waited directly for each column's", cells, |cell| cell.wait_us));
            paragraphs.push(grid("The same waits, charged to their origins", cells, |cell| cell.charged_us));
        }
        paragraphs.push(first_rows::<OriginRow>(&self.origins, MOST_ORIGINS));
        paragraphs.push(first_rows::<CollectivePathRow>(&self.paths, MOST_PATHS));
        let losses = (self.lost_events > 0).then(|| format!("{} events were lost.", self.lost_events));
        paragraphs.push(medium.lines(self.notes.iter().chain(&losses)));
        overview::joined(paragraphs)
    }

    pub fn write_json(&self, out: &mut impl Write) -> io::Result<()> {
        write!(out, "{{\"cclscope\": \"{}\"", env!("CARGO_PKG_VERSION"))?;
        json::member("verdict", &self.verdict(), out)?;
        json::member("findings", &self.findings, out)?;
        json::member("operations", &self.coverage.operations, out)?;
        json::member("lost_events", &self.lost_events, out)?;
        json::member("warnings", &self.warnings, out)?;
        json::member("notes", &self.notes, out)?;
        for table in [&self.matrix, &self.origins, &self.paths] {
            out.write_all(b",\n")?;
            json::table(table, out)?;
        }
        out.write_all(b"}\n")
    }
}

/// The first rows, and where the others are.
fn first_rows<R: TypedRow + Clone>(table: &Table, most: usize) -> String {
    let rows: &[R] = table.typed().unwrap_or_default();
    if rows.is_empty() {
        return String::new();
    }
    let text = terminal::table(&Table::new(rows[..most.min(rows.len())].to_vec()), most);
    if rows.len() > most { format!("{text}\n  and {} more, which --json has", rows.len() - most) } else { text }
}

/// The matrix with a row for each rank and a column for each peer.
fn grid(title: &str, cells: &[WaitRow], micros: impl Fn(&WaitRow) -> f64) -> String {
    let times: BTreeMap<(Rank, Option<Rank>), f64> =
        cells.iter().map(|cell| ((cell.rank, cell.peer), micros(cell))).filter(|&(_, time)| time > 0.0).collect();
    let ranks = BTreeSet::from_iter(cells.iter().map(|cell| cell.rank));
    let known = BTreeSet::from_iter(ranks.iter().copied().chain(cells.iter().filter_map(|cell| cell.peer)));
    let unknown = times.keys().any(|(_, peer)| peer.is_none()).then_some(None);
    let peers = Vec::from_iter(known.into_iter().map(Some).chain(unknown));
    let heading = |peer: &Option<Rank>| peer.map_or("unknown".to_owned(), |peer| peer.to_string());
    let mut text = format!("{title}\n  rank");
    text.extend(peers.iter().map(|peer| format!("{:>10}", heading(peer))));
    for rank in ranks {
        text += &format!("\n{:>6}", rank.0);
        let time_for = |&peer| times.get(&(rank, peer)).map_or("-".to_owned(), |&time| of_micros(time));
        text.extend(peers.iter().map(|peer| format!("{:>10}", time_for(peer))));
    }
    text
}

pub fn path_text(opened: &OpenedCollective, medium: Medium) -> String {
    let path = &opened.path;
    let method = Vec::from_iter([path.algorithm, path.protocol].into_iter().flatten()).join(" ");
    let method = if method.is_empty() { method } else { format!(" ({method})") };
    let headline = format!(
        "{} {} of communicator {}{method} took {}, from the first rank's start to the last rank's end. Its critical path:",
        path.op,
        path.seq,
        path.comm,
        of_micros(path.time_us)
    );
    let mut text = medium.fit("", &headline);
    let split = [
        ("arriving late", path.late_us),
        ("waiting for a peer", path.wait_us),
        ("network", path.network_us),
        ("proxy", path.proxy_us),
        ("copying and reducing", path.copy_us),
        ("other work in the kernel", path.other_us),
        ("unknown", path.unknown_us),
    ];
    for (label, micros) in split.into_iter().filter(|&(_, micros)| micros > 0.0) {
        text += &format!("\n  {label:24}{:>10}{:>6}", of_micros(micros), percent(micros / path.time_us));
    }
    let mut longest: Vec<PathPartRow> = opened.parts.clone();
    longest.sort_by(|a, b| b.time_us.total_cmp(&a.time_us));
    longest.truncate(MOST_PARTS);
    longest.sort_by(|a, b| a.start_us.total_cmp(&b.start_us));
    let shown = longest.len();
    text += &format!("\n\n{}", terminal::table(&Table::new(longest), MOST_PARTS));
    let mut notes = Vec::new();
    if shown < opened.parts.len() {
        notes.push(format!("These are the longest {shown} of {} parts. --json has all.", opened.parts.len()));
    }
    if path.clock_error_us > 0.0 {
        notes.push(format!("Each hop between ranks may be off by {}.", of_micros(path.clock_error_us)));
    }
    if path.unknown_us > 0.0 {
        notes.push(format!("The unknown part has no records, or none that match the peer's. {HOW_TO_RECORD}"));
    }
    overview::joined([text, medium.lines(notes)])
}

pub fn write_path_json(opened: &OpenedCollective, out: &mut impl Write) -> io::Result<()> {
    write!(out, "{{\"cclscope\": \"{}\"", env!("CARGO_PKG_VERSION"))?;
    json::member("path", &opened.path, out)?;
    out.write_all(b",\n")?;
    json::table(&Table::new(opened.parts.clone()), out)?;
    out.write_all(b"}\n")
}

pub fn refusal(which: &Which, refusal: &Refusal) -> String {
    let seq = which.seq;
    match refusal {
        Refusal::Choose(comms) if comms.is_empty() => format!(
            "the input has no collective {seq} with GPU times from a capture. `cclscope report --table collective_paths` \
             lists the longest that have a path"
        ),
        Refusal::Choose(comms) => {
            let choices = Vec::from_iter(comms.iter().take(MOST_CHOICES).map(|comm| format!("{comm}:{seq}")));
            let more = if comms.len() > MOST_CHOICES { " and more" } else { "" };
            let named = which.comm.as_ref().map_or(String::new(), |comm| format!(" of communicator {comm:?}"));
            format!("there is no single collective {seq}{named}: choose from {}{more}", choices.join(", "))
        }
        Refusal::Blocked(Obstacle::Unfinished) => {
            format!("collective {seq} never ended, so it has no path. `cclscope report` says where it stands")
        }
        Refusal::Blocked(Obstacle::Lost) => {
            format!("the path of collective {seq} is unknown: its start or end was lost")
        }
        Refusal::Blocked(Obstacle::Clocks(Some(error))) => format!(
            "the path of collective {seq} is unknown: its ranks' times may be off by {}, which is too much for it",
            time(*error)
        ),
        Refusal::Blocked(Obstacle::Clocks(None)) => {
            format!("the path of collective {seq} is unknown: nothing bounds the difference of its ranks' clocks")
        }
    }
}
