//! The bundle's files, and what the machine has to run them with.

use crate::process;
use anyhow::{Context, Result};
use serde_json::Value;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

/// The job's variables that would change what a step measures.
const OVERRIDDEN_VARIABLES: [&str; 3] = ["CUDA_DEVICE_MAX_CONNECTIONS", "NCCL_PROFILER_PLUGIN", "NCCL_DEBUG"];
/// Keep all traffic on this host, and all-gather on the ring.
const NCCL_SETTINGS: [(&str, &str); 4] =
    [("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1"), ("NCCL_RAS_ENABLE", "0"), ("NCCL_PAT_ENABLE", "0")];

#[derive(Default)]
pub struct Machine {
    folder: PathBuf,
    /// Holds the jobs' temporary files.
    scratch: PathBuf,
    /// The back end whose samples find a GPU.
    pub backend: Option<&'static str>,
    /// The version of a PyTorch that finds a GPU.
    pub torch: Option<String>,
    pub jax: Option<String>,
    /// The folder with the NCCL of Python's wheels.
    wheel_nccl: Option<PathBuf>,
    pub device: Option<String>,
    /// As PyTorch counts them.
    pub gpus: Option<u64>,
    /// Why something was not found.
    pub problems: Vec<String>,
}

impl Machine {
    /// The samples and Python each get half of the time, so that neither can hide the other.
    pub fn survey(scratch: PathBuf, limit: Duration) -> Result<Machine> {
        let folder = std::env::current_exe()?.with_file_name("");
        let mut machine = Machine { folder, scratch, ..Machine::default() };
        let start = Instant::now();
        machine.find_backend(start + limit / 2);
        if let Err(error) = machine.ask_python(start + limit) {
            machine.problems.push(format!("{error:#}"));
        }
        Ok(machine)
    }

    fn find_backend(&mut self, deadline: Instant) {
        for backend in ["cuda", "hip"] {
            let mut probe = self.command(self.file(&format!("samples/ring_allreduce-{backend}")));
            match process::run(probe.arg("--probe"), deadline) {
                Ok(_) => {
                    self.backend = Some(backend);
                    self.problems.clear();
                    return;
                }
                Err(error) => self.problems.push(format!("the {backend} samples find no GPU: {error:#}")),
            }
        }
    }

    fn ask_python(&mut self, deadline: Instant) -> Result<()> {
        let printed = process::run(&mut self.python("survey.py"), deadline)?;
        let found: Value = serde_json::from_str(printed.lines().last().context("survey.py printed nothing")?)?;
        let text = |key: &str| found[key].as_str().map(str::to_owned);
        self.torch = text("torch");
        self.jax = text("jax");
        self.device = text("device");
        self.wheel_nccl = text("nccl").map(PathBuf::from);
        self.gpus = found["gpus"].as_u64();
        Ok(())
    }

    pub fn is_emulated(&self) -> bool {
        self.device.as_ref().is_some_and(|name| name.contains("virtual GPU"))
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub fn sample_path(&self, name: &str) -> Option<PathBuf> {
        Some(self.file(&format!("samples/{name}-{}", self.backend?))).filter(|path| path.exists())
    }

    /// A command that doesn't record.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        for (name, _) in std::env::vars_os() {
            let text = name.to_string_lossy();
            if text.starts_with("CCLSCOPE_") || OVERRIDDEN_VARIABLES.contains(&&*text) {
                command.env_remove(name);
            }
        }
        command.envs(NCCL_SETTINGS).env("TMPDIR", &self.scratch);
        command
    }

    /// A sample needs the CUDA runtime that it was built with, which is in the bundle, and some NCCL. Those come
    /// after what the user or the virtual GPU has put on the search path.
    pub fn sample(&self, name: &str) -> Result<Command> {
        let mut command = self.command(self.sample_path(name).with_context(|| format!("the bundle has no {name}"))?);
        let given = std::env::var_os("LD_LIBRARY_PATH").filter(|given| !given.is_empty());
        let folders = given.iter().flat_map(std::env::split_paths).chain([self.file("lib")]);
        command.env("LD_LIBRARY_PATH", std::env::join_paths(folders.chain(self.wheel_nccl.clone()))?);
        Ok(command)
    }

    /// Python keeps its own CUDA libraries, which may be of another major version than the bundle's.
    pub fn bare_python(&self) -> Command {
        let mut command = self.command("python3");
        let mut search = self.file("python").into_os_string();
        if let Some(given) = std::env::var_os("PYTHONPATH").filter(|given| !given.is_empty()) {
            search.push(":");
            search.push(given);
        }
        command.env("PYTHONPATH", search);
        command
    }

    pub fn python(&self, script: &str) -> Command {
        let mut command = self.bare_python();
        command.arg(self.file("jobs").join(script));
        command
    }

    pub fn describe(&self) -> String {
        let shown = |found: Option<&str>| found.unwrap_or("none").to_owned();
        let nccl = self.wheel_nccl.as_ref().map(|folder| folder.to_string_lossy());
        format!(
            "GPU: {}; samples: {}; PyTorch with a GPU: {}; JAX: {}; NCCL of a wheel: {}",
            self.device.as_deref().unwrap_or("unknown"),
            shown(self.backend),
            shown(self.torch.as_deref()),
            shown(self.jax.as_deref()),
            shown(nccl.as_deref())
        )
    }
}
