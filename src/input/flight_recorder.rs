//! The dumps of PyTorch's Flight Recorder: each rank's latest calls, as a pickle or as JSON.

use super::format::{Candidate, Description, Format, Input, Options, Origin, Runs};
use super::loose::{LooseLane, LooseSpan};
use super::parsed::{self, Parsed, Wanted};
use super::ranks::{RankList, RankLists, global_rank, rank_in_name};
use super::{pickle, text, words};
use crate::model::{Entry, Interval, Kind, LocalTime, Nanos, Op, Pair, Rank, Series, Shows, State, datatype, op};
use anyhow::{Context, Result};
use rustc_hash::FxHashMap;
use serde_json::{Value, json};
use std::path::{Path, PathBuf};

pub const FORMAT: Format = Format { name: "a Flight Recorder dump", recognises, open, runs: RUNS };
const RUNS: Runs =
    Runs::ByFile { place: |file| Some(rank_in_name(file.path)?.to_string()), origin: |_| Ok(Origin::default()) };

/// A longer duration is damage, and could overflow a sum.
const LONGEST_MILLIS: f64 = 1e10;

fn recognises(file: &Candidate) -> Result<bool> {
    if !matches!(file.first_byte()?, Some(pickle::FIRST_BYTE | b'{')) {
        return Ok(false);
    }
    let has_groups = file.has("pg_config")? && (file.has("pg_status")? || file.has("entries")?);
    Ok(has_groups || file.has("collective_seq_id")?)
}

fn open(files: Vec<PathBuf>, _: &Options, earlier: &[&Description]) -> Result<Box<dyn Input>> {
    let shows = Shows { pending_operations: true, ..Shows::LEAST };
    Ok(parsed::input(shows, earlier, move |wanted| {
        let mut parsed = Parsed::default();
        let lists = RankLists::default();
        parsed.read_each(&files, |parsed, path, bytes| add_dump(path, bytes, wanted, &lists, parsed));
        Ok(parsed)
    }))
}

fn add_dump(path: &Path, bytes: &[u8], wanted: Wanted, lists: &RankLists, parsed: &mut Parsed) -> Result<()> {
    let dump: Value = match bytes.first() {
        // The stack frames are most of a dump, and aren't needed.
        Some(&pickle::FIRST_BYTE) => pickle::parse(bytes, "frames")?,
        _ => serde_json::from_str(&text::finite(&text::as_str(bytes)))?,
    };
    let rank = rank_in_name(path).context("a dump doesn't say its rank, so its name must, as in _dump_3")?;
    parsed.rank(rank);
    let mut members_by_group = FxHashMap::default();
    for fields in dump["entries"].as_array().into_iter().flatten() {
        let call = Call::new(fields)?;
        let members = members_by_group.entry(call.group).or_insert_with(|| members_of(call.group, &dump, lists));
        add_operation(&call, rank, members.as_ref(), parsed)?;
        add_span(&call, rank, wanted, parsed);
    }
    Ok(())
}

fn members_of(group: &str, dump: &Value, lists: &RankLists) -> Option<RankList> {
    match &dump["pg_config"][group]["ranks"] {
        Value::String(text) => lists.parse(text),
        list => lists.parse(&list.to_string()),
    }
}

fn add_operation(call: &Call, rank: Rank, members: Option<&RankList>, parsed: &mut Parsed) -> Result<()> {
    let comm = parsed.comms.named(call.group);
    if let Some(list) = members {
        parsed.comms.add_members(comm, list);
        parsed.comms[comm].size.get_or_insert(list.ranks.len() as u32);
    }
    parsed.comms[comm].members.insert(rank);
    parsed.comms[comm].description = call.fields["process_group"][1].as_str().map(str::to_owned);

    let peer = call.peer_in_group().and_then(|peer| global_rank(peer.into(), members));
    // The end of a group of sends and receives has an entry of its own, which is no operation.
    if call.is_p2p() && peer.is_none() {
        return Ok(());
    }
    let kind = Kind {
        series: Series { comm, pair: peer.map(|peer| Pair::of(call.op, rank.0, peer.0)), op: None },
        op: call.op,
        bytes: call.bytes(),
        datatype: call.fields["input_dtypes"][0].as_str().and_then(datatype::named).map(|datatype| datatype.name),
        peer,
        duration: call.duration(),
        ..Kind::default()
    };
    let seq = call.seq().context("an entry has no sequence number")?;
    parsed.entries.push(Entry { state: call.state(), ..Entry::new(rank, Some(seq), kind) });
    Ok(())
}

