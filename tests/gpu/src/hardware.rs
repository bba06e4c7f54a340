//! The step that holds the recorded set-up and health against NCCL's own log, and prints them with `doctor`'s checks.

use crate::step::{Outcome, Step};
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::path::Path;
use std::process::Command;

/// Every real GPU's driver has these.
const ON_ANY_GPU: [(&str, &str); 3] = [("setup", "driver"), ("setup", "pcie_most_width"), ("health", "most_celsius")];

fn cclscope(step: &Step) -> Command {
    Command::new(step.machine.file("cclscope"))
}

fn report(step: &Step, input: &Path) -> Result<Value> {
    Ok(serde_json::from_str(&step.run(cclscope(step).args(["report", "--json"]).arg(input))?)?)
}

pub fn recorded(step: &Step) -> Result<Outcome> {
    let capture = tempfile::tempdir()?;
    let logs = tempfile::tempdir()?;
    let mut sweep = step.machine.sample("nccl_sweep")?;
    sweep.args(["--ranks=2", "--ops=all_reduce,send_recv", "--min=4096", "--max=4096"]);
    sweep.env("NCCL_DEBUG", "INFO").env("NCCL_DEBUG_FILE", logs.path().join("nccl.%p.log"));
    step.run(&mut step.under_cclscope(sweep.env("CCLSCOPE_HEALTH_EVERY", "0.1"), None, capture.path()))?;
    let recorded = report(step, capture.path())?;
    let logged = report(step, logs.path())?;

    let ours = &recorded["communicators"][0];
    let theirs = &logged["communicators"][0];
    let mut found = if ours["transports"].is_null() {
        format!("the connections of {} are not recorded", ours["library"])
    } else {
        for column in ["channels", "transports"] {
            ensure!(
                ours[column] == theirs[column],
                "{column}: {} recorded, and {} logged",
                ours[column],
                theirs[column]
            );
        }
        format!("{} channels over {}, as in the library's log", ours["channels"], ours["transports"])
    };
    for table in ["connections", "setup", "health"] {
        found += &format!("\n{table}: {}", recorded[table][0]);
    }
    for (table, column) in ON_ANY_GPU {
        ensure!(step.machine.is_emulated() || !recorded[table][0][column].is_null(), "{table} lacks {column}\n{found}");
    }
    let doctor = step.run(cclscope(step).arg("doctor"))?;
    let checks = doctor.find("Checks of this node").context("doctor made no checks")?;
    Ok(Outcome::Passed(format!("{found}\n{}", &doctor[checks..])))
}
