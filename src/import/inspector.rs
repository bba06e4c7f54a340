//! The logs of NCCL's Inspector: a JSON object for each operation that it has timed.

use super::words::{self, whole};
use crate::model::activity::Event;
use crate::model::job::{Entry, Job, Kind, Series, Source};
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// A host and a pid.
type Process = (String, u64);

#[derive(Default)]
pub struct Logs {
    /// Each entry has its rank in its communicator, and comes with when it was logged.
    records: Vec<(Process, Entry, i64)>,
}

fn micros(value: &Value) -> Option<i64> {
    value
        .as_i64()
        .or(value.as_f64().map(|micros| micros as i64))
        .filter(|micros| (0..1 << 51).contains(micros))
        .map(|micros| micros * 1000)
}

impl Logs {
    fn add_record(&mut self, record: &Value, job: &mut Job) -> Option<()> {
        let kind = if record.get("p2p_perf").is_some() { "p2p" } else { "coll" };
        let (header, metadata, perf) = (&record["header"], &record["metadata"], &record[format!("{kind}_perf")]);
        let field = |name: &str| &perf[format!("{kind}_{name}")];
        let (rank, size, op) = (
            whole(Some(&header["rank"]))? as u32,
            whole(Some(&header["n_ranks"]))? as u32,
            words::op(perf[kind].as_str()?),
        );
        let comm = job.comm(Source::Inspector, header["id"].as_str()?);
        job.comms[comm].size = Some(size);
        let duration = micros(field("exec_time_us"))?;
        let channels = perf["event_trace_ts"]["kernel_events"].as_array();
        let start = channels.into_iter().flatten().filter_map(|channel| micros(&channel["kernel_start_ts"])).min();
        let peer = whole(Some(field("peer"))).map(|peer| peer as u32);
        let operation = Kind {
            // NCCL counts each function apart.
            series: Series { comm, pair: None, op: Some(op) },
            op,
            bytes: whole(Some(field("msg_size_bytes")))?.checked_mul(if op.counts_per_rank() {
                size.into()
            } else {
                1
            }),
            peer,
            links: channels.map(|channels| channels.len() as u32),
            duration: Some(duration),
            ..Kind::default()
        };
        let entry = Entry::new(rank, Some(whole(Some(field("sn")))?), operation);
        let process = (
            metadata["hostname"].as_str().unwrap_or_default().to_owned(),
            whole(Some(&metadata["pid"])).unwrap_or(rank.into()),
        );
        self.records.push((
            process,
            entry,
            start.or(micros(&metadata["dump_timestamp_us"]).map(|logged| logged - duration)).unwrap_or(0),
        ));
        Some(())
    }

    pub fn add(&mut self, path: &Path, bytes: &[u8], job: &mut Job) -> Result<()> {
        let (text, before) = (super::text::finite(&String::from_utf8_lossy(bytes)), self.records.len());
        for value in serde_json::Deserializer::from_str(&text).into_iter::<Value>() {
            if value.as_ref().is_err_and(serde_json::Error::is_eof) {
                job.warn(format!("{}: it is cut short, after {} records", path.display(), self.records.len() - before));
                break;
            }
            let value = value?;
            for record in value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice) {
                let number = self.records.len() - before + 1;
                self.add_record(record, job).with_context(|| {
                    format!("record {number} lacks its communicator, operation, number, size or time")
                })?;
            }
        }
        ensure!(self.records.len() > before, "it has no whole record");
        Ok(())
    }

    /// A process has its rank in the largest communicator, unless another process has that.
    pub fn finish(mut self, job: &mut Job) {
        self.records.sort_by_key(|(_, entry, _)| {
            (Reverse(job.comms[entry.series.comm].size), entry.series.comm, entry.rank, entry.seq)
        });
        let (mut ranks, mut taken, mut members) = (BTreeMap::new(), BTreeSet::new(), BTreeMap::new());
        let largest = self.records.first().map(|(_, entry, _)| entry.series.comm);
        for (process, entry, _) in &self.records {
            let mut claim = || (entry.rank..=u32::MAX).chain(0..).find(|&rank| taken.insert(rank)).unwrap_or(0);
            let rank = *members.entry((entry.series.comm, entry.rank)).or_insert_with(|| match ranks.get(process) {
                // A process may drive several GPUs.
                Some(&rank) if Some(entry.series.comm) != largest => rank,
                _ => claim(),
            });
            ranks.entry(process.clone()).or_insert(rank);
        }
        let mut seen = BTreeSet::new();
        for ((host, _), entry, start) in self.records {
            let (comm, rank) = (entry.series.comm, members[&(entry.series.comm, entry.rank)]);
            if !seen.insert((entry.series, rank, entry.seq, entry.peer)) {
                continue;
            }
            job.comms[comm].members.insert(rank);
            let data = job.ranks.entry(rank).or_default();
            data.host = data.host.take().or(Some(host).filter(|host| !host.is_empty()));
            // Its times are those at which the host noticed or logged, and so only for drawing.
            let arguments = serde_json::json!({"seq": entry.seq, "bytes": entry.bytes}).to_string();
            let (lane, interval) =
                (format!("comm {}", job.comms[comm].name).into(), (start, start + entry.duration.unwrap_or(0)));
            data.events.push(Event {
                lane,
                on_gpu: true,
                activity: None,
                name: entry.op.name().into(),
                interval,
                arguments: Some(arguments.into()),
            });
            // It numbers a rank's sends for all peers together, so they can't be paired with their receives.
            let series = Series { pair: entry.op.is_p2p().then_some((rank, u32::MAX)), ..entry.series };
            let peer = entry.peer.and_then(|peer| members.get(&(comm, peer)).copied());
            job.entries.push(Entry::new(rank, entry.seq, Kind { series, peer, ..Kind::clone(&entry) }));
        }
    }
}
