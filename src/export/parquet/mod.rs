//! Parquet: a report's tables, and the export of a job or of one host's part of it, on each rank's own clock.

pub mod marks;
pub mod rows;
mod writer;

pub use writer::write_table;

use super::file::Replacement;
use crate::analysis::table::TypedRow;
use crate::model::{Content, Job, Lane, LaneId, LocalTime, Peer, Sink, Span};
use anyhow::{Context, Result};
use marks::MarkRow;
use rows::{CommInfoRow, OperationRow, RankInfoRow, SliceRow, StreamWaitRow};
use std::io;
use std::path::{Path, PathBuf};
use writer::Writer;

/// A file's name has no more of a host's name than this.
const MOST_HOST_CHARS: usize = 64;

/// Adds one file to the folder of each table. It takes the spans as a [`Sink`], and the rest from the job.
pub struct Export<'a> {
    job: &'a Job<LocalTime>,
    folder: PathBuf,
    file_name: String,
    lanes: Vec<Lane>,
    spans: TableFile,
}

/// How many rows an export has written.
pub struct Written {
    pub operations: u64,
    pub spans: u64,
}

impl<'a> Export<'a> {
    /// An export replaces the files of an earlier one with the same `name`. The default name follows from the job.
    pub fn new(job: &'a Job<LocalTime>, folder: &Path, name: Option<&str>) -> Result<Export<'a>> {
        let name = name.map_or_else(|| derived_name(job), str::to_owned);
        let file_name = format!("part-{}.parquet", name.replace(|c: char| !c.is_ascii_alphanumeric(), "-"));
        let spans = TableFile::create::<SliceRow>(folder, &file_name)?;
        Ok(Export { job, folder: folder.to_owned(), file_name, lanes: Vec::new(), spans })
    }

    pub fn finish(self) -> Result<Written> {
        let job = self.job;
        let mut ranks = Vec::new();
        let mut stream_waits = Vec::new();
        for (&rank, data) in &job.ranks {
            ranks.push(RankInfoRow::new(job, rank, &data.info));
            stream_waits.extend(data.stream_waits.iter().map(|wait| StreamWaitRow::new(rank, &data.info, wait)));
        }
        self.write(ranks)?;
        self.write(stream_waits)?;
        self.write(job.ranks.iter().flat_map(|(&rank, data)| MarkRow::all_of(rank, data)))?;
        self.write(job.comms.iter().map(CommInfoRow::new))?;
        let operations = self.write(operation_rows(job))?;
        let spans = self.spans.finish(job)?;
        Ok(Written { operations, spans })
    }

    /// Returns the number of rows.
    fn write<R: TypedRow>(&self, rows: impl IntoIterator<Item = R>) -> Result<u64> {
        let mut file = TableFile::create::<R>(&self.folder, &self.file_name)?;
        for row in rows {
            file.writer.add(&row);
            file.writer.write_full_group().with_context(|| cant_write(&file.path))?;
        }
        file.finish(self.job)
    }
}

impl Sink for Export<'_> {
    fn wants(&self, content: Content) -> bool {
        matches!(content, Content::MeasuredSpans | Content::Primitives | Content::DrawnSpans)
    }

    fn writes_in_order(&self) -> bool {
        true
    }

    fn lane(&mut self, lane: Lane) -> LaneId {
        self.lanes.push(lane);
        LaneId(self.lanes.len() - 1)
    }

    fn span(&mut self, lane: LaneId, span: &Span) {
        let lane = &self.lanes[lane.0];
        self.spans.writer.add(&SliceRow {
            host: self.job.ranks.get(&lane.rank).and_then(|data| data.info.host.clone()),
            rank: lane.rank,
            lane: lane.name.clone(),
            category: span.category.name(),
            name: span.name.to_owned(),
            start_ns: span.start.0,
            end_ns: span.end.0,
            comm: span.operation.map(|operation| operation.counter.comm.to_string()),
            op: span.operation.map(|operation| operation.op.name()),
            seq: span.operation.map(|operation| operation.seq),
            bytes: span.bytes,
            peer: span.peer.and_then(Peer::global),
            step: span.step,
            tags: span.tags.map(str::to_owned),
            cut: span.cut.map(|cut| cut.name()),
            lost_events: span.lost_events,
        });
    }

    fn checkpoint(&mut self) -> io::Result<()> {
        let written = self.spans.writer.write_full_group();
        written.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", cant_write(&self.spans.path))))
    }
}

fn operation_rows(job: &Job<LocalTime>) -> impl Iterator<Item = OperationRow> {
    job.instances.iter().flat_map(move |instance| {
        job.entries_of(instance).iter().map(move |entry| OperationRow::new(job, instance, entry))
    })
}

/// The same whenever the same input is exported, and different for another host's. Some inputs name no host and number
/// their ranks from 0 on each, so the first time counts too.
fn derived_name(job: &Job<LocalTime>) -> String {
    let mut checksum = flate2::Crc::new();
    for (rank, data) in &job.ranks {
        checksum.update(&rank.0.to_le_bytes());
        checksum.update(data.info.host.as_deref().unwrap_or_default().as_bytes());
    }
    let starts = job.entries.iter().filter_map(|entry| entry.call.or(entry.gpu)).map(|interval| interval.start);
    checksum.update(&starts.chain(job.input_start).min().unwrap_or_default().0.to_le_bytes());

    let mut name = String::new();
    if let Some((rank, data)) = job.ranks.first_key_value() {
        if let Some(host) = &data.info.host {
            name.extend(host.chars().take(MOST_HOST_CHARS));
            name.push('-');
        }
        name += &format!("rank{rank}-");
    }
    format!("{name}{:08x}", checksum.sum())
}

/// One export's file of one table. It appears when it is finished.
struct TableFile {
    path: PathBuf,
    writer: Writer<Replacement>,
}

impl TableFile {
    fn create<R: TypedRow>(folder: &Path, file_name: &str) -> Result<TableFile> {
        let folder = folder.join(R::SCHEMA.headings[0].key);
        std::fs::create_dir_all(&folder).with_context(|| format!("can't make {}", folder.display()))?;
        let path = folder.join(file_name);
        let writer = Writer::new(Replacement::new(&path)?, R::SCHEMA.columns).with_context(|| cant_write(&path))?;
        Ok(TableFile { path, writer })
    }

    /// Returns the number of rows.
    fn finish(self, job: &Job<LocalTime>) -> Result<u64> {
        let about = serde_json::json!({
            "version": env!("CARGO_PKG_VERSION"), "lost_events": job.lost_events, "warnings": job.warnings,
        });
        let rows = self.writer.rows();
        let file = self.writer.finish(Some(&about.to_string())).with_context(|| cant_write(&self.path))?;
        file.finish()?;
        Ok(rows)
    }
}

fn cant_write(path: &Path) -> String {
    format!("can't write {}", path.display())
}
