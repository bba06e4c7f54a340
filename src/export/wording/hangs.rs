//! The words of the findings on hangs and mismatches.

use super::{Finding, described, listed};
use crate::analysis::hangs::{Cause, Hang, HangDiagnosis, Mismatch, Numbered, Stalled};
use crate::export::units::time;
use crate::model::{Job, Rank, op};

/// A mismatch's sentence has so many calls. The table has all.
const MOST_CALLS: usize = 4;

pub fn finding(job: &Job, diagnosis: &HangDiagnosis) -> Finding {
    match diagnosis {
        HangDiagnosis::Stalled(found) => stalled(job, found),
        HangDiagnosis::Mismatch(found) => mismatch(job, found),
        HangDiagnosis::Hang(found) => hang(job, found),
    }
}

/// A finding's `cause`. It reads on from "the rank".
fn phrase(cause: Cause) -> &'static str {
    match cause {
        Cause::NeverJoined => "never joined",
        Cause::WroteNoDump => "wrote no dump",
        Cause::Died => "died",
        Cause::EndedEarly => "ended early",
        Cause::LostGpu => "lost its GPU",
        Cause::StuckOnGpu => "is stuck on its GPU",
        Cause::StuckInSetup => "is stuck making a communicator",
        Cause::StoppedCalling => "stopped calling",
        Cause::BusyElsewhere => "is busy with other calls",
        Cause::SkippedCall => "skipped a call",
        Cause::ExtraCall => "made an extra call",
        Cause::OtherOrder => "called in another order",
        Cause::InCircle => "waits in a circle",
        Cause::OtherOperation => "called another operation",
        Cause::OtherSize => "passed another size",
        Cause::OtherRoot => "passed another root",
        Cause::OtherType => "passed another type",
        Cause::UnequalTotals => "passed all-to-all sizes that don't add up",
    }
}

/// Such as `all_reduce 7 of communicator 0`, or `send 3 to rank 1 of communicator 4 (pp)`.
fn operation(job: &Job, numbered: Numbered) -> String {
    let name = numbered.op.name();
    let call = if numbered.is_guessed { format!("the {name}") } else { format!("{name} {}", numbered.seq) };
    let direction = if numbered.op == op::SEND { "to" } else { "from" };
    let peer = numbered.peer.map_or(String::new(), |peer| format!(" {direction} rank {peer}"));
    let comm = job.comm(numbered.series.comm);
    let role = comm.role.as_ref().map_or(String::new(), |role| format!(" ({role})"));
    format!("{call}{peer} of communicator {}{role}", comm.name)
}

fn place(job: &Job, hang: &Hang) -> String {
    hang.operation.map_or("the making of a communicator".to_owned(), |numbered| operation(job, numbered))
}

fn how_long(hang: &Hang) -> String {
    hang.waited.map_or(String::new(), |nanos| format!(" for {}", time(nanos)))
}

fn stalled(job: &Job, stalled: &Stalled) -> Finding {
    let first = *stalled.ranks.first().expect("a finding has a rank");
    let count = if stalled.hangs > 1 { format!(" in {} operations", stalled.hangs) } else { String::new() };
    let subject = if stalled.ranks.len() > 1 { "each of which" } else { "which" };
    let cause = phrase(stalled.cause);
    let text = match &stalled.mismatch {
        Some(mismatch) if !mismatch.has_norm => {
            format!("The job hangs{count} because of {}, which disagree about a call.", described(job, &stalled.ranks))
        }
        _ if stalled.cause == Cause::InCircle => {
            format!("The job hangs{count} because of {}, which wait for each other.", described(job, &stalled.ranks))
        }
        _ => format!("The job hangs{count} because of {}, {subject} {cause}.", described(job, &stalled.ranks)),
    };
    Finding {
        cause: cause.to_owned(),
        evidence: stalled_evidence(job, stalled, first),
        advice: advice(job, stalled.cause, first),
        ..Finding::new(job, "stalled", &stalled.ranks, text)
    }
}

