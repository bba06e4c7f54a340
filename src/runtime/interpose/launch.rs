//! Calls of collectives, sends and receives, and the launch that they end in. Nothing is launched before a thread's
//! outermost group ends, so that is what the timers go around.

use super::comms::Watched;
use super::real::Library;
use super::{IN_PROGRESS, SUCCESS, Status};
use crate::comm::element_size;
use crate::plugin::{Expected, Wish};
use crate::runtime::{self, Runtime};
use crate::timer::{Occasion, Timer};
use crate::{Result, host_queue};
use cclscope_capture::stock::{Captured, Function, StockEvent};
use cclscope_capture::{Call, CommRank, EventMask, HostEvent, Meta, Op, abi};
use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering;

/// The first release that may run a group's broadcasts as one work.
const FIRST_WITH_FUSED_BROADCASTS: i32 = 22900;

pub struct Request {
    pub op: abi::cclscope_op,
    /// What it reads, and what it writes.
    pub buffers: [usize; 2],
    pub count: Count,
    pub datatype: u32,
    /// Or the root. Negative if there is neither.
    pub peer: i32,
    pub comm: usize,
    pub stream: usize,
}

pub enum Count {
    Same(usize),
    /// One for each rank.
    ToEach(*const usize),
}

/// A call that is waiting for its launch.
#[derive(Clone)]
struct Member {
    watched: Arc<Watched>,
    stream: usize,
    call: Call,
    events: EventMask,
    /// None if it is not to be timed, or has its timer.
    occasion: Option<Occasion>,
    captured: bool,
    /// In a graph: the tag of the stamps around it, and whether it shares them.
    stamps: Option<(u32, bool)>,
}

/// A thread's next launch.
#[derive(Default)]
struct Launch {
    members: Vec<Member>,
    /// Each with the member whose communicator the job will poll.
    timers: Vec<(Timer, usize)>,
    /// Whether a window was open at its first call. From then on it holds the plugin's switch.
    window: Option<bool>,
}

thread_local! {
    static LAUNCH: RefCell<Launch> = RefCell::default();
}

/// Does nothing while the thread is ending.
fn with_launch<T: Default>(body: impl FnOnce(&mut Launch) -> Result<T>) -> Result<T> {
    LAUNCH.try_with(|launch| body(&mut launch.borrow_mut())).unwrap_or_else(|_| Ok(T::default()))
}

pub fn operation(
    library: &'static Library,
    request: &Request,
    in_group: bool,
    real: impl FnOnce() -> Status,
) -> Status {
    let begun = runtime::with(|runtime| {
        let Some(watched) = runtime.watchlist.get(runtime, library, request.comm)? else { return Ok(None) };
        with_launch(|launch| {
            let member = launch.admit(runtime, watched, request, in_group);
            // One rank's collective is a copy, which doesn't wait for the group's end.
            let mut alone = Launch::default();
            if member.watched.comm.meta.size == 1 && !member.call.op.is_p2p() {
                alone.add(&member);
                alone.begin(runtime);
            } else {
                launch.add(&member);
            }
            if !in_group {
                launch.begin(runtime);
            }
            Ok(Some((member, alone)))
        })
    });
    let status = real();
    if let Some((member, mut alone)) = begun {
        runtime::if_started(|runtime| {
            with_launch(|launch| {
                alone.end(runtime, status);
                launch.returned(runtime, &member, status, in_group);
                Ok(())
            })
        });
    }
    status
}

pub fn group_end(launches: bool, real: impl FnOnce() -> Status) -> Status {
    let begun = runtime::if_started(|runtime| {
        with_launch(|launch| {
            if !launches {
                launch.members.clear();
            } else if runtime.is_recording() {
                launch.begin(runtime);
            }
            Ok(launch.window.map(|_| runtime))
        })
    });
    let status = super::timed(Function::GroupEnd, begun, real);
    if begun.is_some() {
        runtime::notify(|runtime| _ = LAUNCH.try_with(|launch| launch.borrow_mut().end(runtime, status)));
    }
    status
}

