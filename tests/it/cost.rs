//! What a probe costs, counted in nvcc's machine code for sm_90.

use crate::harness::{Job, repository, succeed, tool};
use std::process::Command;

#[derive(Debug, Default, Clone, Copy)]
struct Counts {
    instructions: f64,
    /// Those that run when every branch on a predicate is taken.
    when_off: f64,
    wide_stores: f64,
    other_stores: f64,
    global_loads: f64,
    atomics_and_fences: f64,
}

fn count(cubin: &std::path::Path, kernel: &str) -> Counts {
    let listing = succeed(Command::new(tool("cuda/bin/cuobjdump")).args(["-sass", "-fun", kernel]).arg(cubin)).stdout;
    let (mut counts, mut skip_until) = (Counts::default(), 0);
    for line in listing.lines() {
        let Some((address, rest)) = line.trim().strip_prefix("/*").and_then(|line| line.split_once("*/")) else {
            continue;
        };
        let Ok(address) = u32::from_str_radix(address, 16) else { continue };
        let words: Vec<&str> = rest.split(';').next().unwrap().split_whitespace().collect();
        let opcode = words[usize::from(words[0].starts_with('@'))];
        if opcode == "NOP" {
            continue;
        }
        let is = |prefixes: &[&str]| f64::from(prefixes.iter().any(|prefix| opcode.starts_with(prefix)));
        counts.instructions += 1.0;
        counts.when_off += f64::from(address >= skip_until);
        counts.wide_stores += is(&["STG.E.128"]);
        counts.other_stores += is(&["STG", "ST.", "STL"]) - is(&["STG.E.128"]);
        counts.global_loads += is(&["LDG", "LD.", "LDL"]);
        counts.atomics_and_fences += is(&["ATOM", "RED", "MEMBAR", "FENCE"]);
        if opcode == "BRA" && words[0].starts_with('@') && address >= skip_until {
            skip_until = u32::from_str_radix(words.last().unwrap().trim_start_matches("0x"), 16).unwrap();
        }
    }
    counts
}

/// What each of 16 further events adds.
fn further_event(form: &str) -> Counts {
    let job = Job::new();
    let mut nvcc = Command::new(tool("cuda/bin/nvcc"));
    nvcc.current_dir(repository("")).args([
        "-std=c++17",
        "-arch=sm_90",
        "-cubin",
        "-Ikernels",
        "tests/programs/cost.cu",
        "-o",
    ]);
    succeed(nvcc.arg(job.path("cost.cubin")));
    let [few, many] = [8, 24].map(|events| count(&job.path("cost.cubin"), &format!("{form}_{events}")));
    let each = |field: fn(Counts) -> f64| (field(many) - field(few)) / 16.0;
    let counts = Counts {
        instructions: each(|counts| counts.instructions),
        when_off: each(|counts| counts.when_off),
        wide_stores: each(|counts| counts.wide_stores),
        other_stores: each(|counts| counts.other_stores),
        global_loads: each(|counts| counts.global_loads),
        atomics_and_fences: each(|counts| counts.atomics_and_fences),
    };
    println!("{form}: {counts:?}");
    assert_eq!(
        [counts.wide_stores, counts.other_stores, counts.global_loads, counts.atomics_and_fences],
        [1.0, 0.0, 0.0, 0.0]
    );
    counts
}

#[test]
fn an_event_in_a_users_kernel_is_one_store() {
    let counts = further_event("user");
    assert!(counts.instructions <= 16.0 && counts.when_off <= 4.0, "{counts:?}");
}

#[test]
fn an_event_in_a_library_is_one_store() {
    let counts = further_event("library");
    assert!(counts.instructions <= 17.0 && counts.when_off <= 4.0, "{counts:?}");
}
