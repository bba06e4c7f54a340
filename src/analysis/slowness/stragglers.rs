//! Puts late ranks together into suspects: a whole host, several ranks that are equally late, or one rank.

use super::causes::{Examiner, Parts};
use super::excess::Excess;
use super::late::LateRank;
use super::period::{mean, median};
use super::problems::{Late, LateCause, Problem};
use super::suspect::Suspect;
use crate::model::{Nanos, rank_list};
use std::collections::{BTreeMap, BTreeSet};
use std::mem::discriminant;

/// The cause of a group is that of so many of its ranks.
const EXAMINED_RANKS: usize = 8;
/// Only so many of the latest groups are tried. Each takes two replays.
const MOST_GROUPS: usize = 6;

struct Group {
    ranks: Vec<LateRank>,
    is_host: bool,
}

impl Group {
    fn excess(&self) -> f64 {
        median(self.ranks.iter().map(|late| late.excess))
    }

    fn steps(&self) -> std::ops::Range<usize> {
        let start = median(self.ranks.iter().map(|late| late.steps.start as f64)) as usize;
        start..median(self.ranks.iter().map(|late| late.steps.end as f64)) as usize
    }

    fn late_steps(&self) -> usize {
        median(self.ranks.iter().map(|late| late.late_steps as f64)) as usize
    }

    fn parts(&self, examiner: &Examiner) -> Parts {
        let mut parts = Parts::default();
        for late in self.ranks.iter().take(EXAMINED_RANKS) {
            examiner.add(late.rank, &late.steps, &mut parts);
        }
        parts
    }
}

pub fn suspects(late: &[LateRank], examiner: &Examiner) -> Vec<Suspect> {
    let mut groups = by_host(late, examiner);
    groups.sort_by(|a, b| b.excess().total_cmp(&a.excess()));
    let mut merged: Vec<(Group, LateCause)> = Vec::new();
    for group in groups {
        let cause = group.parts(examiner).cause();
        // Fixing one of several ranks that are equally late gains nothing, so they are one finding.
        let is_alike = |(known, known_cause): &&mut (Group, LateCause)| {
            group.ranks[0].excess >= examiner.rules.equally_late * known.ranks[0].excess
                && (known.is_host, known.steps()) == (group.is_host, group.steps())
                && discriminant(known_cause) == discriminant(&cause)
        };
        if let Some((known, _)) = merged.iter_mut().find(is_alike) {
            known.ranks.extend(group.ranks);
        } else if merged.len() < MOST_GROUPS {
            merged.push((group, cause));
        } else {
            break;
        }
    }
    merged.into_iter().map(|(group, cause)| suspect(&group, cause, examiner)).collect()
}

/// The stages in which some rank is given more work. Others there get less, so that the healthy ones may seem late. Those
/// are taken out of `late`, unless their hosts are late, which moved work doesn't explain.
pub fn allow_for_moved_work(late: &mut Vec<LateRank>, excess: &Excess, examiner: &Examiner) -> BTreeSet<usize> {
    let stage_of = |late: &LateRank| examiner.period.graph.ranks[late.rank].stage;
    let mut latest = late.clone();
    latest.sort_by(|a, b| b.excess.total_cmp(&a.excess));
    latest.truncate(EXAMINED_RANKS);
    let cause_of = |late: &LateRank| Group { ranks: vec![late.clone()], is_host: false }.parts(examiner).cause();
    let has_more_work = |late: &LateRank| matches!(cause_of(late), LateCause::MoreWork { .. });
    let mut even_shares: BTreeMap<usize, Vec<f64>> = BTreeMap::new();
    for stage in latest.iter().filter(|late| has_more_work(late)).map(stage_of) {
        even_shares.insert(stage, (0..examiner.period.steps.len()).map(|step| excess.mean_in(stage, step)).collect());
    }
    late.retain(|late| {
        let Some(even) = even_shares.get(&stage_of(late)) else { return true };
        late.excess > examiner.rules.later_than_even * median(even[late.steps.clone()].iter().copied())
            || cause_of(late) == LateCause::LateHost
    });
    even_shares.into_keys().collect()
}

/// A host is slow if nearly all of its ranks are about as late. A rank that is much later still has a fault of its own.
fn by_host(late: &[LateRank], examiner: &Examiner) -> Vec<Group> {
    let Examiner { job, period, rules, .. } = examiner;
    let host_of = |rank: usize| job.ranks[&period.graph.ranks[rank].rank].info.host.as_deref();
    let mut on_host: BTreeMap<Option<&str>, Vec<usize>> = BTreeMap::new();
    for rank in 0..period.graph.ranks.len() {
        on_host.entry(host_of(rank)).or_default().push(rank);
    }
    let mut late_on_host: BTreeMap<Option<&str>, Vec<LateRank>> = BTreeMap::new();
    for each in late {
        late_on_host.entry(host_of(each.rank)).or_default().push(each.clone());
    }

    let mut groups = Vec::new();
    for (host, mut alone) in late_on_host {
        let all = &on_host[&host];
        // Without peers elsewhere, nothing shows that a host is slow.
        if host.is_some()
            && on_host.len() > 1
            && all.len() > 1
            && alone.len() as f64 >= rules.late_on_host * all.len() as f64
        {
            let mut whole = Group { ranks: alone, is_host: true };
            let template =
                LateRank { rank: 0, steps: whole.steps(), late_steps: whole.late_steps(), excess: whole.excess() };
            alone =
                whole.ranks.into_iter().filter(|late| late.excess > rules.later_than_host * template.excess).collect();
            whole.ranks = all.iter().map(|&rank| LateRank { rank, ..template.clone() }).collect();
            groups.push(whole);
        }
        groups.extend(alone.into_iter().map(|late| Group { ranks: vec![late], is_host: false }));
    }
    groups
}

fn suspect(group: &Group, cause: LateCause, examiner: &Examiner) -> Suspect {
    let Examiner { job, period, rules, .. } = examiner;
    let graph = period.graph;
    let mut fix = graph.no_change();
    for late in &group.ranks {
        fix.ranks[late.rank].level = cause.level_once_fixed();
        if matches!(cause, LateCause::MoreWork { .. }) {
            examiner.loads.even_out(job, graph, late.rank, &mut fix);
        }
    }
    let parts = group.parts(examiner);
    let examined_steps = group.ranks.iter().take(EXAMINED_RANKS).map(|late| late.steps.len()).sum::<usize>();
    let late = Late {
        ranks: group.ranks.iter().map(|late| graph.ranks[late.rank].rank).collect(),
        is_host: group.is_host,
        cause,
        may_be_sent_more: parts.may_be_sent_more(),
        excess: mean(group.ranks.iter().map(|late| late.excess)) as Nanos,
        usual: (parts.usual / examined_steps as f64) as Nanos,
        late_steps: group.late_steps(),
        steps: period.steps.len(),
        before: parts.main_operation(),
    };
    let infos = Vec::from_iter(late.ranks.iter().map(|rank| &job.ranks[rank].info));
    let name = match &infos[0].host {
        Some(host) if group.is_host && infos.iter().all(|info| info.host == infos[0].host) => format!("host={host}"),
        _ => format!("rank={}", rank_list(late.ranks.iter().copied()).replace(", ", ",")),
    };
    Suspect { least_gain: rules.least_gain.of(infos[0]), problem: Problem::Late(late), name, fix, steps: group.steps() }
}
