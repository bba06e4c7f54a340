//! One execution of a call of a library without probes: all that its interposers and its plugin said, as spans.

use super::lanes::CommLanes;
use super::polled::PolledInterval;
use super::{Context, Output};
use crate::model::{Category, Cut, Evidence, LaneId, Method, PollCheck, Span, Time, TimedBy};
use cclscope_capture::stock::{Engine, Task};
use cclscope_capture::{Call, abi};

/// The steps of a GPU's clock may put a kernel's time just outside the stamps around it.
const CLOCK_STEP_NANOS: i64 = 2048;
/// A true time must not be thrown away because the fit of the clock has missed its bound.
const FIT_MARGIN_NANOS: i64 = 1_000_000;

/// From a begin to an end, as far as they were seen.
#[derive(Clone, Copy)]
pub struct Interval {
    pub start: Time,
    pub end: Option<Time>,
    pub cut: Option<Cut>,
}

/// A task on one channel.
pub struct Part {
    pub channel: u8,
    pub interval: Interval,
    /// By the GPU's clock. Otherwise the times are those at which the proxy thread noticed.
    pub by_gpu: bool,
    /// How far those may be from the host's times, if that is known.
    pub clock_error: Option<i64>,
    /// The library gave a time of zero, or one that is known to be another launch's.
    pub is_blank: bool,
}

pub struct Execution<'a> {
    pub call: Call,
    /// It waits here for what only the launch tells.
    pub call_span: Option<(LaneId, Span<'a>)>,
    pub in_call: bool,
    /// Nothing of it ran on the GPU before this.
    pub not_before: Option<Time>,
    pub is_stamped: bool,
    pub stamps: Option<Interval>,
    /// The tags of the polled launches that it is in, and their times once it is over.
    pub polled_tags: Vec<u32>,
    pub polled: Option<PolledInterval>,
    pub shared: bool,
    pub engine: Option<Engine>,
    pub tasks: Vec<Task>,
    pub last_heard: Time,
}

impl Interval {
    fn until(&self) -> Time {
        self.end.unwrap_or(self.start).max(self.start)
    }
}

fn check_polls(polled: PolledInterval, stamps: Interval) -> Option<PollCheck> {
    let micros = |polled: Time, stamped: Time| i32::try_from((polled.0 - stamped.0) / 1000).ok();
    let end = stamps.end.filter(|_| polled.cut.is_none() && stamps.cut.is_none())?;
    Some(PollCheck {
        start_us: micros(polled.start, stamps.start)?,
        end_us: micros(polled.end, end)?,
        errors: polled.errors,
    })
}

