//! What all parts of a process's replay need to know.

use crate::input::capture::method;
use crate::input::capture::numbering::Numbering;
use crate::input::capture::process::Process;
use crate::input::capture::recording::Recording;
use crate::model::{Cut, Join, LocalTime, Nanos, Operation, Peer, Rank, Span, op};
use cclscope_capture::stock::Engine;
use cclscope_capture::{Call, CommId, CommRank, Detail, HostNanos, Work};

/// An operation is closed this long after the last event about it: more works of it may yet be planned, and its
/// groups' last records may yet come.
pub const QUIET: Nanos = 200_000_000;
/// What has not begun on the GPU after ten minutes, with nothing else under way, never will.
pub const START_PATIENCE: Nanos = 3000 * QUIET;

/// Ends the spans that are open, without the events that would end them.
#[derive(Clone, Copy)]
pub struct Cutoff {
    pub cut: Cut,
    /// Each span lasts until this time or until its lane's last record, whichever is later.
    pub until: LocalTime,
}

impl Cutoff {
    /// A span whose end was lost is known to last only until its lane's last record.
    pub const LOST: Cutoff = Cutoff { cut: Cut::Lost, until: LocalTime(0) };
}

/// A process, and where it stands in the job.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub recording: &'a Recording,
    pub numbering: &'a Numbering,
    pub process: &'a Process,
    /// The process's index in the recording.
    pub index: usize,
}

impl<'a> Context<'a> {
    #[inline]
    pub fn time(&self, host: HostNanos) -> LocalTime {
        self.process.time(host)
    }

    /// The rank that the process's threads are shown under.
    pub fn rank(&self) -> Rank {
        self.recording.ranks.of_process(self.index)
    }

    pub fn device_rank(&self, device: u32) -> Rank {
        self.recording.ranks.of_device(self.index, self.process, device)
    }

    pub fn peer(&self, comm: CommId, rank: CommRank) -> Peer {
        self.recording.ranks.peer(comm, rank)
    }

    /// A peer in the communicator of a span's operation.
    pub fn peer_in(&self, span: &Span, rank: Option<CommRank>) -> Option<Peer> {
        Some(self.peer(span.operation?.counter.comm, rank?))
    }

    /// How the names of a communicator's lanes begin.
    pub fn comm_name(&self, handle: u32) -> String {
        let name = match self.process.comms.get(&handle) {
            Some(comm) => self.recording.ranks.comm_name(comm.id),
            None => "unknown comm".to_owned(),
        };
        match self.process.role(handle) {
            Some(role) => format!("{name} {role}"),
            None => name,
        }
    }

    /// All that a call says about the spans that are part of it.
    pub fn span_of_call(&self, call: &Call, replay: Option<u32>, engine: Option<Engine>) -> Span<'a> {
        let name = call.op.name();
        let Some(comm) = self.process.comms.get(&call.comm) else {
            return Span { name, bytes: Some(call.bytes), ..Span::default() };
        };
        let has_bytes_of_one_rank = call.op.counts_per_rank() && self.process.inferred_sizes.contains(&call.comm);
        let bytes = if has_bytes_of_one_rank { call.bytes.saturating_mul(comm.size.into()) } else { call.bytes };
        let operation = Operation { replay, ..Operation::new(comm.id, comm.rank, call.op, call.peer, call.seq) };
        Span {
            name,
            bytes: Some(bytes),
            operation: self.numbering.apply(operation),
            method: Some(method::describe(comm.size, call.datatype, engine)),
            peer: call.peer.map(|peer| self.peer(comm.id, peer)),
            ..Span::default()
        }
    }

    /// The same for a work, which may be one send or one receive of its call.
    pub fn span_of_work(&self, work: &Work, replay: Option<u32>) -> Span<'a> {
        let engine = method::engine_of(work);
        let mut span = self.span_of_call(&work.call, replay, Some(engine));
        span.evidence.has_detail = work.detail != Detail::NotChosen && replay.unwrap_or(0) == 0;
        if let Some(name) = method::half_name(engine) {
            span.name = name;
            span.peer = self.peer_in(&span, work.peer);
        }
        span
    }

    /// What joins the span of a whole operation to those on the other ranks.
    pub fn join(&self, call: &Call, span: &Span) -> Option<Join> {
        let comm = self.process.comms.get(&call.comm)?;
        Some(Join {
            key: span.operation?.key(),
            members: if call.op.is_p2p() { 2 } else { comm.size },
            is_sender: call.op == op::SEND,
            is_path: false,
        })
    }
}

/// The span of a work whose plan was lost.
pub fn unknown_work() -> Span<'static> {
    Span { name: "unknown", ..Span::default() }
}
