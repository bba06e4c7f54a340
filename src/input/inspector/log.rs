//! Parses one of the Inspector's logs.
//!
//! Up to version 4.2 of the format, each record has its own `header` and `metadata`. From 4.3 on, only the `dump_stats`
//! record that starts a communicator's dump has them, and says how many records follow.

use crate::input::capture::method_named;
use crate::input::text;
use crate::input::words::{self, whole};
use crate::model::{CommRank, LocalTime, Nanos, Op, op};
use anyhow::{Result, bail};
use serde_json::Value;
use std::collections::BTreeMap;
use std::sync::Arc;

/// A larger time or duration is damage, and could overflow a sum.
const MOST_MICROS: i64 = 1 << 51;
const RECORD_KINDS: [&str; 2] = ["coll", "p2p"];

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct LoggingProcess {
    pub host: String,
    pub pid: u64,
}

/// What a `header` and its `metadata` say.
pub struct Logger {
    pub process: LoggingProcess,
    /// None if the log doesn't say it. Then `process` has the rank in its place.
    pub pid: Option<u32>,
    /// The communicator's hash.
    pub comm: String,
    pub comm_name: Option<String>,
    pub size: u32,
    pub rank: CommRank,
    pub logged_at: Option<LocalTime>,
}

/// One operation on one rank.
pub struct Logged {
    pub logger: Arc<Logger>,
    pub op: Op,
    pub seq: u64,
    pub bytes: Option<u64>,
    pub algorithm: Option<&'static str>,
    pub protocol: Option<&'static str>,
    pub peer: Option<CommRank>,
    pub channels: Option<u32>,
    /// When the host noticed or logged the operation, which is good only for drawing it.
    pub start: LocalTime,
    /// None if the Inspector timed only the call that enqueued it.
    pub duration: Option<Nanos>,
}

#[derive(Default)]
pub struct InspectorLog {
    pub records: Vec<Logged>,
    /// For each communicator and rank, how many records the Inspector overwrote before it could write them.
    pub dropped: BTreeMap<(String, CommRank), u64>,
    /// What is wrong with each line or record that is left out.
    pub damage: Vec<String>,
    pub is_cut: bool,
    /// The dump whose records have no header of their own.
    dump: Option<OpenDump>,
    records_seen: usize,
}

struct OpenDump {
    logger: Arc<Logger>,
    operations_left: u64,
}

impl InspectorLog {
    /// Fails if it has no operation.
    pub fn parse(bytes: &[u8]) -> Result<InspectorLog> {
        let text = text::finite(&text::as_str(bytes));
        let mut log = InspectorLog::default();
        // A file system fills with NULs what a host that crashed had not yet written.
        let mut rest = text.trim_end_matches('\0');
        let mut lines_before = 0;
        while let Some(error_at) = log.add_values(rest) {
            let line_end = rest[error_at..].find('\n').map_or(rest.len(), |length| error_at + length + 1);
            lines_before += rest[..error_at].matches('\n').count() + 1;
            log.damage.push(format!("line {lines_before} is no whole record"));
            // The damaged line may have started another communicator's dump.
            log.dump = None;
            rest = &rest[line_end..];
        }
        if log.records.is_empty() {
            bail!("{}", log.damage.first().map_or("it has no whole record of an operation", String::as_str));
        }
        Ok(log)
    }

    /// Returns where a value starts that is no JSON, if there is one.
    fn add_values(&mut self, text: &str) -> Option<usize> {
        let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
        loop {
            let rest = text[values.byte_offset()..].trim_start();
            match values.next()? {
                Ok(Value::Array(records)) => {
                    for record in &records {
                        self.add_record(record);
                    }
                }
                Ok(record) => self.add_record(&record),
                Err(error) if error.is_eof() && !has_later_record(rest) => {
                    self.is_cut = true;
                    return None;
                }
                Err(_) => return Some(text.len() - rest.len()),
            }
        }
    }

    /// Records of other kinds, such as the proxy's, are passed over.
    fn add_record(&mut self, fields: &Value) {
        self.records_seen += 1;
        if let Some(stats) = fields.get("dump_stats") {
            self.dump = parse_logger(fields).map(|logger| self.start_dump(logger, stats));
            if self.dump.is_none() {
                self.damage.push(format!("record {} lacks its communicator or rank", self.records_seen));
            }
        }
        for kind in RECORD_KINDS {
            let Some(perf) = fields.get(format!("{kind}_perf")) else { continue };
            let logger = if fields.get("header").is_some() { parse_logger(fields) } else { self.logger_of_dump() };
            match logger.and_then(|logger| parse_operation(logger, kind, perf)) {
                Some(record) => self.records.push(record),
                None => {
                    let number = self.records_seen;
                    self.damage
                        .push(format!("record {number} lacks its communicator, operation, number, size or time"));
                }
            }
        }
    }

