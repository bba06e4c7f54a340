//! Counts the instructions that a kernel executes outside its [waits](super::waits), for `VGPU_INSTRUCTIONS`.
//!
//! A GPU issues an instruction once for a warp, however few lanes take part. Which lanes run together here depends on
//! timing, so each lane is counted alone, and the warp's count of an instruction is that of its busiest lane.

use super::code::{Function, lanes_of};
use super::waits::wait_ends;
use crate::log::{self, LogFile};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex};

static TOTALS: LogFile = LazyLock::new(|| log::open("VGPU_INSTRUCTIONS"));
static PROFILE: LogFile = LazyLock::new(|| log::open("VGPU_PROFILE"));

type WaitEnds = Arc<[Option<usize>]>;

struct FunctionCounts {
    function: &'static Function,
    wait_ends: WaitEnds,
    /// For each instruction, how often each lane has executed it.
    executions: Vec<[u32; 32]>,
}

impl FunctionCounts {
    fn new(function: &'static Function) -> FunctionCounts {
        static KNOWN: Mutex<BTreeMap<usize, WaitEnds>> = Mutex::new(BTreeMap::new());
        let ends = KNOWN.lock().unwrap().entry(function.index).or_insert_with(|| wait_ends(function).into()).clone();
        FunctionCounts { function, wait_ends: ends, executions: vec![[0; 32]; function.code.len()] }
    }
}

/// One warp's counts.
#[derive(Default)]
pub struct Counter {
    functions: BTreeMap<usize, FunctionCounts>,
    /// The lanes in a wait, and where each one's ends. A wait has no calls, so that is in the lane's function.
    waiting: u32,
    wait_end: [usize; 32],
}

impl Counter {
    pub fn if_wanted() -> Option<Box<Counter>> {
        (TOTALS.is_some() || PROFILE.is_some()).then(Box::default)
    }

    /// Notes that these lanes have gone through these instructions, whatever their guards said.
    pub fn add(&mut self, function: &'static Function, places: Range<usize>, lanes: u32) {
        let counts = self.functions.entry(function.index).or_insert_with(|| FunctionCounts::new(function));
        for at in places {
            for lane in lanes_of(lanes & self.waiting) {
                self.waiting &= !(u32::from(self.wait_end[lane] == at) << lane);
            }
            let working = lanes & !self.waiting;
            for (lane, count) in counts.executions[at].iter_mut().enumerate() {
                *count += working >> lane & 1;
            }
            if let Some(end) = counts.wait_ends[at] {
                lanes_of(working).for_each(|lane| self.wait_end[lane] = end);
                self.waiting |= working;
            }
        }
    }
}

/// One instruction of a function. The fields are in the order of the profile's columns.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Site {
    function: &'static str,
    index: usize,
    text: &'static str,
}

/// One launch's counts.
#[derive(Default)]
pub struct Tally {
    by_warps: BTreeMap<Site, u64>,
    by_threads: u64,
}

impl Tally {
    pub fn add(&mut self, warp: &Counter) {
        for FunctionCounts { function, executions, .. } in warp.functions.values() {
            for (index, lanes) in executions.iter().enumerate().filter(|(_, lanes)| **lanes != [0; 32]) {
                let site = Site { function: function.name, index, text: function.code[index].text };
                *self.by_warps.entry(site).or_default() += u64::from(lanes.iter().copied().fold(0, u32::max));
                self.by_threads += lanes.iter().copied().map(u64::from).sum::<u64>();
            }
        }
    }

    pub fn write(&self, device: i32, kernel: &str) {
        let by_warps: u64 = self.by_warps.values().sum();
        log::append(&TOTALS, device, format_args!("{kernel} {by_warps} {}", self.by_threads));
        for (Site { function, index, text }, count) in &self.by_warps {
            log::append(&PROFILE, device, format_args!("{function} {index} {text} {count}"));
        }
    }
}
