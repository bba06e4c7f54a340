//! The communicators that the job makes through the interposers, by their addresses.

use super::real::Library;
use super::{IN_PROGRESS, SUCCESS, Status};
use crate::comm::Comm;
use crate::gpu::STREAM_PER_THREAD;
use crate::plugin::Link;
use crate::runtime::Runtime;
use crate::timer::Timer;
use crate::{Result, comms, os, preload};
use cclscope_capture::{self as capture, CommId, CommRank};
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::cell::RefCell;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

/// The first release with a profiler plugin.
const FIRST_WITH_PLUGIN: i32 = 22300;

/// A call that makes `count` communicators, and writes their addresses to `comms`.
pub struct Creation {
    pub comms: *const usize,
    pub count: usize,
    pub origin: Origin,
}

/// What all the ranks of a new communicator agree on.
#[derive(Clone, Copy)]
pub enum Origin {
    Id(u64),
    /// All its ranks are in this process.
    Local,
    /// With a negative colour, this rank is left out.
    Child {
        parent: usize,
        color: i32,
    },
}

impl Origin {
    pub fn of_id(unique_id: &[u8]) -> Origin {
        Origin::Id(FxBuildHasher.hash_one(unique_id))
    }
}

/// A communicator that is being made.
struct Coming {
    library: &'static Library,
    id: CommId,
    /// Where the library writes its address while the job's call or group lasts. Then that address, if it has.
    place: usize,
}

thread_local! {
    static IN_GROUP: RefCell<Vec<Coming>> = const { RefCell::new(Vec::new()) };
}

pub struct Watched {
    pub comm: Arc<Comm>,
    pub library: &'static Library,
    pub address: usize,
    pub plugin: Option<Link>,
    /// Whether the plugin's channel times can still be had. See `plugin::Switch`.
    pub in_step: AtomicBool,
    pub times_graphs: OnceLock<bool>,
    children: AtomicU64,
    /// The process that it belongs to, or 0 once it is being destroyed.
    pid: AtomicU32,
    /// The timers of a launch that another thread is making, and the thread that began them.
    launching: Mutex<Vec<(Timer, u32)>>,
}

#[derive(Default)]
pub struct Watchlist {
    /// None for one whose library has probes.
    comms: Mutex<FxHashMap<usize, Option<Arc<Watched>>>>,
    /// Non-blocking ones that aren't ready yet.
    coming: Mutex<Vec<Coming>>,
    /// Those, and the timers in `launching`. Without any, a poll is none of our business.
    awaited: AtomicUsize,
    has_probes: AtomicBool,
    adopting: Mutex<()>,
}

fn fresh_id() -> CommId {
    CommId(RandomState::new().hash_one(os::wall()))
}

impl Creation {
    pub fn returned(self, runtime: &Runtime, library: &'static Library, status: Status, in_group: bool) -> Result<()> {
        let id = match self.origin {
            Origin::Id(id) => CommId(id),
            Origin::Local => fresh_id(),
            Origin::Child { parent, color } => {
                let Some(parent) = runtime.watchlist.get(runtime, library, parent)? else { return Ok(()) };
                let number = parent.children.fetch_add(1, Ordering::Relaxed);
                if color < 0 {
                    return Ok(());
                }
                CommId(FxBuildHasher.hash_one((parent.comm.meta.id, number, color)))
            }
        };
        let coming =
            (0..self.count).map(|index| Coming { library, id, place: self.comms.wrapping_add(index) as usize });
        if in_group && status == SUCCESS {
            let _ = IN_GROUP.try_with(|all| all.borrow_mut().extend(coming));
            return Ok(());
        }
        { coming }.try_for_each(|coming| runtime.watchlist.made(runtime, coming, status))
    }
}

pub fn group_ended(runtime: &Runtime, status: Status) -> Result<()> {
    let coming = IN_GROUP.try_with(RefCell::take).unwrap_or_default();
    coming.into_iter().try_for_each(|coming| runtime.watchlist.made(runtime, coming, status))
}

