//! Finds the files that are copies of each other, also if one is compressed or incomplete.

use super::InputFile;
use crate::input::text;
use anyhow::Result;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, BufRead};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// Each file is held against so many of the longest that start like it, which keeps the search linear.
const MOST_LONGER_FILES: usize = 8;
const BLOCK_BYTES: u64 = 16 << 10;

/// A file that is left out, and the one that stands for it.
pub struct Duplicate {
    copy: PathBuf,
    original: PathBuf,
}

/// Sets the digest of each file that may be a copy. The others are not read.
pub fn add_digests(files: &mut [InputFile]) {
    let mut by_start: FxHashMap<u64, Vec<&mut InputFile>> = FxHashMap::default();
    for file in files {
        by_start.entry(file.fingerprint).or_default().push(file);
    }
    let suspects = Vec::from_iter(by_start.into_values().filter(|alike| alike.len() > 1).flat_map(suspects));
    suspects.into_par_iter().for_each(|file| file.digest = digest(&file.path).ok());
}

/// Of files that start alike, those that their places and sizes don't tell from all the others.
fn suspects(mut files: Vec<&mut InputFile>) -> Vec<&mut InputFile> {
    if files.iter().all(|file| file.place.is_some()) {
        retain_repeated(&mut files, |file| file.place.clone());
    }
    if files.iter().all(|file| !file.is_compressed) {
        retain_repeated(&mut files, |file| file.path.metadata().map(|metadata| metadata.len()).ok());
    }
    files
}

fn retain_repeated<Key: Hash + Eq>(files: &mut Vec<&mut InputFile>, key: impl Fn(&InputFile) -> Key) {
    let keys = Vec::from_iter(files.iter().map(|file| key(file)));
    let mut seen = FxHashSet::default();
    let repeated = FxHashSet::from_iter(keys.iter().filter(|&key| !seen.insert(key)));
    let mut keys = keys.iter();
    files.retain(|_| keys.next().is_some_and(|key| repeated.contains(key)));
}

fn digest(path: &Path) -> Result<u64> {
    let mut reader = text::stream(path)?;
    let mut hasher = DefaultHasher::new();
    loop {
        let block = reader.fill_buf()?;
        if block.is_empty() {
            return Ok(hasher.finish());
        }
        hasher.write(block);
        let length = block.len();
        reader.consume(length);
    }
}

/// Removes the copies among the files for which `may_go` holds. Files with different places are no copies. Of equal
/// files, the one that stays has a place, is not compressed and has the shortest path, as far as there is a choice.
pub fn remove(files: &mut Vec<InputFile>, may_go: fn(&InputFile) -> bool) -> Vec<Duplicate> {
    let mut order = Vec::from_iter((0..files.len()).filter(|&index| files[index].digest.is_some()));
    order.sort_by_key(|&index| {
        let file = &files[index];
        (file.place.is_none(), file.is_compressed, file.shown.as_os_str().len())
    });
    let mut originals = FxHashMap::default();
    let mut is_copy = vec![false; files.len()];
    let mut duplicates = Vec::new();
    for index in order {
        let file = &files[index];
        let original = *originals.entry((file.digest, file.place.as_deref())).or_insert(index);
        // This is what a copy finds whose name has lost its rank.
        originals.entry((file.digest, None)).or_insert(index);
        if original != index && may_go(file) {
            is_copy[index] = true;
            duplicates.push(Duplicate { copy: file.shown.clone(), original: files[original].shown.clone() });
        }
    }
    let mut is_copy = is_copy.into_iter();
    files.retain(|_| is_copy.next() == Some(false));
    duplicates
}

/// Removes each file that is only the start of another: a transfer that broke off, or a copy of a log that went on.
pub fn remove_incomplete(files: &mut Vec<InputFile>) -> Vec<Duplicate> {
    let mut by_start: FxHashMap<(u64, Option<&str>), Vec<&InputFile>> = FxHashMap::default();
    for file in files.iter() {
        by_start.entry((file.fingerprint, file.place.as_deref())).or_default().push(file);
    }
    let mut duplicates = Vec::new();
    for mut alike in by_start.into_values().filter(|alike| alike.len() > 1) {
        alike.sort_by_cached_key(|file| Reverse(file.path.metadata().map(|metadata| metadata.len()).ok()));
        for (index, file) in alike.iter().enumerate() {
            let mut longer = alike[..index.min(MOST_LONGER_FILES)].iter();
            if let Some(whole) = longer.find(|other| is_start_of(&file.path, &other.path).unwrap_or(false)) {
                duplicates.push(Duplicate { copy: file.shown.clone(), original: whole.shown.clone() });
            }
        }
    }
    let incomplete = FxHashSet::from_iter(duplicates.iter().map(|duplicate| &duplicate.copy));
    files.retain(|file| !incomplete.contains(&file.shown));
    duplicates
}

/// It goes backwards, since files that start alike are most likely to differ at their ends.
fn is_start_of(short: &Path, long: &Path) -> io::Result<bool> {
    let short = File::open(short)?;
    let long = File::open(long)?;
    let mut end = short.metadata()?.len();
    if end >= long.metadata()?.len() {
        return Ok(false);
    }
    while end > 0 {
        let start = end.saturating_sub(BLOCK_BYTES);
        if read_range(&short, start, end)? != read_range(&long, start, end)? {
            return Ok(false);
        }
        end = start;
    }
    Ok(true)
}

fn read_range(file: &File, start: u64, end: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; (end - start) as usize];
    file.read_exact_at(&mut bytes, start)?;
    Ok(bytes)
}

/// It names every copy. The terminal shortens it.
pub fn warning(mut duplicates: Vec<Duplicate>) -> Option<String> {
    duplicates.sort_by(|a, b| a.copy.cmp(&b.copy));
    match &duplicates[..] {
        [] => None,
        [only] => Some(format!("{}: left out, since it is a copy of {}", only.copy.display(), only.original.display())),
        several => {
            let pairs =
                several.iter().map(|each| format!("{} (a copy of {})", each.copy.display(), each.original.display()));
            Some(format!(
                "{} files are left out, since they are copies: {}",
                several.len(),
                Vec::from_iter(pairs).join(", ")
            ))
        }
    }
}
