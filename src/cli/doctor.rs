//! `cclscope doctor`.

use super::{install, say, values};
use crate::host::checks::{self, Grade, Outcome};
use crate::host::gpus::{self, Driver};
use crate::host::library::{self, LibraryFile};
use crate::host::node::Node;
use anyhow::Result;
use cclscope_capture::control::plugin_list_has_room;
use std::ops::Range;
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  cclscope doctor --nccl /path/to/libnccl.so.2")]
pub struct Args {
    /// Look at this library, instead of those that the loader and python3 find
    #[arg(long, value_name = "LIB")]
    nccl: Option<PathBuf>,
    /// Exit with 3 if the node has a fault
    #[arg(long)]
    fail_on_finding: bool,
}

const FIRST_WITH_PLUGIN: [u32; 3] = [2, 23, 0];
/// The releases of NCCL on which the runtime allows channel events. On the others they can harm a job.
const WITH_HARMLESS_CHANNELS: Range<[u32; 3]> = [2, 28, 0]..[2, 31, 0];

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn depth(library: &LibraryFile) -> String {
    let basis = "every call, with its GPU time";
    if library.has_probes {
        return format!(
            "instrumented: {basis}, its channels and network steps, and the primitives, waits and copies inside kernels"
        );
    }
    let with_plugin =
        format!("stock, through the interposers and the profiler plugin: {basis}, algorithm and network steps");
    let recorded = match library.version {
        Some(version) if version >= FIRST_WITH_PLUGIN => {
            if library.is_nccl() && WITH_HARMLESS_CHANNELS.contains(&version) {
                format!("{with_plugin}. CCLSCOPE_TIMING=stream,plugin adds channels")
            } else {
                format!("{with_plugin}. Channels need NCCL 2.28 to 2.30")
            }
        }
        _ => format!("stock, through the interposers: {basis}. Algorithms and network steps need 2.23 or later"),
    };
    format!("{recorded}. For what happens inside kernels, build it after `cclscope patch`")
}

/// What becomes of a profiler plugin that the user has chosen, if the library has plugins.
fn other_plugin(library: &LibraryFile) -> Option<String> {
    let theirs = variable("NCCL_PROFILER_PLUGIN").filter(|plugin| !plugin.contains(install::RUNTIME))?;
    let [major, minor, patch] = library.version.filter(|&version| version >= FIRST_WITH_PLUGIN)?;
    let code = i32::try_from(u64::from(major) * 10_000 + u64::from(minor) * 100 + u64::from(patch)).ok()?;
    if library.is_nccl() && plugin_list_has_room(code, &theirs) {
        return Some(format!("cclscope joins NCCL_PROFILER_PLUGIN={theirs}, and the library loads both"));
    }
    let lacking = if library.has_probes { "" } else { ", so there are no algorithms, channels or network steps" };
    Some(format!("NCCL_PROFILER_PLUGIN={theirs} is left in place{lacking}"))
}

fn tell_library(library: &LibraryFile, found_by: &str) {
    say(&format!("Library: {}, {} ({found_by})", library.name(), library.path.display()));
    say(&format!("  Depth: {}.", depth(library)));
    if let Some(fate) = other_plugin(library) {
        say(&format!("  Plugin: {fate}."));
    }
    if let Err(error) = library.check_loads() {
        say(&format!("  By itself {error:#}"));
    }
}

fn tell_drivers() {
    let drivers = gpus::drivers();
    if drivers.is_empty() {
        say("Driver: none. Neither libcuda.so.1 nor libamdhip64.so loads, so no GPU can be timed here.");
    }
    for Driver { name, gpus } in drivers {
        say(&format!("Driver: {name}"));
        match gpus {
            Ok(gpus) if gpus.is_empty() => say("  No GPU."),
            Ok(gpus) => gpus.iter().enumerate().for_each(|(ordinal, name)| say(&format!("  GPU {ordinal}: {name}"))),
            Err(cause) => say(&format!("  No GPU: {cause}.")),
        }
    }
}

