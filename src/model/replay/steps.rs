//! A process's training steps, each from its mark to the next.

use super::{Context, Output};
use crate::model::{Category, LaneKind, Span, Time};

/// The last one ends with the last event, and is none if nothing began in it.
pub fn draw(context: Context, last_begin: Time, last_event: Time, output: &mut Output) {
    let (steps, mut lane) = (&context.process.steps, None);
    for (index, &(time, number)) in steps.iter().enumerate() {
        let start = context.time(time);
        // After a pause of the recording, the next mark is not the next step's.
        let next = steps.get(index + 1).filter(|next| !context.process.was_paused || next.1.wrapping_sub(number) == 1);
        let last = (index + 1 == steps.len() && last_begin > start).then_some(last_event);
        let Some(end) = next.map(|next| context.time(next.0)).or(last) else { continue };
        let rank = context.ranks.of_process(context.index);
        let lane = *lane.get_or_insert_with(|| output.lane(rank, "steps".to_owned(), LaneKind::Steps));
        let name = format!("step {number}");
        output.span(
            lane,
            &mut Span { name: &name, category: Category::Step, start, end, step: Some(number), ..Span::default() },
        );
    }
}