impl Launch {
    /// Numbers and records a call, and tells the plugin what to make of it.
    fn admit(&mut self, runtime: &Runtime, watched: Arc<Watched>, request: &Request, in_group: bool) -> Member {
        let (comm, op, size) = (&watched.comm, Op(request.op as u8), element_size(request.datatype));
        // The job has not polled for its last launch, so we don't know where on the stream that ended.
        if self.window.is_none() {
            watched.end_launch(runtime, false);
        }
        let bytes = match request.count {
            Count::Same(count) => comm.bytes(op, count as u64, size),
            Count::ToEach(counts) if counts.is_null() => 0,
            // SAFETY: the library is about to read as many.
            Count::ToEach(counts) => unsafe { std::slice::from_raw_parts(counts, comm.meta.size as usize) }
                .iter()
                .fold(0u64, |sum, &count| sum.saturating_add((count as u64).saturating_mul(size.into()))),
        };
        let (call, events) =
            comm.number(runtime, op, request.datatype as u8, bytes, u32::try_from(request.peer).ok().map(CommRank));
        if events.has(abi::CCLSCOPE_EVENTS_CALL) {
            host_queue::record(runtime, HostEvent::CallBegin(call));
        }
        let window = *self.window.get_or_insert_with(|| {
            runtime.plugin.switch.hold(runtime);
            runtime.control.is_window_open()
        });
        let captured = comm.device.gpu.is_capturing(request.stream);
        let occasion = if captured {
            watched.enter_graph(runtime).then_some(Occasion::InGraph)
        } else if !events.has(abi::CCLSCOPE_EVENTS_COLLECTIVE) {
            None
        } else {
            Some(if window { Occasion::InWindow } else { Occasion::BetweenWindows })
        };
        if let Some(link) = &watched.plugin {
            let timed = occasion.is_some_and(|occasion| occasion != Occasion::BetweenWindows);
            // The halves of a send and a receive that run together must agree, so a group isn't sampled.
            let wanted = window && (timed || in_group) && watched.in_step.load(Ordering::Relaxed);
            let channels = runtime.plugin.switch.steer(link, wanted) && wanted && timed;
            let wish = Wish {
                recorded: events.0 != 0,
                timed,
                channels,
                net: events.has(abi::CCLSCOPE_EVENTS_NET) && !captured,
                captured,
            };
            runtime.plugin.expect(link, Expected { call, wish, buffers: request.buffers });
        }
        Member { watched, stream: request.stream, call, events, occasion, captured, stamps: None }
    }

    fn add(&mut self, member: &Member) {
        // The library drops an empty collective, but an uneven all-to-all may still receive.
        let Call { op, bytes, .. } = member.call;
        if bytes > 0 || op.is_p2p() || op.is(abi::CCLSCOPE_OP_ALL_TO_ALL) || member.captured {
            self.members.push(member.clone());
        }
    }

    fn returned(&mut self, runtime: &Runtime, member: &Member, status: Status, in_group: bool) {
        let failed = !matches!(status, SUCCESS | IN_PROGRESS);
        member.watched.plugin.iter().for_each(|link| runtime.plugin.returned(link, failed.then_some(&member.call)));
        if !in_group {
            self.end(runtime, status);
        }
        if failed {
            self.members.pop_if(|last| last.call == member.call);
            member.watched.comm.give_back(&member.call);
        }
        if member.events.has(abi::CCLSCOPE_EVENTS_CALL) {
            host_queue::record(
                runtime,
                if failed { HostEvent::Stock(StockEvent::CallFailed) } else { HostEvent::CallEnd },
            );
        }
    }

    /// Begins a timer on each stream that has a call to be timed.
    fn begin(&mut self, runtime: &Runtime) {
        let place = |member: &Member| (member.watched.comm.meta.device, member.stream);
        for first in 0..self.members.len() {
            let Member { watched, stream, occasion: Some(occasion), .. } = &self.members[first] else { continue };
            let Some(mut timer) = Timer::new(runtime, &watched.comm.device, *stream, *occasion) else { continue };
            let (here, handle) = (place(&self.members[first]), watched.comm.meta.handle);
            // A communicator's kernel holds up all the streams of its calls.
            let shared =
                self.members.iter().filter(|other| place(other) == here || other.call.comm == handle).nth(1).is_some();
            for member in self.members[first..].iter_mut().filter(|member| place(member) == here) {
                match member.occasion.take() {
                    Some(Occasion::InGraph) => member.stamps = timer.stamp_tag().map(|tag| (tag, shared)),
                    Some(_) => timer.announce(runtime, member.call, shared),
                    None => {}
                }
            }
            timer.begin(runtime);
            self.timers.push((timer, first));
        }
    }

