//! Sorts the files of one format into runs.
//!
//! Files stay together unless something parts them. First, files that no id links are parted if their times are apart.
//! Then the tree of folders is gathered from its leaves: the contents of a folder are one run unless two of its files
//! clash, by holding the same place or by using one host at different times. So hosts' folders join, and a run's folder is never torn apart by another run.

use super::InputFile;
use crate::input::format::Origin;
use crate::model::{Interval, LocalTime, Nanos};
use anyhow::Result;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

/// Parts of one job may write their only records so far apart. Starting a job again takes longer.
const LEAST_PAUSE: Nanos = 2_000_000_000;
/// One run has no more on one host, so a file is held against only so many of the latest. That keeps the time linear.
const MOST_FILES_OF_HOST: usize = 128;

pub struct Run {
    /// Indices among the files, in ascending order.
    pub files: Vec<usize>,
    /// When its last file began.
    pub start: Option<LocalTime>,
}

/// The runs, oldest first. Runs without times are in the order of their paths. `files` must be in that order too.
pub fn into_runs(files: &[InputFile], origin: fn(&Path) -> Result<Origin>) -> Vec<Run> {
    let mut places = FxHashSet::default();
    if files.len() == 1 || files.iter().all(|file| file.place.as_ref().is_some_and(|place| places.insert(place))) {
        return vec![Run { files: Vec::from_iter(0..files.len()), start: None }];
    }
    let origins = files.par_iter().map(|file| origin(&file.path).unwrap_or_default()).collect();
    Splitter { files, origins }.runs()
}

struct Splitter<'a> {
    files: &'a [InputFile],
    origins: Vec<Origin>,
}

/// Files of one run that stay together.
struct Cluster {
    files: Vec<usize>,
    /// That of its first file.
    start: Option<LocalTime>,
    /// Which of its folder's runs it is, if all the folders beside that have as many runs. Otherwise 0.
    turn: usize,
}

/// A file, with the names of the folders that lead to it and at last the stem of its own name.
struct Leaf {
    file: usize,
    names: Vec<OsString>,
}

