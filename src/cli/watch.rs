//! `cclscope watch`.

use super::{report, values};
use crate::analysis;
use crate::export::{Worded, file, overview, prometheus, terminal};
use crate::input::{Options, Recent, RecentWindow};
use crate::model::{Nanos, one_line};
use crate::profile::Inputs;
use anyhow::Result;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::slice;
use std::time::{Duration, Instant};

const SHOWN_TABLES: [&str; 4] = ["hangs", "stages", "performance", "stragglers"];
const MOST_ROWS: usize = 6;
/// Limits in seconds. The upper ones keep durations from overflowing.
const SHORTEST_INTERVAL: f64 = 0.05;
const LONGEST_INTERVAL: f64 = 1e6;
const LONGEST_WINDOW: f64 = 1e9;
/// The default window, in seconds. It doubles until it has enough steps to judge, as long as it has few spans to read.
const FIRST_WINDOW: f64 = 60.0;
const WIDEST_WINDOW: f64 = 64.0 * FIRST_WINDOW;
const ENOUGH_STEPS: usize = 10;
/// In a window of two steps, the microbatches pass for steps. They fill less than this share of it.
const LEAST_FILLED_SHARE: f64 = 0.5;
const MOST_WIDENED_SPANS: u64 = 1_000_000;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
#[command(after_help = "Example:\n  cclscope watch capture --prometheus /var/lib/node_exporter/cclscope.prom")]
pub struct Args {
    /// The folder that a job is recording to, or any other input of `report`
    #[arg(value_name = "INPUT")]
    input: PathBuf,
    /// How often to look
    #[arg(long, value_name = "SECONDS", default_value_t = 2.0, value_parser = values::not_negative)]
    interval: f64,
    /// How much of the job's latest activity to judge by [default: 60, or more until it has 10 steps]
    #[arg(long, value_name = "SECONDS", value_parser = values::not_negative)]
    window: Option<f64>,
    /// After how long a wait is a hang [default: 0.5, or twice the job's own long waits]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    hang_timeout: Option<Nanos>,
    /// Also keep Prometheus metrics in this file
    #[arg(long, value_name = "FILE")]
    prometheus: Option<PathBuf>,
    /// Look once, and end
    #[arg(long)]
    once: bool,
}

/// What one look has found.
struct Look {
    report: Worded,
    /// None if the input can only be read whole.
    window: Option<Window>,
    spans: u64,
}

#[derive(Clone)]
struct Window {
    seconds: f64,
    recent: RecentWindow,
}

impl Look {
    /// `held` is the window in which a hang was last seen. Its start stays in view for as long as the job hangs.
    fn take(args: &Args, held: Option<&Window>) -> Result<Look> {
        let mut seconds = args.window.or(held.map(|held| held.seconds)).unwrap_or(FIRST_WINDOW);
        loop {
            let look = Look::over(args, seconds, held)?;
            if args.window.is_some() || seconds >= WIDEST_WINDOW || !look.would_see_more() {
                return Ok(look);
            }
            seconds *= 2.0;
        }
    }

    fn over(args: &Args, seconds: f64, held: Option<&Window>) -> Result<Look> {
        let length = Duration::from_secs_f64(seconds.min(LONGEST_WINDOW));
        let recent = Recent { length, held: held.map(|held| held.recent.clone()) };
        let inputs =
            Inputs::open(slice::from_ref(&args.input), &Options { recent: Some(recent), ..Options::default() })?;
        let window = inputs.recent_window().map(|recent| Window { seconds, recent: recent.clone() });
        let spans = inputs.least_spans();
        let report =
            report::build(inputs, analysis::Options { hang_timeout: args.hang_timeout, ..Default::default() })?;
        Ok(Look { report, window, spans })
    }

    fn has_hang(&self) -> bool {
        !self.report.table("hangs").is_empty()
    }

    /// Whether a wider window would have steps that this one lacks for a verdict.
    fn would_see_more(&self) -> bool {
        let Some(window) = self.window.as_ref().filter(|window| window.recent.has_earlier) else { return false };
        let replay = &self.report.replay;
        let steps = replay.whole_steps().unwrap_or(0);
        let judged_seconds = steps as f64 * replay.measured_step_us.unwrap_or(0.0) / 1e6;
        let is_filled = judged_seconds >= LEAST_FILLED_SHARE * window.seconds;
        let has_enough = steps >= ENOUGH_STEPS && (is_filled || !self.report.findings.is_empty());
        !has_enough && !self.has_hang() && 2 * self.spans <= MOST_WIDENED_SPANS
    }

    fn screen(&self, args: &Args) -> String {
        let mut title = format!("{}: {} ranks", args.input.display(), self.report.table("ranks").len());
        if let Some(window) = &self.window {
            title += &format!(", in their last {} s of activity", window.seconds);
        }
        title += &format!("\nVerdict: {}", self.report.verdict().name());
        if let Some(steps) = self.report.replay.whole_steps() {
            title += &format!(", over {steps} step{}", if steps == 1 { "" } else { "s" });
        }
        let mut paragraphs = vec![title, overview::headline(&self.report, super::medium())];
        for table in SHOWN_TABLES.map(|key| self.report.table(key)) {
            if !table.is_empty() {
                paragraphs.push(terminal::table(table, MOST_ROWS));
            }
        }
        paragraphs.join("\n\n")
    }
}

pub fn run(args: Args) -> Result<()> {
    let clear = if io::stdout().is_terminal() && !args.once { CLEAR_SCREEN } else { "" };
    let interval = Duration::from_secs_f64(args.interval.clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL));
    let mut held = None;
    let mut last_screen = String::new();
    loop {
        let started = Instant::now();
        let screen = match Look::take(&args, held.as_ref()) {
            Ok(look) => {
                if let Some(path) = &args.prometheus {
                    file::write(path, |out| prometheus::write(&look.report, out))?;
                }
                held = look.window.clone().filter(|_| look.has_hang());
                look.screen(&args)
            }
            Err(error) if args.once => return Err(error),
            Err(error) => one_line(&format!("Waiting for the job: {error:#}")),
        };
        let has_reader =
            screen == last_screen || writeln!(io::stdout(), "{clear}{}\n", super::printable(&screen)).is_ok();
        if args.once || !has_reader {
            return Ok(());
        }
        last_screen = screen;
        // A large job's folder gets as much rest as it took to read.
        std::thread::sleep(interval.max(started.elapsed()));
    }
}
