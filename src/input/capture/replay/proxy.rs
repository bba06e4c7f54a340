//! Turns the profiler plugin's proxy operations and their steps into transfers.

use super::context::Context;
use super::net::{Extent, Net};
use super::output::Output;
use crate::model::LocalTime;
use cclscope_capture::Transfer;
use cclscope_capture::stock::{ProxyOp, StepSizes};
use std::collections::{BTreeMap, VecDeque};

/// The number of a step that will never end.
const UNENDING_STEP: u32 = u32::MAX;

struct PostedStep {
    time: LocalTime,
    /// Only a send knows them yet.
    bytes: u64,
}

struct OpenProxyOp {
    /// The begin of the whole operation. Its bytes are those of the steps that are done.
    whole: Transfer,
    expected_steps: u32,
    sizes: StepSizes,
    /// The steps that aren't done, oldest first.
    posted: VecDeque<PostedStep>,
    done_steps: u32,
    /// The latest running total of its bytes.
    total: u64,
}

pub struct Proxy<'a> {
    context: Context<'a>,
    /// By their ids.
    open: BTreeMap<u32, OpenProxyOp>,
}

impl OpenProxyOp {
    fn step_begin(&self, number: u32, bytes: u64) -> Transfer {
        Transfer { step: number, bytes, ..self.whole }
    }

    /// Takes the `bytes` of a step's event, and returns those that belong to that step.
    fn account(&mut self, reported: u64) -> u64 {
        if self.sizes == StepSizes::Own {
            return reported;
        }
        let new = reported.saturating_sub(self.total);
        self.total = reported;
        if self.sizes != StepSizes::LateTotal || !self.whole.is_send {
            return new;
        }
        // The library has counted the send that it posted last only since then.
        if let Some(latest) = self.posted.back_mut() {
            latest.bytes = latest.bytes.saturating_add(new);
        }
        0
    }
}

impl<'a> Proxy<'a> {
    pub fn new(context: Context<'a>) -> Proxy<'a> {
        Proxy { context, open: BTreeMap::new() }
    }

    pub fn begin(&mut self, proxy: ProxyOp, time: LocalTime, net: &mut Net, output: &mut Output) {
        let Context { process, recording, .. } = self.context;
        let is_own = proxy.pid == process.info.pid;
        let caller = if is_own { Some(process) } else { recording.neighbour(process, proxy.pid) };
        let Some(comm) = caller.and_then(|caller| caller.comms.get(&proxy.comm)) else {
            output.tally.strange_proxy_operations += 1;
            return;
        };
        let whole = Transfer {
            comm: comm.id,
            rank: comm.rank,
            op: proxy.op,
            seq: proxy.seq.into(),
            channel: proxy.channel.into(),
            peer: proxy.peer,
            step: proxy.id,
            bytes: 0,
            is_send: proxy.is_send,
            is_end: false,
        };
        net.transfer(Extent::Operation, &whole, time, output);
        let open = OpenProxyOp {
            whole,
            expected_steps: proxy.steps,
            sizes: proxy.sizes,
            posted: VecDeque::new(),
            done_steps: 0,
            total: 0,
        };
        self.open.insert(proxy.id, open);
    }

    pub fn post_step(&mut self, id: u32, bytes: u64, time: LocalTime) {
        let Some(open) = self.open.get_mut(&id) else { return };
        let bytes = open.account(bytes);
        open.posted.push_back(PostedStep { time, bytes });
    }

    /// Ends the oldest step that is posted.
    pub fn end_step(&mut self, id: u32, bytes: u64, time: LocalTime, net: &mut Net, output: &mut Output) {
        let Some(open) = self.open.get_mut(&id) else { return };
        let received = open.account(bytes);
        let Some(posted) = open.posted.pop_front() else { return };
        let bytes = if open.whole.is_send { posted.bytes } else { received };
        open.done_steps = open.done_steps.saturating_add(1);
        open.whole.bytes = open.whole.bytes.saturating_add(bytes);
        // Receives that share a request are reported for as long as any of them has steps.
        if open.done_steps <= open.expected_steps || bytes > 0 {
            let begin = open.step_begin(open.done_steps, bytes);
            net.transfer(Extent::Step, &begin, posted.time, output);
            net.transfer(Extent::Step, &Transfer { is_end: true, ..begin }, time, output);
        }
    }

    /// A running total may not start at 0. Only the total before the first step tells where it does.
    pub fn total(&mut self, id: u32, bytes: u64) {
        if let Some(open) = self.open.get_mut(&id).filter(|open| open.done_steps == 0 && open.posted.is_empty()) {
            open.total = bytes;
        }
    }

    pub fn end(&mut self, id: u32, time: LocalTime, net: &mut Net, output: &mut Output) {
        if let Some(open) = self.open.remove(&id) {
            net.transfer(Extent::Operation, &Transfer { is_end: true, ..open.whole }, time, output);
        }
    }

    /// Hands the steps that are under way to `net`, which is about to be cut.
    pub fn give_up(&mut self, net: &mut Net, output: &mut Output) {
        for open in std::mem::take(&mut self.open).into_values() {
            for step in &open.posted {
                net.transfer(Extent::Step, &open.step_begin(UNENDING_STEP, step.bytes), step.time, output);
            }
        }
    }
}
