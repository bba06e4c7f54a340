//! Who this process is. These are all the variables whose values go into a capture.

use crate::os;
use crate::settings::Settings;
use cclscope_capture::Process;

/// The innermost launcher comes first: torchrun or mpirun may run inside one Slurm task.
const RANK_VARIABLES: [&str; 6] =
    ["RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"];

/// These are equal on all hosts, and tell one attempt from the next. torchrun's restart count is not among them:
/// each host keeps its own.
const ATTEMPT_VARIABLES: [&str; 3] = ["CCLSCOPE_ATTEMPT", "SLURM_JOB_ID", "SLURM_RESTART_COUNT"];

pub fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()).filter(|value| !value.is_empty())
}

pub fn process(settings: &Settings) -> Process {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let time_namespace = std::fs::read_link("/proc/self/ns/time").unwrap_or_default();
    let attempt = ATTEMPT_VARIABLES.iter().filter_map(|name| Some(format!("{name}={}", variable(name)?)));
    // The narrowest of a few tries, in case the thread is descheduled between the two clocks.
    let bracket = |_| (os::now(), os::wall(), os::now());
    let (started, started_wall, _) =
        [0; 3].map(bracket).into_iter().min_by_key(|(before, _, after)| after.0 - before.0).unwrap_or_default();
    Process {
        cclscope: env!("CARGO_PKG_VERSION").to_owned(),
        host: variable("CCLSCOPE_HOST").unwrap_or_else(os::host_name),
        pid: std::process::id(),
        program: std::env::current_exe()
            .unwrap_or_default()
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned(),
        clock: format!("{} {}", boot.trim(), time_namespace.display()),
        started,
        started_wall,
        rank: RANK_VARIABLES.iter().find_map(|name| variable(name)?.trim().parse().ok()),
        attempt: attempt.collect::<Vec<_>>().join(" "),
        events: settings.events,
        sample: settings.sample,
    }
}
