//! Removes what torn lines have made up.
//!
//! Processes that share a pipe or a file write their output in blocks. So the start of one process's line runs into the
//! end of another's, and the result may look like a whole message of a host, a pid or a communicator that never was. Such
//! a line is rare, and the next line is another process's.

use super::comms::LoggedComm;
use super::process::{LoggedProcess, Membership};
use rustc_hash::{FxHashMap, FxHashSet};

/// A block has over twenty lines, and few of its tears leave a line that looks whole.
const LEAST_LINES_PER_SPLICE: u64 = 16;

/// `tears_by_file` says how many lines of each file are known to be torn.
pub fn remove(processes: &mut [LoggedProcess], tears_by_file: &[u64], lines_by_transport: &FxHashMap<String, u64>) {
    let mut most_messages = vec![0; tears_by_file.len()];
    for process in processes.iter() {
        most_messages[process.file] = process.messages.max(most_messages[process.file]);
    }
    for process in processes.iter_mut().filter(|process| tears_by_file[process.file] > 0) {
        let tears = tears_by_file[process.file];
        let is_made_up = !process.has_adjacent_lines && is_rare(process.messages, most_messages[process.file], tears);
        let is_kept = Vec::from_iter(
            process.memberships.iter().map(|membership| !is_made_up && !is_spliced(membership, process, tears)),
        );
        process.retain_memberships(&is_kept);
        // A network has a line at each end of each channel.
        for batch in &mut process.batches {
            batch.transports.retain(|&transport| !transport.contains('/') || lines_by_transport[transport] > 1);
            batch.connections.retain(|connection| batch.transports.contains(&connection.transport));
        }
    }
}

/// Forked processes may have one address for a communicator, and then a splice is a call on it, of a kind that too few
/// lines have. A rank's last call stays, since the others may not have reached it.
pub fn remove_calls(processes: &mut [LoggedProcess], comm: &LoggedComm) {
    let pointers = FxHashSet::from_iter(comm.members.iter().map(|member| member.of(processes).pointer));
    if pointers.len() == comm.members.len() {
        return;
    }
    let mut counts: FxHashMap<_, usize> = FxHashMap::default();
    for member in &comm.members {
        let calls = &member.of(processes).collectives;
        for call in calls {
            *counts.entry((call.op, call.bytes)).or_default() += 1;
        }
        counts.extend(calls.last().map(|last| ((last.op, last.bytes), comm.members.len())));
    }
    for member in &comm.members {
        let calls = &mut processes[member.process].memberships[member.membership].collectives;
        // Only rank 0 has the calls that are made of NCCL's choices, which have no data type.
        calls.retain(|call| call.datatype.is_none() || counts[&(call.op, call.bytes)] > comm.members.len() / 2);
    }
}

/// Whether splices can explain so many lines among `all`.
fn is_rare(lines: u64, all: u64, tears: u64) -> bool {
    lines <= tears && lines * LEAST_LINES_PER_SPLICE <= all
}

fn is_spliced(membership: &Membership, process: &LoggedProcess, tears: u64) -> bool {
    let calls = membership.call_count() as u64;
    match membership.init {
        _ if membership.is_confirmed => false,
        // Older releases print only one line for a communicator.
        Some(_) => calls == 0 && process.prints_init_starts,
        None => is_rare(calls, process.messages, tears) || (calls == 1 && process.prints_init_starts),
    }
}
