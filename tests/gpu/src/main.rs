//! Checks cclscope on a machine with GPUs. It runs from the folder that tests/gpu/bundle makes.

mod ddp;
mod frameworks;
mod hardware;
mod machine;
mod nccl;
mod probes;
mod process;
mod slowdown;
mod step;
mod trace;

use anyhow::Result;
use clap::Parser;
use clap::builder::PossibleValuesParser;
use machine::Machine;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use step::{Outcome, Step};

/// The most of the whole time that finding out what the machine has may take. A first import of PyTorch is slow.
const SURVEY_SHARE: f64 = 0.2;

/// Checks the recorder, the clock fit, NCCL, PyTorch and JAX on this machine's GPUs, and measures what recording costs
#[derive(Parser)]
#[command(name = "run")]
struct Args {
    /// A library that was built after `cclscope patch`
    #[arg(long, value_name = "LIB")]
    nccl: Option<PathBuf>,
    /// The same release without the patch, to measure against
    #[arg(long, value_name = "LIB", requires = "nccl")]
    stock: Option<PathBuf>,
    /// Small sizes and few repeats, for the virtual GPU
    #[arg(long)]
    quick: bool,
    /// The time for all steps together. Each may take its share of what is left
    #[arg(long, value_name = "N", default_value_t = 540)]
    seconds: u32,
    /// Only these steps
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = check_names())]
    only: Vec<String>,
}

#[derive(Clone, Copy)]
enum Need {
    Samples,
    Sweep,
    Torch,
    Jax,
}

struct Check {
    name: &'static str,
    needs: Need,
    /// Its share of the time, relative to the others'.
    weight: u32,
    run: fn(&Step) -> Result<Outcome>,
}

/// The short ones come first, so that the time that they leave goes to those that can use it for more rounds.
const CHECKS: [Check; 14] = [
    Check { name: "recorder", needs: Need::Samples, weight: 25, run: probes::recorder },
    Check { name: "clock", needs: Need::Samples, weight: 10, run: probes::clock },
    Check { name: "probe-cost", needs: Need::Samples, weight: 10, run: probes::cost },
    Check { name: "nccl", needs: Need::Sweep, weight: 25, run: nccl::elements },
    Check { name: "stock", needs: Need::Sweep, weight: 25, run: nccl::stock },
    Check { name: "hardware", needs: Need::Sweep, weight: 20, run: hardware::recorded },
    Check { name: "polled", needs: Need::Sweep, weight: 30, run: nccl::polled_error },
    Check { name: "overlap", needs: Need::Torch, weight: 60, run: frameworks::overlap },
    Check { name: "pipeline", needs: Need::Torch, weight: 45, run: frameworks::pipeline },
    Check { name: "jax", needs: Need::Jax, weight: 60, run: frameworks::jax },
    Check { name: "ddp", needs: Need::Torch, weight: 130, run: ddp::on_two_ranks },
    Check { name: "ddp-alone", needs: Need::Torch, weight: 70, run: ddp::on_one_rank },
    Check { name: "slowdown", needs: Need::Sweep, weight: 40, run: slowdown::as_tuned },
    Check { name: "protocols", needs: Need::Sweep, weight: 80, run: slowdown::by_protocol },
];

fn check_names() -> PossibleValuesParser {
    PossibleValuesParser::new(CHECKS.map(|check| check.name))
}

fn lack(machine: &Machine, need: Need) -> Option<&'static str> {
    match need {
        Need::Samples | Need::Sweep if machine.backend.is_none() => Some("the samples find no GPU"),
        Need::Sweep if machine.sample_path("nccl_sweep").is_none() => {
            Some("the bundle was built where there was no NCCL or RCCL")
        }
        Need::Torch if machine.torch.is_none() => Some("python3 has no PyTorch that finds a GPU"),
        Need::Jax if machine.jax.is_none() => Some("python3 has no JAX"),
        _ => None,
    }
}

fn survey(args: &Args, scratch: PathBuf, limit: Duration) -> Result<Machine> {
    let deadline = Instant::now() + limit;
    let mut machine = Machine::survey(scratch, limit)?;
    if machine.device.is_none() {
        machine.device = probes::device_name(&Step { machine: &machine, args, deadline }).ok();
    }
    println!("{}", machine.describe());
    for problem in &machine.problems {
        println!("  {}", problem.trim_end().replace('\n', "\n  "));
    }
    if machine.is_emulated() {
        println!("This is the virtual GPU. All times below are emulated: they are a CPU's, not a GPU's.");
    }
    Ok(machine)
}

#[derive(Default)]
struct Tally {
    passed: u32,
    failed: u32,
    skipped: u32,
}

impl Tally {
    fn tell(&mut self, title: &str, outcome: Result<Outcome>) {
        let (count, verdict, text) = match outcome {
            Ok(Outcome::Passed(found)) => (&mut self.passed, "ok", found),
            Ok(Outcome::Skipped(why)) => (&mut self.skipped, "skipped", why),
            Err(error) => (&mut self.failed, "FAILED", format!("{error:#}")),
        };
        *count += 1;
        println!("{verdict} {title}: {}", text.trim_end().replace('\n', "\n    "));
    }
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let start = Instant::now();
    let budget = Duration::from_secs(args.seconds.into());
    let scratch = tempfile::tempdir()?;
    process::adopt_orphans();
    let machine = survey(&args, scratch.path().to_owned(), budget.mul_f64(SURVEY_SHARE))?;

    let is_chosen = |check: &&Check| args.only.is_empty() || args.only.iter().any(|name| name == check.name);
    let chosen: Vec<&Check> = CHECKS.iter().filter(is_chosen).collect();
    let possible = chosen.iter().filter(|check| lack(&machine, check.needs).is_none());
    let mut weight_left: u32 = possible.map(|check| check.weight).sum();
    let mut tally = Tally::default();
    for check in chosen {
        if let Some(why) = lack(&machine, check.needs) {
            tally.tell(check.name, Ok(Outcome::Skipped(why.to_owned())));
            continue;
        }
        let began = Instant::now();
        let limit = budget.saturating_sub(start.elapsed()) * check.weight / weight_left;
        weight_left -= check.weight;
        let outcome = (check.run)(&Step { machine: &machine, args: &args, deadline: began + limit });
        let emulated = if machine.is_emulated() { ", emulated" } else { "" };
        tally.tell(
            &format!("{} ({} s of {}{emulated})", check.name, began.elapsed().as_secs(), limit.as_secs()),
            outcome,
        );
    }
    let Tally { passed, failed, skipped } = tally;
    println!("{passed} passed, {failed} failed, {skipped} skipped, in {} s", start.elapsed().as_secs());
    // A machine on which nothing could be checked is no success.
    Ok(ExitCode::from(u8::from(failed > 0 || passed == 0)))
}
