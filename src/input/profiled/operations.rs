//! Makes entries of what ran, with the sizes, communicators and peers that its calls give.

use super::comms::NamedComms;
use super::launches::Execution;
use super::numbering::Numbering;
use super::process::CalledOperation;
use crate::input::parsed::Parsed;
use crate::model::{CommIndex, Entry, Kind, Op, Pair, Series, State, op};
use rustc_hash::{FxHashMap, FxHashSet};

/// The name of the communicator that stands for all of NCCL's, where the calls don't name theirs.
const UNNAMED_COMM: &str = "unknown";

pub fn add(executions: &[Execution], mut comms: NamedComms, numbering: &Numbering, parsed: &mut Parsed) {
    let mut with_collectives = FxHashSet::default();
    let mut without_numbers = FxHashSet::default();
    for execution in executions {
        for call in &execution.calls {
            let Some(hash) = call.comm else { continue };
            comms.add_member(hash, execution.rank);
            if !call.op.is_p2p() {
                with_collectives.insert(hash);
            }
            if !call.op.is_p2p() && (call.seq.is_none() || execution.is_replay) {
                without_numbers.insert(hash);
            }
        }
    }
    comms.complete(numbering.is_whole_job, |hash| with_collectives.contains(&hash), numbering.ranks.len());
    let indices = comms.add_to(&mut parsed.comms);
    let mut maker = EntryMaker { comms: &comms, indices, without_numbers, job_size: numbering.ranks.len(), parsed };
    for execution in executions {
        maker.add(execution);
    }
    tell_of_guesses(&comms, parsed);
}

fn tell_of_guesses(comms: &NamedComms, parsed: &mut Parsed) {
    if comms.lacks_sizes {
        parsed.warnings.add(
            "the profile began after some communicators were made, so their sizes and peers are unknown, and with \
             those the bytes of their gathers, scatters and all-to-alls. Profile from the job's start, or add \
             --trace=nccl to nsys profile",
        );
    }
    if comms.has_assumed_order && parsed.entries.iter().any(|entry| entry.peer.is_some()) {
        parsed.warnings.add(
            "the profile doesn't say how some communicators number their ranks, so the peers of sends and receives \
             are a guess: they go by the order of the job's ranks, as in PyTorch",
        );
    }
    if parsed.ranks.len() > 1 && parsed.comms.iter().any(|comm| comm.is_mixed) {
        let note = "The input doesn't name the communicators of some operations, so those are matched by order and \
                    time, as if each library had one.";
        parsed.notes.push(note.to_owned());
    }
}

struct EntryMaker<'a> {
    comms: &'a NamedComms,
    indices: FxHashMap<u64, CommIndex>,
    /// The communicators that have a collective without a sequence number.
    without_numbers: FxHashSet<u64>,
    job_size: usize,
    parsed: &'a mut Parsed,
}

