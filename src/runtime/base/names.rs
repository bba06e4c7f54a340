//! The names of events. They are announced before `main`, when nothing may be started yet, and a forked child
//! needs them too: so they are kept apart from the runtime, in a list that has no lock.

use std::sync::atomic::{AtomicPtr, Ordering};

pub struct Name {
    pub key: u32,
    pub text: String,
    /// Counts from 1, in order of arrival.
    pub number: usize,
    older: Option<&'static Name>,
}

static NEWEST: AtomicPtr<Name> = AtomicPtr::new(std::ptr::null_mut());

/// Newest first.
pub fn all() -> impl Iterator<Item = &'static Name> {
    // SAFETY: `add` stores only leaked names, which never change.
    std::iter::successors(unsafe { NEWEST.load(Ordering::Acquire).as_ref() }, |name| name.older)
}

pub fn add(key: u32, text: &str) {
    while !all().any(|name| name.key == key && name.text == text) {
        let older = all().next();
        let number = older.map_or(1, |name| name.number + 1);
        let name = Box::leak(Box::new(Name { key, text: text.to_owned(), number, older }));
        let expected = older.map_or(std::ptr::null(), std::ptr::from_ref).cast_mut();
        // If another thread came first, this name isn't in the list and the loop tries again.
        let _ = NEWEST.compare_exchange(expected, name, Ordering::AcqRel, Ordering::Acquire);
    }
}
