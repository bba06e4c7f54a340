//! Charges each wait to its origin.
//!
//! An event's delay is the excess of all the stages that lead up to it. A wait owes to others the delay of its end, less
//! the delay that its rank had already when it began. The rest of the wait is the usual latency of its peer.

use super::culprits::Lineup;
use super::events::{EventId, Events, Wait};
use super::identity::Identities;
use super::rows::{OriginRow, WaitRow};
use super::sites::{Site, Stage, TimedSite};
use crate::analysis::diagnosis::Chain;
use crate::analysis::figures::{micros, percent};
use crate::analysis::rules::Rules;
use crate::model::{DetailedOperation, Nanos, Rank, WaitTotal, Waiter};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// A wait is followed through so many delays, which bounds the work. What is left then is unknown.
const MOST_DELAYS: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Origin {
    culprit: Option<usize>,
    cause: &'static str,
    rank: Option<Rank>,
    peer: Option<Rank>,
    channel: Option<u32>,
}

impl Origin {
    const UNKNOWN: Origin = Origin { culprit: None, cause: "unknown", rank: None, peer: None, channel: None };
    const USUAL: Origin = Origin { cause: "usual latency", ..Origin::UNKNOWN };
    const ARRIVAL: Origin = Origin { cause: "arrival", ..Origin::UNKNOWN };

    fn of(site: &Site, culprit: Option<usize>, lineup: &Lineup) -> Origin {
        if let Some(fault) = culprit.map(|number| lineup.culprits[number].fault) {
            let peer = fault.link().map(|link| link.to);
            let channel = fault.channel().map(|channel| channel.number);
            return Origin { culprit, cause: fault.cause(), rank: fault.rank(), peer, channel };
        }
        let cause = match site.shape.stage {
            Stage::Unknown | Stage::UnnamedPeer => return Origin::UNKNOWN,
            Stage::Arrival => Origin::ARRIVAL.cause,
            Stage::Kernel | Stage::Copy | Stage::Poll | Stage::Room | Stage::Delivery => "kernel",
            Stage::Proxy => "proxy",
            Stage::Network | Stage::Signal => "link",
        };
        Origin { cause, rank: Some(site.owner()), peer: site.link().map(|link| link.to), ..Origin::UNKNOWN }
    }
}

/// Where a charge goes: the index of an origin, and the rank whose column of the matrix gets it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Payer {
    origin: usize,
    rank: Option<Rank>,
}

struct Account<'a> {
    origin: Origin,
    nanos: Nanos,
    longest: Option<Charge<'a>>,
}

#[derive(Clone, Copy)]
struct Charge<'a> {
    operation: &'a DetailedOperation,
    site: &'a Site,
    peer: Option<Rank>,
    is_for_room: bool,
    nanos: Nanos,
}

#[derive(Clone, Copy, Default)]
struct Direct {
    total: WaitTotal,
    for_room: Nanos,
    passed_on: Nanos,
}

#[derive(Clone, Copy, Default)]
struct Delay {
    excess: Nanos,
    /// With that of all events before it.
    total: Nanos,
    /// The latest event with an excess, up to this one.
    latest: Option<EventId>,
}

pub struct Ledger<'a> {
    sites: &'a [TimedSite],
    /// For each site.
    payers: Vec<Payer>,
    accounts: Vec<Account<'a>>,
    direct: FxHashMap<Waiter, Direct>,
    charged: FxHashMap<(Rank, Payer), Nanos>,
}

const UNKNOWN_PAYER: Payer = Payer { origin: 0, rank: None };
const USUAL_ACCOUNT: usize = 1;

fn add(sum: &mut Nanos, more: Nanos) {
    *sum = sum.saturating_add(more);
}