/// How the runtime would time a stock library with this shell's variables.
fn tell_timing() {
    let is_number = |name: &str, number: u64| variable(name).is_some_and(|text| text.trim().parse() == Ok(number));
    let one_queue = ["CUDA_DEVICE_MAX_CONNECTIONS", "GPU_MAX_HW_QUEUES"].into_iter().find(|name| is_number(name, 1));
    let methods = variable("CCLSCOPE_TIMING")
        .map(|list| Vec::from_iter(list.split(',').map(|word| word.trim().to_ascii_lowercase())))
        .filter(|words| words.iter().all(|word| ["polled", "stream", "plugin", "force-plugin"].contains(&&word[..])));
    let polling = if is_number("CCLSCOPE_POLL_US", 0) {
        "with CCLSCOPE_POLL_US=0 nothing is polled, so calls between windows have no GPU time"
    } else {
        "polled events time every operation outside a graph"
    };
    let stamps = "Stamps add precision in windows, and time the replays of graphs";
    let no_stamps = "there are no stamps, so the replays of graphs are not recorded";
    let stamps = match (&methods, one_queue) {
        (Some(words), _) if words.iter().any(|word| word == "stream") => stamps.to_owned(),
        (Some(_), _) => format!("With this CCLSCOPE_TIMING {no_stamps}"),
        (None, Some(name)) => {
            let scope = if name == "GPU_MAX_HW_QUEUES" { " on AMD's GPUs" } else { "" };
            format!("With {name}=1{scope} {no_stamps}. CCLSCOPE_TIMING=stream takes them all the same")
        }
        (None, None) => stamps.to_owned(),
    };
    say(&format!("Timing of a stock library: {polling}. {stamps}."));
    if methods.is_some_and(|words| words.iter().any(|word| word == "force-plugin")) {
        say("Note: CCLSCOPE_TIMING=force-plugin turns channel events on where they can fail, hang or crash a job.");
    }
}

/// The faults come first. Things of which a check says the same share a line.
fn tell_outcomes(mut outcomes: Vec<Outcome>) {
    outcomes.sort_by_key(|outcome| (outcome.grade, outcome.check, outcome.text.clone()));
    say("Checks of this node:");
    for alike in outcomes.chunk_by(|a, b| (a.grade, a.check, &a.text) == (b.grade, b.check, &b.text)) {
        let Outcome { check, grade, text, .. } = &alike[0];
        let grade = match grade {
            Grade::Fault => "FAULT",
            Grade::Unknown => "unknown",
            Grade::Fine => "ok",
        };
        let subjects = Vec::from_iter(alike.iter().map(|outcome| outcome.subject.as_str())).join(", ");
        let subjects = if subjects.is_empty() { subjects } else { format!(" ({subjects})") };
        say(&format!("  {grade:7}  {check}{subjects}: {text}."));
    }
}

pub fn run(args: Args) -> Result<u8> {
    let chosen = args.nccl.as_deref().map(LibraryFile::read).transpose()?;
    say(&format!("Runtime: {}", install::find(install::RUNTIME)?.display()));
    match chosen {
        Some(library) => tell_library(&library, "from --nccl"),
        None => {
            let found = library::search();
            if found.is_empty() {
                say("Library: none that the loader or python3 finds. A job may bring its own: name it with --nccl.");
            }
            for (path, found_by) in found {
                LibraryFile::read(&path).map_or_else(
                    |error| say(&format!("Library: {error:#}")),
                    |library| tell_library(&library, found_by),
                );
            }
        }
    }
    tell_drivers();
    tell_timing();
    let outcomes = checks::check(&Node::survey());
    let has_fault = outcomes.iter().any(|outcome| outcome.grade == Grade::Fault);
    tell_outcomes(outcomes);
    Ok(if args.fail_on_finding && has_fault { values::WORSE } else { 0 })
}
