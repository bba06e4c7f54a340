//! What an event's id means. A dump doesn't say, and each library numbers its events in its own way.

use crate::model::{Category, Op, op};
use anyhow::{Context, Result, ensure};

/// From id 1 on, each with an entry and an exit. The dash stands for the two time syncs.
const COMMON: &str = "ALL_REDUCE_RING ALL_REDUCE_TREE_UPDOWN ALL_REDUCE_TREE_SPLIT COPY_SEND DIRECT_COPY_SEND DIRECT_RECV \
    DIRECT_RECV_COPY_SEND DIRECT_RECV_REDUCE_COPY_SEND DIRECT_SEND DIRECT_SEND_FROM_OUTPUT RECV RECV_COPY_SEND \
    RECV_REDUCE_COPY RECV_REDUCE_COPY_SEND RECV_REDUCE_SEND SEND SEND_FROM_OUTPUT PRIM_SIMPLE_WAIT_PEER \
    PRIM_SIMPLE_REDUCE_OR_COPY_MULTI PRIM_LL_WAIT_SEND PRIM_LL_DATA_PROCESS PRIM_LL128_WAIT_SEND PRIM_LL128_DATA_PROCESS \
    NET_SEND NET_RECV - ALL_REDUCE_RING_SEND ALL_REDUCE_RING_RECV_REDUCE_SEND ALL_REDUCE_RING_DIRECT_RECV_REDUCE_COPY_SEND \
    ALL_REDUCE_RING_DIRECT_RECV_COPY_SEND ALL_REDUCE_RING_DIRECT_RECV ALL_REDUCE_TREE_UPDOWN_REDUCE \
    ALL_REDUCE_TREE_UPDOWN_BROADCAST ALL_REDUCE_TREE_SPLIT_REDUCE_BROADCAST ALL_REDUCE_TREE_SPLIT_REDUCE \
    ALL_REDUCE_TREE_SPLIT_BROADCAST SEND_RECV_LOCAL_COPY SEND_RECV_SEND SEND_RECV_RECV";
/// These go on from `FIRST_OWN_ID`.
const MSCCL: &str = "MSCCL_GENERIC_OP MSCCL_REDUCE";
const RCCL: &str = "ALL_GATHER_RING ALL_GATHER_RING_SEND ALL_GATHER_RING_RECV_COPY_SEND ALL_GATHER_RING_DIRECT_RECV NET_TEST \
    MSCCL_GENERIC_OP MSCCL_REDUCE MSCCL_SEND MSCCL_RECV MSCCL_RUN MSCCL_RECV_REDUCE_COPY MSCCL_INIT BROADCAST_RING";
const EITHER: &str = "MSCCL_GENERIC_OP|ALL_GATHER_RING MSCCL_REDUCE|ALL_GATHER_RING_SEND";
/// From this id on, the libraries differ.
pub const FIRST_OWN_ID: u8 = 0x50;
const SYNC_GPU: u8 = 0x33;
pub const SYNC_CPU: u8 = 0x34;

#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    Msccl,
    Rccl,
    /// NCCL's dumps have none of the ids on which those two differ.
    Unknown,
}