impl<'a> Ledger<'a> {
    pub fn new(sites: &'a [TimedSite], lineup: &Lineup) -> Ledger<'a> {
        let mut origins = vec![Origin::UNKNOWN, Origin::USUAL];
        let mut indices: FxHashMap<Origin, usize> = origins.iter().copied().zip(0..).collect();
        let mut payers = Vec::with_capacity(sites.len());
        for (timed, &culprit) in sites.iter().zip(&lineup.explanations) {
            let origin = Origin::of(&timed.site, culprit, lineup);
            let index = *indices.entry(origin).or_insert_with(|| {
                origins.push(origin);
                origins.len() - 1
            });
            payers.push(Payer { origin: index, rank: origin.rank.or(culprit.map(|_| timed.site.owner())) });
        }
        let accounts = origins.into_iter().map(|origin| Account { origin, nanos: 0, longest: None }).collect();
        Ledger { sites, payers, accounts, direct: FxHashMap::default(), charged: FxHashMap::default() }
    }

    pub fn add_lone_waits(&mut self, waits: &BTreeMap<Waiter, WaitTotal>) {
        for (&waiter, &total) in waits {
            self.direct.entry(waiter).or_default().total = total;
            add(self.charged.entry((waiter.rank, UNKNOWN_PAYER)).or_default(), total.nanos);
            add(&mut self.accounts[UNKNOWN_PAYER.origin].nanos, total.nanos);
        }
    }

    pub fn add_operation(&mut self, operation: &'a DetailedOperation, events: &Events, rules: &Rules) {
        let mut delays = vec![Delay::default(); events.all.len()];
        for id in events.in_causal_order() {
            let event = &events[id];
            let before = event.after.map_or(Delay::default(), |after| delays[after.index()]);
            let has_culprit = self.accounts[self.payers[event.site.index()].origin].origin.culprit.is_some();
            let excess = self.sites[event.site.index()].excess(events.duration(event), has_culprit, rules);
            let latest = if excess > 0 { Some(id) } else { before.latest };
            delays[id.index()] = Delay { excess, total: before.total.saturating_add(excess), latest };
        }
        for wait in &events.waits {
            self.add_wait(operation, events, &delays, wait);
        }
    }

    fn add_wait(&mut self, operation: &'a DetailedOperation, events: &Events, delays: &[Delay], wait: &Wait) {
        let site = &self.sites[events[wait.end].site.index()].site;
        let charge = |nanos| Charge { operation, site, peer: wait.peer, is_for_room: wait.is_for_room, nanos };
        let nanos = wait.nanos;
        let mut owed = (delays[wait.end.index()].total - delays[wait.start.index()].total).clamp(0, nanos);
        let is_blind = matches!(site.shape.stage, Stage::Unknown | Stage::UnnamedPeer) || wait.peer.is_none();
        let usual_payer = if is_blind { UNKNOWN_PAYER } else { Payer { origin: USUAL_ACCOUNT, rank: wait.peer } };
        self.charge(usual_payer, charge(nanos - owed));

        let mut passed_on = 0;
        let mut next = delays[wait.end.index()].latest;
        for _ in 0..MOST_DELAYS {
            let Some(id) = next.filter(|_| owed > 0) else { break };
            let part = delays[id.index()].excess.min(owed);
            let payer = self.payers[events[id].site.index()];
            self.charge(payer, charge(part));
            passed_on += if payer.rank.is_some() && payer.rank != wait.peer { part } else { 0 };
            owed -= part;
            next = events[id].after.and_then(|after| delays[after.index()].latest);
        }
        self.charge(UNKNOWN_PAYER, charge(owed));

        let direct = self.direct.entry(Waiter { rank: site.rank, peer: wait.peer }).or_default();
        direct.total.count += 1;
        add(&mut direct.total.nanos, nanos);
        add(&mut direct.for_room, if wait.is_for_room { nanos } else { 0 });
        add(&mut direct.passed_on, passed_on);
    }

    fn charge(&mut self, payer: Payer, charge: Charge<'a>) {
        if charge.nanos == 0 {
            return;
        }
        add(self.charged.entry((charge.site.rank, payer)).or_default(), charge.nanos);
        let account = &mut self.accounts[payer.origin];
        add(&mut account.nanos, charge.nanos);
        if account.longest.is_none_or(|longest| charge.nanos > longest.nanos) {
            account.longest = Some(charge);
        }
    }

    fn total(&self) -> f64 {
        self.accounts.iter().map(|account| account.nanos as f64).sum()
    }

    pub fn unknown_share(&self) -> f64 {
        self.accounts[UNKNOWN_PAYER.origin].nanos as f64 / self.total().max(1.0)
    }

    /// Gives the culprits their shares and chains, and returns the chain of each rank that others waited for to arrive.
    pub fn settle(&self, lineup: &mut Lineup, identities: &Identities) -> BTreeMap<Rank, Chain> {
        let total = self.total().max(1.0);
        let mut of_arrivals = BTreeMap::new();
        for account in &self.accounts {
            let mut is_arrival = account.origin.cause == Origin::ARRIVAL.cause;
            if let Some(culprit) = account.origin.culprit.map(|number| &mut lineup.culprits[number]) {
                culprit.wait_share = account.nanos as f64 / total;
                culprit.chain = account.chain(identities);
                is_arrival = culprit.stage == Stage::Arrival;
            }
            if is_arrival {
                of_arrivals.extend(account.origin.rank.zip(account.chain(identities)));
            }
        }
        of_arrivals
    }

    pub fn matrix(&self) -> Vec<WaitRow> {
        let mut cells: BTreeMap<Waiter, BTreeMap<&'static str, Nanos>> = BTreeMap::new();
        for &waiter in self.direct.keys() {
            cells.entry(waiter).or_default();
        }
        for (&(rank, payer), &nanos) in &self.charged {
            let causes = cells.entry(Waiter { rank, peer: payer.rank }).or_default();
            add(causes.entry(self.accounts[payer.origin].origin.cause).or_default(), nanos);
        }
        let mut rows = Vec::new();
        for (waiter, causes) in cells {
            let direct = self.direct.get(&waiter).copied().unwrap_or_default();
            rows.push(WaitRow {
                rank: waiter.rank,
                peer: waiter.peer,
                waits: direct.total.count,
                wait_us: micros(direct.total.nanos),
                for_room_us: micros(direct.for_room),
                passed_on_us: micros(direct.passed_on),
                charged_us: micros(causes.values().copied().fold(0, Nanos::saturating_add)),
                cause: causes.iter().max_by_key(|&(_, nanos)| nanos).map(|(&cause, _)| cause),
            });
        }
        rows
    }

    pub fn origins(&self, identities: &Identities) -> Vec<OriginRow> {
        let total = self.total();
        let mut accounts =
            Vec::from_iter(self.accounts.iter().filter(|each| each.nanos > 0 || each.origin.culprit.is_some()));
        accounts.sort_by_key(|account| (Reverse(account.nanos), account.origin));
        let mut rows = Vec::new();
        for account in accounts {
            let Origin { culprit, cause, rank, peer, channel } = account.origin;
            let chain = account.chain(identities);
            rows.push(OriginRow {
                cause,
                slow: culprit.is_some(),
                rank,
                peer,
                channel,
                charged_us: micros(account.nanos),
                percent: percent(account.nanos as f64, total),
                longest_us: chain.as_ref().map(|chain| micros(chain.nanos)),
                waiter: chain.as_ref().map(|chain| chain.waiter),
                step: chain.as_ref().and_then(|chain| chain.operation.step),
                seq: chain.as_ref().map(|chain| chain.operation.seq),
                comm: chain.map(|chain| chain.operation.comm),
            });
        }
        rows
    }
}

impl Account<'_> {
    fn chain(&self, identities: &Identities) -> Option<Chain> {
        let Charge { operation, site, peer, is_for_room, nanos } = self.longest?;
        Some(Chain {
            operation: identities.of(operation),
            waiter: site.rank,
            peer,
            is_for_room,
            channel: site.channel,
            primitive: site.shape.primitive,
            nanos,
        })
    }
}
