//! Runs a program. Each host thread queues work ahead of its GPU, each stream does its work in order, and an operation's
//! transfer begins when its last rank arrives. Times are true nanoseconds since the job's start.

use crate::faults::{Fault, Slowdowns};
use crate::program::{Action, COMPUTE_STREAM, Kernel, Operation, Pattern, Program, STREAMS};

/// From a launch on the host to its start on an idle stream.
const LAUNCH_LATENCY: f64 = 5e3;
/// A block of compute is a long kernel, which the host launches after this share of its time for the block, and a short
/// kernel with this share of the work, which it launches at the end.
const FIRST_LAUNCH_SHARE: f64 = 0.1;

/// When one instruction ran.
#[derive(Clone, Copy, Default)]
pub struct Timing {
    pub called: f64,
    pub returned: f64,
    /// An instruction without work on the GPU starts and ends when the compute stream reaches it.
    pub start: f64,
    pub end: f64,
    /// A block of compute waits for its host between its two kernels, from this time and for so long.
    pub stalled_at: f64,
    pub stalled_for: f64,
}

impl Timing {
    /// When the host launches the first kernel of a block of compute.
    pub fn first_launch(&self) -> f64 {
        self.called + (self.returned - self.called) * FIRST_LAUNCH_SHARE
    }

    /// Runs a block of compute on a stream that is busy until `free_at`.
    fn compute(&mut self, nanos: f64, free_at: f64) {
        self.start = free_at.max(self.first_launch() + LAUNCH_LATENCY);
        self.stalled_at = self.start + nanos * (1.0 - FIRST_LAUNCH_SHARE);
        self.stalled_for = (self.returned + LAUNCH_LATENCY - self.stalled_at).max(0.0);
        self.end = self.start + nanos + self.stalled_for;
    }
}

pub struct Outcome {
    /// For each rank and each of its instructions.
    pub timings: Vec<Vec<Timing>>,
    pub slowdowns: Slowdowns,
    /// The mean of the steady steps, in nanoseconds.
    pub step: f64,
}

#[derive(Clone, Default)]
struct RankState {
    host: f64,
    /// When each stream will have done what is queued on it.
    streams: [f64; STREAMS],
    step: usize,
    /// The index of the instruction that began the step.
    step_began: usize,
    timings: Vec<Timing>,
}

/// The ranks that have come to an operation.
#[derive(Clone, Copy, Default)]
struct Arrivals {
    count: usize,
    latest: f64,
}

struct Simulation<'a> {
    program: &'a Program,
    slowdowns: Slowdowns,
    ranks: Vec<RankState>,
    arrivals: Vec<Arrivals>,
    runnable: Vec<usize>,
    /// When the last rank began each step.
    step_starts: Vec<f64>,
}

pub fn simulate(program: &Program, faults: &[Fault]) -> Outcome {
    let mut simulation =
        Simulation {
            program,
            slowdowns: Slowdowns::new(program, faults),
            ranks: Vec::from_iter(program.instructions.iter().map(|instructions| RankState {
                timings: Vec::with_capacity(instructions.len()),
                ..RankState::default()
            })),
            arrivals: vec![Arrivals::default(); program.operations.len()],
            runnable: (0..program.layout.ranks()).collect(),
            step_starts: vec![0.0; program.layout.steps],
        };
    while let Some(rank) = simulation.runnable.pop() {
        simulation.advance(rank);
    }
    simulation.finish()
}

