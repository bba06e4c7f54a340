//! Who this process is. These are all the variables whose values go into a capture.

use crate::settings::Settings;
use crate::{library, os};
use cclscope_capture::control::FORWARDED_PREFIX;
use cclscope_capture::{Process, Relative};

/// The innermost launcher comes first: torchrun or mpirun may run inside one Slurm task.
const RANK_VARIABLES: [&str; 6] =
    ["RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"];

/// These are equal on all hosts, and tell one attempt from the next. torchrun's restart count is not among them:
/// each host keeps its own.
const ATTEMPT_VARIABLES: [&str; 3] = ["CCLSCOPE_ATTEMPT", "SLURM_JOB_ID", "SLURM_RESTART_COUNT"];

/// Enough for a worker of a fork server, behind a few wrappers.
const MOST_RELATIVES: usize = 8;
/// The kernel's `PF_FORKNOEXEC`.
const FORKED_FLAG: u64 = 0x40;

fn plain_variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()).filter(|value| !value.is_empty())
}

/// Some launchers give their workers the `NCCL_*` variables and no others, so `cclscope run` sets a copy of each of
/// ours with that prefix. Where the library is preloaded ours have come too, and one that is missing was removed.
pub fn variable(name: &str) -> Option<String> {
    let forwarded = || plain_variable(&format!("{FORWARDED_PREFIX}{name}")).filter(|_| !library::is_preloaded());
    plain_variable(name).or_else(|| name.starts_with("CCLSCOPE_").then(forwarded)?)
}

/// A process, and the pid of its parent. `stat` is the text of its file of that name in /proc.
fn parse_stat(stat: &str) -> Option<(Relative, u32)> {
    // The second field is the program's name in brackets, and may hold anything.
    let after_name: Vec<&str> = stat.rsplit_once(") ")?.1.split(' ').collect();
    let field = |number: usize| after_name.get(number - 3)?.parse::<u64>().ok();
    let relative = Relative {
        pid: stat.split(' ').next()?.parse().ok()?,
        started_tick: field(22)?,
        forked: field(9)? & FORKED_FLAG != 0,
    };
    Some((relative, field(4)?.try_into().ok()?))
}

fn lineage() -> Vec<Relative> {
    let mut lineage = Vec::new();
    let mut path = "/proc/self/stat".to_owned();
    while lineage.len() < MOST_RELATIVES
        && let Ok(stat) = std::fs::read(&path)
        && let Some((relative, parent)) = parse_stat(&String::from_utf8_lossy(&stat))
    {
        lineage.push(relative);
        path = format!("/proc/{parent}/stat");
    }
    lineage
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
        lineage: lineage(),
        restart: variable("TORCHELASTIC_RESTART_COUNT").and_then(|count| count.parse().ok()),
    }
}
