//! What each record of a kernel's group or block does to its stack. kernels/abi.h defines the codes.

use super::{Directions, OpenSpan, Stack};
use crate::input::capture::process::CommTag;
use crate::input::capture::replay::context::{Context, Cutoff, unknown_work};
use crate::input::capture::replay::output::Output;
use crate::model::{Category, LocalTime, Peer, Span};
use cclscope_capture::{CommRank, Record, Work, abi};

/// In the code of a primitive or a phase, these bits are the key of its name.
const NAME_BITS: u32 = 0xff;
/// The payload of a primitive or a phase that doesn't tell its size.
const NO_SIZE: u32 = u32::MAX;

impl Directions {
    #[inline(always)]
    fn of_primitive(key: u32) -> Directions {
        Directions { receives: key & abi::CCLSCOPE_NAME_RECEIVES != 0, sends: key & abi::CCLSCOPE_NAME_SENDS != 0 }
    }
}

#[inline(always)]
fn size(payload: u32) -> Option<u64> {
    (payload != NO_SIZE).then_some(payload.into())
}

impl<'a> Stack<'a> {
    /// For a group's begin, `work` is the one that it names.
    #[inline(always)]
    pub fn record(
        &mut self,
        context: &Context<'a>,
        time: LocalTime,
        record: Record,
        work: Option<&Work>,
        output: &mut Output,
    ) {
        let Record { code, payload, .. } = record;
        match code {
            // The code has the upper bits of the span's size.
            abi::CCLSCOPE_CODE_SPAN_END.. => {
                let bytes = u64::from(code - abi::CCLSCOPE_CODE_SPAN_END) << 32 | u64::from(payload);
                self.end_user(time, bytes, output);
            }
            abi::CCLSCOPE_CODE_SPAN_BEGIN => {
                self.push(OpenSpan::new(context.process.name(payload), Category::User, time))
            }
            abi::CCLSCOPE_CODE_MARK => self.mark(time, context.process.name(payload), output),
            abi::CCLSCOPE_CODE_GROUP_BEGIN => self.begin_group(context, time, work, output),
            abi::CCLSCOPE_CODE_GROUP_END => self.close(0, time, None, output),
            abi::CCLSCOPE_CODE_RECV_PEER => self.group.recv_peers.push(self.peer(context, CommRank(payload))),
            abi::CCLSCOPE_CODE_SEND_PEER => self.group.send_peers.push(self.peer(context, CommRank(payload))),
            _ => self.named_record(context, time, record, output),
        }
    }

    #[inline(always)]
    fn named_record(&mut self, context: &Context<'a>, time: LocalTime, record: Record, output: &mut Output) {
        let key = record.code & NAME_BITS;
        let bytes = size(record.payload);
        match record.code & !NAME_BITS {
            kind @ (abi::CCLSCOPE_CODE_PRIMITIVE | abi::CCLSCOPE_CODE_WAITING_PRIMITIVE) => {
                self.close_innermost(&[Category::Primitive], time, output);
                let primitive = OpenSpan::new(context.process.name(key), Category::Primitive, time);
                self.push(OpenSpan { bytes, directions: Directions::of_primitive(key), ..primitive });
                if kind == abi::CCLSCOPE_CODE_WAITING_PRIMITIVE && self.group.has_phases {
                    self.begin_phase(context, time, abi::CCLSCOPE_NAME_WAIT, bytes, output);
                }
            }
            abi::CCLSCOPE_CODE_PHASE => self.begin_phase(context, time, key, bytes, output),
            _ => {}
        }
    }

    fn peer(&self, context: &Context, rank: CommRank) -> Peer {
        match self.group.operation {
            Some(operation) => context.peer(operation.counter.comm, rank),
            None => Peer::Absent(rank),
        }
    }

    fn begin_group(&mut self, context: &Context<'a>, time: LocalTime, work: Option<&Work>, output: &mut Output) {
        self.cut(Cutoff::LOST, output);
        let mut span = unknown_work();
        if let Some(work) = work {
            // Only the first replay of a graph has its primitives recorded.
            let replay = context.process.graph_works.contains_key(&CommTag::of_work(work)).then_some(0);
            span = context.span_of_work(work, replay);
            self.group.operation = span.operation;
            self.group.has_phases = work.events.has(abi::CCLSCOPE_EVENTS_PHASE);
            self.group.registered = work.registered;
        }
        let both_ways = Directions { receives: true, sends: true };
        self.push_with_details(time, Span { category: Category::Group, bytes: None, ..span }, both_ways);
    }

    /// A phase without a size of its own has its primitive's.
    #[inline(always)]
    fn begin_phase(
        &mut self,
        context: &Context<'a>,
        time: LocalTime,
        key: u32,
        bytes: Option<u64>,
        output: &mut Output,
    ) {
        self.close_innermost(&[Category::Wait, Category::Copy], time, output);
        // After a loss, a phase may come without its primitive. Nothing would end it.
        let Some(primitive) = self.open.iter().rfind(|open| open.category == Category::Primitive) else { return };
        let is_wait = key == abi::CCLSCOPE_NAME_WAIT;
        let category = if is_wait { Category::Wait } else { Category::Copy };
        let bytes = bytes.or(primitive.bytes).filter(|_| is_wait || !self.group.registered);
        let directions = primitive.directions;
        self.push(OpenSpan { bytes, directions, ..OpenSpan::new(context.process.name(key), category, time) });
    }
}
