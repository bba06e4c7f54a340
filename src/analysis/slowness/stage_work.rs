//! Compares the work of a pipeline's stages.

use super::episode;
use super::excess::Excess;
use super::period::{Period, mean, median};
use super::problems::{Problem, SlowStage};
use super::suspect::Suspect;
use crate::analysis::rules::Rules;
use crate::graph::{Change, Length, Place};
use crate::model::{Job, Nanos, Rank};
use std::collections::BTreeSet;
use std::ops::Range;

/// Only so many of the slowest stages are tried.
const MOST_STAGES: usize = 3;
/// A stage's work is in doubt by these shares of its mean rank's excess: if that is shared out, and in any case. Late ranks
/// shift the others' work a little, and an expert's time isn't quite proportional to its tokens.
const DOUBT_OF_SHARED_OUT: f64 = 0.5;
const DOUBT_OF_EXCESS: f64 = 0.1;

pub struct StageWork<'a> {
    period: &'a Period<'a>,
    /// For each stage and each of the period's steps, in nanoseconds.
    work: Vec<Vec<f64>>,
    /// The part of it that ran beside operations, or that may be its late ranks' doing.
    estimated: Vec<Vec<f64>>,
}

impl<'a> StageWork<'a> {
    /// The work of each stage's healthy rank.
    pub fn of_healthy(period: &'a Period, excess: &Excess) -> StageWork<'a> {
        let mut stages = StageWork::new(period, |place| place.median);
        for (work, centre) in stages.work.iter_mut().flatten().zip(excess.centres.iter().flatten()) {
            *work += centre;
        }
        for (stage, estimated) in stages.estimated.iter_mut().enumerate() {
            for (position, estimated) in estimated.iter_mut().enumerate() {
                *estimated += DOUBT_OF_EXCESS * excess.mean_in(stage, position).max(0.0);
            }
        }
        stages
    }

    /// Gives a stage's healthy ranks their part of the work that went to others of them. The excess of the ranks that are
    /// `at_fault` is their own.
    pub fn share_out(&mut self, stage: usize, excess: &Excess, at_fault: &BTreeSet<Rank>) {
        let ranks = &self.period.graph.ranks;
        let sharing =
            Vec::from_iter(excess.stages[stage].iter().filter(|&&rank| !at_fault.contains(&ranks[rank].rank)));
        for (position, work) in self.work[stage].iter_mut().enumerate() {
            let share = mean(sharing.iter().map(|&&rank| f64::from(excess.by_rank[rank][position])));
            *work += share;
            self.estimated[stage][position] += DOUBT_OF_SHARED_OUT * share.max(0.0);
        }
    }

    /// `of_place` gives the work of a stage's typical rank.
    pub fn new(period: &'a Period, of_place: fn(&Place) -> Length) -> StageWork<'a> {
        let graph = period.graph;
        let mut work = vec![vec![0.0; period.steps.len()]; graph.stages.len()];
        let mut estimated = work.clone();
        for place in &graph.places {
            if let Some(position) = period.position(place.step) {
                let stage = graph.ranks[place.example.rank as usize].stage;
                let seen = place.fresh_share * of_place(place);
                work[stage][position] += f64::from(seen + place.hidden);
                estimated[stage][position] += f64::from(if place.is_mostly_queued { seen } else { 0.0 } + place.hidden);
            }
        }
        StageWork { period, work, estimated }
    }

    fn all_steps(&self) -> Range<usize> {
        0..self.period.steps.len()
    }

    fn mean_in(&self, stage: usize, steps: &Range<usize>) -> f64 {
        mean(self.work[stage][steps.clone()].iter().copied())
    }

    /// The work of the median other stage.
    fn others_in(&self, stage: usize, steps: &Range<usize>) -> f64 {
        median((0..self.work.len()).filter(|&other| other != stage).map(|other| self.mean_in(other, steps)))
    }

    fn scale(&self, stage: usize, factor: f64, change: &mut Change) {
        let ranks = self.period.graph.ranks.iter().zip(&mut change.ranks);
        for (_, rank) in ranks.filter(|(rank, _)| rank.stage == stage && factor.is_finite()) {
            rank.compute_factor *= factor as f32;
            rank.host_factor *= factor as f32;
        }
    }

    /// Gives a stage the work of the median other stage.
    pub fn fix(&self, stage: usize, change: &mut Change) {
        if self.work.len() > 1 {
            self.scale(
                stage,
                self.others_in(stage, &self.all_steps()) / self.mean_in(stage, &self.all_steps()),
                change,
            );
        }
    }

    /// Spreads all the work evenly over the stages.
    pub fn balance(&self, change: &mut Change) {
        let of_stage = |stage| self.mean_in(stage, &self.all_steps());
        let even = mean((0..self.work.len()).map(of_stage));
        for stage in 0..self.work.len() {
            self.scale(stage, even / of_stage(stage), change);
        }
    }

    /// The stages that have a number, with the most work first.
    pub fn slowest_first(&self) -> Vec<usize> {
        let mut stages =
            Vec::from_iter((0..self.work.len()).filter(|&stage| self.period.graph.stages[stage].is_some()));
        stages.sort_by(|&a, &b| self.mean_in(b, &self.all_steps()).total_cmp(&self.mean_in(a, &self.all_steps())));
        stages
    }

    pub fn suspects(&self, job: &Job, rules: &Rules) -> Vec<Suspect> {
        self.slowest_first().into_iter().filter_map(|stage| self.suspect(job, stage, rules)).take(MOST_STAGES).collect()
    }

    fn suspect(&self, job: &Job, stage: usize, rules: &Rules) -> Option<Suspect> {
        let graph = self.period.graph;
        let ranks = graph.ranks.iter().filter(|rank| rank.stage == stage).map(|rank| rank.rank);
        let info = &job.ranks[&ranks.clone().next()?].info;
        let in_step = |step: usize| self.work[stage][step] - self.others_in(stage, &(step..step + 1));
        // Work that was only estimated is no evidence against a stage.
        let excess = Vec::from_iter(self.all_steps().map(|step| in_step(step) - self.estimated[stage][step]));
        // For normal noise, the median difference of two values is about one standard deviation.
        let noise = median(excess.windows(2).map(|pair| (pair[1] - pair[0]).abs()));
        let least = (rules.stage_excess.of(info) * self.others_in(stage, &self.all_steps()))
            .max(rules.ignored_lapse.of(info) as f64);
        let steps = match episode::find(&excess, noise, least, rules) {
            Some(episode) => episode.steps,
            // A step has many microbatches, so a stage that is much slower shows in a single one.
            None if excess.len() < rules.least_steps => {
                let margin = rules.evident_stage_excess * self.others_in(stage, &self.all_steps());
                excess.iter().all(|&nanos| nanos > margin.max(least)).then(|| self.all_steps())?
            }
            None => return None,
        };

        let work = self.mean_in(stage, &steps);
        let usual = self.others_in(stage, &steps);
        if usual <= 0.0 {
            return None;
        }
        let mut fix = graph.no_change();
        self.scale(stage, usual / work, &mut fix);
        let mut balanced = graph.no_change();
        self.balance(&mut balanced);
        let number = graph.stages[stage]?;
        let problem = Problem::SlowStage(SlowStage {
            number,
            ranks: ranks.collect(),
            work: work as Nanos,
            usual: usual as Nanos,
            rebalanced: (steps == self.all_steps()).then(|| self.period.gain(&balanced)),
        });
        Some(Suspect { problem, name: format!("stage={number}"), fix, steps, least_gain: rules.least_gain.of(info) })
    }
}