fn stalled_evidence(job: &Job, stalled: &Stalled, rank: Rank) -> String {
    let hang = &stalled.hang;
    let own_call = stalled.own_call.map(|numbered| operation(job, numbered));
    let peers = hang.waiting.iter().filter(|peer| !hang.behind.contains(peer));
    let mut waiting = listed(peers.filter(|&&peer| peer != rank));
    if waiting.is_empty() {
        waiting = listed(&hang.waiting);
    }
    let wait = format!("Rank {waiting} waited{} in {}.", how_long(hang), place(job, hang));
    let last_call = own_call.as_ref().map_or(String::new(), |call| format!(" Its last call was {call}."));
    let own_call = own_call.unwrap_or_default();
    let facts = match (stalled.cause, &stalled.mismatch) {
        (_, Some(mismatch)) => format!("{wait} {}", mismatch_evidence(job, mismatch)),
        (Cause::NeverJoined, _) if !job.ranks.contains_key(&rank) => {
            format!("{wait} Rank {rank} left no file, which a process writes from when it begins to make one.")
        }
        (Cause::NeverJoined, _) => format!("{wait} Rank {rank} is not making one.{last_call}"),
        (Cause::WroteNoDump, _) => {
            format!("{wait} Every member that has a dump made that call, and no file of rank {rank} is among theirs.")
        }
        (Cause::Died | Cause::EndedEarly, _) => format!("{wait} {}{last_call}", end_evidence(stalled, rank)),
        (Cause::LostGpu, _) if job.ranks.values().any(|data| data.info.exited) => format!(
            "Other members have completed {own_call}, and it is still pending for rank {rank}. Another rank has exited, and \
             it would look the same if that rank had left before its last data was sent."
        ),
        (Cause::LostGpu, _) => {
            format!("Other members have completed {own_call}, and it is still pending for rank {rank}.")
        }
        (Cause::StuckOnGpu, _) => format!("{wait} Rank {rank} made that call, but its GPU never started the kernel."),
        (Cause::StuckInSetup, _) => format!("{wait} Rank {rank} is making a communicator instead."),
        (Cause::BusyElsewhere, _) => {
            format!("{wait} Rank {rank} has not made that call, and goes on with others.{last_call}")
        }
        (Cause::SkippedCall, _) => format!("{wait} Rank {rank} never made that call, and waits in {own_call} instead."),
        (Cause::OtherOrder, _) => {
            format!("{wait} Rank {rank} made that call only after {own_call}, and waits in that.")
        }
        (Cause::InCircle, _) => {
            format!(
                "{wait} Rank {rank} waits in {own_call} instead. The earlier calls don't show which rank went astray."
            )
        }
        _ => format!("{wait} Rank {rank} never made that call, and waits in no other.{last_call}"),
    };
    match job.ranks.get(&rank).map(|data| &data.info.open_spans).filter(|spans| !spans.is_empty()) {
        Some(spans) => format!("{facts} Its open spans are: {}.", spans.join(", ")),
        None => facts,
    }
}

fn end_evidence(stalled: &Stalled, rank: Rank) -> String {
    match (stalled.cause, stalled.outlived_by.map(time)) {
        (Cause::Died, Some(by)) => format!("The record of rank {rank} stops {by} before theirs, with no normal exit."),
        (_, Some(by)) => format!("The process of rank {rank} exited {by} before their records end."),
        (_, None) => format!("Rank {rank} is already destroying its communicator."),
    }
}

