//! ndtimeline's Parquet. Each round is a step, with a pass, a send, a receive, and a sum.

use crate::job::{Job, RANKS_PER_HOST};
use anyhow::{Context, Result};
use parquet::data_type::{ByteArray, ByteArrayType, DataType, DoubleType, Int64Type};
use parquet::file::writer::{SerializedFileWriter, SerializedRowGroupWriter};
use parquet::schema::parser::parse_message_type;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

const SCHEMA: &str = "message timers {
    required int64 dp_rank; required int64 stage; required int64 rank; required int64 step;
    required binary optype (STRING); required double start_ts; required double duration;
}";
const TRANSFER_NANOS: i64 = 1000;

struct Row {
    rank: u32,
    step: u32,
    name: &'static str,
    start: i64,
    end: i64,
}

/// Each GPU of a host is a stage.
fn rows(job: &Job, rank: u32) -> Vec<Row> {
    let mut rows = Vec::new();
    for operation in job.operations(rank) {
        let received = operation.compute_start + TRANSFER_NANOS;
        let computed = operation.start - TRANSFER_NANOS;
        for (name, start, end) in [
            ("forward-recv", operation.compute_start, received),
            ("forward-compute", received, computed),
            ("forward-send", computed, operation.start),
            ("optimizer-clip-main-grad", operation.start, operation.end),
        ] {
            rows.push(Row { rank, step: operation.round, name, start, end });
        }
    }
    rows
}

pub fn write(job: &Job, folder: &Path) -> Result<()> {
    let rows = Vec::from_iter((0..job.shape.ranks).flat_map(|rank| rows(job, rank)));
    let schema = Arc::new(parse_message_type(SCHEMA)?);
    let mut writer = SerializedFileWriter::new(File::create(folder.join("trace.parquet"))?, schema, Arc::default())?;
    let mut group = writer.next_row_group()?;
    write_column::<Int64Type>(&mut group, &rows, |row| (row.rank / RANKS_PER_HOST).into())?;
    write_column::<Int64Type>(&mut group, &rows, |row| (row.rank % RANKS_PER_HOST).into())?;
    write_column::<Int64Type>(&mut group, &rows, |row| row.rank.into())?;
    write_column::<Int64Type>(&mut group, &rows, |row| row.step.into())?;
    write_column::<ByteArrayType>(&mut group, &rows, |row| ByteArray::from(row.name))?;
    write_column::<DoubleType>(&mut group, &rows, |row| row.start as f64 / 1e9)?;
    write_column::<DoubleType>(&mut group, &rows, |row| (row.end - row.start) as f64 / 1e9)?;
    group.close()?;
    writer.close()?;
    Ok(())
}

fn write_column<T: DataType>(
    group: &mut SerializedRowGroupWriter<File>,
    rows: &[Row],
    value: fn(&Row) -> T::T,
) -> Result<()> {
    let mut column = group.next_column()?.context("the schema has too few columns")?;
    column.typed::<T>().write_batch(&Vec::from_iter(rows.iter().map(value)), None, None)?;
    Ok(column.close()?)
}
