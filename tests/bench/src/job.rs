//! A simulated training job with irregular times and sizes, which `inputs` writes in each format.
//!
//! The job runs in rounds. In each round every rank computes, and then takes part in one collective. The rounds take
//! turns among a rank's communicators. One rank computes for longer than the others.

use crate::noise::{below, nanos_below};

pub const RANKS_PER_HOST: u32 = 8;
pub const ROUNDS_PER_STEP: u32 = 25;
/// The wall clock when the job starts, in nanoseconds since 1970.
pub const EPOCH: i64 = 1_790_000_000_000_000_000;

const START_UP_NANOS: i64 = 10_000_000;
const STRAGGLER_NANOS: i64 = 2_000_000;
/// A model has only so many sizes of tensors and buckets.
const DISTINCT_SIZES: u64 = 24;
const BYTES_PER_NANO: u64 = 40;

/// How large a job is.
#[derive(Clone, Copy)]
pub struct Shape {
    /// A multiple of `RANKS_PER_HOST`.
    pub ranks: u32,
    /// How many collectives each rank makes.
    pub rounds: u32,
    /// How many communicators each rank has.
    pub comms: u32,
    /// How many data-loader workers each rank starts, one after another.
    pub workers: u32,
}

impl Shape {
    pub const fn new(ranks: u32, rounds: u32, comms: u32) -> Shape {
        Shape { ranks, rounds, comms, workers: 0 }
    }

    pub fn name(&self) -> String {
        let workers = if self.workers > 0 { format!("-{}workers", self.workers) } else { String::new() };
        format!("{}ranks-{}rounds-{}comms{workers}", self.ranks, self.rounds, self.comms)
    }
}

/// A communicator, which is a process group in PyTorch.
#[derive(Clone, Copy)]
pub struct Group {
    /// Which of its members' communicators it is.
    pub slot: u32,
    /// Which of the communicators in that slot it is.
    pub index: u32,
    pub size: u32,
    pub description: &'static str,
    first: u32,
    stride: u32,
}

impl Group {
    /// Tells it from all others in the job. The first communicator of all ranks has 0.
    pub fn id(&self) -> u64 {
        u64::from(self.slot) * 100_000 + u64::from(self.index)
    }

    pub fn members(&self) -> impl Iterator<Item = u32> {
        (self.first..).step_by(self.stride as usize).take(self.size as usize)
    }

    pub fn member(&self, place: u32) -> u32 {
        self.first + place * self.stride
    }

    pub fn place_of(&self, rank: u32) -> u32 {
        (rank - self.first) / self.stride
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
}

/// In the order of `Collective`.
pub const NCCL_FUNCTIONS: [&str; 3] = ["ncclAllReduce", "ncclAllGather", "ncclReduceScatter"];

/// A rank's part in a collective. Times are true ones, in nanoseconds since the job's start.
#[derive(Clone, Copy)]
pub struct Operation {
    pub round: u32,
    pub group: Group,
    pub collective: Collective,
    /// Within its communicator, which runs only one kind of collective.
    pub seq: u64,
    /// As nccl-tests counts them. The elements have two bytes.
    pub bytes: u64,
    pub compute_start: i64,
    pub start: i64,
    /// When the last member arrived.
    pub transfer_start: i64,
    pub end: i64,
}

impl Operation {
    pub fn input_elements(&self) -> u64 {
        self.elements(Collective::AllGather)
    }

    pub fn output_elements(&self) -> u64 {
        self.elements(Collective::ReduceScatter)
    }

    /// The elements of a buffer that holds only the rank's own share in the collective `shared_in`.
    fn elements(&self, shared_in: Collective) -> u64 {
        let shares = if self.collective == shared_in { self.group.size.into() } else { 1 };
        self.bytes / 2 / shares
    }
}

pub struct Job {
    pub shape: Shape,
    /// By round, and by the communicator's index.
    last_arrivals: Vec<Vec<i64>>,
}

impl Job {
    pub fn simulate(shape: Shape) -> Job {
        let mut job = Job { shape, last_arrivals: Vec::new() };
        let mut free_at = vec![START_UP_NANOS; shape.ranks as usize];
        for round in 0..shape.rounds {
            job.last_arrivals.push(job.last_arrivals_in(round, &free_at));
            for (rank, free_at) in (0..).zip(&mut free_at) {
                *free_at = job.operation(rank, round, *free_at).end;
            }
        }
        job
    }

