//! What a user sees in a terminal: the first screen of a report, progress, and errors that say what to do.

use crate::harness::{Job, cclscope, repository, run, succeed};
use std::fs::File;
use std::io::Read;
use std::os::fd::FromRawFd;
use std::process::{Command, Stdio};
use std::ptr;

pub const COLUMNS: u16 = 110;

/// What a command prints to a terminal.
fn printed(mut command: Command, with_stderr: bool) -> String {
    let size = libc::winsize { ws_row: 40, ws_col: COLUMNS, ws_xpixel: 0, ws_ypixel: 0 };
    let (mut screen, mut line) = (0, 0);
    assert_eq!(unsafe { libc::openpty(&mut screen, &mut line, ptr::null_mut(), ptr::null(), &size) }, 0);
    for descriptor in [screen, line] {
        assert_eq!(unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) }, 0);
    }
    let (mut screen, line) = unsafe { (File::from_raw_fd(screen), File::from_raw_fd(line)) };
    command.stderr(if with_stderr { line.try_clone().unwrap().into() } else { Stdio::null() });
    let mut child = command.env("TERM", "xterm").stdout(line).spawn().unwrap();
    drop(command);
    let mut bytes = Vec::new();
    // Reading ends with an error, once the command has closed the terminal.
    let _ = screen.read_to_end(&mut bytes);
    child.wait().unwrap();
    String::from_utf8(bytes).unwrap().replace("\r\n", "\n")
}

/// What a command's standard output puts on a terminal.
pub fn on_screen(command: Command) -> String {
    printed(command, false)
}

fn report(case: &str, options: &[&str]) -> Command {
    let mut command = cclscope(["report", case]);
    command.args(options).current_dir(repository("tests/cases"));
    command
}

#[test]
fn a_terminal_gets_one_screen_and_a_pipe_gets_the_tables_after_it() {
    for case in ["capture-late", "capture-healthy", "capture-dies", "trace-side-stream", "fr-dtype"] {
        let screen = on_screen(report(case, &[]));
        assert!(screen.starts_with("Verdict: ") && screen.lines().count() <= 45, "{screen}");
        assert!(screen.lines().all(|line| line.chars().count() <= COLUMNS.into()), "{screen}");
        assert!(
            screen.contains(&format!("cclscope report {case} --tables")) && !screen.contains("(ranks)"),
            "{screen}"
        );
        assert!(on_screen(report(case, &["--tables"])).contains("(ranks)"));
        let piped = succeed(&mut report(case, &[])).stdout;
        assert!(piped.starts_with("Verdict: ") && piped.contains("(ranks)"), "{piped}");
    }
}

#[test]
fn the_next_commands_run_as_they_are_printed() {
    let job = Job::new();
    for (case, link) in [("capture-late", "it's a $folder"), ("capture-dies", "two words")] {
        std::os::unix::fs::symlink(repository("tests/cases").join(case), job.path(link)).unwrap();
        let text = succeed(cclscope(["report", link]).current_dir(job.path(""))).stdout;
        let suggested = text.lines().find_map(|line| line.strip_prefix("  cclscope ")).unwrap();
        let script = format!("\"$0\" {suggested}");
        succeed(Command::new("sh").args(["-c", &script, crate::harness::CCLSCOPE]).current_dir(job.path("")));
    }
}

#[test]
fn only_a_terminal_shows_progress() {
    assert!(printed(report("capture-late", &[]), true).contains("Analysing"));
    assert_eq!(succeed(&mut report("capture-late", &[])).stderr, "");
}

#[test]
fn an_error_says_what_to_do() {
    let cases = [
        (report("missing", &[]), "Check the path"),
        (report("capture-late", &["-o", "missing/report.html"]), "that its folder exists"),
        (report("README.md", &[]), "`cclscope run -o DIR -- CMD` records a job"),
    ];
    for (mut command, advice) in cases {
        let ran = run(&mut command);
        assert!(ran.code == Some(1) && ran.stderr.contains(advice), "{}", ran.stderr);
    }
}

#[test]
fn the_examples_overwrite_no_file_of_the_users() {
    let job = Job::new();
    let write = || run(cclscope(["demo", "--examples", "-o", "."]).current_dir(job.path("")));
    assert_eq!([write().code, write().code], [Some(0); 2]);
    std::fs::write(job.path("README.md"), "mine").unwrap();
    assert!(write().stderr.contains("README.md would be overwritten"));
    assert_eq!(std::fs::read_to_string(job.path("README.md")).unwrap(), "mine");
}
