//! The Python package's spans, and the operators in PyTorch's traces.

use crate::harness::{Job, built, repository, succeed};
use crate::made_up::{MS, MadeUp};
use crate::report::Report;
use crate::timeline::Timeline;
use serde_json::{Value, json};
use std::process::Command;

const SPANS: &str = "
import sys, cclscope
@cclscope.span('outer', layer=2.5)
def work():
    with cclscope.span('inner \"</script>', stream=False, thing=[], odd=float('nan')):
        raise KeyError(7)
cclscope.step(40)
try:
    work()
except KeyError as error:
    print(error, 'torch' in sys.modules, len(__import__('os').listdir('/proc/self/task')) > 1)
";

#[test]
fn spans_need_no_init_and_let_errors_through() {
    let job = Job::new();
    assert_eq!(succeed(job.python().args(["python", "-c", SPANS]).env_remove("CCLSCOPE_LIB")).stdout, "7 False True\n");
    let timeline = job.timeline();
    timeline.assert_whole();
    let [outer, inner] = timeline.of("user")[..] else { panic!("{:?}", timeline.slices) };
    assert!(outer.covers(inner) && inner.name == "inner \"</script>" && timeline.named("step 40").len() == 1);
    assert_eq!(outer.args, json!({"step": 40, "tags": {"layer": 2.5}}));
    assert_eq!(inner.args["tags"], json!({"thing": "<list>", "odd": "nan"}));
}

#[test]
fn without_a_folder_or_a_runtime_spans_do_nothing() {
    let job = Job::new();
    let idle = succeed(job.python().args(["python", "-c", SPANS]).env_remove("CCLSCOPE_DIR"));
    assert_eq!((&idle.stdout[..], &idle.stderr[..]), ("7 False False\n", ""));
    let lost = succeed(job.python().args(["python", "-c", SPANS]).env("CCLSCOPE_LIB", "/no/such.so"));
    assert!(lost.stdout == idle.stdout && lost.stderr.contains("/no/such.so") && !job.capture().exists());
}

#[test]
fn real_nccls_collectives_belong_to_the_spans_that_they_were_issued_in() {
    let job = Job::new();
    let mut command = job.preloaded(None);
    command.arg("python3").arg(repository("tests/programs/spans.py"));
    let timeline =
        job.whole_timeline(command.env("PYTHONPATH", repository("python")).env("PYTHONDONTWRITEBYTECODE", "1"));
    let step =
        [json!([400, "forward-compute"]), json!([800, "forward-compute/inner"]), json!([1200, "backward-compute"])];
    for rank in 0..2 {
        for category in ["call", "collective"] {
            let found = timeline
                .of_rank(rank, category)
                .into_iter()
                .map(|slice| json!([slice.args["bytes"], slice.args["within"]]));
            let expected = [json!([200, null])].into_iter().chain(step.iter().cycle().take(9).cloned());
            assert_eq!(Value::from_iter(found), Value::from_iter(expected));
        }
        let own = timeline.named("forward-compute").into_iter().filter(|slice| slice.rank == rank);
        let (on_stream, on_host): (Vec<_>, Vec<_>) = own.partition(|slice| slice.lane.starts_with("GPU stream"));
        assert_eq!((on_stream.len(), on_host.len()), (3, 3));
        for (span, kernels) in on_stream.iter().zip(timeline.of_rank(rank, "collective")[1..].chunks(3)) {
            assert!(
                span.nanos() >= 49 * MS
                    && span.covers(kernels[0])
                    && span.covers(kernels[1])
                    && !span.covers(kernels[2])
            );
            assert_eq!(span.args["tags"]["note"], "\"<\0");
        }
    }
    assert_eq!(timeline.named("early").len(), 2);
    let report = job.report();
    let row = report.rows("spans").iter().find(|row| row["name"] == "inner").unwrap();
    assert_eq!(json!([row["count"], row["operations"], row["bytes"]]), json!([6, 6, 4800]));
}

#[test]
fn a_blocking_collective_inside_forward_compute_is_exposed() {
    let (job, mut made_up) = (Job::new(), MadeUp::new(2, 2, 1));
    made_up.all_reduce("1", &[0, 1], 1);
    made_up.all_reduce("2", &[0, 1], 1);
    for rank in 0..2 {
        let mut trace = made_up.trace(rank, &|_, time| time);
        let events = trace["traceEvents"].as_array_mut().unwrap();
        for (event, (group, ts, dur)) in events.iter_mut().zip([("TENSOR_MODEL", 1000, 300), ("DATA", 1800, 800)]) {
            event["args"]["Process Group Description"] = json!(format!("{group}_PARALLEL_GROUP"));
            (event["ts"], event["dur"], event["tid"]) = (json!(ts), json!(dur), json!(20));
        }
        let others = [
            ("gpu_user_annotation", "forward-compute", 0, 2300),
            ("kernel", "gemm", 0, 1000),
            ("kernel", "gemm", 1300, 1000),
        ];
        events.extend(others.map(|(cat, name, ts, dur)| json!({"ph": "X", "cat": cat, "name": name, "pid": 0, "tid": 7, "ts": ts, "dur": dur})));
        job.put(&format!("{rank}.json"), trace.to_string());
    }
    let report = job.report();
    let columns = ["dimension", "exposed_us", "hidden_us"].map(|column| report.column("dimensions", column));
    assert_eq!(json!(columns), json!([["dp", "tp"], [300.0, 300.0], [500.0, 0.0]]));
    assert_eq!(report.column("ranks", "exposed_comm_us"), json!([600.0, 600.0]));
}

