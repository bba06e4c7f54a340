//! Says where the check for hangs could not run, or could not decide.

use super::found::{BlindSpot, Hang};
use super::roots::Roots;
use super::search::{Wait, WaitLength, shows_last_state};
use super::setup;
use crate::analysis::rules::Rules;
use crate::model::{Job, Rank};
use std::collections::BTreeSet;

pub fn find(job: &Job, waits: &[Wait], roots: &Roots, rules: &Rules) -> Vec<BlindSpot> {
    let making = setup::wait(job);
    let can_show_hangs = job.comms.iter().any(|comm| comm.shows.pending_operations);
    if making.is_none() && job.instances.is_empty() && (can_show_hangs || job.comms.is_empty()) {
        return vec![BlindSpot::NoCalls];
    }
    if making.is_none() && !can_show_hangs {
        let rules_hangs_out = job.comms.iter().any(|comm| comm.shows.waits_for_device);
        return if rules_hangs_out { Vec::new() } else { vec![BlindSpot::OnlyFinishedOperations] };
    }
    let making = making.filter(|hang| roots.setup.is_none() && hang.waited >= Some(rules.hang_wait));
    let long = waits.iter().filter(|wait| wait.length == WaitLength::Long);
    let connecting = together(long.clone().filter(|wait| wait.is_connecting).map(|wait| &wait.hang).chain(&making));
    let short = together(long.filter(|wait| !wait.is_connecting).map(|wait| &wait.hang));
    let unchecked = [
        connecting.waited.map(|waited| BlindSpot::Connecting { ranks: connecting.waiting, waited }),
        short.waited.map(|waited| BlindSpot::ShortWait { ranks: short.waiting, waited }),
        (!roots.in_flight.is_empty()).then(|| BlindSpot::InFlight { ranks: roots.in_flight.clone() }),
        missing_ranks(job),
        paused_ranks(job),
    ];
    unchecked.into_iter().flatten().collect()
}

/// All the waiting ranks of some waits, and the longest wait.
fn together<'a>(hangs: impl Iterator<Item = &'a Hang>) -> Hang {
    let mut all = Hang::default();
    for hang in hangs {
        all.waiting.extend(&hang.waiting);
        all.waited = all.waited.max(hang.waited);
    }
    all
}

fn missing_ranks(job: &Job) -> Option<BlindSpot> {
    let mut named = BTreeSet::new();
    let mut count = 0;
    for comm in job.comms.iter().filter(|comm| comm.shows.pending_operations) {
        named.extend(comm.members.iter().filter(|&&rank| !shows_last_state(job, comm, rank)));
        count = count.max((comm.size.unwrap_or(0) as usize).saturating_sub(comm.members_in_input));
    }
    let count = count.max(named.len());
    (count > 0).then_some(BlindSpot::RanksMissing { count, named })
}

fn paused_ranks(job: &Job) -> Option<BlindSpot> {
    let members = job.comms.iter().filter(|comm| comm.shows.lifetimes).flat_map(|comm| &comm.members);
    let is_paused = |rank: &Rank| job.ranks.get(rank).is_some_and(|data| data.info.last_alive.is_none());
    let ranks = BTreeSet::from_iter(members.copied().filter(is_paused));
    (!ranks.is_empty()).then_some(BlindSpot::Paused { ranks })
}
