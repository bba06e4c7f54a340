//! The profiler plugin's proxy operations and their steps, as transfers.

use super::net::{Level, Net};
use super::{Context, Output};
use crate::model::Time;
use crate::model::process::Process;
use cclscope_capture::Transfer;
use cclscope_capture::stock::{ProxyOp, StepSizes};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, VecDeque};

struct Open {
    /// The begin of the whole operation. Its bytes are those of the steps that are done.
    whole: Transfer,
    steps: u32,
    sizes: StepSizes,
    /// When each step that isn't done was posted, and a send's bytes.
    posted: VecDeque<(Time, u64)>,
    done: u32,
    /// The latest running total.
    total: u64,
}

pub struct Proxy<'a> {
    context: Context<'a>,
    open: BTreeMap<u32, Open>,
    /// By pid.
    callers: FxHashMap<u32, Option<&'a Process>>,
}

impl Open {
    fn step(&self, number: u32, bytes: u64, is_end: bool) -> Transfer {
        Transfer { step: number, bytes, is_end, ..self.whole }
    }
}

impl<'a> Proxy<'a> {
    pub fn new(context: Context<'a>) -> Proxy<'a> {
        let callers = [(context.process.info.pid, Some(context.process))].into_iter().collect();
        Proxy { context, open: BTreeMap::new(), callers }
    }

    pub fn begin(&mut self, proxy: ProxyOp, time: Time, net: &mut Net, output: &mut Output) {
        let ProxyOp { id, pid, op, peer, is_send, steps, sizes, .. } = proxy;
        let Context { process, processes, .. } = self.context;
        let is_caller = |other: &&Process| other.info.pid == pid && other.info.host == process.info.host;
        let caller = *self.callers.entry(pid).or_insert_with(|| processes.iter().find(is_caller));
        let Some(comm) = caller.and_then(|caller| caller.comms.get(&proxy.comm)) else {
            output.tally.strange_proxy_operations += 1;
            return;
        };
        let (seq, channel) = (proxy.seq.into(), proxy.channel.into());
        let whole = Transfer {
            comm: comm.id,
            rank: comm.rank,
            op,
            seq,
            channel,
            peer,
            step: id,
            bytes: 0,
            is_send,
            is_end: false,
        };
        net.transfer(Level::Operation, &whole, time, output);
        self.open.insert(id, Open { whole, steps, sizes, posted: VecDeque::new(), done: 0, total: 0 });
    }

    pub fn step(&mut self, id: u32, is_end: bool, bytes: u64, time: Time, net: &mut Net, output: &mut Output) {
        let Some(open) = self.open.get_mut(&id) else { return };
        let is_send = open.whole.is_send;
        let bytes = match open.sizes {
            StepSizes::Own => bytes,
            _ => bytes.saturating_sub(std::mem::replace(&mut open.total, bytes)),
        };
        let is_late = open.sizes == StepSizes::LateTotal && is_send;
        if let Some((_, latest)) = open.posted.back_mut().filter(|_| is_late) {
            *latest = latest.saturating_add(bytes);
        }
        if !is_end {
            return open.posted.push_back((time, if is_late { 0 } else { bytes }));
        }
        let Some((posted, sent)) = open.posted.pop_front() else { return };
        let bytes = if is_send { sent } else { bytes };
        open.done = open.done.saturating_add(1);
        open.whole.bytes = open.whole.bytes.saturating_add(bytes);
        // Receives that share a request are reported for as long as any of them has steps.
        if open.done <= open.steps || bytes > 0 {
            net.transfer(Level::Step, &open.step(open.done, bytes, false), posted, output);
            net.transfer(Level::Step, &open.step(open.done, bytes, true), time, output);
        }
    }

    /// Only the one before the first step tells anything.
    pub fn total(&mut self, id: u32, bytes: u64) {
        if let Some(open) = self.open.get_mut(&id).filter(|open| open.done == 0 && open.posted.is_empty()) {
            open.total = bytes;
        }
    }

    pub fn end(&mut self, id: u32, time: Time, net: &mut Net, output: &mut Output) {
        if let Some(open) = self.open.remove(&id) {
            net.transfer(Level::Operation, &Transfer { is_end: true, ..open.whole }, time, output);
        }
    }

    /// Hands the steps that are under way to `net`, which is about to be cut.
    pub fn cut(&mut self, net: &mut Net, output: &mut Output) {
        for open in std::mem::take(&mut self.open).into_values() {
            for &(posted, bytes) in &open.posted {
                net.transfer(Level::Step, &open.step(u32::MAX, bytes, false), posted, output);
            }
        }
    }
}
