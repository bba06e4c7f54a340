//! What an export says about its profiling session as a whole.

use crate::input::profiled::process::{self, DeviceNumber, LaunchedAs};
use crate::input::sqlite::{Database, Field};
use crate::model::{Interval, LocalTime};
use anyhow::Result;
use rustc_hash::FxHashMap;

/// A time after this, which is over two years, counts from 1970: the export was made with `--ts-normalize`.
const LATEST_RELATIVE_TIME: i64 = 1 << 56;
/// Stands for the start of a session whose export doesn't give it. An event may be a little before the start.
const UNKNOWN_START: i64 = 3_600_000_000_000;

#[derive(Default)]
pub struct Session {
    pub id: Option<String>,
    pub host: Option<String>,
    pub start: Option<i64>,
    /// The name of the report that it was exported from.
    pub report: Option<String>,
    pub launch: LaunchedAs,
    pub device_names: FxHashMap<DeviceNumber, String>,
}

impl Session {
    /// Keeps what it has read before any damage.
    pub fn read(&mut self, database: &Database) -> Result<()> {
        database.each_row("TARGET_INFO_SESSION_START_TIME", ["utcEpochNs"], |[start]| self.start = start.number())?;
        let mut variables = Vec::new();
        database.each_row("TARGET_INFO_SYSTEM_ENV", ["name", "value"], |[name, value]| match name.bytes() {
            Some(b"Hostname") => self.host = value.text().map(String::from),
            Some(b"DeviceEnvironment") => {
                variables.extend(value.text().unwrap_or_default().split(';').map(String::from))
            }
            _ => {}
        })?;
        let mut command = Vec::new();
        database.each_row("META_DATA_CAPTURE", ["name", "value"], |[name, value]| {
            let value = value.text().unwrap_or_default().into_owned();
            match &*name.text().unwrap_or_default() {
                "PROFILING_SESSION_UUID" => self.id = Some(value).filter(|id| !id.is_empty()),
                "PROCESS_0:ENVIRONMENT_VARIABLE" => variables.push(value),
                name if name == "PROCESS_0:COMMAND" || name.starts_with("PROCESS_0:ARGUMENT_") => command.push(value),
                _ => {}
            }
        })?;
        self.launch = LaunchedAs::from_environment(|name| number_in(&variables, name));
        self.launch.is_whole_job =
            is_torchrun_on_one_host(&command) && self.launch.job_size.is_none_or(|size| size == 1);
        database.each_row("META_DATA_EXPORT", ["name", "value"], |[name, value]| {
            if name.bytes() == Some(b"EXPORT_PARAM_INPUT_FILE") {
                self.report = value.text().map(String::from);
            }
        })?;
        database.each_row("TARGET_INFO_GPU", ["id", "name"], |[id, name]| {
            if let (Some(id), Some(name)) = (id.number(), name.text()) {
                self.device_names.insert(DeviceNumber(id), format!("GPU {id}: {name}"));
            }
        })
    }

    fn absolute(&self, time: Field) -> Option<i64> {
        let time: i64 = time.number()?;
        if time > LATEST_RELATIVE_TIME { Some(time) } else { time.checked_add(self.start.unwrap_or(UNKNOWN_START)) }
    }

    pub fn interval(&self, start: Field, end: Field) -> Option<Interval<LocalTime>> {
        process::interval(self.absolute(start)?, self.absolute(end)?)
    }
}

/// The variables are like `RANK=1` or `RANK="1"`, and a later one counts.
fn number_in(variables: &[String], name: &str) -> Option<u32> {
    let value = variables.iter().rev().find_map(|variable| variable.strip_prefix(name)?.strip_prefix('='))?;
    value.trim_matches('"').parse().ok()
}

fn is_torchrun_on_one_host(command: &[String]) -> bool {
    let words = Vec::from_iter(command.iter().flat_map(|argument| argument.split('=')));
    let is_torchrun =
        words.iter().take(3).any(|word| word.ends_with("torchrun") || word.starts_with("torch.distributed."));
    let hosts = words.iter().skip_while(|&&word| word != "--nnodes").nth(1);
    is_torchrun && hosts.is_none_or(|&hosts| hosts == "1" || hosts == "1:1")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn torchrun_has_one_host_unless_it_is_given_more() {
        for (command, expected) in [
            ("/opt/bin/torchrun --nproc_per_node=8 train.py", true),
            ("python -m torch.distributed.run --nnodes 1 train.py", true),
            ("torchrun --nnodes=2 train.py", false),
            ("python train.py", false),
        ] {
            assert_eq!(is_torchrun_on_one_host(&Vec::from_iter(command.split(' ').map(String::from))), expected);
        }
    }
}