/// A dump has only the time at which a call was made, so the call is drawn as an instant.
fn add_span(call: &Call, rank: Rank, wanted: Wanted, parsed: &mut Parsed) {
    let Some(nanos) = call.fields["time_created_ns"].as_i64() else { return };
    let time = LocalTime(nanos.clamp(0, LocalTime::LATEST.0));
    let parsed = parsed.rank(rank);
    parsed.info.first_span = Some(parsed.info.first_span.map_or(time, |first| first.min(time)));
    if wanted.drawn_spans {
        let arguments =
            json!({"seq": call.seq(), "state": call.fields["state"], "input_sizes": call.fields["input_sizes"]});
        let span = LooseSpan {
            name: call.name.into(),
            interval: Interval::new(time, time),
            activity: None,
            launched_at: None,
            arguments: Some(arguments.to_string().into()),
        };
        parsed.spans.add(LooseLane::Host(format!("calls of group {}", call.group)), span);
    }
}

/// One of a dump's entries.
struct Call<'a> {
    fields: &'a Value,
    group: &'a str,
    /// Such as `nccl:all_reduce` or `nccl:send 0->1`.
    name: &'a str,
    op: Op,
}

impl Call<'_> {
    fn new(fields: &Value) -> Result<Call<'_>> {
        let group = fields["process_group"][0].as_str().context("an entry has no process_group")?;
        let name = fields["profiling_name"].as_str().context("an entry has no profiling_name")?;
        Ok(Call { fields, group, name, op: words::op(name) })
    }

    fn is_p2p(&self) -> bool {
        self.op.is_p2p() || self.fields["is_p2p"] == true
    }

    fn peer_in_group(&self) -> Option<u32> {
        let last_word = self.name.rsplit(['>', '-']).next()?;
        last_word.trim().parse().ok().filter(|_| self.op.is_p2p())
    }

    fn seq(&self) -> Option<u64> {
        let counter = if self.is_p2p() { "p2p_seq_id" } else { "collective_seq_id" };
        self.fields[counter].as_u64().or(self.fields["seq_id"].as_u64())
    }

    fn state(&self) -> State {
        let is_done = self.fields["state"] == "completed" || self.fields["retired"] == true;
        if is_done { State::Done } else { State::Pending }
    }

    fn duration(&self) -> Option<Nanos> {
        self.fields["duration_ms"].as_f64().map(|millis| (millis.clamp(0.0, LONGEST_MILLIS) * 1e6) as Nanos)
    }

    fn bytes(&self) -> Option<u64> {
        if self.op == op::ALL_GATHER {
            tensors_bytes(&self.fields["output_sizes"], &self.fields["output_dtypes"])
        } else {
            tensors_bytes(&self.fields["input_sizes"], &self.fields["input_dtypes"])
        }
    }
}

fn tensors_bytes(shapes: &Value, types: &Value) -> Option<u64> {
    let mut total = 0u64;
    for (index, shape) in shapes.as_array()?.iter().enumerate() {
        let mut bytes = datatype::named(types.get(index)?.as_str()?)?.bytes;
        for length in shape.as_array()? {
            bytes = bytes.checked_mul(length.as_u64()?)?;
        }
        total = total.checked_add(bytes)?;
    }
    Some(total)
}
