//! The steps that time all-reduce with NCCL's probes and without them.

use crate::nccl::{all_reduces, sweep};
use crate::step::{Outcome, Step};
use anyhow::Result;
use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

/// The sizes begin and grow as in `tests/bench/instructions`.
const COUNTED_SIZES: [&str; 2] = ["--min=1024", "--factor=64"];

struct Setting {
    name: &'static str,
    value: &'static str,
}

const DEFAULT: Setting = Setting { name: "CCLSCOPE_BURST_EVERY", value: "" };
const DETAIL_OFF: Setting = Setting { name: "CCLSCOPE_EVENTS", value: "call,collective" };
const ALL_IN_DETAIL: Setting = Setting { name: "CCLSCOPE_BURST_EVERY", value: "1" };

struct Variant<'a> {
    name: &'static str,
    library: &'a Path,
    /// None if it doesn't record.
    setting: Option<Setting>,
}

/// The microseconds of an all-reduce, by its bytes.
type Times = BTreeMap<u64, f64>;

fn measure(step: &Step, variant: &Variant, mut sweep: Command) -> Result<Times> {
    let table = match &variant.setting {
        Some(setting) => step.record(sweep.env(setting.name, setting.value))?.printed,
        None => step.run(&mut sweep)?,
    };
    let mut times = Times::new();
    for row in table.lines().filter_map(|line| line.strip_prefix("all_reduce")) {
        if let [bytes, micros, ..] = row.split_whitespace().collect::<Vec<_>>()[..] {
            times.insert(bytes.parse()?, micros.parse()?);
        }
    }
    Ok(times)
}

/// Compares each variant's best round with the first variant's. A round has the times of every variant.
fn table(title: &str, variants: &[Variant], rounds: &[&[Times]]) -> String {
    let mut table = format!("{title} against {}\n{:>14}{:>14}", variants[0].name, "bytes", "us");
    for variant in &variants[1..] {
        table += &format!("{:>15}", variant.name);
    }
    for bytes in rounds[0][0].keys() {
        let best = |variant: usize| {
            rounds.iter().filter_map(|round| round[variant].get(bytes).copied()).fold(f64::INFINITY, f64::min)
        };
        table += &format!("\n{bytes:>14}{:>14.1}", best(0));
        for variant in 1..variants.len() {
            table += &format!("{:>+14.1}%", (best(variant) / best(0) - 1.0) * 100.0);
        }
    }
    table
}

/// With the algorithm and the protocol that NCCL chooses for each size.
pub fn as_tuned(step: &Step) -> Result<Outcome> {
    let Some(library) = step.args.nccl.as_deref() else { return Ok(Outcome::Skipped("it needs --nccl".to_owned())) };
    let mut variants = Vec::new();
    if let Some(library) = step.args.stock.as_deref() {
        variants.push(Variant { name: "stock", library, setting: None });
    }
    variants.push(Variant { name: "probes off", library, setting: None });
    variants.push(Variant { name: "default", library, setting: Some(DEFAULT) });
    variants.push(Variant { name: "all in detail", library, setting: Some(ALL_IN_DETAIL) });
    let time = |variant: &Variant| measure(step, variant, all_reduces(step, Some(variant.library))?);
    let rounds = step.in_rounds(|| variants.iter().map(time).collect::<Result<Vec<_>>>())?;
    let rounds: Vec<&[Times]> = rounds.iter().map(Vec::as_slice).collect();
    Ok(Outcome::Passed(table("slowdown of all-reduce", &variants, &rounds)))
}

fn ring_all_reduces(step: &Step, library: &Path, protocol: &str) -> Result<Command> {
    let mut command = sweep(step, Some(library))?;
    command.env("NCCL_ALGO", "Ring").env("NCCL_PROTO", protocol).arg("--ops=all_reduce").args(COUNTED_SIZES);
    command.args(match step.machine.gpus {
        _ if step.args.quick => ["--max=1024", "--iterations=3"],
        // From one burst to the next, so that the default's share of calls has detail.
        Some(2..) => ["--max=4194304", "--iterations=1009"],
        _ => ["--max=4194304", "--iterations=50"],
    });
    Ok(command)
}

/// The timed form of `tests/bench/instructions`.
pub fn by_protocol(step: &Step) -> Result<Outcome> {
    let Some(library) = step.args.nccl.as_deref() else { return Ok(Outcome::Skipped("it needs --nccl".to_owned())) };
    let baseline = match step.args.stock.as_deref() {
        Some(library) => Variant { name: "stock", library, setting: None },
        None => Variant { name: "probes off", library, setting: None },
    };
    let variants = [
        baseline,
        Variant { name: "detail off", library, setting: Some(DETAIL_OFF) },
        Variant { name: "default", library, setting: Some(DEFAULT) },
    ];
    let time =
        |variant: &Variant, protocol: &str| measure(step, variant, ring_all_reduces(step, variant.library, protocol)?);

    let mut protocols = vec!["Simple", "LL"];
    let mut found = Vec::new();
    // LL128 relies on stores of 128 bytes, which not every link delivers whole.
    match time(&variants[0], "LL128") {
        Ok(_) => protocols.push("LL128"),
        Err(error) => found.push(format!("LL128 is left out, since it fails with {}: {error}", variants[0].name)),
    }
    let time_all = |protocol: &&str| variants.iter().map(|variant| time(variant, protocol)).collect::<Result<Vec<_>>>();
    let rounds = step.in_rounds(|| protocols.iter().map(time_all).collect::<Result<Vec<_>>>())?;
    for (index, protocol) in protocols.iter().enumerate() {
        let rounds: Vec<&[Times]> = rounds.iter().map(|round| round[index].as_slice()).collect();
        found.push(table(&format!("slowdown of ring all-reduce with {protocol}"), &variants, &rounds));
    }
    Ok(Outcome::Passed(found.join("\n")))
}
