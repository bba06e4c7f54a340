//! Numbers the ranks. A profiler knows processes and GPUs, and a rank is one process's use of one GPU.

use super::process::{DeviceNumber, Membership, ProfiledProcess};
use crate::input::ranks::{FreeRanks, rank_in_name, rank_in_path};
use crate::model::{Rank, rank_list};
use rustc_hash::{FxHashMap, FxHashSet};
use std::borrow::Cow;
use std::path::Path;

/// A rank, before it has a number.
pub struct Seat<'a> {
    pub process: &'a ProfiledProcess,
    /// None for a process without any work on a GPU.
    pub device: Option<DeviceNumber>,
    pub is_alone_in_process: bool,
}

impl Seat<'_> {
    pub fn memberships(&self) -> impl Iterator<Item = &Membership> {
        self.process.memberships.iter().filter(|member| self.is_alone_in_process || member.device == self.device)
    }
}

pub struct Numbering {
    /// One for each seat.
    pub ranks: Vec<Rank>,
    /// No rank of the job is missing from the input.
    pub is_whole_job: bool,
    pub warning: Option<String>,
}

pub fn number(seats: &[Seat]) -> Numbering {
    let launched = Launched::new(seats);
    let from_launcher = Vec::from_iter(seats.iter().map(|seat| launched.rank(seat)));
    let from_names = Vec::from_iter(seats.iter().map(|seat| launched.rank_in_name(seat)));
    let stated = [&from_launcher, &from_largest_comm(seats), &from_names].into_iter().find_map(|ranks| distinct(ranks));
    let is_whole_job = launched.is_whole_job(seats);
    match stated {
        Some(ranks) => Numbering { ranks, is_whole_job, warning: None },
        None => guess(seats, &from_launcher, is_whole_job),
    }
}

/// The ranks, if every seat has one of its own.
fn distinct(ranks: &[Option<Rank>]) -> Option<Vec<Rank>> {
    let ranks: Vec<Rank> = ranks.iter().copied().collect::<Option<_>>()?;
    (FxHashSet::from_iter(&ranks).len() == ranks.len()).then_some(ranks)
}

/// A file's environment and name tell a rank only if the file has one rank. Otherwise they are those of a launcher.
struct Launched<'a> {
    seats_in_file: FxHashMap<&'a Path, usize>,
}

impl<'a> Launched<'a> {
    fn new(seats: &[Seat<'a>]) -> Launched<'a> {
        let mut seats_in_file = FxHashMap::default();
        for seat in seats {
            *seats_in_file.entry(seat.process.path.as_path()).or_default() += 1;
        }
        Launched { seats_in_file }
    }

    fn is_alone_in_file(&self, seat: &Seat) -> bool {
        self.seats_in_file[seat.process.path.as_path()] == 1
    }

    fn rank(&self, seat: &Seat) -> Option<Rank> {
        seat.process.launch.rank.filter(|_| self.is_alone_in_file(seat))
    }

    fn rank_in_name(&self, seat: &Seat) -> Option<Rank> {
        rank_in_path(&seat.process.path).filter(|_| self.is_alone_in_file(seat))
    }

    fn is_whole_job(&self, seats: &[Seat]) -> bool {
        seats.iter().all(|seat| {
            let launch = seat.process.launch;
            let has_every_process = self.is_alone_in_file(seat) && launch.job_size == Some(seats.len() as u32);
            has_every_process || (launch.is_whole_job && self.seats_in_file.len() == 1)
        })
    }
}

/// Each seat's position in the largest communicator that has all the seats.
fn from_largest_comm(seats: &[Seat]) -> Vec<Option<Rank>> {
    let mut counts: FxHashMap<u64, usize> = FxHashMap::default();
    for member in seats.iter().flat_map(Seat::memberships) {
        *counts.entry(member.comm).or_default() += 1;
    }
    let of_first_seat = seats.iter().take(1).flat_map(Seat::memberships);
    let shared = of_first_seat.filter(|member| counts[&member.comm] >= seats.len());
    // A job makes the communicator of all its ranks first, and `min_by_key` takes the first of equals.
    let largest = shared.min_by_key(|member| std::cmp::Reverse(member.size)).map(|member| member.comm);
    let mut ranks = Vec::new();
    for seat in seats {
        let mut in_largest = seat.memberships().filter(|member| Some(member.comm) == largest);
        ranks.push(in_largest.find_map(|member| member.position).map(Rank));
    }
    ranks
}

/// Launchers number the ranks host by host, in the order of the GPUs.
fn guess(seats: &[Seat], stated: &[Option<Rank>], is_whole_job: bool) -> Numbering {
    let mut claims: FxHashMap<Rank, usize> = FxHashMap::default();
    for &rank in stated.iter().flatten() {
        *claims.entry(rank).or_default() += 1;
    }
    let mut ranks = Vec::from_iter(stated.iter().map(|rank| rank.filter(|rank| claims[rank] == 1)));
    let mut free = FreeRanks::default();
    for &rank in ranks.iter().flatten() {
        free.take(rank);
    }
    let mut unnumbered = Vec::from_iter((0..seats.len()).filter(|&index| ranks[index].is_none()));
    let machines = machine_names(seats);
    unnumbered.sort_by_cached_key(|&index| {
        let Seat { process, device, .. } = seats[index];
        // A shorter name comes first, so that node9 is before node10.
        (machines[index].len(), &machines[index], device, rank_in_name(&process.path), process.pid)
    });
    let mut guessed = Vec::new();
    for index in unnumbered {
        guessed.push(*ranks[index].insert(free.take_from(Rank(0))));
    }
    let warning = (seats.len() > 1).then(|| {
        format!(
            "the input doesn't say which rank a process is, so the numbers of rank {} are a guess, in the order of \
             hosts, GPUs and process ids",
            rank_list(guessed)
        )
    });
    Numbering { ranks: ranks.into_iter().flatten().collect(), is_whole_job, warning }
}

/// For each seat, its host. Where that is unknown, the seats that share a clock are on one host, or else those in a folder.
fn machine_names<'a>(seats: &[Seat<'a>]) -> Vec<Cow<'a, str>> {
    let mut seats_on_clock: FxHashMap<&str, usize> = FxHashMap::default();
    for seat in seats {
        *seats_on_clock.entry(&seat.process.clock).or_default() += 1;
    }
    let mut names = Vec::new();
    for &Seat { process, .. } in seats {
        names.push(match &process.host {
            Some(host) => host.into(),
            None if seats_on_clock[process.clock.as_str()] > 1 => process.clock.as_str().into(),
            None => process.path.parent().unwrap_or(&process.path).to_string_lossy(),
        });
    }
    names
}
