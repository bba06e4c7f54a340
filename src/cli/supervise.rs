//! Runs a job so that whoever started us might as well have started it.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;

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

/// Returns its exit status, which for a signal is 128 and the signal's number, as in a shell.
pub fn run(job: &mut Command) -> io::Result<u8> {
    // SAFETY: the sets are initialised before they are used, the process has one thread, and the child calls only
    // what may be called between fork and exec. Its pid is ours to signal until we have waited for it.
    unsafe {
        let (mut awaited, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut awaited);
        OWN_SIGNALS.into_iter().for_each(|signal| _ = libc::sigdelset(&mut awaited, signal));
        libc::sigprocmask(libc::SIG_BLOCK, &awaited, &mut before);
        // With this one ignored, the job's status would be thrown away.
        let on_child = libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        let spawned = job
            .pre_exec(move || {
                // The one signal that we can't pass on ourselves.
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                libc::signal(libc::SIGCHLD, on_child);
                libc::sigprocmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
                Ok(())
            })
            .spawn();
        let status = spawned.and_then(|mut child| {
            loop {
                if let Some(status) = child.try_wait()? {
                    break Ok(status);
                }
                let mut info: libc::siginfo_t = std::mem::zeroed();
                let signal = libc::sigwaitinfo(&awaited, &mut info);
                // A terminal's keys signal all of its foreground group, and so the job too.
                let is_typed = info.si_code == libc::SI_KERNEL
                    && signal != libc::SIGHUP
                    && libc::getpgid(child.id() as i32) == libc::getpgrp();
                if signal > 0 && signal != libc::SIGCHLD && !is_typed {
                    libc::kill(child.id() as i32, signal);
                }
            }
        })?;
        // Signals stay blocked: one that was meant for the job must not replace its status with ours.
        Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8)
    }
}
