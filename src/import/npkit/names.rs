//! What an event's id means. A dump doesn't say, and the libraries number their events apart.

use anyhow::{Context, Result, ensure};
use std::collections::BTreeMap;

/// From id 1 on, each with an entry and an exit. The two that have no name are the time syncs.
const COMMON: &str = "ALL_REDUCE_RING ALL_REDUCE_TREE_UPDOWN ALL_REDUCE_TREE_SPLIT COPY_SEND DIRECT_COPY_SEND DIRECT_RECV \
    DIRECT_RECV_COPY_SEND DIRECT_RECV_REDUCE_COPY_SEND DIRECT_SEND DIRECT_SEND_FROM_OUTPUT RECV RECV_COPY_SEND \
    RECV_REDUCE_COPY RECV_REDUCE_COPY_SEND RECV_REDUCE_SEND SEND SEND_FROM_OUTPUT PRIM_SIMPLE_WAIT_PEER \
    PRIM_SIMPLE_REDUCE_OR_COPY_MULTI PRIM_LL_WAIT_SEND PRIM_LL_DATA_PROCESS PRIM_LL128_WAIT_SEND PRIM_LL128_DATA_PROCESS \
    NET_SEND NET_RECV - ALL_REDUCE_RING_SEND ALL_REDUCE_RING_RECV_REDUCE_SEND ALL_REDUCE_RING_DIRECT_RECV_REDUCE_COPY_SEND \
    ALL_REDUCE_RING_DIRECT_RECV_COPY_SEND ALL_REDUCE_RING_DIRECT_RECV ALL_REDUCE_TREE_UPDOWN_REDUCE \
    ALL_REDUCE_TREE_UPDOWN_BROADCAST ALL_REDUCE_TREE_SPLIT_REDUCE_BROADCAST ALL_REDUCE_TREE_SPLIT_REDUCE \
    ALL_REDUCE_TREE_SPLIT_BROADCAST SEND_RECV_LOCAL_COPY SEND_RECV_SEND SEND_RECV_RECV";
/// These go on from `FIRST_OWN`.
const MSCCL: &str = "MSCCL_GENERIC_OP MSCCL_REDUCE";
const RCCL: &str = "ALL_GATHER_RING ALL_GATHER_RING_SEND ALL_GATHER_RING_RECV_COPY_SEND ALL_GATHER_RING_DIRECT_RECV NET_TEST \
    MSCCL_GENERIC_OP MSCCL_REDUCE MSCCL_SEND MSCCL_RECV MSCCL_RUN MSCCL_RECV_REDUCE_COPY MSCCL_INIT BROADCAST_RING";
const EITHER: &str = "MSCCL_GENERIC_OP|ALL_GATHER_RING MSCCL_REDUCE|ALL_GATHER_RING_SEND";
pub const FIRST_OWN: usize = 0x50;
pub const SYNC_CPU: u8 = 0x34;

#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    Msccl,
    Rccl,
    /// NCCL's has none of the ids on which those two differ.
    Unknown,
}

/// MSCCL++'s header has only the first id of its executor's entries and of their exits. Those tell the release.
fn executor_operations(bases: (usize, usize)) -> String {
    let early = "BARRIER PUT PUT_PACKET GET COPY COPY_PACKET SIGNAL WAIT FLUSH REDUCE REDUCE_PACKET REDUCE_SEND REDUCE_SEND_PACKET \
                 READ_REDUCE_COPY READ_REDUCE_COPY_SEND";
    let middle = format!("NOP {early} MULTI_LOAD_REDUCE_STORE")
        .replace(" GET", " PUT_WITH_SIGNAL PUT_WITH_SIGNAL_AND_FLUSH GET")
        .replace(" SIGNAL", " TRANSFORM_TO_PACKET SIGNAL");
    let late = "NOP BARRIER PUT PUT_PACKETS READ_PUT_PACKETS PUT_WITH_SIGNAL PUT_WITH_SIGNAL_AND_FLUSH GET COPY COPY_PACKETS \
                UNPACK_PACKETS SIGNAL WAIT FLUSH REDUCE REDUCE_PACKETS REDUCE_COPY_PACKETS REDUCE_SEND REDUCE_SEND_PACKETS \
                REDUCE_COPY_SEND_PACKETS READ_REDUCE READ_REDUCE_SEND MULTI_LOAD_REDUCE_STORE RELAXED_SIGNAL RELAXED_WAIT PIPELINE \
                SEM_RELEASE SEM_ACQUIRE";
    match bases {
        (0x5, 0x15) => early.to_owned(),
        (0x1b, 0x2e) => middle,
        (0x1d, 0x31) => middle.replace(" PUT_PACKET", " PUT_PACKET READ_PUT_PACKET"),
        (0x1d, 0x37) => late.replace(" REDUCE_COPY_PACKETS", "").replace(" REDUCE_COPY_SEND_PACKETS", ""),
        (0x1d, 0x39) => late.to_owned(),
        (0x1d, 0x3b) => format!("{late} MULTI_STORE MULTI_STORE_PKT"),
        (entry, exit) => (0..exit.saturating_sub(entry)).map(|index| format!("OP_{index} ")).collect(),
    }
}

