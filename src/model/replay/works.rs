//! Joins the host's plans to the channels' records: a span for each work on each channel, and one for each
//! operation over all its channels.

use super::lanes::CommLanes;
use super::{Context, Output};
use crate::model::process::{CallId, call_id};
use crate::model::{Category, Cut, Span, Time};
use cclscope_capture::{Call, Detail, Record, Work, abi};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// An operation is closed this long after the last that was heard of it: more works of it may yet be planned, and its
/// groups' last records may yet come.
pub const QUIET_NANOS: i64 = 200_000_000;

/// A communicator's handle, and a channel.
type ChannelId = (u32, u32);

/// One execution of a call on this rank.
#[derive(Clone)]
struct Execution {
    call: Call,
    algorithm_and_protocol: (u8, u8),
    detail: Detail,
    /// Of its works that are not in a graph.
    tags: Vec<u32>,
    /// Each work counts once for each of its channels.
    parts: u32,
    ended_parts: u32,
    open_parts: u32,
    times: Option<(Time, Time)>,
    cut: Option<Cut>,
    last_heard: Time,
}

impl Execution {
    fn new(work: &Work) -> Execution {
        let (call, detail, algorithm_and_protocol) = (work.call, work.detail, (work.algorithm, work.protocol));
        Execution {
            call,
            algorithm_and_protocol,
            detail,
            tags: Vec::new(),
            parts: 0,
            ended_parts: 0,
            open_parts: 0,
            times: None,
            cut: None,
            last_heard: Time(0),
        }
    }

    fn add(&mut self, work: &Work) {
        self.parts = work.shares.iter().fold(self.parts, |parts, share| parts.saturating_add(share.channels));
        // Older libraries have a work for each channel, and the settings choose only some channels.
        self.detail = match (self.detail, work.detail) {
            (Detail::NotChosen, other) | (other, Detail::NotChosen) => other,
            (known, other) => known.max(other),
        };
    }

    fn saw(&mut self, time: Time) {
        self.times = Some(self.times.map_or((time, time), |(start, end)| (start.min(time), end.max(time))));
        self.last_heard = self.last_heard.max(time);
    }
}

#[derive(Default)]
struct Channel {
    /// Tags, with their replay and start.
    open: Vec<(u32, Option<u32>, Time)>,
    /// For the begin that comes next.
    replay: Option<u32>,
    latest: Option<Time>,
}

pub struct Works<'a> {
    context: Context<'a>,
    /// By communicator and tag.
    planned: FxHashMap<(u32, u32), Work>,
    /// How each execution of a call in a graph starts out.
    graph_calls: FxHashMap<CallId, Execution>,
    executions: FxHashMap<(CallId, Option<u32>), Execution>,
    channels: BTreeMap<ChannelId, Channel>,
    lanes: CommLanes,
    last_loss: Option<Time>,
    now: Time,
    last_settled: Time,
}

/// If the algorithm is a half of a transfer between two ranks.
pub fn half_name(algorithm: u8) -> Option<&'static str> {
    match algorithm.into() {
        abi::CCLSCOPE_ALGORITHM_SEND => Some("send"),
        abi::CCLSCOPE_ALGORITHM_RECV => Some("recv"),
        _ => None,
    }
}

/// The span of a work, less its times.
pub fn span_of<'a>(context: Context<'a>, work: &Work, replay: Option<u32>) -> Span<'a> {
    let span = context.span_of(&work.call, replay, Some((work.algorithm, work.protocol)));
    let Some(name) = half_name(work.algorithm) else { return span };
    Span {
        name,
        peer: span.operation.zip(work.peer).map(|(operation, peer)| context.ranks.peer(operation.series.comm, peer)),
        ..span
    }
}

