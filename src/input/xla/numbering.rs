//! Gives each device its rank. JAX numbers its devices process by process, and a profile doesn't say which process it is.

use super::profile::Profile;
use crate::input::warnings::Warnings;
use crate::model::{Interval, LocalTime, Rank};
use rustc_hash::FxHashMap;
use std::path::PathBuf;

pub struct NumberedProfile {
    pub profile: Profile,
    /// One for each device, and one for a profile without any.
    pub ranks: Vec<Rank>,
}

/// The devices of one process, as far as profiles tell processes apart.
#[derive(PartialEq, Eq, Hash)]
struct Devices {
    host: Option<String>,
    pid: Option<u32>,
    ordinals: Vec<u32>,
}

struct Taken {
    ranks: Vec<Rank>,
    time: Option<Interval<LocalTime>>,
}

pub fn number(mut profiles: Vec<Profile>, warnings: &mut Warnings) -> Vec<NumberedProfile> {
    leave_out_bystanders(&mut profiles, warnings);
    profiles.sort_by_cached_key(order);
    let most_devices = profiles.iter().map(|profile| profile.devices.len()).max().unwrap_or(0);
    let mut taken: FxHashMap<Devices, Taken> = FxHashMap::default();
    let mut numbered = Vec::new();
    let mut processes = 0;
    let mut next = 0;
    for profile in profiles {
        let ordinals = Vec::from_iter(profile.devices.iter().map(|device| device.ordinal));
        let devices = Devices { host: profile.host.clone(), pid: profile.pid, ordinals };
        let time = profile.extent().filter(|_| profile.has_wall_clock);
        let ranks = match taken.get(&devices).filter(|earlier| are_apart(earlier.time, time)) {
            Some(earlier_window) => earlier_window.ranks.clone(),
            None => {
                let ranks = Vec::from_iter((next..).take(profile.devices.len().max(1)).map(Rank));
                // The devices that a damaged file has lost keep their numbers.
                next += ranks.len().max(if profile.is_damaged { most_devices } else { 0 }) as u32;
                processes += 1;
                ranks
            }
        };
        taken.insert(devices, Taken { ranks: ranks.clone(), time });
        numbered.push(NumberedProfile { profile, ranks });
    }
    if processes > 1 {
        warnings.add(
            "JAX's profiles don't say which process they are of, so the ranks, and with them the members of groups \
             that span processes, are a guess: they go by the names of the hosts, and then by GPU and path",
        );
    } else {
        number_by_ordinals(&mut numbered);
    }
    numbered
}

/// In a job of one process, a device's ordinal is its id, also if other devices are idle.
fn number_by_ordinals(windows: &mut [NumberedProfile]) {
    for NumberedProfile { profile, ranks } in windows {
        let ordinals = Vec::from_iter(profile.devices.iter().map(|device| Rank(device.ordinal)));
        if !ordinals.is_empty() && ordinals.is_sorted_by(|a, b| a < b) {
            *ranks = ordinals;
        }
    }
}

fn leave_out_bystanders(profiles: &mut Vec<Profile>, warnings: &mut Warnings) {
    let any_has_devices = profiles.iter().any(|profile| !profile.devices.is_empty());
    for profile in profiles.extract_if(.., |profile| any_has_devices && profile.devices.is_empty()) {
        warnings.add(format!("{}: left out, since nothing ran on its devices", profile.path.display()));
    }
}

/// A shorter name comes first, so that node9 is before node10.
fn order(profile: &Profile) -> (usize, String, Option<u32>, usize, PathBuf) {
    let host = profile.host.clone().unwrap_or_default();
    let first_device = profile.devices.first().map(|device| device.ordinal);
    (host.len(), host, first_device, profile.path.as_os_str().len(), profile.path.clone())
}

fn are_apart(a: Option<Interval<LocalTime>>, b: Option<Interval<LocalTime>>) -> bool {
    a.zip(b).is_some_and(|(a, b)| !a.overlaps(b))
}
