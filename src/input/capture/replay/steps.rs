//! A process's training steps, each from its mark to the next. A host may run far ahead of its GPU, so a mark that is
//! also on a stream counts from when the stream reached it.

use super::context::Context;
use super::output::Output;
use super::polled::Bracket;
use crate::input::capture::process::StepMark;
use crate::model::{Category, Evidence, Interval, LaneId, LaneKind, LocalTime, PollErrors, Span, Step, TimedBy};

/// The times of a process's latest events, which end its last step.
#[derive(Default)]
pub struct Latest {
    /// When a span or a call last began.
    pub begin: LocalTime,
    /// When a thread last had any event.
    pub on_thread: LocalTime,
    /// When a stream last reached a stamp or a polled event.
    pub on_stream: LocalTime,
}

/// Where one step ends and the next begins.
#[derive(Clone, Copy)]
struct Boundary {
    time: LocalTime,
    /// 0 for a time on the host.
    error_us: u32,
}

fn boundary(context: Context, mark: StepMark) -> Boundary {
    let Some(reached) = context.process.steps_on_stream.get(&mark.time) else {
        return Boundary { time: context.time(mark.time), error_us: 0 };
    };
    let bracket = Bracket { earliest: context.time(reached.not_before), latest: context.time(reached.not_after) };
    Boundary { time: bracket.earliest, error_us: bracket.micros() }
}

/// None if the step's end is unknown.
fn end_of(context: Context, mark: StepMark, next: Option<StepMark>, latest: &Latest) -> Option<Boundary> {
    let process = context.process;
    if let Some(next) = next {
        // After a pause of the recording, the next mark may not be the next step's.
        let is_next_step = !process.was_paused() || next.number.wrapping_sub(mark.number) == 1;
        return is_next_step.then(|| boundary(context, next));
    }
    // The last step ends with the last event, and is no step if nothing began in it.
    let follows_stream = !process.steps_on_stream.is_empty();
    let time = if follows_stream { latest.on_thread.max(latest.on_stream) } else { latest.on_thread };
    (latest.begin > context.time(mark.time)).then_some(Boundary { time, error_us: 0 })
}

pub fn draw(context: Context, latest: &Latest, output: &mut Output) {
    let marks = &context.process.steps;
    let mut lane = None;
    let mut drawn_until = context.recording.origin;
    for (index, &mark) in marks.iter().enumerate() {
        let start = boundary(context, mark);
        let next = marks.get(index + 1).copied();
        let Some(end) = end_of(context, mark, next, latest) else { continue };
        // The stream had yet to reach these marks when the capture ended.
        if start.time < drawn_until || end.time < start.time {
            drawn_until = drawn_until.max(start.time);
            continue;
        }
        drawn_until = end.time;
        let lane = *lane.get_or_insert_with(|| output.lane(context.rank(), "steps".to_owned(), LaneKind::Steps));
        draw_step(lane, mark.number, start, end, output);
        if let Some(folder) = &mut output.folder {
            let interval = Interval::new(start.time, end.time);
            let host_end = next.map_or(latest.on_thread, |next| context.time(next.time));
            let on_host = Interval::new(context.time(mark.time), host_end);
            folder.step(context.rank(), Step { number: mark.number, interval, on_host });
        }
    }
}

fn draw_step(lane: LaneId, number: u64, start: Boundary, end: Boundary, output: &mut Output) {
    let errors = PollErrors { start_us: start.error_us, end_us: end.error_us };
    let mut span = Span {
        name: &format!("step {number}"),
        category: Category::Step,
        start: start.time,
        end: end.time,
        step: Some(number),
        evidence: Evidence { timed_by: errors.any().then_some(TimedBy::Polled), errors, ..Evidence::default() },
        ..Span::default()
    };
    output.span(lane, &mut span);
}