impl Splitter<'_> {
    fn runs(&self) -> Vec<Run> {
        let mut runs = Vec::new();
        for era in self.eras() {
            let leaves =
                Vec::from_iter(era.into_iter().map(|file| Leaf { file, names: names(&self.files[file].shown) }));
            for mut files in self.gather_tree(leaves, 0) {
                files.sort_unstable();
                runs.push(Run { start: files.iter().filter_map(|&file| self.start(file)).max(), files });
            }
        }
        // A stray second file of one rank must not pass for the newest run.
        runs.sort_by_key(|run| (run.start, run.files.len() > 1, run.files[0]));
        runs
    }

    fn start(&self, file: usize) -> Option<LocalTime> {
        self.origins[file].time.map(|time| time.start)
    }

    /// Parts the linked sets of files at each pause between them. Files without ids or times join the last era.
    fn eras(&self) -> Vec<Vec<usize>> {
        let mut timed = Vec::new();
        let mut others = Vec::new();
        for set in self.linked_sets() {
            let times = set.iter().filter_map(|&file| self.origins[file].time);
            match times.reduce(Interval::hull).filter(|_| !self.origins[set[0]].ids.is_empty()) {
                Some(time) => timed.push((time, set)),
                None => others.extend(set),
            }
        }
        timed.sort_by_key(|(time, _)| time.start);
        let mut eras = Vec::new();
        let mut current = Vec::new();
        let mut end: Option<LocalTime> = None;
        for (time, set) in timed {
            if end.is_some_and(|end| time.start.0.saturating_sub(end.0) > LEAST_PAUSE) {
                eras.push(std::mem::take(&mut current));
            }
            end = end.max(Some(time.end));
            current.extend(set);
        }
        current.extend(others);
        eras.push(current);
        eras
    }

    /// The sets of files that ids link, directly or through other files.
    fn linked_sets(&self) -> Vec<Vec<usize>> {
        let mut users: FxHashMap<&str, Vec<usize>> = FxHashMap::default();
        for (file, origin) in self.origins.iter().enumerate() {
            for id in &origin.ids {
                users.entry(id).or_default().push(file);
            }
        }
        let mut is_placed = vec![false; self.files.len()];
        let mut sets = Vec::new();
        for first in 0..self.files.len() {
            let mut set = Vec::new();
            let mut reached = vec![first];
            while let Some(file) = reached.pop() {
                if !std::mem::replace(&mut is_placed[file], true) {
                    reached.extend(self.origins[file].ids.iter().filter_map(|id| users.remove(id.as_str())).flatten());
                    set.push(file);
                }
            }
            if !set.is_empty() {
                sets.push(set);
            }
        }
        sets
    }

    /// The runs among files whose first `depth` names are the same.
    fn gather_tree(&self, leaves: Vec<Leaf>, depth: usize) -> Vec<Vec<usize>> {
        let mut branches: Vec<Vec<Vec<usize>>> = Vec::new();
        let mut by_name: BTreeMap<OsString, Vec<Leaf>> = BTreeMap::new();
        for leaf in leaves {
            match leaf.names.get(depth) {
                Some(name) => by_name.entry(name.clone()).or_default().push(leaf),
                None => branches.push(vec![vec![leaf.file]]),
            }
        }
        branches.extend(by_name.into_values().map(|leaves| self.gather_tree(leaves, depth + 1)));
        if branches.len() == 1 {
            return branches.remove(0);
        }
        self.gather(self.in_order(branches))
    }

    /// Where each host's folder has as many runs, the first runs of all hosts come first. Otherwise time decides.
    fn in_order(&self, branches: Vec<Vec<Vec<usize>>>) -> Vec<Cluster> {
        let take_turns = branches.iter().all(|runs| runs.len() == branches[0].len());
        let mut clusters = Vec::new();
        let mut previous_start = None;
        for runs in branches {
            for (turn, files) in runs.into_iter().enumerate() {
                // A damaged file has no time, and stays with its neighbour.
                let start = files.iter().filter_map(|&file| self.start(file)).min().or(previous_start);
                previous_start = start;
                clusters.push(Cluster { files, start, turn: if take_turns { turn } else { 0 } });
            }
        }
        clusters.sort_by_key(|cluster| (cluster.turn, cluster.start));
        clusters
    }

    /// Joins clusters in their order. Where two clash, a new run begins at the longest pause between them.
    fn gather(&self, clusters: Vec<Cluster>) -> Vec<Vec<usize>> {
        let mut run_starts = vec![0];
        let mut current = 0;
        let mut holders: FxHashMap<Claim, Vec<Holding>> = FxHashMap::default();
        for (index, cluster) in clusters.iter().enumerate() {
            let clashing = cluster.files.iter().filter_map(|&file| self.latest_clash(file, &holders, current)).max();
            if let Some(clashing) = clashing {
                current = (clashing + 1..=index)
                    .max_by_key(|&next| pause(&clusters[next - 1], &clusters[next]))
                    .unwrap_or(index);
                run_starts.push(current);
            }
            for &file in &cluster.files {
                for claim in self.claims(file) {
                    holders.entry(claim).or_default().push(Holding { cluster: index, file });
                }
            }
        }
        run_starts.push(clusters.len());
        let files_of = |run: &[Cluster]| Vec::from_iter(run.iter().flat_map(|cluster| cluster.files.iter().copied()));
        run_starts.windows(2).map(|bounds| files_of(&clusters[bounds[0]..bounds[1]])).collect()
    }

    /// The last cluster, from `first_cluster` on, that has a file which clashes with this one.
    fn latest_clash(
        &self,
        file: usize,
        holders: &FxHashMap<Claim, Vec<Holding>>,
        first_cluster: usize,
    ) -> Option<usize> {
        let mut latest = None;
        for claim in self.claims(file) {
            let holdings = holders.get(&claim).into_iter().flatten();
            let mut recent = holdings.rev().take_while(|holding| holding.cluster >= first_cluster);
            let clashing = match claim {
                Claim::Place(_) => recent.find(|holding| !self.may_share_place(file, holding.file)),
                Claim::Host(_) => {
                    recent.take(MOST_FILES_OF_HOST).find(|holding| !self.may_share_host(file, holding.file))
                }
            };
            latest = latest.max(clashing.map(|holding| holding.cluster));
        }
        latest
    }

    fn claims(&self, file: usize) -> impl Iterator<Item = Claim<'_>> {
        let origin = &self.origins[file];
        let places = self.files[file].place.iter().chain(&origin.places).map(|place| Claim::Place(place));
        places.chain(origin.uptime.iter().map(|uptime| Claim::Host(&uptime.host)))
    }

    fn are_in_one_folder(&self, a: usize, b: usize) -> bool {
        self.files[a].shown.parent() == self.files[b].shown.parent()
    }

    /// Ranks that each see only their own GPU give it the same number, so that number parts only folders.
    fn may_share_host(&self, a: usize, b: usize) -> bool {
        let (Some(first), Some(second)) = (&self.origins[a].uptime, &self.origins[b].uptime) else { return true };
        let overlap = first.time.start <= second.time.end && second.time.start <= first.time.end;
        let may_be_peers = overlap && (first.gpus.is_disjoint(&second.gpus) || self.are_in_one_folder(a, b));
        may_be_peers || self.may_share_place(a, b)
    }

    /// Whether two files are copies, or one process wrote both.
    fn may_share_place(&self, a: usize, b: usize) -> bool {
        if self.files[a].digest.is_some() && self.files[a].digest == self.files[b].digest {
            return true;
        }
        let is_one_process = self.origins[a].process.is_some() && self.origins[a].process == self.origins[b].process;
        let steps = self.origins[a].steps.as_ref().zip(self.origins[b].steps.as_ref());
        let have_other_steps = steps.is_some_and(|(a, b)| a.end() < b.start() || b.end() < a.start());
        is_one_process && (self.are_in_one_folder(a, b) || have_other_steps)
    }
}

