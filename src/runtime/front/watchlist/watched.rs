//! A communicator whose calls the interposers record.

use super::real::Library;
use super::status::{IN_PROGRESS, SUCCESS, Status};
use crate::Result;
use crate::base::{Base, os};
use crate::front::description::Description;
use crate::front::plugin::{Link, Plugin};
use crate::front::preload;
use crate::record::comm::Comm;
use crate::record::gpu::STREAM_PER_THREAD;
use crate::record::timer::Timer;
use crate::record::{Recording, comms};
use cclscope_capture::{self as capture, Backend, CommId, CommRank};
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

/// The first release with a profiler plugin.
const FIRST_WITH_PLUGIN: i32 = 22300;
/// Takes the place of a communicator's process once the communicator is being destroyed.
const NO_PID: u32 = 0;

/// The parts of the runtime in which a new communicator is entered.
#[derive(Clone, Copy)]
pub struct RuntimeParts {
    pub recording: &'static Recording,
    pub plugin: &'static Plugin,
}

/// What the library says about a communicator that is ready.
pub struct Membership {
    rank: CommRank,
    size: u32,
    ordinal: u32,
}

impl Membership {
    pub fn ask(library: &Library, address: usize) -> Option<Membership> {
        Some(Membership {
            rank: CommRank(library.ask(c"ncclCommUserRank", address)?),
            size: library.ask(c"ncclCommCount", address)?,
            ordinal: library.ask(c"ncclCommCuDevice", address)?,
        })
    }
}

/// The timer of a launch that another thread of the library's is making.
struct AwaitedTimer {
    timer: Timer,
    /// The thread that began it.
    thread: u32,
}

pub struct Watched {
    pub comm: Arc<Comm>,
    pub library: &'static Library,
    pub plugin: Option<Link>,
    /// Whether the plugin's channel times can still be had. See `plugin::Switch`.
    pub in_step: AtomicBool,
    address: usize,
    children: AtomicU64,
    pid: AtomicU32,
    launching: Mutex<Vec<AwaitedTimer>>,
    /// The watchlist's count, which includes the timers in `launching`.
    awaited: Arc<AtomicUsize>,
}

pub fn fresh_id() -> CommId {
    CommId(RandomState::new().hash_one(os::wall()))
}

fn warn_of_missing_plugin(base: &Base, library: &Description) {
    let cause = match preload::chosen_plugin().filter(|chosen| !chosen.contains("libcclscope")) {
        Some(chosen) => format!("your choice of a profiler plugin ({chosen}) is left in place"),
        None => format!("{} has not loaded cclscope as its profiler plugin", library.name),
    };
    base.warn("plugin", format!("{cause}, so the capture has no algorithms, protocols, channels or network steps"));
}

fn unmatched_id(base: &Base) -> CommId {
    base.warn("id", "a communicator was made in a way that cclscope doesn't know, so its ranks can't be matched");
    fresh_id()
}

impl Watched {
    /// `id` is known if we saw the communicator being made.
    pub fn open(
        parts: RuntimeParts,
        library: &'static Library,
        address: usize,
        membership: Membership,
        id: Option<CommId>,
        awaited: Arc<AtomicUsize>,
    ) -> Result<Watched> {
        let RuntimeParts { recording, plugin } = parts;
        let base = &recording.base;
        let description = library.description();
        let device = match recording.devices.optional(base, description.backend, Some(membership.ordinal)) {
            Some(device) => device,
            None => recording.devices.absent(base, description.backend, membership.ordinal)?,
        };
        recording.prepare_timers(&device)?;
        let mut meta = capture::Comm {
            rank: membership.rank,
            size: membership.size,
            interposed: true,
            library: description.name.clone(),
            path: description.path.clone(),
            ..Default::default()
        };
        let link = plugin.find(address, &meta);
        if link.is_none() && description.version >= FIRST_WITH_PLUGIN {
            warn_of_missing_plugin(base, description);
        }
        // The library's own hash comes first, since that is also in its logs.
        meta.id = link.as_ref().and_then(|link| link.hash).or(id).unwrap_or_else(|| unmatched_id(base));
        meta.handle = link.as_ref().map_or_else(comms::claim_handle, |link| link.context.comm);
        meta.plugin = link.as_ref().map(|link| link.mask.version);
        recording.start_using(&device);
        let comm = recording.open_comm(meta, device, &mut [])?;
        if description.backend == Backend::Cuda {
            recording.survey.watch(base, &comm, address, description.version);
        }
        if let Some(link) = &link {
            plugin.attach(link, comm.clone());
        }
        Ok(Watched {
            comm,
            library,
            plugin: link,
            in_step: AtomicBool::new(true),
            address,
            children: AtomicU64::new(0),
            pid: AtomicU32::new(base.pid),
            launching: Mutex::default(),
            awaited,
        })
    }

    /// Counts the communicators that are split from this one. All its ranks count alike.
    pub fn next_child(&self) -> u64 {
        self.children.fetch_add(1, Ordering::Relaxed)
    }

    /// False if another communicator may have taken the address, and in a forked child.
    pub fn is_at(&self, base: &Base, address: usize) -> bool {
        self.address == address && self.pid.load(Ordering::Relaxed) == base.pid
    }

    pub fn give_up_address(&self) {
        self.pid.store(NO_PID, Ordering::Relaxed);
    }

    /// `status` is what the launch returned.
    pub fn end_timer(&self, recording: &Recording, timer: Timer, status: Status) {
        match status {
            // Older releases report success for a launch that has only been started.
            SUCCESS if self.library.state_of(self.address) != Some(IN_PROGRESS) => timer.end(recording),
            // The timer gets its end when the job learns that the launch is done.
            SUCCESS | IN_PROGRESS => {
                self.awaited.fetch_add(1, Ordering::Release);
                os::lock(&self.launching).push(AwaitedTimer { timer, thread: os::thread_id() });
            }
            _ => timer.abandon(&recording.base),
        }
    }

    /// The job has just learnt that the launch of another thread is done.
    pub fn end_launch(&self, recording: &Recording) {
        // The lock is held throughout, so that no other thread that polls goes on to queue work before the timer's end.
        let mut launching = os::lock(&self.launching);
        let reachable = launching
            .extract_if(.., |awaited| awaited.timer.stream != STREAM_PER_THREAD || awaited.thread == os::thread_id());
        for awaited in reachable {
            awaited.timer.end_later(recording);
            self.awaited.fetch_sub(1, Ordering::Release);
        }
    }

    /// The job goes on without having asked whether that launch is done.
    #[inline]
    pub fn abandon_launch(&self, base: &Base) {
        if self.awaited.load(Ordering::Acquire) == 0 {
            return;
        }
        for awaited in os::lock(&self.launching).drain(..) {
            awaited.timer.abandon(base);
            self.awaited.fetch_sub(1, Ordering::Release);
        }
    }

    pub fn close(&self, recording: &Recording) {
        recording.close_comm(self.comm.meta.handle);
        recording.stop_using(&self.comm.device);
    }
}
