//! The samples, the demo, and the virtual GPU under the packaged NCCL.

use crate::harness::{Backend, CCLSCOPE, Job, backends, built, repository, run, succeed};
use crate::timeline::Timeline;
use std::process::Command;

#[test]
fn the_demo_runs_on_a_gpu_if_there_is_one() {
    for (gpus, device) in
        [("4", "GPU 3: cclscope virtual GPU"), ("1", "GPU 0: cclscope virtual GPU"), ("0", "CPU threads, no GPU")]
    {
        let job = Job::new();
        // Twice into one folder: the second run stands alone.
        for _ in 0..2 {
            let mut demo = job.command(Backend::Cuda, None);
            demo.args([CCLSCOPE, "demo", "-o", "out"])
                .env("VGPU_COUNT", gpus)
                .env("HIP_VISIBLE_DEVICES", "-1")
                .env_remove("CCLSCOPE_LIB");
            assert!(succeed(&mut demo).stdout.contains("8 all-reduces on 4 ranks, every element right."));
        }
        let timeline = Timeline::read(&job.path("out/trace.json"));
        assert!(timeline.ranks.len() == 4 && timeline.ranks[&3].contains(device), "{:?}", timeline.ranks);
        // 4 ranks, 8 calls, 2 channels and 7 steps.
        let counts = ["collective", "channel", "primitive", "wait", "copy"].map(|category| timeline.of(category).len());
        assert_eq!((counts, timeline.arrows, timeline.lost()), ([32, 64, 448, 448, 448], 8 * 3, 0));
        timeline.assert_opens();
    }
}

#[test]
fn the_kernel_with_its_own_probes_records_them() {
    for backend in backends() {
        let job = Job::new();
        let sample =
            built(if backend == Backend::Host { "samples/own_probes-host" } else { "samples/own_probes-cuda" });
        succeed(job.command(backend, None).arg(sample).env_remove("CCLSCOPE_LIB"));
        let rows = job.timeline().perfetto("select name, depth, count(*) from slice group by 1, 2 order by 1");
        let expected = [
            ("add neighbours", 1, 24),
            ("half way", 1, 24),
            ("launch and wait", 0, 2),
            ("smooth", 0, 8),
            ("write back", 1, 24),
        ];
        assert_eq!(rows, serde_json::json!(expected));
    }
}

#[test]
fn the_hip_back_end_compiles_and_links_for_gfx90a() {
    let has = |file: &str, text: &str| {
        std::fs::read(built(file)).unwrap().windows(text.len()).any(|window| window == text.as_bytes())
    };
    for file in ["samples/ring_allreduce-hip", "samples/own_probes-hip", "samples/probe_cost-hip", "libcclscope.so"] {
        assert!(has(file, "amdgcn-amd-amdhsa--gfx90a"), "{file}");
    }
    let job = Job::new();
    let mut hipcc = Command::new("hipcc");
    hipcc.current_dir(repository("")).args([
        "--offload-arch=gfx90a",
        "-std=c++14",
        "-O2",
        "-Ikernels",
        "--cuda-device-only",
        "-S",
    ]);
    succeed(hipcc.args(["samples/own_probes.cu", "-o"]).arg(job.path("code.s")));
    let code = std::fs::read_to_string(job.path("code.s")).unwrap();
    let count = |instruction: &str| code.matches(instruction).count();
    assert!(count("s_memrealtime") >= 7 && count("global_store_dwordx4") >= count("s_memrealtime"));
}

fn packaged_sweep(job: &Job) -> Command {
    let mut command = job.command(Backend::Cuda, None);
    command.arg(built("samples/nccl_sweep-cuda")).args(["--min=4096", "--max=300000", "--factor=64", "--iterations=1"]);
    command
}

#[test]
fn the_packaged_nccl_is_right_in_every_element_on_the_virtual_gpu() {
    for transport in [&[][..], &["--as-hosts"]] {
        assert_eq!(succeed(packaged_sweep(&Job::new()).args(transport)).stdout.lines().count(), 1 + 7 * 2 + 1);
    }
    for (algorithm, protocol) in
        [("Ring", "LL128"), ("Ring", "Simple"), ("Tree", "LL"), ("Tree", "LL128"), ("Tree", "Simple")]
    {
        let job = Job::new();
        let ran = succeed(
            packaged_sweep(&job).arg("--ops=all_reduce").env("NCCL_ALGO", algorithm).env("NCCL_PROTO", protocol),
        );
        assert!(ran.stdout.ends_with("Every element right.\n"));
    }
}

#[test]
fn the_sweep_runs_under_a_launcher() {
    let job = Job::new();
    let start = |rank: &str| {
        let mut command = packaged_sweep(&job);
        command.args(["--ops=all_reduce", "--id-file=id"]).envs([
            ("SLURM_PROCID", rank),
            ("SLURM_LOCALID", rank),
            ("SLURM_NTASKS", "2"),
        ]);
        command.stdout(std::process::Stdio::piped()).spawn().unwrap()
    };
    let [second, first] = ["1", "0"].map(start).map(|rank| rank.wait_with_output().unwrap());
    assert!(second.status.success() && first.stdout.ends_with(b"Every element right.\n") && !job.path("id").exists());
}

#[test]
fn the_virtual_gpu_names_what_it_lacks() {
    let job = Job::new();
    let source = "__global__ void k(double* x) { *x = sqrt(*x); }\n\
                  int main(int n, char**) { double* x; cudaMalloc(&x, 8); if (n > 1) cudaMallocPitch((void**)0, 0, 0, 0); k<<<1, 1>>>(x); return cudaDeviceSynchronize(); }";
    std::fs::write(job.path("lacks.cu"), source).unwrap();
    succeed(
        Command::new(crate::harness::tool("cuda/bin/nvcc"))
            .args(["-arch=compute_80", "-cudart=shared", "lacks.cu", "-o", "lacks"])
            .current_dir(job.path("")),
    );
    for (arguments, lacking) in
        [(&["./lacks"][..], "vgpu: the instruction sqrt.rn.f64"), (&["./lacks", "call"], "cudaMallocPitch")]
    {
        let ran = run(job.command(Backend::Cuda, None).args(arguments));
        assert!(ran.code != Some(0) && ran.stderr.contains(lacking), "{}", ran.stderr);
    }
}
