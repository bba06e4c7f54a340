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

/// A call that has been numbered.
#[derive(Clone, Copy)]
struct Admitted {
    call: Call,
    stream: usize,
    events: EventMask,
    /// None if it is not to be timed, or has its timer.
    occasion: Option<Occasion>,
    captured: bool,
    /// In a graph: the tag of the stamps around it, and whether it shares them.
    stamps: Option<(u32, bool)>,
}

/// A call that waits for its group's end.
struct Member {
    watched: Arc<Watched>,
    admitted: Admitted,
}

/// A thread's calls that have yet to be launched.
#[derive(Default)]
struct Launch {
    /// The communicator of the latest call, which most often is that of the next.
    latest: Option<Arc<Watched>>,
    /// The call that the thread is in, and its timer if it is launched by itself.
    current: Option<Admitted>,
    own_timer: Option<Timer>,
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
#[inline(always)]
fn with_launch<T: Default>(body: impl FnOnce(&mut Launch) -> Result<T>) -> Result<T> {
    LAUNCH.try_with(|launch| body(&mut launch.borrow_mut())).unwrap_or_else(|_| Ok(T::default()))
}

pub fn operation(
    library: &'static Library,
    request: &Request,
    in_group: bool,
    real: impl FnOnce() -> Status,
) -> Status {
    let is_recorded = runtime::with(|runtime| with_launch(|launch| launch.enter(runtime, library, request, in_group)));
    let status = real();
    if is_recorded {
        runtime::notify(|runtime| _ = LAUNCH.try_with(|launch| launch.borrow_mut().leave(runtime, status, in_group)));
    }
    status
}

pub fn group_end(launches: bool, real: impl FnOnce() -> Status) -> Status {
    let begun = runtime::if_started(|runtime| {
        with_launch(|launch| {
            if !launches {
                launch.members.clear();
            } else if runtime.is_recording() {
                launch.begin_group(runtime);
            }
            Ok(launch.window.map(|_| runtime))
        })
    });
    let status = super::timed(Function::GroupEnd, begun, real);
    if begun.is_some() {
        runtime::notify(|runtime| _ = LAUNCH.try_with(|launch| launch.borrow_mut().end_group(runtime, status)));
    }
    status
}

fn has_failed(status: Status) -> bool {
    !matches!(status, SUCCESS | IN_PROGRESS)
}

impl Admitted {
    /// Numbers and records a call, and tells the plugin what to make of it.
    #[inline(always)]
    fn new(runtime: &Runtime, watched: &Watched, request: &Request, window: bool, in_group: bool) -> Admitted {
        let (comm, op, size) = (&watched.comm, Op(request.op as u8), element_size(request.datatype));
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
            let may_part_counts = in_group || is_to_itself(watched, &call);
            let wanted = wanted && runtime.plugin.switch.is_safe(runtime, may_part_counts);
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
        Admitted { call, stream: request.stream, events, occasion, captured, stamps: None }
    }

    /// The library drops an empty collective, but an uneven all-to-all may still receive.
    fn launches_anything(&self) -> bool {
        let Call { op, bytes, .. } = self.call;
        bytes > 0 || op.is_p2p() || op.is(abi::CCLSCOPE_OP_ALL_TO_ALL) || self.captured
    }

    /// One rank's collective is a copy, which doesn't wait for the group's end.
    fn is_launched_alone(&self, watched: &Watched, in_group: bool) -> bool {
        !in_group || (watched.comm.meta.size == 1 && !self.call.op.is_p2p())
    }

    #[inline(always)]
    fn new_timer(&self, runtime: &Runtime, watched: &Watched) -> Option<Timer> {
        Timer::new(runtime, &watched.comm.device, self.stream, self.occasion?)
    }

    /// Puts the call into the launch that the timer is about to go around.
    #[inline(always)]
    fn join(&mut self, runtime: &Runtime, timer: &Timer, shared: bool) {
        match self.occasion.take() {
            Some(Occasion::InGraph) => self.stamps = timer.stamp_tag().map(|tag| (tag, shared)),
            Some(_) => timer.announce(runtime, self.call, shared),
            None => {}
        }
    }

