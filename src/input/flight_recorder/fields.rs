//! The fields of a dump that are read, which are the same in a pickle and in JSON. Most are missing from some version.

use super::frames::{self, Frame};
use crate::input::{pickle, text};
use crate::model::datatype::{self, Datatype};
use anyhow::Result;
use rustc_hash::FxHashMap;
use serde::Deserialize;
use std::borrow::Cow;

/// Parses a dump, and lends its fields to `read`.
pub fn parse<T>(bytes: &[u8], read: impl FnOnce(&DumpFields) -> Result<T>) -> Result<T> {
    if bytes.first() == Some(&pickle::FIRST_BYTE) {
        return read(&pickle::parse(bytes)?);
    }
    let json = text::finite(&text::as_str(bytes));
    read(&serde_json::from_str(json.trim_end_matches('\0'))?)
}

/// A string that stays in the file's bytes, unless it has escapes.
#[derive(Deserialize, PartialEq, Eq, Hash)]
#[serde(transparent)]
pub struct Borrowed<'a>(#[serde(borrow)] pub Cow<'a, str>);

#[derive(Deserialize, Default)]
#[serde(default)]
pub struct DumpFields<'a> {
    /// By the groups' names.
    #[serde(borrow)]
    pub pg_config: FxHashMap<Cow<'a, str>, GroupConfig<'a>>,
    /// By the groups' `pg_id`, which differs between ranks.
    pub pg_status: FxHashMap<String, GroupStatus>,
    pub entries: Vec<Record<'a>>,
    #[serde(alias = "nccl_version")]
    pub comm_lib_version: Option<String>,
}

#[derive(Deserialize)]
pub struct GroupConfig<'a> {
    #[serde(borrow)]
    ranks: Option<Members<'a>>,
}

/// PyTorch writes the list as text, and tools that rewrite dumps make a list of it.
#[derive(Deserialize)]
#[serde(untagged)]
enum Members<'a> {
    #[serde(borrow)]
    Text(Borrowed<'a>),
    List(Vec<u32>),
}

impl GroupConfig<'_> {
    /// Such as `[0, 1]`.
    pub fn members(&self) -> Option<Cow<'_, str>> {
        Some(match self.ranks.as_ref()? {
            Members::Text(text) => Cow::Borrowed(&*text.0),
            Members::List(ranks) => Cow::Owned(format!("{ranks:?}")),
        })
    }
}

/// The numbers of the last work that the watchdog was given and saw end. They may be those of a send or a receive.
#[derive(Deserialize)]
pub struct GroupStatus {
    pub last_enqueued_collective: Option<StatusNumber>,
    pub last_completed_collective: Option<StatusNumber>,
}

/// It is a number in a pickle and text in JSON.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum StatusNumber {
    Number(i64),
    Text(String),
}

impl StatusNumber {
    /// None for -1, which stands for no work so far.
    pub fn value(&self) -> Option<u64> {
        match self {
            StatusNumber::Number(number) => u64::try_from(*number).ok(),
            StatusNumber::Text(text) => text.parse().ok(),
        }
    }
}

/// A list of two in the file.
#[derive(Deserialize)]
pub struct GroupName<'a> {
    #[serde(borrow)]
    pub name: Borrowed<'a>,
    #[serde(default)]
    pub description: Option<Borrowed<'a>>,
}

/// One of a dump's entries.
#[derive(Deserialize, Default)]
#[serde(default)]
pub struct Record<'a> {
    /// Its place among all the entries that the process has made, from 0.
    pub record_id: Option<u64>,
    pub pg_id: Option<u64>,
    #[serde(borrow)]
    pub process_group: Option<GroupName<'a>>,
    /// Such as `nccl:all_reduce` or `nccl:send 0->1`.
    pub profiling_name: Option<Borrowed<'a>>,
    /// How many collectives the group has launched, with this entry. A batch counts once.
    pub collective_seq_id: Option<u64>,
    /// The same for its sends and receives, with all peers together.
    pub p2p_seq_id: Option<u64>,
    /// Early versions count both together.
    pub seq_id: Option<u64>,
    pub is_p2p: bool,
    pub input_sizes: Vec<Vec<i64>>,
    pub input_dtypes: Vec<Borrowed<'a>>,
    pub output_sizes: Vec<Vec<i64>>,
    pub output_dtypes: Vec<Borrowed<'a>>,
    /// `scheduled`, `started` or `completed`. Only a group with timing knows of a start.
    pub state: Option<Borrowed<'a>>,
    /// The back end is done with it, whether or not it succeeded.
    pub retired: bool,
    pub time_created_ns: Option<i64>,
    /// It is 0 in JSON if there is none.
    pub time_discovered_completed_ns: Option<i64>,
    pub duration_ms: Option<f64>,
    pub timeout_ms: Option<i64>,
    pub thread_id: Option<Borrowed<'a>>,
    #[serde(rename = "frames", deserialize_with = "frames::innermost_own", borrow)]
    pub caller: Option<Frame<'a>>,
}

impl Record<'_> {
    pub fn name(&self) -> &str {
        self.profiling_name.as_ref().map_or("", |name| &name.0)
    }

    pub fn state(&self) -> &str {
        self.state.as_ref().map_or("", |state| &state.0)
    }

    pub fn is_completed(&self) -> bool {
        self.state() == "completed"
    }

    pub fn collective_number(&self) -> Option<u64> {
        self.collective_seq_id.or(self.seq_id)
    }

    /// Whether it is the entry that closes a batch, which has the batch's state and no tensors.
    pub fn closes_batch(&self) -> bool {
        self.name().ends_with("coalesced") && self.input_sizes.is_empty()
    }

    /// The rank in the group that a send's or a receive's name ends in.
    pub fn peer(&self) -> Option<u32> {
        self.name().rsplit(['>', '-']).next()?.trim().parse().ok()
    }

    /// None if its tensors' types are unknown or differ.
    pub fn datatype(&self) -> Option<&'static Datatype> {
        let names = if self.input_dtypes.is_empty() { &self.output_dtypes } else { &self.input_dtypes };
        let first = names.first().filter(|&first| names.iter().all(|name| name == first))?;
        datatype::named(&first.0)
    }

    pub fn input_bytes(&self) -> Option<u64> {
        tensors_bytes(&self.input_sizes, &self.input_dtypes)
    }

    pub fn output_bytes(&self) -> Option<u64> {
        tensors_bytes(&self.output_sizes, &self.output_dtypes)
    }

    /// One rank's share of a gather or a scatter. The root has all shares on one side, as a list or stacked, and NCCL's
    /// scatter swaps the sides. The other ranks have nothing there, or a tensor without a type.
    pub fn share_bytes(&self) -> Option<u64> {
        [self.input_bytes(), self.output_bytes()].into_iter().flatten().filter(|&bytes| bytes > 0).min()
    }
}

fn tensors_bytes(shapes: &[Vec<i64>], types: &[Borrowed]) -> Option<u64> {
    let mut total = 0u64;
    for (index, shape) in shapes.iter().enumerate() {
        let mut bytes = datatype::named(&types.get(index)?.0)?.bytes;
        for &length in shape {
            bytes = bytes.checked_mul(u64::try_from(length).ok()?)?;
        }
        total = total.checked_add(bytes)?;
    }
    Some(total)
}
