//! One host's part of a capture as Parquet, on that host's own clock. docs/large-jobs.md has the schema.

use crate::model::is_precise;
use crate::model::job::{Job, State};
use crate::model::{Lane, LaneId, Peer, Progress, Sink, Span, Timeline};
use parquet::basic::Compression;
use parquet::data_type::{ByteArray, ByteArrayType, Int64Type};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use rustc_hash::FxHashMap;
use std::io::{self, Write};

const GROUP_ROWS: usize = 1 << 18;

/// Those that end in a colon are text, and the others whole numbers.
const OPERATIONS: &str = "host: clock: rank device: comm: comm_size role: seq op: sender receiver bytes dtype: algorithm: protocol: \
                          call_start_ns call_end_ns start_ns end_ns state: shared end_is_unsure gpu_error_ns aborted within:";
const SPANS: &str =
    "host: rank lane: category: name: start_ns end_ns comm: op: seq bytes peer step tags: cut: lost_events";

enum Cell<'a> {
    Number(Option<i64>),
    Text(Option<&'a str>),
}

fn number<N: TryInto<i64>>(value: Option<N>) -> Cell<'static> {
    Cell::Number(value.and_then(|value| value.try_into().ok()))
}

#[derive(Default)]
struct Column {
    /// For each row, 0 if it is null.
    levels: Vec<i16>,
    numbers: Vec<i64>,
    texts: Vec<ByteArray>,
}

struct Table<W: Write + Send> {
    writer: SerializedFileWriter<W>,
    columns: Vec<(bool, Column)>,
    texts: FxHashMap<Box<str>, ByteArray>,
    rows: u64,
}

impl<W: Write + Send> Table<W> {
    fn new(out: W, names: &str) -> io::Result<Table<W>> {
        let field = |name: &str| {
            name.strip_suffix(':')
                .map_or_else(|| format!("optional int64 {name};"), |name| format!("optional binary {name} (STRING);"))
        };
        let schema = parquet::schema::parser::parse_message_type(&format!(
            "message row {{ {} }}",
            names.split_whitespace().map(field).collect::<String>()
        ))?;
        let writer = SerializedFileWriter::new(
            out,
            schema.into(),
            WriterProperties::builder().set_compression(Compression::SNAPPY).build().into(),
        )?;
        let columns = names.split_whitespace().map(|name| (name.ends_with(':'), Column::default())).collect();
        Ok(Table { writer, columns, texts: FxHashMap::default(), rows: 0 })
    }

    fn add(&mut self, cells: &[Cell]) {
        debug_assert_eq!(cells.len(), self.columns.len());
        self.rows += 1;
        for ((_, column), cell) in self.columns.iter_mut().zip(cells) {
            column.levels.push(matches!(cell, Cell::Number(Some(_)) | Cell::Text(Some(_))).into());
            match *cell {
                Cell::Number(value) => column.numbers.extend(value),
                Cell::Text(None) => {}
                Cell::Text(Some(text)) => {
                    let known = self.texts.get(text).cloned();
                    column
                        .texts
                        .push(known.unwrap_or_else(|| self.texts.entry(text.into()).or_insert(text.into()).clone()));
                }
            }
        }
    }

    /// Writes the rows so far, if there are that many.
    fn flush(&mut self, least: usize) -> io::Result<()> {
        if self.columns[0].1.levels.len() >= least {
            let mut group = self.writer.next_row_group()?;
            for (is_text, column) in &mut self.columns {
                let (Column { levels, numbers, texts }, Some(mut writer)) =
                    (std::mem::take(column), group.next_column()?)
                else {
                    break;
                };
                match is_text {
                    true => writer.typed::<ByteArrayType>().write_batch(&texts, Some(&levels), None)?,
                    false => writer.typed::<Int64Type>().write_batch(&numbers, Some(&levels), None)?,
                };
                writer.close()?;
            }
            group.close()?;
            self.texts.clear();
        }
        Ok(())
    }

