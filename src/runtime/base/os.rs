//! What we need from the operating system, in ways that can't disturb the job.

use super::memory;
use cclscope_capture::HostNanos;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The job's thread-local storage comes out of the stack, and PyTorch has much.
const STACK_BYTES: usize = 8 << 20;
/// A thread is seldom descheduled in so many readings in a row.
const BRACKET_TRIES: usize = 3;

pub fn now() -> HostNanos {
    HostNanos(read_clock(libc::CLOCK_MONOTONIC))
}

/// Nanoseconds since 1970.
pub fn wall() -> i64 {
    read_clock(libc::CLOCK_REALTIME)
}

/// The CPU time that the calling thread has used.
pub fn thread_cpu() -> std::time::Duration {
    std::time::Duration::from_nanos(read_clock(libc::CLOCK_THREAD_CPUTIME_ID) as u64)
}

fn read_clock(clock: libc::clockid_t) -> i64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a valid timespec.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}

/// A value that was read between two readings of a clock.
pub struct Bracket<T> {
    pub before: i64,
    pub value: T,
    pub after: i64,
}

/// The narrowest of a few tries, in case the thread is descheduled between the readings.
pub fn bracket<T>(clock: impl Fn() -> i64, read: impl Fn() -> T) -> Bracket<T> {
    let tries = (0..BRACKET_TRIES).map(|_| Bracket { before: clock(), value: read(), after: clock() });
    tries.min_by_key(|bracket| bracket.after - bracket.before).expect("there are tries")
}

/// One write and no lock, so that ranks' lines don't mix and a fork can't leave stderr locked.
pub fn tell_user(text: &str) {
    let line = format!("cclscope: {text}\n");
    // SAFETY: the pointer and the length are those of `line`.
    unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
}

/// A panic under a lock has already stopped the recording, so what it left behind does no harm.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts a thread that takes none of the job's signals, and for which a file size limit is a plain error.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    let body = move || {
        memory::claim_thread();
        body();
    };
    // SAFETY: both sets are valid, and the calling thread gets its own mask back.
    unsafe {
        let mut all = std::mem::zeroed();
        let mut before = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let spawned = std::thread::Builder::new().name(name.to_owned()).stack_size(STACK_BYTES).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        spawned.map(drop)
    }
}

/// 4 KiB on x86-64, and 64 KiB on most of NVIDIA's Arm systems.
pub fn page_bytes() -> usize {
    // SAFETY: the call has no pointers, and can't fail for this name.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The calling thread's id.
pub fn thread_id() -> u32 {
    // SAFETY: the call has no arguments. glibc has a wrapper only from 2.30.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 }
}

/// Tells the living threads apart, with no system call.
pub fn thread_key() -> usize {
    // SAFETY: the call has no arguments.
    unsafe { libc::pthread_self() as usize }
}

pub fn thread_name() -> String {
    let mut name = [0u8; 17];
    // SAFETY: the kernel writes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    text_of(&name)
}

pub fn host_name() -> String {
    let mut name = [0u8; 256];
    // SAFETY: the buffer is larger than the size that is passed.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) };
    text_of(&name)
}

/// The C string in a buffer.
pub fn text_of(buffer: &[u8]) -> String {
    String::from_utf8_lossy(buffer.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}
