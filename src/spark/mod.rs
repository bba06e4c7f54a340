//! `cclscope spark-stage`: the report's pipeline in stages, which the Spark job in python/cclscope/spark runs.
//!
//! Each stage reads lines of JSON and writes lines of JSON. Spark only deals the Parquet export's rows out, so that each
//! operation has all its ranks in one partition, and carries one stage's output to the next. All of this is private to
//! the Python package.
//!
//! | SparkStage | Runs on | Reads | Writes |
//! |---|---|---|---|
//! | `observe` | Each partition | Operations | What they say about the clocks |
//! | `place` | The driver | That | Each clock's correction |
//! | `clocks` | The driver | Nothing | Each rank's bound |
//! | `collectives` | Each partition | Operations | Their rows of the report |
//! | `pack` | Each partition | Operations | The same, matched and without what blame doesn't need |
//! | `stragglers` | The driver | That, the marks and the waits between streams | The rows of the report |

mod alignment;
mod packed;
mod restore;

use crate::analysis::collectives::{self, CollectiveRow};
use crate::analysis::slowness::Model;
use crate::analysis::slowness::waits::{self, StragglerRow};
use crate::analysis::table::{ColumnType, TypedRow, table};
use crate::analysis::{Rules, operations, ranks};
use crate::model::{Job, LocalTime, Rank};
use crate::serve::PROTOCOL;
use alignment::Alignment;
use anyhow::{Context, Result, ensure};
use restore::Outline;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::io::{BufRead, Write};
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct Args {
    stage: SparkStage,
    /// The number of the protocol that the Python package speaks
    #[arg(long)]
    protocol: u32,
    /// A file with the job's ranks and communicators
    #[arg(long)]
    outline: Option<PathBuf>,
    /// A file with what the stage `place` wrote
    #[arg(long)]
    alignment: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum SparkStage {
    /// Write the tables' columns, in Spark's words
    Schemas,
    Observe,
    Place,
    Clocks,
    Collectives,
    Pack,
    Stragglers,
}

table! {
    /// The columns of the report's `ranks` that are about clocks.
    #[table(key = "clocks", title = "Clocks")]
    pub struct ClockRow {
        /// The rank.
        pub rank: Rank,
        /// Its host.
        pub host: Option<String>,
        /// The bound of its clock against the other ranks'.
        pub clock_error_us: Option<f64>,
    }
}

pub fn run(args: &Args, input: impl BufRead, out: &mut impl Write) -> Result<()> {
    ensure!(args.protocol == PROTOCOL, "this command and the Python package are of different releases");
    let outline = || read_file::<Outline>(args.outline.as_deref()).map(Outline::into_job);
    let align = |job: Job<LocalTime>| read_file::<Alignment>(args.alignment.as_deref())?.apply(job);
    match args.stage {
        SparkStage::Schemas => write_lines([schemas()], out),
        SparkStage::Observe => {
            write_lines(alignment::observe(&restore::with_operations(outline()?, lines(input))?), out)
        }
        SparkStage::Place => write_lines([Alignment::place(&outline()?, lines(input))?], out),
        SparkStage::Clocks => write_lines(clock_rows(&align(outline()?)?), out),
        SparkStage::Collectives => {
            let job = align(restore::with_operations(outline()?, lines(input))?)?;
            let operations = operations::measure(&job, 0, &Rules::default());
            // The alignment has given the job each rank's first start, so its origin is that of the whole job.
            write_lines(collectives::rows(&job, &operations, job.origin()), out)
        }
        SparkStage::Pack => write_lines(packed::pack(&restore::with_operations(outline()?, lines(input))?), out),
        SparkStage::Stragglers => write_lines(straggler_rows(&align(packed::unpack(outline()?, lines(input))?)?), out),
    }
}

fn clock_rows(job: &Job) -> impl Iterator<Item = ClockRow> {
    let rows = ranks::rows(job, &ranks::gpu_times(job));
    rows.into_iter().map(|row| ClockRow { rank: row.rank, host: row.host, clock_error_us: row.clock_error_us })
}

fn straggler_rows(job: &Job) -> Vec<StragglerRow> {
    let rules = &Rules::default();
    let operations = operations::measure(job, 0, rules);
    let model = Model::new(job, &operations);
    waits::rows(job, &model.graph, &operations, &model.slowness(job, &operations, rules).blamed(job))
}

fn schemas() -> serde_json::Value {
    let mut schemas = serde_json::Map::new();
    for schema in [CollectiveRow::SCHEMA, StragglerRow::SCHEMA, ClockRow::SCHEMA] {
        let columns =
            schema.columns.iter().map(|column| format!("`{}` {}", column.name, spark_type(column.column_type)));
        schemas.insert(schema.headings[0].key.to_owned(), Vec::from_iter(columns).join(", ").into());
    }
    schemas.into()
}

fn spark_type(column_type: ColumnType) -> &'static str {
    match column_type {
        ColumnType::Integer => "long",
        ColumnType::Float => "double",
        ColumnType::Text => "string",
        ColumnType::Bool => "boolean",
        ColumnType::Ranks => "array<long>",
        ColumnType::Texts => "array<string>",
    }
}

fn read_file<T: DeserializeOwned>(path: Option<&Path>) -> Result<T> {
    let path = path.context("the stage lacks a file that it needs")?;
    let cant_read = || format!("can't read {}", path.display());
    serde_json::from_slice(&std::fs::read(path).with_context(cant_read)?).with_context(cant_read)
}

fn lines<T: DeserializeOwned>(input: impl BufRead) -> impl Iterator<Item = Result<T>> {
    input.lines().map(|line| serde_json::from_str(&line?).context("can't read a row"))
}

fn write_lines(values: impl IntoIterator<Item = impl Serialize>, out: &mut impl Write) -> Result<()> {
    for value in values {
        serde_json::to_writer(&mut *out, &value)?;
        writeln!(out)?;
    }
    Ok(out.flush()?)
}
