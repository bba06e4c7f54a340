//! Calls of collectives, sends and receives, and the launch that they end in. Nothing is launched before a thread's
//! outermost group ends, so that is what the stamps go around.

use super::comms::Watched;
use super::real::Library;
use super::{IN_PROGRESS, SUCCESS, Status};
use crate::comm::element_size;
use crate::plugin::{Expected, Wish};
use crate::runtime::{self, Runtime};
use crate::settings::Settings;
use crate::stamps::Stamp;
use crate::{Result, host_queue, settings};
use cclscope_capture::stock::{Captured, Function, Stamped, StockEvent};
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
    timed: bool,
    captured: bool,
    /// The tag of the stamps around it, and whether it shares them.
    stamps: Option<(u32, bool)>,
}

/// A thread's next launch.
#[derive(Default)]
struct Launch {
    members: Vec<Member>,
    /// Each with the member whose communicator the job will poll.
    stamps: Vec<(Stamp, usize)>,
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
            runtime.plugin.switch.hold();
            runtime.control.is_window_open()
        });
        let captured = comm.device.gpu.is_capturing(request.stream);
        let timed = if captured {
            watched.enter_graph(runtime, window)
        } else {
            window && events.has(abi::CCLSCOPE_EVENTS_COLLECTIVE)
        };
        if let Some(link) = &watched.plugin {
            // The halves of a send and a receive that run together must agree, so a group isn't sampled.
            let wanted = window && (timed || in_group) && watched.in_step.load(Ordering::Relaxed);
            let channels = runtime.plugin.switch.steer(runtime, link, wanted) && wanted && timed;
            let wish = Wish {
                recorded: events.0 != 0,
                timed,
                channels,
                net: events.has(abi::CCLSCOPE_EVENTS_NET) && !captured,
                captured,
            };
            runtime.plugin.expect(link, Expected { call, wish, buffers: request.buffers });
        }
        Member { watched, stream: request.stream, call, events, timed, captured, stamps: None }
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

    /// Puts a stamp on each stream that has a call to be timed.
    fn begin(&mut self, runtime: &Runtime) {
        let place = |member: &Member| (member.watched.comm.meta.device, member.stream);
        for first in (0..self.members.len()).filter(|_| runtime.settings.timing.on_stream) {
            let Member { watched, stream, timed: true, captured, stamps: None, .. } = &self.members[first] else {
                continue;
            };
            let Some(stamp) = Stamp::new(runtime, &watched.comm.device, *stream, *captured) else { continue };
            let (here, handle) = (place(&self.members[first]), watched.comm.meta.handle);
            // A communicator's kernel holds up all the streams of its calls.
            let shared =
                self.members.iter().filter(|other| place(other) == here || other.call.comm == handle).nth(1).is_some();
            for member in self.members[first..].iter_mut().filter(|member| member.timed && place(member) == here) {
                member.stamps = Some((stamp.tag, shared));
                if !member.captured {
                    host_queue::record_stock(
                        runtime,
                        StockEvent::Stamped(Stamped { call: member.call, tag: stamp.tag, shared }),
                    );
                }
            }
            self.stamps.extend(stamp.begin(runtime).map(|stamp| (stamp, first)));
        }
    }

    fn end(&mut self, runtime: &Runtime, status: Status) {
        for (stamp, member) in self.stamps.drain(..) {
            let watched = &self.members[member].watched;
            match status {
                // Older releases report success for a launch that has only been started.
                SUCCESS if watched.library.state_of(watched.address) != Some(IN_PROGRESS) => stamp.end(runtime),
                SUCCESS | IN_PROGRESS => watched.await_launch(runtime, stamp),
                _ => stamp.abandon(runtime),
            }
        }
        let mut last_broadcast: Option<Call> = None;
        for Member { watched, call, captured, stamps, .. } in self.members.drain(..) {
            if captured && matches!(status, SUCCESS | IN_PROGRESS) {
                runtime.describe(Meta::Captured(Captured { call, stamps, tasks: false, engine: None }));
            }
            let Some(link) = &watched.plugin else { continue };
            let is_fused = call.op.is(abi::CCLSCOPE_OP_BROADCAST)
                && last_broadcast.replace(call).is_some_and(|last| last.peer != call.peer)
                && watched.library.description().version >= FIRST_WITH_FUSED_BROADCASTS;
            let is_to_itself = match call.op.0.into() {
                abi::CCLSCOPE_OP_SEND => call.peer == Some(watched.comm.meta.rank),
                abi::CCLSCOPE_OP_GATHER | abi::CCLSCOPE_OP_SCATTER | abi::CCLSCOPE_OP_ALL_TO_ALL => true,
                _ => false,
            };
            if is_fused || is_to_itself {
                watched.leave_step(runtime);
            }
            link.launched();
        }
        if self.window.take().is_some() {
            runtime.plugin.switch.release();
        }
    }
}

impl Watched {
    fn leave_step(&self, runtime: &Runtime) {
        if self.plugin.as_ref().is_some_and(|link| link.has_channels(runtime))
            && self.in_step.swap(false, Ordering::Relaxed)
        {
            runtime.plugin.switch.out_of_step(runtime, runtime.settings.timing.on_stream);
        }
    }

    /// Returns whether the call is timed. A job may update one graph from another, which fails unless they have the
    /// same nodes: so the communicator's first graph decides for all, and none is sampled.
    fn enter_graph(&self, runtime: &Runtime, in_window: bool) -> bool {
        self.leave_step(runtime);
        *self.times_graphs.get_or_init(|| {
            let Settings { timing, events, .. } = runtime.settings;
            if !in_window {
                runtime.warn_of_untimed_graph();
            } else if !timing.chosen && !timing.on_stream {
                runtime.warn("one queue", settings::NO_STAMPS.to_owned());
            }
            in_window && events.has(abi::CCLSCOPE_EVENTS_COLLECTIVE)
        })
    }
}
