//! The binary alone, as `cargo install` leaves it, and the runtime on other systems.

use crate::harness::{Backend, CCLSCOPE, Job, built, cclscope, repository, run, succeed, tool};
use std::collections::BTreeSet;
use std::fs;
use std::process::{Command, Stdio};

fn installed() -> Job {
    let job = Job::new();
    fs::create_dir(job.path("bin")).unwrap();
    // By another process, so that no child of ours has it open for writing when it is run.
    succeed(Command::new("cp").arg(CCLSCOPE).arg(job.path("bin")));
    job
}

fn shell(job: &Job, script: &str) -> Command {
    let mut command = job.command(Backend::Host, None);
    command.args(["bash", "-euc", &format!("PATH=$PWD/bin:$PATH\n{script}")]);
    command.env_remove("CCLSCOPE_DIR").env_remove("CCLSCOPE_LIB").env("XDG_CACHE_HOME", job.path("cache"));
    command
}

/// The functions other than NCCL's that the runtime stands in for.
const STOOD_IN_FOR: [&str; 6] = [
    "_exit",
    "dlsym",
    "hipStreamBeginCapture",
    "hipStreamBeginCaptureToGraph",
    "hipStreamBeginCapture_spt",
    "hipStreamDestroy",
];

#[test]
fn the_binary_brings_the_runtime_the_headers_and_the_python_package() {
    let job = installed();
    let source = "#include <cclscope.h>\nint main() { CCLSCOPE_HOST_SPAN(\"from C++\"); }";
    fs::write(job.path("own.cc"), source).unwrap();
    let script = "cclscope demo -o demo
        c++ own.cc $(cclscope paths --cflags) -o own
        LD_PRELOAD=$(cclscope paths --lib) CCLSCOPE_DIR=capture ./own
        cclscope run --hooks -o capture -- python3 -c 'import cclscope; cclscope.span(\"from Python\")(print)()'";
    assert!(succeed(&mut shell(&job, script)).stdout.contains("every element right"));
    let names = ["1", "2"].map(|attempt| job.timeline_with(&["--attempt", attempt]).slices[0].name.clone());
    assert_eq!(names, ["from C++", "from Python"]);
    assert!(job.path("demo/report.html").exists() && !job.path("cache").exists());
}

#[test]
fn the_interpreter_of_a_virtual_environment_is_not_taken_for_the_python_package() {
    let job = installed();
    let script = "ln -s \"$(type -P python3)\" bin/python
        PYTHONPATH=$(cclscope paths --python) python3 -c 'import cclscope; print(cclscope.__file__)'";
    assert!(succeed(&mut shell(&job, script)).stdout.contains("/lib/cclscope/"));
}

#[test]
fn a_thousand_ranks_that_start_at_once_get_one_whole_library() {
    let job = installed();
    // Each waits for the pipe to close.
    let script =
        "for _ in $(seq 1000); do (read -r _ <&3 || true; cksum \"$(cclscope paths --lib)\") & done; echo >&2; wait";
    let mut ranks = shell(&job, &format!("exec 3<&0\n{script}"));
    let mut ranks = ranks.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    std::io::Read::read_exact(ranks.stderr.as_mut().unwrap(), &mut [0]).unwrap();
    let output = ranks.wait_with_output().unwrap();
    let lines = Vec::from_iter(str::from_utf8(&output.stdout).unwrap().lines());
    assert_eq!((lines.len(), BTreeSet::from_iter(&lines).len(), &output.stderr[..]), (1000, 1, &[][..]));
    assert_eq!(fs::read_dir(job.path("lib/cclscope")).unwrap().count(), 1);
}

#[test]
fn an_install_that_cannot_be_written_to_falls_back_to_the_cache_and_says_so() {
    let job = installed();
    fs::write(job.path("lib"), "no folder").unwrap();
    let ran = succeed(&mut shell(&job, "cclscope paths --lib"));
    assert!(ran.stdout.starts_with(job.path("cache").to_str().unwrap()) && ran.stderr.contains("all nodes must see"));
}

#[test]
fn the_runtime_needs_no_gpu_library_and_exports_only_its_own_symbols() {
    let lines =
        |tool: &str, flags: &[&str]| succeed(Command::new(tool).args(flags).arg(built("libcclscope.so"))).stdout;
    for line in lines("objdump", &["-p"]).lines().filter_map(|line| line.trim().strip_prefix("NEEDED")) {
        let usual = ["libc.so", "libdl.so", "libpthread.so", "libm.so", "libgcc_s.so", "ld-linux"];
        assert!(usual.iter().any(|name| line.trim().starts_with(name)), "{line}");
    }
    let symbols = lines("nm", &["-D", "--defined-only", "--format=just-symbols"]);
    let is_foreign = |name: &&str| !name.starts_with("nccl") && !name.starts_with("cclscope_");
    assert_eq!(Vec::from_iter(symbols.lines().filter(is_foreign)), STOOD_IN_FOR);
}

