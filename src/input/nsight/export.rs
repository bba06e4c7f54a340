//! Reads one SQLite export into its processes.

use super::reading::Reading;
use crate::input::parsed::Wanted;
use crate::input::profiled::process::ProfiledProcess;
use crate::input::sqlite::Database;
use anyhow::{Result, bail};
use std::path::Path;

pub struct Export {
    pub processes: Vec<ProfiledProcess>,
    pub report: Option<String>,
    pub warnings: Vec<String>,
}

pub fn read(path: &Path, wanted: Wanted) -> Result<Export> {
    let database = Database::open(path)?;
    let mut reading = Reading::new(&database, wanted);
    let outcome = reading.session.read(&database);
    reading.go_on_after(outcome);
    super::cuda::read(&mut reading);
    super::nvtx::read(&mut reading);

    let Reading { session, mut processes, mut warnings, .. } = reading;
    processes.retain(|_, process| process.extent.is_some());
    if processes.is_empty() {
        let cause = "it has no CUDA or NVTX events: run nsys profile with --trace=cuda,nvtx";
        bail!("{}", warnings.first().map_or(cause, String::as_str));
    }
    warnings.dedup();
    for (key, process) in &mut processes {
        process.path = path.to_owned();
        process.host = session.host.clone();
        process.pid = Some(key.pid());
        // Each session calibrates its own counter against the wall clock, so two on one host need not agree.
        process.clock = format!("nsys {} {}", session.host.as_deref().unwrap_or("-"), session.start.unwrap_or(0));
        process.launch = session.launch;
        process.device_names = session.device_names.clone();
    }
    Ok(Export { processes: processes.into_values().collect(), report: session.report, warnings })
}
