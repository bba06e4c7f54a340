//! ndtimeline's Parquet: the passes, sends, receives and collectives of a Megatron job, timed on the GPUs.

mod grid;
mod operations;
mod records;
mod times;
mod transfers;

use super::format::{Candidate, Description, Format, Input, Options, Origin, Runs};
use super::marked::MarkedSpan;
use super::parsed::{self, Parsed, Wanted};
use crate::model::{Nanos, Shows, Step};
use anyhow::Result;
use grid::Grid;
use records::{Record, TimerFile};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub const FORMAT: Format =
    Format { name: "ndtimeline's Parquet", recognises, open, runs: Runs::ByFile { place: |_| None, origin } };

const PARQUET_START: &[u8] = b"PAR1";
/// ndtimeline gives a start and a duration by different events, so a span may seem to reach this far into the next.
const SEAM: Nanos = 50_000;

fn recognises(file: &Candidate) -> Result<bool> {
    Ok(file.start()?.starts_with(PARQUET_START) && TimerFile::open(file.on_disk()?)?.has_timers())
}

fn origin(path: &Path) -> Result<Origin> {
    let ranks = BTreeSet::from_iter(TimerFile::open(path)?.read()?.records.iter().map(|record| record.rank));
    Ok(Origin { places: ranks.iter().map(|rank| format!("rank {rank}")).collect(), ..Origin::default() })
}

fn open(files: Vec<PathBuf>, _: &Options, earlier: &[&Description]) -> Result<Box<dyn Input>> {
    let shows = Shows { every_operation: true, ..Shows::LEAST };
    Ok(parsed::input(shows, earlier, move |wanted| parse_all(&files, wanted)))
}

fn parse_all(paths: &[PathBuf], wanted: Wanted) -> Result<Parsed> {
    let mut parsed = Parsed { has_own_clock: true, ..Parsed::default() };
    let mut records = read_all(paths, &mut parsed);
    if records.is_empty() {
        return Ok(parsed);
    }
    let steps = times::lay_out(&mut records)?;
    records.sort_by_key(|record| (record.rank, record.step, record.interval.start, record.number));
    let grid = Grid::new(&records);
    for of_step in records.chunk_by(|a, b| a.rank == b.rank && a.step == b.step) {
        add_step(of_step, &steps, wanted, &mut parsed);
    }
    operations::add(&records, &grid, &mut parsed);

    let errors = times::clock_errors(&parsed.entries);
    for (rank, of_rank) in &mut parsed.ranks {
        let info = &mut of_rank.info;
        info.has_gpu = true;
        info.clock = Some("ndtimeline".to_owned());
        info.gpu_error = errors.get(rank).copied().unwrap_or(times::UNCHECKED_CLOCK_ERROR);
        info.first_span = of_rank.steps.first().map(|step| step.interval.start);
        info.tags = grid.tags(*rank);
        of_rank.marks.steps = of_rank.steps.clone();
    }
    parsed.notes.push("ndtimeline records no sizes, so there are no bandwidths.".to_owned());
    parsed.notes.extend(steps.note());
    parsed.notes.extend(grid.note());
    Ok(parsed)
}

fn read_all(paths: &[PathBuf], parsed: &mut Parsed) -> Vec<Record> {
    let mut records = Vec::new();
    for path in paths {
        match TimerFile::open(path).and_then(|file| file.read()) {
            Ok(mut read) => {
                records.append(&mut read.records);
                for warning in read.warnings {
                    parsed.warnings.add(format!("{}: {warning}", path.display()));
                }
            }
            Err(cause) => parsed.leave_out(path, cause),
        }
    }
    records
}

/// `records` are those of one rank in one step, in order of their starts.
fn add_step(records: &[Record], steps: &times::StepStarts, wanted: Wanted, parsed: &mut Parsed) {
    let first = &records[0];
    let mut interval = records.iter().fold(first.interval, |hull, record| hull.hull(record.interval));
    interval.start = steps.start_of(first.step);
    let of_rank = parsed.rank(first.rank);
    of_rank.steps.push(Step { number: first.step, interval, on_host: interval });

    let work = Vec::from_iter(records.iter().filter(|record| !operations::is_communication(record.name)));
    for (index, record) in work.iter().enumerate() {
        let mut interval = record.interval;
        if let Some(next) = work.get(index + 1).map(|next| next.interval)
            && (0..SEAM).contains(&(interval.end - next.start))
            && next.end > interval.end
        {
            interval.end = next.start;
        }
        let tags = if wanted.drawn_spans { pass_tags(record) } else { None };
        of_rank.marks.on_stream.push(MarkedSpan { name: record.name, interval, step: record.step, tags });
    }
}

/// The tags that the Megatron hooks give a pass.
fn pass_tags(record: &Record) -> Option<String> {
    Some(format!(r#"{{"chunk":{},"microbatch":{}}}"#, record.chunk_in_stage?, record.microbatch?))
}
