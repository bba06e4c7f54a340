//! Changes that the report tries by itself, and those that a user asks about.

use super::excess::Excess;
use super::period::{Period, mean};
use super::problems::{Gain, Route};
use super::routes::Routes;
use super::stage_work::StageWork;
use crate::analysis::figures::{micros, rounded};
use crate::analysis::intervals::Cover;
use crate::analysis::table::{RankList, table};
use crate::graph::{Change, Length, Level, NodeId, Standing};
use crate::model::{Interval, Job, Nanos, Rank, rank_list};
use std::collections::{BTreeMap, BTreeSet};

table! {
    /// Each row is a change whose effect was predicted by replaying the job. The largest gain comes first.
    #[table(key = "what_if", title = "What a fix would gain")]
    pub struct WhatIfRow {
        /// What was made as fast as its peers, in the syntax of `what-if --fix`, or else the kind of finding that was
        /// fixed.
        pub change: String,
        /// The ranks that the change applies to. Empty if it applies to all ranks.
        pub ranks: RankList,
        /// The predicted mean step time with the change.
        pub step_us: f64,
        /// The share of the step time that the change saves.
        pub gain_pct: Option<f64>,
    }
}

impl WhatIfRow {
    pub fn new(change: String, ranks: &BTreeSet<Rank>, gain: Gain) -> WhatIfRow {
        let gain_pct = rounded(gain.percent());
        WhatIfRow { change, ranks: RankList::of(ranks), step_us: micros(gain.after.round() as Nanos), gain_pct }
    }
}

/// A change with its name, and the ranks that it touches.
#[derive(Clone)]
pub struct Trial {
    pub name: String,
    pub ranks: BTreeSet<Rank>,
    pub change: Change,
}

/// Why a question has no answer.
#[derive(Debug, PartialEq)]
pub enum Refusal {
    /// `what` is such as `rank` or `host`.
    NoSuch {
        what: &'static str,
        name: String,
        choices: Vec<String>,
    },
    BadFix(String),
    BadScale(String),
    NoTimes,
    /// The replay is off by this share of the step.
    BadReplay(f64),
}

pub struct Changes<'a> {
    pub job: &'a Job,
    pub period: &'a Period<'a>,
    pub excess: &'a Excess,
    pub stages: StageWork<'a>,
    pub routes: Routes<'a>,
}

