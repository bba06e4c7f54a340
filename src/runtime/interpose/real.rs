//! The functions that the job would have called without us. A process may have more than one library with them.

use super::exports::{NAMES, Symbol};
use crate::library::{self, Description, Object};
use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

/// The first is for calls that the linker brings to us, and the others for libraries that the job asks with `dlsym`.
pub const SLOTS: usize = 4;

static LIBRARIES: [Library; SLOTS] = [const { Library::new() }; SLOTS];

pub struct Library {
    /// Where it is loaded, and a handle for it. Not for the first slot.
    object: OnceLock<(usize, usize)>,
    functions: [AtomicUsize; NAMES.len()],
    description: OnceLock<Description>,
}

/// What a call that the linker resolves would have come to.
pub fn linked(name: &CStr) -> Option<usize> {
    let own = library::own_object().base;
    let in_object = |handle| {
        library::look_up(handle, name).filter(|&found| Object::at(found).is_some_and(|object| object.base != own))
    };
    // A library that a Python module brought along is not in the global scope.
    library::look_up(libc::RTLD_NEXT as usize, name)
        .or_else(|| ["libnccl.so.2", "librccl.so.1"].into_iter().filter_map(library::loaded).find_map(in_object))
        .or_else(|| library::all_paths().into_iter().filter_map(library::loaded).find_map(in_object))
}

fn ask(function: usize, comm: usize) -> Option<i32> {
    let mut answer = 0;
    // SAFETY: the callers' functions have this type, and `comm` came from the library or is on its way there.
    let status =
        unsafe { std::mem::transmute::<usize, extern "C" fn(usize, &mut i32) -> i32>(function)(comm, &mut answer) };
    (status == super::SUCCESS).then_some(answer)
}

impl Library {
    const fn new() -> Library {
        Library {
            object: OnceLock::new(),
            functions: [const { AtomicUsize::new(0) }; NAMES.len()],
            description: OnceLock::new(),
        }
    }

    pub fn in_slot(slot: usize) -> &'static Library {
        &LIBRARIES[slot]
    }

    /// None if all are taken by others.
    pub fn slot_of(object: &Object) -> Option<usize> {
        let handle = library::loaded(&object.path)?;
        (1..SLOTS).find(|&slot| LIBRARIES[slot].object.get_or_init(|| (object.base, handle)).0 == object.base)
    }

    /// Whether the job has asked any library for its functions.
    pub fn any_opened() -> bool {
        LIBRARIES[1].object.get().is_some()
    }

    fn find(&self, name: &CStr) -> Option<usize> {
        let found = self.object.get().map_or_else(|| linked(name), |&(_, handle)| library::look_up(handle, name));
        library::clear_error();
        found
    }

    pub fn function(&self, symbol: Symbol) -> Option<usize> {
        let known = &self.functions[symbol as usize];
        if known.load(Ordering::Relaxed) == 0 {
            known.store(self.find(NAMES[symbol as usize])?, Ordering::Relaxed);
        }
        Some(known.load(Ordering::Relaxed))
    }

    /// Calls one of the functions that give a number about a communicator.
    pub fn ask(&self, function: &CStr, comm: usize) -> Option<i32> {
        ask(self.find(function)?, comm)
    }

    /// Whether it is ready, is busy in another thread, or has failed.
    pub fn state_of(&self, comm: usize) -> Option<super::Status> {
        ask(self.function(Symbol::ncclCommGetAsyncError)?, comm)
    }

    pub fn description(&self) -> &Description {
        self.description
            .get_or_init(|| Description::of(&self.find(c"ncclCommInitRank").and_then(Object::at).unwrap_or_default()))
    }
}
