//! Finds what was built, builds the test programs, and runs jobs.

use crate::timeline::Timeline;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::{LazyLock, Mutex};
use tempfile::TempDir;

pub const CCLSCOPE: &str = env!("CARGO_BIN_EXE_cclscope");
/// What a launcher around the tests may have set.
const LAUNCHER_VARIABLES: [&str; 5] = ["RANK", "SLURM_PROCID", "SLURM_JOB_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK"];
/// A command that takes longer has hung. Some tests get a core only when the others leave one idle: see `tests/run`.
const LONGEST_COMMAND_SECONDS: &str = "600";

fn existing(path: PathBuf) -> PathBuf {
    assert!(path.exists(), "{} is missing: tests/run sets up and builds all that the tests need", path.display());
    path
}

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn built(name: &str) -> PathBuf {
    existing(Path::new(CCLSCOPE).with_file_name(name))
}

pub fn tool(path: &str) -> PathBuf {
    existing(std::env::var_os("CCLSCOPE_TEST_TOOLS").map_or_else(|| repository(".tools"), PathBuf::from).join(path))
}

/// The path of a library built by hand. A test that calls this is marked `#[ignore = "needs VARIABLE"]`, and
/// `tests/run` runs it when that variable is set.
pub fn by_hand(variable: &str) -> PathBuf {
    let path = std::env::var_os(variable).filter(|path| !path.is_empty());
    path.unwrap_or_else(|| panic!("{variable} must name a library built by hand: see docs/testing.md")).into()
}

/// The first of the stock releases. A test that calls this is marked `#[ignore = "needs CCLSCOPE_TEST_NCCL_STOCK"]`.
pub fn first_stock_nccl() -> PathBuf {
    std::env::split_paths(&by_hand("CCLSCOPE_TEST_NCCL_STOCK")).next().unwrap()
}

pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn run(command: &mut Command) -> Ran {
    let Output { status, stdout, stderr } = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    Ran { code: status.code(), stdout, stderr }
}

#[track_caller]
pub fn succeed(command: &mut Command) -> Ran {
    let ran = run(command);
    assert_eq!(ran.code, Some(0), "{command:?}\n{}\n{}", ran.stdout, ran.stderr);
    ran
}

pub fn cclscope<S: AsRef<OsStr>>(arguments: impl IntoIterator<Item = S>) -> Command {
    let mut command = Command::new(CCLSCOPE);
    command.args(arguments);
    command
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backend {
    Host,
    /// nvcc's PTX, on the virtual GPU.
    Cuda,
}

/// tests/aarch64 has no nvcc for its CPU.
pub fn backends() -> Vec<Backend> {
    let is_emulated = std::env::var_os("CCLSCOPE_TEST_EMULATED").is_some();
    if is_emulated { vec![Backend::Host] } else { vec![Backend::Host, Backend::Cuda] }
}

/// Builds a file of tests/programs, once for each run of the tests.
pub fn program(source: &str, backend: Backend) -> PathBuf {
    let flags: &[&str] = match (backend, source.rsplit('.').next().unwrap()) {
        (Backend::Host, "c") => &["-x", "c", "-shared", "-fPIC"],
        (Backend::Host, _) => &["-std=c++14", "-Wall", "-Wextra", "-Werror", "-x", "c++"],
        (Backend::Cuda, "cu") => &["-std=c++14", "-arch=compute_80", "-cudart=shared", "-Werror=all-warnings"],
        (Backend::Cuda, _) => return nccl_program(source, &[]),
    };
    build(source, backend, flags)
}

/// One that is linked against the packaged NCCL.
pub fn nccl_program(source: &str, more_flags: &[&str]) -> PathBuf {
    let (include, lib) = (format!("-I{}", tool("nccl/include").display()), format!("-L{}", tool("nccl/lib").display()));
    let flags = ["-cudart=shared", "-lnccl", "-Xlinker", "--allow-shlib-undefined", &include, &lib];
    build(source, Backend::Cuda, &[&flags, more_flags].concat())
}

pub fn build(source: &str, backend: Backend, flags: &[&str]) -> PathBuf {
    static BUILT: LazyLock<Mutex<HashMap<String, PathBuf>>> = LazyLock::new(Mutex::default);
    let file = Path::new(source).file_name().unwrap().to_string_lossy();
    let name = format!("{file}-{:08x}", crc32fast::hash(flags.concat().as_bytes()));
    let build = || {
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(&name);
        let mut command = Command::new(if backend == Backend::Cuda { tool("cuda/bin/nvcc") } else { "c++".into() });
        command.current_dir(repository("")).args(["-O2", "-Ikernels", "-Isamples"]).args(flags);
        // Beside its place first, since another run of the tests may be using the old one.
        let fresh = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap().into_temp_path();
        succeed(command.arg(format!("tests/programs/{source}")).args(["-ldl", "-lpthread", "-o"]).arg(&fresh));
        fresh.persist(&path).unwrap();
        path
    };
    BUILT.lock().unwrap_or_else(|poisoned| poisoned.into_inner()).entry(name.clone()).or_insert_with(build).clone()
}

#[track_caller]
pub fn assert_warnings(ran: &Ran, count: usize, words: &str) {
    let is_it = |line: &str| line.starts_with("cclscope: ") && line.contains(words);
    assert!(ran.stderr.lines().count() == count && ran.stderr.lines().all(is_it), "{}", ran.stderr);
}

/// No file that it writes may grow past `bytes`, as if the disk were full.
pub fn limit_files(command: &mut Command, bytes: u64) -> &mut Command {
    let limit = libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
    let set = move || {
        // SAFETY: the limit is valid.
        if unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &limit) } == 0 {
            Ok(())
        } else {
            Err(std::io::Error::last_os_error())
        }
    };
    // SAFETY: setrlimit may be called between fork and exec.
    unsafe { command.pre_exec(set) }
}