fn advice(job: &Job, cause: Cause, rank: Rank) -> String {
    let info = job.ranks.get(&rank).map(|data| &data.info);
    let host = info.and_then(|info| info.host.clone()).unwrap_or_else(|| format!("the host of rank {rank}"));
    let pid = info.and_then(|info| info.pid).map_or("PID".to_owned(), |pid| pid.to_string());
    let compare = "The table `last_calls` has its calls beside a peer's.";
    match cause {
        Cause::NeverJoined if info.is_none() => format!(
            "Read the launcher's log for rank {rank}: it never started, or stopped before ncclCommInitRank. If you copied \
             the capture, check that the copy is whole."
        ),
        Cause::NeverJoined | Cause::StoppedCalling => {
            format!("While the job hangs, see where the process stands, on {host}: py-spy dump --native --pid {pid}")
        }
        Cause::WroteNoDump => format!(
            "Check that no dump was left on {host}. If there is none, its process died or froze: read its log, and run \
             dmesg -T there for an out-of-memory kill or an Xid."
        ),
        Cause::Died => format!(
            "Read the end of its log, and run dmesg -T on {host} for an out-of-memory kill or a segfault. A process that \
             is stopped looks the same."
        ),
        Cause::EndedEarly => format!(
            "Look for an exception in the log of rank {rank}. If there is none, it made fewer calls than its peers: it \
             skipped one, or had fewer batches."
        ),
        Cause::LostGpu => format!(
            "Look for a CUDA error in its log, and check the GPU and its links on {host}: dmesg -T | grep -i xid"
        ),
        Cause::StuckOnGpu => {
            format!(
                "Find the kernel or the event that its stream waits for, on {host}: cuda-gdb -p {pid}, then info cuda kernels"
            )
        }
        Cause::StuckInSetup => {
            format!(
                "Check that all members make each communicator, in the same order. See where it is, on {host}: py-spy dump --pid {pid}"
            )
        }
        Cause::BusyElsewhere => format!(
            "If rank {rank} has long work of its own there, set --hang-timeout above that. Otherwise look for a branch \
             that skips the call."
        ),
        Cause::SkippedCall | Cause::ExtraCall | Cause::OtherOperation => {
            format!("Look for a branch or an exception that only rank {rank} takes before that call. {compare}")
        }
        Cause::InCircle => format!("One of these ranks skipped a call, or made two in another order. {compare}"),
        Cause::OtherOrder => format!("Make all ranks launch these operations in the same order. {compare}"),
        Cause::OtherSize => {
            format!("Look for a shape that depends on the rank's data, such as a last, short batch. {compare}")
        }
        Cause::OtherRoot => format!(
            "Pass the same root on all ranks, and check whether it counts in the group or in the job. {compare}"
        ),
        Cause::OtherType => format!("Look for a cast or an autocast region that only some ranks go through. {compare}"),
        Cause::UnequalTotals => {
            "Exchange the split sizes first, so that each rank expects from a peer what that peer sends it.".to_owned()
        }
    }
}

fn calls(mismatch: &Mismatch) -> String {
    let mut calls = Vec::new();
    for callers in mismatch.calls.iter().take(MOST_CALLS) {
        calls.push(format!("rank {} called {}", listed(&callers.ranks), callers.call));
    }
    calls.join("; ")
}

/// Such as `16 elements in all and expect 14 elements`.
fn totals(mismatch: &Mismatch) -> Option<String> {
    let totals = mismatch.totals?;
    Some(format!("{} in all and expect {}", totals.amount(totals.bytes?), totals.amount(totals.received_bytes?)))
}

fn mismatch_evidence(job: &Job, mismatch: &Mismatch) -> String {
    let odd = listed(&mismatch.calls[0].ranks);
    let pattern = match mismatch.cause {
        Cause::SkippedCall => format!(" The call of rank {odd} is the one that the others make next."),
        Cause::ExtraCall => format!(" The next call of rank {odd} is the one that the others make here."),
        Cause::OtherOrder => format!(" Rank {odd} swaps this call and the next."),
        _ if mismatch.is_of_types_alone() => " Such an operation completes, with wrong values.".to_owned(),
        _ => String::new(),
    };
    let by_history = match &mismatch.calls[..] {
        [.., other, norm] if mismatch.has_norm && norm.ranks.len() <= other.ranks.len() => {
            format!(" Only the call of rank {} fits the earlier ones.", listed(&norm.ranks))
        }
        _ => String::new(),
    };
    let Numbered { series, seq, .. } = mismatch.operation;
    format!(
        "As operation {seq} of communicator {}, {}.{by_history}{pattern}",
        job.comm(series.comm).name,
        calls(mismatch)
    )
}

