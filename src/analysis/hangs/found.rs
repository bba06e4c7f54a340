//! What the search for hangs finds. `export::wording` puts each into sentences.

use crate::model::{Entry, Nanos, Op, Peer, Rank, Series, datatype};
use std::collections::BTreeSet;
use std::fmt;

#[derive(Debug, PartialEq)]
pub enum HangDiagnosis {
    Stalled(Box<Stalled>),
    Mismatch(Mismatch),
    Hang(Hang),
}

/// Why a rank is at the root of a hang.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    NeverJoined,
    WroteNoDump,
    /// Its process was killed or frozen.
    Died,
    /// It exited normally, or is destroying its communicator.
    EndedEarly,
    /// An operation that its peers have completed is still pending for it.
    LostGpu,
    /// It made the call, and its GPU never started the kernel.
    StuckOnGpu,
    StuckInSetup,
    /// It lives, and makes no further call.
    StoppedCalling,
    /// It goes on with calls on other communicators.
    BusyElsewhere,
    SkippedCall,
    ExtraCall,
    OtherOrder,
    /// It waits for ranks that wait for it, and nothing shows which of them is at fault.
    InCircle,
    OtherOperation,
    OtherSize,
    OtherRoot,
    OtherType,
    UnequalTotals,
}

/// A collective or a transfer, by its number in its series.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Numbered {
    pub series: Series,
    pub seq: u64,
    pub op: Op,
    /// The other end of a send or a receive.
    pub peer: Option<Rank>,
    /// As the entries' `Kind` has it.
    pub is_guessed: bool,
}

impl Numbered {
    pub fn new(entry: &Entry, seq: u64) -> Numbered {
        Numbered { series: entry.series, seq, op: entry.op, peer: entry.peer, is_guessed: entry.number_is_guessed }
    }

    pub fn is(self, entry: &Entry) -> bool {
        entry.series == self.series && entry.seq == Some(self.seq)
    }
}

/// The ranks that are at the root of hangs for one cause. The evidence is that of the first.
#[derive(Debug, PartialEq)]
pub struct Stalled {
    pub ranks: BTreeSet<Rank>,
    pub cause: Cause,
    /// How many hangs the job has in all.
    pub hangs: usize,
    /// A hang that the rank holds up.
    pub hang: Hang,
    /// The operation that the rank is in, or else its last call.
    pub own_call: Option<Numbered>,
    /// For a rank that has died: by how long the waiting ranks outlived it.
    pub outlived_by: Option<Nanos>,
    /// For a rank that disagrees with the others.
    pub mismatch: Option<Mismatch>,
}

/// Ranks made different calls under one number.
#[derive(Clone, Debug, PartialEq)]
pub struct Mismatch {
    pub operation: Numbered,
    pub cause: Cause,
    /// The call that the fewest ranks made comes first, and the norm last.
    pub calls: Vec<Callers>,
    /// The ranks outside the norm, or all of them if there is none.
    pub odd_ranks: BTreeSet<Rank>,
    /// Most ranks made one call, or else the earlier calls predict one.
    pub has_norm: bool,
    /// For an all-to-all: what all ranks send and expect together.
    pub totals: Option<Call>,
}

impl Mismatch {
    /// Whether the calls differ only in types of equal size. Such an operation completes, with wrong values.
    pub fn is_of_types_alone(&self) -> bool {
        self.cause == Cause::OtherType && self.calls.iter().all(|each| each.call.bytes == self.calls[0].call.bytes)
    }
}

/// The ranks that made the same call.
#[derive(Clone, Debug, PartialEq)]
pub struct Callers {
    pub call: Call,
    pub ranks: Vec<Rank>,
}

/// What the ranks must agree on in a call. The other fields are None.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Call {
    pub op: Op,
    pub bytes: Option<u64>,
    pub received_bytes: Option<u64>,
    pub datatype: Option<&'static str>,
    pub root: Option<Peer>,
}

impl Call {
    /// Such as `16 elements`, or bytes if the type is unknown.
    pub fn amount(self, bytes: u64) -> String {
        match self.datatype.and_then(datatype::named) {
            Some(datatype) => format!("{} elements", bytes / datatype.bytes),
            None => format!("{bytes} bytes"),
        }
    }
}

/// As the `mismatches` table has it.
impl fmt::Display for Call {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.op.name())?;
        if let (Some(sent), Some(expected)) = (self.bytes, self.received_bytes) {
            return write!(formatter, " that sends {} and expects {}", self.amount(sent), self.amount(expected));
        }
        if let Some(bytes) = self.bytes {
            write!(formatter, " of {bytes} bytes")?;
        }
        if let Some(datatype) = self.datatype {
            write!(formatter, " of {datatype}")?;
        }
        match self.root {
            Some(Peer::Global(root)) => write!(formatter, " with root {root}"),
            Some(absent) => write!(formatter, " with root {absent}"),
            None => Ok(()),
        }
    }
}

/// An operation that never ended.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hang {
    /// None if the ranks wait in the making of a communicator.
    pub operation: Option<Numbered>,
    pub waiting: BTreeSet<Rank>,
    /// The members that never came, or whose kernels never started.
    pub missing: BTreeSet<Rank>,
    /// The members whose last state is not in the input.
    pub absent: BTreeSet<Rank>,
    /// The waiting ranks that are held up before it, in an earlier operation or by a GPU that is lost.
    pub behind: BTreeSet<Rank>,
    /// The ranks made different calls in it, or before it.
    pub follows_mismatch: bool,
    /// The longest wait.
    pub waited: Option<Nanos>,
    /// Where the kernels stand, as the `hangs` table has it.
    pub stuck_in: Option<String>,
}

impl Hang {
    /// Whether it shows by itself what holds it up.
    pub fn has_reason(&self) -> bool {
        self.follows_mismatch || [&self.missing, &self.absent, &self.behind].iter().any(|ranks| !ranks.is_empty())
    }
}

/// Why the lack of a hang is no all-clear.
#[derive(Debug, PartialEq)]
pub enum BlindSpot {
    /// The input has only operations that have ended.
    OnlyFinishedOperations,
    /// The input could show a hang, but has no call at all.
    NoCalls,
    /// These ranks are making a communicator or its connections, which may take long.
    Connecting { ranks: BTreeSet<Rank>, waited: Nanos },
    /// These ranks have waited unusually long, and not yet long enough for a hang.
    ShortWait { ranks: BTreeSet<Rank>, waited: Nanos },
    /// The input lacks the last state of so many ranks, and can name these.
    RanksMissing { count: usize, named: BTreeSet<Rank> },
    /// What is pending for these ranks has completed for their peers, and nobody waits for them.
    InFlight { ranks: BTreeSet<Rank> },
    /// These ranks were not recorded all the time.
    Paused { ranks: BTreeSet<Rank> },
}
