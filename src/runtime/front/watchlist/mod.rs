//! The libraries and the communicators that the job reaches through the interposers. A communicator is its address.

mod real;
mod status;
mod watched;

pub use real::{Library, SLOTS, Symbol, linked};
pub use status::{INVALID_USAGE, SUCCESS, Status, has_failed};
pub use watched::{RuntimeParts, Watched};

use crate::Result;
use crate::base::{Base, os};
use cclscope_capture::CommId;
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::cell::RefCell;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use watched::{Membership, fresh_id};

/// The address of a non-blocking communicator's child isn't known until the child is ready.
const UNKNOWN_ADDRESS: usize = 0;

/// A call that makes `count` communicators, and writes their addresses to `comms`.
pub struct Creation {
    pub comms: *const usize,
    pub count: usize,
    pub origin: Origin,
    /// The number of ranks, or 0 if the call doesn't say.
    pub size: u32,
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

/// A communicator that the job has asked for.
struct Requested {
    library: &'static Library,
    id: CommId,
    /// Where the library writes its address, by the end of the job's call or group.
    place: *const usize,
}

/// A non-blocking communicator that isn't ready yet.
struct Unready {
    library: &'static Library,
    id: CommId,
    address: usize,
}

thread_local! {
    static REQUESTED_IN_GROUP: RefCell<Vec<Requested>> = const { RefCell::new(Vec::new()) };
}

#[derive(Default)]
pub struct Watchlist {
    /// None for a communicator whose library has probes.
    comms: Mutex<FxHashMap<usize, Option<Arc<Watched>>>>,
    unready: Mutex<Vec<Unready>>,
    /// Counts the unready communicators and the timers that wait for a launch. Without any, the job's polls are ignored.
    awaited: Arc<AtomicUsize>,
    has_probes: AtomicBool,
    adopting: Mutex<()>,
}

impl Watchlist {
    /// The library has told us of a communicator itself.
    pub fn found_probes(&self) {
        self.has_probes.store(true, Ordering::Relaxed);
    }

    /// The call that makes communicators has returned.
    pub fn created(
        &self,
        parts: RuntimeParts,
        library: &'static Library,
        creation: Creation,
        status: Status,
        in_group: bool,
    ) -> Result<()> {
        let Some(id) = self.id_of(parts, library, creation.origin)? else { return Ok(()) };
        for index in 0..creation.count {
            let requested = Requested { library, id, place: creation.comms.wrapping_add(index) };
            if in_group && status == SUCCESS {
                let _ = REQUESTED_IN_GROUP.try_with(|all| all.borrow_mut().push(requested));
            } else {
                self.made(parts, requested, status)?;
            }
        }
        Ok(())
    }

    /// The thread's outermost group has ended.
    pub fn group_ended(&self, parts: RuntimeParts, status: Status) -> Result<()> {
        for requested in REQUESTED_IN_GROUP.try_with(RefCell::take).unwrap_or_default() {
            self.made(parts, requested, status)?;
        }
        Ok(())
    }

    /// None if this rank gets no communicator that is ours to record.
    fn id_of(&self, parts: RuntimeParts, library: &'static Library, origin: Origin) -> Result<Option<CommId>> {
        match origin {
            Origin::Id(id) => Ok(Some(CommId(id))),
            Origin::Local => Ok(Some(fresh_id())),
            Origin::Child { parent, color } => {
                let Some(parent) = self.get(parts, library, parent)? else { return Ok(None) };
                let number = parent.next_child();
                Ok((color >= 0).then(|| CommId(FxBuildHasher.hash_one((parent.comm.meta.id, number, color)))))
            }
        }
    }

    fn made(&self, parts: RuntimeParts, requested: Requested, status: Status) -> Result<()> {
        let Requested { library, id, place } = requested;
        if has_failed(status) || place.is_null() {
            let name = &library.description().name;
            parts
                .recording
                .base
                .warn("creation", format!("{name} could not make a communicator: its error is {status}"));
            return Ok(());
        }
        // SAFETY: the job gave this place to the call that has just returned, or to one in its group.
        let address = unsafe { place.read_volatile() };
        if status == SUCCESS && address != UNKNOWN_ADDRESS && library.state_of(address) == Some(SUCCESS) {
            return self.adopt(parts, library, address, Some(id)).map(drop);
        }
        os::lock(&self.unready).push(Unready { library, id, address });
        self.awaited.fetch_add(1, Ordering::Release);
        Ok(())
    }

    /// Returns the id of the oldest unready communicator with this address.
    fn take_unready(&self, address: usize) -> Option<CommId> {
        let mut unready = os::lock(&self.unready);
        let index = unready.iter().position(|unready| unready.address == address)?;
        self.awaited.fetch_sub(1, Ordering::Release);
        Some(unready.remove(index).id)
    }

    /// None if the communicator's calls aren't ours to record.
    pub fn get(&self, parts: RuntimeParts, library: &'static Library, address: usize) -> Result<Option<Arc<Watched>>> {
        if let Some(known) = os::lock(&self.comms).get(&address) {
            return Ok(known.clone());
        }
        if address == 0 || library.state_of(address) != Some(SUCCESS) {
            return Ok(None);
        }
        self.adopt(parts, library, address, None)
    }

    /// None unless its calls are ours to record.
    pub fn id_at(&self, address: usize) -> Option<CommId> {
        os::lock(&self.comms).get(&address)?.as_ref().map(|watched| watched.comm.meta.id)
    }

    pub fn library_of(&self, address: usize) -> Option<&'static Library> {
        if let Some(Some(watched)) = os::lock(&self.comms).get(&address) {
            return Some(watched.library);
        }
        os::lock(&self.unready).iter().find(|unready| unready.address == address).map(|unready| unready.library)
    }

    /// The communicator is ready. `id` is given if it has just been made.
    fn adopt(
        &self,
        parts: RuntimeParts,
        library: &'static Library,
        address: usize,
        id: Option<CommId>,
    ) -> Result<Option<Arc<Watched>>> {
        // A job's watchdog and its main thread may both come upon a non-blocking communicator.
        let _adopting = os::lock(&self.adopting);
        if let Some(known) = os::lock(&self.comms).get(&address).filter(|_| id.is_none()) {
            return Ok(known.clone());
        }
        let id = id.or_else(|| self.take_unready(address)).or_else(|| self.take_unready(UNKNOWN_ADDRESS));
        let watched = match Membership::ask(library, address) {
            Some(membership) if !self.has_probes.load(Ordering::Relaxed) => {
                Some(Arc::new(Watched::open(parts, library, address, membership, id, self.awaited.clone())?))
            }
            _ => None,
        };
        if let Some(Some(earlier)) = os::lock(&self.comms).insert(address, watched.clone()) {
            earlier.give_up_address();
        }
        Ok(watched)
    }

    /// The job has polled a communicator, and learnt that it is ready.
    pub fn found_ready(&self, parts: RuntimeParts, library: &'static Library, address: usize) -> Result<()> {
        if self.awaited.load(Ordering::Acquire) > 0
            && parts.recording.base.is_recording()
            && let Some(watched) = self.get(parts, library, address)?
        {
            watched.end_launch(parts.recording);
        }
        Ok(())
    }

    /// The job is about to destroy the communicator.
    pub fn forget(&self, base: &Base, address: usize) -> Option<Arc<Watched>> {
        self.take_unready(address);
        let watched = os::lock(&self.comms).remove(&address)??;
        watched.give_up_address();
        watched.abandon_launch(base);
        Some(watched)
    }
}