/// Names go by their index. An id may be both an entry and an exit, where a release has outgrown its bases.
#[derive(Clone, Copy, Default)]
pub struct Meaning {
    pub begins: Option<u16>,
    pub ends: Option<u16>,
    pub marks: Option<u16>,
}

pub struct Names {
    pub names: Vec<String>,
    pub ids: [Meaning; 256],
    pub sync_cpu: Option<u8>,
    pub sync_gpu: Option<u8>,
}

impl Names {
    fn new() -> Names {
        Names { names: Vec::new(), ids: [Meaning::default(); 256], sync_cpu: None, sync_gpu: None }
    }

    /// `event` is without NPKit's prefix.
    fn define(&mut self, event: &str, id: usize) {
        let name = event.strip_suffix("_ENTRY").or(event.strip_suffix("_EXIT")).unwrap_or(event);
        let index = self.names.iter().position(|known| known == name).unwrap_or(self.names.len());
        let (Some(meaning), Ok(index)) = (self.ids.get_mut(id), u16::try_from(index)) else { return };
        self.names.resize(self.names.len().max(usize::from(index) + 1), name.to_owned());
        match (event, &event[name.len()..]) {
            ("TIME_SYNC_CPU", _) => self.sync_cpu = Some(id as u8),
            ("TIME_SYNC_GPU", _) => self.sync_gpu = Some(id as u8),
            ("INVALID", _) => {}
            (_, "_ENTRY") => meaning.begins = Some(index),
            (_, "_EXIT") => meaning.ends = Some(index),
            _ => meaning.marks = Some(index),
        }
    }

    fn define_pairs(&mut self, names: &str, ids: impl Iterator<Item = (usize, usize)>) {
        for (name, (entry, exit)) in names.split_whitespace().zip(ids).filter(|(name, _)| *name != "-") {
            self.define(&format!("{name}_ENTRY"), entry);
            self.define(&format!("{name}_EXIT"), exit);
        }
    }

    pub fn of(dialect: Dialect) -> Names {
        let (mut names, from) = (Names::new(), |first: usize| (first..).step_by(2).map(|id| (id, id + 1)));
        names.define_pairs(COMMON, from(1));
        names.define_pairs([MSCCL, RCCL, EITHER][dialect as usize], from(FIRST_OWN));
        Names { sync_cpu: Some(SYNC_CPU), sync_gpu: Some(SYNC_CPU - 1), ..names }
    }

    pub fn parse(header: &str) -> Result<Names> {
        let (mut names, mut bases) = (Names::new(), BTreeMap::new());
        for (number, line) in (1..).zip(header.lines()) {
            let Some(rest) =
                line.trim_start().strip_prefix('#').and_then(|rest| rest.trim_start().strip_prefix("define"))
            else {
                continue;
            };
            let mut words = rest.split(['/']).next().unwrap_or(rest).split_whitespace();
            let (Some(event), Some(value)) =
                (words.next().and_then(|name| name.strip_prefix("NPKIT_EVENT_")), words.next())
            else {
                continue;
            };
            let digits = value.trim_matches(['(', ')']).trim_end_matches(['u', 'U']).to_ascii_lowercase();
            let id = digits.strip_prefix("0x").map_or_else(|| digits.parse(), |hex| u8::from_str_radix(hex, 16));
            let id = usize::from(id.ok().with_context(|| format!("line {number}: {value} is no id from 0 to 255"))?);
            match event.strip_prefix("EXECUTOR_OP_BASE_") {
                Some(side) => _ = bases.insert(side, id),
                None => names.define(event, id),
            }
        }
        if let Some((&entry, &exit)) = bases.get("ENTRY").zip(bases.get("EXIT")) {
            let operations: String =
                executor_operations((entry, exit)).split_whitespace().map(|name| format!("EXECUTOR_{name} ")).collect();
            names.define_pairs(&operations, (entry..).zip(exit..));
        }
        ensure!(!names.names.is_empty(), "it defines no NPKIT_EVENT_");
        Ok(names)
    }
}
