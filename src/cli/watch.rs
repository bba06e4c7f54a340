//! `cclscope watch`.

use super::Inputs;
use crate::analysis::{Options, Report};
use crate::export::{prometheus, terminal};
use crate::load::from_timeline;
use crate::output;
use anyhow::{Result, ensure};
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

const MOST_ROWS: usize = 6;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  cclscope watch capture --prometheus /var/lib/node_exporter/cclscope.prom")]
pub struct Args {
    /// The folder that a job is recording to
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// How often to look
    #[arg(long, value_name = "SECONDS", default_value_t = 2.0, value_parser = super::not_negative)]
    interval: f64,
    /// How much of the job's latest activity to judge by
    #[arg(long, value_name = "SECONDS", default_value_t = 60.0, value_parser = super::not_negative)]
    window: f64,
    /// After how long a wait is a hang [default: 0.5, or twice the job's own long waits]
    #[arg(long, value_name = "SECONDS", value_parser = super::not_negative)]
    hang_timeout: Option<f64>,
    /// Also keep Prometheus metrics in this file
    #[arg(long, value_name = "FILE")]
    prometheus: Option<PathBuf>,
    /// Look once, and end
    #[arg(long)]
    once: bool,
}

/// `held` is the attempt and the start of the window in which a hang was seen. It stays while the hang does.
fn look(args: &Args, held: &mut Option<(String, i64)>) -> Result<Report> {
    let window = Duration::from_secs_f64(args.window.min(1e9));
    let mut timeline = Inputs::of(&args.folder).recent_timeline(Some(window))?;
    let (attempt, recent) = (timeline.label(), timeline.last_event().saturating_sub((args.window * 1e9) as i64));
    let from = held.take().filter(|(known, _)| *known == attempt).map_or(recent, |(_, from)| from);
    timeline.narrow(|_| true, (from, i64::MAX));
    let (job, instances) = from_timeline(&timeline);
    let report = Report::new(
        &job,
        &instances,
        Options { warmup: 0, hang_timeout: args.hang_timeout.map(|seconds| (seconds * 1e9) as i64) },
    );
    *held = (!report.table("hangs").rows.is_empty()).then_some((attempt, from));
    Ok(report)
}

fn view(report: &Report) -> String {
    let tables = ["hangs", "stages", "performance", "stragglers"].map(|key| report.table(key));
    let shown = tables.iter().filter(|table| !table.rows.is_empty()).map(|table| terminal::table(table, MOST_ROWS));
    [terminal::headline(report)].into_iter().chain(shown).collect::<Vec<_>>().join("\n\n")
}

pub fn run(args: Args) -> Result<()> {
    ensure!(!args.folder.is_file(), "{} is not a folder", args.folder.display());
    let (mut held, mut last) = (None, String::new());
    loop {
        let started = Instant::now();
        let text = match look(&args, &mut held) {
            Ok(report) => {
                args.prometheus
                    .iter()
                    .try_for_each(|path| output::write(path, |out| prometheus::write(&report, out)))?;
                format!(
                    "{}: {} ranks, in their last {} s of activity\n\n{}",
                    args.folder.display(),
                    report.table("ranks").rows.len(),
                    args.window,
                    view(&report)
                )
            }
            Err(error) if args.once => return Err(error),
            Err(error) => format!("Waiting for the job: {error:#}"),
        };
        if text != last {
            let clear = if io::stdout().is_terminal() && !args.once { "\x1b[H\x1b[2J" } else { "" };
            // Nobody reads it any more.
            if writeln!(io::stdout(), "{clear}{}\n", super::printable(&text)).is_err() {
                return Ok(());
            }
        }
        if args.once {
            return Ok(());
        }
        last = text;
        // A large job's folder gets as much rest as it took to read.
        std::thread::sleep(Duration::from_secs_f64(args.interval.clamp(0.05, 1e6)).max(started.elapsed()));
    }
}
