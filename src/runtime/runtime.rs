//! The process's one runtime: its start on first use, its end, and its failures.

use crate::comms::Comms;
use crate::control::Control;
use crate::counter::Counter;
use crate::device::Device;
use crate::drain::{Command, Drain};
use crate::errand::Errand;
use crate::exit::{self, Exit};
use crate::gpu::Current;
use crate::host_queue::Queues;
use crate::interpose::Watchlist;
use crate::plugin::Plugin;
use crate::polled::Poller;
use crate::recorder::Recorders;
use crate::settings::{self, Settings};
use crate::stamps::Stamps;
use crate::{Result, clock, identity, memory, os, writer};
use cclscope_capture::{Backend, ChunkWriter, Meta, abi};
use std::hash::{BuildHasher, RandomState};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};

const MOST_RANK_TAGS: u32 = 256;
/// About what the runtime allocates to start.
const START_BYTES: usize = 1 << 20;

/// Null before the first use, and again in a forked child, which has none of our threads and starts afresh.
static RUNTIME: AtomicPtr<Runtime> = AtomicPtr::new(std::ptr::null_mut());

pub struct Runtime {
    pub settings: Settings,
    pub counter: Counter,
    pub control: Control,
    pub queues: Queues,
    pub comms: Comms,
    pub watchlist: Watchlist,
    pub plugin: Plugin,
    pub poller: Poller,
    /// Has the drain put all that was recorded into the file.
    pub flush: Errand,
    pub exit: Exit,
    pub pid: u32,
    commands: Sender<Command>,
    wake_clock: Sender<()>,
    recording: AtomicBool,
    has_poller: AtomicBool,
    warned: Mutex<Vec<&'static str>>,
    next_ring: AtomicU32,
    rank_tags: AtomicU32,
    /// Held while a device is opened. The list has a lock of its own, which is never held for long.
    opening: Mutex<()>,
    devices: Mutex<Vec<Arc<Device>>>,
    recorders: Mutex<Recorders>,
}

/// Runs `body` unless the recording has stopped. A failure or a panic stops it, and the caller gets a zeroed result.
pub fn with<T: Default>(body: impl FnOnce(&'static Runtime) -> Result<T>) -> T {
    let runtime = existing().or_else(start_if_possible);
    runtime
        .filter(|runtime| runtime.is_recording())
        .and_then(|runtime| runtime.guard(|| body(runtime)))
        .unwrap_or_default()
}

#[cold]
fn start_if_possible() -> Option<&'static Runtime> {
    // Scripts that were written for NPKit name the folder its way.
    let folder = ["CCLSCOPE_DIR", "NPKIT_DUMP_DIR", "MSCCLPP_NPKIT_DUMP_DIR"].into_iter().find_map(folder_from)?;
    if !memory::has_run_out() && memory::has_room(START_BYTES) {
        return catch_unwind(|| Runtime::start(folder)).ok()?;
    }
    static HAS_TOLD: AtomicBool = AtomicBool::new(false);
    if !HAS_TOLD.swap(true, Ordering::Relaxed) {
        os::tell_user("not recording: the process has run out of memory");
    }
    None
}

