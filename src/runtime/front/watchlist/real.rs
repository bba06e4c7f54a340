//! The functions that the job would have called without us. A process may have more than one library with them.

use super::status::{SUCCESS, Status};
use crate::base::library::{self, Object};
use crate::front::description::Description;
use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

/// One is for calls that the linker brings to us, and the others are for libraries that the job asks with `dlsym`.
pub const SLOTS: usize = 4;

static LIBRARIES: [Library; SLOTS] = [const { Library::new() }; SLOTS];

/// A function that we stand in for.
#[derive(Clone, Copy)]
pub struct Symbol {
    /// Below `Symbol::MOST`.
    pub index: usize,
    pub name: &'static CStr,
}

impl Symbol {
    pub const MOST: usize = 48;
}

/// A library that the job has opened itself.
struct Opened {
    /// Where it is loaded.
    base: usize,
    handle: usize,
}

pub struct Library {
    /// Empty in the slot for linked calls.
    opened: OnceLock<Opened>,
    /// The functions' addresses, or 0 until they are looked up.
    functions: [AtomicUsize; Symbol::MOST],
    get_async_error: AtomicUsize,
    description: OnceLock<Description>,
}

fn find_in_other(handle: usize, name: &CStr) -> Option<usize> {
    let own = library::own_object().base;
    library::look_up(handle, name).filter(|&found| Object::at(found).is_some_and(|object| object.base != own))
}

/// What a call that the linker resolves would have come to.
pub fn linked(name: &CStr) -> Option<usize> {
    let find = |handle| find_in_other(handle, name);
    // A library that a Python module brought along is not in the global scope.
    library::look_up(libc::RTLD_NEXT as usize, name)
        .or_else(|| ["libnccl.so.2", "librccl.so.1"].into_iter().filter_map(library::loaded).find_map(find))
        .or_else(|| library::all_paths().into_iter().filter_map(library::loaded).find_map(find))
}

fn ask(function: usize, comm: usize) -> Option<i32> {
    let mut answer = 0;
    // SAFETY: the callers' functions have this type, and `comm` came from the library or is on its way there.
    let status =
        unsafe { std::mem::transmute::<usize, extern "C" fn(usize, &mut i32) -> i32>(function)(comm, &mut answer) };
    (status == SUCCESS).then_some(answer)
}

impl Library {
    pub const LINKED_SLOT: usize = 0;
    const FIRST_OPENED_SLOT: usize = 1;

    const fn new() -> Library {
        Library {
            opened: OnceLock::new(),
            functions: [const { AtomicUsize::new(0) }; Symbol::MOST],
            get_async_error: AtomicUsize::new(0),
            description: OnceLock::new(),
        }
    }

    pub fn in_slot(slot: usize) -> &'static Library {
        &LIBRARIES[slot]
    }

    /// None if all slots are taken by other libraries.
    pub fn slot_of(object: &Object) -> Option<usize> {
        let handle = library::loaded(&object.path)?;
        let base = object.base;
        (Library::FIRST_OPENED_SLOT..SLOTS)
            .find(|&slot| LIBRARIES[slot].opened.get_or_init(|| Opened { base, handle }).base == base)
    }

    /// Whether the job has asked any library for its functions.
    pub fn any_opened() -> bool {
        LIBRARIES[Library::FIRST_OPENED_SLOT].opened.get().is_some()
    }

    fn find(&self, name: &CStr) -> Option<usize> {
        let found = match self.opened.get() {
            Some(opened) => library::look_up(opened.handle, name),
            None => linked(name),
        };
        library::clear_error();
        found
    }

    #[inline]
    fn find_once(&self, name: &CStr, known: &AtomicUsize) -> Option<usize> {
        if known.load(Ordering::Relaxed) == 0 {
            known.store(self.find(name)?, Ordering::Relaxed);
        }
        Some(known.load(Ordering::Relaxed))
    }

    pub fn function(&self, symbol: Symbol) -> Option<usize> {
        self.find_once(symbol.name, &self.functions[symbol.index])
    }

    /// Calls one of the functions that give a number about a communicator.
    pub fn ask(&self, function: &CStr, comm: usize) -> Option<u32> {
        ask(self.find(function)?, comm).map(|number| number as u32)
    }

    /// Whether the communicator is ready, is busy in another thread, or has failed.
    pub fn state_of(&self, comm: usize) -> Option<Status> {
        ask(self.find_once(c"ncclCommGetAsyncError", &self.get_async_error)?, comm)
    }

    pub fn description(&self) -> &Description {
        self.description
            .get_or_init(|| Description::of(&self.find(c"ncclCommInitRank").and_then(Object::at).unwrap_or_default()))
    }
}
