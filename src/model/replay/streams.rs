//! Users' spans on streams, each between two stamps.

use super::stack::Stack;
use super::{Context, Output};
use crate::model::{Cut, Lane, LaneKind, Rank, Span, Time};
use cclscope_capture::{Record, abi};
use rustc_hash::FxHashMap;

/// A span that is launched: its thread and stream, itself, and its tags. Then whether it has begun.
type Launched<'a> = ((u32, u64), Span<'a>, Option<String>, bool);

#[derive(Default)]
pub struct Streams<'a> {
    /// By the tag of their stamps.
    launched: FxHashMap<u32, Launched<'a>>,
    stacks: Vec<((u32, u64), Stack<'a>)>,
}

impl<'a> Streams<'a> {
    pub fn launch(&mut self, tag: u32, place: (u32, u64), (span, tags): (Span<'a>, Option<String>)) {
        self.launched.insert(tag, (place, span, tags, false));
    }

    fn stack(&mut self, context: Context, rank: Rank, place: (u32, u64)) -> &mut Stack<'a> {
        let number = self.stacks.iter().position(|(known, _)| *known == place).unwrap_or(self.stacks.len());
        if number == self.stacks.len() {
            let thread = context.process.threads.get(&place.0).map_or("thread", String::as_str);
            let name = format!("GPU stream {:#x} of {thread}", place.1);
            self.stacks
                .push((place, Stack::new(Lane { rank, name, kind: LaneKind::Stream { number: number as u32 } })));
        }
        &mut self.stacks[number].1
    }

    pub fn record(&mut self, context: Context, rank: Rank, time: Time, record: Record, output: &mut Output) {
        let Some((place, span, tags, has_begun)) = self.launched.remove(&record.payload) else { return };
        match record.code {
            abi::CCLSCOPE_CODE_WORK_BEGIN => {
                let stack = self.stack(context, rank, place);
                stack.begin(time, span.clone());
                tags.into_iter().for_each(|tags| stack.tag(tags));
                self.launched.insert(record.payload, (place, span, None, true));
            }
            _ if has_begun => self.stack(context, rank, place).end_user(time, 0, output),
            _ => {}
        }
    }

    /// The span with this tag, if there is one, will get no end.
    pub fn abandon(&mut self, tag: u32, output: &mut Output) {
        if self.launched.remove(&tag).is_some_and(|(.., has_begun)| has_begun) {
            self.cut(Cut::Lost, Time(0), output);
        }
    }

    /// What was launched and never began stays off the timeline.
    pub fn cut(&mut self, cut: Cut, until: Time, output: &mut Output) {
        self.stacks.iter_mut().for_each(|(_, stack)| stack.cut(cut, until, output));
        self.launched.retain(|_, (.., has_begun)| !*has_begun);
    }
}
