//! The places at which an operation spends time, and how long that usually takes at the places like each.

use crate::analysis::figures::Sample;
use crate::analysis::rules::Rules;
use crate::model::{CommId, Job, Nanos, Op, Rank};
use rustc_hash::FxHashMap;

/// What happens between an event and the one that it waited for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Stage {
    /// The rank has yet to arrive.
    Arrival,
    /// In the kernel, outside its waits and copies.
    Kernel,
    Copy,
    /// A wait for data or room that was there already.
    Poll,
    /// From a peer's copy until the kernel sees it, with no recorded transfer between them.
    Signal,
    /// From the end of a network transfer until the kernel sees it.
    Delivery,
    /// From when there is room to send until the kernel sees it.
    Room,
    /// A wait for a peer that the probes don't name, such as a switch.
    UnnamedPeer,
    /// From when a transfer could be posted until it was.
    Proxy,
    Network,
    Unknown,
}

impl Stage {
    /// Whether its durations mean the same at all its sites.
    fn is_comparable(self) -> bool {
        !matches!(self, Stage::Arrival | Stage::UnnamedPeer | Stage::Unknown)
    }
}

/// Operations that run the same code.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Recipe {
    pub op: Op,
    pub ranks: Option<u32>,
    pub algorithm: Option<&'static str>,
    pub protocol: Option<&'static str>,
}

/// The peers on one side of a site.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Fan {
    pub peers: u8,
    /// Some are reached over the network.
    pub is_remote: bool,
}

/// Sites are compared only with those of the same shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub stage: Stage,
    /// The index of the operation's [`Recipe`].
    pub recipe: u32,
    pub primitive: Option<&'static str>,
    pub incoming: Fan,
    pub outgoing: Fan,
    /// It only finishes what another began: the rest of a copy that ran while its sender's did, or a post that comes
    /// right after another.
    pub is_follower: bool,
    /// Its size, in powers of the square root of two.
    pub magnitude: u8,
}

impl Shape {
    /// For a network transfer: whether it is timed until the sender sees its end, and not the receiver.
    pub fn is_at_sender(&self) -> bool {
        self.incoming.peers == 0
    }

    /// A follower takes anything from no time to that of the whole stage, so it is held against the whole stage.
    fn whole(self) -> Shape {
        Shape { is_follower: false, ..self }
    }

