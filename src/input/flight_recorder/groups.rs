//! Puts the ranks' views of one process group together: what only the peers can tell about a call, and its number.

use super::calls::{Call, Outcome};
use super::crashes::MOST_CALLS_AHEAD;
use super::dump::{Dump, Group};
use super::numbering::{Track, renumber};
use crate::input::ranks::{RankList, global_rank};
use crate::model::{CommIndex, Entry, Interval, Kind, LocalTime, Pair, Rank, Reached, Series, State, op};
use std::collections::{BTreeMap, BTreeSet};

/// The dumps by their ranks, with their groups taken out.
pub type Dumps = BTreeMap<Rank, Dump>;

/// A process group, with the calls of each rank that has entries of it.
#[derive(Default)]
pub struct JoinedGroup {
    pub name: String,
    pub list: Option<RankList>,
    pub members: BTreeSet<Rank>,
    pub by_rank: BTreeMap<Rank, Group>,
}

impl JoinedGroup {
    /// Returns whether any number is a guess.
    pub fn number_calls(&mut self, dumps: &Dumps) -> bool {
        let guessed_collectives = self.number_collectives();
        self.number_transfers(dumps) || guessed_collectives
    }

    fn number_collectives(&mut self) -> bool {
        if !self.by_rank.values().any(|group| group.calls.p2p_counts_as_collective) {
            return false;
        }
        let mut tracks = Vec::new();
        for group in self.by_rank.values_mut().filter(|group| !group.calls.collectives.is_empty()) {
            tracks.push(Track { is_whole: group.calls.is_whole, calls: group.calls.collectives.iter_mut().collect() });
        }
        renumber(&mut tracks)
    }

    fn number_transfers(&mut self, dumps: &Dumps) -> bool {
        let whole = BTreeMap::from_iter(self.by_rank.iter().map(|(&rank, group)| (rank, group.calls.is_whole)));
        let is_whole = |rank| whole.get(&rank).copied().unwrap_or(dumps.get(&rank).is_none_or(|dump| dump.is_whole));
        let mut by_pair: BTreeMap<Pair, [Track; 2]> = BTreeMap::new();
        for (&rank, group) in &mut self.by_rank {
            for call in &mut group.calls.transfers {
                let Some(peer) = peer(call, self.list.as_ref()) else { continue };
                let pair = Pair::of(call.op, rank.0, peer.0);
                let [sends, receives] = by_pair.entry(pair).or_insert_with(|| {
                    [pair.sender, pair.receiver].map(|end| Track { calls: Vec::new(), is_whole: is_whole(Rank(end)) })
                });
                let own = if call.op == op::SEND { sends } else { receives };
                own.calls.push(call);
            }
        }
        let mut is_guessed = false;
        for tracks in by_pair.values_mut() {
            is_guessed |= renumber(tracks);
        }
        is_guessed
    }

    /// How far each member that has a dump has come with the collectives.
    pub fn reached(&self, dumps: &Dumps) -> BTreeMap<Rank, Reached> {
        let status_counts_collectives = self.by_rank.values().all(|group| !group.calls.has_p2p && !group.is_gloo);
        let mut all = BTreeMap::new();
        for dump in self.members.iter().filter_map(|rank| dumps.get(rank)) {
            let calls = self.by_rank.get(&dump.rank).map_or(&[][..], |group| &group.calls.collectives);
            let status = dump.statuses.get(&self.name).filter(|_| status_counts_collectives);
            let last = calls.last().map(|call| call.seq);
            let called = last.max(status.map(|status| status.enqueued)).or(dump.is_whole.then_some(0));
            let by_status = status.map(|status| status.completed);
            let completed = match calls.iter().position(|call| call.outcome.is_pending()) {
                // The ring may have overwritten earlier calls that are pending too.
                Some(0) => calls[0].seq.saturating_sub(1).min(by_status.unwrap_or(u64::MAX)),
                Some(first_pending) => calls[first_pending].seq.saturating_sub(1),
                None => last.max(by_status).unwrap_or(0),
            };
            all.insert(dump.rank, Reached { called, completed });
        }
        all
    }

