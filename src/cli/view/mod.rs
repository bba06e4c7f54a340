//! `cclscope view`.

mod answers;
mod follow;
mod server;

use super::inputs::InputArgs;
use super::values;
use crate::analysis::Options;
use crate::model::Nanos;
use crate::profile::read_baseline;
use anyhow::Result;
use follow::Followed;
use std::io;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;

#[derive(clap::Args)]
#[command(
    after_help = "The first line of the output is the page's address. It listens on 127.0.0.1 only, until Ctrl-C.\n\nExamples:\n  cclscope view capture\n  cclscope view capture --port 8080 --no-open"
)]
pub struct Args {
    #[command(flatten)]
    inputs: InputArgs,
    /// The port to listen on [default: a free one]
    #[arg(long, value_name = "N")]
    port: Option<u16>,
    /// Don't open a browser
    #[arg(long)]
    no_open: bool,
    /// Leave the first N operations of each kind and size out of performance and blame
    #[arg(long, value_name = "N", default_value_t = 0)]
    warmup: usize,
    /// After how long a wait is a hang [default: 0.5, or twice the job's own long waits]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    hang_timeout: Option<Nanos>,
    /// A good run to compare the bandwidth with: the output of nccl-tests, or an earlier capture
    #[arg(long, value_name = "INPUT")]
    baseline: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let baseline = read_baseline(args.baseline.as_deref(), args.warmup, None)?;
    let options = Options { warmup: args.warmup, hang_timeout: args.hang_timeout, baseline };
    let followed = Arc::new(Followed::open(args.inputs, options)?);
    let server::Listening { address, port } = server::start(Arc::clone(&followed), args.port.unwrap_or(0))?;
    super::say(&address);
    super::warn_all(&followed.latest().report.warnings);
    super::print(
        io::stderr(),
        &format!(
            "Open that address in a browser. From another machine, first run there:\n  \
             ssh -L {port}:127.0.0.1:{port} {}\nCtrl-C ends the server.",
            ssh_destination()
        ),
    );
    if !args.no_open {
        open_browser(address);
    }
    followed.follow()
}

fn ssh_destination() -> String {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_else(|_| "HOST".to_owned());
    let user = std::env::var("USER").map_or(String::new(), |user| format!("{user}@"));
    format!("{user}{}", host.trim())
}

/// Without a desktop, xdg-open would start a text browser in the user's terminal.
fn open_browser(address: String) {
    let has_desktop = ["DISPLAY", "WAYLAND_DISPLAY"].iter().any(|name| std::env::var_os(name).is_some());
    let chosen = std::env::var_os("BROWSER").filter(|browser| !browser.is_empty());
    let Some(program) = chosen.or_else(|| has_desktop.then(|| "xdg-open".into())) else { return };
    std::thread::spawn(move || {
        let mut browser = Command::new(&program);
        let status = browser.arg(address).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status();
        if !status.is_ok_and(|status| status.success()) {
            super::warn(&format!("{} could not open a browser: open the address yourself", program.display()));
        }
    });
}
