//! The training loop, which writes each rank's program.

use crate::layout::{Layout, Role, Sharding};
use crate::program::ranks_of;
use crate::program::{Action, COMPUTE_STREAM, Group, Instruction, Kernel, Link, Operation, Pattern, Phase, Program};
use crate::random::Random;
use crate::workload::{BACKWARD_PER_FORWARD, Workload, bytes_taking, transfer_time};
use std::collections::HashMap;

/// The host's time for one call of the library, in nanoseconds.
const CALL_NANOS: f64 = 25e3;
/// The host's time for a mark, a wait or a synchronisation.
const SMALL_CALL_NANOS: f64 = 4e3;
/// The kernels of one operation end up to so far apart.
const END_SKEW_NANOS: f64 = 10e3;
const SCALAR_BYTES: u64 = 4;

pub fn write_program(layout: Layout, workload: Workload, random: &mut Random) -> Program {
    let mut groups = Vec::new();
    for role in Role::ALL {
        groups.extend(layout.groups(role).into_iter().map(|members| Group { role, members }));
    }
    let mut shared = Shared::new(&groups, &workload, random);
    let mut instructions = Vec::new();
    for rank in 0..layout.ranks() {
        instructions.push(Trainer::new(rank, &layout, &workload, &mut shared).train());
    }
    let operations = shared.operations;
    Program { layout, workload, groups, operations, instructions }
}

/// What the ranks must agree on.
struct Shared<'a> {
    groups: &'a [Group],
    random: &'a mut Random,
    operations: Vec<Operation>,
    /// The indices of each link's operations.
    on_link: HashMap<Link, Vec<usize>>,
    /// The size of each role's usual message.
    bytes: HashMap<Role, u64>,
    /// What the first step takes longer, for compilation and the like.
    warm_up: f64,
    checkpoint: f64,
}

impl<'a> Shared<'a> {
    fn new(groups: &'a [Group], workload: &Workload, random: &'a mut Random) -> Shared<'a> {
        let mut bytes = HashMap::new();
        for group in groups {
            let size = match group.role {
                Role::Tensor => bytes_taking(workload.tensor_transfer / 2.0, &group.members),
                Role::Data => bytes_taking(workload.layer_transfer, &group.members),
                Role::Pipeline => bytes_taking(workload.pipeline_transfer, &group.members),
                Role::Expert => bytes_taking(workload.expert_transfer, &group.members),
                Role::World => SCALAR_BYTES,
            };
            bytes.entry(group.role).or_insert(size);
        }
        let warm_up = random.uniform(0.5e9..4e9);
        let checkpoint = workload.step_compute * random.uniform(1.0..6.0);
        Shared { groups, random, operations: Vec::new(), on_link: HashMap::new(), bytes, warm_up, checkpoint }
    }

    /// The index of the link's operation with this number. The first rank that comes to it makes it.
    fn operation(&mut self, link: Link, seq: usize, pattern: Pattern, transfer_noise: f64) -> usize {
        let known = self.on_link.entry(link).or_default();
        if let Some(&index) = known.get(seq) {
            assert_eq!(self.operations[index].pattern, pattern, "the ranks of a link must agree on its operations");
            return index;
        }
        known.push(self.operations.len());
        let ranks = ranks_of(self.groups, link);
        let bytes = self.bytes[&self.groups[link.group].role];
        let sent = bytes as f64 * share_sent(pattern, ranks.len());
        self.operations.push(Operation {
            link,
            pattern,
            bytes,
            seq: seq as u64,
            transfer: transfer_time(sent, ranks) * self.random.noise(transfer_noise),
            connecting: (seq == 0).then(|| self.random.uniform(50e6..600e6)),
        });
        self.operations.len() - 1
    }
}

/// What each rank sends, as a share of the operation's size.
fn share_sent(pattern: Pattern, ranks: usize) -> f64 {
    let to_others = (ranks - 1) as f64 / ranks as f64;
    match pattern {
        Pattern::AllReduce => 2.0 * to_others,
        Pattern::AllGather | Pattern::ReduceScatter | Pattern::Dispatch | Pattern::Combine => to_others,
        Pattern::Forward | Pattern::Backward | Pattern::BothWays => 1.0,
    }
}

#[derive(Clone, Copy)]
enum Neighbour {
    Previous,
    Next,
}

/// Writes one rank's instructions.
struct Trainer<'a, 'b> {
    rank: usize,
    stage: usize,
    layout: &'a Layout,
    workload: &'a Workload,
    shared: &'a mut Shared<'b>,
    groups: HashMap<Role, usize>,
    /// How many operations the rank has launched on each link.
    launched: HashMap<Link, usize>,
    /// The reductions of gradients that the optimizer must wait for.
    reductions: Vec<usize>,
    instructions: Vec<Instruction>,
}