impl Simulation<'_> {
    /// Works out the rank's times up to its next operation, whose end depends on other ranks.
    fn advance(&mut self, rank: usize) {
        while let Some(instruction) = self.program.instructions[rank].get(self.ranks[rank].timings.len()) {
            let timing = self.execute(rank);
            self.ranks[rank].timings.push(timing);
            if let Action::Communicate { operation, .. } = instruction.action {
                return self.arrive(operation, timing.start);
            }
        }
    }

    /// The times of the rank's next instruction. Communication gets its end later.
    fn execute(&mut self, rank: usize) -> Timing {
        let state = &mut self.ranks[rank];
        let index = state.timings.len();
        let instruction = self.program.instructions[rank][index];
        let slowdown = self.slowdowns.of_rank(rank, state.step);
        for pause in slowdown.pauses.iter().filter(|pause| state.step_began + pause.offset == index) {
            state.host += pause.nanos;
        }
        let called = state.host;
        state.host += match instruction.action {
            Action::LoadData => instruction.host_nanos + slowdown.loading_nanos,
            Action::HostWork => instruction.host_nanos,
            _ => instruction.host_nanos * slowdown.launches,
        };
        let launched = state.host + LAUNCH_LATENCY;
        let start = launched.max(state.streams[COMPUTE_STREAM]);
        let mut timing = Timing { called, returned: state.host, start, end: start, ..Timing::default() };
        match instruction.action {
            Action::BeginStep(step) => {
                state.step = step;
                state.step_began = index;
                self.step_starts[step] = self.step_starts[step].max(called);
            }
            Action::Compute(kernel) => {
                let tokens = if kernel == Kernel::Expert { slowdown.tokens } else { 1.0 };
                timing.compute(instruction.gpu_nanos * slowdown.compute * tokens, state.streams[COMPUTE_STREAM]);
                state.streams[COMPUTE_STREAM] = timing.end;
            }
            Action::Communicate { stream, .. } => timing.start = start.max(state.streams[stream]),
            Action::Await(launch) => {
                state.streams[COMPUTE_STREAM] = state.streams[COMPUTE_STREAM].max(state.timings[launch].end);
            }
            Action::Synchronize => {
                state.host = start;
                timing.returned = start;
            }
            Action::BeginPhase(_) | Action::EndPhase | Action::LoadData | Action::HostWork => {}
        }
        timing
    }

    fn arrive(&mut self, index: usize, time: f64) {
        let operation = &self.program.operations[index];
        let ranks = self.program.ranks_of(operation.link);
        let arrivals = &mut self.arrivals[index];
        arrivals.count += 1;
        arrivals.latest = arrivals.latest.max(time);
        if arrivals.count < ranks.len() {
            return;
        }
        let connected = arrivals.latest + operation.connecting.unwrap_or(0.0);
        let end = connected + self.transfer(operation);
        for &rank in ranks {
            let state = &mut self.ranks[rank];
            let launch = state.timings.len() - 1;
            let timing = &mut state.timings[launch];
            timing.end = end + self.program.instructions[rank][launch].gpu_nanos;
            state.streams[self.program.stream_of(rank, launch)] = timing.end;
            if operation.connecting.is_some() {
                timing.returned = connected;
                state.host = connected;
            }
            self.runnable.push(rank);
        }
    }

    fn transfer(&self, operation: &Operation) -> f64 {
        let nanos = operation.transfer * self.slowdowns.of_link(operation.link);
        if !matches!(operation.pattern, Pattern::Dispatch | Pattern::Combine) {
            return nanos;
        }
        // An all-to-all takes as long as its busiest rank needs.
        let ranks = self.program.ranks_of(operation.link).iter();
        nanos * ranks.map(|&rank| self.slowdowns.of_rank(rank, self.ranks[rank].step).tokens).fold(0.0, f64::max)
    }

    fn finish(mut self) -> Outcome {
        for (state, instructions) in self.ranks.iter().zip(&self.program.instructions) {
            assert_eq!(state.timings.len(), instructions.len(), "the job has deadlocked: {}", self.program.layout);
        }
        self.step_starts.push(self.ranks.iter().map(|state| state.host).fold(0.0, f64::max));
        let steady = self.program.layout.steady_steps();
        let total: f64 = steady.iter().map(|&step| self.step_starts[step + 1] - self.step_starts[step]).sum();
        Outcome {
            timings: self.ranks.into_iter().map(|state| state.timings).collect(),
            slowdowns: self.slowdowns,
            step: total / steady.len() as f64,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::faults::{Effect, FaultKind, Pause};
    use crate::layout::{Layout, Sharding};
    use crate::random::Random;
    use crate::training::write_program;
    use crate::workload::Workload;

    /// A second of compute for each rank and step, and nothing else that takes long.
    fn bare_workload(layout: &Layout) -> Workload {
        Workload {
            step_compute: 1e9,
            block: 1e9 / (6 * layout.layers * layout.microbatches) as f64,
            optimizer: 0.0,
            loading: 0.0,
            launch_share: 0.0,
            tensor_transfer: 0.0,
            expert_transfer: 0.0,
            pipeline_transfer: 0.0,
            layer_transfer: 0.0,
            compute_noise: 0.0,
            transfer_noise: 0.0,
            host_noise: 0.0,
        }
    }

    #[track_caller]
    fn assert_step(layout: &Layout, workload: Workload, faults: &[Fault], seconds: f64) {
        let program = write_program(layout.clone(), workload, &mut Random::new(&[0]));
        let step = simulate(&program, faults).step / 1e9;
        assert!((step - seconds).abs() < 0.005, "the step took {step} s, and not {seconds} s");
    }

    fn fault_of_rank_1(effect: Effect, strength: f64) -> [Fault; 1] {
        [Fault { kind: FaultKind::SlowGpu, ranks: vec![1], steps: 0..8, effect, strength }]
    }

    #[test]
    fn a_pipeline_has_the_bubble_of_1f1b() {
        let layout = Layout { microbatches: 6, ..Layout::plain(2, 1, 4) };
        assert_step(&layout, bare_workload(&layout), &[], (6.0 + 3.0) / 6.0);
    }

    #[test]
    fn all_ranks_wait_for_a_slow_gpu_or_a_late_host() {
        let layout = Layout::plain(2, 4, 1);
        assert_step(&layout, bare_workload(&layout), &fault_of_rank_1(Effect::Compute, 0.5), 1.5);
        assert_step(&layout, bare_workload(&layout), &fault_of_rank_1(Effect::Loading, 0.25), 1.25);
    }

    #[test]
    fn a_pause_costs_nothing_while_the_host_is_ahead_of_its_gpu() {
        let layout = Layout::plain(2, 4, 1);
        for (place, seconds) in [(0.0, 1.2), (0.8, 1.0)] {
            let pauses = (0..8).map(|step| Pause { rank: 1, step, place, length: 1.0 }).collect();
            assert_step(&layout, bare_workload(&layout), &fault_of_rank_1(Effect::Pauses(pauses), 0.2), seconds);
        }
    }

    #[test]
    fn overlap_hides_the_reduction_of_all_layers_but_the_last() {
        // Each all-reduce among 8 ranks takes 2 * 7/8 * 0.04 s.
        for (overlaps_gradients, exposed) in [(false, 4.0), (true, 1.0)] {
            let layout = Layout { layers: 4, overlaps_gradients, ..Layout::plain(1, 8, 1) };
            assert_step(
                &layout,
                Workload { layer_transfer: 40e6, ..bare_workload(&layout) },
                &[],
                1.0 + exposed * 0.07,
            );
        }
    }

    #[test]
    fn fsdp_exposes_the_first_gather_of_each_pass_and_the_last_reduction() {
        let layout = Layout { layers: 4, sharding: Sharding::Full, overlaps_gradients: true, ..Layout::plain(1, 8, 1) };
        assert_step(&layout, Workload { layer_transfer: 40e6, ..bare_workload(&layout) }, &[], 1.0 + 3.0 * 0.035);
    }

    #[test]
    fn a_hot_expert_lengthens_only_the_experts_half_of_the_compute() {
        let layout = Layout { ep: 4, ..Layout::plain(1, 8, 1) };
        assert_step(&layout, bare_workload(&layout), &fault_of_rank_1(Effect::Tokens, 1.0), 1.5);
    }
}
