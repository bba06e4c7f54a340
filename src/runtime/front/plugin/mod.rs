//! The profiler plugin of NCCL and RCCL.
//!
//! It adds to the calls that the interposers see, and records them itself where they see none: in a library that is
//! linked statically, or when cclscope is only named as the plugin. In a library with probes it stays silent.

pub mod abi;
mod calls;
mod context;
mod events;
mod expectations;
mod handle;
pub mod proxy;
mod switch;

pub use expectations::Expected;
pub use handle::{Handle, Wish};

use super::description::Description;
use crate::Result;
use crate::base::library::Object;
use crate::base::{Base, os};
use crate::record::comm::Comm;
use crate::record::{Recording, comms};
use abi::Identity;
use calls::Calls;
use cclscope_capture::abi::CCLSCOPE_EVENTS_NET;
use cclscope_capture::{self as capture, Call, CommId};
use context::{CallSource, Context};
use handle::ContextId;
use std::cell::Cell;
use std::sync::atomic::{AtomicI32, AtomicU8, AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use switch::{Mask, Switch};

const MOST_CONTEXTS: u16 = 4096;

thread_local! {
    /// The context that this thread made last.
    static LATEST: Cell<Option<ContextId>> = const { Cell::new(None) };
    /// The call that the interposers are making, for the library's event about it, which comes on the same thread.
    static CALLING: Cell<Option<Calling>> = const { Cell::new(None) };
}

#[derive(Clone, Copy)]
struct Calling {
    comm: u32,
    /// The handle for its event, encoded.
    handle: u64,
}

/// What the channel events of a context have last been brought in line with.
#[derive(Clone, Copy)]
enum Followed {
    Nothing,
    ClosedWindow,
    OpenWindow,
    EndOfRecording,
}

/// On a cache line of its own, since each is used by another thread.
#[derive(Default)]
#[repr(align(64))]
struct Slot {
    context: Mutex<Option<Box<Context>>>,
    /// A [`Followed`].
    followed: AtomicU8,
}

pub struct Plugin {
    slots: Box<[Slot]>,
    pub switch: Switch,
}

/// What the library tells the plugin about a new communicator.
pub struct Introduction {
    pub version: u8,
    /// Where the library keeps the context.
    pub address: usize,
    pub mask: &'static AtomicI32,
    pub identity: Option<Identity>,
    /// The job's calls don't come through the interposers.
    pub is_alone: bool,
}

/// The interposers' way to a communicator's context.
pub struct Link {
    pub context: ContextId,
    pub hash: Option<CommId>,
    pub mask: Mask,
    launches: AtomicU32,
}

impl Link {
    pub fn launched(&self) {
        self.launches.fetch_add(1, Ordering::Relaxed);
    }
}

/// The events that are always on. They cost little, and one that we don't want is declined when it starts. Each brings
/// its ancestors.
fn usual_events(base: &Base, version: u8) -> u64 {
    let mut events = abi::COLL | abi::P2P;
    if base.wants(CCLSCOPE_EVENTS_NET) {
        events |= if version < abi::FIRST_WITH_STEP_SIZES { abi::PROXY_OP } else { abi::PROXY_OP | abi::PROXY_STEP };
    }
    if version >= abi::FIRST_WITH_COPY_ENGINES {
        events |= abi::COPY_ENGINE_COLL;
    }
    events
}

impl Plugin {
    pub fn new() -> Plugin {
        Plugin { slots: (0..MOST_CONTEXTS).map(|_| Slot::default()).collect(), switch: Switch::default() }
    }

    #[inline(always)]
    fn with_slot<T>(&self, slot: u16, body: impl FnOnce(&mut Context) -> Option<T>) -> Option<T> {
        os::lock(&self.slots.get(usize::from(slot))?.context).as_deref_mut().and_then(body)
    }

    /// None if the slot has gone to another communicator.
    #[inline(always)]
    fn with_context<T>(&self, id: ContextId, body: impl FnOnce(&mut Context) -> T) -> Option<T> {
        self.with_slot(id.slot, |context| (context.handle == id.comm).then(|| body(context)))
    }

    /// The moment to follow the window where only the plugin sees the calls, and to end the channel events once the
    /// recording has stopped.
    #[inline]
    fn between_groups(&self, base: &Base, slot: u16) {
        let state = if !base.is_recording() {
            Followed::EndOfRecording
        } else if base.control.is_window_open() {
            Followed::OpenWindow
        } else {
            Followed::ClosedWindow
        };
        let Some(Slot { followed, .. }) = self.slots.get(usize::from(slot)) else { return };
        if followed.load(Ordering::Relaxed) == state as u8 {
            return;
        }
        let has_followed = self.with_slot(slot, |context| {
            Some(
                (context.is_claimed_by_others() && base.is_recording())
                    || self.switch.follow_window(base, context.mask),
            )
        });
        if has_followed == Some(true) {
            followed.store(state as u8, Ordering::Relaxed);
        }
    }

    /// Returns the context's slot, or None if all are taken.
    fn place(&self, context: Context) -> Option<u16> {
        for (slot, index) in self.slots.iter().zip(0..) {
            let mut place = os::lock(&slot.context);
            slot.followed.store(Followed::Nothing as u8, Ordering::Relaxed);
            if place.is_none() {
                *place = Some(Box::new(context));
                return Some(index);
            }
        }
        None
    }

    pub fn open(&self, recording: &'static Recording, introduction: Introduction) -> Result<Handle> {
        let Introduction { version, address, mask, identity, is_alone } = introduction;
        let base = &recording.base;
        // The mask is a variable of the library's.
        let library = Description::of(&Object::at(mask.as_ptr() as usize).unwrap_or_default());
        let device = recording.devices.optional(base, library.backend, None);
        let mask = Mask::new(mask, version, switch::allows_channels(base, &library, version, is_alone));
        let handle = comms::claim_handle();
        let context = Context {
            handle,
            address,
            mask,
            identity,
            library,
            device: device.clone(),
            source: CallSource::Undecided,
            calls: Calls::default(),
        };
        let Some(slot) = self.place(context) else {
            base.warn("contexts", format!("the profiler plugin follows only {MOST_CONTEXTS} communicators at a time"));
            return Ok(Handle::None);
        };
        if let Some(device) = &device {
            if is_alone && version >= abi::FIRST_WITH_LAUNCHES {
                recording.prepare_timers(device)?;
                mask.add(abi::KERNEL_LAUNCH);
            }
            recording.start_using(device);
        }
        mask.add(usual_events(base, version));
        if !base.control.has_seen_call() {
            self.switch.follow_window(base, mask);
        }
        let id = ContextId { slot, comm: handle };
        LATEST.set(Some(id));
        Ok(Handle::Context(id))
    }

    pub fn close(&self, recording: &Recording, id: ContextId) {
        let Some(slot) = self.slots.get(usize::from(id.slot)) else { return };
        let Some(context) = os::lock(&slot.context).take_if(|context| context.handle == id.comm) else { return };
        if let CallSource::Plugin(_) = context.source {
            recording.close_comm(id.comm);
        }
        if let Some(device) = &context.device {
            recording.stop_using(device);
        }
    }

    /// A library's probes announce a communicator on the thread that has just made its context. Returns the library's
    /// path, if there is such a context.
    pub fn yield_to_probes(&self) -> Option<String> {
        self.with_context(LATEST.take()?, |context| {
            context.source = CallSource::Probes;
            context.mask.clear();
            context.library.path.clone()
        })
    }

    /// The context of the communicator at `address`. The library keeps a context inside its communicator, so among
    /// those that nobody has claimed it is the first from that address on.
    pub fn find(&self, address: usize, comm: &capture::Comm) -> Option<Link> {
        let candidates = (0..MOST_CONTEXTS).filter_map(|slot| {
            self.with_slot(slot, |context| Some((context.address.wrapping_sub(address), link_to(slot, context, comm)?)))
        });
        candidates.min_by_key(|(offset, _)| *offset).map(|(_, link)| link)
    }

    pub fn attach(&self, link: &Link, comm: Arc<Comm>) {
        self.with_context(link.context, |context| context.source = CallSource::Interposers(comm));
    }

    /// The interposers are about to give the library a call.
    #[inline(always)]
    pub fn expect(&self, link: &Link, expected: Expected) {
        let Expected { call, wish, .. } = expected;
        let version = link.mask.version;
        // This spares the usual call three turns of the context's lock.
        if version >= abi::FIRST_WITH_CALLS && !wish.captured {
            let handle = Handle::Call { op: Some(call.op), seq: call.seq, wish, ends_span: false }.encode();
            return CALLING.set(Some(Calling { comm: link.context.comm, handle }));
        }
        let launch = link.launches.load(Ordering::Relaxed);
        self.with_context(link.context, |context| context.calls.expect(version, expected, launch));
    }

    /// The call that was expected last is over. `failed` is that call, if the library refused it.
    pub fn returned(&self, link: &Link, failed: Option<&Call>) {
        if CALLING.take().is_none() {
            self.with_context(link.context, |context| context.calls.returned(failed));
        }
    }
}

/// None if the context is claimed, or can't be this communicator's.
fn link_to(slot: u16, context: &Context, comm: &capture::Comm) -> Option<Link> {
    let fits = matches!(context.source, CallSource::Undecided)
        && context.library.path == comm.path
        && context.identity.is_none_or(|identity| identity.rank == comm.rank.0 && identity.size == comm.size);
    fits.then(|| Link {
        context: ContextId { slot, comm: context.handle },
        hash: context.identity.map(|identity| CommId(identity.hash)),
        mask: context.mask,
        launches: AtomicU32::new(0),
    })
}