#[test]
fn the_wheels_check_passes_the_runtime_and_names_what_another_file_needs() {
    let check = || Command::new(repository("build/check-portable"));
    succeed(check().arg(built("libcclscope.so")));

    let job = Job::new();
    // glibc has `gettid` from 2.30.
    fs::write(job.path("new.c"), "int gettid(void); int main(void) { return gettid(); }").unwrap();
    let flags = ["new.c", "-o", "new", "-Wl,-rpath,/opt/mine,--no-as-needed", "-lstdc++"];
    succeed(Command::new("cc").args(flags).current_dir(job.path("")));
    let ran = run(check().args(["new", "new.c"]).current_dir(job.path("")));
    assert_eq!(ran.code, Some(1));
    for words in ["new needs libstdc++.so.6", "newer than GLIBC_2.28", "libraries in /opt/mine", "new.c can't be read"]
    {
        assert!(ran.stderr.contains(words), "{words}: {}", ran.stderr);
    }
}

#[test]
fn a_wheel_for_another_cpu_is_refused() {
    let ran = run(Command::new(repository("build/wheel")).arg("riscv64"));
    assert_eq!((ran.code, &ran.stderr[..]), (Some(2), "usage: build/wheel [x86_64|aarch64]\n"));
}

#[test]
fn the_runtime_records_on_the_glibc_of_rhel_8() {
    let (job, root) = (Job::new(), tool("glibc/x86_64-conda-linux-gnu/sysroot"));
    let source = "#include <dlfcn.h>\n#include <stdio.h>\n#include <gnu/libc-version.h>\n#include <cclscope/abi.h>\n\
        int main(void) { const cclscope_api* (*get)(uint32_t) = dlsym(RTLD_DEFAULT, \"cclscope_get_api\");\n\
        get(1)->name(7, \"old\"); get(1)->host_mark(7); puts(gnu_get_libc_version()); }";
    fs::write(job.path("old.c"), source).unwrap();
    let (libraries, mut cc) = (root.join("lib64"), Command::new("cc"));
    cc.args(["old.c", "-D_GNU_SOURCE", "-ldl", "-o", "old", "-I"])
        .arg(repository("kernels"))
        .arg("--sysroot")
        .arg(&root);
    cc.arg("-B")
        .arg(root.join("usr/lib64"))
        .arg(format!("-Wl,--dynamic-linker={}/ld-linux-x86-64.so.2", libraries.display()));
    succeed(cc.current_dir(job.path("")));
    let mut old = job.command(Backend::Host, None);
    old.arg("env").arg(format!("LD_LIBRARY_PATH={}:{}", libraries.display(), tool("glibc/lib").display()));
    let ran =
        succeed(old.arg(format!("LD_PRELOAD={}", built("libcclscope.so").display())).args(["LD_BIND_NOW=1", "./old"]));
    assert_eq!((&ran.stdout[..], &ran.stderr[..], job.timeline().named("old").len()), ("2.28\n", "", 1));
}

#[test]
fn every_command_has_an_example_and_is_completed() {
    assert_eq!(succeed(&mut cclscope(["--version"])).stdout, concat!("cclscope ", env!("CARGO_PKG_VERSION"), "\n"));
    let help = succeed(&mut cclscope(["--help"])).stdout;
    let listed = help.split("Commands:\n").nth(1).unwrap().lines().map_while(|line| line.split_whitespace().next());
    for command in listed.filter(|&command| command != "help") {
        assert!(succeed(&mut cclscope([command, "--help"])).stdout.contains("Example"), "{command}");
    }
    let script = "source <(cclscope completions bash); COMP_WORDS=(cclscope report --hang); COMP_CWORD=2
        _cclscope cclscope --hang report; echo ${COMPREPLY[@]}";
    assert_eq!(succeed(&mut shell(&installed(), script)).stdout, "--hang-timeout\n");
}

#[test]
fn a_capture_holds_only_the_listed_variables_and_is_shared_only_on_request() {
    use std::os::unix::fs::PermissionsExt;
    let job = Job::new();
    let mut command = job.probes(Backend::Host, "many-calls 2");
    command.env("CCLSCOPE_FILE_MODE", "640");
    succeed(
        command
            .envs(["HF_TOKEN", "NCCL_SECRET", "SLURM_JOB_NAME"].map(|name| (name, "private")))
            .env("SLURM_JOB_ID", "4711"),
    );
    let file = &job.files()[0];
    let text = String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned();
    assert!(!text.contains("private") && text.contains("4711"));
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o640);
}