    fn finish(mut self, job: &Job) -> io::Result<u64> {
        self.flush(1)?;
        let about = serde_json::json!({"version": env!("CARGO_PKG_VERSION"), "lost_events": job.lost_events, "warnings": job.warnings});
        self.writer.append_key_value_metadata(KeyValue::new("cclscope".to_owned(), about.to_string()));
        self.writer.close()?;
        Ok(self.rows)
    }
}

/// Both return how many rows they wrote.
pub fn operations(job: &Job, out: impl Write + Send) -> io::Result<u64> {
    let mut table = Table::new(out, OPERATIONS)?;
    for entry in &job.entries {
        let (data, comm) = (&job.ranks[&entry.rank], &job.comms[entry.series.comm]);
        let [call, gpu] = [entry.call, entry.gpu].map(Option::unzip);
        let state = match entry.state {
            State::Done => "done",
            State::Called => "called",
            State::Pending => "pending",
        };
        let ((sender, receiver), text) = (entry.series.pair.unzip(), |text| Cell::Text(Some(text)));
        // A polled end is an upper bound, which matters unless it is a close one.
        let is_rough =
            entry.nanos().is_some_and(|nanos| entry.errors.any() && !is_precise(nanos, entry.errors.duration()));
        let end_is_unsure = if is_rough { 2 } else { u8::from(entry.end_is_unsure) + u8::from(entry.end_is_late) };
        #[rustfmt::skip]
        table.add(&[
            Cell::Text(data.host.as_deref()), text(&data.clock), number(Some(entry.rank)), Cell::Text(data.device.as_deref()),
            text(&comm.name), number(comm.size), Cell::Text(comm.role.as_deref()), number(entry.seq), text(entry.op.name()),
            number(sender), number(receiver), number(entry.bytes),
            Cell::Text(entry.datatype), Cell::Text(entry.algorithm), Cell::Text(entry.protocol),
            number(call.0), number(call.1), number(gpu.0), number(gpu.1), text(state), number(Some(entry.shared)),
            number(Some(end_is_unsure)), number(Some(data.gpu_error + entry.errors.duration())), number(Some(data.aborted)), Cell::Text(entry.within),
        ]);
        table.flush(GROUP_ROWS)?;
    }
    table.finish(job)
}

struct Spans<'a, W: Write + Send> {
    table: Table<W>,
    job: &'a Job,
    origin: i64,
    /// Each with its rank and its host.
    lanes: Vec<(String, u32, Option<&'a str>)>,
}

impl<W: Write + Send> Sink for Spans<'_, W> {
    fn lane(&mut self, _: LaneId, lane: &Lane) {
        let data = &self.job.ranks[&lane.rank.0];
        self.lanes.push((lane.name.clone(), lane.rank.0, data.host.as_deref()));
    }

    fn span(&mut self, lane: LaneId, span: &mut Span) {
        let ((name, rank, host), operation, origin) = (&self.lanes[lane.0], span.operation, self.origin);
        let comm = operation.map(|operation| operation.series.comm.to_string());
        let peer = span.peer.and_then(|peer| if let Peer::Global(rank) = peer { Some(rank.0) } else { None });
        #[rustfmt::skip]
        self.table.add(&[
            Cell::Text(*host), number(Some(*rank)), Cell::Text(Some(name)), Cell::Text(Some(span.category.name())), Cell::Text(Some(span.name)),
            number(Some(origin + span.start.0)), number(Some(origin + span.end.0)),
            Cell::Text(comm.as_deref()), Cell::Text(operation.map(|operation| operation.op.name())), number(operation.map(|operation| operation.seq)),
            number(span.bytes), number(peer), number(span.step), Cell::Text(span.tags), Cell::Text(span.cut.map(|cut| cut.name())), number(span.lost_events),
        ]);
    }

    fn checkpoint(&mut self) -> io::Result<()> {
        self.table.flush(GROUP_ROWS)
    }
}

pub fn spans(job: &Job, timeline: &Timeline, out: impl Write + Send, progress: Progress) -> io::Result<u64> {
    let mut spans = Spans { table: Table::new(out, SPANS)?, job, origin: timeline.origin(), lanes: Vec::new() };
    timeline.replay(&mut spans, progress)?;
    spans.table.finish(job)
}
