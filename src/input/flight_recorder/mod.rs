//! The dumps of PyTorch's Flight Recorder: each rank's latest calls, as a pickle or as JSON.

mod calls;
mod crashes;
mod dump;
mod fields;
mod frames;
mod groups;
mod numbering;
mod status;

use super::format::{Candidate, Description, Format, Input, Options, Origin, Runs};
use super::parsed::{self, Parsed, Wanted};
use super::ranks::RankLists;
use super::{pickle, text, words};
use crate::model::{Rank, Shows, rank_list};
use anyhow::{Result, anyhow};
use dump::{Dump, rank_of};
use groups::{Dumps, JoinedGroup};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use std::collections::{BTreeSet, btree_map};
use std::path::{Path, PathBuf};

pub const FORMAT: Format = Format { name: "a Flight Recorder dump", recognises, open, runs: RUNS };
const RUNS: Runs = Runs::ByFile { place: |file| Some(rank_of(file.path)?.to_string()), origin };

/// The description of the group that has all ranks.
const DEFAULT_GROUP: &str = "default_pg";

fn recognises(file: &Candidate) -> Result<bool> {
    let has_groups = match file.first_byte()? {
        Some(pickle::FIRST_BYTE) => file.has("pg_config")?,
        // A PyTorch trace has that key too.
        Some(b'{') => file.has("pg_config")? && (file.has("pg_status")? || file.has("entries")?),
        _ => return Ok(false),
    };
    Ok(has_groups || file.has("collective_seq_id")?)
}

fn origin(path: &Path) -> Result<Origin> {
    let time = fields::parse(&text::read(path, None)?.bytes, |fields| Ok(dump::time_of(&fields.entries)))?;
    Ok(Origin { time, ..Origin::default() })
}

fn open(files: Vec<PathBuf>, _: &Options, earlier: &[&Description]) -> Result<Box<dyn Input>> {
    let shows = Shows { pending_operations: true, instant_calls: true, ..Shows::LEAST };
    Ok(parsed::input(shows, earlier, move |wanted| Ok(parse(&files, wanted))))
}

fn parse(files: &[PathBuf], wanted: Wanted) -> Parsed {
    let mut parsed = Parsed::default();
    let all = read_dumps(files, wanted, &mut parsed);
    let mut with_files = crashes::ranks_with_files(files);
    let mut dumps = Dumps::new();
    for (is_earlier, dump) in crashes::from_earlier_runs(&all).into_iter().zip(all) {
        if is_earlier {
            with_files.remove(&dump.rank);
            parsed.warnings.add(format!("{}: left out, since an earlier run or crash wrote it", dump.path.display()));
        } else if let btree_map::Entry::Vacant(place) = dumps.entry(dump.rank) {
            place.insert(dump);
        } else {
            parsed.leave_out(&dump.path, anyhow!("another dump is of rank {} too", dump.rank));
        }
    }
    let groups = join_groups(&mut dumps);
    let members = groups.iter().flat_map(|group| &group.members);
    parsed.silent_ranks.extend(members.filter(|rank| !dumps.contains_key(rank) && !with_files.contains(rank)));
    add_groups(groups, &dumps, &mut parsed);
    for (rank, dump) in dumps {
        let parsed = parsed.rank(rank);
        parsed.info.first_span = dump.time.map(|time| time.start);
        parsed.spans = dump.spans;
    }
    parsed
}

fn read_dumps(files: &[PathBuf], wanted: Wanted, parsed: &mut Parsed) -> Vec<Dump> {
    let lists = RankLists::default();
    let outcomes: Vec<Result<Dump>> = files.par_iter().map(|path| Dump::read(path, wanted, &lists)).collect();
    let mut dumps = Vec::new();
    for (path, outcome) in files.iter().zip(outcomes) {
        match outcome {
            Ok(dump) => dumps.push(dump),
            Err(cause) => parsed.leave_out(path, cause),
        }
    }
    dumps
}

/// Takes the groups out of the dumps. They come in the order in which the ranks first name them.
fn join_groups(dumps: &mut Dumps) -> Vec<JoinedGroup> {
    let mut groups: Vec<JoinedGroup> = Vec::new();
    let mut places = FxHashMap::default();
    for (&rank, dump) in dumps.iter_mut() {
        for group in dump.groups.drain(..) {
            let place = *places.entry(group.name.clone()).or_insert(groups.len());
            if place == groups.len() {
                groups.push(JoinedGroup { name: group.name.clone(), ..JoinedGroup::default() });
            }
            let joined = &mut groups[place];
            if joined.list.is_none() {
                joined.list = group.members.clone();
            }
            joined.by_rank.insert(rank, group);
        }
    }
    for group in &mut groups {
        group.members = members(group, dumps);
    }
    groups
}

/// Gloo's dumps list no members. Its default group has all ranks, and the others are known by their calls.
fn members(group: &JoinedGroup, dumps: &Dumps) -> BTreeSet<Rank> {
    let mut members = BTreeSet::from_iter(group.by_rank.keys().copied());
    if let Some(list) = &group.list {
        members.extend(list.ranks.iter());
    } else if group.by_rank.values().any(|own| own.description.as_deref() == Some(DEFAULT_GROUP)) {
        members.extend(dumps.keys());
        // If most ranks below the highest have no dump, the numbers in the names may be no ranks.
        if let Some(highest) = dumps.keys().last().filter(|highest| (highest.0 as usize) < 2 * dumps.len()) {
            members.extend((0..highest.0).map(Rank));
        }
    }
    members
}

fn add_groups(mut groups: Vec<JoinedGroup>, dumps: &Dumps, parsed: &mut Parsed) {
    let mut has_guesses = false;
    let mut outdated = BTreeSet::new();
    let mut with_unknown_peers = BTreeSet::new();
    for group in &mut groups {
        has_guesses |= group.number_calls(dumps);
        group.find_gloo_failures(dumps);
        outdated.extend(group.outdated_ranks(dumps));
        with_unknown_peers.extend(group.ranks_with_unknown_peers());
    }
    for mut group in groups {
        group.mark_outdated(&outdated);
        let comm = parsed.comms.named(&group.name);
        group.add_entries(comm, &mut parsed.entries);
        let info = &mut parsed.comms[comm];
        info.reached = group.reached(dumps);
        info.reached.retain(|rank, _| !outdated.contains(rank));
        info.size = group.list.map(|list| list.ranks.len() as u32);
        info.members = group.members;
        if let Some((_, first)) = group.by_rank.pop_first() {
            info.role = first.description.as_deref().and_then(words::role);
            info.description = first.description;
            info.library = first.library;
        }
    }
    if has_guesses {
        parsed.notes.push(
            "The dumps lack older entries, so a send is matched with its receive by counting from the last that each \
             end has completed. The numbers of such operations are not the job's."
                .to_owned(),
        );
    }
    if !with_unknown_peers.is_empty() {
        parsed.warnings.add(format!(
            "the dump of rank {} has sends or receives that name no peer. They are left out, with any hang in them",
            rank_list(with_unknown_peers)
        ));
    }
    if !outdated.is_empty() {
        parsed.warnings.add(format!(
            "other ranks have completed collectives that the dump of rank {} doesn't have, so it was written earlier \
             than theirs, or an abort ended those. What was pending in it counts for no hang",
            rank_list(outdated)
        ));
    }
}
