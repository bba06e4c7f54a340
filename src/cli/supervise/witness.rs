//! Tells a signal that was sent to us alone from one that was sent to our whole process group.
//!
//! The kernel doesn't say which it was. So an idle child of ours stays in the group, beside the job: if it has the
//! signal too, so has the job. That also holds where a scheduler signals each process of a job in turn.

use super::{Received, Signals};
use std::ffi::{CStr, c_char};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// It is unlike ours, so that `pkill cclscope` doesn't pass for a signal to the group.
const NAME: &CStr = c"signal-witness";
/// How much later than ours the witness's signal may come. A signal to us alone reaches the job this much later.
const GRACE: Duration = Duration::from_millis(50);
/// A witness that takes longer to answer has been stopped.
const PATIENCE: Duration = Duration::from_secs(5);
/// The answer for a signal that has not come. Any other is its sender.
const NO_SIGNAL: i32 = -1;

unsafe extern "C" {
    /// The first of the arguments, which follow each other in memory.
    static program_invocation_name: *mut c_char;
}

/// Without a process if none could be started, or once it has failed.
pub struct Witness(Option<Process>);

struct Process {
    pid: i32,
    line: UnixStream,
}

impl Witness {
    pub fn start() -> Witness {
        Witness(Process::start().ok())
    }

    /// Whether the witness has the same signal from the same sender, if that can be told.
    pub fn has_too(&mut self, received: Received) -> Option<bool> {
        let answer = self.0.as_mut()?.has_too(received).ok();
        if answer.is_none() {
            self.0 = None;
        }
        answer
    }
}

impl Process {
    fn start() -> io::Result<Process> {
        let (line, their_line) = UnixStream::pair()?;
        line.set_read_timeout(Some(PATIENCE))?;
        // SAFETY: the process has one thread.
        match unsafe { libc::fork() } {
            ..0 => Err(io::Error::last_os_error()),
            0 => {
                drop(line);
                Signals::all_but(&[]).block();
                rename();
                // It ends with an error when we do.
                let _ = answer_questions(their_line);
                // SAFETY: the child leaves without running the parent's handlers.
                unsafe { libc::_exit(0) }
            }
            pid => Ok(Process { pid, line }),
        }
    }

    fn has_too(&mut self, received: Received) -> io::Result<bool> {
        let has_it = self.take(received.signal)? == received.sender;
        // Repeats of a signal merge while it is pending, in the witness at other moments than in us. So a burst of
        // them counts as one. Real-time signals don't merge.
        let same = Signals::only(&[received.signal]);
        while has_it && received.signal < libc::SIGRTMIN() && same.take(Duration::ZERO).is_some() {
            self.take(received.signal)?;
        }
        Ok(has_it)
    }

    /// Makes the witness take the signal, and returns its sender.
    fn take(&mut self, signal: i32) -> io::Result<i32> {
        self.line.write_all(&signal.to_ne_bytes())?;
        read_number(&mut self.line)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // SAFETY: it is our child, and has not been waited for.
        unsafe {
            libc::kill(self.pid, libc::SIGKILL);
            libc::waitpid(self.pid, std::ptr::null_mut(), 0);
        }
    }
}

fn read_number(line: &mut UnixStream) -> io::Result<i32> {
    let mut bytes = [0; 4];
    line.read_exact(&mut bytes)?;
    Ok(i32::from_ne_bytes(bytes))
}

fn answer_questions(mut line: UnixStream) -> io::Result<()> {
    loop {
        let signal = read_number(&mut line)?;
        let sender = Signals::only(&[signal]).take(GRACE).map_or(NO_SIGNAL, |received| received.sender);
        line.write_all(&sender.to_ne_bytes())?;
    }
}

/// Changes the name and the command line by which tools find a process.
fn rename() {
    let size: usize = std::env::args_os().map(|argument| argument.len() + 1).sum();
    // SAFETY: the arguments take `size` bytes from that address on, and this process doesn't read them again.
    unsafe {
        libc::prctl(libc::PR_SET_NAME, NAME.as_ptr());
        // This hides its program's file from `pidof`.
        libc::prctl(libc::PR_SET_DUMPABLE, 0);
        std::ptr::write_bytes(program_invocation_name, 0, size);
        std::ptr::copy_nonoverlapping(NAME.as_ptr(), program_invocation_name, NAME.count_bytes().min(size - 1));
    }
}
