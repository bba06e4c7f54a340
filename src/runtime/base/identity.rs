//! Who this process is. These are all the variables whose values go into a capture.

use super::environment::variable;
use super::os;
use super::settings::Settings;
use cclscope_capture::{HostNanos, Process, Relative};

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

// The numbers of the fields of /proc/PID/stat, as proc(5) counts them.
const FIRST_FIELD_AFTER_NAME: usize = 3;
const PARENT_FIELD: usize = 4;
const FLAGS_FIELD: usize = 9;
const START_FIELD: usize = 22;

/// A process, and the pid of its parent. `stat` is the text of its file of that name in /proc.
fn parse_stat(stat: &str) -> Option<(Relative, u32)> {
    // The second field is the program's name in brackets, and may hold anything.
    let after_name: Vec<&str> = stat.rsplit_once(") ")?.1.split(' ').collect();
    let field = |number: usize| after_name.get(number - FIRST_FIELD_AFTER_NAME)?.parse::<u64>().ok();
    let relative = Relative {
        pid: stat.split(' ').next()?.parse().ok()?,
        started_tick: field(START_FIELD)?,
        forked: field(FLAGS_FIELD)? & FORKED_FLAG != 0,
    };
    Some((relative, field(PARENT_FIELD)?.try_into().ok()?))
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

fn program_name() -> String {
    let path = std::env::current_exe().unwrap_or_default();
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Equal for the processes that share their monotonic clock.
fn clock_name() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let time_namespace = std::fs::read_link("/proc/self/ns/time").unwrap_or_default();
    format!("{} {}", boot.trim(), time_namespace.display())
}

pub fn process(settings: &Settings) -> Process {
    let attempt = ATTEMPT_VARIABLES.iter().filter_map(|name| Some(format!("{name}={}", variable(name)?)));
    let wall = os::bracket(|| os::now().0, os::wall);
    Process {
        cclscope: env!("CARGO_PKG_VERSION").to_owned(),
        host: variable("CCLSCOPE_HOST").unwrap_or_else(os::host_name),
        pid: std::process::id(),
        program: program_name(),
        clock: clock_name(),
        started: HostNanos(wall.before),
        started_wall: wall.value,
        rank: RANK_VARIABLES.iter().find_map(|name| variable(name)?.trim().parse().ok()),
        attempt: attempt.collect::<Vec<_>>().join(" "),
        events: settings.events,
        sample: settings.sample,
        lineage: lineage(),
        restart: variable("TORCHELASTIC_RESTART_COUNT").and_then(|count| count.parse().ok()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_programs_name_may_hold_brackets_and_spaces() {
        let stat = "12 (a) b) S 7 0 0 0 0 64 0 0 0 0 0 0 0 0 0 0 0 0 555 0";
        assert_eq!(parse_stat(stat), Some((Relative { pid: 12, started_tick: 555, forked: true }, 7)));
        assert_eq!(parse_stat("12 (a) S 7"), None);
    }
}
