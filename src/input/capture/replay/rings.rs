//! Replays the records that kernels wrote into rings.

use super::Replay;
use super::context::{Context, Cutoff};
use super::lanes::ChannelId;
use super::output::Output;
use super::stack::Stack;
use super::teams::TeamRing;
use crate::input::capture::clock::{self, DeviceClock};
use crate::input::capture::process::{CommTag, Timebase};
use crate::model::{Content, Lane, LaneKind, LocalTime};
use cclscope_capture::{Backend, HostNanos, Owner, Record, Records, Rings, Ticks, abi};

/// Gives the times of one batch's records.
struct BatchClock<'c> {
    clock: &'c DeviceClock,
    /// About what the device's clock read when the batch was drained.
    around: i64,
    timebase: Timebase,
}

impl BatchClock<'_> {
    #[inline(always)]
    fn time(&self, ticks: Ticks) -> LocalTime {
        self.timebase.time(self.clock.host_time(clock::unwrap(ticks, self.around)))
    }
}

impl Replay<'_> {
    /// `lost` records were overwritten before these.
    pub(super) fn ring_batch(&mut self, id: u32, lost: u64, records: Records, drained: HostNanos, output: &mut Output) {
        let context = self.context;
        let rings = context.process.rings_with(id);
        let Some((rings, clock)) = rings.and_then(|rings| Some((rings, self.clocks.get_mut(&rings.device)?))) else {
            // The metadata that says what the ring is for is missing.
            return self.gap(lost.saturating_add(records.iter().count() as u64), context.time(drained), output);
        };
        let first = records.iter().next();
        let around = first.map_or(0, |first| anchor(context, rings.device, clock, first, drained, output));
        let clock = BatchClock { clock, around, timebase: context.process.timebase };
        let resumed = first.map_or(context.time(drained), |first| clock.time(first.time));

        if let Owner::Channels { comm } = rings.owner {
            let channel = ChannelId { comm, channel: id - rings.first };
            if lost > 0 {
                self.works.lose(channel, lost, resumed, output);
            }
            for record in records.iter() {
                self.works.record(channel, clock.time(record.time), record, output);
            }
            return;
        }
        if let Owner::TeamOperations { comm } | Owner::TeamBlocks { comm } = rings.owner {
            let block = matches!(rings.owner, Owner::TeamBlocks { .. }).then_some(id - rings.first);
            let timed = records.iter().map(|record| (clock.time(record.time), record));
            return self.teams.batch(TeamRing { comm, block }, lost, resumed, timed, output);
        }
        let stack = self.rings.entry(id).or_insert_with(|| Stack::new(ring_lane(context, rings, id - rings.first)));
        if lost > 0 {
            stack.lose(lost, resumed, output);
        }
        match rings.owner {
            Owner::Groups { comm, .. } if output.sink.wants(Content::Primitives) => {
                for record in records.iter() {
                    let begins_group = record.code == abi::CCLSCOPE_CODE_GROUP_BEGIN;
                    let work = if begins_group { self.works.get(CommTag { comm, tag: record.payload }) } else { None };
                    stack.record(&context, clock.time(record.time), record, work, output);
                }
            }
            Owner::Blocks { .. } => {
                for record in records.iter() {
                    stack.record(&context, clock.time(record.time), record, None, output);
                }
            }
            Owner::Stamps => {
                if lost > 0 {
                    self.stock.cut_stamps(Cutoff::LOST);
                    self.stream_spans.cut(Cutoff::LOST, output);
                }
                let rank = context.device_rank(rings.device);
                for record in records.iter() {
                    let time = clock.time(record.time);
                    stack.advance(time);
                    self.latest.on_stream = self.latest.on_stream.max(time);
                    self.stock.stamp(id, time, record);
                    self.stream_spans.stamp(rank, time, record, output);
                }
            }
            _ => {}
        }
    }
}

/// Readies the clock for a batch that begins with `first`, and notes its error there. Returns about what the clock read
/// when the batch was drained.
fn anchor(
    context: Context,
    device: u32,
    clock: &mut DeviceClock,
    first: Record,
    drained: HostNanos,
    output: &mut Output,
) -> i64 {
    clock.anchor(first.time, drained);
    let around = clock.around(drained);
    if context.process.devices[&device].backend != Backend::Host {
        output.tally.note_clock_error(context.device_rank(device), clock.error(clock::unwrap(first.time, around)));
    }
    around
}

/// `index` is the ring's among `rings`.
fn ring_lane(context: Context, rings: &Rings, index: u32) -> Lane {
    let rank = context.device_rank(rings.device);
    match rings.owner {
        Owner::Groups { comm, channel } => Lane {
            rank,
            name: format!("{} ch{channel} group{index}", context.comm_name(comm)),
            kind: LaneKind::Group { comm, channel, group: index },
        },
        Owner::Blocks { stream } => {
            let mut name = format!("stream{stream} block{index}");
            if context.recording.ranks.owner(context.index, context.process, rings.device).is_none() {
                name = format!("GPU{} {name}", context.process.devices[&rings.device].ordinal);
            }
            Lane { rank, name, kind: LaneKind::Block { stream, block: index } }
        }
        // The lane of the stamps shows only their losses. Channels and teams have their lanes elsewhere.
        _ => Lane { rank, name: "stamps".to_owned(), kind: LaneKind::Gaps },
    }
}
