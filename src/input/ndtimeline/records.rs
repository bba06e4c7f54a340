//! The rows of ndtimeline's Parquet file.

use crate::input::format::Unusable;
use crate::model::{Interval, LocalTime, Rank, intern, nearest};
use anyhow::{Context, Result, bail, ensure};
use parquet::basic::{ConvertedType, LogicalType};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::DataType;
use parquet::file::reader::{FileReader, RowGroupReader, SerializedFileReader};
use rustc_hash::FxHashMap;
use std::fs::File;
use std::path::Path;

/// A file with these columns is ndtimeline's. The columns `seq_id`, `mc`, `gmc` and `mb_id` may be absent.
const REQUIRED_COLUMNS: [&str; 7] = ["dp_rank", "stage", "rank", "step", "optype", "start_ts", "duration"];
/// A real file takes 10 bytes for a row. A small file that claims far more rows would only exhaust the memory.
const MOST_ROWS_PER_BYTE: u64 = 4;
/// ndtimeline has some 30 timers, and their names stay in memory.
const MOST_NAMES: usize = 10_000;

/// One run of one timer on one rank.
#[derive(Clone, Debug, Default)]
pub struct Record {
    pub rank: Rank,
    pub stage: u32,
    pub dp_rank: u32,
    pub step: u64,
    pub name: &'static str,
    pub interval: Interval<LocalTime>,
    /// Counts the rank's records of this name in this step.
    pub number: Option<u32>,
    /// With virtual stages, the model's chunk among those of the rank's stage, and among all.
    pub chunk_in_stage: Option<u32>,
    pub chunk_in_model: Option<u32>,
    pub microbatch: Option<u32>,
}

#[derive(Default)]
pub struct Records {
    pub records: Vec<Record>,
    pub warnings: Vec<String>,
}

pub struct TimerFile {
    reader: SerializedFileReader<File>,
    bytes: u64,
}

impl TimerFile {
    pub fn open(path: &Path) -> Result<TimerFile> {
        let file = File::open(path)?;
        let bytes = file.metadata()?.len();
        match SerializedFileReader::new(file) {
            Ok(reader) => Ok(TimerFile { reader, bytes }),
            Err(_) => bail!(Unusable("it is a Parquet file whose end is cut off or damaged")),
        }
    }

    pub fn has_timers(&self) -> bool {
        let columns = self.reader.metadata().file_metadata().schema_descr().columns();
        REQUIRED_COLUMNS.iter().all(|&name| columns.iter().any(|column| column.path().parts() == [name]))
    }

    /// Keeps the row groups that are whole.
    pub fn read(&self) -> Result<Records> {
        let groups = self.reader.metadata().row_groups();
        let rows = groups.iter().fold(0, |rows: u64, group| rows.saturating_add(group.num_rows() as u64));
        ensure!(rows <= self.bytes * MOST_ROWS_PER_BYTE, "it claims {rows} rows in only {} bytes", self.bytes);
        let mut read = Records::default();
        let mut names = Names::default();
        let mut unusable_rows = 0;
        for index in 0..groups.len() {
            match Columns::read(&*self.reader.get_row_group(index)?, &mut names) {
                Ok(columns) => {
                    let before = read.records.len();
                    read.records.extend((0..columns.names.len()).filter_map(|row| columns.record(row)));
                    unusable_rows += columns.names.len() - (read.records.len() - before);
                }
                Err(cause) => read.warnings.push(format!("row group {index} can't be read: {cause:#}")),
            }
        }
        if unusable_rows > 0 {
            read.warnings.push(format!(
                "{unusable_rows} of its rows lack a rank, a stage, a step, a name or a time in seconds, and are left out"
            ));
        }
        if read.records.is_empty() {
            bail!("{}", read.warnings.first().map_or("it has no rows", String::as_str));
        }
        Ok(read)
    }
}

#[derive(Default)]
struct Names(FxHashMap<Vec<u8>, &'static str>);

impl Names {
    fn get(&mut self, bytes: &[u8]) -> Result<&'static str> {
        if let Some(name) = self.0.get(bytes) {
            return Ok(name);
        }
        ensure!(self.0.len() < MOST_NAMES, "column optype has over {MOST_NAMES} different names");
        let name = intern(&String::from_utf8_lossy(bytes));
        self.0.insert(bytes.to_owned(), name);
        Ok(name)
    }
}

/// A column of numbers of any width. A null is NaN, and an absent column is empty.
struct NumberColumn(Vec<f64>);

