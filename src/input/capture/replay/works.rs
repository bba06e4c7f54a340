//! For a library with probes, joins the host's plans to the channels' records. That gives a span for each work on each
//! channel, and one for each operation over all its channels.

use super::context::{Context, Cutoff, QUIET, START_PATIENCE, unknown_work};
use super::lanes::{ChannelId, CommLanes};
use super::output::Output;
use crate::input::capture::method;
use crate::input::capture::process::{CallId, CommTag, ExecutionId};
use crate::model::{Category, Cut, Interval, LocalTime, Span};
use cclscope_capture::stock::Engine;
use cclscope_capture::{Call, Detail, Record, Work, abi};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// One execution of a call on this rank. A part of it is one of its works on one channel.
#[derive(Clone)]
struct ProbedExecution {
    call: Call,
    engine: Engine,
    detail: Detail,
    /// The tags of its works that are not in a graph.
    tags: Vec<u32>,
    planned_parts: u32,
    open_parts: u32,
    ended_parts: u32,
    /// From its first record to its last.
    times: Option<Interval<LocalTime>>,
    cut: Option<Cut>,
    last_heard: LocalTime,
}

impl ProbedExecution {
    fn new(work: &Work) -> ProbedExecution {
        ProbedExecution {
            call: work.call,
            engine: method::engine_of(work),
            detail: work.detail,
            tags: Vec::new(),
            planned_parts: 0,
            open_parts: 0,
            ended_parts: 0,
            times: None,
            cut: None,
            last_heard: LocalTime::default(),
        }
    }

    fn add(&mut self, work: &Work) {
        for share in &work.shares {
            self.planned_parts = self.planned_parts.saturating_add(share.channels);
        }
        // Older libraries have a work for each channel, and the settings choose only some channels.
        self.detail = match (self.detail, work.detail) {
            (Detail::NotChosen, other) | (other, Detail::NotChosen) => other,
            (known, other) => known.max(other),
        };
    }

    fn saw_record(&mut self, time: LocalTime) {
        let moment = Interval::new(time, time);
        self.times = Some(self.times.map_or(moment, |times| times.hull(moment)));
        self.last_heard = self.last_heard.max(time);
    }

    fn lacks_parts(&self) -> bool {
        self.ended_parts < self.planned_parts
    }
}

/// A work that has begun on a channel.
struct OpenWork {
    tag: u32,
    replay: Option<u32>,
    start: LocalTime,
}

#[derive(Default)]
struct ChannelState {
    open: Vec<OpenWork>,
    /// Which replay of a graph the next begin belongs to.
    replay: Option<u32>,
    latest: Option<LocalTime>,
}

pub struct Works<'a> {
    context: Context<'a>,
    planned: FxHashMap<CommTag, Work>,
    /// How each execution of a call in a graph starts out.
    graph_calls: FxHashMap<CallId, ProbedExecution>,
    executions: FxHashMap<ExecutionId, ProbedExecution>,
    channels: BTreeMap<ChannelId, ChannelState>,
    lanes: CommLanes,
    has_lost_records: bool,
    last_settled: LocalTime,
}