impl<'a> Changes<'a> {
    pub fn new(job: &'a Job, period: &'a Period, excess: &'a Excess) -> Changes<'a> {
        let stages = StageWork::of_healthy(period, excess);
        Changes { job, period, excess, stages, routes: Routes::new(job, period) }
    }

    /// Ranks get the work of their peers. Those that are a whole stage are made alike, and then like the other stages.
    fn fix_ranks(&self, name: String, ranks: &[usize]) -> Trial {
        let graph = self.period.graph;
        let mut change = graph.no_change();
        for &rank in ranks {
            change.ranks[rank].level = Level::Usual;
        }
        for (stage, members) in self.excess.stages.iter().enumerate() {
            if members.iter().all(|&rank| change.ranks[rank].level != Level::Own) && graph.stages.len() > 1 {
                for &rank in members {
                    change.ranks[rank].level = Level::Median;
                }
                self.stages.fix(stage, &mut change);
            }
        }
        Trial { name, ranks: ranks.iter().map(|&rank| graph.ranks[rank].rank).collect(), change }
    }

    /// The stage's ranks keep their differences.
    fn fix_stage(&self, name: String, stage: usize) -> Trial {
        let graph = self.period.graph;
        let mut change = graph.no_change();
        self.stages.fix(stage, &mut change);
        Trial { name, ranks: self.excess.stages[stage].iter().map(|&rank| graph.ranks[rank].rank).collect(), change }
    }

    fn fix_route(&self, route: Route) -> Trial {
        let mut change = self.period.graph.no_change();
        self.routes.fix(route, &mut change);
        Trial { name: self.routes.name(route), ranks: self.routes.ranks(route), change }
    }

    /// All ranks, stages and routes are alike. With `Level::Mean` the job's work stays the same, and is spread evenly.
    pub fn ideal(&self, level: Level) -> Trial {
        let mut change = self.period.graph.no_change();
        for rank in &mut change.ranks {
            rank.level = level;
        }
        match level {
            Level::Mean => StageWork::new(self.period, |place| place.mean).balance(&mut change),
            _ => self.stages.balance(&mut change),
        }
        self.routes.even_out(&mut change);
        Trial { name: "all".to_owned(), ranks: BTreeSet::new(), change }
    }

    fn hosts(&self) -> BTreeMap<&str, Vec<usize>> {
        let mut hosts: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
        for (index, rank) in self.period.graph.ranks.iter().enumerate() {
            if let Some(host) = &self.job.ranks[&rank.rank].info.host {
                hosts.entry(host).or_default().push(index);
            }
        }
        hosts
    }

    /// The rank, host, stage, communicator and link that differ most from their peers.
    pub fn most_promising(&self) -> Vec<Trial> {
        let graph = self.period.graph;
        let mut trials = Vec::new();
        let excess = Vec::from_iter((0..graph.ranks.len()).map(|rank| mean(self.excess.series(rank))));
        let with_peers = self.excess.stages.iter().filter(|ranks| ranks.len() > 1).flatten();
        if let Some(&rank) = with_peers.max_by(|&&a, &&b| excess[a].total_cmp(&excess[b])) {
            trials.push(self.fix_ranks(format!("rank={}", graph.ranks[rank].rank), &[rank]));
        }
        let hosts = self.hosts();
        let of_host = |ranks: &[usize]| mean(ranks.iter().map(|&rank| excess[rank]));
        let shared = hosts.iter().filter(|(_, ranks)| ranks.len() > 1 && hosts.len() > 1);
        if let Some((host, ranks)) = shared.max_by(|a, b| of_host(a.1).total_cmp(&of_host(b.1))) {
            trials.push(self.fix_ranks(format!("host={host}"), ranks));
        }
        if let Some(&stage) = self.stages.slowest_first().first() {
            let name = format!("stage={}", graph.stages[stage].unwrap_or(0));
            trials.push(self.fix_stage(name, stage));
        }
        let routes = self.routes.slowest_first();
        let comm = routes.iter().find(|route| matches!(route, Route::Comm(_)));
        let link = routes.iter().find(|route| matches!(route, Route::Link(..)));
        trials.extend(comm.into_iter().chain(link).map(|&route| self.fix_route(route)));
        trials
    }

    /// `fix` is such as `rank=2`. `ideal` is the level for `all`.
    pub fn fix(&self, fix: &str, ideal: Level) -> Result<Trial, Refusal> {
        let graph = self.period.graph;
        if fix.trim().eq_ignore_ascii_case("all") {
            return Ok(self.ideal(ideal));
        }
        let (key, value) = fix.split_once('=').ok_or_else(|| Refusal::BadFix(fix.to_owned()))?;
        let key = key.trim().to_lowercase();
        let value = value.trim();
        let name = format!("{key}={value}");
        let no_such = |what, choices: Vec<String>| Refusal::NoSuch { what, name: value.to_owned(), choices };
        match key.as_str() {
            "rank" => match self.ranks_named(value) {
                Some(ranks) => Ok(self.fix_ranks(name, &ranks)),
                None => Err(no_such("rank", vec![rank_list(graph.ranks.iter().map(|rank| rank.rank))])),
            },
            "host" => match self.hosts().get(value) {
                Some(ranks) => Ok(self.fix_ranks(name, ranks)),
                None => Err(no_such("host", self.hosts().into_keys().map(str::to_owned).collect())),
            },
            "stage" => match graph.stages.iter().position(|stage| stage.is_some() && *stage == value.parse().ok()) {
                Some(stage) => Ok(self.fix_stage(name, stage)),
                None => Err(no_such("stage", graph.stages.iter().flatten().map(u64::to_string).collect())),
            },
            "comm" => self.fix_comm(value).ok_or_else(|| no_such("communicator", self.comm_names().collect())),
            "link" => self.fix_link(value).ok_or_else(|| no_such("link", self.link_names())),
            _ => Err(Refusal::BadFix(fix.to_owned())),
        }
    }

    /// The text is such as `2` or `0-3,7`.
    fn ranks_named(&self, text: &str) -> Option<Vec<usize>> {
        let index = |number: &str| self.period.graph.index_of(Rank(number.trim().parse().ok()?));
        let mut ranks = Vec::new();
        for run in text.split(',') {
            let (first, last) = run.split_once('-').unwrap_or((run, run));
            ranks.extend(index(first)?..=index(last)?);
        }
        Some(ranks).filter(|ranks| !ranks.is_empty())
    }

    fn comm_names(&self) -> impl Iterator<Item = String> {
        let roles = BTreeSet::from_iter(self.job.comms.iter().filter_map(|comm| comm.role.clone()));
        roles.into_iter().chain(self.job.comms.iter().map(|comm| comm.name.clone()))
    }

    /// Whether each of the job's communicators has this name, role or description.
    fn comms_named(&self, name: &str) -> Vec<bool> {
        let names = self.job.comms.iter().map(|comm| [Some(&comm.name), comm.role.as_ref(), comm.description.as_ref()]);
        names.map(|names| names.into_iter().flatten().any(|own| own == name)).collect()
    }

    fn fix_comm(&self, name: &str) -> Option<Trial> {
        let mut trial =
            Trial { name: format!("comm={name}"), ranks: BTreeSet::new(), change: self.period.graph.no_change() };
        let is_named = self.comms_named(name);
        for (comm, _) in self.job.comms.iter().zip(&is_named).filter(|(_, is_named)| **is_named) {
            trial.ranks.extend(&comm.members);
        }
        let transfers =
            self.job.instances.iter().filter(|each| each.series.pair.is_some() && is_named[each.series.comm.0]);
        let ends = transfers
            .map(|transfer| &self.job.entries_of(transfer)[0])
            .filter_map(|entry| Some((entry.rank, entry.peer?)));
        let links = BTreeSet::from_iter(ends.map(|(own, peer)| Route::Link(own.min(peer), own.max(peer))));
        for route in self.routes.all() {
            if links.contains(&route) || matches!(route, Route::Comm(comm) if is_named[comm.0]) {
                self.routes.fix(route, &mut trial.change);
            }
        }
        is_named.contains(&true).then_some(trial)
    }

    fn fix_link(&self, text: &str) -> Option<Trial> {
        let (from, to) = text.split_once('-')?;
        let from = Rank(from.trim().parse().ok()?);
        let to = Rank(to.trim().parse().ok()?);
        self.routes
            .all()
            .find(|&route| route == Route::Link(from.min(to), from.max(to)))
            .map(|route| self.fix_route(route))
    }

    fn link_names(&self) -> Vec<String> {
        let name = |route| if let Route::Link(low, high) = route { Some(format!("{low}-{high}")) } else { None };
        self.routes.all().filter_map(name).collect()
    }

    /// `scale` is such as `all_reduce=0.5`. It names a kind of time, an operation, a communicator, a kernel or a span.
    pub fn scale(&self, scale: &str) -> Result<Trial, Refusal> {
        let bad = || Refusal::BadScale(scale.to_owned());
        let (name, factor) = scale.rsplit_once('=').ok_or_else(bad)?;
        let name = name.trim();
        let factor: f32 =
            factor.trim().parse().ok().filter(|factor| (0.0..=MOST_FACTOR).contains(factor)).ok_or_else(bad)?;
        let mut change = self.period.graph.no_change();
        match name {
            "compute" => change.ranks.iter_mut().for_each(|rank| rank.compute_factor = factor),
            "host" => change.ranks.iter_mut().for_each(|rank| rank.host_factor = factor),
            "transfer" => change.transfer_factors = vec![factor; self.period.graph.meetings.len()],
            _ if self.scale_transfers(name, factor, &mut change) || self.scale_work(name, factor, &mut change) => {}
            _ => return Err(Refusal::NoSuch { what: "name", name: name.to_owned(), choices: self.scalable_names() }),
        }
        Ok(Trial { name: format!("{name}={factor}"), ranks: BTreeSet::new(), change })
    }

    /// Returns whether any operation or communicator has that name.
    fn scale_transfers(&self, name: &str, factor: f32, change: &mut Change) -> bool {
        let graph = self.period.graph;
        let is_named = self.comms_named(name);
        let mut factors = vec![1.0; graph.meetings.len()];
        let mut is_found = false;
        for rank in &graph.ranks {
            for node in (0..rank.nodes.len()).filter(|&node| rank.nodes[node].is_operation()) {
                let op = graph.operation_of(self.job, rank, node);
                let is_that_op = op.name().eq_ignore_ascii_case(name) || op.is_p2p() && name == "send_recv";
                if is_that_op || is_named[rank.entry(node, self.job).series.comm.0] {
                    is_found = true;
                    for attendance in rank.attendances_of(node) {
                        factors[attendance.instance as usize] = factor;
                    }
                }
            }
        }
        if is_found {
            change.transfer_factors = factors;
        }
        is_found
    }

    /// Returns whether any span has that name, or any kernel has it within its name.
    fn scale_work(&self, name: &str, factor: f32, change: &mut Change) -> bool {
        let mut is_found = false;
        for (rank, own) in (0..).zip(&self.period.graph.ranks) {
            let data = &self.job.ranks[&own.rank];
            let spans = Vec::from_iter(data.user_spans.iter().filter(|span| span.name == name));
            let on_stream = spans.iter().any(|span| span.on_stream);
            let spans = spans.iter().filter(|span| span.on_stream == on_stream).map(|span| span.interval);
            let kernels = data.tasks.iter().filter(|task| !name.is_empty() && task.name.contains(name));
            let named = Cover::from_iter(spans.chain(kernels.map(|task| task.interval)));
            is_found |= !named.is_empty();
            for (index, node) in (0..).zip(&own.nodes).filter(|(_, node)| node.standing != Standing::Queued) {
                let nanos: Nanos = named.clip(Interval::new(node.ready(), node.start)).map(Interval::nanos).sum();
                if nanos > 0 {
                    change.added_work.insert(NodeId { rank, node: index }, nanos as Length * (factor - 1.0));
                }
            }
        }
        is_found
    }

    fn scalable_names(&self) -> Vec<String> {
        let graph = self.period.graph;
        let mut names = Vec::from(["compute", "host", "transfer"].map(str::to_owned));
        let mut operations = BTreeSet::new();
        let mut work: BTreeMap<&str, Nanos> = BTreeMap::new();
        for rank in self.excess.stages.iter().map(|ranks| &graph.ranks[ranks[0]]) {
            let nodes = (0..rank.nodes.len()).filter(|&node| rank.nodes[node].is_operation());
            operations.extend(nodes.map(|node| graph.operation_of(self.job, rank, node).name()));
            let data = &self.job.ranks[&rank.rank];
            let spans = data.user_spans.iter().map(|span| (span.name, span.interval));
            for (name, interval) in spans.chain(data.tasks.iter().map(|task| (&*task.name, task.interval))) {
                let sum = work.entry(name).or_default();
                *sum = sum.saturating_add(interval.nanos());
            }
        }
        names.extend(operations.into_iter().map(str::to_owned));
        let mut work = Vec::from_iter(work);
        work.sort_by_key(|&(_, nanos)| std::cmp::Reverse(nanos));
        names.extend(work.into_iter().map(|(name, _)| name.to_owned()));
        names.extend(self.comm_names());
        names
    }
}

/// A larger factor is a typing error.
const MOST_FACTOR: f32 = 1000.0;