    #[inline(always)]
    fn was_launched(&self, runtime: &Runtime, watched: &Watched, status: Status, broadcasts: &mut Broadcasts) {
        if self.captured && !has_failed(status) {
            runtime.describe(Meta::Captured(Captured {
                call: self.call,
                stamps: self.stamps,
                tasks: false,
                engine: None,
            }));
        }
        if let Some(link) = &watched.plugin {
            if link.has_channels && (is_to_itself(watched, &self.call) || broadcasts.fuses(watched, &self.call)) {
                watched.leave_step(runtime);
            }
            link.launched();
        }
    }
}

impl Launch {
    /// Before the library gets a call. Returns whether the call is ours to record.
    #[inline(always)]
    fn enter(
        &mut self,
        runtime: &Runtime,
        library: &'static Library,
        request: &Request,
        in_group: bool,
    ) -> Result<bool> {
        if !self.latest.as_ref().is_some_and(|watched| watched.is_at(runtime, request.comm)) {
            self.latest = runtime.watchlist.get(runtime, library, request.comm)?;
        }
        let Some(watched) = &self.latest else { return Ok(false) };
        let window = *self.window.get_or_insert_with(|| {
            // If the job has not polled for its last launch, we don't know where on the stream that ended.
            watched.end_launch(runtime, false);
            runtime.plugin.switch.hold(runtime);
            runtime.control.is_window_open()
        });
        let admitted = self.current.insert(Admitted::new(runtime, watched, request, window, in_group));
        if !admitted.launches_anything() {
            return Ok(true);
        }
        if !admitted.is_launched_alone(watched, in_group) {
            self.members.push(Member { watched: watched.clone(), admitted: *admitted });
        } else if let Some(timer) = admitted.new_timer(runtime, watched) {
            let timer = self.own_timer.insert(timer);
            admitted.join(runtime, timer, false);
            timer.begin(runtime);
        }
        Ok(true)
    }

    /// After the library has returned from that call.
    #[inline(always)]
    fn leave(&mut self, runtime: &Runtime, status: Status, in_group: bool) {
        let (Some(watched), Some(admitted)) = (&self.latest, &self.current) else { return };
        let failed = has_failed(status);
        if let Some(link) = &watched.plugin {
            runtime.plugin.returned(link, failed.then_some(&admitted.call));
        }
        if let Some(timer) = self.own_timer.take() {
            watched.end_timer(runtime, timer, status);
        }
        if admitted.launches_anything() && admitted.is_launched_alone(watched, in_group) {
            admitted.was_launched(runtime, watched, status, &mut Broadcasts::default());
        }
        if failed {
            self.members.pop_if(|last| last.admitted.call == admitted.call);
            watched.comm.give_back(&admitted.call);
        }
        if admitted.events.has(abi::CCLSCOPE_EVENTS_CALL) {
            host_queue::record(
                runtime,
                if failed { HostEvent::Stock(StockEvent::CallFailed) } else { HostEvent::CallEnd },
            );
        }
        if !in_group {
            self.release_switch(runtime);
        }
    }

    /// Begins a timer on each stream that has a call to be timed.
    fn begin_group(&mut self, runtime: &Runtime) {
        let place = |member: &Member| (member.watched.comm.meta.device, member.admitted.stream);
        for index in 0..self.members.len() {
            let first = &self.members[index];
            let Some(mut timer) = first.admitted.new_timer(runtime, &first.watched) else { continue };
            let here = place(first);
            // A communicator's kernel holds up all the streams of its calls.
            let is_companion =
                |other: &&Member| place(other) == here || other.admitted.call.comm == first.admitted.call.comm;
            let shared = self.members.iter().filter(is_companion).nth(1).is_some();
            for member in self.members[index..].iter_mut().filter(|member| place(member) == here) {
                member.admitted.join(runtime, &timer, shared);
            }
            timer.begin(runtime);
            self.timers.push((timer, index));
        }
    }

    fn end_group(&mut self, runtime: &Runtime, status: Status) {
        for (timer, member) in self.timers.drain(..) {
            self.members[member].watched.end_timer(runtime, timer, status);
        }
        let mut broadcasts = Broadcasts::default();
        for member in self.members.drain(..) {
            member.admitted.was_launched(runtime, &member.watched, status, &mut broadcasts);
        }
        self.release_switch(runtime);
    }

    fn release_switch(&mut self, runtime: &Runtime) {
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
    fn end_timer(&self, runtime: &Runtime, timer: Timer, status: Status) {
        match status {
            // Older releases report success for a launch that has only been started.
            SUCCESS if self.library.state_of(self.address) != Some(IN_PROGRESS) => timer.end(runtime),
            SUCCESS | IN_PROGRESS => self.await_launch(runtime, timer),
            _ => timer.abandon(runtime),
        }
    }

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
