//! Signals and job control under `cclscope run`.

use crate::harness::{Backend, CCLSCOPE, Job, cclscope, repository, succeed, wait_until};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};

/// Prints each signal that it gets, and ends when none has come for a minute.
const PRINTING_JOB: &str = "
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print(os.getpid(), flush=True)
while info := signal.sigtimedwait(signal.valid_signals(), 60):
    print(info.si_signo, flush=True)";

fn send(target: i32, signal: i32) {
    // SAFETY: the targets are this test's own children and their groups.
    assert_eq!(unsafe { libc::kill(target, signal) }, 0);
}

/// `run` with `PRINTING_JOB`, in a process group of their own.
struct Printer {
    run: Child,
    lines: std::io::Lines<BufReader<std::process::ChildStdout>>,
}

impl Printer {
    fn start(job: &Job, wrapper: &[&str]) -> Printer {
        let mut command = cclscope(["run", "-o", "capture", "--"]);
        command.args(wrapper).args(["python3", "-c", PRINTING_JOB]).current_dir(job.path(""));
        let mut run = command.process_group(0).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(run.stdout.take().unwrap()).lines();
        let mut printer = Printer { run, lines };
        printer.next();
        assert_eq!(printer.rest(), [0; 0]);
        printer
    }

    fn pid(&self) -> i32 {
        self.run.id() as i32
    }

    fn next(&mut self) -> i32 {
        self.lines.next().unwrap().unwrap().parse().unwrap()
    }

    /// All that the job has yet to get. The highest signal is the last to be taken, by `run` and by the job.
    fn rest(&mut self) -> Vec<i32> {
        send(self.pid(), libc::SIGRTMAX());
        std::iter::repeat_with(|| self.next()).take_while(|&signal| signal != libc::SIGRTMAX()).collect()
    }
}

impl Drop for Printer {
    fn drop(&mut self) {
        // The job dies with it.
        let _ = self.run.kill();
        let _ = self.run.wait();
    }
}

#[test]
fn a_signal_reaches_the_job_once_whether_it_is_sent_to_the_group_or_to_run() {
    // The second job leaves the group.
    for wrapper in [&[][..], &["setsid"]] {
        let job = Job::new();
        let mut printer = Printer::start(&job, wrapper);
        // Two real-time signals never merge into one, as two of the others may.
        for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGUSR1, libc::SIGRTMIN()] {
            for target in [-printer.pid(), printer.pid(), -printer.pid()] {
                send(target, signal);
                assert_eq!(printer.rest(), [signal], "to {target}, {wrapper:?}");
            }
        }
    }
}

/// The members of a process group that have "cclscope" in that file of /proc, which is how pkill finds processes.
fn called_cclscope(group: i32, file: &str) -> Vec<i32> {
    let pids = std::fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    // SAFETY: the call takes any number.
    let members = pids.filter(|&pid| unsafe { libc::getpgid(pid) } == group);
    members.filter(|pid| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap().contains("cclscope")).collect()
}

#[test]
fn a_signal_to_every_process_called_cclscope_reaches_the_job() {
    let job = Job::new();
    let mut printer = Printer::start(&job, &[]);
    for file in ["comm", "cmdline"] {
        for pid in called_cclscope(printer.pid(), file) {
            send(pid, libc::SIGTERM);
        }
        assert_eq!(printer.rest(), [libc::SIGTERM]);
    }
}

#[test]
fn a_terminals_keys_and_job_control_work() {
    let job = Job::new();
    let mut command = job.command(Backend::Host, None);
    let shown = succeed(command.arg("python3").arg(repository("tests/programs/terminal.py")).arg(CCLSCOPE)).stdout;
    assert!(shown.contains("job: read words after 1") && shown.contains("status 7 42"), "{shown}");
}

/// A full pipe keeps it from ever finishing its summary.
#[test]
fn after_the_job_a_request_to_end_is_obeyed_with_the_jobs_status() {
    let job = Job::new();
    let (_reading_end, mut stderr) = std::io::pipe().unwrap();
    // SAFETY: the descriptor is a pipe's.
    let capacity = unsafe { libc::fcntl(stderr.as_raw_fd(), libc::F_GETPIPE_SZ) };
    stderr.write_all(&vec![0; capacity as usize]).unwrap();
    let mut command = cclscope(["run", "-o", "capture", "--", "sh", "-c", "trap '' TERM; : >started; exit 7"]);
    let mut run = command.current_dir(job.path("")).stderr(stderr).spawn().unwrap();
    wait_until(|| job.path("started").exists());
    wait_until(|| {
        send(run.id() as i32, libc::SIGTERM);
        run.try_wait().unwrap().is_some()
    });
    assert_eq!(run.wait().unwrap().code(), Some(7));
}
