//! `cclscope doctor`.

use super::{install, say};
use crate::host::gpus::{self, Driver};
use crate::host::library::{self, LibraryFile};
use anyhow::Result;
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  cclscope doctor --nccl /path/to/libnccl.so.2")]
pub struct Args {
    /// Look at this library, instead of those that the loader and python3 find
    #[arg(long, value_name = "LIB")]
    nccl: Option<PathBuf>,
}

fn depth(library: &LibraryFile) -> String {
    let basis = "every call, with its GPU time";
    let deeper = "For what happens inside kernels, build it after `cclscope patch`";
    match library.version.unwrap_or([0; 3]) {
        _ if library.has_probes => format!(
            "instrumented: {basis}, its channels and network steps, and the primitives, waits and copies inside kernels"
        ),
        version if version < [2, 23, 0] => format!(
            "stock, through the interposers: {basis}. Algorithms, channels and network steps need 2.23 or later. {deeper}"
        ),
        version if version < [2, 26, 0] => format!(
            "stock, through the interposers and the profiler plugin: {basis}, algorithm and network steps. Channels need 2.26 or later. {deeper}"
        ),
        _ => format!(
            "stock, through the interposers and the profiler plugin: {basis}, algorithm, channels and network steps. {deeper}"
        ),
    }
}

fn tell_library(library: &LibraryFile, found_by: &str) {
    say(&format!("Library: {}, {} ({found_by})", library.name(), library.path.display()));
    say(&format!("  Depth: {}.", depth(library)));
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

fn tell_settings() {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    if let Some(plugin) = variable("NCCL_PROFILER_PLUGIN").filter(|plugin| !plugin.contains(install::RUNTIME)) {
        say(&format!(
            "Note: NCCL_PROFILER_PLUGIN={plugin} is left in place, so a stock library shows no algorithms, channels or network steps."
        ));
    }
    if variable("CUDA_DEVICE_MAX_CONNECTIONS").is_some_and(|count| count.trim() == "1")
        && variable("CCLSCOPE_TIMING").is_none()
    {
        say("Note: with CUDA_DEVICE_MAX_CONNECTIONS=1 a stock library is timed only through the plugin's channels. \
             CCLSCOPE_TIMING=stream,plugin also times graphs and older libraries.");
    }
}

pub fn run(args: Args) -> Result<()> {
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
    tell_settings();
    Ok(())
}
