//! Corrects a job's times, and says what was done.

use super::observe::Clocks;
use super::place::Placed;
use crate::model::setup::HealthSample;
use crate::model::{
    Correction, Entry, Job, LocalTime, Rank, RankData, RankInfo, Step, StreamWait, Task, Time, UserSpan, rank_list,
};

/// `placed` has each of the `clocks`.
pub fn apply(local: Job<LocalTime>, clocks: &Clocks, placed: &[Placed]) -> Job {
    let clock_of = |rank: Rank| &placed[clocks.of_rank[&rank]];
    let entries = local.entries.into_iter().map(|entry| correct_entry(&clock_of(entry.rank).correction, entry));
    let mut job = Job {
        ranks: local.ranks.into_iter().map(|(rank, data)| (rank, correct_rank(clock_of(rank), data))).collect(),
        comms: local.comms,
        entries: entries.collect(),
        instances: local.instances,
        in_kernels: local.in_kernels,
        operators: local.operators,
        input_start: local.input_start,
        lost_events: local.lost_events,
        silent_ranks: local.silent_ranks,
        warnings: local.warnings,
        notes: local.notes,
    };
    if clocks.count > 1 {
        let unbounded = job.ranks.iter().filter(|(_, data)| data.clock_error.is_none()).map(|(&rank, _)| rank);
        let (contradicted, unobserved): (Vec<Rank>, Vec<Rank>) =
            unbounded.partition(|&rank| clock_of(rank).is_contradicted);
        tell(&mut job, unobserved, contradicted);
    }
    job
}

fn correct_entry(correction: &Correction, entry: Entry<LocalTime>) -> Entry {
    Entry {
        rank: entry.rank,
        seq: entry.seq,
        state: entry.state,
        call: entry.call.map(|call| correction.interval(call)),
        gpu: entry.gpu.map(|gpu| correction.interval(gpu)),
        errors: entry.errors,
        ending: entry.ending,
        shared: entry.shared,
        stream: entry.stream,
        thread: entry.thread,
        kind: entry.kind,
    }
}

fn correct_info(correction: &Correction, info: RankInfo) -> RankInfo<Time> {
    RankInfo {
        host: info.host,
        pid: info.pid,
        device: info.device,
        has_gpu: info.has_gpu,
        is_emulated: info.is_emulated,
        clock: info.clock,
        gpu_error: info.gpu_error,
        last_alive: info.last_alive.map(|time| correction.time(time)),
        exited: info.exited,
        aborted: info.aborted,
        open_spans: info.open_spans,
        comm_change: info.comm_change,
        first_span: info.first_span.map(|time| correction.time(time)),
        traced: info.traced.into_iter().map(|traced| correction.interval(traced)).collect(),
        tags: info.tags,
        setup: info.setup,
    }
}

fn correct_step(correction: &Correction, step: Step<LocalTime>) -> Step {
    let Step { number, interval, on_host } = step;
    Step { number, interval: correction.interval(interval), on_host: correction.interval(on_host) }
}

fn correct_task(correction: &Correction, task: Task<LocalTime>) -> Task {
    let Task { name, activity, interval, lane_id, launched_at } = task;
    let launched_at = launched_at.map(|time| correction.time(time));
    Task { name, activity, interval: correction.interval(interval), lane_id, launched_at }
}

fn correct_user_span(correction: &Correction, span: UserSpan<LocalTime>) -> UserSpan {
    let UserSpan { name, interval, step, on_stream, error } = span;
    UserSpan { name, interval: correction.interval(interval), step, on_stream, error }
}

fn correct_wait(correction: &Correction, wait: StreamWait<LocalTime>) -> StreamWait {
    let StreamWait { waiting, awaited, recorded, requested } = wait;
    StreamWait { waiting, awaited, recorded: correction.time(recorded), requested: correction.time(requested) }
}

fn correct_sample(correction: &Correction, sample: HealthSample) -> HealthSample<Time> {
    HealthSample { time: correction.time(sample.time), gpu: sample.gpu, ports: sample.ports }
}

fn correct_rank(clock: &Placed, data: RankData<LocalTime>) -> RankData {
    let correction = if clock.correction.changes_times() { clock.correction.clone() } else { Correction::default() };
    RankData {
        clock_error: clock.error.filter(|_| data.info.clock.is_some()).map(|error| error + data.info.gpu_error),
        info: correct_info(&correction, data.info),
        steps: data.steps.into_iter().map(|step| correct_step(&correction, step)).collect(),
        tasks: data.tasks.into_iter().map(|task| correct_task(&correction, task)).collect(),
        user_spans: data.user_spans.into_iter().map(|span| correct_user_span(&correction, span)).collect(),
        stream_waits: data.stream_waits.into_iter().map(|wait| correct_wait(&correction, wait)).collect(),
        health: data.health.into_iter().map(|sample| correct_sample(&correction, sample)).collect(),
        phases: data.phases,
        correction,
    }
}

/// Nothing bounds the clocks of the `unobserved` ranks, nor those of the `contradicted` ones.
fn tell(job: &mut Job, unobserved: Vec<Rank>, contradicted: Vec<Rank>) {
    let worst_us = job.ranks.values().filter_map(|data| data.clock_error).max().unwrap_or(0) as f64 / 1e3;
    let knots = job.ranks.values().flat_map(|data| &data.correction.knots);
    if let Some(largest) = knots.map(|knot| knot.offset.abs()).max() {
        let corrected = job.ranks.iter().filter(|(_, data)| data.correction.changes_times());
        let ranks = rank_list(corrected.map(|(&rank, _)| rank));
        job.notes.push(format!(
            "The clocks of rank {ranks} were corrected by up to {:.1} us, from the job's own traffic. They are now \
             right to within {worst_us:.1} us.",
            largest as f64 / 1e3
        ));
    } else if unobserved.is_empty() && contradicted.is_empty() {
        job.notes.push(format!(
            "The ranks' clocks are left alone, since the job's own traffic doesn't contradict them. They may still be off \
             by up to {worst_us:.1} us."
        ));
    }
    if !unobserved.is_empty() {
        job.notes.push(format!(
            "No traffic bounds the clock of rank {} on both sides, so it may be as far off as its host's wall clock.",
            rank_list(unobserved)
        ));
    }
    if !contradicted.is_empty() {
        job.warnings.push(format!(
            "the operations of rank {} contradict each other about its clock, which is left as it is. Blame goes by \
             durations there",
            rank_list(contradicted)
        ));
    }
}
