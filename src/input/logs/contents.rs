//! What the chosen run holds, in a form that is much smaller than a job's entries.

use super::message::{Call, Choice};
use crate::model::{CommIndex, CommInfo, Entry, Kind, Nanos, Pair, Rank, RankInfo, Series, Sink, State, datatype};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::sync::Arc;

#[derive(Default)]
pub struct LogContents {
    pub ranks: BTreeMap<Rank, RankInfo>,
    pub comms: Vec<CommCalls>,
    pub warnings: Vec<String>,
    pub notes: Vec<String>,
}

pub struct CommCalls {
    pub info: CommInfo,
    pub lists: Vec<CallList>,
}

/// A rank's collectives on one communicator, or its sends to one peer or its receives from one.
#[derive(Default)]
pub struct CallList {
    pub rank: Rank,
    pub pair: Option<Pair>,
    pub peer: Option<Rank>,
    pub calls: Vec<Call>,
    /// The calls' numbers, unless those are their places.
    pub numbers: Option<Vec<u64>>,
    /// By their calls' places. Only nccl-tests measures any.
    pub durations: FxHashMap<usize, Nanos>,
}

impl LogContents {
    pub fn lists(&self) -> impl Iterator<Item = &CallList> {
        self.comms.iter().flat_map(|comm| &comm.lists)
    }

    /// Ids repeat, and so do the names of files. A sink would take communicators of one name for the same.
    pub fn make_names_unique(&mut self) {
        let mut counts: FxHashMap<String, u32> = FxHashMap::default();
        for comm in &mut self.comms {
            let count = counts.entry(comm.info.name.clone()).or_default();
            *count += 1;
            if *count > 1 {
                comm.info.name += &format!(" ({count})");
            }
        }
    }

    pub fn stream(&self, sink: &mut dyn Sink, wants_operations: bool) {
        for (&rank, info) in &self.ranks {
            sink.rank(rank, info.clone());
        }
        for comm in &self.comms {
            let index = sink.comm(comm.info.clone());
            for list in comm.lists.iter().filter(|_| wants_operations) {
                list.stream(index, sink);
            }
        }
    }
}

impl CallList {
    fn stream(&self, comm: CommIndex, sink: &mut dyn Sink) {
        let mut kinds: FxHashMap<Call, Arc<Kind>> = FxHashMap::default();
        for (place, call) in self.calls.iter().enumerate() {
            let seq = Some(self.numbers.as_ref().map_or(place as u64, |numbers| numbers[place]));
            if let Some(&nanos) = self.durations.get(&place) {
                sink.operation(Entry::new(self.rank, seq, Kind { duration: Some(nanos), ..self.kind(comm, call) }));
            } else {
                let kind = kinds.entry(*call).or_insert_with(|| Arc::new(self.kind(comm, call)));
                sink.operation(Entry { state: State::Called, ..Entry::new(self.rank, seq, kind.clone()) });
            }
        }
    }

    fn kind(&self, comm: CommIndex, call: &Call) -> Kind {
        Kind {
            series: Series { comm, pair: self.pair, op: None },
            op: call.op,
            bytes: call.bytes,
            datatype: call.datatype.and_then(datatype::of_nccl).map(|datatype| datatype.name),
            algorithm: call.choice.map(Choice::algorithm),
            protocol: call.choice.and_then(Choice::protocol),
            peer: self.peer,
            links: call.choice.and_then(|choice| choice.channels).map(u32::from),
            ..Kind::default()
        }
    }
}
