//! Decides when all that will be said about an execution has been said, and closes it.

use super::Stock;
use super::execution::{Execution, least_channels};
use super::spans::Closed;
use crate::input::capture::process::ExecutionId;
use crate::input::capture::replay::context::{QUIET, START_PATIENCE};
use crate::input::capture::replay::output::Output;
use crate::input::capture::replay::polled::LaunchState;
use crate::model::{LocalTime, Nanos, op};

/// A call that has no task after so long has bypassed the plugin.
const TASK_PATIENCE: Nanos = 50 * QUIET;

/// How far an execution has come.
struct Standing {
    /// Its call, its stamps, a polled launch or a channel has begun and not ended.
    is_running: bool,
    /// Everything that times it has begun.
    has_all_begun: bool,
    last_heard: LocalTime,
}

/// Why executions are closed.
#[derive(Clone, Copy, PartialEq)]
enum Closing {
    Over,
    EndOfReplay,
}

impl Stock<'_> {
    /// Closes the executions that are over.
    pub fn settle(&mut self, now: LocalTime, output: &mut Output) {
        if now - self.last_settled < QUIET {
            return;
        }
        self.last_settled = now;
        let has_hang = self.executions.values().any(|execution| self.is_hung(execution, now));
        let over = self.executions.iter().filter(|&(&id, execution)| self.is_over(id, execution, now, has_hang));
        self.close(over.map(|(&id, _)| id).collect(), Closing::Over, output);
        self.polled.forget_unclaimed(now);
    }

    /// Closes all executions, which must have been cut.
    pub fn finish(&mut self, output: &mut Output) {
        self.close(self.executions.keys().copied().collect(), Closing::EndOfReplay, output);
    }

    fn polled_states(&self, execution: &Execution) -> impl Iterator<Item = LaunchState> {
        execution.polled_tags.iter().filter_map(|&tag| self.polled.state(tag))
    }

    fn is_hung(&self, execution: &Execution, now: LocalTime) -> bool {
        let stamped_start = execution.stamps.filter(|stamps| stamps.is_open()).map(|stamps| stamps.start);
        let polled_starts = self.polled_states(execution).filter_map(LaunchState::running_since);
        polled_starts.chain(stamped_start).any(|start| now - start > START_PATIENCE)
    }

    fn standing(&self, execution: &Execution) -> Standing {
        let mut standing = Standing {
            is_running: execution.in_call || execution.stamps.is_some_and(|stamps| stamps.is_open()),
            has_all_begun: execution.is_stamped == execution.stamps.is_some(),
            last_heard: execution.last_heard,
        };
        for state in self.polled_states(execution) {
            match state {
                LaunchState::Queued => standing.has_all_begun = false,
                LaunchState::RunningSince(_) => standing.is_running = true,
                LaunchState::OverAt(end) => standing.last_heard = standing.last_heard.max(end),
            }
        }
        for task in execution.timed_tasks() {
            let Some(reported) = self.channels.of_task(task) else {
                standing.has_all_begun = false;
                continue;
            };
            standing.is_running |= reported.runs.iter().any(|run| run.observed.is_open());
            standing.has_all_begun &= reported.runs.len() >= least_channels(task);
            standing.last_heard = standing.last_heard.max(reported.last_heard);
        }
        standing
    }

    fn is_over(&self, id: ExecutionId, execution: &Execution, now: LocalTime, has_hang: bool) -> bool {
        let standing = self.standing(execution);
        let quiet = now - standing.last_heard;
        let may_get_task = self.lacks_task(id, execution)
            && !self.is_overtaken(execution)
            && (quiet < TASK_PATIENCE || self.open_functions > 0);
        if standing.is_running || may_get_task {
            false
        } else if standing.has_all_begun {
            quiet > QUIET
        } else {
            // What is queued behind a hang may still run.
            quiet > START_PATIENCE && !has_hang
        }
    }

    /// Whether the plugin has yet to report a launch that it should.
    fn lacks_task(&self, id: ExecutionId, execution: &Execution) -> bool {
        let process = self.context.process;
        let call = &execution.call;
        // Sends and receives are reported only with their channels, and so are the collectives that are made of them.
        let is_of_transfers = call.op.is_p2p() || [op::ALL_TO_ALL, op::GATHER, op::SCATTER].contains(&call.op);
        execution.tasks.is_empty()
            && call.bytes > 0
            && !is_of_transfers
            && process.comms.get(&call.comm).is_some_and(|comm| comm.plugin.is_some())
            && !process.captured.contains_key(&id.call)
    }

    /// Whether the plugin has reported a later collective of the same communicator.
    fn is_overtaken(&self, execution: &Execution) -> bool {
        let Some(latest) = self.latest_tasks.get(&execution.call.comm) else { return false };
        let ExecutionId { call, replay } = latest.execution;
        call.p2p.is_none() && replay.is_none() && call.seq > execution.call.seq
    }

    fn close(&mut self, mut ids: Vec<ExecutionId>, closing: Closing, output: &mut Output) {
        ids.sort_by_cached_key(|id| {
            let execution = &self.executions[id];
            let start = execution.stamps.map(|stamps| stamps.start).or(execution.not_before);
            (start.unwrap_or(execution.last_heard), *id)
        });
        for id in ids {
            if let Some(execution) = self.executions.remove(&id) {
                self.close_one(id, execution, closing, output);
            }
        }
    }

    fn close_one(&mut self, id: ExecutionId, mut execution: Execution, closing: Closing, output: &mut Output) {
        execution.polled_tags.retain(|&tag| self.polled.state(tag).is_some());
        execution.polled = self.polled.take(&execution.polled_tags);

        // A job that was killed or hangs may have yet to launch the call.
        let has_run = execution.stamps.is_some_and(|stamps| stamps.cut.is_none())
            || execution.polled.is_some_and(|polled| polled.cut.is_none());
        let was_launched =
            closing == Closing::Over || has_run || self.context.process.exited || self.is_overtaken(&execution);
        let bypassed_plugin = was_launched && self.lacks_task(id, &execution);
        output.tally.bypassed += u64::from(bypassed_plugin);

        let is_only_captured = id.replay.is_none() && self.context.process.captured.contains_key(&id.call);
        output.tally.untimed += u64::from(!is_only_captured && execution.call.bytes > 0 && !execution.is_timed());

        let mut runs = self.channels.take(&execution.tasks);
        if !execution.is_stamped {
            self.channels.blank_out_of_step(&mut runs);
        }
        Closed { execution, replay: id.replay, runs, bypassed_plugin }.draw(self.context, &mut self.lanes, output);
    }
}
