//! `cclscope start` and `cclscope stop`.

use crate::export::file::Replacement;
use anyhow::{Context, Result, ensure};
use cclscope_capture::control::{FILE_NAME, Order};
use std::io::Write;
use std::path::PathBuf;
use std::time::SystemTime;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  cclscope start capture; sleep 60; cclscope stop capture")]
pub struct Args {
    /// The folder that the job records into
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

pub fn run(args: Args, record: bool) -> Result<()> {
    let folder = args.folder.display();
    let metadata = std::fs::metadata(&args.folder).with_context(|| format!("can't read {folder}"))?;
    ensure!(metadata.is_dir(), "{folder} is not a folder");
    let path = args.folder.join(FILE_NAME);
    // A job obeys only an order that is newer than the last, which may have come from a host whose clock is ahead.
    let last = std::fs::read_to_string(&path).ok().and_then(|text| Order::decode(&text)).map_or(0, |order| order.given);
    let given = (SystemTime::UNIX_EPOCH.elapsed()?.as_nanos() as i64).max(last.saturating_add(1));
    let mut file = Replacement::new(&path)?;
    file.write_all(Order { record, given }.encode().as_bytes())
        .with_context(|| format!("can't write {}", path.display()))?;
    file.finish()?;
    let (verb, graphs) = if record {
        ("record", "was not being timed stays unseen")
    } else {
        ("pause", "was being timed goes on recording")
    };
    super::say(&format!(
        "Told the job that writes to {folder}, if one runs, to {verb}. A graph that was captured while it {graphs}."
    ));
    Ok(())
}
