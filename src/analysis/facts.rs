//! What a report says beside its findings. `export::summary` puts each into a sentence.

use super::comparison::{Comparison, Unjudged};
use super::diagnosis::{SlowestStage, Workload};
use crate::model::{Nanos, Rank};

/// One statement of the summary: where the time goes, or why that is unknown.
#[derive(Debug, PartialEq)]
pub enum Fact {
    /// There is no finding. `is_all_clear` if every check could run.
    NoFinding {
        is_all_clear: bool,
    },
    /// The critical path's shares, in the order of `PathKind::ALL`.
    CriticalPath([f64; 4]),
    /// Each time is the sum over the `ranks` that have compute kernels.
    GpuTime {
        ranks: usize,
        span: Nanos,
        compute: Nanos,
        exposed: Nanos,
        idle: Nanos,
    },
    /// The same, where no rank has compute kernels.
    OperationTime {
        ranks: usize,
        span: Nanos,
        in_operations: Nanos,
    },
    NoGpuEvents,
    NoCommunication,
    AllWarmup,
    TooShortForPolling {
        too_short: usize,
        operations: usize,
    },
    Costliest(Costliest),
    /// The costliest operations whose bandwidth could be judged.
    Bandwidth(Comparison),
    Waiting(Waiting),
    InKernels {
        wait: Nanos,
        copy: Nanos,
    },
    StepTime {
        median: Nanos,
        steps: usize,
    },
    StagesUntimed,
    Bubble {
        mean_percent: f64,
        slowest: SlowestStage,
    },
    MostExposed {
        dimension: String,
        nanos: Nanos,
    },
}

/// The operations that take the most time once all ranks are there.
#[derive(Debug, PartialEq)]
pub struct Costliest {
    pub workload: Workload,
    pub count: usize,
    pub mean: Nanos,
    pub nanos: Nanos,
    /// The time of all operations.
    pub all_nanos: Nanos,
    pub bus_gbps: Option<f64>,
}

/// The time that ranks waited for the last one to come.
#[derive(Debug, PartialEq)]
pub struct Waiting {
    pub nanos: Nanos,
    pub in_operations: Nanos,
    /// Polled times show only a part of each wait.
    pub is_lower_bound: bool,
}

/// Something that the input lacks, and that a reader of the tables must know.
#[derive(Debug, PartialEq)]
pub enum Caveat {
    NoComputeKernels,
    NoComputeKernelsOf(Vec<Rank>),
    NoShapes,
    OperatorsTimedOnCpu,
    Bandwidth(Unjudged),
}