/// MSCCL++'s header has only the first id of its executor's entries and of their exits. Those two ids tell the release.
fn executor_operations(first_entry: usize, first_exit: usize) -> String {
    let early = "BARRIER PUT PUT_PACKET GET COPY COPY_PACKET SIGNAL WAIT FLUSH REDUCE REDUCE_PACKET REDUCE_SEND REDUCE_SEND_PACKET \
                 READ_REDUCE_COPY READ_REDUCE_COPY_SEND";
    let middle = format!("NOP {early} MULTI_LOAD_REDUCE_STORE")
        .replace(" GET", " PUT_WITH_SIGNAL PUT_WITH_SIGNAL_AND_FLUSH GET")
        .replace(" SIGNAL", " TRANSFORM_TO_PACKET SIGNAL");
    let late = "NOP BARRIER PUT PUT_PACKETS READ_PUT_PACKETS PUT_WITH_SIGNAL PUT_WITH_SIGNAL_AND_FLUSH GET COPY COPY_PACKETS \
                UNPACK_PACKETS SIGNAL WAIT FLUSH REDUCE REDUCE_PACKETS REDUCE_COPY_PACKETS REDUCE_SEND REDUCE_SEND_PACKETS \
                REDUCE_COPY_SEND_PACKETS READ_REDUCE READ_REDUCE_SEND MULTI_LOAD_REDUCE_STORE RELAXED_SIGNAL RELAXED_WAIT PIPELINE \
                SEM_RELEASE SEM_ACQUIRE";
    match (first_entry, first_exit) {
        (0x5, 0x15) => early.to_owned(),
        (0x1b, 0x2e) => middle,
        (0x1d, 0x31) => middle.replace(" PUT_PACKET", " PUT_PACKET READ_PUT_PACKET"),
        (0x1d, 0x37) => late.replace(" REDUCE_COPY_PACKETS", "").replace(" REDUCE_COPY_SEND_PACKETS", ""),
        (0x1d, 0x39) => late.to_owned(),
        (0x1d, 0x3b) => format!("{late} MULTI_STORE MULTI_STORE_PKT"),
        _ => (0..first_exit.saturating_sub(first_entry)).map(|index| format!("OP_{index} ")).collect(),
    }
}

/// A place in [`EventNames::all`].
pub type NameIndex = u16;

/// What a record with some id does. An id may be both an entry and an exit, where a release of MSCCL++ has more
/// operations than it left ids for.
#[derive(Clone, Copy, Default)]
pub struct Meaning {
    pub begins: Option<NameIndex>,
    pub ends: Option<NameIndex>,
    pub marks: Option<NameIndex>,
}

pub struct NamedEvent {
    pub name: String,
    pub category: Category,
    /// For an event that is a whole collective on one channel.
    pub collective: Option<Collective>,
}

#[derive(Clone, Copy)]
pub struct Collective {
    pub op: Op,
    pub algorithm: &'static str,
}

fn collective(name: &str) -> Option<Collective> {
    match name {
        "ALL_REDUCE_RING" => Some(Collective { op: op::ALL_REDUCE, algorithm: "Ring" }),
        "ALL_REDUCE_TREE_UPDOWN" | "ALL_REDUCE_TREE_SPLIT" => {
            Some(Collective { op: op::ALL_REDUCE, algorithm: "Tree" })
        }
        "ALL_GATHER_RING" => Some(Collective { op: op::ALL_GATHER, algorithm: "Ring" }),
        "BROADCAST_RING" => Some(Collective { op: op::BROADCAST, algorithm: "Ring" }),
        _ => None,
    }
}

fn category(name: &str) -> Category {
    if name.contains("WAIT") {
        Category::Wait
    } else if name.ends_with("DATA_PROCESS") || name.ends_with("REDUCE_OR_COPY_MULTI") {
        Category::Copy
    } else if name.starts_with("NET_") || name.starts_with("CONN_") {
        Category::Net
    } else {
        Category::Kernel
    }
}

pub struct EventNames {
    pub all: Vec<NamedEvent>,
    by_id: [Meaning; 256],
    pub sync_cpu: Option<u8>,
    pub sync_gpu: Option<u8>,
}

impl EventNames {
    fn new() -> EventNames {
        EventNames { all: Vec::new(), by_id: [Meaning::default(); 256], sync_cpu: None, sync_gpu: None }
    }

    pub fn of(dialect: Dialect) -> EventNames {
        let own = match dialect {
            Dialect::Msccl => MSCCL,
            Dialect::Rccl => RCCL,
            Dialect::Unknown => EITHER,
        };
        let mut names = EventNames { sync_cpu: Some(SYNC_CPU), sync_gpu: Some(SYNC_GPU), ..EventNames::new() };
        names.define_in_turn(COMMON, 1);
        names.define_in_turn(own, FIRST_OWN_ID.into());
        names
    }

