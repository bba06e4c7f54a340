//! Finds the dumps that an earlier crash left behind, and the ranks that wrote no dump.
//!
//! A rank overwrites its dump at each crash. One that writes none, as the culprit often doesn't, leaves its old file
//! among the new ones.

use super::dump::{Dump, Group, rank_of};
use crate::model::{Nanos, Rank, op};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// Two hosts' wall clocks differ by less than this.
const LARGEST_CLOCK_SKEW: Nanos = 60_000_000_000;
/// A rank may get so many collectives ahead of a peer that has stopped: as the root of broadcasts, or with calls that
/// gloo fails one after the other.
pub const MOST_CALLS_AHEAD: u64 = 64;

/// A group in the dump whose last call is the newest among those of its members.
struct Newest<'a> {
    dump: &'a Dump,
    group: &'a Group,
}

/// For each dump, whether it is from an earlier run than another.
pub fn from_earlier_runs(dumps: &[Dump]) -> Vec<bool> {
    let mut newest: FxHashMap<&str, Newest> = FxHashMap::default();
    for dump in dumps {
        for group in &dump.groups {
            let known = newest.entry(&group.name).or_insert(Newest { dump, group });
            if dump.time.map(|time| time.end) > known.dump.time.map(|time| time.end) {
                *known = Newest { dump, group };
            }
        }
    }
    let is_earlier = |dump: &Dump| dump.groups.iter().any(|group| contradicts(dump, group, &newest[&*group.name]));
    dumps.iter().map(is_earlier).collect()
}

/// Whether, long after a dump's last call, another rank has either called a collective that this dump has completed, or
/// completed collectives that this dump never called. Neither can happen in one run to a rank that has stopped.
fn contradicts(dump: &Dump, group: &Group, newest: &Newest) -> bool {
    let Some(time) = dump.time.filter(|_| !group.calls.p2p_counts_as_collective) else { return false };
    let long_after = Some(time.end + dump.timeout.max(LARGEST_CLOCK_SKEW));
    let own = &group.calls.collectives;
    let theirs = &newest.group.calls.collectives;
    let later = &theirs[theirs.partition_point(|call| call.time <= long_after)..];
    let (Some(last), Some(first_later), Some(last_later)) = (own.last(), later.first(), later.last()) else {
        return false;
    };
    let first_pending = own.iter().find(|call| call.outcome.is_pending());
    // Gloo's last call may have timed out, and look like the others.
    let first_in_doubt = first_pending.unwrap_or(last).seq;
    let reached = later.iter().find(|call| call.outcome.is_pending()).unwrap_or(last_later).seq;
    let repeats = op::synchronises(first_later.op) && first_later.seq < first_in_doubt;
    let began_anew = first_later.seq.saturating_add(MOST_CALLS_AHEAD) < first_in_doubt;
    repeats || began_anew || reached > last.seq.saturating_add(MOST_CALLS_AHEAD)
}

/// The ranks that have a file which is named like the dumps and lies beside them. That file may be empty, be damaged,
/// or not have been asked for, and none of that speaks against its rank.
pub fn ranks_with_files(dumps: &[PathBuf]) -> BTreeSet<Rank> {
    let patterns = FxHashSet::from_iter(dumps.iter().map(|path| pattern(path)));
    let folders = FxHashSet::from_iter(dumps.iter().filter_map(|path| path.parent()));
    let mut ranks = BTreeSet::new();
    for folder in folders {
        // The folder of a bare name is empty.
        let Ok(siblings) = Path::new(".").join(folder).read_dir() else { continue };
        let paths = siblings.flatten().map(|sibling| sibling.path());
        ranks.extend(paths.filter(|path| patterns.contains(&pattern(path))).filter_map(|path| rank_of(&path)));
    }
    ranks
}

/// A file's name without its digits and its extensions.
fn pattern(path: &Path) -> String {
    path.file_prefix().unwrap_or_default().to_string_lossy().replace(|c: char| c.is_ascii_digit(), "")
}