    fn end(&mut self, runtime: &Runtime, status: Status) {
        for (timer, member) in self.timers.drain(..) {
            let watched = &self.members[member].watched;
            match status {
                // Older releases report success for a launch that has only been started.
                SUCCESS if watched.library.state_of(watched.address) != Some(IN_PROGRESS) => timer.end(runtime),
                SUCCESS | IN_PROGRESS => watched.await_launch(runtime, timer),
                _ => timer.abandon(runtime),
            }
        }
        let mut broadcasts = Broadcasts::default();
        for Member { watched, call, captured, stamps, .. } in self.members.drain(..) {
            if captured && matches!(status, SUCCESS | IN_PROGRESS) {
                runtime.describe(Meta::Captured(Captured { call, stamps, tasks: false, engine: None }));
            }
            let Some(link) = &watched.plugin else { continue };
            if link.has_channels && (is_to_itself(&watched, &call) || broadcasts.fuses(&watched, &call)) {
                watched.leave_step(runtime);
            }
            link.launched();
        }
        if self.window.take().is_some() {
            runtime.plugin.switch.release(runtime);
        }
    }
}

fn is_to_itself(watched: &Watched, call: &Call) -> bool {
    match call.op.0.into() {
        abi::CCLSCOPE_OP_SEND => call.peer == Some(watched.comm.meta.rank),
        abi::CCLSCOPE_OP_GATHER | abi::CCLSCOPE_OP_SCATTER | abi::CCLSCOPE_OP_ALL_TO_ALL => true,
        _ => false,
    }
}

/// The first broadcast of each communicator in a group.
#[derive(Default)]
struct Broadcasts(Vec<Call>);

impl Broadcasts {
    /// Whether the library may run this call as one work with an earlier broadcast of its communicator.
    fn fuses(&mut self, watched: &Watched, call: &Call) -> bool {
        if !call.op.is(abi::CCLSCOPE_OP_BROADCAST)
            || watched.library.description().version < FIRST_WITH_FUSED_BROADCASTS
        {
            return false;
        }
        match self.0.iter().find(|first| first.comm == call.comm) {
            Some(first) => first.peer != call.peer,
            None => {
                self.0.push(*call);
                false
            }
        }
    }
}

impl Watched {
    fn leave_step(&self, runtime: &Runtime) {
        if self.plugin.as_ref().is_some_and(|link| link.has_channels) && self.in_step.swap(false, Ordering::Relaxed) {
            let has_other_times = runtime.settings.timing.polling.is_on() || self.comm.device.kernels.stamps;
            runtime.plugin.switch.out_of_step(runtime, has_other_times);
        }
    }

    /// Returns whether the call is timed. A job may update one graph from another, which fails unless they have the
    /// same nodes: so the communicator's first graph decides for all, and none is sampled.
    fn enter_graph(&self, runtime: &Runtime) -> bool {
        self.leave_step(runtime);
        *self.times_graphs.get_or_init(|| {
            let settings = &runtime.settings;
            runtime.control.saw_graph(&settings.timetable);
            // A graph is captured once and runs for the rest of the job, so it is timed whenever that happens.
            let is_wanted =
                runtime.control.is_window_open() || (runtime.control.is_on() && settings.timetable.first_window > 0);
            if !is_wanted {
                runtime.warn_of_untimed_graph();
            } else if !settings.timing.is_chosen() && !self.comm.device.kernels.stamps {
                let text = "the replays of graphs are not recorded: that takes a kernel of ours, which could hold up the \
                            job's only hardware queue. CCLSCOPE_TIMING=stream records them all the same";
                runtime.warn("one queue", text.to_owned());
            }
            is_wanted && settings.events.has(abi::CCLSCOPE_EVENTS_COLLECTIVE)
        })
    }
}
