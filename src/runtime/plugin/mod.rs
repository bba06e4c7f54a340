//! The profiler plugin of NCCL and RCCL.
//!
//! It adds to the calls that the interposers see, and records them itself where they see none: in a library that is
//! linked statically, or when cclscope is only named as the plugin. In a library with probes it stays silent.

mod abi;
mod context;
mod events;
mod handle;
mod switch;
mod tables;

pub use context::Expected;
pub use handle::Wish;
pub use switch::Switch;

use crate::comm::Comm;
use crate::library::{Description, Object};
use crate::runtime::Runtime;
use crate::{Result, comms, interpose, os};
use cclscope_capture::abi::CCLSCOPE_EVENTS_NET;
use cclscope_capture::{self as capture, Call, CommId};
use context::{Context, Identity, Owner};
use handle::Handle;
use std::cell::Cell;
use std::sync::atomic::{AtomicI32, AtomicU8, AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

const MOST_CONTEXTS: u16 = 4096;
/// From NCCL 2.28 the plugin is told of each call, and of each kernel's launch with its stream.
const FIRST_ABI_WITH_CALLS: u8 = 5;
const FIRST_ABI_WITH_LAUNCHES: u8 = 5;

thread_local! {
    /// The slot of the context that this thread made last, and its handle.
    static LATEST: Cell<Option<(u16, u32)>> = const { Cell::new(None) };
    /// The call that the interposers are making, for the library's event about it, which comes on the same thread.
    static CALLING: Cell<Option<Calling>> = const { Cell::new(None) };
}

#[derive(Clone, Copy)]
struct Calling {
    comm: u32,
    /// The handle for its event, encoded.
    handle: u64,
}

/// On a cache line of its own, since each is used by another thread.
#[derive(Default)]
#[repr(align(64))]
struct Slot {
    context: Mutex<Option<Box<Context>>>,
    /// What `between_groups` last acted on: 0 nothing, 1 a closed window, 2 an open one, 3 the end of the recording.
    followed: AtomicU8,
}

pub struct Plugin {
    slots: Box<[Slot]>,
    pub switch: Switch,
}

/// The interposers' way to a communicator's context.
pub struct Link {
    slot: u16,
    pub handle: u32,
    pub version: u8,
    pub hash: Option<CommId>,
    pub has_channels: bool,
    mask: &'static AtomicI32,
    launches: AtomicU32,
}

impl Link {
    pub fn launched(&self) {
        self.launches.fetch_add(1, Ordering::Relaxed);
    }
}

impl Plugin {
    pub fn new() -> Plugin {
        Plugin { slots: (0..MOST_CONTEXTS).map(|_| Slot::default()).collect(), switch: Switch::default() }
    }

    /// A `handle` makes sure that the slot hasn't gone to another communicator.
    #[inline(always)]
    fn with_context<T>(&self, slot: u16, handle: Option<u32>, body: impl FnOnce(&mut Context) -> T) -> Option<T> {
        let mut context = os::lock(&self.slots.get(usize::from(slot))?.context);
        context.as_deref_mut().filter(|context| handle.is_none_or(|handle| handle == context.handle)).map(body)
    }

    /// The moment to follow the window where only the plugin sees the calls, and to end the channel events once the
    /// recording has stopped.
    #[inline]
    fn between_groups(&self, runtime: &Runtime, slot: u16) {
        let state = if runtime.is_recording() { 1 + u8::from(runtime.control.is_window_open()) } else { 3 };
        let Some(Slot { followed, .. }) = self.slots.get(usize::from(slot)) else { return };
        let follow = |context: &mut Context| match context.owner {
            Owner::Interposers(_) | Owner::Probes if runtime.is_recording() => true,
            _ => self.switch.follow_window(runtime, context),
        };
        if followed.load(Ordering::Relaxed) != state && self.with_context(slot, None, follow) == Some(true) {
            followed.store(state, Ordering::Relaxed);
        }
    }

    fn open(
        &self,
        runtime: &Runtime,
        version: u8,
        address: usize,
        mask: &'static AtomicI32,
        identity: Option<Identity>,
    ) -> Result<Handle> {
        // The mask is a variable of the library's.
        let library = Description::of(&Object::at(mask.as_ptr() as usize).unwrap_or_default());
        let device = runtime.stock_device(library.backend, None);
        let handle = comms::claim_handle();
        let (owner, calls) = Default::default();
        let mut context = Some(Box::new(Context {
            handle,
            version,
            address,
            mask,
            identity,
            has_channels: switch::allows_channels(runtime, &library, version),
            library,
            device: device.clone(),
            owner,
            calls,
        }));
        let place = |slot: &Slot| {
            let mut place = os::lock(&slot.context);
            slot.followed.store(0, Ordering::Relaxed);
            place.is_none() && std::mem::replace(&mut *place, context.take()).is_none()
        };
        let Some(slot) = self.slots.iter().position(place) else {
            runtime
                .warn("contexts", format!("the profiler plugin follows only {MOST_CONTEXTS} communicators at a time"));
            return Ok(Handle::None);
        };
        let is_alone = !interpose::is_in_use();
        if let Some(device) = &device {
            if is_alone && version >= FIRST_ABI_WITH_LAUNCHES {
                runtime.prepare_timers(device)?;
                mask.fetch_or(abi::KERNEL_LAUNCH as i32, Ordering::Relaxed);
            }
            runtime.start_using(device);
        }
        // These cost little, and an event that we don't want is declined when it starts. Each brings its ancestors.
        let net = if version < 4 { abi::PROXY_OP } else { abi::PROXY_OP | abi::PROXY_STEP };
        let net = if runtime.settings.events.has(CCLSCOPE_EVENTS_NET) { net } else { 0 };
        mask.fetch_or(
            (abi::COLL | abi::P2P | net | if version < 6 { 0 } else { abi::COPY_ENGINE_COLL }) as i32,
            Ordering::Relaxed,
        );
        if !runtime.control.has_seen_call() {
            self.with_context(slot as u16, Some(handle), |context| self.switch.follow_window(runtime, context));
        }
        LATEST.set(Some((slot as u16, handle)));
        Ok(Handle::Context { slot: slot as u16, comm: handle })
    }

    fn close(&self, runtime: &Runtime, slot: u16, handle: u32) {
        let Some(slot) = self.slots.get(usize::from(slot)) else { return };
        let Some(context) = os::lock(&slot.context).take_if(|context| context.handle == handle) else { return };
        if let Owner::Plugin(_) = context.owner {
            runtime.comms.close(runtime, handle);
        }
        if let Some(device) = &context.device {
            runtime.stop_using(device);
        }
    }

    /// A library's probes announce a communicator on the thread that has just made its context. Returns the library's
    /// path, if there is such a context.
    pub fn yield_to_probes(&self) -> Option<String> {
        let (slot, handle) = LATEST.take()?;
        self.with_context(slot, Some(handle), |context| {
            context.owner = Owner::Probes;
            context.mask.store(0, Ordering::Relaxed);
            context.library.path.clone()
        })
    }

    /// The context of the communicator at `address`. The library keeps it inside that, so of those that nobody has
    /// claimed it is the first from there on.
    pub fn find(&self, address: usize, comm: &capture::Comm) -> Option<Link> {
        let candidate = |slot: u16| {
            let link = |context: &mut Context| {
                let Context { handle, version, mask, identity, has_channels, .. } = *context;
                let fits = identity.is_none_or(|identity| (identity.rank, identity.size) == (comm.rank.0, comm.size));
                let link = Link {
                    slot,
                    handle,
                    version,
                    hash: identity.map(|identity| CommId(identity.hash)),
                    has_channels,
                    mask,
                    launches: 0.into(),
                };
                (fits && matches!(context.owner, Owner::Undecided) && context.library.path == comm.path)
                    .then(|| (context.address.wrapping_sub(address), link))
            };
            self.with_context(slot, None, link)?
        };
        (0..MOST_CONTEXTS).filter_map(candidate).min_by_key(|(offset, _)| *offset).map(|(_, link)| link)
    }

    pub fn attach(&self, link: &Link, comm: Arc<Comm>) {
        self.with_context(link.slot, Some(link.handle), |context| context.owner = Owner::Interposers(comm));
    }

    #[inline(always)]
    pub fn expect(&self, link: &Link, expected: Expected) {
        let Expected { call, wish, .. } = expected;
        // This spares the usual call three turns of the context's lock.
        if link.version >= FIRST_ABI_WITH_CALLS && !wish.captured {
            let handle = Handle::Call { op: Some(call.op), seq: call.seq, wish, ends_span: false }.encode();
            return CALLING.set(Some(Calling { comm: link.handle, handle }));
        }
        let launch = link.launches.load(Ordering::Relaxed);
        self.with_context(link.slot, Some(link.handle), |context| context.calls.expect(link.version, expected, launch));
    }

    /// The call that was expected last is over.
    pub fn returned(&self, link: &Link, failed: Option<&Call>) {
        if CALLING.take().is_none() {
            self.with_context(link.slot, Some(link.handle), |context| context.calls.returned(failed));
        }
    }
}
