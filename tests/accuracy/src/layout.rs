//! How a job is spread over its ranks, and how its framework trains.

use crate::random::Random;
use std::fmt;

pub const RANKS_PER_HOST: usize = 8;
/// With their weights. Most jobs are small, so that a thousand of them take minutes.
const RANK_COUNTS: [(usize, usize); 8] =
    [(8, 20), (16, 27), (32, 25), (64, 16), (128, 6), (256, 3), (512, 2), (1024, 1)];
/// A job with so many ranks gets the fewest steps, layers and microbatches.
const LARGE_RANKS: usize = 128;
/// An all-to-all has two calls for each peer, so a job has experts only if its ranks times its stages are so few.
const MOST_EXPERT_PASSES: usize = 256;

/// How the data-parallel ranks keep their weights equal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sharding {
    /// They all-reduce the gradients, as DDP does.
    Replicated,
    /// They reduce-scatter the gradients, and all-gather the weights after the optimizer's step.
    Optimizer,
    /// They all-gather each layer's weights one layer ahead in both passes, as FSDP does.
    Full,
}

/// What a communicator is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Tensor,
    Data,
    Pipeline,
    Expert,
    World,
}

impl Role {
    pub const ALL: [Role; 5] = [Role::Tensor, Role::Data, Role::Pipeline, Role::Expert, Role::World];

    pub fn name(self) -> &'static str {
        match self {
            Role::Tensor => "tp",
            Role::Data => "dp",
            Role::Pipeline => "pp",
            Role::Expert => "ep",
            Role::World => "world",
        }
    }
}

/// A rank's place in each dimension.
#[derive(Clone, Copy)]
pub struct Position {
    pub tp: usize,
    pub dp: usize,
    pub pp: usize,
    pub ep: usize,
}

#[derive(Clone, Debug)]
pub struct Layout {
    pub tp: usize,
    pub dp: usize,
    pub pp: usize,
    /// So many neighbouring ranks of a stage share its experts.
    pub ep: usize,
    /// Ranks are numbered by tp, pp and then dp. Megatron's default is tp, dp and then pp.
    pub dp_is_outermost: bool,
    pub sharding: Sharding,
    /// Each layer's gradients are reduced while the backward pass goes on.
    pub overlaps_gradients: bool,
    /// Tensor parallelism uses an all-gather and a reduce-scatter in place of each all-reduce.
    pub is_sequence_parallel: bool,
    /// Blocking collectives go on the compute stream, as in newer PyTorch, and not on their group's stream.
    pub uses_compute_stream: bool,
    /// The host also waits for its GPU after each pipeline transfer, and for the experts' token counts.
    pub synchronizes_often: bool,
    pub clips_gradients: bool,
    /// In each stage.
    pub layers: usize,
    pub microbatches: usize,
    pub steps: usize,
    pub checkpoint: Option<Checkpoint>,
}

#[derive(Clone, Copy, Debug)]
pub struct Checkpoint {
    /// It is written at the end of this step, between two barriers.
    pub step: usize,
    /// Otherwise rank 0 writes it alone.
    pub is_sharded: bool,
}

impl Layout {
    pub fn draw(random: &mut Random) -> Layout {
        let mut layout = Layout::draw_dimensions(random);
        let can_shard_fully = layout.pp == 1 && layout.ep == 1 && layout.dp > 1;
        layout.sharding = random.weighted(&[
            (Sharding::Replicated, 3),
            (Sharding::Optimizer, 2),
            (Sharding::Full, if can_shard_fully { 4 } else { 0 }),
        ]);
        layout.dp_is_outermost = layout.pp > 1 && layout.pp.is_power_of_two() && random.chance(0.25);
        layout.overlaps_gradients = layout.sharding == Sharding::Full || random.chance(0.7);
        layout.is_sequence_parallel = layout.tp > 1 && random.chance(0.3);
        layout.uses_compute_stream = random.chance(0.5);
        layout.synchronizes_often = (layout.pp > 1 || layout.ep > 1) && random.chance(0.3);
        layout.clips_gradients = layout.pp > 1 || random.chance(0.5);
        if layout.ranks() < LARGE_RANKS {
            layout.lengthen(random);
        }
        if random.chance(0.2) {
            let step = random.index(2..layout.steps - 1);
            layout.checkpoint = Some(Checkpoint { step, is_sharded: random.chance(0.5) });
        }
        layout
    }

    /// Every stage gets two ranks or more, so that each rank has a peer.
    fn draw_dimensions(random: &mut Random) -> Layout {
        let ranks = random.weighted(&RANK_COUNTS);
        let mut pp = random.weighted(&[(1, 10), (2, 2), (4, 6), (8, 2)]).min(ranks / 2);
        let stage_size = ranks / pp;
        if pp == 4 && stage_size >= RANKS_PER_HOST && random.chance(0.2) {
            pp = 3;
        }
        let tp = random.weighted(&[(1, 4), (2, 2), (4, 2), (8, 2)]).min(stage_size);
        let may_have_experts = stage_size >= 4 && ranks * pp <= MOST_EXPERT_PASSES;
        let ep = if may_have_experts { random.weighted(&[(1, 7), (4, 2), (8, 1)]).min(stage_size) } else { 1 };
        Layout { ep, ..Layout::plain(tp, stage_size / tp, pp) }
    }

