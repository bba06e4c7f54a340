//! The profiles of JAX and XLA: `HOST.xplane.pb`, and the JSON that is made of it. A file holds one process, and each of
//! that process's devices is a rank.

mod comms;
mod files;
mod groups;
mod hlo;
mod json;
mod lanes;
mod numbering;
mod operations;
mod profile;
mod xplane;

use super::format::{Candidate, Description, Format, Input, Options, Runs};
use super::parsed::{self, Parsed, Wanted};
use super::{kineto, npkit, text};
use crate::model::Shows;
use anyhow::Result;
use comms::DeviceComms;
use profile::Profile;
use rayon::prelude::*;
use std::path::{Path, PathBuf};

pub const FORMAT: Format =
    Format { name: "a JAX profile", recognises, open, runs: Runs::ByFile { place: |_| None, origin: files::origin } };

fn recognises(file: &Candidate) -> Result<bool> {
    // An NPKit dump has thousands of binary files, which needn't be opened.
    Ok(!npkit::has_name_of_dump_file(file.path) && (xplane::starts(file.start()?) || kineto::is_of_xla(file)?))
}

fn open(files: Vec<PathBuf>, _: &Options, earlier: &[&Description]) -> Result<Box<dyn Input>> {
    let shows = Shows { every_operation: true, ..Shows::LEAST };
    Ok(parsed::input(shows, earlier, move |wanted| Ok(parse_all(&files, wanted))))
}

fn read(path: &Path, wanted: Wanted) -> Result<Profile> {
    let file = text::map(path)?;
    let mut profile = if xplane::starts(&file.bytes) { xplane::read(file, wanted) } else { json::read(&file, wanted)? };
    profile.settle_devices()?;
    profile.host = profile.host.or_else(|| files::host_in_name(path));
    profile.path = path.to_owned();
    Ok(profile)
}

/// Reads the fullest form of each profile. The next form stands in for one that can't be read.
fn read_all(paths: &[PathBuf], wanted: Wanted, parsed: &mut Parsed) -> Vec<Profile> {
    let read_forms = |forms: Vec<&Path>| {
        let mut outcomes = Vec::new();
        for path in forms {
            outcomes.push((path.to_owned(), read(path, wanted)));
            if outcomes.last().is_some_and(|(_, outcome)| outcome.is_ok()) {
                break;
            }
        }
        outcomes
    };
    let outcomes: Vec<_> = files::by_profile(paths).into_par_iter().flat_map_iter(read_forms).collect();
    let mut profiles = Vec::new();
    for (path, outcome) in outcomes {
        match outcome {
            Ok(profile) => profiles.push(profile),
            Err(cause) => parsed.leave_out(&path, cause),
        }
    }
    profiles
}

fn parse_all(paths: &[PathBuf], wanted: Wanted) -> Parsed {
    let mut parsed = Parsed::default();
    let profiles = read_all(paths, wanted, &mut parsed);
    parsed.has_own_clock = profiles.iter().any(|profile| !profile.has_wall_clock);
    let numbered = numbering::number(profiles, &mut parsed.warnings);
    let mut comms = DeviceComms::new(numbered.iter().flat_map(|process| process.ranks.iter().copied()));
    for process in numbered {
        for warning in &process.profile.warnings {
            parsed.warnings.add(format!("{}: {warning}", process.profile.path.display()));
        }
        lanes::add(process, &mut comms, wanted, &mut parsed);
    }
    if parsed.comms.iter().any(|comm| comm.is_mixed) {
        let note = "The profile doesn't have the HLO of some operations, so their sizes are unknown, and they are matched \
                    by order and time as if all devices took part. Only xplane.pb has the HLO, and a kernel in a command \
                    buffer may not name its instruction: XLA_FLAGS=--xla_gpu_enable_command_buffer= turns those off.";
        parsed.notes.push(note.to_owned());
    }
    parsed
}
