//! All the parts of a process's recording: how they are made and started, and what takes several of them.

use super::clock::{self, Round};
use super::comm::Comm;
use super::comms::Comms;
use super::device::Device;
use super::devices::Devices;
use super::drain::{Drain, Inbox};
use super::polled::Poller;
use super::recorder::Recorders;
use super::source::Sources;
use super::survey::Survey;
use super::teams::Teams;
use super::{stamps, writer};
use crate::Result;
use crate::base::settings::{self, Settings};
use crate::base::{Base, environment, identity, os};
use cclscope_capture::{self as capture, Backend, ChunkWriter, Meta, Process, abi};
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};

/// Every segment repeats them, so a job that tags its rank at each step must not add to them for ever.
const MOST_RANK_TAGS: u32 = 256;

pub struct Recording {
    pub base: Base,
    pub devices: Devices,
    pub comms: Comms,
    pub poller: Poller,
    pub survey: Survey,
    pub teams: Mutex<Teams>,
    sources: Sources,
    recorders: Mutex<Recorders>,
    wake_clock: Sender<()>,
    rank_tags: AtomicU32,
}

/// What a new recording's threads need, from `Recording::new` until `Recording::start`.
pub struct Startup {
    process: Process,
    complaints: Vec<String>,
    inbox: Inbox,
    clock_woken: Receiver<()>,
}

impl Recording {
    /// Nothing is started or said yet. `on_new_device` is called after each device is opened.
    pub fn new(folder: PathBuf, on_new_device: fn()) -> (Recording, Startup) {
        let (settings, mut complaints) = Settings::new(folder, environment::variable);
        for (name, _) in std::env::vars_os() {
            complaints.extend(settings::complaint_about_name(&name.to_string_lossy()));
        }
        let (send_metadata, metadata) = channel();
        let (send_queues, queues) = channel();
        let (send_sources, sources) = channel();
        let (send_edges, edges) = channel();
        let (wake_clock, clock_woken) = channel();
        let recording = Recording {
            base: Base::new(settings, send_metadata, send_queues),
            devices: Devices::new(on_new_device),
            comms: Comms::default(),
            poller: Poller::new(send_edges),
            survey: Survey::default(),
            sources: Sources::new(send_sources),
            teams: Mutex::default(),
            recorders: Mutex::default(),
            wake_clock,
            rank_tags: AtomicU32::new(0),
        };
        let process = identity::process(&recording.base.settings);
        (recording, Startup { process, complaints, inbox: Inbox { metadata, queues, sources, edges }, clock_woken })
    }

    /// Starts all its threads but the poller, which waits for a use.
    pub fn start(&'static self, startup: Startup) -> Result<()> {
        let Startup { process, complaints, inbox, clock_woken } = startup;
        let base = &self.base;
        let stream = RandomState::new().hash_one((&process.host, process.pid, process.started_wall));
        let chunks = ChunkWriter::new(stream, process.started);
        let (writer, files) = writer::new(&process, stream, &chunks);
        let time = process.started;
        base.describe(Meta::Process(process));
        if !base.control.is_on() {
            base.describe(Meta::Recording { time, on: false });
        }
        for complaint in complaints {
            base.tell(complaint);
        }
        base.spawn("cclscope-write", move || files.run(base))?;
        let drain = Drain::new(base, &self.comms, inbox, writer, chunks);
        base.spawn("cclscope-clock", move || clock::run(base, &self.devices, &clock_woken))?;
        base.spawn("cclscope-drain", move || drain.run())
    }

    pub fn tag_rank(&self, tags: String) {
        if self.rank_tags.fetch_add(1, Ordering::Relaxed) < MOST_RANK_TAGS {
            self.base.describe(Meta::RankTags { tags });
        } else {
            self.base
                .warn("tags", format!("a rank is tagged {MOST_RANK_TAGS} times at most: put what changes on a span"));
        }
    }

    /// Opens a communicator. If its library has probes, `channels` are filled with the writing ends of its rings.
    pub fn open_comm(
        &'static self,
        meta: capture::Comm,
        device: Arc<Device>,
        channels: &mut [abi::cclscope_channel],
    ) -> Result<Arc<Comm>> {
        let comm = self.comms.open(&self.base, &self.sources, meta, device, channels)?;
        self.survey.describe(&self.base, &comm);
        Ok(comm)
    }

    /// Opens a communicator whose kernels number their own operations. Returns the address of its state on the device,
    /// or 0 if it isn't recorded.
    pub fn open_team(&'static self, meta: capture::Comm, device: Arc<Device>, blocks: usize) -> Result<u64> {
        let mut teams = os::lock(&self.teams);
        if !self.base.wants(abi::CCLSCOPE_EVENTS_COLLECTIVE) || !teams.has_room(&self.base) {
            return Ok(0);
        }
        let comm = self.open_comm(meta, device, &mut [])?;
        let address = teams.open(&self.base, &self.sources, &comm, blocks)?;
        self.start_using(&comm.device);
        Ok(address)
    }

    /// Returns the communicator, if it was open.
    pub fn close_comm(&self, handle: u32) -> Option<Arc<Comm>> {
        self.comms.close(&self.sources, handle)
    }

    /// Gets a device ready for timers.
    pub fn prepare_timers(&'static self, device: &Arc<Device>) -> Result<()> {
        stamps::prepare(&self.base, &self.sources, device);
        if self.base.settings.timing.polling.is_on() && device.has_driver() {
            self.poller.start(&self.base, &self.devices)?;
        }
        Ok(())
    }

    pub fn start_using(&self, device: &Device) {
        device.users.fetch_add(1, Ordering::Relaxed);
        clock::sample(&self.base, device, Round::Now);
        let _ = self.wake_clock.send(());
    }

    pub fn stop_using(&self, device: &Device) {
        if device.users.load(Ordering::Relaxed) == 1 && self.base.may_call_driver() {
            self.poller.wait_for_events(device);
        }
        if device.users.fetch_sub(1, Ordering::Relaxed) == 1 {
            self.poller.release(device);
        }
    }

    /// The rings for a kernel of the user's, with so many blocks, on this stream of the thread's device.
    pub fn recorder(&self, backend: Backend, stream: usize, blocks: u32) -> Result<abi::cclscope_recorder> {
        if !self.base.wants(abi::CCLSCOPE_EVENTS_USER) || !self.base.control.is_on() {
            return Ok(abi::cclscope_recorder::default());
        }
        let device = self.devices.current(&self.base, backend)?;
        let on_new_rings = || self.start_using(&device);
        os::lock(&self.recorders).get(&self.base, &self.sources, &device, stream, blocks, on_new_rings)
    }
}