/// The same for what must be seen through even if the recording has stopped, and never starts one.
#[inline(always)]
pub fn if_started<T: Default>(body: impl FnOnce(&'static Runtime) -> Result<T>) -> T {
    existing().and_then(|runtime| runtime.guard(|| body(runtime))).unwrap_or_default()
}

/// The same for what can't fail.
#[inline(always)]
pub fn notify(body: impl FnOnce(&'static Runtime)) {
    if_started(|runtime| {
        body(runtime);
        Ok(())
    });
}

#[inline(always)]
pub fn existing() -> Option<&'static Runtime> {
    // SAFETY: only leaked runtimes are stored.
    unsafe { RUNTIME.load(Ordering::Acquire).as_ref() }
}

extern "C" fn in_forked_child() {
    RUNTIME.store(std::ptr::null_mut(), Ordering::Release);
}

/// A path need not be text.
fn folder_from(variable: &str) -> Option<std::ffi::OsString> {
    std::env::var_os(variable)
        .filter(|folder| !folder.is_empty())
        .or_else(|| identity::variable(variable).map(Into::into))
}

impl Runtime {
    fn start(folder: std::ffi::OsString) -> Option<&'static Runtime> {
        // The job may change its working folder.
        let folder = std::path::absolute(&folder).unwrap_or_else(|_| folder.into());
        let (settings, mut complaints) = Settings::new(folder, identity::variable);
        let names = std::env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
        complaints.extend(names.filter_map(|name| settings::complaint_about_name(&name)));
        let ((commands, commanded), (wake_clock, woken)) = (channel(), channel());
        let runtime: &'static Runtime = Box::leak(Box::new(Runtime {
            control: Control::new(&settings.timetable),
            settings,
            counter: Counter::new(),
            queues: Queues::default(),
            comms: Comms::default(),
            watchlist: Watchlist::default(),
            plugin: Plugin::new(),
            poller: Poller::default(),
            flush: Errand::default(),
            exit: Exit::default(),
            pid: std::process::id(),
            commands,
            wake_clock,
            recording: AtomicBool::new(true),
            has_poller: AtomicBool::new(false),
            warned: Mutex::default(),
            next_ring: AtomicU32::new(0),
            rank_tags: AtomicU32::new(0),
            opening: Mutex::default(),
            devices: Mutex::default(),
            recorders: Mutex::default(),
        }));
        let process = identity::process(&runtime.settings);
        // SAFETY: the handlers are plain functions in a library that is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(in_forked_child)) };
        let this = std::ptr::from_ref(runtime).cast_mut();
        if RUNTIME.compare_exchange(std::ptr::null_mut(), this, Ordering::AcqRel, Ordering::Acquire).is_err() {
            return existing();
        }
        let started = runtime.guard(|| {
            let stream = RandomState::new().hash_one((&process.host, process.pid, process.started_wall));
            let chunks = ChunkWriter::new(stream, process.started);
            let (writer, files) = writer::new(&process, stream, &chunks);
            let time = process.started;
            runtime.describe(Meta::Process(process));
            if !runtime.control.is_on() {
                runtime.describe(Meta::Recording { time, on: false });
            }
            complaints.into_iter().for_each(|complaint| runtime.tell(complaint));
            exit::register();
            runtime.spawn("cclscope-write", move || files.run(runtime))?;
            let first_mark = runtime.counter.mark();
            runtime.spawn("cclscope-clock", move || clock::run(runtime, &woken))?;
            runtime.spawn("cclscope-drain", move || Drain::new(commanded, writer, chunks).run(runtime, first_mark))
        });
        if started.is_none() {
            runtime.flush.give_up();
        }
        Some(runtime)
    }

    fn spawn(&'static self, name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
        let guarded = move || {
            self.guard(|| {
                body();
                Ok(())
            });
        };
        os::spawn(name, guarded).map_err(|error| format!("can't start a thread: {error}"))
    }

    #[inline(always)]
    fn guard<T>(&self, body: impl FnOnce() -> Result<T>) -> Option<T> {
        let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
            let text =
                panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref::<&str>().copied());
            Err(format!("internal error: {}", text.unwrap_or("unknown")))
        });
        outcome.map_err(|cause| self.stop(cause)).ok()
    }

    #[inline(always)]
    pub fn is_recording(&self) -> bool {
        self.recording.load(Ordering::Relaxed) && !memory::has_run_out()
    }

    /// At exit the driver is taken down.
    pub fn may_call_driver(&self) -> bool {
        self.is_recording() && !self.exit.has_begun()
    }

    /// Waits until the poller has seen what the GPUs have done by now.
    pub fn catch_up_with_gpus(&self) {
        if self.has_poller.load(Ordering::Relaxed) {
            self.poller.catch_up();
        }
    }

    pub fn stop(&self, cause: String) {
        let text = format!("recording has stopped, and the job goes on: {cause}");
        // The drain's last pass must find the warning.
        self.warn("stop", text);
        self.recording.store(false, Ordering::SeqCst);
    }

    /// Warns once for each topic.
    pub fn warn(&self, topic: &'static str, text: String) {
        let mut warned = os::lock(&self.warned);
        if !warned.contains(&topic) {
            warned.push(topic);
            drop(warned);
            self.tell(text);
        }
    }

    pub fn tell(&self, text: String) {
        os::tell_user(&text);
        self.describe(Meta::Warning { text });
    }

    /// Every segment repeats them, so a job that tags its rank at each step must not add to them for ever.
    pub fn tag_rank(&self, tags: String) {
        match self.rank_tags.fetch_add(1, Ordering::Relaxed) {
            ..MOST_RANK_TAGS => self.describe(Meta::RankTags { tags }),
            _ => self
                .warn("tags", format!("a rank is tagged {MOST_RANK_TAGS} times at most: put what changes on a span")),
        }
    }

    pub fn describe(&self, meta: Meta) {
        self.command(Command::Describe(meta));
    }

    pub fn command(&self, command: Command) {
        // It fails only when the recording has stopped.
        let _ = self.commands.send(command);
    }

    pub fn claim_ring_ids(&self, count: u32) -> u32 {
        self.next_ring.fetch_add(count, Ordering::Relaxed)
    }

    pub fn devices(&self) -> Vec<Arc<Device>> {
        os::lock(&self.devices).clone()
    }

    /// Those that were opened after the first `count`.
    pub fn devices_from(&self, count: usize) -> Vec<Arc<Device>> {
        os::lock(&self.devices)[count..].to_vec()
    }

    /// The calling thread's device.
    pub fn device(&self, backend: Backend) -> Result<Arc<Device>> {
        self.open_device(Current::get(backend, None)?)
    }

    /// The device of a library without probes: that with this ordinal, or the thread's. Such a library's calls can be
    /// recorded without it.
    pub fn stock_device(&self, backend: Backend, ordinal: Option<u32>) -> Option<Arc<Device>> {
        let opened = Current::get(backend, ordinal).and_then(|current| self.open_device(current));
        opened.map_err(|cause| self.warn("driver", format!("GPU times will be rough or missing: {cause}"))).ok()
    }

    /// Stands for a GPU that `stock_device` could not open.
    pub fn absent_device(&self, backend: Backend, ordinal: u32) -> Result<Arc<Device>> {
        self.open_device(Current::absent(backend, ordinal))
    }

    fn open_device(&self, current: Current) -> Result<Arc<Device>> {
        let known = || os::lock(&self.devices).iter().find(|device| device.current == current).cloned();
        if let Some(device) = known() {
            return Ok(device);
        }
        let _opening = os::lock(&self.opening);
        if let Some(device) = known() {
            return Ok(device);
        }
        // Only now, since a job may set its variables at any time before it first uses a GPU.
        let kernels = self.settings.timing.kernels(current.backend(), identity::variable);
        let device = Arc::new(Device::open(current, self.devices().len() as u32, kernels)?);
        self.describe(Meta::Device(device.meta.clone()));
        os::lock(&self.devices).push(device.clone());
        exit::register();
        Ok(device)
    }

    /// Gets a device ready for `Timer`.
    pub fn prepare_timers(&self, device: &Arc<Device>) -> Result<()> {
        Stamps::prepare(self, device);
        let is_polled = self.settings.timing.polling.is_on() && device.has_driver();
        if let Some(runtime) = existing().filter(|_| is_polled && !self.has_poller.swap(true, Ordering::Relaxed)) {
            let spawned = runtime.spawn("cclscope-poll", move || runtime.poller.run(runtime));
            self.has_poller.store(spawned.is_ok(), Ordering::Relaxed);
            spawned?;
        }
        Ok(())
    }

    pub fn stop_using(&self, device: &Device) {
        if device.users.load(Ordering::Relaxed) == 1 && self.may_call_driver() {
            self.poller.wait_for_events(device);
        }
        if device.users.fetch_sub(1, Ordering::Relaxed) == 1 {
            self.poller.release(device);
        }
    }

    pub fn start_using(&self, device: &Device) {
        device.users.fetch_add(1, Ordering::Relaxed);
        clock::sample(self, device, true);
        let _ = self.wake_clock.send(());
    }

    pub fn recorder(&self, backend: Backend, stream: usize, blocks: u32) -> Result<abi::cclscope_recorder> {
        if !self.settings.events.has(abi::CCLSCOPE_EVENTS_USER) || !self.control.is_on() {
            return Ok(abi::cclscope_recorder::default());
        }
        let device = self.device(backend)?;
        os::lock(&self.recorders).get(self, &device, stream, blocks)
    }

    /// A graph keeps what it was captured with.
    pub fn warn_of_untimed_graph(&self) {
        if self.settings.events.has(abi::CCLSCOPE_EVENTS_COLLECTIVE) {
            let text = "a graph was captured while operations weren't being timed, and it keeps what it was captured with: its \
                        replays are not recorded. To have them, record from the start, with CCLSCOPE_FIRST_WINDOW above 0";
            self.warn("untimed graph", text.to_owned());
        }
    }
}