impl NumberColumn {
    fn read(group: &dyn RowGroupReader, name: &str) -> Result<NumberColumn> {
        let Some(index) = column_index(group, name) else { return Ok(NumberColumn(Vec::new())) };
        let column = group.metadata().column(index).column_descr();
        let is_timestamp = matches!(column.logical_type_ref(), Some(LogicalType::Timestamp { .. }));
        let is_plain = !is_timestamp && column.converted_type() != ConvertedType::DECIMAL;
        let numbers = match group.get_column_reader(index)? {
            ColumnReader::Int32ColumnReader(reader) if is_plain => as_floats(values(group, reader)?, f64::from),
            ColumnReader::Int64ColumnReader(reader) if is_plain => {
                as_floats(values(group, reader)?, |whole| whole as f64)
            }
            ColumnReader::FloatColumnReader(reader) => as_floats(values(group, reader)?, f64::from),
            ColumnReader::DoubleColumnReader(reader) => as_floats(values(group, reader)?, f64::from),
            _ => bail!("column {name} must hold integers, or floats of 32 or 64 bits"),
        };
        Ok(NumberColumn(numbers))
    }

    /// ndtimeline writes -1 where a column doesn't apply.
    fn whole<T: TryFrom<u64>>(&self, row: usize) -> Option<T> {
        let number = *self.0.get(row)?;
        (number >= 0.0 && number.fract() == 0.0).then(|| T::try_from(number as u64).ok())?
    }

    fn seconds_as_nanos(&self, row: usize) -> Option<i64> {
        let nanos = self.0.get(row)? * 1e9;
        (nanos.abs() < LocalTime::LATEST.0 as f64).then(|| nearest(nanos))
    }
}

fn as_floats<T>(values: Vec<Option<T>>, convert: fn(T) -> f64) -> Vec<f64> {
    values.into_iter().map(|value| value.map_or(f64::NAN, convert)).collect()
}

fn column_index(group: &dyn RowGroupReader, name: &str) -> Option<usize> {
    group.metadata().columns().iter().position(|column| column.column_path().parts() == [name])
}

/// A value for each row of the group.
fn values<T: DataType>(group: &dyn RowGroupReader, mut reader: ColumnReaderImpl<T>) -> Result<Vec<Option<T::T>>> {
    let rows = group.metadata().num_rows() as usize;
    let mut levels = Vec::new();
    let mut present = Vec::new();
    let (read, ..) = reader.read_records(rows, Some(&mut levels), None, &mut present)?;
    ensure!(read == rows, "a column has {read} of its {rows} rows");
    // A column that can't hold nulls has no levels.
    levels.resize(rows, 1);
    let mut present = present.into_iter();
    Ok(levels.into_iter().map(|level| if level > 0 { present.next() } else { None }).collect())
}

fn read_names(group: &dyn RowGroupReader, names: &mut Names) -> Result<Vec<Option<&'static str>>> {
    let index = column_index(group, "optype").context("it has no column optype")?;
    let ColumnReader::ByteArrayColumnReader(reader) = group.get_column_reader(index)? else {
        bail!("column optype must hold strings");
    };
    values(group, reader)?.into_iter().map(|name| name.map(|name| names.get(name.data())).transpose()).collect()
}

struct Columns {
    names: Vec<Option<&'static str>>,
    rank: NumberColumn,
    stage: NumberColumn,
    dp_rank: NumberColumn,
    step: NumberColumn,
    start: NumberColumn,
    duration: NumberColumn,
    number: NumberColumn,
    chunk_in_stage: NumberColumn,
    chunk_in_model: NumberColumn,
    microbatch: NumberColumn,
}

impl Columns {
    fn read(group: &dyn RowGroupReader, names: &mut Names) -> Result<Columns> {
        Ok(Columns {
            names: read_names(group, names)?,
            rank: NumberColumn::read(group, "rank")?,
            stage: NumberColumn::read(group, "stage")?,
            dp_rank: NumberColumn::read(group, "dp_rank")?,
            step: NumberColumn::read(group, "step")?,
            start: NumberColumn::read(group, "start_ts")?,
            duration: NumberColumn::read(group, "duration")?,
            number: NumberColumn::read(group, "seq_id")?,
            chunk_in_stage: NumberColumn::read(group, "mc")?,
            chunk_in_model: NumberColumn::read(group, "gmc")?,
            microbatch: NumberColumn::read(group, "mb_id")?,
        })
    }

    fn record(&self, row: usize) -> Option<Record> {
        let start = LocalTime(self.start.seconds_as_nanos(row)?);
        let duration = self.duration.seconds_as_nanos(row).filter(|&nanos| nanos >= 0)?;
        Some(Record {
            rank: Rank(self.rank.whole(row)?),
            stage: self.stage.whole(row)?,
            dp_rank: self.dp_rank.whole(row)?,
            step: self.step.whole(row)?,
            name: self.names[row]?,
            interval: Interval::new(start, start + duration),
            number: self.number.whole(row),
            chunk_in_stage: self.chunk_in_stage.whole(row),
            chunk_in_model: self.chunk_in_model.whole(row),
            microbatch: self.microbatch.whole(row),
        })
    }
}