    pub fn straggler(shape: Shape) -> u32 {
        shape.ranks / 3
    }

    /// The slots take turns: all ranks, the ranks of a host, and one rank of each host.
    pub fn group(&self, rank: u32, slot: u32) -> Group {
        let host = rank / RANKS_PER_HOST;
        let gpu = rank % RANKS_PER_HOST;
        let hosts = self.shape.ranks / RANKS_PER_HOST;
        let world = Group { slot, index: 0, size: self.shape.ranks, description: "default_pg", first: 0, stride: 1 };
        match slot % 3 {
            0 => world,
            1 => Group { index: host, size: RANKS_PER_HOST, description: "mesh_tp", first: rank - gpu, ..world },
            _ => Group { index: gpu, size: hosts, description: "mesh_dp", first: gpu, stride: RANKS_PER_HOST, ..world },
        }
    }

    pub fn groups(&self, rank: u32) -> impl Iterator<Item = Group> {
        (0..self.shape.comms).map(move |slot| self.group(rank, slot))
    }

    pub fn operations(&self, rank: u32) -> impl Iterator<Item = Operation> {
        let mut free_at = START_UP_NANOS;
        (0..self.shape.rounds).map(move |round| {
            let operation = self.operation(rank, round, free_at);
            free_at = operation.end;
            operation
        })
    }

    fn last_arrivals_in(&self, round: u32, free_at: &[i64]) -> Vec<i64> {
        let mut last_arrivals = Vec::new();
        for (rank, free_at) in (0..).zip(free_at) {
            let index = self.group(rank, round % self.shape.comms).index as usize;
            last_arrivals.resize(last_arrivals.len().max(index + 1), 0);
            last_arrivals[index] = last_arrivals[index].max(free_at + self.compute_nanos(rank, round));
        }
        last_arrivals
    }

    fn compute_nanos(&self, rank: u32, round: u32) -> i64 {
        let common = 1_000_000 + nanos_below(6_000_000, &[round.into()]);
        let own = nanos_below(100_000, &[round.into(), rank.into()]);
        common + own + if rank == Job::straggler(self.shape) { STRAGGLER_NANOS } else { 0 }
    }

    fn operation(&self, rank: u32, round: u32, compute_start: i64) -> Operation {
        let group = self.group(rank, round % self.shape.comms);
        let collective =
            [Collective::AllReduce, Collective::AllGather, Collective::ReduceScatter][group.slot as usize % 3];
        let bytes = bytes_in(round).next_multiple_of(2 * u64::from(group.size));
        let transfer_start = self.last_arrivals[round as usize][group.index as usize];
        let ideal = 20_000 + (bytes / BYTES_PER_NANO) as i64;
        let transfer = ideal + nanos_below(ideal / 10, &[round.into(), group.id(), 1]);
        Operation {
            round,
            group,
            collective,
            seq: (round / self.shape.comms).into(),
            bytes,
            compute_start,
            start: compute_start + self.compute_nanos(rank, round),
            transfer_start,
            end: transfer_start + transfer + nanos_below(3000, &[round.into(), rank.into(), 2]),
        }
    }
}

/// From 64 KiB to 128 MiB.
fn bytes_in(round: u32) -> u64 {
    let choice = below(DISTINCT_SIZES, &[round.into(), 3]);
    let power = 1 << (16 + below(11, &[choice, 4]));
    power + below(power, &[choice, 5])
}

pub fn host_name(rank: u32) -> String {
    format!("node{}", rank / RANKS_PER_HOST)
}

/// What the wall clock of a rank's host reads when the job starts. It is off by up to 2 ms.
pub fn wall_clock_at_start(rank: u32) -> i64 {
    EPOCH + nanos_below(2_000_000, &[(rank / RANKS_PER_HOST).into(), 6])
}

/// So many irregular times between `start` and `end`, in order.
pub fn times_between(start: i64, end: i64, count: u64) -> impl Iterator<Item = i64> {
    let slice = (end - start) / (count as i64 + 1);
    (0..count).map(move |index| start + 1 + index as i64 * slice + nanos_below(slice, &[start as u64, index]))
}