impl<'a> Execution<'a> {
    pub fn new(call: Call) -> Execution<'a> {
        Execution {
            call,
            call_span: None,
            in_call: false,
            not_before: None,
            is_stamped: false,
            stamps: None,
            polled_tags: Vec::new(),
            polled: None,
            shared: false,
            engine: None,
            tasks: Vec::new(),
            last_heard: Time(0),
        }
    }

    pub fn is_timed(&self) -> bool {
        self.is_stamped || !self.polled_tags.is_empty() || self.tasks.iter().any(|task| task.tag != 0)
    }

    /// The library's proxy thread may read a slot that an older or a newer work has written.
    fn is_credible(&self, part: &Part) -> bool {
        let Interval { start, end, cut } = part.interval;
        let is_within = |stamps: Interval| {
            let ends_in_time =
                cut.is_some() || stamps.cut.is_some() || part.interval.until().0 <= stamps.until().0 + CLOCK_STEP_NANOS;
            stamps.start.0 - CLOCK_STEP_NANOS <= start.0 && ends_in_time
        };
        let follows_call = self
            .not_before
            .zip(part.clock_error)
            .is_none_or(|(call, error)| call.0 - error - FIT_MARGIN_NANOS <= start.0);
        let fits_polls = self.polled.zip(part.clock_error).is_none_or(|(polled, error)| {
            let slack = error + FIT_MARGIN_NANOS;
            polled.start.0 - slack <= start.0 && (polled.cut.is_some() || start.0 <= polled.end.0 + slack)
        });
        let is_in_order = end.is_none_or(|end| start <= end || cut.is_some());
        !part.is_blank && (!part.by_gpu || (is_in_order && fits_polls && self.stamps.map_or(follows_call, is_within)))
    }

    /// `parts` are those of each task in turn, and none is open. `bypassed` if the plugin should have had a task.
    pub fn emit(
        mut self,
        context: Context<'a>,
        replay: Option<u32>,
        parts: Vec<(Task, Part)>,
        bypassed: bool,
        lanes: &mut CommLanes,
        output: &mut Output,
    ) {
        let mut span = context.span_of(&self.call, replay, None);
        span.method = span.method.map(|method| Method {
            ranks: method.ranks,
            datatype: method.datatype,
            ..Method::of(self.engine)
        });
        span.evidence = Evidence { bypassed_plugin: bypassed, ..Evidence::default() };
        if let Some((lane, call)) = self.call_span.take() {
            output.span(lane, &mut Span { category: Category::Call, start: call.start, end: call.end, ..span.clone() });
        }
        output.tally.bypassed += u64::from(bypassed);
        span.evidence.shared = self.shared;

        let reported = parts.len();
        let parts: Vec<_> = parts.into_iter().filter(|(_, part)| self.is_credible(part)).collect();
        output.tally.wrong_channel_times += (reported - parts.len()) as u64;
        // The plugin's end is that of a block's first thread, which only in a ring is the last to finish.
        let is_ring = matches!(self.engine, Some(Engine::Kernel { algorithm, .. }) if u32::from(algorithm) == abi::CCLSCOPE_ALGORITHM_RING);
        let by_plugin = |part: &Part| Evidence {
            timed_by: Some(if part.by_gpu { TimedBy::Plugin } else { TimedBy::Proxy }),
            end_is_lower_bound: !is_ring,
            ..span.evidence
        };
        for (task, part) in &parts {
            let name = match task.engine {
                Engine::Kernel { algorithm, .. } => super::works::half_name(algorithm),
                _ => None,
            };
            let peer =
                span.operation.zip(task.peer).map(|(operation, peer)| context.ranks.peer(operation.series.comm, peer));
            let (Interval { start, cut, .. }, end) = (part.interval, part.interval.until());
            let (name, peer, evidence) = (name.unwrap_or(span.name), peer.or(span.peer), by_plugin(part));
            let lane = lanes.channel(context, self.call.comm, part.channel.into(), output);
            output.span(
                lane,
                &mut Span {
                    name,
                    category: Category::Channel,
                    start,
                    end,
                    cut,
                    bytes: None,
                    peer,
                    evidence,
                    ..span.clone()
                },
            );
        }

        let expected =
            self.tasks.iter().filter(|task| task.tag != 0).map(|task| usize::from(task.channels.max(1))).sum();
        let has_all = parts.len() == reported && reported >= expected;
        let on_channels = parts.iter().map(|(_, part)| part.interval).reduce(|a, b| Interval {
            start: a.start.min(b.start),
            end: Some(a.until().max(b.until())),
            cut: if b.cut == Some(Cut::Unfinished) { b.cut } else { a.cut.or(b.cut) },
        });
        let exact = on_channels.filter(|_| has_all && parts[0].1.by_gpu);
        let whole_ring = exact.filter(|exact| is_ring && !self.shared && exact.cut.is_none());
        // Polled times are on the host's clock, so they hold even where the GPU's clock is only roughly known.
        let coarser_polls = self
            .polled
            .filter(|polled| whole_ring.is_none_or(|exact| exact.start < polled.start || polled.end < exact.until()));
        let (interval, evidence) = match (self.stamps, on_channels) {
            (Some(stamps), _) if whole_ring.is_none() => {
                // The first stamp also waits for the host to launch the kernel.
                let start = exact.map_or(stamps.start, |exact| exact.start);
                let check = self.polled.and_then(|polled| check_polls(polled, stamps));
                (Interval { start, ..stamps }, Evidence { timed_by: Some(TimedBy::Stream), check, ..span.evidence })
            }
            (None, _) if let Some(PolledInterval { start, end, errors, cut }) = coarser_polls => {
                output.tally.polled.add(errors);
                (
                    Interval { start, end: Some(end), cut },
                    Evidence { timed_by: Some(TimedBy::Polled), errors, ..span.evidence },
                )
            }
            (_, Some(interval)) => {
                (Interval { cut: interval.cut.or((!has_all).then_some(Cut::Lost)), ..interval }, by_plugin(&parts[0].1))
            }
            (_, None) => {
                output.tally.never_started += u64::from(self.is_timed() && reported == 0);
                return;
            }
        };
        let (start, end, cut, join) = (interval.start, interval.until(), interval.cut, context.join(&self.call, &span));
        let lane = lanes.comm(context, self.call.comm, output);
        output.span(lane, &mut Span { category: Category::Collective, start, end, cut, join, evidence, ..span });
    }
}
