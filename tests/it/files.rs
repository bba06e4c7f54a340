//! The capture's files, in jobs that take their descriptors or delete them.

use crate::harness::{CCLSCOPE, Job, assert_warnings, repository, succeed};
use std::os::unix::process::CommandExt;
use std::process::Command;

/// Makes `close_range` fail in the command and its children, as it does in an old kernel or a strict sandbox.
fn refuse_close_range(command: &mut Command) -> &mut Command {
    let instruction =
        |code: u32, skip_if_false, k| libc::sock_filter { code: code as u16, jt: 0, jf: skip_if_false, k };
    let mut filter = [
        // The number of the system call is the first word of what a filter sees.
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        instruction(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, libc::SYS_close_range as u32),
        instruction(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
        instruction(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    // SAFETY: prctl may be called between fork and exec, and the program points to the whole filter.
    unsafe {
        command.pre_exec(move || {
            let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
            match libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) {
                0 => Ok(()),
                _ => Err(std::io::Error::last_os_error()),
            }
        })
    }
}

fn takes_descriptors(job: &Job, rounds: usize, pause: &str) -> Command {
    let mut command = job.python();
    command.arg("python").arg(repository("tests/programs/takes_descriptors.py")).args([&rounds.to_string(), pause]);
    command
}

#[test]
fn a_job_that_takes_descriptors_at_any_moment_keeps_its_files_and_is_recorded() {
    let job = Job::new();
    let timeline = job.whole_timeline(&mut takes_descriptors(&job, 400, "0.001"));
    assert_eq!((timeline.named("round").len(), job.files().len()), (400, 1));
}

#[test]
fn in_a_sandbox_a_descriptor_that_was_taken_is_left_alone_and_a_new_segment_begins() {
    let job = Job::new();
    let timeline = job.whole_timeline(refuse_close_range(&mut takes_descriptors(&job, 4, "0.3")));
    assert_eq!(timeline.named("round").len(), 4);
    assert!(job.files().len() > 1);
}

/// Records 5 spans, waits until the writer has found them safe, deletes, and records 3 more.
fn deleting_job(deletion: &str) -> String {
    format!(
        "import cclscope, glob, os, shutil, time
folder = os.environ['CCLSCOPE_DIR']
files = lambda: glob.glob(folder + '/*.ccls')
for _ in range(5):
    with cclscope.span('before'): pass
for _ in range(2):
    size = sum(map(os.path.getsize, files()))
    time.sleep(1.2)
    while sum(map(os.path.getsize, files())) == size: time.sleep(0.01)
{deletion}
for _ in range(3):
    with cclscope.span('after'): pass"
    )
}

#[test]
fn a_capture_that_is_deleted_while_the_job_runs_goes_on_and_shows_the_loss() {
    for deletion in ["shutil.rmtree(folder)", "for file in files(): os.remove(file)"] {
        let job = Job::new();
        let ran = succeed(job.python().args(["python", "-c", &deleting_job(deletion)]));
        assert_warnings(&ran, 1, "were deleted or moved while the job ran");
        let timeline = job.timeline();
        // A span is two events.
        assert_eq!((timeline.named("before").len(), timeline.named("after").len(), timeline.lost()), (0, 3, 10));
        timeline.assert_warns("were deleted or moved");
        assert!(!timeline.warnings.iter().any(|warning| warning.contains("no normal exit")));
    }
}

#[test]
fn run_says_that_a_capture_was_deleted_after_its_last_process() {
    let record = "python -c 'import cclscope; cclscope.span(\"a\")(print)()'";
    let cases = [
        (format!("{record}; rm capture/*"), "the job wrote files to capture, but they were deleted"),
        (format!("{record}; rm -r capture"), "the job wrote files to capture, but they were deleted"),
        ("rm -r capture".to_owned(), "capture was deleted or moved while the job ran"),
    ];
    for (script, cause) in cases {
        let job = Job::new();
        let ran = succeed(job.python().args([CCLSCOPE, "run", "-o", "capture", "--", "sh", "-c", &script]));
        assert_warnings(&ran, 1, cause);
    }
}
