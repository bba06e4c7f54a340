//! The process's one runtime: its start on first use, its end, and its failures.

use crate::comms::Comms;
use crate::control::Control;
use crate::counter::Counter;
use crate::device::Device;
use crate::drain::{Command, Drain};
use crate::gpu::Current;
use crate::host_queue::Queues;
use crate::interpose::Watchlist;
use crate::plugin::Plugin;
use crate::recorder::Recorders;
use crate::settings::Settings;
use crate::{Result, clock, identity, os, writer};
use cclscope_capture::{Backend, ChunkWriter, Meta, abi};
use std::hash::{BuildHasher, RandomState};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// How long the job's exit may wait for a stalled file system, and for a clock sample that is inside the driver.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);
const DRIVER_PATIENCE: Duration = Duration::from_millis(200);

const MOST_RANK_TAGS: u32 = 256;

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
    commands: Sender<Command>,
    wake_clock: Sender<()>,
    recording: AtomicBool,
    exiting: AtomicBool,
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
    let runtime = existing().or_else(|| catch_unwind(Runtime::start).ok().flatten());
    runtime
        .filter(|runtime| runtime.is_recording())
        .and_then(|runtime| runtime.guard(|| body(runtime)))
        .unwrap_or_default()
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

fn existing() -> Option<&'static Runtime> {
    // SAFETY: only leaked runtimes are stored.
    unsafe { RUNTIME.load(Ordering::Acquire).as_ref() }
}

extern "C" fn in_forked_child() {
    RUNTIME.store(std::ptr::null_mut(), Ordering::Release);
}

extern "C" fn at_exit() {
    if let Some(runtime) = existing() {
        runtime.guard(|| {
            runtime.finish();
            Ok(())
        });
    }
}

impl Runtime {
    fn start() -> Option<&'static Runtime> {
        // Scripts that were written for NPKit name the folder its way.
        let names = ["CCLSCOPE_DIR", "NPKIT_DUMP_DIR", "MSCCLPP_NPKIT_DUMP_DIR"];
        let folder = names.into_iter().filter_map(std::env::var_os).find(|folder| !folder.is_empty())?;
        // The job may change its working folder.
        let folder = std::path::absolute(&folder).unwrap_or_else(|_| folder.into());
        let (settings, complaints) = Settings::new(folder, identity::variable);
        let ((commands, commanded), (wake_clock, woken)) = (channel(), channel());
        let runtime: &'static Runtime = Box::leak(Box::new(Runtime {
            control: Control::new(&settings.timetable),
            settings,
            counter: Counter::new(),
            queues: Queues::default(),
            comms: Comms::default(),
            watchlist: Watchlist::default(),
            plugin: Plugin::new(),
            commands,
            wake_clock,
            recording: AtomicBool::new(true),
            exiting: AtomicBool::new(false),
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
        runtime.guard(|| {
            let stream = RandomState::new().hash_one((&process.host, process.pid, process.started_wall));
            let chunks = ChunkWriter::new(stream, process.started);
            let (writer, files) = writer::new(&process, stream, &chunks);
            let time = process.started;
            runtime.describe(Meta::Process(process));
            if !runtime.control.is_on() {
                runtime.describe(Meta::Recording { time, on: false });
            }
            complaints.into_iter().for_each(|complaint| runtime.tell(complaint));
            // SAFETY: as above.
            unsafe { libc::atexit(at_exit) };
            runtime.spawn("cclscope-write", move || files.run(runtime))?;
            let first_mark = runtime.counter.mark();
            runtime.spawn("cclscope-drain", move || Drain::new(commanded, writer, chunks).run(runtime, first_mark))?;
            runtime.spawn("cclscope-clock", move || clock::run(runtime, &woken))
        });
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

    /// Makes sure that what was recorded is in the file. Recording goes on, for the handlers that run after ours.
    fn finish(&self) {
        let deadline = Instant::now() + DRIVER_PATIENCE;
        if !self.exiting.swap(true, Ordering::SeqCst) {
            for device in self.devices() {
                while device.sampler.try_lock().is_err() && Instant::now() < deadline {
                    std::thread::sleep(Duration::from_micros(100));
                }
                // It picks up an answer that has come, and launches nothing.
                clock::sample(self, &device, false);
            }
            self.describe(Meta::Exit);
        }
        let (done, answer) = channel();
        self.command(Command::Flush(done));
        if answer.recv_timeout(EXIT_PATIENCE) == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
            self.stop("the capture's file system doesn't answer, so the capture lacks its end".to_owned());
        }
    }

    pub fn is_recording(&self) -> bool {
        self.recording.load(Ordering::Relaxed)
    }

    /// At exit the driver is taken down.
    pub fn may_call_driver(&self) -> bool {
        self.is_recording() && !self.exiting.load(Ordering::SeqCst)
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
        let device = Arc::new(Device::open(current, self.devices().len() as u32)?);
        self.describe(Meta::Device(device.meta.clone()));
        os::lock(&self.devices).push(device.clone());
        // Handlers run newest first, so this one runs before those of the driver, which is loaded by now.
        // SAFETY: as in `start`.
        unsafe { libc::atexit(at_exit) };
        Ok(device)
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
                        replays are not recorded. To have them, record from the start with CCLSCOPE_FIRST_WINDOW=always";
            self.warn("untimed graph", text.to_owned());
        }
    }
}
