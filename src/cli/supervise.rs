//! Runs a job so that whoever started us might as well have started it.

mod witness;

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;
use witness::Witness;

/// These stop a process or tell of its own fault, and so are not for passing on.
const OWN_SIGNALS: [i32; 9] = [
    libc::SIGTSTP,
    libc::SIGTTIN,
    libc::SIGTTOU,
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGTRAP,
    libc::SIGSYS,
];
/// With these a user or a scheduler asks a process to end.
const ENDING_SIGNALS: [i32; 4] = [libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGQUIT];

/// One signal that was received.
#[derive(Clone, Copy, PartialEq)]
struct Received {
    signal: i32,
    /// A process id, or 0 for the kernel, which sends those of a terminal.
    sender: i32,
}

#[derive(Clone, Copy)]
struct Signals(libc::sigset_t);

impl Signals {
    fn only(signals: &[i32]) -> Signals {
        // SAFETY: the set is initialised before it is used.
        unsafe {
            let mut set = std::mem::zeroed();
            libc::sigemptyset(&mut set);
            for &signal in signals {
                libc::sigaddset(&mut set, signal);
            }
            Signals(set)
        }
    }

    fn all_but(signals: &[i32]) -> Signals {
        // SAFETY: as above.
        unsafe {
            let mut set = std::mem::zeroed();
            libc::sigfillset(&mut set);
            for &signal in signals {
                libc::sigdelset(&mut set, signal);
            }
            Signals(set)
        }
    }

    /// Returns those that were blocked before.
    fn block(&self) -> Signals {
        let mut before = Signals::only(&[]);
        // SAFETY: both sets are valid.
        unsafe { libc::sigprocmask(libc::SIG_BLOCK, &self.0, &mut before.0) };
        before
    }

    /// Takes one of these signals, which must be blocked, if one is pending or comes in time.
    fn take(&self, patience: Duration) -> Option<Received> {
        let timeout = libc::timespec { tv_sec: patience.as_secs() as _, tv_nsec: patience.subsec_nanos().into() };
        // SAFETY: all three arguments are valid, and any bits of `info` are a valid process id.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            let signal = libc::sigtimedwait(&self.0, &mut info, &timeout);
            (signal > 0).then(|| Received { signal, sender: info.si_pid() })
        }
    }

    fn wait(&self) -> Received {
        loop {
            if let Some(received) = self.take(Duration::from_secs(3600)) {
                return received;
            }
        }
    }
}

/// Returns its exit status, which for a signal is 128 and the signal's number, as in a shell. The process must have
/// only one thread.
pub fn run(job: &mut Command) -> io::Result<u8> {
    let awaited = Signals::all_but(&OWN_SIGNALS);
    let mut child = spawn(job, awaited.block())?;
    let status = pass_on_signals(&mut child, &awaited)?;
    let status = status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8;
    exit_when_asked(status);
    Ok(status)
}

/// The job starts with the signal mask and the dispositions that we started with.
fn spawn(job: &mut Command, blocked: Signals) -> io::Result<Child> {
    // SAFETY: the child calls only what may be called between fork and exec.
    unsafe {
        // With this one ignored, the job's status would be thrown away.
        let on_child = libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        job.pre_exec(move || {
            // The one signal that we can't pass on ourselves.
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            libc::signal(libc::SIGCHLD, on_child);
            libc::sigprocmask(libc::SIG_SETMASK, &blocked.0, std::ptr::null_mut());
            Ok(())
        });
    }
    job.spawn()
}

fn pass_on_signals(child: &mut Child, awaited: &Signals) -> io::Result<ExitStatus> {
    let job = child.id() as i32;
    // After the job, so that the job has every signal that the witness has.
    let mut witness = Witness::start();
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let received = awaited.wait();
        if received.signal == libc::SIGCHLD {
            continue;
        }
        // Without a witness, only a terminal's keys are known to reach the whole group.
        let is_typed = received.sender == 0 && matches!(received.signal, libc::SIGINT | libc::SIGQUIT);
        let went_to_group = witness.has_too(received).unwrap_or(is_typed);
        // SAFETY: the pid is ours to signal until we have waited for it.
        unsafe {
            if !went_to_group || libc::getpgid(job) != libc::getpgrp() {
                libc::kill(job, received.signal);
            }
        }
    }
}

/// Signals stay blocked after the job, since one that was meant for it must not replace its status with ours. One that
/// asks us to end does so at once, with the job's status.
fn exit_when_asked(status: u8) {
    let ending = Signals::only(&ENDING_SIGNALS);
    // These came while the job ran.
    while ending.take(Duration::ZERO).is_some() {}
    // Without the thread we only take longer to end.
    let _ = std::thread::Builder::new().spawn(move || {
        ending.wait();
        // SAFETY: nothing is left to write, and the other thread only reads.
        unsafe { libc::_exit(status.into()) }
    });
}