    fn start_dump(&mut self, logger: Arc<Logger>, stats: &Value) -> OpenDump {
        // The totals count from the communicator's start.
        let dropped = self.dropped.entry((logger.comm.clone(), logger.rank)).or_default();
        *dropped = sum_of_kinds(stats, "dropped_total").unwrap_or(0).max(*dropped);
        OpenDump { logger, operations_left: sum_of_kinds(stats, "records").unwrap_or(u64::MAX) }
    }

    /// None once the dump has had all its records, since the start of the next dump must then be missing.
    fn logger_of_dump(&mut self) -> Option<Arc<Logger>> {
        let dump = self.dump.as_mut()?;
        dump.operations_left = dump.operations_left.checked_sub(1)?;
        Some(dump.logger.clone())
    }
}

fn has_later_record(text: &str) -> bool {
    text.contains("\n{")
}

fn sum_of_kinds(stats: &Value, key: &str) -> Option<u64> {
    RECORD_KINDS.iter().filter_map(|kind| whole(&stats[format!("{kind}_{key}")])).reduce(u64::saturating_add)
}

fn parse_logger(fields: &Value) -> Option<Arc<Logger>> {
    let header = &fields["header"];
    let metadata = &fields["metadata"];
    let rank = u32::try_from(whole(&header["rank"])?).ok()?;
    Some(Arc::new(Logger {
        process: LoggingProcess {
            host: metadata["hostname"].as_str().unwrap_or_default().to_owned(),
            pid: whole(&metadata["pid"]).unwrap_or(rank.into()),
        },
        pid: whole(&metadata["pid"]).and_then(|pid| pid.try_into().ok()),
        comm: header["id"].as_str()?.to_owned(),
        comm_name: header["comm_name"].as_str().filter(|name| !["", "unknown"].contains(name)).map(str::to_owned),
        size: u32::try_from(whole(&header["n_ranks"])?).ok()?,
        rank: CommRank(rank),
        logged_at: logged_at(metadata),
    }))
}

pub fn logged_at(metadata: &Value) -> Option<LocalTime> {
    micros_as_nanos(&metadata["dump_timestamp_us"]).map(LocalTime)
}

/// `kind` starts most keys of `perf`.
fn parse_operation(logger: Arc<Logger>, kind: &str, perf: &Value) -> Option<Logged> {
    let field = |key: &str| &perf[format!("{kind}_{key}")];
    let name = perf[kind].as_str()?;
    let op = if name == "All2All" { op::ALL_TO_ALL } else { words::op(name) };
    let shares = if op.counts_per_rank() { logger.size } else { 1 };
    let nanos = micros_as_nanos(field("exec_time_us"))?;
    // Where no kernel event came, the Inspector falls back on the time that the host took to enqueue the operation.
    let duration = Some(nanos).filter(|&nanos| nanos > 0 && field("timing_source") != "collective_cpu");
    let channels = perf["event_trace_ts"]["kernel_events"].as_array();
    let channel_starts =
        channels.into_iter().flatten().filter_map(|channel| micros_as_nanos(&channel["kernel_start_ts"]));
    let start_by_log = logger.logged_at.map(|logged| logged - duration.unwrap_or(0));
    Some(Logged {
        op,
        seq: whole(field("sn"))?,
        // A data type that the Inspector doesn't know has the size -1, which makes this number huge.
        bytes: whole(field("msg_size_bytes"))?.checked_mul(shares.into()).filter(|&bytes| i64::try_from(bytes).is_ok()),
        algorithm: field("algo").as_str().and_then(method_named),
        protocol: field("proto").as_str().and_then(method_named),
        peer: whole(field("peer")).map(|peer| CommRank(peer as u32)),
        channels: channels.map(|channels| channels.len() as u32),
        start: channel_starts.filter(|&start| start > 0).min().map(LocalTime).or(start_by_log).unwrap_or_default(),
        duration,
        logger,
    })
}

fn micros_as_nanos(value: &Value) -> Option<Nanos> {
    let micros = i64::try_from(whole(value)?).ok()?;
    (micros < MOST_MICROS).then(|| micros * 1000)
}
