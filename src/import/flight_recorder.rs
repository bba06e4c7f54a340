//! The dumps of PyTorch's Flight Recorder.

use super::text::rank_in_name;
use super::words;
use crate::model::activity::Event;
use crate::model::job::{Entry, Job, Kind, Series, Source, State};
use anyhow::{Context, Result};
use cclscope_capture::abi;
use serde_json::Value;
use std::path::Path;

fn bytes_of(record: &Value, sizes: &str, types: &str) -> Option<u64> {
    let tensor = |(index, sizes): (usize, &Value)| {
        let (_, size) = words::datatype(record[types].get(index)?.as_str()?)?;
        sizes.as_array()?.iter().try_fold(size, |bytes, length| bytes.checked_mul(length.as_u64()?))
    };
    record[sizes].as_array()?.iter().enumerate().map(tensor).try_fold(0u64, |sum, bytes| sum.checked_add(bytes?))
}

pub fn add(path: &Path, bytes: &[u8], job: &mut Job) -> Result<()> {
    let dump: Value = match bytes.first() {
        Some(0x80) => super::pickle::parse(bytes, "frames")?,
        _ => serde_json::from_str(&super::text::finite(&String::from_utf8_lossy(bytes)))?,
    };
    let rank = rank_in_name(path).context("a dump doesn't say its rank, so its name must, as in _dump_3")?;
    let mut events = Vec::new();
    for record in dump["entries"].as_array().into_iter().flatten() {
        let group = record["process_group"][0].as_str().context("an entry has no process_group")?;
        let name = record["profiling_name"].as_str().context("an entry has no profiling_name")?;
        let (comm, members, op) = (
            job.comm(Source::FlightRecorder, group),
            words::ranks(&dump["pg_config"][group]["ranks"]),
            words::op(name),
        );
        let known = &mut job.comms[comm];
        known.members.extend(members.iter().chain([&rank]));
        known.size = known.size.or((!members.is_empty()).then_some(members.len() as u32));
        known.description = record["process_group"][1].as_str().map(str::to_owned);

        // Such as `nccl:send 0->1`, in ranks of the group.
        let peer =
            name.rsplit(['>', '-']).next().and_then(|peer| peer.trim().parse::<u32>().ok()).filter(|_| op.is_p2p());
        let peer =
            peer.and_then(|peer| if members.is_empty() { Some(peer) } else { members.get(peer as usize).copied() });
        let pair = peer.map(|peer| if op.is(abi::CCLSCOPE_OP_SEND) { (rank, peer) } else { (peer, rank) });
        let is_p2p = op.is_p2p() || record["is_p2p"] == true;
        let seq =
            record[if is_p2p { "p2p_seq_id" } else { "collective_seq_id" }].as_u64().or(record["seq_id"].as_u64());
        let is_done = record["state"] == "completed" || record["retired"] == true;
        let created = record["time_created_ns"].as_i64().map(|time| time.clamp(0, 1 << 61));
        let duration = record["duration_ms"].as_f64().map(|millis| (millis.clamp(0.0, 1e10) * 1e6) as i64);
        // The end of a group of sends and receives has an entry of its own.
        if pair.is_some() || !is_p2p {
            let kind = Kind {
                series: Series { comm, pair, op: None },
                op,
                bytes: if op.is(abi::CCLSCOPE_OP_ALL_GATHER) {
                    bytes_of(record, "output_sizes", "output_dtypes")
                } else {
                    bytes_of(record, "input_sizes", "input_dtypes")
                },
                datatype: record["input_dtypes"][0].as_str().and_then(words::datatype).map(|(name, _)| name),
                peer,
                duration,
                ..Kind::default()
            };
            let (seq, state) =
                (seq.context("an entry has no sequence number")?, if is_done { State::Done } else { State::Pending });
            job.entries.push(Entry { state, ..Entry::new(rank, Some(seq), kind) });
        }
        let arguments =
            serde_json::json!({"seq": seq, "state": record["state"], "input_sizes": record["input_sizes"]}).to_string();
        let lane = format!("calls of group {group}").into();
        events.extend(created.map(|time| Event {
            lane,
            on_gpu: false,
            activity: None,
            name: name.into(),
            interval: (time, time),
            arguments: Some(arguments.into()),
        }));
    }
    job.ranks.entry(rank).or_default().events.extend(events);
    Ok(())
}
