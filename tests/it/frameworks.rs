//! Real Megatron-Core, DeepSpeed and torch.distributed with no edit to the job: on CPUs over gloo, and on the
//! virtual GPU.

use crate::harness::{Backend, CCLSCOPE, Job, cclscope, program, repository, succeed};
use crate::report::Report;
use crate::timeline::{Slice, Timeline};
use serde_json::json;
use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

const MICROBATCHES: u64 = 4;
const STEPS: u64 = 7;

/// Returns what the ranks print, in order. `start` gives each its command, less the program.
fn launch(job: &Job, ranks: u64, script: &str, start: impl Fn(u64, &mut Command)) -> Vec<String> {
    let _ = std::fs::remove_file(job.path("store"));
    let spawn = |rank: u64| {
        let (mut command, mut words) = (job.python(), script.split(' '));
        command.env_remove("CCLSCOPE_DIR").env_remove("CCLSCOPE_LIB").env_remove("PYTHONPATH");
        command.envs([("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", ranks)].map(|(k, v)| (k, v.to_string())));
        start(rank, &mut command);
        command.arg("python").arg(repository("tests/programs").join(words.next().unwrap())).args(words);
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let finish = |rank: std::process::Child| {
        let output = rank.wait_with_output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{said}");
        String::from_utf8(output.stdout).unwrap()
    };
    Vec::from_iter((0..ranks).map(spawn)).into_iter().map(finish).collect()
}

fn profiled(options: &[&'static str]) -> impl Fn(u64, &mut Command) {
    move |_, command| _ = command.args([CCLSCOPE, "run", "-o", "capture"]).args(options).arg("--")
}

fn is_pass(slice: &&Slice) -> bool {
    slice.name.ends_with("-compute")
}

/// Such as `F0 B0`, with a chunk after the first as a `'`.
fn passes(timeline: &Timeline, rank: u64, step: u64) -> String {
    let word = |slice: &Slice| {
        let (tags, way) = (&slice.args["tags"], slice.name[..1].to_uppercase());
        format!("{way}{}{}", tags["microbatch"], if tags["chunk"] == 1 { "'" } else { "" })
    };
    let own = timeline.of_rank(rank, "user").into_iter().filter(is_pass).filter(|slice| slice.args["step"] == step);
    own.map(word).collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn assert_each_send_has_its_arrow(timeline: &Timeline, sends: u64) {
    let count = |op| timeline.of("collective").iter().filter(|slice| slice.name == op).count() as u64;
    assert_eq!([count("send"), count("recv")], [sends; 2]);
    let arrows = "select count(distinct a.id) from flow join slice a on slice_out = a.id join slice b on slice_in = b.id \
                  where a.name = 'send' and b.name in ('recv', 'received') and a.track_id != b.track_id";
    assert_eq!(timeline.perfetto(arrows), json!([[sends]]));
}

fn assert_one_forward_one_backward(timeline: &Timeline) {
    for (rank, step) in (0..4).flat_map(|rank| (0..STEPS).map(move |step| (rank, step))) {
        let expected = if rank < 2 { "F0 F1 B0 F2 B1 F3 B2 B3" } else { "F0 B0 F1 B1 F2 B2 F3 B3" };
        assert_eq!(passes(timeline, rank, step), expected, "rank {rank}, step {step}");
    }
    // A microbatch goes down the pipeline and comes back.
    for (first, name) in (0..2).flat_map(|rank| ["forward-compute", "backward-compute"].map(|name| (rank, name))) {
        let of = |rank| timeline.named(name).into_iter().filter(move |slice| slice.rank == rank);
        for (early, late) in of(first).zip(of(first + 2)) {
            let (early, late) = if name == "forward-compute" { (early, late) } else { (late, early) };
            assert!(early.end <= late.start, "{early:?} {late:?}");
        }
    }
    assert_each_send_has_its_arrow(timeline, STEPS * MICROBATCHES * 4);
}

#[test]
fn megatrons_pipeline_is_in_1f1b_order_and_a_slow_stage_is_named() {
    let (job, script) = (Job::new(), "megatron_job.py 2 2 1");
    let plain = launch(&job, 4, script, |_, _| ());
    let slowed = |rank, command: &mut Command| profiled(&["--megatron"])(rank, command.env("SLOW_STAGE", "1"));
    assert_eq!(launch(&job, 4, script, slowed), plain);
    let timeline = job.timeline();
    timeline.assert_whole();
    assert_one_forward_one_backward(&timeline);
    assert!(timeline.ranks[&3].contains("tp 1 pp 1 dp 0 cp 0 ep 0"), "{:?}", timeline.ranks);
    let transfers = |rank| {
        let own = timeline.of_rank(rank, "user").into_iter().filter(|slice| slice.args["step"] == 2);
        own.map(|slice| &slice.name[..])
            .filter(|name| name.contains("-send") || name.contains("-recv"))
            .collect::<Vec<_>>()
    };
    let [down, up] = ["forward-send-backward-recv", "backward-send-forward-recv"];
    assert_eq!(transfers(0), ["forward-send", down, down, down, "backward-recv"]);
    assert_eq!(transfers(2), ["forward-recv", up, up, up, "backward-send"]);
    let is_in_layer = |slice: &&&Slice| slice.args["within"] == "forward-backward/forward-compute/tp-allreduce";
    let in_layers: Vec<_> =
        timeline.of("collective").iter().filter(is_in_layer).map(|slice| slice.lane.clone()).collect();
    assert!(in_layers.len() as u64 == 4 * STEPS * MICROBATCHES && in_layers.iter().all(|lane| lane.contains(" tp")));
    assert_eq!(timeline.named("optimizer").len() as u64, 4 * STEPS);

    let report = job.report();
    let finding = report.rows("findings").iter().find(|finding| finding["kind"] == "slow_stage").unwrap();
    assert_eq!((&finding["ranks"], report.column("stages", "slowest")), (&json!([2, 3]), json!([false, true])));
    let bubbles = report.numbers("stages", "bubble_pct");
    assert!(bubbles[0] > bubbles[1] && report.numbers("stages", "forward_us")[1] >= 400_000.0, "{}", report["stages"]);
    assert_eq!(report.rows("steps").len() as u64, STEPS);
    // With one replica nothing is data-parallel, though the distributed optimizer has a group of all ranks.
    let dimensions = report.column("dimensions", "dimension");
    let has_dimension = |name: &str| dimensions.as_array().unwrap().contains(&json!(name));
    assert!(has_dimension("optimizer") && !has_dimension("dp"), "{dimensions}");
    for (format, words) in [("html", "bubble_pct"), ("csv", "bubble_pct"), ("xlsx", "sheet")] {
        let path = job.path("report").with_extension(format);
        succeed(cclscope(["report", "--table=stages"]).arg(job.capture()).arg("-o").arg(&path));
        assert!(String::from_utf8_lossy(&std::fs::read(path).unwrap()).contains(words));
    }
    let part = job.timeline_with(&["--steps=3", "--ranks=0,2", "--comms=tp"]);
    assert_eq!(passes(&part, 2, 3), passes(&timeline, 2, 3));
    assert!(passes(&part, 2, 1).is_empty() && part.ranks.len() == 2 && part.named("send").is_empty());
}

#[test]
fn an_interleaved_pipeline_has_its_chunks_and_its_compute_kernels() {
    let (job, script) = (Job::new(), "megatron_job.py 1 2 2");
    let plain = launch(&job, 4, script, |_, _| ());
    assert_eq!(launch(&job, 4, script, profiled(&["--compute-steps=3", "--compute-ranks=0,2"])), plain);
    let timeline = job.timeline();
    timeline.assert_whole();
    for step in 0..STEPS {
        assert_eq!(passes(&timeline, 1, step), "F0 F1 F0' F1' F2 B0' F3 B1' F2' B0 F3' B1 B2' B3' B2 B3");
        assert_eq!(passes(&timeline, 3, step), "F0 F1 F0' B0' F1' B1' F2 B0 F3 B1 F2' B2' F3' B3' B2 B3");
    }
    // Each of two pipelines has three boundaries, which are crossed both ways.
    assert_each_send_has_its_arrow(&timeline, STEPS * MICROBATCHES * 2 * 3 * 2);
    let traced: BTreeSet<_> = timeline.named("aten::tanh").iter().map(|slice| slice.rank).collect();
    assert_eq!((timeline.named("aten::tanh").len() as u64, traced), (2 * 2 * MICROBATCHES, [0, 2].into()));
    let report = job.report();
    let row = |name| report.rows("dimensions").iter().find(|row| row["dimension"] == name).unwrap();
    assert!(row("dp")["operations"] == 2 * STEPS && row("dp")["exposed_us"].as_f64() > Some(0.0), "{}", row("dp"));
    assert_eq!(row("pp")["operations"], STEPS * MICROBATCHES * 3 * 2);
    report.assert_says("gemm", "M=16 N=256 K=64");
    assert!(job.files().iter().all(|file| file.metadata().unwrap().permissions().mode() & 0o777 == 0o600));
}

#[test]
fn two_hosts_whose_clocks_are_5_ms_apart_have_the_same_order() {
    let (job, ahead) = (Job::new(), program("ahead.c", Backend::Host));
    launch(&job, 4, "megatron_job.py 2 2 1", |rank, command| {
        let host = format!("node{}", rank / 2);
        command
            .args([CCLSCOPE, "run", "--megatron", "-o", &format!("capture/{host}"), "--"])
            .env("CCLSCOPE_HOST", host);
        command.envs((rank >= 2).then_some(("LD_PRELOAD", &ahead)));
    });
    let timeline = job.timeline();
    assert!(timeline.ranks[&1].contains("node0") && timeline.ranks[&2].contains("node1"));
    assert!(!timeline.has_note("clocks are left alone"), "{}", timeline.metadata);
    assert_one_forward_one_backward(&timeline);
}

#[test]
fn deepspeeds_pipeline_engine_has_the_same_names() {
    let job = Job::new();
    launch(&job, 2, "deepspeed_job.py", profiled(&["--hooks"]));
    let timeline = job.timeline();
    timeline.assert_whole();
    assert_eq!([0, 1].map(|rank| passes(&timeline, rank, 2)), ["F0 F1 B0 F2 B1 F3 B2 B3", "F0 B0 F1 B1 F2 B2 F3 B3"]);
    for name in ["forward-send", "forward-recv", "backward-send", "backward-recv"] {
        assert_eq!(timeline.named(name).len() as u64, 3 * MICROBATCHES, "{name}");
    }
    assert!(timeline.ranks[&1].contains("tp 0 pp 1 dp 0") && timeline.named("optimizer").len() == 6);
    assert_eq!(job.report().column("stages", "ranks"), json!([[0], [1]]));
}

#[test]
fn fsdp_has_its_passes_its_first_step_and_its_meshs_name() {
    let job = Job::new();
    launch(&job, 2, "sharded_job.py", profiled(&["--hooks"]));
    let timeline = job.timeline();
    timeline.assert_whole();
    for rank in 0..2 {
        let spans = timeline.of_rank(rank, "user").into_iter().map(|slice| json!([slice.args["step"], slice.name]));
        let names = ["forward-compute", "backward-compute", "optimizer"];
        let expected = (0..4).flat_map(|step| names.map(|name| json!([step, name])));
        assert_eq!(Vec::from_iter(spans), Vec::from_iter(expected));
    }
    let gathers = timeline.of("collective").into_iter().filter(|slice| slice.name == "all_gather");
    let gathers: Vec<_> = gathers.filter(|slice| slice.args["within"] == "forward-compute").collect();
    // Each of 2 ranks gathers 2 layers in each of 4 steps.
    assert_eq!(gathers.len(), 2 * 2 * 4);
    assert!(gathers.iter().all(|slice| slice.lane.contains(" dp_shard")), "{gathers:?}");
}

#[test]
fn an_unknown_megatron_loses_only_the_hooks_that_do_not_fit() {
    let job = Job::new();
    let core = job.path("megatron/core");
    std::fs::create_dir_all(core.join("pipeline_parallel")).unwrap();
    std::fs::write(core.join("__init__.py"), "").unwrap();
    let schedules = "def forward_step(network): return 6\ndef backward_step(output_tensor): return 7\n";
    std::fs::write(core.join("pipeline_parallel/schedules.py"), schedules).unwrap();
    let script = "from megatron.core.pipeline_parallel.schedules import *\nimport cclscope\ncclscope.hook()\n\
                  print(forward_step(1) * backward_step(2))";
    assert_eq!(succeed(job.python().args(["python", "-c", script])).stdout, "42\n");
    let timeline = job.timeline();
    assert_eq!(Vec::from_iter(timeline.slices.iter().map(|slice| &slice.name[..])), ["backward-compute"]);
    for words in
        ["no forward-backward spans", "hook for forward-compute doesn't fit", "optimizer.optimizer are left out"]
    {
        timeline.assert_warns(words);
    }
}

/// Slurm's two commands are stood in for, and both nodes are this machine.
#[test]
fn the_batch_script_profiles_torchrun_on_two_nodes() {
    let job = Job::new();
    let srun = "case $1 in --*) shift 3; exec \"$@\";; esac\n\
                for node in 0 1; do SLURM_NODEID=$node CCLSCOPE_HOST=node$node \"$@\" & done; wait";
    for (name, text) in [("srun", srun), ("scontrol", "echo 127.0.0.1")] {
        std::fs::write(job.path(name), format!("#!/bin/sh\n{text}\n")).unwrap();
        std::fs::set_permissions(job.path(name), std::fs::Permissions::from_mode(0o755)).unwrap();
    }
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut batch = job.python();
    batch.args(["bash", "-c", "PATH=$PWD:$PATH exec bash \"$@\"", "-"]);
    batch.args([repository("samples/megatron.sbatch"), repository("samples/pipeline.py")]);
    batch.envs([("SLURM_JOB_ID", "7"), ("SLURM_NNODES", "2"), ("SLURM_JOB_NODELIST", "node[0-1]")]);
    succeed(batch.env("SCRATCH", job.path("")).env("PORT", port.to_string()).env_remove("PYTHONPATH"));
    assert!(job.path("capture-7.html").exists());
    std::fs::rename(job.path("capture-7"), job.capture()).unwrap();
    let timeline = job.timeline();
    assert!(timeline.ranks[&1].contains("node1") && !timeline.named("aten::addmm").is_empty());
    assert_eq!(passes(&timeline, 1, 5), "F0 F1 F2 F3 B0 B1 B2 B3");
    assert_each_send_has_its_arrow(&timeline, 8 * MICROBATCHES * 2);
    timeline.assert_same_in(&job.path("capture-7.pftrace"));
}

/// Runs a script of one process under `cclscope run`, with PyTorch's CUDA build. Returns what it wrote to stderr.
fn on_virtual_gpu(job: &Job, option: &str, script: &str, case: &str) -> String {
    let mut command = job.torch(None);
    command.args([CCLSCOPE, "run", "-o", "capture", option, "--", "python"]);
    succeed(command.arg(repository("tests/programs").join(script)).arg(case)).stderr
}

/// The steps in which the host had a span of this name.
fn steps_with(timeline: &Timeline, name: &str) -> Vec<u64> {
    let on_host = timeline.named(name).into_iter().filter(|slice| !slice.lane.starts_with("GPU"));
    on_host.map(|slice| slice.number("step")).collect()
}

#[test]
fn megatrons_steps_go_on_when_it_replays_them_as_graphs() {
    let job = Job::new();
    let said = on_virtual_gpu(&job, "--hooks", "megatron_schedules.py", "graph");
    let timeline = job.timeline();
    assert_eq!(steps_with(&timeline, "forward-backward"), [0, 1, 2, 3, 4]);
    assert_eq!(steps_with(&timeline, "optimizer"), [0, 1, 2, 3, 4]);
    assert_eq!(steps_with(&timeline, "evaluation"), [4]);
    // Step 0 warms up, and step 1 captures.
    assert_eq!(steps_with(&timeline, "backward-compute"), [0, 0, 1, 1]);
    let warning = "lack the spans that its capture had: backward-compute, forward-compute";
    assert_eq!(said.matches(warning).count(), 1, "{said}");
    timeline.assert_warns(warning);
}

#[test]
fn megatrons_combined_passes_have_a_span_and_no_stage_times() {
    let job = Job::new();
    let said = on_virtual_gpu(&job, "--hooks", "megatron_schedules.py", "combined");
    let timeline = job.timeline();
    let passes = timeline.named("forward-backward-compute").into_iter();
    let in_step = passes.filter(|slice| slice.args["step"] == 3 && !slice.lane.starts_with("GPU"));
    let microbatches =
        |slice: &Slice| json!([slice.args["tags"]["microbatch"], slice.args["tags"]["backward_microbatch"]]);
    assert_eq!(json!(Vec::from_iter(in_step.map(microbatches))), json!([[0, null], [1, 0], [null, 1]]));
    assert_eq!(said.matches("the stages' times and bubbles are unknown").count(), 1, "{said}");
    let report = job.report();
    assert_eq!((report.rows("steps").len(), report.rows("stages").len()), (5, 0));
}

#[test]
fn each_replay_of_a_graph_with_the_optimizer_in_it_ends_a_step() {
    let job = Job::new();
    on_virtual_gpu(&job, "--hooks", "gpu_steps.py", "graph");
    let report = job.report();
    // The steps that the replays end. Another may follow, for the job's last moments.
    assert_eq!(report.numbers("steps", "step")[..4], [1.0, 2.0, 3.0, 4.0]);
    report.assert_says("warnings", "lack the spans that its capture had: backward-compute, optimizer");
}

#[test]
fn a_step_takes_the_gpus_time_when_the_host_runs_ahead() {
    let job = Job::new();
    on_virtual_gpu(&job, "--hooks", "gpu_steps.py", "ahead");
    let report = job.report();
    // Each step keeps the GPU busy for 200 ms. Half of that allows for late polls, and is far above the host's time.
    let mut middle_steps = report.numbers("steps", "mean_us")[..4].to_vec();
    middle_steps.sort_by(f64::total_cmp);
    assert!(middle_steps[1] >= 100_000.0, "{}", report["steps"]);
}

/// The virtual GPU has no CUPTI.
#[test]
fn a_gpu_job_whose_trace_has_no_kernels_has_no_compute_time() {
    let job = Job::new();
    on_virtual_gpu(&job, "--compute-steps=2", "gpu_steps.py", "eager");
    assert!(!job.timeline().named("aten::addmm").is_empty());
    let trace = job.files().into_iter().find(|file| file.extension().is_some_and(|extension| extension == "json"));
    for report in [job.report(), Report::of(&trace.unwrap(), &[])] {
        report.assert_says("warnings", "the trace has no kernels, so its compute time is unknown");
        assert!(report.rows("gpu_timeline").is_empty() && report.rows("gemm").is_empty(), "{report:?}");
    }
}