    /// From the text of an npkit_event.h.
    pub fn parse(header: &str) -> Result<EventNames> {
        let mut names = EventNames::new();
        let mut first_entry = None;
        let mut first_exit = None;
        for (number, line) in (1..).zip(header.lines()) {
            let Some((event, value)) = definition(line) else { continue };
            let id = parse_id(value).with_context(|| format!("line {number}: {value} is no id from 0 to 255"))?;
            match event.strip_prefix("EXECUTOR_OP_BASE_") {
                Some("ENTRY") => first_entry = Some(id),
                Some("EXIT") => first_exit = Some(id),
                Some(_) => {}
                None => names.define(event, id),
            }
        }
        if let Some((first_entry, first_exit)) = first_entry.zip(first_exit) {
            for (index, operation) in executor_operations(first_entry, first_exit).split_whitespace().enumerate() {
                names.define(&format!("EXECUTOR_{operation}_ENTRY"), first_entry + index);
                names.define(&format!("EXECUTOR_{operation}_EXIT"), first_exit + index);
            }
        }
        ensure!(!names.all.is_empty(), "it defines no NPKIT_EVENT_");
        Ok(names)
    }

    #[inline(always)]
    pub fn meaning(&self, id: u8) -> Meaning {
        self.by_id[usize::from(id)]
    }

    /// Gives each name two ids, for its entry and its exit.
    fn define_in_turn(&mut self, names: &str, first_id: usize) {
        for (name, id) in names.split_whitespace().zip((first_id..).step_by(2)) {
            if name != "-" {
                self.define(&format!("{name}_ENTRY"), id);
                self.define(&format!("{name}_EXIT"), id + 1);
            }
        }
    }

    /// `event` is a macro's name without NPKit's prefix. An id that no record can have is ignored.
    fn define(&mut self, event: &str, id: usize) {
        let Ok(id) = u8::try_from(id) else { return };
        let name = event.strip_suffix("_ENTRY").or(event.strip_suffix("_EXIT")).unwrap_or(event);
        let Some(index) = self.index_of(name) else { return };
        let meaning = &mut self.by_id[usize::from(id)];
        match event {
            "TIME_SYNC_CPU" => self.sync_cpu = Some(id),
            "TIME_SYNC_GPU" => self.sync_gpu = Some(id),
            "INVALID" => {}
            _ if event.ends_with("_ENTRY") => meaning.begins = Some(index),
            _ if event.ends_with("_EXIT") => meaning.ends = Some(index),
            _ => meaning.marks = Some(index),
        }
    }

    /// Adds the name if it is new. None if there are too many names.
    fn index_of(&mut self, name: &str) -> Option<NameIndex> {
        if let Some(index) = self.all.iter().position(|known| known.name == name) {
            return index.try_into().ok();
        }
        let index = self.all.len().try_into().ok()?;
        self.all.push(NamedEvent { name: name.to_owned(), category: category(name), collective: collective(name) });
        Some(index)
    }
}

/// The event and the value in a line such as `#define NPKIT_EVENT_SEND_ENTRY 0x1F // A comment`.
fn definition(line: &str) -> Option<(&str, &str)> {
    let rest = line.trim_start().strip_prefix('#')?.trim_start().strip_prefix("define")?;
    let mut words = rest.split('/').next()?.split_whitespace();
    Some((words.next()?.strip_prefix("NPKIT_EVENT_")?, words.next()?))
}

fn parse_id(value: &str) -> Option<usize> {
    let digits = value.trim_matches(['(', ')']).trim_end_matches(['u', 'U']).to_ascii_lowercase();
    let id = match digits.strip_prefix("0x") {
        Some(hexadecimal) => u8::from_str_radix(hexadecimal, 16),
        None => digits.parse(),
    };
    id.ok().map(usize::from)
}