/// What two files may clash over.
#[derive(PartialEq, Eq, Hash)]
enum Claim<'a> {
    Place(&'a str),
    Host(&'a str),
}

/// A file that has a claim.
struct Holding {
    cluster: usize,
    file: usize,
}

/// A change of turn counts for more than any time.
fn pause(earlier: &Cluster, later: &Cluster) -> (bool, Option<Nanos>) {
    let nanos = earlier.start.zip(later.start).map(|(earlier, later)| later.0.saturating_sub(earlier.0));
    (earlier.turn != later.turn, nanos)
}

/// Files whose names differ only in their last number, such as `old_rank0` and `old_rank1`, count as a folder.
fn names(path: &Path) -> Vec<OsString> {
    let mut names = Vec::from_iter(path.iter().map(OsString::from));
    let name = names.pop().unwrap_or_default().to_string_lossy().into_owned();
    let before_suffix = name.trim_end_matches(|c: char| !c.is_ascii_digit());
    let stem = before_suffix.trim_end_matches(|c: char| c.is_ascii_digit());
    // No folder's name has a slash.
    names.push(format!("{stem}/{}", &name[before_suffix.len()..]).into());
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Nanos = 1_000_000_000;

    fn at(second: i64) -> Origin {
        let start = LocalTime(second * SECOND);
        Origin { time: Some(Interval::new(start, start + SECOND)), ..Origin::default() }
    }

    /// The last character of a path is its file's place. Returns each run's paths.
    fn split(files: &[(&str, Origin)]) -> Vec<String> {
        let inputs = Vec::from_iter(files.iter().map(|(path, _)| InputFile {
            shown: path.into(),
            place: path.chars().last().map(String::from),
            ..InputFile::default()
        }));
        let splitter = Splitter { files: &inputs, origins: files.iter().map(|(_, origin)| origin.clone()).collect() };
        let paths = |run: Run| Vec::from_iter(run.files.into_iter().map(|file| files[file].0)).join(" ");
        splitter.runs().into_iter().map(paths).collect()
    }

    #[test]
    fn hosts_folders_join_whichever_level_they_are_on() {
        let untimed = |paths: [&'static str; 4]| split(&paths.map(|path| (path, Origin::default())));
        assert_eq!(untimed(["a/x/0", "a/y/1", "b/x/0", "b/y/1"]), ["a/x/0 a/y/1", "b/x/0 b/y/1"]);
        assert_eq!(untimed(["x/a/0", "x/b/0", "y/a/1", "y/b/1"]), ["x/a/0 y/a/1", "x/b/0 y/b/1"]);
        assert_eq!(untimed(["new_0", "new_1", "old_0", "old_1"]), ["new_0 new_1", "old_0 old_1"]);
    }

    #[test]
    fn a_rank_that_only_the_later_run_has_goes_with_that_run() {
        let files = [("a_0", at(900)), ("b_0", at(10)), ("c_1", at(11)), ("d_1", at(901)), ("e_2", at(899))];
        assert_eq!(split(&files), ["b_0 c_1", "a_0 d_1 e_2"]);
    }

    #[test]
    fn one_process_spans_folders_only_with_other_steps() {
        let window = |steps| Origin { process: Some("7".to_owned()), steps: Some(steps), ..Origin::default() };
        assert_eq!(split(&[("a/0", window(1..=2)), ("b/0", window(5..=6))]), ["a/0 b/0"]);
        assert_eq!(split(&[("a/0", window(1..=2)), ("b/0", window(1..=2))]), ["a/0", "b/0"]);
        assert_eq!(split(&[("a_0", window(1..=2)), ("b_0", window(1..=2))]), ["a_0 b_0"]);
    }

    #[test]
    fn files_that_no_id_links_are_parted_by_a_pause() {
        let with = |second, ids: &[&str]| Origin { ids: ids.iter().map(|&id| id.to_owned()).collect(), ..at(second) };
        let files = [("0", with(0, &["a"])), ("1", with(50, &["a"])), ("2", with(20, &["b"])), ("3", with(90, &["c"]))];
        assert_eq!(split(&files), ["0 1 2", "3"]);
    }
}
