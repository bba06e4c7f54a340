//! What every part of the runtime needs: the settings, a way to record an event, and a way to warn or to stop.
//! Nothing here knows of GPUs or of communicators.

mod call_streams;
pub mod control;
pub mod counter;
pub mod environment;
pub mod errand;
pub mod host_queue;
pub mod identity;
pub mod library;
pub mod memory;
pub mod names;
pub mod orders;
pub mod os;
pub mod settings;

use crate::Result;
use cclscope_capture::stock::StockEvent;
use cclscope_capture::streams::GpuStream;
use cclscope_capture::{HostEvent, Meta, abi};
use control::Control;
use errand::Errand;
use host_queue::{CallEvent, Consumer, Queued, Queues};
use settings::Settings;
use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Sender;

/// A process has one. A forked child gets a new one.
pub struct Base {
    pub settings: Settings,
    pub control: Control,
    pub queues: Queues,
    /// Has the drain put all that was recorded into the file.
    pub flush: Errand,
    pub pid: u32,
    metadata: Sender<Meta>,
    warned_topics: Mutex<Vec<&'static str>>,
    has_stopped: AtomicBool,
    is_exiting: AtomicBool,
}

fn describe_panic(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref::<&str>().copied());
    format!("internal error: {}", text.unwrap_or("unknown"))
}

impl Base {
    /// The drain holds the other ends of the channels.
    pub fn new(settings: Settings, metadata: Sender<Meta>, new_queues: Sender<Consumer>) -> Base {
        Base {
            control: Control::new(settings.timetable),
            settings,
            queues: Queues::new(new_queues),
            flush: Errand::default(),
            pid: std::process::id(),
            metadata,
            warned_topics: Mutex::default(),
            has_stopped: AtomicBool::new(false),
            is_exiting: AtomicBool::new(false),
        }
    }

    /// Records an event of the calling thread, with the present time.
    #[inline(always)]
    pub fn record(&self, event: HostEvent) {
        self.queues.push(Queued::Event(event), &self.flush);
    }

    /// The same for the begin of a call, whose stream may be known.
    #[inline(always)]
    pub fn record_call(&self, event: CallEvent, stream: Option<GpuStream>) {
        let queued = match stream {
            Some(stream) => Queued::CallOn(event, stream),
            None => Queued::Event(event.into()),
        };
        self.queues.push(queued, &self.flush);
    }

    #[inline(always)]
    pub fn record_stock(&self, event: StockEvent) {
        self.record(HostEvent::Stock(event));
    }

    /// Adds an entry to the capture's metadata.
    pub fn describe(&self, meta: Meta) {
        // Sending fails only when the recording has stopped.
        let _ = self.metadata.send(meta);
    }

    /// Whether the settings ask for any of these groups of events.
    #[inline(always)]
    pub fn wants(&self, events: abi::cclscope_events) -> bool {
        self.settings.events.has(events)
    }

    /// False after a failure. A recording that is only paused still counts: `control` knows of pauses.
    #[inline(always)]
    pub fn is_recording(&self) -> bool {
        !self.has_stopped.load(Ordering::Relaxed) && !memory::has_run_out()
    }

    /// Whether the process has come to its exit handlers, which take the driver down.
    pub fn is_exiting(&self) -> bool {
        self.is_exiting.load(Ordering::SeqCst)
    }

    pub fn begin_exit(&self) {
        self.is_exiting.store(true, Ordering::SeqCst);
    }

    pub fn may_call_driver(&self) -> bool {
        self.is_recording() && !self.is_exiting()
    }

    /// Tells the user, and the capture.
    pub fn tell(&self, text: String) {
        os::tell_user(&text);
        self.describe(Meta::Warning { text });
    }

    /// As `tell`, but once for each topic.
    pub fn warn(&self, topic: &'static str, text: impl Into<String>) {
        let mut warned = os::lock(&self.warned_topics);
        if !warned.contains(&topic) {
            warned.push(topic);
            drop(warned);
            self.tell(text.into());
        }
    }

    /// Ends the recording for good.
    pub fn stop(&self, cause: String) {
        // The warning comes first, so that the drain's last pass finds it.
        self.warn("stop", format!("recording has stopped, and the job goes on: {cause}"));
        self.has_stopped.store(true, Ordering::SeqCst);
    }

    /// Runs `body`. If it fails or panics, the recording stops and the result is None.
    #[inline(always)]
    pub fn guard<T>(&self, body: impl FnOnce() -> Result<T>) -> Option<T> {
        let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| Err(describe_panic(&*panic)));
        outcome.map_err(|cause| self.stop(cause)).ok()
    }

    /// Starts a thread of the runtime's. A panic in it stops the recording.
    pub fn spawn(&'static self, name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
        let guarded = move || {
            self.guard(|| {
                body();
                Ok(())
            });
        };
        os::spawn(name, guarded).map_err(|error| format!("can't start a thread: {error}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::mpsc::channel;

    #[test]
    fn a_panic_stops_the_recording_and_only_the_first_failure_is_told() {
        let (metadata, described) = channel();
        let base = Base::new(Settings::new("".into(), |_| None).0, metadata, channel().0);
        assert_eq!(base.guard(|| Ok(1)), Some(1));
        assert!(base.is_recording());
        assert_eq!(base.guard::<()>(|| panic!("first")), None);
        assert_eq!(base.guard::<()>(|| Err("second".to_owned())), None);
        assert!(!base.is_recording());
        let text = "recording has stopped, and the job goes on: internal error: first".to_owned();
        assert_eq!(Vec::from_iter(described.try_iter()), [Meta::Warning { text }]);
    }
}