    /// The shortest job with these dimensions.
    pub fn plain(tp: usize, dp: usize, pp: usize) -> Layout {
        Layout {
            tp,
            dp,
            pp,
            ep: 1,
            dp_is_outermost: false,
            sharding: Sharding::Replicated,
            overlaps_gradients: false,
            is_sequence_parallel: false,
            uses_compute_stream: false,
            synchronizes_often: false,
            clips_gradients: true,
            layers: if pp == 1 { 2 } else { 1 },
            microbatches: pp,
            steps: 8,
            checkpoint: None,
        }
    }

    fn lengthen(&mut self, random: &mut Random) {
        // All-to-alls make a job with experts large enough as it is.
        if self.ep > 1 {
            self.steps += random.index(0..5);
            return;
        }
        self.steps += random.index(0..13);
        self.layers += random.index(0..if self.pp == 1 { 5 } else { 2 });
        if self.sharding != Sharding::Full {
            self.microbatches += random.index(0..self.pp + 1);
        }
    }

    pub fn ranks(&self) -> usize {
        self.tp * self.dp * self.pp
    }

    pub fn position(&self, rank: usize) -> Position {
        let tp = rank % self.tp;
        let outer = rank / self.tp;
        let dp = if self.dp_is_outermost { outer / self.pp } else { outer % self.dp };
        let pp = if self.dp_is_outermost { outer % self.pp } else { outer / self.dp };
        Position { tp, dp, pp, ep: (dp * self.tp + tp) % self.ep }
    }

    pub fn stage_ranks(&self, stage: usize) -> Vec<usize> {
        (0..self.ranks()).filter(|&rank| self.position(rank).pp == stage).collect()
    }

    /// The members of each communicator with this role, in order. A communicator of one rank is left out.
    pub fn groups(&self, role: Role) -> Vec<Vec<usize>> {
        let mut groups = vec![Vec::new(); self.ranks()];
        for rank in 0..self.ranks() {
            let Position { tp, dp, pp, .. } = self.position(rank);
            let number = match role {
                Role::Tensor => pp * self.dp + dp,
                Role::Data => pp * self.tp + tp,
                Role::Pipeline => dp * self.tp + tp,
                Role::Expert => ((pp * self.dp + dp) * self.tp + tp) / self.ep,
                Role::World => 0,
            };
            groups[number].push(rank);
        }
        groups.retain(|members| members.len() > 1);
        groups
    }

    /// The steps that the job would repeat: all but the first, and the one with the checkpoint.
    pub fn steady_steps(&self) -> Vec<usize> {
        (1..self.steps).filter(|&step| self.checkpoint.is_none_or(|checkpoint| checkpoint.step != step)).collect()
    }
}

pub fn host_of(rank: usize) -> usize {
    rank / RANKS_PER_HOST
}

pub fn host_name(host: usize) -> String {
    format!("node{host:03}")
}

pub fn count_hosts(sorted_ranks: &[usize]) -> usize {
    sorted_ranks.chunk_by(|&one, &next| host_of(one) == host_of(next)).count()
}

impl fmt::Display for Layout {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} ranks tp{} dp{} pp{} ep{}", self.ranks(), self.tp, self.dp, self.pp, self.ep)?;
        let features = [
            (self.dp_is_outermost, "dp-outermost"),
            (self.dp > 1 && self.sharding == Sharding::Optimizer, "sharded-optimizer"),
            (self.sharding == Sharding::Full, "fsdp"),
            (self.dp > 1 && self.overlaps_gradients, "overlap"),
            (self.is_sequence_parallel, "sequence-parallel"),
            (!self.uses_compute_stream, "group-streams"),
            (self.synchronizes_often, "many-syncs"),
        ];
        for (_, name) in features.iter().filter(|(is_present, _)| *is_present) {
            write!(out, " {name}")?;
        }
        write!(out, ", {} steps of {} microbatches", self.steps, self.microbatches)?;
        if let Some(checkpoint) = self.checkpoint {
            write!(out, ", checkpoint in step {}", checkpoint.step)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_follow_megatrons_order() {
        let layout = Layout { ep: 4, ..Layout::plain(2, 2, 2) };
        assert_eq!(layout.groups(Role::Tensor), [[0, 1], [2, 3], [4, 5], [6, 7]]);
        assert_eq!(layout.groups(Role::Data), [[0, 2], [1, 3], [4, 6], [5, 7]]);
        assert_eq!(layout.groups(Role::Pipeline), [[0, 4], [1, 5], [2, 6], [3, 7]]);
        assert_eq!(layout.groups(Role::Expert), [[0, 1, 2, 3], [4, 5, 6, 7]]);
    }

    #[test]
    fn every_layout_fills_its_hosts_and_gives_each_rank_a_peer() {
        for seed in 0..500 {
            let layout = Layout::draw(&mut Random::new(&[seed]));
            assert!((8..=1024).contains(&layout.ranks()) && layout.ranks().is_multiple_of(RANKS_PER_HOST), "{layout}");
            assert!(layout.tp * layout.dp >= 2 && layout.microbatches >= layout.pp, "{layout}");
        }
    }
}