impl<'a, 'b> Trainer<'a, 'b> {
    fn new(rank: usize, layout: &'a Layout, workload: &'a Workload, shared: &'a mut Shared<'b>) -> Trainer<'a, 'b> {
        let own = shared.groups.iter().enumerate().filter(|(_, group)| group.members.binary_search(&rank).is_ok());
        Trainer {
            rank,
            stage: layout.position(rank).pp,
            layout,
            workload,
            groups: own.map(|(index, group)| (group.role, index)).collect(),
            shared,
            launched: HashMap::new(),
            reductions: Vec::new(),
            instructions: Vec::new(),
        }
    }

    fn train(mut self) -> Vec<Instruction> {
        self.uneven_host_work(self.shared.warm_up);
        self.barrier();
        for step in 0..self.layout.steps {
            self.small_call(Action::BeginStep(step));
            if step == 0 {
                self.uneven_host_work(self.shared.warm_up);
            }
            self.add(Action::LoadData, self.workload.loading, 0.0);
            self.one_forward_one_backward();
            self.optimize();
            // The host reads the loss.
            self.small_call(Action::Synchronize);
            self.save_checkpoint(step);
        }
        self.instructions
    }

    /// Megatron's 1F1B schedule. With one stage it is plain accumulation of gradients.
    fn one_forward_one_backward(&mut self) {
        let microbatches = self.layout.microbatches;
        let ahead = self.layout.pp - self.stage - 1;
        for microbatch in 0..ahead {
            self.exchange(Neighbour::Previous, Pattern::Forward);
            self.forward(microbatch);
            self.exchange(Neighbour::Next, Pattern::Forward);
        }
        self.exchange(Neighbour::Previous, Pattern::Forward);
        for microbatch in ahead..microbatches {
            self.forward(microbatch);
            self.exchange(Neighbour::Next, Pattern::BothWays);
            self.backward(microbatch - ahead);
            let is_last = microbatch + 1 == microbatches;
            self.exchange(Neighbour::Previous, if is_last { Pattern::Backward } else { Pattern::BothWays });
        }
        for microbatch in microbatches - ahead..microbatches {
            self.exchange(Neighbour::Next, Pattern::Backward);
            self.backward(microbatch);
            self.exchange(Neighbour::Previous, Pattern::Backward);
        }
    }

    fn forward(&mut self, microbatch: usize) {
        self.small_call(Action::BeginPhase(Phase::Forward { microbatch }));
        let mut weights = self.fetch_weights(0);
        for layer in 0..self.layout.layers {
            self.wait_for(weights);
            weights = self.fetch_weights(layer + 1);
            self.tensor_parallel_block(Kernel::Attention, self.workload.block);
            self.feedforward(self.workload.block);
        }
        self.small_call(Action::EndPhase);
    }

    fn backward(&mut self, microbatch: usize) {
        let nanos = self.workload.block * BACKWARD_PER_FORWARD;
        self.small_call(Action::BeginPhase(Phase::Backward { microbatch }));
        let mut weights = self.fetch_weights(0);
        for layers_done in 0..self.layout.layers {
            self.wait_for(weights);
            weights = self.fetch_weights(layers_done + 1);
            self.feedforward(nanos);
            self.tensor_parallel_block(Kernel::Attention, nanos);
            if self.layout.overlaps_gradients && microbatch + 1 == self.layout.microbatches {
                self.reduce_gradients();
            }
        }
        self.small_call(Action::EndPhase);
    }

    /// Under FSDP, launches the all-gather for the layer that comes after so many others in this pass.
    fn fetch_weights(&mut self, layers_before: usize) -> Option<usize> {
        if self.layout.sharding != Sharding::Full || layers_before == self.layout.layers {
            return None;
        }
        self.launch_aside(Role::Data, Pattern::AllGather)
    }

    fn feedforward(&mut self, nanos: f64) {
        if self.layout.ep == 1 {
            return self.tensor_parallel_block(Kernel::Feedforward, nanos);
        }
        self.extra_synchronization();
        self.collective(Role::Expert, Pattern::Dispatch);
        self.compute(Kernel::Expert, nanos);
        self.collective(Role::Expert, Pattern::Combine);
    }

    fn tensor_parallel_block(&mut self, kernel: Kernel, nanos: f64) {
        if self.layout.is_sequence_parallel {
            self.collective(Role::Tensor, Pattern::AllGather);
            self.compute(kernel, nanos);
            self.collective(Role::Tensor, Pattern::ReduceScatter);
        } else {
            self.compute(kernel, nanos);
            self.collective(Role::Tensor, Pattern::AllReduce);
        }
    }