fn mismatch(job: &Job, mismatch: &Mismatch) -> Finding {
    let Numbered { series, seq, .. } = mismatch.operation;
    let text = format!(
        "Ranks disagree about operation {seq} of communicator {}: {}. Look at {}.",
        job.comm(series.comm).name,
        totals(mismatch).map_or_else(|| calls(mismatch), |totals| format!("they send {totals}")),
        described(job, &mismatch.odd_ranks)
    );
    Finding {
        cause: phrase(mismatch.cause).to_owned(),
        evidence: mismatch_evidence(job, mismatch),
        advice: advice(job, mismatch.cause, mismatch.calls[0].ranks[0]),
        ..Finding::new(job, "mismatch", &mismatch.odd_ranks, text)
    }
}

/// Why one operation hangs, as far as it shows by itself.
struct HangReason {
    cause: &'static str,
    evidence: String,
    advice: &'static str,
}

fn hang_reason(hang: &Hang) -> HangReason {
    const FOLLOW: &str = "Start with the ranks that a `stalled` finding names. The table `hangs` has every wait.";
    if !hang.missing.is_empty() {
        let evidence = format!("It can't end without rank {}.", listed(&hang.missing));
        HangReason { cause: "a rank never came", evidence, advice: FOLLOW }
    } else if hang.follows_mismatch {
        let evidence = "The ranks made different calls in it or before it.".to_owned();
        HangReason { cause: "ranks disagree", evidence, advice: "Fix what the `mismatch` finding names." }
    } else if !hang.behind.is_empty() {
        let evidence = format!(
            "Rank {} made the call, but is held up by an earlier operation or by its GPU.",
            listed(&hang.behind)
        );
        HangReason { cause: "a rank is held up earlier", evidence, advice: FOLLOW }
    } else if !hang.absent.is_empty() {
        let evidence = format!("The input doesn't show what rank {} was doing.", listed(&hang.absent));
        HangReason {
            cause: "a rank is not in the input",
            evidence,
            advice: "Add the files of all ranks, from every host.",
        }
    } else {
        HangReason {
            cause: "all ranks came",
            evidence: "No rank of the input is missing from it, and no call differs in what the input records."
                .to_owned(),
            advice: "If no `stalled` finding names a rank, check that all ranks were started, and then the network and \
                     the GPUs: look for warnings in a run with NCCL_DEBUG=WARN, and run dmesg -T on each host.",
        }
    }
}

fn hang(job: &Job, hang: &Hang) -> Finding {
    let is_held_up = !hang.behind.is_empty() && hang.behind != hang.waiting;
    let waiting =
        hang.waiting.iter().filter(|rank| !(is_held_up && hang.missing.is_empty() && hang.behind.contains(rank)));
    let others = if !hang.missing.is_empty() {
        format!("rank {} never came", listed(&hang.missing))
    } else if is_held_up {
        format!("rank {} is held up before it", listed(&hang.behind))
    } else if !hang.absent.is_empty() {
        format!("rank {} is not in the input", listed(&hang.absent))
    } else {
        "all ranks in the input came".to_owned()
    };
    let in_kernel = hang.stuck_in.as_ref().map_or(String::new(), |places| format!(" In the kernel, {places}."));
    let text = format!(
        "A hang in {}: rank {} waited{}, and {others}.{in_kernel}",
        place(job, hang),
        listed(waiting),
        how_long(hang)
    );
    let HangReason { cause, evidence, advice } = hang_reason(hang);
    Finding {
        cause: cause.to_owned(),
        evidence,
        advice: advice.to_owned(),
        ..Finding::new(job, "hang", &hang.missing, text)
    }
}
