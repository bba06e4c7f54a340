//! The words for the checks that couldn't run, each with what would collect the missing data.

use super::listed;
use crate::analysis::hangs::BlindSpot;
use crate::analysis::slowness::unjudged::Unjudged;
use crate::export::units::{percent, time};
use crate::model::Job;
use serde::Serialize;

/// A check that could not run on an input, or not wholly.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Unchecked {
    /// `slowness`, `replay` or `hangs`. More may be added.
    pub check: &'static str,
    /// Why not, and what would collect the missing data, in sentences.
    pub reason: String,
}

const RECORD: &str = "cclscope run -o capture -- CMD";

pub fn slowness(job: &Job, unjudged: &Unjudged) -> Unchecked {
    let reason = match *unjudged {
        Unjudged::NoOperations if job.comms.iter().any(|comm| comm.shows.comm_setup) => {
            format!("The input has communicators, but none of their calls. Record the job with `{RECORD}`.")
        }
        Unjudged::NoOperations => format!("The input has no communication. Record the job with `{RECORD}`."),
        Unjudged::NoTimes => {
            format!(
                "The operations have no start times, so nothing shows who waited for whom. Record them with `{RECORD}`."
            )
        }
        Unjudged::OneRank => format!("No operation is known on two ranks. Record all ranks, with `{RECORD}`."),
        Unjudged::MissingRanks { missing, size } => format!(
            "{missing} of {size} ranks are not in the input, and any of them may be slow. Give the files of all ranks: \
             `cclscope report FOLDER...`."
        ),
        Unjudged::FewSteps { steps, latest } => {
            let suspect = latest.map_or(String::new(), |(rank, nanos)| {
                format!(" The work of {} took {} longer than its peers'.", job.describe(rank), time(nanos))
            });
            let count = match steps {
                0 => "no step".to_owned(),
                1 => "1 step".to_owned(),
                _ => format!("{steps} steps"),
            };
            format!(
                "The input has {count} after start-up, which is too little to tell a straggler from chance.{suspect} \
                 Record 10 steps or more, with `{RECORD}` or torch.profiler."
            )
        }
        Unjudged::Untimed { untimed, operations } => format!(
            "{untimed} of {operations} calls have no GPU time. Calls show a late host, but not a slow GPU or link. Time \
             them with `CCLSCOPE_TIMING=stream {RECORD}`."
        ),
        Unjudged::Incomparable { share } => format!(
            "{} of the work can't be compared between ranks, since events were lost or the ranks run different programs. \
             Record all ranks with `{RECORD}`.",
            percent(share)
        ),
        Unjudged::Noisy { share } => format!(
            "The steps vary so much that a rank which costs {} of a step could go unseen. Record more steps, with `{RECORD}`.",
            percent(share)
        ),
        Unjudged::CoarsePolling { share } => format!(
            "The operations follow each other too fast for polling, so a rank which costs {} of a step could go unseen. \
             Time them with `CCLSCOPE_TIMING=stream {RECORD}`.",
            percent(share)
        ),
        Unjudged::PartlyJudged { share } => format!(
            "The operations repeat in only {} of the input's time, so the rest could not be compared. Record 10 steps or \
             more, with `{RECORD}`, or mark them with `cclscope.step()`.",
            percent(share)
        ),
        Unjudged::LongStep(step) => format!(
            "In step {}, {} held the others up by {}. That was left out, since it may have written a checkpoint. To tell, \
             put `with cclscope.span(\"checkpoint\")` around the saving.",
            step.number,
            job.describe(step.rank),
            time(step.delay)
        ),
        Unjudged::RareLapses(worst) => format!(
            "Ranks held the others up in a few steps, worst {} by {} in step {}. That is too rare to tell a fault from \
             chance or from a checkpoint. Record more steps, with `{RECORD}`.",
            job.describe(worst.rank),
            time(worst.delay),
            worst.number
        ),
        Unjudged::Replay { error } => format!(
            "The replay misses the measured step by {}, so its estimates are withheld. The ranks' clocks or operations \
             don't fit together. Record all ranks in one run, with `CCLSCOPE_TIMING=stream {RECORD}`.",
            percent(error)
        ),
    };
    Unchecked { check: if matches!(unjudged, Unjudged::Replay { .. }) { "replay" } else { "slowness" }, reason }
}

/// Why a hang may have gone unseen, and how to collect what is missing.
pub fn hangs(blind_spot: &BlindSpot) -> Unchecked {
    let record = format!(
        "Record the job with `{RECORD}`, or add the dumps that PyTorch writes with TORCH_NCCL_TRACE_BUFFER_SIZE=2000 \
         TORCH_NCCL_DUMP_ON_TIMEOUT=1."
    );
    let reason = match blind_spot {
        BlindSpot::OnlyFinishedOperations => {
            format!("The input has only operations that ended, so it can't show a hang. {record}")
        }
        BlindSpot::NoCalls => {
            format!("The input has no call of a collective library, so it can't show a hang. {record}")
        }
        BlindSpot::Connecting { ranks, waited } => format!(
            "Rank {} spent the last {} making a communicator or inside its first call, which makes connections and may \
             take that long. Report again later, or add `--hang-timeout SECONDS` to judge it now.",
            listed(ranks),
            time(*waited)
        ),
        BlindSpot::ShortWait { ranks, waited } => format!(
            "Rank {} had waited for {} when the input ended, which is too short to call a hang. Report again later, or \
             set `--hang-timeout SECONDS` below that.",
            listed(ranks),
            time(*waited)
        ),
        BlindSpot::RanksMissing { count, named } => {
            let which = if named.is_empty() { String::new() } else { format!(" (rank {})", listed(named)) };
            format!(
                "The input lacks the last state of {count} of the job's ranks{which}, so a hang among those can't be \
                 seen. Copy every host's files into one folder, and run `cclscope report FOLDER`."
            )
        }
        BlindSpot::InFlight { ranks } => format!(
            "Operations that other ranks have completed are pending for rank {}, and nobody waits for it. Its dump may \
             only be older than theirs: write all dumps again, and run `cclscope report` on those.",
            listed(ranks)
        ),
        BlindSpot::Paused { ranks } => format!(
            "The recording of rank {} was paused, so a call that it never made can't be told from one that went \
             unrecorded. Run `{RECORD}` without CCLSCOPE_DELAY, CCLSCOPE_DURATION or `cclscope stop`.",
            listed(ranks)
        ),
    };
    Unchecked { check: "hangs", reason }
}
