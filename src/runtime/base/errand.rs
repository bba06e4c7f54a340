//! Asks one of our threads for a pass of its work, and waits for it.
//!
//! Asking takes no lock and allocates nothing, so it is safe in `_exit` and in a signal handler.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::Thread;
use std::time::{Duration, Instant};

const CHECK_PERIOD: Duration = Duration::from_micros(100);

#[derive(Default)]
pub struct Errand {
    thread: OnceLock<Thread>,
    asked: AtomicU64,
    done: AtomicU64,
}

/// Stands for all requests up to some moment.
#[derive(Clone, Copy)]
pub struct Ticket(u64);

impl Errand {
    /// The calling thread is the one to wake. It must sleep by parking.
    pub fn take_on(&self) {
        self.thread.get_or_init(std::thread::current);
    }

    pub fn wake(&self) {
        if let Some(thread) = self.thread.get() {
            thread.unpark();
        }
    }

    /// Returns whether a pass that began after this call was done by the deadline.
    pub fn ask(&self, deadline: Instant) -> bool {
        let number = self.asked.fetch_add(1, Ordering::AcqRel) + 1;
        self.wake();
        while self.done.load(Ordering::Acquire) < number {
            if Instant::now() >= deadline {
                return false;
            }
            std::thread::sleep(CHECK_PERIOD);
        }
        true
    }

    /// Before a pass: the requests that wait for it.
    pub fn waiting(&self) -> Option<Ticket> {
        let asked = self.asked.load(Ordering::Acquire);
        (asked > self.done.load(Ordering::Acquire)).then_some(Ticket(asked))
    }

    pub fn answer(&self, ticket: Ticket) {
        self.done.fetch_max(ticket.0, Ordering::AcqRel);
    }

    /// The thread has ended, so nobody is to wait for it again.
    pub fn give_up(&self) {
        self.answer(Ticket(u64::MAX));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pass_answers_only_the_requests_from_before_it_began() {
        let errand = Errand::default();
        assert!(errand.waiting().is_none());
        assert!(!errand.ask(Instant::now()));
        let ticket = errand.waiting().unwrap();
        assert!(!errand.ask(Instant::now()));
        errand.answer(ticket);
        errand.answer(errand.waiting().unwrap());
        assert!(errand.waiting().is_none());
    }

    #[test]
    fn nobody_waits_for_a_thread_that_has_given_up() {
        let errand = Errand::default();
        errand.give_up();
        assert!(errand.ask(Instant::now()));
    }
}
