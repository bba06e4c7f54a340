//! The call that several kinds of events name. Like them it is stored by position, so change no field.

use crate::{CommRank, Op};
use serde::{Deserialize, Serialize};

/// A call of a library's API.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    /// The communicator's handle.
    pub comm: u32,
    pub op: Op,
    pub datatype: u8,
    pub seq: u64,
    /// As nccl-tests counts them.
    pub bytes: u64,
    /// Or the root.
    pub peer: Option<CommRank>,
}