#[test]
fn our_own_kernels_are_not_compute() {
    let job = Job::new();
    let kernel = |name: &str, ts: u64, correlation: u64| json!({"ph": "X", "cat": "kernel", "name": name, "pid": 0, "tid": 7, "ts": ts, "dur": 100, "args": {"correlation": correlation}});
    let mut events =
        vec![json!({"ph": "X", "cat": "cpu_op", "name": "aten::mm", "pid": 1, "tid": 1, "ts": 0, "dur": 50})];
    for (index, name) in (0..).zip(["cclscope_stamp", "gemm", "cclscope_clock"]) {
        events.push(kernel(name, 100 + 200 * index, index + 1));
        events.push(json!({"ph": "X", "cat": "cuda_driver", "name": "cuLaunchKernel", "pid": 1, "tid": 1,
                           "ts": 10 * index + 1, "dur": 5, "args": {"correlation": index + 1}}));
    }
    job.put("rank0.json", json!({"traceEvents": events}).to_string());
    let report = job.report();
    assert_eq!(report.rows("gpu_timeline")[0]["type"], "computation");
    assert_eq!(report.numbers("gpu_timeline", "time_us")[0], 100.0);
    assert_eq!(report.numbers("launchers", "total_us"), [100.0]);
}

/// The names of the spans in order of their start, each with its depth as dots.
fn outline(timeline: &Timeline) -> String {
    let spans = timeline.of("user");
    let mut words = Vec::new();
    for (index, span) in spans.iter().enumerate() {
        let depth = spans[..index].iter().filter(|outer| outer.end > span.start).count();
        words.push(format!("{}{}", ".".repeat(depth), span.name));
    }
    words.join(" ")
}

#[test]
fn coroutines_and_generators_keep_their_kind_and_have_a_span_while_they_run() {
    let cases = [
        // The span inside a task is suspended with it.
        ("tasks", "first .inner second first .inner second"),
        ("cancelled", "first first"),
        ("generator", "items consumer items items"),
        ("async_generator", "items items consumer items items"),
        // The one that began later goes on after the earlier one's end.
        ("out_of_order", "first .second second .after"),
    ];
    for (case, expected) in cases {
        let job = Job::new();
        let mut command = job.python();
        command.args(["python", "-W", "error"]).arg(repository("tests/programs/resumed_spans.py")).arg(case);
        assert_eq!(outline(&job.whole_timeline(&mut command)), expected, "{case}");
        // The program's own assertions also hold for functions that are not wrapped.
        succeed(command.env_remove("CCLSCOPE_DIR"));
    }
}

fn check_spans_under_compile(python: impl Fn(&Job) -> Command) {
    let job = Job::new();
    let mut command = python(&job);
    command.arg(repository("tests/programs/compiled_spans.py"));
    let recorded = succeed(&mut command);
    assert_eq!(recorded.stderr.matches("torch.compile traces are not recorded").count(), 1, "{}", recorded.stderr);
    let timeline = job.timeline();
    let counts = ["around", "between graphs", "inside"].map(|name| timeline.named(name).len());
    assert_eq!(counts, [66, 3, 0]);
    assert_eq!(succeed(command.env_remove("CCLSCOPE_DIR")).stdout, recorded.stdout);
}

fn check_hooks_under_compile(python: impl Fn(&Job) -> Command) {
    let job = Job::new();
    let mut command = python(&job);
    command.arg(repository("tests/programs/compiled_job.py"));
    let plain = succeed(&mut command);
    let hooked = succeed(command.env("PYTHONPATH", repository("python/cclscope/_autoload")));
    assert_eq!(hooked.stdout, plain.stdout);
    assert_eq!(hooked.stdout.matches("losses").count(), 7);
    assert!(!hooked.stderr.contains("cclscope"), "{}", hooked.stderr);
    // Six of the cases train, for three steps each.
    let timeline = job.timeline();
    let counts = ["forward-compute", "backward-compute", "optimizer"].map(|name| timeline.named(name).len());
    assert_eq!((counts, timeline.named("step 17").len()), ([18; 3], 1), "{}", hooked.stderr);
}

