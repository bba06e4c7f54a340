//! `cclscope paths`.

use super::install;
use anyhow::Result;
use std::io::Write;

#[derive(clap::Args)]
#[group(multiple = false)]
#[command(after_help = "Examples:
  LD_PRELOAD=$(cclscope paths --lib) CCLSCOPE_DIR=capture ./job
  nvcc $(cclscope paths --cflags) kernel.cu")]
pub struct Args {
    /// Only the runtime library, for LD_PRELOAD or CCLSCOPE_LIB
    #[arg(long)]
    lib: bool,
    /// Only the flags for compiling and linking a program with probes
    #[arg(long)]
    cflags: bool,
    /// Only the folder with the Python package, for PYTHONPATH
    #[arg(long)]
    python: bool,
}

pub fn run(args: Args) -> Result<()> {
    // In a virtual environment, the interpreter stands beside the binary under the folder's name.
    let mut python = install::find("python/cclscope")?;
    python.pop();
    let lines = [
        ("lib", args.lib, install::find(install::RUNTIME)?.display().to_string()),
        ("cflags", args.cflags, format!("-I{} -ldl", install::find("include")?.display())),
        ("python", args.python, python.display().to_string()),
    ];
    super::print_data(|out| match lines.iter().find(|line| line.1) {
        Some((.., text)) => writeln!(out, "{text}"),
        None => lines.iter().try_for_each(|(name, _, text)| writeln!(out, "{name}: {text}")),
    })
}