impl Watchlist {
    /// The library has told us of a communicator itself.
    pub fn found_probes(&self) {
        self.has_probes.store(true, Ordering::Relaxed);
    }

    fn made(&self, runtime: &Runtime, coming: Coming, status: Status) -> Result<()> {
        let library = coming.library;
        if !matches!(status, SUCCESS | IN_PROGRESS) || coming.place == 0 {
            let name = &library.description().name;
            runtime.warn("creation", format!("{name} could not make a communicator: its error is {status}"));
            return Ok(());
        }
        // SAFETY: the job gave this place to the call that has just returned, or to one in its group.
        let address = unsafe { (coming.place as *const usize).read_volatile() };
        if status == SUCCESS && address != 0 && library.state_of(address) == Some(SUCCESS) {
            return self.adopt(runtime, library, address, Some(coming.id)).map(drop);
        }
        os::lock(&self.coming).push(Coming { place: address, ..coming });
        self.awaited.fetch_add(1, Ordering::Release);
        Ok(())
    }

    /// The id that a communicator was announced with. The address of a non-blocking one's child isn't known early.
    fn take_coming(&self, address: usize, or_nameless: bool) -> Option<CommId> {
        let mut coming = os::lock(&self.coming);
        let index = coming.iter().position(|coming| coming.place == address);
        let index = index.or_else(|| coming.iter().position(|coming| or_nameless && coming.place == 0))?;
        self.awaited.fetch_sub(1, Ordering::Release);
        Some(coming.remove(index).id)
    }

    /// None if its calls aren't ours to record.
    pub fn get(&self, runtime: &Runtime, library: &'static Library, address: usize) -> Result<Option<Arc<Watched>>> {
        if let Some(known) = os::lock(&self.comms).get(&address) {
            return Ok(known.clone());
        }
        if address == 0 || library.state_of(address) != Some(SUCCESS) {
            return Ok(None);
        }
        self.adopt(runtime, library, address, None)
    }

    pub fn library_of(&self, address: usize) -> Option<&'static Library> {
        let known = os::lock(&self.comms).get(&address).and_then(|known| Some(known.as_ref()?.library));
        known.or_else(|| {
            os::lock(&self.coming).iter().find(|coming| coming.place == address).map(|coming| coming.library)
        })
    }

    /// The communicator is ready. `id` is given if it has just been made.
    fn adopt(
        &self,
        runtime: &Runtime,
        library: &'static Library,
        address: usize,
        id: Option<CommId>,
    ) -> Result<Option<Arc<Watched>>> {
        // A job's watchdog and its main thread may both come upon a non-blocking one.
        let _adopting = os::lock(&self.adopting);
        if let Some(known) = os::lock(&self.comms).get(&address).filter(|_| id.is_none()) {
            return Ok(known.clone());
        }
        let id = id.or_else(|| self.take_coming(address, true));
        let facts =
            [c"ncclCommUserRank", c"ncclCommCount", c"ncclCommCuDevice"].map(|function| library.ask(function, address));
        let watched = match facts {
            [Some(rank), Some(size), Some(ordinal)] if !self.has_probes.load(Ordering::Relaxed) => {
                let meta = capture::Comm {
                    rank: CommRank(rank as u32),
                    size: size as u32,
                    interposed: true,
                    ..Default::default()
                };
                Some(Watched::open(runtime, library, address, meta, id, ordinal as u32)?)
            }
            _ => None,
        };
        if let Some(Some(earlier)) = os::lock(&self.comms).insert(address, watched.clone()) {
            earlier.pid.store(0, Ordering::Relaxed);
        }
        Ok(watched)
    }

    /// The job has learnt that a communicator is ready, or has failed.
    pub fn polled(&self, runtime: &Runtime, library: &'static Library, address: usize, is_ready: bool) -> Result<()> {
        if self.awaited.load(Ordering::Acquire) == 0 || !runtime.is_recording() {
            return Ok(());
        }
        if let Some(watched) = if is_ready { self.get(runtime, library, address)? } else { None } {
            watched.end_launch(runtime, true);
        }
        Ok(())
    }

    pub fn forget(&self, runtime: &Runtime, address: usize) -> Option<Arc<Watched>> {
        self.take_coming(address, false);
        let watched = os::lock(&self.comms).remove(&address)??;
        watched.pid.store(0, Ordering::Relaxed);
        watched.end_launch(runtime, false);
        Some(watched)
    }
}

