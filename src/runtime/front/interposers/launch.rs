//! A thread's calls, and the launch that they end in. Nothing is launched before a thread's outermost group ends, so
//! that is what the timers go around.

use super::admitted::{Admitted, Broadcasts, Circumstances, Request};
use super::function_span::in_span;
use crate::Result;
use crate::front::runtime::{self, Runtime};
use crate::front::watchlist::{Library, Status, Watched, has_failed};
use crate::record::hooked;
use crate::record::timer::Timer;
use cclscope_capture::stock::{Function, StockEvent};
use cclscope_capture::{HostEvent, abi};
use std::cell::{Cell, RefCell};
use std::sync::Arc;

#[derive(Clone, Copy)]
pub enum GroupEnd {
    Launching,
    /// The library only estimates the group's time, and drops its calls.
    Simulated,
}

/// A call that waits for its group's end.
struct Member {
    watched: Arc<Watched>,
    admitted: Admitted,
}

impl Member {
    fn is_on_stream_of(&self, other: &Member) -> bool {
        self.watched.comm.meta.device == other.watched.comm.meta.device && self.admitted.stream == other.admitted.stream
    }

    /// A communicator's kernel holds up all the streams of its calls.
    fn shares_time_with(&self, other: &Member) -> bool {
        self.is_on_stream_of(other) || self.admitted.call.comm == other.admitted.call.comm
    }
}

/// The timer around a group's launch on one stream.
struct GroupTimer {
    timer: Timer,
    /// The index of the member whose communicator the job will poll.
    member: usize,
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
    timers: Vec<GroupTimer>,
    /// Whether a window was open at the launch's first call. From then on the thread holds the plugin's switch.
    in_window: Option<bool>,
}

thread_local! {
    static LAUNCH: RefCell<Launch> = RefCell::default();
    static PASSING_STREAM: Cell<Option<usize>> = const { Cell::new(None) };
}

/// The stream of the call that is passing through to a library with probes, which don't tell it.
pub fn passing_stream() -> Option<usize> {
    PASSING_STREAM.get()
}

/// None while the thread is exiting.
#[inline(always)]
fn with_launch<T>(body: impl FnOnce(&mut Launch) -> T) -> Option<T> {
    LAUNCH.try_with(|launch| body(&mut launch.borrow_mut())).ok()
}

pub fn operation(
    library: &'static Library,
    request: &Request,
    in_group: bool,
    real: impl FnOnce() -> Status,
) -> Status {
    hooked::note_other_call();
    let is_recorded = runtime::with(|runtime| {
        with_launch(|launch| launch.enter(runtime, library, request, in_group)).unwrap_or(Ok(false))
    });
    if !is_recorded {
        PASSING_STREAM.set(Some(request.stream));
        let status = real();
        PASSING_STREAM.set(None);
        return status;
    }
    let status = real();
    runtime::notify(|runtime| _ = with_launch(|launch| launch.leave(runtime, status, in_group)));
    status
}

/// The end of the thread's outermost group.
pub fn group_end(end: GroupEnd, real: impl FnOnce() -> Status) -> Status {
    let has_calls = runtime::if_started(|runtime| Ok(with_launch(|launch| launch.begin_group(runtime, end))));
    if has_calls != Some(true) {
        return real();
    }
    let status = in_span(Function::GroupEnd, runtime::existing().map(Runtime::base), real);
    runtime::notify(|runtime| _ = with_launch(|launch| launch.end_group(runtime, status)));
    status
}

impl Launch {
    /// Before the library gets a call. Returns whether the call is ours to record.
    #[inline(always)]
    fn enter(
        &mut self,
        runtime: &'static Runtime,
        library: &'static Library,
        request: &Request,
        in_group: bool,
    ) -> Result<bool> {
        let base = runtime.base();
        if !self.latest.as_ref().is_some_and(|watched| watched.is_at(base, request.comm)) {
            self.latest = runtime.watchlist.get(runtime.parts(), library, request.comm)?;
        }
        let Some(watched) = &self.latest else { return Ok(false) };
        let in_window = *self.in_window.get_or_insert_with(|| {
            // If the job has not polled for its last launch, we don't know where on the stream that ended.
            watched.abandon_launch(base);
            runtime.plugin.switch.hold(base);
            base.control.is_window_open()
        });
        let admitted =
            self.current.insert(Admitted::new(runtime, watched, request, Circumstances { in_window, in_group }));
        if !admitted.launches_anything() {
            return Ok(true);
        }
        if !admitted.is_launched_alone(watched, in_group) {
            self.members.push(Member { watched: watched.clone(), admitted: *admitted });
        } else if let Some(timer) = admitted.new_timer(base, watched) {
            let timer = self.own_timer.insert(timer);
            admitted.join(base, timer, false);
            timer.begin(&runtime.recording);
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
            watched.end_timer(&runtime.recording, timer, status);
        }
        if admitted.launches_anything() && admitted.is_launched_alone(watched, in_group) {
            admitted.was_launched(runtime, watched, status, &mut Broadcasts::default());
        }
        if failed {
            self.members.pop_if(|last| last.admitted.call == admitted.call);
            watched.comm.give_back(&admitted.call);
        }
        if admitted.events.has(abi::CCLSCOPE_EVENTS_CALL) {
            runtime.base().record(if failed { HostEvent::Stock(StockEvent::CallFailed) } else { HostEvent::CallEnd });
        }
        if !in_group {
            self.release_switch(runtime);
        }
    }

    /// Before the library ends the group. Returns whether the group had any call of ours.
    fn begin_group(&mut self, runtime: &Runtime, end: GroupEnd) -> bool {
        match end {
            GroupEnd::Simulated => self.members.clear(),
            GroupEnd::Launching if runtime.base().is_recording() => self.begin_timers(runtime),
            GroupEnd::Launching => {}
        }
        self.in_window.is_some()
    }

    /// Begins a timer on each stream that has a call to be timed.
    fn begin_timers(&mut self, runtime: &Runtime) {
        let base = runtime.base();
        for index in 0..self.members.len() {
            let first = &self.members[index];
            let Some(mut timer) = first.admitted.new_timer(base, &first.watched) else { continue };
            let shared = self.members.iter().filter(|other| other.shares_time_with(first)).nth(1).is_some();
            for later in index..self.members.len() {
                if self.members[later].is_on_stream_of(&self.members[index]) {
                    self.members[later].admitted.join(base, &timer, shared);
                }
            }
            timer.begin(&runtime.recording);
            self.timers.push(GroupTimer { timer, member: index });
        }
    }

    fn end_group(&mut self, runtime: &Runtime, status: Status) {
        for GroupTimer { timer, member } in self.timers.drain(..) {
            self.members[member].watched.end_timer(&runtime.recording, timer, status);
        }
        let mut broadcasts = Broadcasts::default();
        for member in self.members.drain(..) {
            member.admitted.was_launched(runtime, &member.watched, status, &mut broadcasts);
        }
        self.release_switch(runtime);
    }

    fn release_switch(&mut self, runtime: &Runtime) {
        if self.in_window.take().is_some() {
            runtime.plugin.switch.release(runtime.base());
        }
    }
}