    /// The same for the whole copies of all primitives that reach the network alike.
    fn of_any_primitive(self) -> Shape {
        let outgoing = Fan { peers: 1, ..self.outgoing };
        Shape { primitive: None, incoming: Fan::default(), outgoing, ..self.whole() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Site {
    pub comm: CommId,
    /// For a network transfer it is the sender.
    pub rank: Rank,
    pub channel: Option<u32>,
    /// The rank that the data comes from, and the one that it goes to, where that is one rank.
    pub from: Option<Rank>,
    pub to: Option<Rank>,
    pub shape: Shape,
}

impl Site {
    pub fn with_stage(self, stage: Stage) -> Site {
        Site { shape: Shape { stage, ..self.shape }, ..self }
    }

    pub fn with_size(self, bytes: u32) -> Site {
        let magnitude = u64::from(bytes).pow(2).checked_ilog2().unwrap_or(0) as u8;
        Site { shape: Shape { magnitude, ..self.shape }, ..self }
    }

    /// The link that it times.
    pub fn link(&self) -> Option<Link> {
        match self.shape.stage {
            Stage::Network => Some(Link { from: self.rank, to: self.to? }),
            Stage::Signal => Some(Link { from: self.from?, to: self.rank }),
            _ => None,
        }
    }

    /// The rank that answers for its time.
    pub fn owner(&self) -> Rank {
        self.link().map_or(self.rank, |link| link.from)
    }

    /// How far its durations may be off, since they begin and end on different clocks. `of_operations` is the largest
    /// error of the operations that they are from.
    fn clock_error(&self, job: &Job, of_operations: Nanos) -> Nanos {
        let own = &job.ranks[&self.rank].info;
        let between = |peer: Option<Rank>| match peer.and_then(|peer| job.ranks.get(&peer)) {
            Some(peer) if peer.info.clock == own.clock => own.gpu_error + peer.info.gpu_error,
            _ => of_operations,
        };
        match self.shape.stage {
            Stage::Arrival => of_operations,
            Stage::Proxy | Stage::Delivery | Stage::Room => own.gpu_error,
            Stage::Network if !self.shape.is_at_sender() => between(self.to),
            Stage::Signal => between(self.from),
            Stage::Copy if self.shape.is_follower => between(self.from),
            _ => 0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Link {
    pub from: Rank,
    pub to: Rank,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SiteId(u32);

impl SiteId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The sites so far, with their durations.
#[derive(Default)]
pub struct Sites {
    all: Vec<Site>,
    ids: FxHashMap<Site, SiteId>,
    recipes: FxHashMap<Recipe, u32>,
    durations: Vec<Vec<Nanos>>,
    clock_errors: Vec<Nanos>,
}

/// A site, beside those like it.
pub struct TimedSite {
    pub site: Site,
    pub count: usize,
    pub median: Nanos,
    /// None if no other site is like it.
    pub usual: Option<Nanos>,
    /// No other rank has a site like it, so a fault of its rank would be in the usual time too.
    pub is_peerless: bool,
    pub clock_error: Nanos,
}

impl TimedSite {
    /// The part of one of its durations that a healthy job would not have spent. What the clocks' error may explain
    /// counts only if a fault `is_established` here by other evidence.
    pub fn excess(&self, nanos: Nanos, is_established: bool, rules: &Rules) -> Nanos {
        let least = if is_established { nanos } else { nanos - self.clock_error };
        let usual = if self.site.shape.stage.is_comparable() { self.usual.unwrap_or(self.median) } else { 0 };
        if least > usual.saturating_mul(rules.delay_ratio) { nanos - usual } else { 0 }
    }
}

impl Sites {
    pub fn recipe(&mut self, recipe: Recipe) -> u32 {
        let next = self.recipes.len() as u32;
        *self.recipes.entry(recipe).or_insert(next)
    }

    pub fn id(&mut self, site: Site) -> SiteId {
        *self.ids.entry(site).or_insert_with(|| {
            self.all.push(site);
            self.durations.push(Vec::new());
            self.clock_errors.push(0);
            SiteId(self.all.len() as u32 - 1)
        })
    }

    pub fn get(&self, id: SiteId) -> &Site {
        &self.all[id.index()]
    }

    pub fn add_duration(&mut self, id: SiteId, nanos: Nanos, clock_error: Nanos) {
        let known = &mut self.clock_errors[id.index()];
        *known = clock_error.max(*known);
        if self.get(id).shape.stage.is_comparable() {
            self.durations[id.index()].push(nanos);
        }
    }

    /// In the order of their ids.
    pub fn compare(self, job: &Job, rules: &Rules) -> Vec<TimedSite> {
        let mut timed = Vec::with_capacity(self.all.len());
        for ((site, mut durations), error) in self.all.into_iter().zip(self.durations).zip(self.clock_errors) {
            let count = durations.len();
            let median = if count == 0 { 0 } else { *durations.select_nth_unstable((count - 1) / 2).1 };
            let clock_error = site.clock_error(job, error);
            timed.push(TimedSite { site, count, median, usual: None, is_peerless: false, clock_error });
        }
        let norms = Norms::new(&timed, rules);
        for each in &mut timed {
            let norm = norms.of(each.site.shape, rules);
            each.usual = norm.usual;
            each.is_peerless = norm.is_of_one_rank;
        }
        timed
    }
}

/// What some sites have in common.
#[derive(Clone, Copy)]
struct Norm {
    usual: Option<Nanos>,
    is_of_one_rank: bool,
}

struct Norms {
    by_shape: FxHashMap<Shape, Norm>,
    /// By [`Shape::of_any_primitive`].
    of_copies: FxHashMap<Shape, Norm>,
}

impl Norms {
    fn new(sites: &[TimedSite], rules: &Rules) -> Norms {
        let timed = sites.iter().filter(|each| each.count > 0);
        let is_whole_copy = |each: &&TimedSite| each.site.shape.stage == Stage::Copy && !each.site.shape.is_follower;
        Norms {
            by_shape: norms_by(|shape| shape, timed.clone(), rules),
            of_copies: norms_by(Shape::of_any_primitive, timed.filter(is_whole_copy), rules),
        }
    }

    fn of(&self, shape: Shape, rules: &Rules) -> Norm {
        if !shape.stage.is_comparable() {
            return Norm { usual: None, is_of_one_rank: false };
        }
        let alike = self.by_shape.get(&shape.whole()).copied().unwrap_or(Norm { usual: None, is_of_one_rank: true });
        // With LL, the copies behind a slow rank all follow its own, so only that rank has whole copies of some primitives.
        let others = self.of_copies.get(&shape.of_any_primitive()).filter(|norm| !norm.is_of_one_rank);
        let Some(of_others) = others.and_then(|norm| norm.usual).filter(|_| alike.is_of_one_rank) else { return alike };
        let peers = Nanos::from(shape.incoming.peers.max(shape.outgoing.peers).max(1));
        let most = of_others.saturating_mul(rules.primitive_ratio * peers);
        Norm { usual: Some(alike.usual.map_or(most, |own| own.min(most))), is_of_one_rank: false }
    }
}

fn norms_by<'a>(
    key: fn(Shape) -> Shape,
    sites: impl Iterator<Item = &'a TimedSite>,
    rules: &Rules,
) -> FxHashMap<Shape, Norm> {
    let mut by_key: FxHashMap<Shape, Vec<&TimedSite>> = FxHashMap::default();
    for each in sites {
        by_key.entry(key(each.site.shape)).or_default().push(each);
    }
    by_key.into_iter().map(|(key, alike)| (key, norm(alike, rules))).collect()
}

fn norm(mut alike: Vec<&TimedSite>, rules: &Rules) -> Norm {
    let is_of_one_rank = |sites: &[&TimedSite]| sites.iter().all(|each| each.site.owner() == sites[0].site.owner());
    let well_timed = Vec::from_iter(alike.iter().copied().filter(|each| each.count >= rules.site_durations));
    if !is_of_one_rank(&well_timed) {
        alike = well_timed;
    }
    let medians = Sample::from_iter(alike.iter().map(|each| each.median));
    let usual = medians.percentile(rules.usual_site_percentile).filter(|_| medians.count() > 1);
    Norm { usual, is_of_one_rank: is_of_one_rank(&alike) }
}