    /// Gloo retires a call that has timed out like any other. A call that a member never made can't have succeeded,
    /// unless that member wrote its dump long before.
    pub fn find_gloo_failures(&mut self, dumps: &Dumps) {
        let Some(called_by_all) = self.reached(dumps).values().filter_map(|reached| reached.called).min() else {
            return;
        };
        for group in self.by_rank.values_mut() {
            let calls = &mut group.calls.collectives;
            if calls.last().is_some_and(|last| last.seq.saturating_sub(called_by_all) <= MOST_CALLS_AHEAD) {
                for call in calls.iter_mut().filter(|call| call.seq > called_by_all) {
                    if call.outcome == Outcome::Retired {
                        call.outcome = Outcome::Failed;
                    }
                }
            }
        }
    }

    /// The members that must have made more calls than their dumps have, since a peer has completed those.
    pub fn outdated_ranks(&self, dumps: &Dumps) -> Vec<Rank> {
        let calls = self.by_rank.values().flat_map(|group| &group.calls.collectives);
        let needed_all = calls.filter(|call| op::synchronises(call.op) && !call.outcome.is_pending());
        let called_by_all = needed_all.map(|call| call.seq).max();
        let reached = self.reached(dumps).into_iter();
        reached.filter(|(_, own)| own.called.is_some() && own.called < called_by_all).map(|(rank, _)| rank).collect()
    }

    /// What was pending for these ranks has an unknown outcome.
    pub fn mark_outdated(&mut self, ranks: &BTreeSet<Rank>) {
        for (_, group) in self.by_rank.iter_mut().filter(|(rank, _)| ranks.contains(rank)) {
            for call in group.calls.collectives.iter_mut().chain(&mut group.calls.transfers) {
                if call.outcome.is_pending() {
                    call.outcome = Outcome::Outdated;
                }
            }
        }
    }

    /// The ranks with a send or a receive whose name has no member of the group as its peer. Those get no entry.
    pub fn ranks_with_unknown_peers(&self) -> impl Iterator<Item = Rank> {
        let lacks_peer = |call: &Call| peer(call, self.list.as_ref()).is_none();
        self.by_rank
            .iter()
            .filter(move |(_, group)| group.calls.transfers.iter().any(lacks_peer))
            .map(|(&rank, _)| rank)
    }

    pub fn add_entries(&self, comm: CommIndex, entries: &mut Vec<Entry<LocalTime>>) {
        for (&rank, group) in &self.by_rank {
            entries.extend(group.calls.collectives.iter().map(|call| entry(call, rank, None, comm)));
            for call in &group.calls.transfers {
                if let Some(peer) = peer(call, self.list.as_ref()) {
                    entries.push(entry(call, rank, Some(peer), comm));
                }
            }
        }
    }
}

fn peer(call: &Call, members: Option<&RankList>) -> Option<Rank> {
    global_rank(call.peer?.into(), members)
}

fn entry(call: &Call, rank: Rank, peer: Option<Rank>, comm: CommIndex) -> Entry<LocalTime> {
    let kind = Kind {
        series: Series { comm, pair: peer.map(|peer| Pair::of(call.op, rank.0, peer.0)), op: None },
        op: call.op,
        bytes: call.bytes,
        received_bytes: call.received_bytes,
        datatype: call.datatype,
        peer,
        called_from: call.called_from,
        duration: call.duration,
        has_started: call.outcome == Outcome::Started,
        number_is_guessed: call.number_is_guessed,
        ..Kind::default()
    };
    Entry {
        state: match call.outcome {
            Outcome::Completed | Outcome::Retired => State::Done,
            Outcome::Failed | Outcome::Started | Outcome::Scheduled => State::Pending,
            Outcome::Outdated => State::Called,
        },
        call: call.time.map(|time| Interval::new(time, time)),
        shared: call.is_shared,
        thread: call.thread,
        ..Entry::new(rank, Some(call.seq), kind)
    }
}