fn cpu_python(job: &Job) -> Command {
    let mut command = job.python();
    command.arg("python");
    command
}

/// The CUDA build is also another release of PyTorch.
fn cuda_python(job: &Job) -> Command {
    let mut command = job.torch(None);
    command.arg("python").env("CCLSCOPE_DIR", job.capture()).env("CCLSCOPE_LIB", built("libcclscope.so"));
    command
}

#[test]
fn spans_change_nothing_that_torch_compile_makes() {
    check_spans_under_compile(cpu_python);
    check_spans_under_compile(cuda_python);
}

#[test]
fn hooks_change_nothing_that_torch_compile_makes() {
    check_hooks_under_compile(cpu_python);
    check_hooks_under_compile(cuda_python);
}

#[test]
fn all_spans_of_children_that_leave_without_their_exit_handlers_are_kept() {
    let ways = ["process", "forkserver", "pool", "executor", "loader", "exit"];
    for launcher in [&[][..], &["cclscope", "run", "-o", "capture", "--"]] {
        let job = Job::new();
        let mut command = job.python();
        succeed(command.args(launcher).arg("python").arg(repository("tests/programs/children.py")).args(ways));
        let timeline = job.timeline();
        assert_eq!(ways.map(|way| timeline.named(way).len()), [200; 6], "{launcher:?}");
        assert_eq!(timeline.lost(), 0);
    }
}

#[track_caller]
fn flops(report: &Report, table: &str, operator: &str, shape: &str) -> f64 {
    let is_it = |row: &&Value| row["operator"] == operator && row["shape"] == shape;
    let row =
        report.rows(table).iter().find(is_it).unwrap_or_else(|| panic!("{operator} {shape}: {:#}", report[table]));
    assert!(row["tflops"].as_f64() > Some(0.0) && row["tbps"].as_f64() > Some(0.0));
    row["flops"].as_f64().unwrap()
}

#[test]
fn flops_agree_with_pytorchs_counter() {
    let job = Job::new();
    let printed = succeed(job.python().arg("python").arg(repository("tests/programs/operators.py"))).stdout;
    let (counted, report): (Value, _) = (serde_json::from_str(&printed).unwrap(), job.report());
    let counted = |key: &str| counted[key].as_f64().unwrap();
    let products = report.rows("gemm").iter().filter(|row| row["operator"].as_str().unwrap().starts_with("aten::"));
    let sum: f64 = products.map(|row| row["flops"].as_f64().unwrap() * row["calls"].as_f64().unwrap()).sum();
    assert_eq!(sum, counted("products"));

    let attention = |operator, shape| flops(&report, "attention", operator, shape);
    let (plain, cpu) =
        ("B=2 Hq=4 Hkv=4 Nq=24 Nkv=24 dqk=16 dv=16", "aten::_scaled_dot_product_flash_attention_for_cpu");
    assert_eq!(attention(cpu, plain), counted("forward"));
    assert_eq!(flops(&report, "attention", &format!("{cpu}_backward"), plain), counted("backward"));
    // The counter leaves out the sums of the gradients over each group of heads, and knows no mask.
    let (grouped, sums) = ("B=2 Hq=8 Hkv=2 Nq=48 Nkv=48 dqk=16 dv=32", 2.0 * 48.0 * 48.0 * 3.0);
    assert_eq!(attention("FusedAttnFunc", grouped), counted("grouped"));
    assert_eq!(attention("FusedAttnFuncBackward", grouped), counted("grouped backward") + sums);
    let causal = "B=2 Hq=8 Hkv=2 Nq=64 Nkv=64 dqk=16 dv=32 causal";
    assert_eq!(attention("FusedAttnFunc", causal), counted("grouped") * 16.0 / 9.0 / 2.0);
    assert_eq!(
        attention("FusedAttnFuncBackward", causal),
        (counted("grouped backward") * 16.0 / 9.0 + sums * 4.0 / 3.0) / 2.0
    );
    // With no hook in it, the mask is unknown.
    assert_eq!(
        attention("FusedAttnFunc", "B=2 Hq=4 Hkv=4 Nq=40 Nkv=40 dqk=16 dv=16 causal"),
        2.0 * 2.0 * 4.0 * 1600.0 * 16.0
    );
    report.assert_says("attention", "a causal mask");

    for (layer, [m, n, k]) in [("_Linear", [80, 12, 20]), ("_LayerNormLinear", [20, 14, 20]), ("_Linear", [6, 18, 20])]
    {
        let (shape, product) = (format!("M={m} N={n} K={k}"), f64::from(2 * m * n * k));
        assert_eq!(flops(&report, "gemm", layer, &shape), product);
        assert_eq!(flops(&report, "gemm", &format!("{layer}Backward"), &shape), 2.0 * product);
    }
}
