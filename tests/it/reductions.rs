//! The virtual GPU's floating-point instructions, as the packaged NCCL's reductions use them.

use crate::harness::{Backend, Job, program, succeed};

#[test]
fn every_operator_gives_the_hosts_result_in_single_and_double_precision() {
    let job = Job::new();
    let ran = succeed(job.command(Backend::Cuda, None).arg(program("reductions.cc", Backend::Cuda)));
    assert_eq!(ran.stdout, "float: sum product min max average\ndouble: sum product min max average\n");
}
