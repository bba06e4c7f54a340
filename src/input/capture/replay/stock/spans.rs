//! Draws an execution that is over: its call, its channels, and the whole operation by the best times that it has.

use super::channels::{ChannelClock, ChannelRun, TaskRun};
use super::execution::{CallSpan, Execution, Observed, least_channels};
use crate::input::capture::method;
use crate::input::capture::replay::context::Context;
use crate::input::capture::replay::lanes::{ChannelId, CommLanes};
use crate::input::capture::replay::output::Output;
use crate::input::capture::replay::polled::PolledInterval;
use crate::model::{Category, Cut, Evidence, Interval, LocalTime, Nanos, PollCheck, Routing, Span, TimedBy, op};

/// The steps of a GPU's clock may put a kernel's time so far outside the stamps around it.
const CLOCK_STEP: Nanos = 2048;
/// The fit of a GPU's clock may miss its bound by so much before a channel's time is thrown away.
const FIT_MARGIN: Nanos = 1_000_000;

pub struct Closed {
    pub execution: Execution,
    pub replay: Option<u32>,
    /// Those of each task in turn. None of them is open.
    pub runs: Vec<TaskRun>,
    /// The plugin should have reported a task, and didn't.
    pub bypassed_plugin: bool,
}

/// The times of a whole operation.
struct Timing {
    observed: Observed,
    evidence: Evidence,
}

impl Closed {
    pub fn draw(mut self, context: Context, lanes: &mut CommLanes, output: &mut Output) {
        let call = self.execution.call;
        let mut span = context.span_of_call(&call, self.replay, self.execution.engine);
        let routing = self.execution.tokens.map_or(Routing::Hidden, Routing::Counted);
        span.routing = [op::DISPATCH, op::COMBINE].contains(&call.op).then_some(&routing);
        if let Some(CallSpan { lane, interval }) = self.execution.call_span {
            let evidence = Evidence { bypassed_plugin: self.bypassed_plugin, ..Evidence::default() };
            let Interval { start, end } = interval;
            output.span(lane, &mut Span { category: Category::Call, start, end, evidence, ..span.clone() });
        }

        let reported = self.runs.len();
        self.runs.retain(|each| is_credible(&each.run, &self.execution));
        output.tally.wrong_channel_times += (reported - self.runs.len()) as u64;
        for run in &self.runs {
            self.draw_channel(context, run, &span, lanes, output);
        }

        let expected = self.execution.timed_tasks().map(least_channels).sum();
        let has_all_channels = self.runs.len() == reported && reported >= expected;
        let Some(Timing { observed, evidence }) = self.best_timing(has_all_channels) else {
            output.tally.never_started += u64::from(self.execution.is_timed() && reported == 0);
            return;
        };
        if evidence.timed_by == Some(TimedBy::Polled) {
            output.tally.polled.add(evidence.errors);
        }
        span.category = Category::Collective;
        span.start = observed.start;
        span.end = observed.until();
        span.cut = observed.cut;
        span.join = context.join(&call, &span);
        span.evidence = evidence;
        let lane = lanes.comm(context, call.comm, output);
        output.span(lane, &mut span);
    }

    fn draw_channel(&self, context: Context, of: &TaskRun, whole: &Span, lanes: &mut CommLanes, output: &mut Output) {
        let TaskRun { task, run } = of;
        let mut span = Span {
            name: method::half_name(task.engine).unwrap_or(whole.name),
            category: Category::Channel,
            start: run.observed.start,
            end: run.observed.until(),
            cut: run.observed.cut,
            bytes: None,
            peer: context.peer_in(whole, task.peer).or(whole.peer),
            evidence: self.evidence_of_plugin(run),
            ..whole.clone()
        };
        let channel = ChannelId { comm: self.execution.call.comm, channel: run.channel.into() };
        let lane = lanes.channel(context, channel, output);
        output.span(lane, &mut span);
    }

    /// The plugin's end is that of a block's first thread, which only in a ring is the last to finish.
    fn plugin_has_true_end(&self) -> bool {
        self.execution.engine.is_some_and(method::is_ring)
    }

