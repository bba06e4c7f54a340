//! The virtual GPU itself: other tests rely on it to refuse what CUDA refuses.

use crate::harness::{Backend, Job, program, repository, run, succeed};

/// The codes are those of CUDA's manual: 400 is an invalid handle, 600 not ready, 900 a call that a capture forbids,
/// 901 an invalidated capture, and 907 an event of a capture.
#[test]
fn events_follow_the_rules_of_cuda() {
    let ran = succeed(Job::new().command(Backend::Cuda, None).arg(program("events.cc", Backend::Cuda)));
    let expected = [
        "query before and after the work: 600 0",
        "elapsed time of timing events: 0",
        "elapsed time of plain events: 400",
        "record on another device: 400",
        "query of a captured event, end of the capture: 907 901",
        "global capture, query by a global thread: 900 901",
        "global capture, query by a relaxed thread: 0 0",
        "thread-local capture, query by a global thread: 0 0",
    ];
    assert_eq!(ran.stdout.lines().collect::<Vec<_>>(), expected);
}

#[test]
fn the_kernels_of_pytorch_agree_with_those_for_cpus() {
    let job = Job::new();
    let ran = succeed(
        job.torch(None).env("VGPU_STRICT", "1").arg("python").arg(repository("tests/programs/torch/kernels.py")),
    );
    assert_eq!(ran.stdout, "All kernels agree.\n");
}

#[test]
fn a_kernel_of_pytorch_that_does_nothing_is_named_once() {
    let job = Job::new();
    let script = "import torch; torch.ones(4, device='cuda').atan().atan()";
    let ran = succeed(job.torch(None).args(["python", "-c", script]));
    assert_eq!(ran.stderr.lines().count(), 1, "{}", ran.stderr);
    assert!(ran.stderr.contains("does nothing") && ran.stderr.contains("atan_kernel_cuda"), "{}", ran.stderr);
}

#[test]
fn a_command_with_pytorch_has_only_loopback_and_keeps_its_exit_status() {
    let job = Job::new();
    let ran = run(job.torch(None).args(["sh", "-c", "tail -n +3 /proc/net/dev; exit 7"]));
    assert_eq!(ran.code, Some(7));
    // Some kernels put tunnel devices in every network, which are down and so have carried nothing.
    let used = |line: &str| line.split_whitespace().skip(1).any(|count| count != "0");
    let is_private = ran.stdout.contains("lo:") && !ran.stdout.lines().any(used);
    assert!(is_private || ran.stderr.contains("allows no private network"), "{}", ran.stdout);
}

/// `counted.ptx` has the arithmetic. The second launch spins for a while, and the first doesn't.
#[test]
fn instructions_are_counted_without_the_spinning() {
    let job = Job::new();
    let kernel = std::fs::read_to_string(repository("tests/programs/counted.ptx")).unwrap();
    let mut command = job.command(Backend::Cuda, None);
    command.env("VGPU_INSTRUCTIONS", job.path("totals")).env("VGPU_PROFILE", job.path("profile"));
    succeed(command.arg(program("counted.cc", Backend::Host)).arg(kernel));
    let lines = |file: &str| -> Vec<String> {
        let text = std::fs::read_to_string(job.path(file)).unwrap();
        text.lines().map(|line| line.split_once(' ').unwrap().1.to_owned()).collect()
    };
    let warps = 4;
    let by_all_lanes = 5 + 2 + 3 + 5 * 10 + 2 + 1;
    let by_first_lane = 2;
    let by_warps = warps * (by_all_lanes + by_first_lane);
    let by_threads = warps * (32 * by_all_lanes + by_first_lane);
    assert_eq!(lines("totals"), vec![format!("0 counted {by_warps} {by_threads}"); 2]);
    let copies = lines("profile").iter().filter(|line| *line == "0 counted 16 st.global.u32 40").count();
    assert_eq!(copies, 2, "{:?}", lines("profile"));
}