    /// Those of one layer.
    fn reduce_gradients(&mut self) {
        let is_replicated = self.layout.sharding == Sharding::Replicated;
        let launch =
            self.launch_aside(Role::Data, if is_replicated { Pattern::AllReduce } else { Pattern::ReduceScatter });
        self.reductions.extend(launch);
    }

    fn optimize(&mut self) {
        if !self.layout.overlaps_gradients {
            for _ in 0..self.layout.layers {
                self.reduce_gradients();
            }
        }
        for launch in std::mem::take(&mut self.reductions) {
            self.wait_for(Some(launch));
        }
        self.small_call(Action::BeginPhase(Phase::Optimizer));
        if self.layout.clips_gradients {
            self.compute(Kernel::Optimizer, self.workload.optimizer / 5.0);
            self.collective(Role::World, Pattern::AllReduce);
        }
        self.compute(Kernel::Optimizer, self.workload.optimizer);
        if self.layout.sharding == Sharding::Optimizer {
            for _ in 0..self.layout.layers {
                self.collective(Role::Data, Pattern::AllGather);
            }
        }
        self.small_call(Action::EndPhase);
    }

    fn save_checkpoint(&mut self, step: usize) {
        let Some(checkpoint) = self.layout.checkpoint.filter(|checkpoint| checkpoint.step == step) else { return };
        self.barrier();
        if checkpoint.is_sharded || self.rank == 0 {
            self.uneven_host_work(self.shared.checkpoint);
        }
        self.barrier();
    }

    fn barrier(&mut self) {
        self.collective(Role::World, Pattern::AllReduce);
        self.small_call(Action::Synchronize);
    }

    /// A batch of sends and receives with one neighbour, if the stage has that neighbour.
    fn exchange(&mut self, neighbour: Neighbour, pattern: Pattern) {
        let first_of_pair = match neighbour {
            Neighbour::Previous if self.stage > 0 => Some(self.stage - 1),
            Neighbour::Next if self.stage + 1 < self.layout.pp => Some(self.stage),
            _ => return,
        };
        let link = Link { group: self.groups[&Role::Pipeline], first_of_pair };
        let launch = self.launch(link, pattern, own_stream(Role::Pipeline));
        self.wait_for(Some(launch));
        self.extra_synchronization();
    }

    /// A collective that the next compute needs, if the rank has a group with this role.
    fn collective(&mut self, role: Role, pattern: Pattern) {
        if !self.layout.uses_compute_stream {
            let launch = self.launch_aside(role, pattern);
            self.wait_for(launch);
        } else if let Some(&group) = self.groups.get(&role) {
            self.launch(Link { group, first_of_pair: None }, pattern, COMPUTE_STREAM);
        }
    }

    /// Launches a collective on its group's stream. None if the rank has no group with this role.
    fn launch_aside(&mut self, role: Role, pattern: Pattern) -> Option<usize> {
        let group = *self.groups.get(&role)?;
        Some(self.launch(Link { group, first_of_pair: None }, pattern, own_stream(role)))
    }

    /// Returns the instruction's index.
    fn launch(&mut self, link: Link, pattern: Pattern, stream: usize) -> usize {
        let launched = self.launched.entry(link).or_default();
        let operation = self.shared.operation(link, *launched, pattern, self.workload.transfer_noise);
        *launched += 1;
        let end_skew = self.shared.random.uniform(0.0..END_SKEW_NANOS);
        let is_all_to_all = matches!(pattern, Pattern::Dispatch | Pattern::Combine);
        let host_nanos = if is_all_to_all { 3.0 * CALL_NANOS } else { CALL_NANOS };
        self.add(Action::Communicate { operation, stream }, host_nanos, end_skew);
        self.instructions.len() - 1
    }

    fn wait_for(&mut self, launch: Option<usize>) {
        if let Some(launch) = launch {
            self.small_call(Action::Await(launch));
        }
    }

    fn extra_synchronization(&mut self) {
        if self.layout.synchronizes_often {
            self.small_call(Action::Synchronize);
        }
    }

    fn compute(&mut self, kernel: Kernel, nanos: f64) {
        self.add(Action::Compute(kernel), nanos * self.workload.launch_share, nanos);
    }

    fn uneven_host_work(&mut self, nanos: f64) {
        let share = self.shared.random.uniform(0.6..1.0);
        self.add(Action::HostWork, nanos * share, 0.0);
    }

    fn small_call(&mut self, action: Action) {
        self.add(action, SMALL_CALL_NANOS, 0.0);
    }

    fn add(&mut self, action: Action, host_nanos: f64, gpu_nanos: f64) {
        let random = &mut self.shared.random;
        self.instructions.push(Instruction {
            action,
            host_nanos: host_nanos * random.noise(self.workload.host_noise),
            gpu_nanos: gpu_nanos * random.noise(self.workload.compute_noise),
        });
    }
}

fn own_stream(role: Role) -> usize {
    1 + role as usize
}