impl<'a> Works<'a> {
    pub fn new(context: Context<'a>) -> Works<'a> {
        let mut graph_calls = FxHashMap::default();
        for work in context.process.graph_works.values() {
            graph_calls.entry(call_id(&work.call)).or_insert_with(|| Execution::new(work)).add(work);
        }
        let (planned, executions, channels, lanes) = Default::default();
        Works {
            context,
            planned,
            graph_calls,
            executions,
            channels,
            lanes,
            last_loss: None,
            now: Time(0),
            last_settled: Time(0),
        }
    }

    pub fn get(&self, comm: u32, tag: u32) -> Option<&Work> {
        self.planned.get(&(comm, tag)).or_else(|| self.context.process.graph_works.get(&(comm, tag)))
    }

    pub fn plan(&mut self, work: Work, time: Time) {
        let execution = self.executions.entry((call_id(&work.call), None)).or_insert_with(|| Execution::new(&work));
        execution.add(&work);
        execution.tags.push(work.tag);
        execution.last_heard = execution.last_heard.max(time);
        self.planned.insert((work.call.comm, work.tag), work);
    }

    fn execution(&mut self, comm: u32, tag: u32, replay: Option<u32>) -> Option<&mut Execution> {
        let id = call_id(&self.get(comm, tag)?.call);
        let Some(replay) = replay else { return self.executions.get_mut(&(id, None)) };
        let first = self.graph_calls.get(&id)?;
        let detail = if replay == 0 { first.detail } else { Detail::NotChosen };
        Some(self.executions.entry((id, Some(replay))).or_insert_with(|| Execution { detail, ..first.clone() }))
    }

    pub fn record(&mut self, id: ChannelId, time: Time, record: Record, output: &mut Output) {
        let channel = self.channels.entry(id).or_default();
        let (tag, replay) = (record.payload, channel.replay.take());
        channel.latest = channel.latest.max(Some(time));
        match record.code {
            abi::CCLSCOPE_CODE_WORK_REPLAY => channel.replay = Some(record.payload),
            abi::CCLSCOPE_CODE_WORK_BEGIN => {
                channel.open.push((tag, replay, time));
                if let Some(execution) = self.execution(id.0, tag, replay) {
                    execution.open_parts += 1;
                    execution.saw(time);
                }
            }
            abi::CCLSCOPE_CODE_WORK_END => match channel.open.iter().position(|open| open.0 == tag) {
                Some(index) => {
                    let open = channel.open.remove(index);
                    self.end_part(id, open, time, None, output);
                }
                // Its begin was lost.
                None => self.execution(id.0, tag, None).into_iter().for_each(|execution| execution.saw(time)),
            },
            _ => {}
        }
    }

    fn end_part(
        &mut self,
        id: ChannelId,
        (tag, replay, start): (u32, Option<u32>, Time),
        end: Time,
        cut: Option<Cut>,
        output: &mut Output,
    ) {
        let end = end.max(start);
        if let Some(execution) = self.execution(id.0, tag, replay) {
            execution.open_parts = execution.open_parts.saturating_sub(1);
            execution.ended_parts += 1;
            execution.cut = cut.filter(|_| execution.cut != Some(Cut::Unfinished)).or(execution.cut);
            execution.saw(end);
        }
        let span = self.get(id.0, tag).map_or(Span { name: "unknown", ..Span::default() }, |work| {
            let share = work.shares.iter().find(|share| id.1.wrapping_sub(share.first_channel) < share.channels);
            Span { bytes: share.and_then(|share| share.bytes), ..span_of(self.context, work, replay) }
        });
        let lane = self.lanes.channel(self.context, id.0, id.1, output);
        output.span(lane, &mut Span { category: Category::Channel, start, end, cut, ..span });
    }

    fn cut_channel(&mut self, id: ChannelId, cut: Cut, until: Time, output: &mut Output) {
        let channel = self.channels.entry(id).or_default();
        let until = channel.latest.map_or(until, |latest| latest.max(until));
        channel.replay = None;
        for open in std::mem::take(&mut channel.open) {
            self.end_part(id, open, until, Some(cut), output);
        }
    }

    pub fn cut_channels(&mut self, cut: Cut, until: Time, output: &mut Output) {
        if cut == Cut::Lost {
            self.last_loss = Some(self.now);
        }
        for id in self.channels.keys().copied().collect::<Vec<_>>() {
            self.cut_channel(id, cut, until, output);
        }
    }

    pub fn lose(&mut self, id: ChannelId, count: u64, resumed: Time, output: &mut Output) {
        self.cut_channel(id, Cut::Lost, Time(0), output);
        self.last_loss = Some(resumed.max(self.now));
        let (lane, start) =
            (self.lanes.channel(self.context, id.0, id.1, output), self.channels[&id].latest.unwrap_or(resumed));
        output.loss(lane, start.min(resumed), resumed, count);
    }

    /// Closes the operations that are over. One that a loss may have hit gets much longer to show that it isn't.
    pub fn settle(&mut self, now: Time, output: &mut Output) {
        self.now = now;
        if now.0 - self.last_settled.0 >= QUIET_NANOS {
            self.last_settled = now;
            let last_loss = self.last_loss;
            self.close(output, |execution| {
                let quiet = now.0 - execution.last_heard.0;
                let is_orphan = execution.open_parts == 0 && last_loss.is_some() && quiet > 3000 * QUIET_NANOS;
                is_orphan || (execution.ended_parts >= execution.parts && quiet > QUIET_NANOS)
            });
        }
    }

    pub fn finish(&mut self, end: Time, output: &mut Output) {
        // With no loss to explain it, a part that is missing had yet to begin.
        if self.last_loss.is_none() {
            for execution in self
                .executions
                .values_mut()
                .filter(|execution| execution.ended_parts < execution.parts && execution.times.is_some())
            {
                execution.cut = Some(Cut::Unfinished);
                execution.saw(end);
            }
        }
        self.close(output, |_| true);
    }

    fn close(&mut self, output: &mut Output, is_over: impl Fn(&Execution) -> bool) {
        let mut over: Vec<_> = self.executions.extract_if(|_, execution| is_over(execution)).collect();
        over.sort_by_key(|(id, execution)| (execution.times, *id));
        for ((_, replay), execution) in over {
            let (call, context) = (execution.call, self.context);
            execution.tags.iter().for_each(|&tag| _ = self.planned.remove(&(call.comm, tag)));
            let Some((start, end)) = execution.times else {
                output.tally.never_started += 1;
                continue;
            };
            *output.tally.details.entry(execution.detail).or_default() += 1;
            let span = context.span_of(&call, replay, Some(execution.algorithm_and_protocol));
            let join = context.join(&call, &span);
            let cut = execution.cut.or((execution.ended_parts < execution.parts).then_some(Cut::Lost));
            let lane = self.lanes.comm(context, call.comm, output);
            output.span(lane, &mut Span { category: Category::Collective, start, end, cut, join, ..span });
        }
    }
}
