//! Draws the job's operations, for the inputs that don't have them among their spans.

use super::encoder::Encoder;
use super::filter::comm_id;
use super::layout::Layout;
use crate::model::{
    Category, CommIndex, CommRank, Cut, Ending, Entry, Evidence, Instance, Job, Join, Lane, LaneId, LaneKind, Method,
    Operation, Peer, Rank, Sink, Span, State,
};
use rustc_hash::FxHashMap;
use std::io;

/// These lanes come after those of a capture's communicators.
const FIRST_COMM_LANE: u32 = 1000;

pub fn draw<E: Encoder>(job: &Job, layout: &mut Layout<E>) -> io::Result<()> {
    let mut lanes: FxHashMap<(Rank, CommIndex), LaneId> = FxHashMap::default();
    for instance in job.instances.iter().filter(|instance| !job.comm(instance.series.comm).shows.operation_spans) {
        let comm = instance.series.comm;
        let entries = job.entries_of(instance);
        let members = entries.iter().filter(|entry| entry.gpu.is_some()).count() as u32;
        for entry in entries {
            let Some(interval) = entry.gpu else { continue };
            let lane = *lanes.entry((entry.rank, comm)).or_insert_with(|| layout.lane(lane_of(job, entry.rank, comm)));
            layout.draw(lane, &span_of(job, instance, entry, members), interval);
        }
        layout.checkpoint()?;
    }
    Ok(())
}

fn lane_of(job: &Job, rank: Rank, comm: CommIndex) -> Lane {
    let kind = LaneKind::Comm { comm: FIRST_COMM_LANE + comm.0 as u32 };
    Lane { rank, name: format!("comm {}", job.comm(comm).name), kind }
}

/// It has no times, since the entry's are on the job's clock already.
fn span_of(job: &Job, instance: &Instance, entry: &Entry, members: u32) -> Span<'static> {
    let comm = instance.series.comm;
    let peer = entry.peer.map(|peer| CommRank(peer.0));
    let operation = Operation::new(comm_id(job, comm), CommRank(entry.rank.0), entry.op, peer, instance.seq);
    let end_is_lower_bound = entry.ending != Ending::Known;
    Span {
        name: entry.op.name(),
        category: Category::Collective,
        cut: (entry.state == State::Pending).then_some(Cut::Unfinished),
        operation: Some(operation),
        method: job.comm(comm).size.map(|ranks| Method { ranks, ..Method::default() }),
        bytes: entry.bytes,
        peer: entry.peer.map(Peer::Global),
        join: Some(Join { key: operation.key(), members, is_sender: entry.sends(), is_path: false }),
        evidence: Evidence { shared: entry.shared, end_is_lower_bound, ..Evidence::default() },
        ..Span::default()
    }
}
