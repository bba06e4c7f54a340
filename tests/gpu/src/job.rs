//! Runs the bundle's samples, and reads their timelines.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

/// A hung collective must not use up a borrowed machine.
const TIME_LIMIT_SECONDS: &str = "120";

pub struct Bundle {
    folder: PathBuf,
    backend: &'static str,
}

/// Returns what it printed.
pub fn run(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("can't run {command:?}"))?;
    ensure!(output.status.success(), "{command:?}: {}\n{}", output.status, String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

impl Bundle {
    pub fn find() -> Result<Bundle> {
        let folder = std::env::current_exe()?.with_file_name("");
        let bundles = ["cuda", "hip"].map(|backend| Bundle { folder: folder.clone(), backend });
        let finds_gpu =
            |bundle: &Bundle| bundle.sample("ring_allreduce").and_then(|mut sample| run(sample.arg("--probe"))).is_ok();
        bundles.into_iter().find(finds_gpu).with_context(|| format!("no sample in {} finds a GPU", folder.display()))
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    fn path(&self, sample: &str) -> PathBuf {
        self.folder.join(format!("samples/{sample}-{}", self.backend))
    }

    pub fn has_sample(&self, name: &str) -> bool {
        self.path(name).exists()
    }

    pub fn sample(&self, name: &str) -> Result<Command> {
        self.command(self.path(name))
    }

    /// One that doesn't record.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        // The bundle's libraries come last, after the machine's own or the virtual GPU's.
        let known = std::env::var_os("LD_LIBRARY_PATH").filter(|known| !known.is_empty());
        let search =
            std::env::join_paths(known.iter().flat_map(std::env::split_paths).chain([self.folder.join("lib")]))?;
        let mut command = Command::new("timeout");
        command
            .args(["--signal=KILL", TIME_LIMIT_SECONDS])
            .arg(program)
            .env("LD_LIBRARY_PATH", search)
            .env_remove("CCLSCOPE_DIR");
        Ok(command)
    }

    pub fn on_loopback(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        let mut command = self.command(program)?;
        command.envs([
            ("NCCL_SOCKET_IFNAME", "lo"),
            ("NCCL_IB_DISABLE", "1"),
            ("NCCL_RAS_ENABLE", "0"),
            ("NCCL_PAT_ENABLE", "0"),
        ]);
        Ok(command)
    }

    /// Two ranks on this host. With one GPU they share it, and talk over loopback.
    pub fn sweep(&self, library: Option<&Path>) -> Result<Command> {
        let mut command = self.on_loopback(self.path("nccl_sweep"))?;
        command.arg("--ranks=2");
        if let Some(library) = library {
            command.env(
                "LD_PRELOAD",
                library.canonicalize().with_context(|| format!("can't find {}", library.display()))?,
            );
        }
        Ok(command)
    }

    /// What the job printed, and its timeline, from which nothing may be missing.
    pub fn record(&self, mut job: Command) -> Result<(String, Trace)> {
        let folder = tempfile::tempdir()?;
        self.read(
            job.env("CCLSCOPE_DIR", folder.path()).env("CCLSCOPE_LIB", self.file("libcclscope.so")),
            folder.path(),
        )
    }

    /// The same under `cclscope run`.
    pub fn run_under(&self, job: &Command) -> Result<(String, Trace)> {
        let (folder, mut wrapped) = (tempfile::tempdir()?, Command::new(self.file("cclscope")));
        wrapped.args(["run", "-o"]).arg(folder.path()).arg("--").arg(job.get_program()).args(job.get_args());
        self.read(wrapped.envs(job.get_envs().filter_map(|(name, value)| Some((name, value?)))), folder.path())
    }

    fn read(&self, job: &mut Command, capture: &Path) -> Result<(String, Trace)> {
        let (printed, file) = (run(job)?, capture.join("trace.json"));
        run(Command::new(self.file("cclscope")).arg("trace").arg(capture).arg("-o").arg(&file))?;
        let trace: Value = serde_json::from_slice(&std::fs::read(file)?)?;
        ensure!(trace["metadata"]["lost_events"] == 0, "events were lost: {}", trace["metadata"]["warnings"]);
        Ok((printed, Trace(trace)))
    }
}

pub struct Trace(Value);

fn interval(event: &Value) -> Option<(f64, f64)> {
    Some((event["ts"].as_f64()?, event["ts"].as_f64()? + event["dur"].as_f64()?))
}

impl Trace {
    fn with<'a>(&'a self, key: &'a str, value: &'a str) -> impl Iterator<Item = &'a Value> {
        self.0["traceEvents"].as_array().into_iter().flatten().filter(move |event| event[key] == value)
    }

    pub fn named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Value> {
        self.with("name", name)
    }

    /// The starts and ends of a rank's spans of this name on its GPU's streams.
    pub fn on_stream(&self, name: &str, rank: u32) -> Vec<(f64, f64)> {
        let is_stream =
            |lane: &&Value| lane["args"]["name"].as_str().is_some_and(|name| name.starts_with("GPU stream"));
        let lanes =
            Vec::from_iter(self.named("thread_name").filter(is_stream).map(|lane| (&lane["pid"], &lane["tid"])));
        let own =
            self.named(name).filter(|event| event["pid"] == rank && lanes.contains(&(&event["pid"], &event["tid"])));
        own.filter_map(interval).collect()
    }

    pub fn of<'a>(&'a self, category: &'a str) -> impl Iterator<Item = &'a Value> {
        self.with("cat", category)
    }

    pub fn bytes(&self, category: &str) -> u64 {
        self.of(category).filter_map(|event| event["args"]["bytes"].as_u64()).sum()
    }

    /// Starts and ends, in microseconds.
    pub fn times(&self, name: &str) -> Vec<(f64, f64)> {
        self.named(name).filter_map(interval).collect()
    }

    pub fn first_rank(&self) -> &str {
        self.named("process_name").find_map(|event| event["args"]["name"].as_str()).unwrap_or_default()
    }

    pub fn clock_error_us(&self) -> Option<f64> {
        self.0["metadata"]["gpu_clock_errors"][0]["us"].as_f64()
    }
}
