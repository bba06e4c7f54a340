//! A process's training steps, each from its mark to the next. A host may run far ahead of its GPU, so a mark that is
//! also on a stream counts from when the stream reached it.

use super::polled::Bracket;
use super::{Context, Output};
use crate::model::{Category, Evidence, LaneKind, PollErrors, Span, Time, TimedBy};
use cclscope_capture::HostNanos;

#[derive(Clone, Copy)]
struct Boundary {
    time: Time,
    /// 0 for a time on the host.
    error_us: u32,
}

fn boundary(context: Context, marked: HostNanos) -> Boundary {
    match context.process.steps_on_stream.get(&marked) {
        Some(&(not_before, not_after)) => {
            let bracket = Bracket { earliest: context.time(not_before), latest: context.time(not_after) };
            Boundary { time: bracket.earliest, error_us: bracket.micros() }
        }
        None => Boundary { time: context.time(marked), error_us: 0 },
    }
}

/// The last one ends with the last event, and is none if nothing began in it.
pub fn draw(context: Context, last_begin: Time, last_event: Time, output: &mut Output) {
    let steps = &context.process.steps;
    let mut lane = None;
    let mut drawn_until = Time(0);
    for (index, &(marked, number)) in steps.iter().enumerate() {
        let start = boundary(context, marked);
        // After a pause of the recording, the next mark is not the next step's.
        let next = steps.get(index + 1).filter(|next| !context.process.was_paused || next.1.wrapping_sub(number) == 1);
        let is_last = index + 1 == steps.len() && last_begin > context.time(marked);
        let last = is_last.then_some(Boundary { time: last_event, error_us: 0 });
        let Some(end) = next.map(|next| boundary(context, next.0)).or(last) else { continue };
        // The stream had yet to reach these marks when the capture ended.
        if start.time < drawn_until || end.time < start.time {
            drawn_until = drawn_until.max(start.time);
            continue;
        }
        drawn_until = end.time;
        let rank = context.ranks.of_process(context.index);
        let lane = *lane.get_or_insert_with(|| output.lane(rank, "steps".to_owned(), LaneKind::Steps));
        let errors = PollErrors { start_us: start.error_us, end_us: end.error_us };
        let name = format!("step {number}");
        let mut span = Span {
            name: &name,
            category: Category::Step,
            start: start.time,
            end: end.time,
            step: Some(number),
            evidence: Evidence { timed_by: errors.any().then_some(TimedBy::Polled), errors, ..Evidence::default() },
            ..Span::default()
        };
        output.span(lane, &mut span);
    }
}