impl<'a> Works<'a> {
    pub fn new(context: Context<'a>) -> Works<'a> {
        let mut graph_calls = FxHashMap::default();
        for work in context.process.graph_works.values() {
            graph_calls.entry(CallId::of(&work.call)).or_insert_with(|| ProbedExecution::new(work)).add(work);
        }
        Works {
            context,
            planned: FxHashMap::default(),
            graph_calls,
            executions: FxHashMap::default(),
            channels: BTreeMap::new(),
            lanes: CommLanes::default(),
            has_lost_records: false,
            last_settled: context.recording.origin,
        }
    }

    pub fn get(&self, tag: CommTag) -> Option<&Work> {
        self.planned.get(&tag).or_else(|| self.context.process.graph_works.get(&tag))
    }

    pub fn plan(&mut self, work: Work, time: LocalTime) {
        let id = ExecutionId::of(&work.call, None);
        let execution = self.executions.entry(id).or_insert_with(|| ProbedExecution::new(&work));
        execution.add(&work);
        execution.tags.push(work.tag);
        execution.last_heard = execution.last_heard.max(time);
        self.planned.insert(CommTag::of_work(&work), work);
    }

    /// The execution that a work is part of. A graph's replay begins with its first record.
    fn execution(&mut self, tag: CommTag, replay: Option<u32>) -> Option<&mut ProbedExecution> {
        let id = ExecutionId::of(&self.get(tag)?.call, replay);
        let Some(replay) = replay else { return self.executions.get_mut(&id) };
        let first = self.graph_calls.get(&id.call)?;
        let detail = if replay == 0 { first.detail } else { Detail::NotChosen };
        Some(self.executions.entry(id).or_insert_with(|| ProbedExecution { detail, ..first.clone() }))
    }

    /// A record from a channel's ring.
    pub fn record(&mut self, id: ChannelId, time: LocalTime, record: Record, output: &mut Output) {
        let channel = self.channels.entry(id).or_default();
        let replay = channel.replay.take();
        channel.latest = channel.latest.max(Some(time));
        let tag = record.payload;
        match record.code {
            abi::CCLSCOPE_CODE_WORK_REPLAY => channel.replay = Some(record.payload),
            abi::CCLSCOPE_CODE_WORK_BEGIN => {
                channel.open.push(OpenWork { tag, replay, start: time });
                if let Some(execution) = self.execution(CommTag { comm: id.comm, tag }, replay) {
                    execution.open_parts += 1;
                    execution.saw_record(time);
                }
            }
            abi::CCLSCOPE_CODE_WORK_END => {
                if let Some(index) = channel.open.iter().position(|open| open.tag == tag) {
                    let open = channel.open.remove(index);
                    self.end_part(id, open, time, None, output);
                } else if let Some(execution) = self.execution(CommTag { comm: id.comm, tag }, None) {
                    // The work's begin was lost.
                    execution.saw_record(time);
                }
            }
            _ => {}
        }
    }

    fn end_part(&mut self, id: ChannelId, open: OpenWork, end: LocalTime, cut: Option<Cut>, output: &mut Output) {
        let tag = CommTag { comm: id.comm, tag: open.tag };
        let end = end.max(open.start);
        if let Some(execution) = self.execution(tag, open.replay) {
            execution.open_parts = execution.open_parts.saturating_sub(1);
            execution.ended_parts += 1;
            if cut.is_some() && execution.cut != Some(Cut::Unfinished) {
                execution.cut = cut;
            }
            execution.saw_record(end);
        }
        let span = match self.get(tag) {
            Some(work) => Span { bytes: bytes_on(work, id.channel), ..self.context.span_of_work(work, open.replay) },
            None => unknown_work(),
        };
        let lane = self.lanes.channel(self.context, id, output);
        output.span(lane, &mut Span { category: Category::Channel, start: open.start, end, cut, ..span });
    }

    fn cut_channel(&mut self, id: ChannelId, cutoff: Cutoff, output: &mut Output) {
        let channel = self.channels.entry(id).or_default();
        let until = channel.latest.map_or(cutoff.until, |latest| latest.max(cutoff.until));
        channel.replay = None;
        for open in std::mem::take(&mut channel.open) {
            self.end_part(id, open, until, Some(cutoff.cut), output);
        }
    }

    pub fn cut_channels(&mut self, cutoff: Cutoff, output: &mut Output) {
        self.has_lost_records |= cutoff.cut == Cut::Lost;
        for id in Vec::from_iter(self.channels.keys().copied()) {
            self.cut_channel(id, cutoff, output);
        }
    }

    /// `count` of a channel's records are missing before `resumed`.
    pub fn lose(&mut self, id: ChannelId, count: u64, resumed: LocalTime, output: &mut Output) {
        self.cut_channel(id, Cutoff::LOST, output);
        self.has_lost_records = true;
        let lane = self.lanes.channel(self.context, id, output);
        let start = self.channels[&id].latest.map_or(resumed, |latest| latest.min(resumed));
        output.loss(lane, Interval::new(start, resumed), count);
    }

    /// Closes the operations that are over. One whose missing parts may have been lost gets much longer to show that
    /// they weren't.
    pub fn settle(&mut self, now: LocalTime, output: &mut Output) {
        if now - self.last_settled < QUIET {
            return;
        }
        self.last_settled = now;
        let has_lost_records = self.has_lost_records;
        self.close(output, |execution| {
            let quiet = now - execution.last_heard;
            let is_given_up = has_lost_records && execution.open_parts == 0 && quiet > START_PATIENCE;
            is_given_up || (!execution.lacks_parts() && quiet > QUIET)
        });
    }

    pub fn finish(&mut self, end: LocalTime, output: &mut Output) {
        // With no loss to explain it, a part that is missing had yet to begin.
        if !self.has_lost_records {
            for execution in self.executions.values_mut() {
                if execution.lacks_parts() && execution.times.is_some() {
                    execution.cut = Some(Cut::Unfinished);
                    execution.saw_record(end);
                }
            }
        }
        self.close(output, |_| true);
    }

    fn close(&mut self, output: &mut Output, is_over: impl Fn(&ProbedExecution) -> bool) {
        let mut over = Vec::from_iter(self.executions.extract_if(|_, execution| is_over(execution)));
        over.sort_unstable_by_key(|(id, execution)| (execution.times, *id));
        for (id, execution) in over {
            for &tag in &execution.tags {
                self.planned.remove(&CommTag { comm: id.call.comm, tag });
            }
            self.draw(&execution, id.replay, output);
        }
    }

    fn draw(&mut self, execution: &ProbedExecution, replay: Option<u32>, output: &mut Output) {
        let Some(Interval { start, end }) = execution.times else {
            output.tally.never_started += 1;
            return;
        };
        *output.tally.details.entry(execution.detail).or_default() += 1;
        let call = &execution.call;
        let mut span = self.context.span_of_call(call, replay, Some(execution.engine));
        span.evidence.has_detail = execution.detail != Detail::NotChosen;
        let join = self.context.join(call, &span);
        let cut = execution.cut.or(execution.lacks_parts().then_some(Cut::Lost));
        let lane = self.lanes.comm(self.context, call.comm, output);
        output.span(lane, &mut Span { category: Category::Collective, start, end, cut, join, ..span });
    }
}

/// How many of a work's bytes are on this channel.
fn bytes_on(work: &Work, channel: u32) -> Option<u64> {
    work.shares.iter().find(|share| channel.wrapping_sub(share.first_channel) < share.channels)?.bytes
}
