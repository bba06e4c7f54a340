//! Chooses what to read. All runs of nccl-tests are read together, and any other run only by itself.

use super::benchmark::Benchmark;
use super::process::{LineNumber, LoggedProcess};
use super::scan::Scanned;
use super::wording::{count_of, some_of};
use anyhow::{Result, bail};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;

/// A warning describes so many runs, and counts the earlier ones.
const MOST_DESCRIBED: usize = 6;

/// What `--attempt` chooses among.
pub struct LoggedRun {
    /// In order.
    pub processes: Vec<usize>,
    /// It is all runs of nccl-tests, with those of their processes that have messages.
    pub is_tests: bool,
    line: LineNumber,
}

/// For each benchmark and each of its devices, the process that has NCCL's messages for that device.
pub type TestedProcesses = Vec<Vec<Option<usize>>>;

/// Pids repeat in containers, so a process serves one benchmark, and preferably one that starts before it in its file.
pub fn tested_processes(scanned: &Scanned) -> TestedProcesses {
    let mut unclaimed: FxHashMap<(&str, u32), Vec<usize>> = FxHashMap::default();
    for (index, process) in scanned.processes.iter().enumerate().filter(|(_, process)| !process.is_silent()) {
        unclaimed.entry((&process.host, process.pid)).or_default().push(index);
    }
    let files_with_tests = FxHashSet::from_iter(scanned.benchmarks.iter().map(|benchmark| benchmark.file));
    let mut all = Vec::new();
    for benchmark in &scanned.benchmarks {
        let is_possible = |&index: &usize| {
            let process = &scanned.processes[index];
            if process.file == benchmark.file {
                process.last_line > benchmark.line
            } else {
                !files_with_tests.contains(&process.file)
            }
        };
        let mut claimed = FxHashMap::default();
        let mut of_devices = Vec::new();
        for device in &benchmark.devices {
            of_devices.push(device.pid.and_then(|pid| {
                *claimed.entry((device.host.as_str(), pid)).or_insert_with_key(|name| {
                    let alike = unclaimed.get_mut(name)?;
                    let own_file = alike
                        .iter()
                        .position(|index| is_possible(index) && scanned.processes[*index].file == benchmark.file);
                    Some(alike.remove(own_file.or_else(|| alike.iter().position(is_possible))?))
                })
            }));
        }
        all.push(of_devices);
    }
    all
}

/// `runs` has each run's processes. The result is in the order of the files and their lines.
pub fn list(scanned: &Scanned, runs: Vec<Vec<usize>>, tested: &TestedProcesses) -> Vec<LoggedRun> {
    let is_tested = FxHashSet::from_iter(tested.iter().flatten().flatten());
    let line = scanned.benchmarks.last().map_or(0, |benchmark: &Benchmark| benchmark.line);
    let mut tests = LoggedRun { processes: Vec::new(), is_tests: true, line };
    let mut all = Vec::new();
    for processes in runs {
        // Warnings alone are no run that would be worth more than the tests.
        let has_only_warnings = processes.iter().all(|&index| scanned.processes[index].memberships.is_empty());
        if processes.iter().any(|index| is_tested.contains(index)) || (has_only_warnings && !tested.is_empty()) {
            tests.processes.extend(processes);
        } else {
            all.push(LoggedRun { line: scanned.processes[processes[0]].first_line, processes, is_tests: false });
        }
    }
    if !tested.is_empty() {
        tests.processes.sort_unstable();
        all.push(tests);
    }
    all.sort_by_key(|run| run.line);
    all
}

/// The index of the run that `--attempt` asks for, or else of the last. There must be a run.
pub fn by_attempt(runs: &[LoggedRun], attempt: Option<usize>) -> Result<usize> {
    match attempt {
        None => Ok(runs.len() - 1),
        Some(number) if (1..=runs.len()).contains(&number) => Ok(number - 1),
        Some(number) => bail!("there is no attempt {number}: the logs hold {}", count_of(runs.len() as u64, "run")),
    }
}

/// The index of the last run that has one of another input's processes.
pub fn by_pids(runs: &[LoggedRun], processes: &[LoggedProcess], pids: &BTreeSet<u32>) -> Option<usize> {
    runs.iter().rposition(|run| run.processes.iter().any(|&index| pids.contains(&processes[index].pid)))
}

/// Says which runs there are, if there are several. `names` are those of the files.
pub fn warning(scanned: &Scanned, runs: &[LoggedRun], chosen: usize, names: &[String]) -> Option<String> {
    runs.get(1)?;
    let mut described = Vec::new();
    for (index, run) in
        runs.iter().enumerate().filter(|&(index, _)| index == chosen || index + MOST_DESCRIBED >= runs.len())
    {
        described.push(format!("{} is {}", index + 1, describe(scanned, run, names)));
    }
    Some(format!(
        "the logs hold {} runs, in the order of the files' names and their lines: {}. This is run {}, and --attempt N chooses another",
        runs.len(),
        described.join("; "),
        chosen + 1
    ))
}

fn describe(scanned: &Scanned, run: &LoggedRun, names: &[String]) -> String {
    if run.is_tests {
        return format!("{} of nccl-tests", count_of(scanned.benchmarks.len() as u64, "result"));
    }
    let first = &scanned.processes[run.processes[0]];
    let others = match run.processes.len() - 1 {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    let files = BTreeSet::from_iter(run.processes.iter().map(|&index| &names[scanned.processes[index].file]));
    format!("pid {} on {}{others}, in {}", first.pid, first.host, some_of(files))
}