impl Watched {
    fn open(
        runtime: &Runtime,
        library: &'static Library,
        address: usize,
        meta: capture::Comm,
        id: Option<CommId>,
        ordinal: u32,
    ) -> Result<Arc<Watched>> {
        let description = library.description();
        let device = runtime
            .stock_device(description.backend, Some(ordinal))
            .map_or_else(|| runtime.absent_device(description.backend, ordinal), Ok)?;
        runtime.prepare_timers(&device)?;
        let meta = capture::Comm { library: description.name.clone(), path: description.path.clone(), ..meta };
        let plugin = runtime.plugin.find(address, &meta);
        if plugin.is_none() && description.version >= FIRST_WITH_PLUGIN {
            let cause = match preload::chosen_plugin().filter(|chosen| !chosen.contains("libcclscope")) {
                Some(chosen) => format!("your choice of a profiler plugin ({chosen}) is left in place"),
                None => format!("{} has not loaded cclscope as its profiler plugin", description.name),
            };
            runtime.warn(
                "plugin",
                format!("{cause}, so the capture has no algorithms, protocols, channels or network steps"),
            );
        }
        // The library's own hash is also in its logs.
        let id = plugin.as_ref().and_then(|link| link.hash).or(id).unwrap_or_else(|| {
            runtime.warn(
                "id",
                "a communicator was made in a way that cclscope doesn't know, so its ranks can't be matched".to_owned(),
            );
            fresh_id()
        });
        let meta = capture::Comm {
            handle: plugin.as_ref().map_or_else(comms::claim_handle, |link| link.handle),
            id,
            plugin: plugin.as_ref().map(|link| link.version),
            ..meta
        };
        runtime.start_using(&device);
        let comm = runtime.comms.open(runtime, meta, device, &mut [])?;
        plugin.iter().for_each(|link| runtime.plugin.attach(link, comm.clone()));
        let (in_step, children, launching) = (true.into(), 0.into(), Mutex::default());
        Ok(Arc::new(Watched {
            comm,
            library,
            address,
            plugin,
            in_step,
            times_graphs: OnceLock::new(),
            children,
            pid: runtime.pid.into(),
            launching,
        }))
    }

    /// False if another communicator may have taken the address, and in a forked child.
    pub fn is_at(&self, runtime: &Runtime, address: usize) -> bool {
        self.address == address && self.pid.load(Ordering::Relaxed) == runtime.pid
    }

    /// The timer gets its end when the job learns that the launch is done.
    pub fn await_launch(&self, runtime: &Runtime, timer: Timer) {
        runtime.watchlist.awaited.fetch_add(1, Ordering::Release);
        os::lock(&self.launching).push((timer, os::thread_id()));
    }

    #[inline]
    pub fn end_launch(&self, runtime: &Runtime, just_done: bool) {
        if runtime.watchlist.awaited.load(Ordering::Acquire) == 0 {
            return;
        }
        // Held throughout, so that no other thread that polls goes on to queue work before the timer's end.
        let mut launching = os::lock(&self.launching);
        let is_reachable = |(timer, thread): &mut (Timer, u32)| {
            !just_done || timer.stream != STREAM_PER_THREAD || *thread == os::thread_id()
        };
        for (timer, _) in launching.extract_if(.., is_reachable) {
            if just_done {
                timer.end_later(runtime)
            } else {
                timer.abandon(runtime)
            }
            runtime.watchlist.awaited.fetch_sub(1, Ordering::Release);
        }
    }

    pub fn close(&self, runtime: &Runtime) {
        runtime.comms.close(runtime, self.comm.meta.handle);
        runtime.stop_using(&self.comm.device);
    }
}
