//! The words of a report's summary and notes. Those of its findings are in `wording/`.

use super::units::{self, time};
use super::wording::bandwidth;
use crate::analysis::diagnosis::SlowestStage;
use crate::analysis::facts::{Caveat, Costliest, Fact, Waiting};
use crate::analysis::slowness::critical_path::PathKind;
use crate::model::{Nanos, rank_list};

fn percent(part: Nanos, whole: Nanos) -> String {
    format!("{:.0}%", 100.0 * part as f64 / whole.max(1) as f64)
}

pub fn sentence(fact: &Fact) -> String {
    match *fact {
        Fact::NoFinding { is_all_clear: true } => {
            "No finding: no rank or link is to blame, and nothing hangs.".to_owned()
        }
        Fact::NoFinding { is_all_clear: false } => {
            "No finding, but that is no all-clear: not every check could run.".to_owned()
        }
        Fact::CriticalPath(shares) => critical_path(shares),
        Fact::GpuTime { ranks, span, compute, exposed, idle } => format!(
            "Of {} on the mean rank, {} is compute, {} exposed communication and {} idle.",
            time(span / ranks as Nanos),
            percent(compute, span),
            percent(exposed, span),
            percent(idle, span)
        ),
        Fact::OperationTime { ranks, span, in_operations } => format!(
            "The mean rank spends {} of its {} in timed operations.",
            percent(in_operations, span),
            time(span / ranks as Nanos)
        ),
        Fact::NoGpuEvents => "The input has no GPU events.".to_owned(),
        Fact::NoCommunication => "The input has no communication through a collective library.".to_owned(),
        Fact::AllWarmup => "All operations are left out as warm-up.".to_owned(),
        Fact::TooShortForPolling { too_short, operations } => format!(
            "Once all ranks are there, {too_short} of {operations} operations are too short for polling to measure. \
             CCLSCOPE_TIMING=stream measures them in windows."
        ),
        Fact::Costliest(ref found) => costliest(found),
        Fact::Bandwidth(ref found) => bandwidth::comparison(found),
        Fact::Waiting(ref found) => waiting(found),
        Fact::InKernels { wait, copy } => {
            let both = wait.saturating_add(copy);
            format!(
                "Inside the kernels, {} is waiting for a peer and {} moving data.",
                percent(wait, both),
                percent(copy, both)
            )
        }
        Fact::StepTime { median, steps } => format!("A step takes {}, as the median of {steps}.", time(median)),
        Fact::StagesUntimed => {
            "No whole step has its spans timed, so the stages' times are unknown: see CCLSCOPE_POLL_US.".to_owned()
        }
        Fact::Bubble { mean_percent, slowest } => format!(
            "The pipeline's bubble is {mean_percent:.0}% on the mean stage. Stage {} is the slowest: {}.",
            slowest.number,
            stage_evidence(slowest)
        ),
        Fact::MostExposed { ref dimension, nanos } => format!(
            "The most exposed communication is {dimension}'s: {} on the mean rank, in the traced steps.",
            time(nanos)
        ),
    }
}

fn costliest(costliest: &Costliest) -> String {
    let rate = costliest.bus_gbps.map_or(String::new(), |rate| format!(" Its bus bandwidth is {}.", units::rate(rate)));
    let calls = match costliest.count {
        1 => format!("1 call, {}", time(costliest.mean)),
        count => format!("{count} calls, {} on average", time(costliest.mean)),
    };
    format!(
        "The costliest operation is {}: {calls}, {} of transfer time.{rate}",
        units::workload(costliest.workload),
        percent(costliest.nanos, costliest.all_nanos),
    )
}

fn waiting(waiting: &Waiting) -> String {
    format!(
        "Of the time in operations, {}{} is spent waiting for the last rank to arrive.",
        if waiting.is_lower_bound { "at least " } else { "" },
        percent(waiting.nanos, waiting.in_operations)
    )
}

fn critical_path(shares: [f64; 4]) -> String {
    let mut parts = Vec::new();
    for (kind, share) in PathKind::ALL.into_iter().zip(shares).filter(|&(_, share)| share > 0.0) {
        let name = if kind == PathKind::Waiting { "in operations with ranks outside the input" } else { kind.name() };
        parts.push(format!("{} {name}", units::percent(share)));
    }
    format!("The critical path is {}.", parts.join(", "))
}

fn stage_evidence(stage: SlowestStage) -> String {
    format!(
        "its forward and backward passes take {} a step, against {} on the others",
        time(stage.busy),
        time(stage.usual)
    )
}

pub fn note(caveat: &Caveat) -> String {
    match caveat {
        Caveat::NoComputeKernels => no_compute_kernels(""),
        Caveat::NoComputeKernelsOf(ranks) => no_compute_kernels(&format!(" of rank {}", rank_list(ranks.clone()))),
        Caveat::Bandwidth(reason) => bandwidth::unjudged(*reason).to_owned(),
        Caveat::NoShapes => "The traces have no shapes, so operators have no FLOPs or bytes. To get them, give \
                             torch.profiler record_shapes=True."
            .to_owned(),
        Caveat::OperatorsTimedOnCpu => {
            "A trace has no kernels, so its operators have their times on the CPU.".to_owned()
        }
    }
}

fn no_compute_kernels(whose: &str) -> String {
    format!(
        "The input has no compute kernels{whose}, so compute, exposed communication, idle time and overlap are \
         unknown. To get them, add --compute-steps to `cclscope run`, or add traces of torch.profiler with its CUDA \
         activity to the input."
    )
}