    fn evidence(&self, timed_by: TimedBy) -> Evidence {
        Evidence {
            timed_by: Some(timed_by),
            shared: self.execution.shared,
            bypassed_plugin: self.bypassed_plugin,
            ..Evidence::default()
        }
    }

    fn evidence_of_plugin(&self, run: &ChannelRun) -> Evidence {
        let timed_by = if run.is_timed_by_gpu() { TimedBy::Plugin } else { TimedBy::Proxy };
        Evidence { end_is_lower_bound: !self.plugin_has_true_end(), ..self.evidence(timed_by) }
    }

    /// The channels' times are best if they cover the whole operation. Then come stamps, polls, and other channels.
    fn best_timing(&self, has_all_channels: bool) -> Option<Timing> {
        let Execution { stamps, polled, shared, .. } = self.execution;
        let on_channels = self.runs.iter().map(|each| each.run.observed).reduce(Observed::hull);
        let exact = on_channels.filter(|_| has_all_channels && self.runs[0].run.is_timed_by_gpu());
        let whole = exact.filter(|exact| self.plugin_has_true_end() && !shared && exact.cut.is_none());
        match (stamps, polled) {
            (Some(stamps), _) if whole.is_none() => {
                // The first stamp also waits for the host to launch the kernel, so a channel's start is better.
                let start = exact.map_or(stamps.start, |exact| exact.start);
                let check = polled.and_then(|polled| check_polls(polled, stamps));
                let evidence = Evidence { check, ..self.evidence(TimedBy::Stream) };
                Some(Timing { observed: Observed { start, ..stamps }, evidence })
            }
            // Polled times are on the host's clock, so they hold even where the GPU's clock is only roughly known.
            (None, Some(polled))
                if whole.is_none_or(|whole| whole.start < polled.start || polled.end < whole.until()) =>
            {
                let observed = Observed { start: polled.start, end: Some(polled.end), cut: polled.cut };
                Some(Timing {
                    observed,
                    evidence: Evidence { errors: polled.errors, ..self.evidence(TimedBy::Polled) },
                })
            }
            _ => {
                let mut observed = on_channels?;
                observed.cut = observed.cut.or((!has_all_channels).then_some(Cut::Lost));
                Some(Timing { observed, evidence: self.evidence_of_plugin(&self.runs[0].run) })
            }
        }
    }
}

/// The library's proxy thread may read a slot that an older or a newer work has written.
fn is_credible(run: &ChannelRun, execution: &Execution) -> bool {
    if run.is_blank {
        return false;
    }
    let ChannelClock::Gpu { error } = run.clock else { return true };
    let observed = run.observed;
    let slack = error.map(|error| error + FIT_MARGIN);
    let is_in_order = observed.cut.is_some() || observed.end.is_none_or(|end| observed.start <= end);
    let fits_polls = execution.polled.zip(slack).is_none_or(|(polled, slack)| starts_within(observed, polled, slack));
    let fits_launch = match execution.stamps {
        Some(stamps) => lies_within(observed, stamps),
        None => execution.not_before.zip(slack).is_none_or(|(called, slack)| called - slack <= observed.start),
    };
    is_in_order && fits_polls && fits_launch
}

fn starts_within(run: Observed, polled: PolledInterval, slack: Nanos) -> bool {
    polled.start - slack <= run.start && (polled.cut.is_some() || run.start <= polled.end + slack)
}

fn lies_within(run: Observed, stamps: Observed) -> bool {
    let ends_in_time = run.cut.is_some() || stamps.cut.is_some() || run.until() <= stamps.until() + CLOCK_STEP;
    stamps.start - CLOCK_STEP <= run.start && ends_in_time
}

fn check_polls(polled: PolledInterval, stamps: Observed) -> Option<PollCheck> {
    let stamped_end = stamps.end.filter(|_| polled.cut.is_none() && stamps.cut.is_none())?;
    Some(PollCheck {
        start_us: micros_after(polled.start, stamps.start)?,
        end_us: micros_after(polled.end, stamped_end)?,
        errors: polled.errors,
    })
}

fn micros_after(time: LocalTime, reference: LocalTime) -> Option<i32> {
    i32::try_from((time - reference) / 1000).ok()
}