/// Waits until `holds`, or fails.
#[track_caller]
pub fn wait_until(mut holds: impl FnMut() -> bool) {
    for _ in 0..12_000 {
        if holds() {
            return;
        }
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    panic!("it never came to that");
}

/// A folder for a job's capture, and its timeline.
pub struct Job {
    folder: TempDir,
}

impl Job {
    pub fn new() -> Job {
        Job { folder: TempDir::new().unwrap() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn capture(&self) -> PathBuf {
        self.path("capture")
    }

    /// Writes a file beside the capture's.
    pub fn put(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.capture().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }

    pub fn files(&self) -> Vec<PathBuf> {
        let mut files: Vec<_> = std::fs::read_dir(self.capture()).unwrap().map(|entry| entry.unwrap().path()).collect();
        files.sort();
        files
    }

    /// A command that records, and can't hang the tests. Its program and arguments are yet to be added.
    pub fn command(&self, backend: Backend, nccl: Option<&Path>) -> Command {
        match backend {
            Backend::Host => self.limited(),
            Backend::Cuda => self.on_virtual_gpu(&[], nccl),
        }
    }

    /// One on the virtual GPU whose PATH has `cclscope`, and the `python` and `torchrun` of PyTorch's CUDA build. Like
    /// a user's shell, it has no `CCLSCOPE_DIR`: record with `cclscope run -o capture`.
    pub fn torch(&self, nccl: Option<&Path>) -> Command {
        let mut command = self.on_virtual_gpu(&["--torch"], nccl);
        command.env("PATH", format!("{}:{}", built("").display(), std::env::var("PATH").unwrap()));
        command.env("PYTHONPATH", repository("python")).env_remove("CCLSCOPE_DIR").env_remove("CCLSCOPE_LIB");
        // PyTorch's watchdog would write its dumps to the home folder.
        command.env("TORCH_FR_DUMP_TEMP_FILE", self.path("flight_recorder_"));
        command
    }

    fn on_virtual_gpu(&self, options: &[&str], nccl: Option<&Path>) -> Command {
        let mut command = self.limited();
        command.arg(repository("tests/vgpu/run")).args(options);
        if let Some(nccl) = nccl {
            command.arg("--nccl").arg(nccl);
        }
        command.arg("--");
        command
    }

    fn limited(&self) -> Command {
        let mut command = Command::new("timeout");
        command.args(["--signal=KILL", LONGEST_COMMAND_SECONDS]).current_dir(self.folder.path());
        LAUNCHER_VARIABLES.iter().for_each(|name| _ = command.env_remove(name));
        command.env("CCLSCOPE_DIR", self.capture()).env("CCLSCOPE_LIB", built("libcclscope.so"));
        command
    }

    /// One whose PATH has `cclscope` and the Python with PyTorch, and which finds the package in this checkout.
    pub fn python(&self) -> Command {
        let (mut command, path) = (self.command(Backend::Host, None), std::env::var("PATH").unwrap());
        command.env("PATH", format!("{}:{}:{path}", built("").display(), tool("python/bin").display()));
        command.env("PYTHONPATH", repository("python")).env("PYTHONPYCACHEPREFIX", tool("").join("pycache"));
        command.env_remove("PYTHONDONTWRITEBYTECODE").envs([("GLOO_SOCKET_IFNAME", "lo"), ("OMP_NUM_THREADS", "1")]);
        command
    }

    /// A case of tests/programs/probes.cu.
    pub fn probes(&self, backend: Backend, case: &str) -> Command {
        let mut command = self.command(backend, None);
        command.arg(program("probes.cu", backend)).args(case.split(' '));
        command
    }

    /// A command on the virtual GPU whose program, yet to be added, has the runtime preloaded.
    pub fn preloaded(&self, nccl: Option<&Path>) -> Command {
        let mut command = self.command(Backend::Cuda, nccl);
        command.env_remove("CCLSCOPE_LIB").arg("env").arg(format!("LD_PRELOAD={}", built("libcclscope.so").display()));
        command
    }

    /// A case of tests/programs/nccl_cases.cc, likewise.
    pub fn preloaded_case(&self, nccl: Option<&Path>, case: &str, ranks: u64) -> Command {
        let mut command = self.preloaded(nccl);
        command.arg(program("nccl_cases.cc", Backend::Cuda)).args([case, &ranks.to_string()]);
        command
    }

    /// Of a job that prints no warning and loses nothing.
    #[track_caller]
    pub fn whole_timeline(&self, command: &mut Command) -> Timeline {
        assert_eq!(succeed(command).stderr, "");
        let timeline = self.timeline();
        timeline.assert_whole();
        timeline
    }

    pub fn trace_command(&self) -> Command {
        cclscope([Path::new("trace"), &self.capture(), Path::new("-o"), &self.path("trace.json")])
    }

    #[track_caller]
    pub fn timeline(&self) -> Timeline {
        self.timeline_with(&[])
    }

    #[track_caller]
    pub fn timeline_with(&self, options: &[&str]) -> Timeline {
        let ran = succeed(self.trace_command().args(options));
        let timeline = Timeline::read(&self.path("trace.json"));
        assert_eq!(
            ran.stderr.lines().filter(|line| line.starts_with("cclscope: warning: ")).count(),
            timeline.warnings.len()
        );
        timeline
    }
}
