//! The stamps: kernels of ours that run before and after a launch.

use super::Stock;
use super::execution::{Execution, Observed};
use crate::input::capture::process::ExecutionId;
use crate::input::capture::replay::context::Cutoff;
use crate::model::{Cut, LocalTime};
use cclscope_capture::stock::Stamped;
use cclscope_capture::{Record, abi};

impl Stock<'_> {
    pub fn add_to_stamped_launch(&mut self, launch: Stamped, time: LocalTime) {
        let execution = self.execution(&launch.call, None, time);
        execution.is_stamped = true;
        execution.shared |= launch.shared;
        self.stamped.entry(launch.tag).or_default().push(ExecutionId::of(&launch.call, None));
    }

    /// The stamped or polled launch with this tag will get no end, so its executions have no times.
    pub fn drop_launch(&mut self, tag: u32) {
        self.polled.forget(tag);
        self.for_each_stamped(tag, |execution| {
            execution.is_stamped = false;
            execution.stamps = None;
        });
        self.stamped.remove(&tag);
    }

    /// A record from a ring of stamps.
    pub fn stamp(&mut self, ring: u32, time: LocalTime, record: Record) {
        let replay = self.replays.remove(&ring);
        let tag = record.payload;
        match record.code {
            abi::CCLSCOPE_CODE_WORK_REPLAY => _ = self.replays.insert(ring, record.payload),
            abi::CCLSCOPE_CODE_WORK_BEGIN => {
                if let Some(replay) = replay {
                    self.begin_replay(tag, replay, time);
                }
                self.for_each_stamped(tag, |execution| execution.stamps = Some(Observed::since(time)));
            }
            abi::CCLSCOPE_CODE_WORK_END => {
                self.for_each_stamped(tag, |execution| {
                    // If its begin was lost, it is still known to be over.
                    let without_begin = Observed { cut: Some(Cut::Lost), ..Observed::since(time) };
                    execution.stamps.get_or_insert(without_begin).end = Some(time);
                    execution.heard_of(time);
                });
                self.stamped.remove(&tag);
            }
            _ => {}
        }
    }

    pub fn cut_stamps(&mut self, cutoff: Cutoff) {
        for stamps in self.executions.values_mut().filter_map(|execution| execution.stamps.as_mut()) {
            stamps.cut_if_open(cutoff);
        }
        self.replays.clear();
    }

    /// Makes an execution for each call of a graph that lies between the stamps with this tag.
    fn begin_replay(&mut self, tag: u32, replay: u32, time: LocalTime) {
        let Some(calls) = self.in_graphs.get(&tag).cloned() else { return };
        let mut ids = Vec::new();
        for captured in calls {
            let execution = self.execution(&captured.call, Some(replay), time);
            execution.is_stamped = true;
            execution.shared = captured.stamps.is_some_and(|(_, shared)| shared);
            ids.push(ExecutionId::of(&captured.call, Some(replay)));
        }
        self.stamped.insert(tag, ids);
    }

    fn for_each_stamped(&mut self, tag: u32, change: impl Fn(&mut Execution)) {
        let Some(ids) = self.stamped.get(&tag) else { return };
        for id in ids {
            if let Some(execution) = self.executions.get_mut(id) {
                change(execution);
            }
        }
    }
}