impl EntryMaker<'_> {
    fn add(&mut self, execution: &Execution) {
        let calls = &execution.calls;
        if calls.is_empty() {
            let named = execution.kernel.map(|kernel| kernel.op).filter(|&op| op != op::UNKNOWN);
            let op = named.or(execution.annotated).unwrap_or(op::UNKNOWN);
            self.add_entry(execution, CalledOperation { op, ..CalledOperation::default() }, None, 1);
        } else if let Some(op) = self.as_one_operation(execution) {
            let sent = calls.iter().filter(|call| call.op == op::SEND).map(|call| call.message_bytes);
            let bytes = sum(sent).filter(|_| op == op::ALL_TO_ALL);
            let whole = CalledOperation { op, peer: None, seq: None, ..calls[0] };
            self.add_entry(execution, whole, bytes, 1);
        } else {
            for &call in calls {
                self.add_entry(execution, call, self.bytes(call), calls.len());
            }
        }
    }

    /// The one operation that a group of sends and receives stands for. Without their peers they can't be paired, so
    /// they are one unknown operation.
    fn as_one_operation(&self, execution: &Execution) -> Option<Op> {
        let calls = &execution.calls;
        if !calls.iter().all(|call| call.op.is_p2p() && call.comm == calls[0].comm) {
            return None;
        }
        if let Some(op) = execution.annotated.filter(|op| !op.is_p2p()) {
            return Some(op);
        }
        let has_peers = calls.iter().all(|call| call.peer.is_some());
        if self.reaches_every_rank(calls, op::SEND) && self.reaches_every_rank(calls, op::RECV) {
            return Some(op::ALL_TO_ALL);
        }
        (!has_peers && calls.len() > 1).then_some(op::UNKNOWN)
    }

    /// Whether there is one call of this kind for each rank of the communicator, the caller included.
    fn reaches_every_rank(&self, calls: &[CalledOperation], op: Op) -> bool {
        let size = self.comms.size(calls[0].comm).map_or(self.job_size, |size| size as usize);
        let mut peers = Vec::from_iter(calls.iter().filter(|call| call.op == op).map(|call| call.peer));
        peers.sort_unstable();
        let is_each_once = peers.iter().zip(0..).all(|(peer, position)| peer.is_none_or(|peer| peer == position));
        size > 1 && peers.len() == size && is_each_once
    }

    /// As nccl-tests counts them.
    fn bytes(&self, call: CalledOperation) -> Option<u64> {
        match call.op {
            op::ALL_GATHER | op::REDUCE_SCATTER | op::ALL_TO_ALL | op::GATHER | op::SCATTER => {
                call.message_bytes?.checked_mul(self.comms.size(call.comm)?.into())
            }
            _ => call.message_bytes,
        }
    }

    fn comm(&mut self, execution: &Execution, call: CalledOperation) -> CommIndex {
        if let Some(hash) = call.comm {
            return self.indices[&hash];
        }
        let other_library = execution.kernel.filter(|kernel| execution.calls.is_empty() && !kernel.is_nccl);
        let comm = self.parsed.comms.named(other_library.map_or(UNNAMED_COMM, |kernel| kernel.library));
        let info = &mut self.parsed.comms[comm];
        info.is_mixed = true;
        info.members.insert(execution.rank);
        if let Some(kernel) = other_library {
            info.library.get_or_insert_with(|| kernel.library.to_owned());
            info.size = info.size.or(kernel.ranks);
        }
        comm
    }

    /// `sharers` is how many entries the execution has.
    fn add_entry(&mut self, execution: &Execution, call: CalledOperation, bytes: Option<u64>, sharers: usize) {
        let CalledOperation { op, datatype, protocol, .. } = call;
        let algorithm = call.algorithm.or(execution.kernel.and_then(|kernel| kernel.algorithm));
        let peer = self.comms.rank_at(call.comm, call.peer).filter(|_| op.is_p2p());
        let pair = op.is_p2p().then(|| Pair::of(op, execution.rank.0, peer.map_or(Pair::UNKNOWN_END, |peer| peer.0)));
        let is_numbered = !op.is_p2p() && call.comm.is_some_and(|hash| !self.without_numbers.contains(&hash));
        let seq = call.seq.filter(|_| is_numbered);
        let series = Series { comm: self.comm(execution, call), pair, op: seq.map(|_| op) };
        let links = execution.blocks;
        let kind = Kind { series, op, bytes, datatype, algorithm, protocol, peer, links, ..Kind::default() };
        self.parsed.entries.push(Entry {
            state: if execution.gpu.is_some() { State::Done } else { State::Called },
            call: execution.host.map(|host| host.interval),
            gpu: execution.gpu,
            shared: sharers > 1,
            stream: execution.stream,
            thread: execution.host.map(|host| host.thread),
            ..Entry::new(execution.rank, seq, kind)
        });
    }
}

fn sum(mut sizes: impl Iterator<Item = Option<u64>>) -> Option<u64> {
    sizes.try_fold(0, |sum: u64, size| sum.checked_add(size?))
}
