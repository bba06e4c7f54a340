//! What the search for hangs finds. `export::wording` puts each into sentences.

use crate::model::{CommIndex, Nanos, Op, Rank};
use std::collections::BTreeSet;

#[derive(Debug, PartialEq)]
pub enum HangDiagnosis {
    Stalled(Stalled),
    Mismatch(Mismatch),
    Hang(Hang),
}

/// The ranks at the root of all hangs.
#[derive(Debug, PartialEq)]
pub struct Stalled {
    pub ranks: BTreeSet<Rank>,
    pub hangs: usize,
}

/// Ranks made different calls under one number.
#[derive(Debug, PartialEq)]
pub struct Mismatch {
    pub comm: CommIndex,
    pub seq: u64,
    /// The call that the fewest ranks made comes first.
    pub calls: Vec<Callers>,
    /// The ranks outside the majority, or all of them if there is none.
    pub odd_ranks: BTreeSet<Rank>,
}

/// The ranks that made the same call.
#[derive(Debug, PartialEq)]
pub struct Callers {
    pub call: Call,
    pub ranks: Vec<Rank>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Call {
    pub op: Op,
    /// None if the ranks need not agree on it.
    pub bytes: Option<u64>,
}

/// As the `mismatches` table has it.
impl std::fmt::Display for Call {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.bytes {
            Some(bytes) => write!(formatter, "{} of {bytes} bytes", self.op.name()),
            None => formatter.write_str(self.op.name()),
        }
    }
}

/// The first operation of a series that never ended.
#[derive(Clone, Debug, PartialEq)]
pub struct Hang {
    pub comm: CommIndex,
    pub seq: u64,
    pub op: Op,
    pub waiting: BTreeSet<Rank>,
    /// The members that never came.
    pub missing: BTreeSet<Rank>,
    /// The members that are not in the input.
    pub absent: BTreeSet<Rank>,
    /// The longest wait.
    pub waited: Option<Nanos>,
    /// Where the kernels stand, as the `hangs` table has it.
    pub stuck_in: Option<String>,
}
