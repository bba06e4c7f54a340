//! What each rank's host thread does, with the noise already on every duration. Faults are added when it is simulated,
//! so two simulations of one program differ only by their faults.

use crate::layout::{Layout, Role};
use crate::workload::Workload;

/// Stream 0 is the compute stream, and each role has one of its own after it.
pub const STREAMS: usize = 1 + Role::ALL.len();
pub const COMPUTE_STREAM: usize = 0;

pub struct Program {
    pub layout: Layout,
    pub workload: Workload,
    pub groups: Vec<Group>,
    pub operations: Vec<Operation>,
    /// For each rank.
    pub instructions: Vec<Vec<Instruction>>,
}

/// A communicator.
pub struct Group {
    pub role: Role,
    pub members: Vec<usize>,
}

impl Group {
    pub fn place_of(&self, rank: usize) -> usize {
        self.members.binary_search(&rank).expect("the rank is a member")
    }
}

/// The ranks that meet in an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Link {
    pub group: usize,
    /// In a pipeline, only the member at this place and the next take part.
    pub first_of_pair: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pattern {
    AllReduce,
    AllGather,
    ReduceScatter,
    /// The all-to-all that sends tokens to their experts.
    Dispatch,
    /// The all-to-all that returns them.
    Combine,
    /// Between two stages: activations go forward, gradients go back, or both at once.
    Forward,
    Backward,
    BothWays,
}

/// One meeting of ranks. Its transfer begins when the last of them has arrived.
pub struct Operation {
    pub link: Link,
    pub pattern: Pattern,
    /// As nccl-tests counts them.
    pub bytes: u64,
    /// Its number among the link's operations.
    pub seq: u64,
    pub transfer: f64,
    /// The first operation of a link makes its connections, and the hosts wait for that.
    pub connecting: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kernel {
    Attention,
    Feedforward,
    Expert,
    Optimizer,
}

/// What the hooks for frameworks would put a span around.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Forward { microbatch: usize },
    Backward { microbatch: usize },
    Optimizer,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    BeginStep(usize),
    BeginPhase(Phase),
    EndPhase,
    LoadData,
    /// Other work of the host's: its start-up, or writing a checkpoint.
    HostWork,
    Compute(Kernel),
    /// On another stream than the compute stream, it first waits for what was queued on that one.
    Communicate {
        operation: usize,
        stream: usize,
    },
    /// The compute stream waits for the communication that the rank's instruction with this index launched.
    Await(usize),
    /// The host waits for the compute stream.
    Synchronize,
}

#[derive(Clone, Copy)]
pub struct Instruction {
    pub action: Action,
    pub host_nanos: f64,
    /// A kernel's duration. For communication, how long after the transfer's end this rank's kernel ends.
    pub gpu_nanos: f64,
}

pub fn ranks_of(groups: &[Group], link: Link) -> &[usize] {
    let members = &groups[link.group].members;
    link.first_of_pair.map_or(members, |first| &members[first..first + 2])
}

impl Program {
    pub fn ranks_of(&self, link: Link) -> &[usize] {
        ranks_of(&self.groups, link)
    }

    /// With their indices.
    pub fn groups_of(&self, rank: usize) -> impl Iterator<Item = (usize, &Group)> {
        self.groups.iter().enumerate().filter(move |(_, group)| group.members.binary_search(&rank).is_ok())
    }

    /// The stream of the communication that the instruction launched.
    pub fn stream_of(&self, rank: usize, instruction: usize) -> usize {
        match self.instructions[rank][instruction].action {
            Action::Communicate { stream, .. } => stream,
            _ => COMPUTE_STREAM,
        }
    }
}
