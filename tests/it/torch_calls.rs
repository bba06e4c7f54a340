//! The calls that a job made of NCCL, as NCCL's own log has them and as a capture has them.

use crate::harness::Job;
use crate::timeline::Timeline;
use std::process::Command;

/// The size of an element of each `ncclDataType_t`.
const ELEMENT_BYTES: [u64; 10] = [1, 1, 4, 4, 8, 8, 2, 4, 8, 2];

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Call {
    /// In lower case, and without underscores.
    operation: String,
    /// As nccl-tests counts them.
    bytes: u64,
    ranks: u64,
}

/// The calls of one process, in their order.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Process {
    rank: u64,
    calls: Vec<Call>,
}

/// Makes each process of the command write a log in the job's folder.
pub fn ask_for_logs(command: &mut Command, job: &Job) {
    std::fs::create_dir(job.path("logs")).unwrap();
    command.envs([("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_SUBSYS", "COLL")]).env("NCCL_DEBUG_FILE", job.path("logs/%p"));
}

/// A line reads `host:1:1 [GPU] NCCL INFO AllReduce: opCount 0 ... count 8 datatype 7 ... [nranks=2] ...`.
pub fn logged(job: &Job) -> Vec<Process> {
    let mut processes = Vec::new();
    for file in std::fs::read_dir(job.path("logs")).unwrap() {
        let log = std::fs::read_to_string(file.unwrap().path()).unwrap();
        let lines: Vec<&str> = log.lines().filter(|line| line.contains(": opCount ")).collect();
        if let Some(first) = lines.first() {
            // The jobs give each rank the GPU with its number.
            processes
                .push(Process { rank: number_after(first, " ["), calls: lines.into_iter().map(parse_call).collect() });
        }
    }
    processes.sort();
    processes
}

fn parse_call(line: &str) -> Call {
    let operation = word_after(line, "NCCL INFO ").to_lowercase();
    let ranks = number_after(line, "nranks=");
    let parts = if matches!(operation.as_str(), "allgather" | "reducescatter" | "alltoall") { ranks } else { 1 };
    let bytes = parts * number_after(line, " count ") * ELEMENT_BYTES[number_after(line, " datatype ") as usize];
    Call { operation, bytes, ranks }
}

fn word_after<'a>(line: &'a str, label: &str) -> &'a str {
    let (_, rest) = line.split_once(label).unwrap_or_else(|| panic!("{label:?} is not in {line:?}"));
    rest.split(|character: char| !character.is_alphanumeric()).next().unwrap()
}

fn number_after(line: &str, label: &str) -> u64 {
    word_after(line, label).parse().unwrap()
}

/// Of one timeline for each attempt.
pub fn captured(attempts: &[&Timeline]) -> Vec<Process> {
    let mut processes = Vec::new();
    for timeline in attempts {
        for &rank in timeline.ranks.keys() {
            let mut calls = Vec::new();
            for call in timeline.of_rank(rank, "call") {
                let operation = call.name.trim_end_matches(" (unfinished)").replace('_', "");
                calls.push(Call { operation, bytes: call.number("bytes"), ranks: call.number("ranks") });
            }
            processes.push(Process { rank, calls });
        }
    }
    processes.sort();
    processes
}
